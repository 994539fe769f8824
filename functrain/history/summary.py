"""What `compare` tells of one run."""

import math
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from functrain.core.state import Score
from functrain.journal.times import Times


@frozen
class RunSummary:
    """One run among those compared. `name` is as much of its `location` as tells it apart.

    `status` is the reason for its stop, or else "running", "killed", "ended" if its loop ended it,
    "forked" if it has yet to start, "silent" if it may be alive on another machine, or "unknown"
    without a journal. `step` and `stage` say how far it is, and `best` has each monitor's best.
    A fork has the name or location of its `parent`, and the step `forked_at`. `settings` and
    `policies` have what the runs do not all share, of its config and of its chain. `time` is as a
    `Recording`'s.
    """

    name: str
    location: str
    status: str
    step: int
    stage: str | None
    best: Mapping[str, Score]
    parent: str | None
    forked_at: int | None
    settings: Mapping[str, Any]
    policies: tuple[str, ...]
    time: Times | None = None

    def _rank(self, monitor: str) -> float:
        best = self.best.get(monitor)
        return math.inf if best is None else best.value if best.mode == "min" else -best.value
