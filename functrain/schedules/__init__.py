"""Schedules: frozen closed forms `step -> float`, where `schedule(0)` serves the first update.

`total_steps` includes the warm-up, a phase of length zero is skipped, and a schedule that ends
holds its last value.
"""

from functrain.schedules.base import Schedule
from functrain.schedules.combinators import clamp, hold, join, product
from functrain.schedules.curves import (
    constant,
    cosine,
    exponential,
    geometric,
    linear,
    multi_step,
    polynomial,
    step_decay,
)
from functrain.schedules.cycles import cosine_restarts, cyclic, one_cycle
from functrain.schedules.warmups import (
    inverse_sqrt,
    warmup_constant,
    warmup_cosine,
    warmup_linear,
    warmup_stable_decay,
    with_warmup,
)

__all__ = [
    "Schedule",
    "clamp",
    "constant",
    "cosine",
    "cosine_restarts",
    "cyclic",
    "exponential",
    "geometric",
    "hold",
    "inverse_sqrt",
    "join",
    "linear",
    "multi_step",
    "one_cycle",
    "polynomial",
    "product",
    "step_decay",
    "warmup_constant",
    "warmup_cosine",
    "warmup_linear",
    "warmup_stable_decay",
    "with_warmup",
]
