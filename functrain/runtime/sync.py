"""What the ranks agree on before it is an event: metrics, counts, time, signals and commands."""

from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

from attrs import evolve

from functrain.checkpoint.background import Background
from functrain.core.counts import add_up, amounts, as_nothing, split_counts
from functrain.core.events import Evaluated, Event, Interrupted, Measured, StepEnded, TrialEvaluated
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.distributed.reductions import (
    Sums,
    Totals,
    add_sums,
    as_means,
    as_sums,
    mean_over_ranks,
)
from functrain.errors import MetricError, RankError
from functrain.journal.commands import Command, Mailbox
from functrain.runtime.commands import TIMED_SAVE
from functrain.runtime.deadline import Deadline
from functrain.runtime.signals import DEADLINE, Signals, cause_of
from functrain.tensors.meter import Meter, Row

_DEFAULT_SYNC_EVERY = 10
_SIGNAL_SECONDS = 2.0
_LOOK_SECONDS = 0.2
_RATE = "\0rate "  # begins no name of a user's

_Poll = tuple[float, int | None, list[Command]]  # a step's seconds, a signal, and commands


class _Window(NamedTuple):
    """What one or more ranks bring to a sync. `rows` is None if their steps differ."""

    rows: list[tuple[int, Sums, Any]] | None
    seconds: float
    signal: int | None
    save_failed: bool
    commands: list[Command]


def _merge_windows(left: _Window, right: _Window) -> _Window:
    """The rates, the clock and the commands are the first rank's."""
    rows, ours, theirs = None, left.rows, right.rows
    if ours is not None and theirs is not None and _steps(ours) == _steps(theirs):
        pairs = zip(ours, theirs, strict=True)
        rows = [(step, add_sums(sums, other[1]), rate) for (step, sums, rate), other in pairs]
    failed = left.save_failed or right.save_failed
    return _Window(rows, left.seconds, left.signal or right.signal, failed, left.commands)


def _steps(rows: list[Row]) -> list[int]:
    return [row[0] for row in rows]


def _slowest_and_first(left: _Poll, right: _Poll) -> _Poll:
    return max(left[0], right[0]), left[1] or right[1], left[2]


def _with_rates(metrics: Mapping[str, Any], rates: Mapping[str, Any]) -> tuple[Any, Any]:
    """Several optimizers' rates travel among the metrics, since they may be on a device too."""
    named = {_RATE + name: each for name, each in rates.items() if each is not None}
    return {**metrics, **named}, next(iter(rates.values()))


def _measured_with_rates(step: int, values: Mapping[str, Any], rate: Any) -> Measured:
    metrics = dict(values)
    names = [name for name in metrics if str(name).startswith(_RATE)]
    rates = {name.removeprefix(_RATE): metrics.pop(name) for name in names}
    return Measured(step, metrics, rate, rates=rates)


