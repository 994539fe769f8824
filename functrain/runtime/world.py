"""The real `World`: it hands each effect to the layer that carries it out."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any

from functrain.core import checks
from functrain.core.description import shown
from functrain.core.effects import (
    BUILT_IN,
    Effect,
    EnterStage,
    Evaluate,
    Log,
    LogStatistics,
    RemoveCheckpoints,
    Restore,
    RestoreBest,
    Save,
    SetRate,
    StepObject,
    Trace,
)
from functrain.core.events import (
    Evaluated,
    Event,
    Measured,
    RunStarted,
    StageEnded,
    StepEnded,
    TrialEvaluated,
)
from functrain.core.state import Kind, TrainState
from functrain.distributed import progress
from functrain.distributed.interruption import EvaluationCutShort, interruptible
from functrain.distributed.reductions import Sums, Totals, add_sums, as_means, as_sums
from functrain.errors import CheckpointError, EffectError
from functrain.runtime.evaluators import no_metrics, run_evaluators
from functrain.runtime.handlers import hand_over
from functrain.runtime.layouts import find_layout
from functrain.runtime.sync import Sync
from functrain.tensors import rng
from functrain.trackers.report import Throughput
from functrain.trackers.statistics import statistics
from functrain.trackers.values import loggable, printable

if TYPE_CHECKING:
    from functrain.runtime.run import Run

_ANOTHER_STAGES = (
    "These may be an earlier stage's weights, since the best is the run's. If a handler has "
    "replaced a layer, give the later stage's metric another name, or drop its restore_best."
)


class RunWorld(Sync):
    def __init__(self, run: "Run", step: int) -> None:
        saving = run.store.background
        super().__init__(step, run.ranks, run.signals, saving, run.sync_every, run.logs.mailbox)
        self._run, self._repetition = run, run.logs.repetition
        has_stages = run.ranks.any(any(run.store.elsewhere.values()))
        layout = find_layout({**run.objects, **run.store.objects}, run.ranks, has_stages=has_stages)
        self._data_totals = Totals(layout.data) if layout.data else None
        self._is_pipeline = layout.is_pipeline
        self._store, self._journal, self._optimizers = run.store, run.logs.journal, run.optimizers
        self._throughput = Throughput(TrainState(step))
        self._event: Event = None
        # Set once an exception has parted this rank from the others.
        self.alone = False

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        self._event = event
        if self._journal is not None:
            self._journal.waiting.append(event)
        if type(event) is Measured:
            self._run.trackers.measured(event.step)
        elif type(event) is not StepEnded:
            if self._journal is not None:
                self._journal.flush()  # a user's event may be mutable, so it cannot wait
            if type(event) is RunStarted:
                self._throughput, self._has_counts = Throughput(state), bool(state.counts)
            elif type(event) is StageEnded:
                self._store.restore_streams(finally_=True)  # its successor's handler may draw
            self._run.logs.update_outline(state)
        if self._repetition is not None and not self._repetition.see(event):
            self._repetition = None

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def perform(self, effect: Effect, state: TrainState) -> None:
        if type(effect) is SetRate:
            self._optimizers.apply(effect)
        elif self.alone:
            # One failing handler must not cost the others, or the dump, their turn.
            with as_warning(f"could not carry out {shown(effect):.80}"):
                self._perform(effect, state)
        else:
            self._perform(effect, state)
        if self._run.on_effect is not None:
            self._run.on_effect(effect)

    def _perform(self, effect: Effect, state: TrainState) -> None:
        run = self._run
        is_own = type(effect) not in BUILT_IN and type(effect) is not EnterStage
        is_handled = is_own and hand_over(run.handlers, effect, state, run.ranks, self.alone)
        # A user's subclass also does what its base does. The driver sees to those that wait.
        match effect:
            case SetRate():
                self._optimizers.apply(effect)
            case EnterStage():
                run.entrances.enter(effect, state)
            case Restore():
                try:
                    self._restore(effect)
                except CheckpointError as error:
                    if len(state.stages) < 2:
                        raise
                    raise CheckpointError(f"{error} {_ANOTHER_STAGES}") from error
            case Log():
                pace = {} if isinstance(self._event, Evaluated) else self._throughput.read(state)
                run.trackers.log(loggable({**pace, **effect.values}), effect.step, state.step)
            case LogStatistics():
                run.trackers.log(statistics(self._object(effect), effect), state.step, state.step)
            case StepObject():
                self._object(effect).step(*(() if effect.value is None else (effect.value,)))
            case Trace():
                rank = f"[rank {run.ranks.rank}] " if run.ranks.size > 1 else ""
                sys.stderr.write(f"{rank}{printable(effect.line)}\n")
            case _ if not (
                is_handled or isinstance(effect, Save | RestoreBest | RemoveCheckpoints)
            ):
                raise EffectError(
                    f"a policy asks for {shown(effect):.200}, and nothing here can do that. "
                    f"Pass handlers={{{type(effect).__name__}: a function (effect, state)}}."
                )

    def _object(self, effect: LogStatistics | StepObject) -> Any:
        if effect.name not in self._run.objects:
            raise EffectError(
                f"a policy asks for {effect}, but objects has no {effect.name!r}. "
                + checks.alternatives(effect.name, self._run.objects)
            )
        return self._run.objects[effect.name]

    def evaluate(self, request: Evaluate, state: TrainState) -> Event:
        if self.interruption:
            return self.interruption
        sums: Sums | None
        try:
            with (
                self._aside(),
                interruptible(lambda: bool(self._signals.received), self._ranks, self._is_pipeline),
            ):
                sums = as_sums(run_evaluators(self._run.evaluators, request.name))
        except EvaluationCutShort:
            sums = None
        if (sums := self._ranks.combine(sums, _add_if_complete)) is None:
            self.sync()
            return self.interruption
        if not sums:
            raise no_metrics(request.name)
        return (TrialEvaluated if request.trial else Evaluated)(as_means(sums), name=request.name)

    def is_cut_off(self) -> bool:
        return False

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        with self._aside():
            if kind == "dump":
                self._store.dump(state, name, self._run.objects)
            else:
                self._ranks.all_do(lambda: self._run.validation.check_save(kind, state.step))
                self._store.save(state, name, kind, self._run.bookmarks)
        self.note_commits()

    def remove(self, keep: frozenset[str]) -> None:
        self._store.background.wait()
        self.note_commits()
        self._store.remove_all_but(
            keep, lambda names: self.note("removed", checkpoints=names, durable=True)
        )

    def can_restore(self, effect: Restore) -> bool:
        if self.alone:
            return True  # finding out takes a collective
        with self._aside():
            return self._run.restorer.can_restore(effect)

    def _restore(self, effect: Restore) -> None:
        if effect.weights_only:
            self._ranks.all_do(self._run.validation.check_has_weights)
        settings = self._optimizers.settings()
        with self._aside():
            self._run.restorer.restore(effect)
        if effect.weights_only:
            self._optimizers.after_new_weights()
        else:
            self._optimizers.put_back(settings)
        self.note("restored", checkpoint=effect.checkpoint, weights_only=effect.weights_only)

    def note_commits(self) -> None:
        while self._store.committed:
            name, kind = self._store.committed.popleft()
            self.note("saved", checkpoint=name, kind=kind)

    def note(self, record: str, **fields: Any) -> None:
        if self._journal is not None:
            self._journal.note(record, **fields)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work that is not training: it moves neither the random streams nor the throughput."""
        started = perf_counter()
        progress.tick()
        with rng.shielded():
            yield
        progress.tick()
        self._throughput.exclude(perf_counter() - started)


def _add_if_complete(left: Sums | None, right: Sums | None) -> Sums | None:
    return None if left is None or right is None else add_sums(left, right)


@contextmanager
def as_warning(what: str) -> Iterator[None]:
    """On the way out, a second failure must not hide the first."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{what}: {error}", stacklevel=3)
