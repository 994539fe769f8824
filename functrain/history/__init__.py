"""Read a run that has already happened, and replay policies over it. Nothing here needs torch."""

from functrain.history.changes import Change
from functrain.history.comparison import Comparison, compare
from functrain.history.patience import compare_patience
from functrain.history.player import Replay, replay
from functrain.history.readers.sources import read
from functrain.history.recording import Recording, StepsSkipped
from functrain.history.summary import RunSummary

__all__ = [
    "Change",
    "Comparison",
    "Recording",
    "Replay",
    "RunSummary",
    "StepsSkipped",
    "compare",
    "compare_patience",
    "read",
    "replay",
]
