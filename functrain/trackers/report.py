"""What a run tells people and trackers about itself."""

import sys
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from functrain.core.state import TrainState
from functrain.trackers.protocol import Tracker
from functrain.trackers.values import printable


def summary(state: TrainState, locate: Callable[[str], str], resumable: str | None) -> str:
    """Why the run stopped, and where its best checkpoints are."""
    why = state.stopped.message if state.stopped else "the loop ended"
    lines = [f"Stopped at step {state.step}: {why}"]
    for name, best in sorted(state.best.items()):
        line = f"Best {name}: {best.value:.6g} at step {best.step}"
        lines.append(
            f"{line}, in {locate(best.checkpoint)}" if best.checkpoint else f"{line}, not saved"
        )
    if not state.healthy:
        lines.append(f"Resumes from {locate(resumable)}" if resumable else "Nothing to resume from")
    return "\n".join(lines)


class Throughput:
    """Steps a second since the last reading, without the time spent evaluating and saving."""

    def __init__(self, step: int) -> None:
        self._step, self._since = step, perf_counter()

    def exclude(self, seconds: float) -> None:
        self._since += seconds

    def read(self, step: int) -> dict[str, float]:
        now = perf_counter()
        if step <= self._step or now <= self._since:
            return {}
        rate = (step - self._step) / (now - self._since)
        self._step, self._since = step, now
        return {"throughput/steps_per_second": rate}


class Summary(Tracker):
    """A host draws its own progress bar, and knows nothing of why the run stopped."""

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if "recover" in values:
            print(printable(str(values["recover"])), file=sys.stderr)

    def close(self, state: TrainState, summary: str) -> None:
        print(printable(summary), file=sys.stderr)
