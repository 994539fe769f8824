"""The real `World` behind a runner: devices, ranks, clocks, signals, checkpoints and logs."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from attrs import evolve

from functrain.checkpoint.objects import refuse_ruined
from functrain.core.effects import Effect, Evaluate, Log, Restore, SetRate
from functrain.core.events import Evaluated, Event, Interrupted, Measured, TrialEvaluated
from functrain.core.settle import Kind
from functrain.core.state import TrainState
from functrain.core.values import as_metrics
from functrain.distributed.interruption import EvaluationCutShort, interruptible
from functrain.distributed.ranks import Ranks
from functrain.errors import EffectError, MetricError, RankError
from functrain.journal.writer import Journal
from functrain.runtime.checkpointer import Checkpointer
from functrain.runtime.ending import as_warning
from functrain.runtime.performer import Performer
from functrain.runtime.report import Throughput
from functrain.runtime.signals import Signals
from functrain.tensors import random_streams
from functrain.tensors.meter import Meter, mean_over_ranks
from functrain.trackers.broadcast import Broadcast

Evaluator = Callable[[], Mapping[str, Any] | None]

_SIGNAL_SECONDS = 2.0


class RunWorld:
    def __init__(
        self,
        state: TrainState,
        *,
        ranks: Ranks,
        signals: Signals,
        evaluator: Evaluator | None,
        performer: Performer,
        checkpointer: Checkpointer,
        trackers: Broadcast,
        journal: Journal | None,
    ) -> None:
        self._ranks, self._signals, self._evaluator = ranks, signals, evaluator
        self._performer, self._checkpointer = performer, checkpointer
        self._trackers, self._journal = trackers, journal
        self._throughput = Throughput(state.step)
        self._clock, self._unreported_seconds = perf_counter(), 0.0
        self._event: Event = None
        self._agreed_signal: int | None = None
        self._next_poll, self._last_poll = 0, (state.step, self._clock)
        self.meter = Meter()
        self.state = state
        self.rollbacks = 0
        # Set once an exception has parted this rank from the others.
        self.alone = False

    # What the ranks must agree on before it becomes an event.

    def sync(self) -> None:
        """One transfer and one collective, for metrics, clock, signals and background failures."""
        save_failed = self._checkpointer.background.error is not None
        mine = (
            self.meter.take_rows(),
            perf_counter() - self._clock,
            self._signals.received,
            save_failed,
        )
        rows, seconds, signals, failures = zip(*self._ranks.gather(mine), strict=True)
        if any(failures):
            self._checkpointer.background.wait()
        if len({tuple(row[0] for row in of_rank) for of_rank in rows}) > 1:
            raise RankError("the ranks have taken different steps. Call runner.step on every rank.")
        self.meter.accept(rows)
        self._clock += mine[1]
        self._unreported_seconds += seconds[0]
        self._agreed_signal = self._agreed_signal or next(filter(None, signals), None)

    def poll_signals(self, step: int) -> None:
        """Between syncs, agree on signals if steps are so slow that waiting could cost the save.

        It fetches no metrics, so it changes no event and no result.
        """
        if step >= self._next_poll:
            last_step, last_time = self._last_poll
            self._last_poll = step, perf_counter()
            mine = (self._last_poll[1] - last_time) / (step - last_step), self._signals.received
            paces, signals = zip(*self._ranks.gather(mine), strict=True)
            self._agreed_signal = self._agreed_signal or next(filter(None, signals), None)
            self._next_poll = step + max(1, int(_SIGNAL_SECONDS / max(*paces, 1e-3)))

    def take_seconds(self) -> float:
        """The time since the last call. Several ranks learn it only when they sync."""
        seconds, self._unreported_seconds = self._unreported_seconds, 0.0
        if self._ranks.size == 1:
            now = perf_counter()
            seconds, self._clock = seconds + now - self._clock, now
        return int(seconds * 1e6) / 1e6  # whole microseconds are short, and quick to write

    @property
    def signal(self) -> int | None:
        """A signal that every rank knows of."""
        return self._signals.received if self._ranks.size == 1 else self._agreed_signal

    def interruption(self) -> Interrupted:
        return Interrupted(signal.Signals(self.signal).name) if self.signal else Interrupted()

    def agree(self, event: Event) -> Event:
        """The event with its metrics averaged over the ranks."""
        if self._ranks.size > 1 and isinstance(event, Evaluated | TrialEvaluated | Measured):
            return evolve(event, metrics=mean_over_ranks(self._ranks.gather(event.metrics)))
        return event

    # The `World` protocol.

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        self._event, self.state = event, state
        if self._journal is not None:
            self._journal.append(event)

    def perform(self, effect: Effect, state: TrainState) -> None:
        if type(effect) is SetRate:
            self._performer.optimizers.apply(effect)
            return
        if isinstance(effect, Restore):
            self._restore(effect)
            return
        if isinstance(effect, Log) and not isinstance(self._event, Evaluated):
            effect = Log(effect.step, {**self._throughput.read(state.step), **effect.values})
        if not self.alone:
            self._performer.perform(effect, state)
            return
        # One failing handler must not cost the others, or the dump, their turn.
        with as_warning(f"could not carry out {effect!r:.80}"):
            self._performer.perform(effect, state, alone=True)

    def measurements(self) -> Iterator[Measured]:
        if self.alone:
            return
        if self.meter.waiting:
            self.sync()
        while self.meter.ready:
            yield self.meter.ready.popleft()

    def evaluate(self, request: Evaluate, state: TrainState) -> Event:
        if self._evaluator is None:
            raise EffectError(
                "a policy asks for an evaluation, but the runner has no evaluator. "
                "Pass evaluate=, a function that returns a dict of metrics."
            )
        if self.signal:
            return self.interruption()
        metrics: Mapping[str, float] | None
        try:
            with self._aside(), interruptible(lambda: bool(self._signals.received), self._ranks):
                result = self._evaluator()
                metrics = as_metrics({} if result is None else result)
        except EvaluationCutShort:
            metrics = None
        by_rank = self._ranks.gather(metrics)
        complete = [each for each in by_rank if each is not None]
        if len(complete) < len(by_rank):
            self.sync()
            return self.interruption()
        if not any(complete):
            raise MetricError("evaluate= returned no metrics. It must return a dict of numbers.")
        return (TrialEvaluated if request.trial else Evaluated)(mean_over_ranks(complete))

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        with self._aside():
            if kind == "dump":
                self._checkpointer.dump(state, name)
            else:
                # A loss is from before its update, so a NaN gradient can pass every guard unseen.
                self._ranks.on_each(lambda: refuse_ruined(self._performer.objects, state.step))
                self._checkpointer.save(state, name, kind, self._bookmarks)
        self.note_commits()

    def remove(self, keep: frozenset[str]) -> None:
        self._checkpointer.background.wait()
        self.note_commits()
        self._ranks.on_main(self._note_removal)
        self._checkpointer.remove_all_but(keep)

    def note_commits(self) -> None:
        while self._checkpointer.committed:
            name, kind = self._checkpointer.committed.popleft()
            if self._journal is not None:
                self._journal.note("saved", checkpoint=name, kind=kind)

    def _note_removal(self) -> None:
        if self._journal is not None:
            self._journal.note("removed")
            self._journal.flush(durable=True)

    def _bookmarks(self) -> dict[str, Any]:
        journal = self._journal.position() if self._journal else None
        return {
            "journal": journal,
            "trackers": self._trackers.flush(),
            "optimizers": self._performer.optimizers.as_built(),
        }

    def _restore(self, effect: Restore) -> None:
        settings = self._performer.optimizers.settings()
        with self._aside():
            self._checkpointer.restore(effect)
        if not effect.weights_only:
            self._performer.optimizers.put_back(settings)
        self.rollbacks += 1
        if self._journal is not None:
            self._journal.note(
                "restored", checkpoint=effect.checkpoint, weights_only=effect.weights_only
            )

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work that is not training: it moves neither the random streams nor the throughput."""
        started = perf_counter()
        with random_streams.shielded():
            yield
        self._throughput.exclude(perf_counter() - started)
