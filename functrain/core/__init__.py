"""The pure core. Rarer events and effects, and the toolkit for writing policies, are here."""

from functrain.core.effects import (
    LogStatistics,
    RemoveCheckpoints,
    RestoreBest,
    StepObject,
    Trace,
)
from functrain.core.events import (
    BatchesSkipped,
    CheckpointsRemoved,
    Diverged,
    Forked,
    StageEnded,
    StageStarted,
    TrialEvaluated,
)
from functrain.core.state import ScheduleState
from functrain.core.toolkit import (
    Patience,
    Stall,
    hold_best,
    hold_next,
    hold_top_k,
    observe,
    scale_rate,
    set_rate,
)
from functrain.core.triggers import Trigger

__all__ = [
    "BatchesSkipped",
    "CheckpointsRemoved",
    "Diverged",
    "Forked",
    "LogStatistics",
    "Patience",
    "RemoveCheckpoints",
    "RestoreBest",
    "ScheduleState",
    "StageEnded",
    "StageStarted",
    "Stall",
    "StepObject",
    "Trace",
    "TrialEvaluated",
    "Trigger",
    "hold_best",
    "hold_next",
    "hold_top_k",
    "observe",
    "scale_rate",
    "set_rate",
]
