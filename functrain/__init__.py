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
    "Feed": "loop.feed",
    "MicroBatches": "support.batches",
    "RateSweep": "loop.sweep",
    "Runner": "runtime.runner",
    "WeightAverage": "loop.average",
    "as_lr_scheduler": "loop.lr_scheduler",
    "export_weights": "checkpoint.weights",
    "find_lr": "loop.rate_finder",
    "fit": "loop.fit",
    "gather_samples": "loop.evaluation",
    "interruption_point": "support.interruption",
    "load_weights": "checkpoint.weights",
    "mean_metrics": "loop.evaluation",
    "on_main_rank": "runtime.performer",
    "plot_schedule": "loop.plots",
    "read_state": "checkpoint.lookup",
    "train_step": "loop.step",
}

if TYPE_CHECKING:
    from functrain.checkpoint.lookup import read_state
    from functrain.checkpoint.weights import export_weights, load_weights
    from functrain.loop.average import WeightAverage
    from functrain.loop.evaluation import gather_samples, mean_metrics
    from functrain.loop.feed import Feed
    from functrain.loop.fit import fit
    from functrain.loop.lr_scheduler import as_lr_scheduler
    from functrain.loop.plots import plot_schedule
    from functrain.loop.rate_finder import find_lr
    from functrain.loop.step import train_step
    from functrain.loop.sweep import RateSweep
    from functrain.runtime.performer import on_main_rank
    from functrain.runtime.runner import Runner
    from functrain.support.batches import MicroBatches
    from functrain.support.interruption import interruption_point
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
    "Feed",
    "FunctrainError",
    "Interrupted",
    "Log",
    "Measured",
    "MicroBatches",
    "Monitor",
    "Policy",
    "RateSweep",
    "Restore",
    "RunEnded",
    "RunStarted",
    "Runner",
    "Save",
    "Score",
    "SetRate",
    "StepEnded",
    "Stop",
    "TrainState",
    "Transition",
    "WeightAverage",
    "as_lr_scheduler",
    "chain",
    "every",
    "export_weights",
    "find_lr",
    "fit",
    "from_json",
    "gather_samples",
    "interruption_point",
    "load_weights",
    "mean_metrics",
    "on_main_rank",
    "plot_schedule",
    "read_state",
    "reduce",
    "to_json",
    "train_step",
]
