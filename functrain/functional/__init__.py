"""Pure training steps over ordinary PyTorch modules: `carry, metrics = step(carry, batch, lr)`."""

from functrain.functional.carry import Carry, init, stack, unstack
from functrain.functional.holder import Holder
from functrain.functional.inference import call, to_module
from functrain.functional.optimizer import Optimizer, chain
from functrain.functional.rules import (
    adam,
    adamw,
    averaged,
    clip_by_global_norm,
    clip_by_value,
    ema,
    sgd,
)
from functrain.functional.step import train_step

__all__ = [
    "Carry",
    "Holder",
    "Optimizer",
    "adam",
    "adamw",
    "averaged",
    "call",
    "chain",
    "clip_by_global_norm",
    "clip_by_value",
    "ema",
    "init",
    "sgd",
    "stack",
    "to_module",
    "train_step",
    "unstack",
]
