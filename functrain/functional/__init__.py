"""Pure training steps over ordinary PyTorch modules: `carry, metrics = step(carry, batch, lr)`."""

from functrain.functional.carry import Carry, averaged, init, reinit, select, stack, unstack
from functrain.functional.differentiation import value_and_grad
from functrain.functional.holder import Holder
from functrain.functional.inference import call, to_module
from functrain.functional.optim.clipping import clip_by_global_norm, clip_by_value
from functrain.functional.optim.combinators import chain, partition, skip_nonfinite
from functrain.functional.optim.descents import adam, adamw, lion, sgd
from functrain.functional.optim.ema import ema
from functrain.functional.optim.muon import muon
from functrain.functional.optim.pairs import Optimizer
from functrain.functional.reports import Aux
from functrain.functional.scanning import scan
from functrain.functional.step import train_step
from functrain.functional.update import apply_gradients

__all__ = [
    "Aux",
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
    "skip_nonfinite",
    "stack",
    "to_module",
    "train_step",
    "unstack",
    "value_and_grad",
]