class Sync:
    """Brings a step's facts in. `signal` is one that all ranks know.

    Where ranks share batches, `data` are those with batches of their own, whose counts add up.
    """

    def __init__(
        self,
        state: TrainState,
        ranks: Ranks,
        data: Ranks | None,
        signals: Signals,
        saving: Background,
        sync_every: int | None,
        allows_late: bool,
        mailbox: Mailbox | None,
        deadline: Deadline | None,
        gave_fillers: Callable[[int], bool],
    ) -> None:
        self._deadline, self._gave_fillers = deadline, gave_fillers
        self._ranks, self._signals, self._saving = ranks, signals, saving
        # Otherwise a save or a signal, which fetch at once, would change what a policy does.
        self._sync_every = sync_every or (None if allows_late else 1)
        self._is_single = ranks.size == 1
        self._polls_signals = self._sync_every is None and ranks.size > 1
        self._meter = Meter()
        self._measured: Callable[[int, Mapping[str, Any], Any], Measured] = Measured
        #: The commands that all ranks know of. Only the main rank has the `mailbox`.
        self.commands: deque[Command] = deque()
        self._mailbox, self._next_look = mailbox, 0.0
        self.ready: deque[Measured] = deque()
        self.signal: int | None = None
        self.interruption: Interrupted | None = None
        self.clock, self._unreported_seconds = perf_counter(), 0.0
        self._next_poll, self._last_poll = 0, (state.step, self.clock)
        # Looking for counts takes time, and on several ranks a collective. So the first step is
        # looked at, and the others only in a run that has any.
        self._looks_for_counts, self._has_counts = True, bool(state.counts)
        self._totals = Totals(ranks)
        self._data_totals = Totals(data) if data else None
        if self._is_single:
            signals.listener = self._accept
            self._accept(signals.received)

    def _accept(self, number: int | None) -> None:
        self.signal = self.signal or number
        self.interruption = Interrupted(cause_of(self.signal)) if self.signal else None

    def measure(self, step: int, metrics: Mapping[str, Any], rate: Any) -> StepEnded:
        """Take in a step's metrics. Several ranks learn its duration only when they sync."""
        counts = None
        if self._looks_for_counts:
            metrics, counts = self._take_counts(step, metrics)
        if type(rate) is dict:
            metrics, rate, self._measured = *_with_rates(metrics, rate), _measured_with_rates
        try:
            if self._sync_every == 1 and self._is_single:
                rate = None if rate is None else float(rate)
                self.ready.append(self._measured(step, metrics, rate))
                then, self.clock = self.clock, perf_counter()
                if self.clock >= self._next_look:
                    self.commands += self.look()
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
            self.commands += self.look()
        seconds = int(seconds * 1e6) / 1e6  # whole microseconds are short to write
        return StepEnded(seconds, counts=counts) if counts else StepEnded(seconds)

    def _take_counts(
        self, step: int, metrics: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Mapping[str, int]]:
        """The other metrics, and the counts of all ranks. They never wait for a sync."""
        means, counts = split_counts(metrics)
        if not self._is_single:
            if self._gave_fillers(step - 1):  # which a step of the user's own cannot tell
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

    def look(self) -> list[Command]:
        """Any new commands, for which it goes to the disk five times a second at most."""
        if self._mailbox is None or (now := perf_counter()) < self._next_look:
            return []
        self._next_look = now + _LOOK_SECONDS
        if (deadline := self._deadline) is None:
            return self._mailbox.take()
        if deadline.look():
            self._signals.receive(DEADLINE)
        return self._mailbox.take() + [TIMED_SAVE] * deadline.takes_a_trial()

    def fetch(self) -> None:
        if self._meter.waiting:
            self.sync()

    def sync(self) -> None:
        """One transfer and one collective, for metrics, clock, signals and background failures."""
        since, save_failed = perf_counter() - self.clock, self._saving.error is not None
        rows = [(step, as_sums(metrics), rate) for step, metrics, rate in self._meter.take_rows()]
        commands = self.look()
        mine = _Window(rows, since, self._signals.received, save_failed, commands)
        window: _Window = self._ranks.combine(mine, _merge_windows)
        if window.save_failed:
            self._saving.wait()
        if window.rows is None:
            raise RankError("the ranks have taken different steps. Call runner.step on every rank.")
        self.ready.extend(self._measured(n, as_means(sums), rate) for n, sums, rate in window.rows)
        self.commands += window.commands
        self.clock += since
        self._unreported_seconds += window.seconds
        self._accept(window.signal)

    def _poll_signals(self, step: int) -> None:
        """Between syncs, agree on signals if steps are so slow that waiting could cost the save.

        It fetches no metrics, so it changes no event and no result.
        """
        last_step, last_time = self._last_poll
        self._last_poll = step, perf_counter()
        seconds = (self._last_poll[1] - last_time) / (step - last_step)
        commands = self.look()
        mine = seconds, self._signals.received, commands
        pace, number, commands = self._ranks.combine(mine, _slowest_and_first)
        self.commands += commands
        self._accept(number)
        self._next_poll = step + max(1, int(_SIGNAL_SECONDS / max(pace, 1e-3)))

    def agree(self, event: Event) -> Event:
        """The event with its metrics averaged over the ranks."""
        if not self._is_single and isinstance(event, Evaluated | TrialEvaluated | Measured):
            return evolve(event, metrics=mean_over_ranks(event.metrics, self._ranks))
        return event
