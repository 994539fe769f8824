"""What a run tells people and trackers about itself."""

import sys
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from functrain.core.printing import printable
from functrain.core.state import TrainState
from functrain.trackers.protocol import Tracker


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
    """Steps and counts a second since the last reading, less the time to evaluate and save.

    `waited` gives the seconds for which the loop has waited for data so far.
    """

    def __init__(self, state: TrainState, waited: Callable[[], float] = float) -> None:
        self._last, self._since = state, perf_counter()
        self._waited, self._waited_before = waited, waited()

    def exclude(self, seconds: float) -> None:
        self._since += seconds

    def read(self, state: TrainState) -> dict[str, float]:
        last, now = self._last, perf_counter()
        if state.step <= last.step or now <= self._since:
            return {}
        done = {name: total - last.counts.get(name, 0) for name, total in state.counts.items()}
        done["steps"], seconds = state.step - last.step, now - self._since
        self._last, self._since = state, now
        pace = {f"throughput/{unit}_per_second": each / seconds for unit, each in done.items()}
        if waited := self._waited():
            pace["throughput/data_wait_fraction"] = min(
                (waited - self._waited_before) / seconds, 1.0
            )
            self._waited_before = waited
        return pace


class Summary(Tracker):
    """A host draws its own progress bar, and knows nothing of why the run stopped."""

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if "recover" in values:
            print(printable(str(values["recover"])), file=sys.stderr)

    def close(self, state: TrainState, summary: str) -> None:
        print(printable(summary), file=sys.stderr)
