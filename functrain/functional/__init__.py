"""Pure training steps over ordinary PyTorch modules: `carry, metrics = step(carry, batch, lr)`."""

from functrain.functional.carry import Carry, init, reinit, select, stack, unstack
from functrain.functional.clipping import clip_by_global_norm, clip_by_value
from functrain.functional.differentiation import value_and_grad
from functrain.functional.holder import Holder
from functrain.functional.inference import call, to_module
from functrain.functional.optimizer import Optimizer, chain
from functrain.functional.orthogonal import muon
from functrain.functional.parts import partition
from functrain.functional.rules import adam, adamw, lion, sgd
from functrain.functional.running_average import averaged, ema
from functrain.functional.scanning import scan
from functrain.functional.step import train_step
from functrain.functional.update import apply_gradients

__all__ = [
    "Carry",
    "Holder",
    "Optimizer",
    "adam",
    "adamw",
    "apply_gradients",
    "averaged",
    "call",
    "chain",
    "clip_by_global_norm",
    "clip_by_value",
    "ema",
    "init",
    "lion",
    "muon",
    "partition",
    "reinit",
    "scan",
    "select",
    "sgd",
    "stack",
    "to_module",
    "train_step",
    "unstack",
    "value_and_grad",
]
