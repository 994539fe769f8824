"""What the ranks must agree on before it becomes an event: metrics, counts, time and signals."""

import signal
from collections import deque
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from attrs import evolve

from functrain.checkpoint.background import Background
from functrain.core.counts import add_up, amounts, as_nothing, split_counts
from functrain.core.events import Evaluated, Event, Interrupted, Measured, StepEnded, TrialEvaluated
from functrain.distributed.ranks import Ranks
from functrain.distributed.totals import Totals
from functrain.errors import MetricError, RankError
from functrain.runtime.signals import Signals
from functrain.tensors.fillers import last_batch_was_filler
from functrain.tensors.meter import Meter, mean_over_ranks

_DEFAULT_SYNC_EVERY = 10
_SIGNAL_SECONDS = 2.0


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
        self.ready: deque[Measured] = self._meter.ready
        self.signal: int | None = None
        self.interruption: Interrupted | None = None
        self.clock, self._unreported_seconds = perf_counter(), 0.0
        self._next_poll, self._last_poll = 0, (step, self.clock)
        # Looking for counts takes time, and on several ranks a collective. So the first step is
        # looked at, and the others only in a run that has any.
        self._looks_for_counts, self._has_counts = True, False
        self._totals = Totals(ranks)
        if self._is_single:
            signals.listener = self._accept
            self._accept(signals.received)

    def _accept(self, *signals: int | None) -> None:
        self.signal = self.signal or next(filter(None, signals), None)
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
            counts = self._totals(add_up([counts]))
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
        mine = self._meter.take_rows(), since, self._signals.received, save_failed
        rows, seconds, signals, failures = zip(*self._ranks.gather(mine), strict=True)
        if any(failures):
            self._saving.wait()
        if len({tuple(row[0] for row in of_rank) for of_rank in rows}) > 1:
            raise RankError("the ranks have taken different steps. Call runner.step on every rank.")
        self._meter.accept(rows)
        self.clock += since
        self._unreported_seconds += seconds[0]
        self._accept(*signals)

    def _poll_signals(self, step: int) -> None:
        """Between syncs, agree on signals if steps are so slow that waiting could cost the save.

        It fetches no metrics, so it changes no event and no result.
        """
        last_step, last_time = self._last_poll
        self._last_poll = step, perf_counter()
        mine = (self._last_poll[1] - last_time) / (step - last_step), self._signals.received
        paces, signals = zip(*self._ranks.gather(mine), strict=True)
        self._accept(*signals)
        self._next_poll = step + max(1, int(_SIGNAL_SECONDS / max(*paces, 1e-3)))

    def agree(self, event: Event) -> Event:
        """The event with its metrics averaged over the ranks."""
        if not self._is_single and isinstance(event, Evaluated | TrialEvaluated | Measured):
            return evolve(event, metrics=mean_over_ranks(self._ranks.gather(event.metrics)))
        return event
