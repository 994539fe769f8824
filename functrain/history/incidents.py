"""What went wrong along the way in a run: rollbacks, skipped updates and spikes of the loss."""

import heapq
import math
from typing import NamedTuple

from functrain.core.events import SKIPPED, Measured
from functrain.history.readers.journal import JournalRecording

_WINDOW, _SETTLING, _SPREADS, _LARGEST = 50, 10, 8.0, 3


class Spike(NamedTuple):
    """The `step` at which a loss leapt, its highest `value` then, and the `usual` one before."""

    step: int
    name: str
    value: float
    usual: float


class Incidents(NamedTuple):
    """Each rollback has its step and its checkpoint. The largest spike comes first."""

    rollbacks: list[tuple[int, str]]
    skipped: list[int]
    spikes: list[Spike]


def incidents_in(recording: JournalRecording) -> Incidents:
    skipped, finder = [], _SpikeFinder()
    for event in recording._evaluations(and_steps=True):
        if type(event) is Measured:
            metrics = event.metrics
            skipped += [event.step] if metrics.get(SKIPPED) else []
            name = "loss" if "loss" in metrics else next((k for k in metrics if "loss" in k), None)
            if name is not None:
                finder.see(event.step, name, metrics[name])
    spikes = [spike for _, spike in heapq.nlargest(_LARGEST, finder.found, key=lambda e: e[0])]
    return Incidents(recording.rollbacks(), skipped, spikes)


class _SpikeFinder:
    """Measures each value in running standard deviations. High values in a row are one spike."""

    def __init__(self) -> None:
        self.found: list[tuple[float, Spike]] = []
        self._seen, self._mean, self._variance, self._is_high = 0, 0.0, 0.0, False

    def see(self, step: int, name: str, value: float) -> None:
        # The floor keeps a flat curve from turning every ripple into a spike.
        spread = max(math.sqrt(self._variance), 0.01 * abs(self._mean), 1e-12)
        height = (value - self._mean) / spread if math.isfinite(value) else math.inf
        was_high = self._is_high
        self._is_high = height > _SPREADS and (self._seen >= _SETTLING or height == math.inf)
        if self._is_high and not was_high:
            self.found.append((height, Spike(step, name, value, self._mean)))
        elif self._is_high and height > self.found[-1][0]:
            self.found[-1] = height, self.found[-1][1]._replace(value=value)
        if height < math.inf:
            # A spike must not hide the next one, and a new level must become the usual one.
            deviation = _SPREADS * spread if self._is_high else value - self._mean
            share = 1 / (seen := min(self._seen + 1, _WINDOW))
            self._variance = (1 - share) * (self._variance + share * deviation * deviation)
            self._seen, self._mean = seen, self._mean + share * deviation
