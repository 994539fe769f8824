"""Functional, stateless training utilities for PyTorch.

Policies decide, as pure functions `(state, event) -> (state, effects)`, and a `Runner` acts.
Names that need torch load on first use, so a policy's unit tests never import it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from functrain import errors as errors
from functrain import policies as policies
from functrain import pytree
from functrain import schedules as schedules
from functrain.core.counts import Count
from functrain.core.declaration import Declaration, declaration_of
from functrain.core.effects import EnterStage, Evaluate, Log, Restore, Save, SetRate, Transition
from functrain.core.events import (
    EpochEnded,
    Evaluated,
    Failed,
    Interrupted,
    Measured,
    RunEnded,
    RunStarted,
    StepEnded,
    Told,
)
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, chain, declare, reduce
from functrain.core.serialize import from_json, to_json
from functrain.core.slots import Slot
from functrain.core.state import Score, Stop, TrainState
from functrain.core.triggers import every
from functrain.errors import FunctrainError
from functrain.version import __version__ as __version__

pytree.register()

_LAZY = {
    "Box": "serialization.box",
    "Feed": "data.feed",
    "Image": "trackers.image",
    "MicroBatches": "tensors.batches",
    "RateSweep": "training.sweep",
    "Runner": "runtime.runner",
    "WeightAverage": "training.average",
    "as_lr_scheduler": "training.lr_scheduler",
    "batch_at": "history.batches",
    "check_resume": "training.resume_check",
    "export_weights": "checkpoint.weights",
    "find_lr": "training.rate_finder",
    "fit": "training.fit",
    "fork": "history.forking",
    "gather_samples": "training.evaluation",
    "interruption_point": "distributed.interruption",
    "load_weights": "checkpoint.weights",
    "mean_metrics": "training.evaluation",
    "on_main_rank": "runtime.handlers",
    "plan": "training.planning",
    "plot_schedule": "training.plots",
    "read_state": "checkpoint.catalog",
    "rewind": "history.rewinding",
    "tell": "journal.commands",
    "train_step": "training.step",
    "trainable": "serialization.trainable",
}

_LAZY_MODULES = ("functional", "history", "integrations", "testing", "trackers")

if TYPE_CHECKING:
    from functrain.checkpoint.catalog import read_state
    from functrain.checkpoint.weights import export_weights, load_weights
    from functrain.data.feed import Feed
    from functrain.distributed.interruption import interruption_point
    from functrain.history.batches import batch_at
    from functrain.history.forking import fork
    from functrain.history.rewinding import rewind
    from functrain.journal.commands import tell
    from functrain.runtime.handlers import on_main_rank
    from functrain.runtime.runner import Runner
    from functrain.serialization.box import Box
    from functrain.serialization.trainable import trainable
    from functrain.tensors.batches import MicroBatches
    from functrain.trackers.image import Image
    from functrain.training.average import WeightAverage
    from functrain.training.evaluation import gather_samples, mean_metrics
    from functrain.training.fit import fit
    from functrain.training.lr_scheduler import as_lr_scheduler
    from functrain.training.planning import plan
    from functrain.training.plots import plot_schedule
    from functrain.training.rate_finder import find_lr
    from functrain.training.resume_check import check_resume
    from functrain.training.step import train_step
    from functrain.training.sweep import RateSweep
else:

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return import_module(f"functrain.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'functrain' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"functrain.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)


__all__ = [
    "Box",
    "Count",
    "Declaration",
    "EnterStage",
    "EpochEnded",
    "Evaluate",
    "Evaluated",
    "Failed",
    "Feed",
    "FunctrainError",
    "Image",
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
    "Slot",
    "StepEnded",
    "Stop",
    "Told",
    "TrainState",
    "Transition",
    "WeightAverage",
    "as_lr_scheduler",
    "batch_at",
    "chain",
    "check_resume",
    "declaration_of",
    "declare",
    "every",
    "export_weights",
    "find_lr",
    "fit",
    "fork",
    "from_json",
    "gather_samples",
    "interruption_point",
    "load_weights",
    "mean_metrics",
    "on_main_rank",
    "plan",
    "plot_schedule",
    "read_state",
    "reduce",
    "rewind",
    "tell",
    "to_json",
    "train_step",
    "trainable",
]
