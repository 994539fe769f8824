"""The pure core. Everyday names are in `functrain`; the rarer events and effects are here."""

from functrain.core.effects import (
    LogStatistics,
    RemoveCheckpoints,
    RestoreBest,
    StepObject,
    Trace,
)
from functrain.core.events import CheckpointsRemoved, TrialEvaluated
from functrain.core.state import ScheduleState
from functrain.core.triggers import Trigger

__all__ = [
    "CheckpointsRemoved",
    "LogStatistics",
    "RemoveCheckpoints",
    "RestoreBest",
    "ScheduleState",
    "StepObject",
    "Trace",
    "TrialEvaluated",
    "Trigger",
]
