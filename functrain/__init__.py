"""Functional, stateless training utilities for PyTorch.

Policies decide, as pure functions `(state, event) -> (state, effects)`, and a `Runner` acts.
Names that need torch load on first use, so a policy's unit tests never import it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from functrain import pytree
from functrain.core.effects import Evaluate, Log, Restore, Save, SetRate
from functrain.core.events import (
    EpochEnded,
    Evaluated,
    Failed,
    Interrupted,
    Measured,
    RunEnded,
    RunStarted,
    StepEnded,
)
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, Transition, chain, reduce
from functrain.core.serialize import from_json, to_json
from functrain.core.state import Score, Stop, TrainState
from functrain.core.triggers import every
from functrain.errors import FunctrainError
from functrain.version import __version__ as __version__

pytree.register()

_LAZY = {
    "as_lr_scheduler": "loop.lr_scheduler",
    "plot_schedule": "loop.plots",
    "MicroBatches": "support.batches",
}

if TYPE_CHECKING:
    from functrain.loop.lr_scheduler import as_lr_scheduler
    from functrain.loop.plots import plot_schedule
    from functrain.support.batches import MicroBatches
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'functrain' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"functrain.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)


__all__ = [
    "EpochEnded",
    "Evaluate",
    "Evaluated",
    "Failed",
    "FunctrainError",
    "Interrupted",
    "Log",
    "Measured",
    "MicroBatches",
    "Monitor",
    "Policy",
    "Restore",
    "RunEnded",
    "RunStarted",
    "Save",
    "Score",
    "SetRate",
    "StepEnded",
    "Stop",
    "TrainState",
    "Transition",
    "as_lr_scheduler",
    "chain",
    "every",
    "from_json",
    "plot_schedule",
    "reduce",
    "to_json",
]
