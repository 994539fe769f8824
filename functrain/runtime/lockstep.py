"""What the ranks must agree on before it becomes an event: metrics, counts, time and signals."""

import signal
from collections import deque
from collections.abc import Mapping
from time import perf_counter
from typing import Any, NamedTuple

from attrs import evolve

from functrain.checkpoint.background import Background
from functrain.core.counts import add_up, amounts, as_nothing, split_counts
from functrain.core.events import Evaluated, Event, Interrupted, Measured, StepEnded, TrialEvaluated
from functrain.distributed.means import Sums, add_sums, as_means, as_sums, mean_over_ranks
from functrain.distributed.ranks import Ranks
from functrain.distributed.totals import Totals
from functrain.errors import MetricError, RankError
from functrain.runtime.signals import Signals
from functrain.tensors.fillers import last_batch_was_filler
from functrain.tensors.meter import Meter, Row

_DEFAULT_SYNC_EVERY = 10
_SIGNAL_SECONDS = 2.0

_Poll = tuple[float, int | None]  # a step's seconds, and a signal


class _Window(NamedTuple):
    """What one or more ranks bring to a sync. `rows` is None if their steps differ."""

    rows: list[tuple[int, Sums, Any]] | None
    seconds: float
    signal: int | None
    save_failed: bool


def _merge_windows(left: _Window, right: _Window) -> _Window:
    """The rates and the clock are the first rank's."""
    rows, ours, theirs = None, left.rows, right.rows
    if ours is not None and theirs is not None and _steps(ours) == _steps(theirs):
        pairs = zip(ours, theirs, strict=True)
        rows = [(step, add_sums(sums, other[1]), rate) for (step, sums, rate), other in pairs]
    failed = left.save_failed or right.save_failed
    return _Window(rows, left.seconds, left.signal or right.signal, failed)


def _steps(rows: list[Row]) -> list[int]:
    return [row[0] for row in rows]


def _slowest_and_first(left: _Poll, right: _Poll) -> _Poll:
    return max(left[0], right[0]), left[1] or right[1]


class Lockstep:
    """The half of a driver's `World` that brings facts in. `signal` is one that all ranks know."""

    def __init__(
        self,
        step: int,
        ranks: Ranks,
        signals: Signals,
        saving: Background,
        sync_every: int | None,
    ) -> None:
        self._ranks, self._signals, self._saving = ranks, signals, saving
        self._sync_every, self._is_single = sync_every, ranks.size == 1
        self._polls_signals = sync_every is None and ranks.size > 1
        self._meter = Meter()
        self.ready: deque[Measured] = deque()
        self.signal: int | None = None
        self.interruption: Interrupted | None = None
        self.clock, self._unreported_seconds = perf_counter(), 0.0
        self._next_poll, self._last_poll = 0, (step, self.clock)
        # Looking for counts takes time, and on several ranks a collective. So the first step is
        # looked at, and the others only in a run that has any.
        self._looks_for_counts, self._has_counts = True, False
        self._totals = Totals(ranks)
        # Where ranks share batches, only those with batches of their own are added up.
        self._data_totals: Totals | None = None
        if self._is_single:
            signals.listener = self._accept
            self._accept(signals.received)

    def _accept(self, number: int | None) -> None:
        self.signal = self.signal or number
        self.interruption = Interrupted(signal.Signals(self.signal).name) if self.signal else None

    def measure(self, step: int, metrics: Mapping[str, Any], rate: Any) -> StepEnded:
        """Take in a step's metrics. Several ranks learn its duration only when they sync."""
        counts = None
        if self._looks_for_counts:
            metrics, counts = self._take_counts(metrics)
        try:
            if self._sync_every == 1 and self._is_single:
                self.ready.append(Measured(step, metrics, None if rate is None else float(rate)))
                then, self.clock = self.clock, perf_counter()
                seconds = int((self.clock - then) * 1e6) / 1e6
                return StepEnded(seconds, counts=counts) if counts else StepEnded(seconds)
            self._meter.add(step, metrics, rate)
        except MetricError:
            if not (late := split_counts(metrics)[1]):
                raise
            self._begin_counting(step, min(late))
            return self.measure(step, metrics, rate)
        if self._sync_every is None:
            is_costly = not self._is_single or self._meter.on_accelerator()
            self._sync_every = _DEFAULT_SYNC_EVERY if is_costly else 1
        if step % self._sync_every == 0:
            self.sync()
        elif self._polls_signals and step >= self._next_poll:
            self._poll_signals(step)
        seconds, self._unreported_seconds = self._unreported_seconds, 0.0
        if self._is_single:
            now = perf_counter()
            seconds, self.clock = seconds + now - self.clock, now
        seconds = int(seconds * 1e6) / 1e6  # whole microseconds are short to write
        return StepEnded(seconds, counts=counts) if counts else StepEnded(seconds)

    def _take_counts(self, metrics: Mapping[str, Any]) -> tuple[dict[str, Any], Mapping[str, int]]:
        """The other metrics, and the counts of all ranks. They never wait for a sync."""
        means, counts = split_counts(metrics)
        if not self._is_single:
            if last_batch_was_filler():  # which a step of the user's own cannot tell
                counts |= as_nothing({n: each for n, each in counts.items() if not each.summed})
            counts = add_up([counts])
            counts = self._totals(self._data_totals(counts) if self._data_totals else counts)
        self._looks_for_counts = self._has_counts = self._has_counts or bool(counts)
        return means, amounts(counts)

    def _begin_counting(self, step: int, name: str) -> None:
        if not self._is_single:  # the others may have none, and would not join the collective
            raise MetricError(
                f"the Count {name!r} first comes at step {step}, and the ranks agree at their "
                "first step on whether to sum counts. Report it from then on, if only as Count(0)."
            ) from None
        self._looks_for_counts = True

    def fetch(self) -> None:
        if self._meter.waiting:
            self.sync()

    def sync(self) -> None:
        """One transfer and one collective, for metrics, clock, signals and background failures."""
        since, save_failed = perf_counter() - self.clock, self._saving.error is not None
        rows = [(step, as_sums(metrics), rate) for step, metrics, rate in self._meter.take_rows()]
        mine = _Window(rows, since, self._signals.received, save_failed)
        window: _Window = self._ranks.combine(mine, _merge_windows)
        if window.save_failed:
            self._saving.wait()
        if window.rows is None:
            raise RankError("the ranks have taken different steps. Call runner.step on every rank.")
        self.ready.extend(Measured(step, as_means(sums), rate) for step, sums, rate in window.rows)
        self.clock += since
        self._unreported_seconds += window.seconds
        self._accept(window.signal)

    def _poll_signals(self, step: int) -> None:
        """Between syncs, agree on signals if steps are so slow that waiting could cost the save.

        It fetches no metrics, so it changes no event and no result.
        """
        last_step, last_time = self._last_poll
        self._last_poll = step, perf_counter()
        mine = (self._last_poll[1] - last_time) / (step - last_step), self._signals.received
        pace, number = self._ranks.combine(mine, _slowest_and_first)
        self._accept(number)
        self._next_poll = step + max(1, int(_SIGNAL_SECONDS / max(pace, 1e-3)))

    def agree(self, event: Event) -> Event:
        """The event with its metrics averaged over the ranks."""
        if not self._is_single and isinstance(event, Evaluated | TrialEvaluated | Measured):
            return evolve(event, metrics=mean_over_ranks(event.metrics, self._ranks))
        return event
