"""Policies that say when to save and what to keep."""

from attrs import frozen

from functrain.core import checks
from functrain.core.declaration import Declaration
from functrain.core.effects import RemoveCheckpoints, RestoreBest, Save, Transition
from functrain.core.events import Event, Failed, Interrupted, RunEnded, RunStarted, class_name
from functrain.core.monitor import Monitor, check_monitor
from functrain.core.reducer import Policy
from functrain.core.state import TrainState, step_name
from functrain.core.toolkit import (
    SCORE_EVENTS,
    hold_best,
    hold_next,
    hold_top_k,
    observe,
    top_k_table,
)
from functrain.core.triggers import Condition, check_trigger
from functrain.errors import ConfigError


@frozen
class KeepTopK:
    monitor: Monitor
    k: int | None
    weights_only: bool

    @property
    def declaration(self) -> Declaration:
        memory = [top_k_table(self.monitor)]
        return Declaration(events=SCORE_EVENTS, memory=memory, monitors=[self.monitor])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        state, score = observe(self.monitor, state, event)
        if score is None and not isinstance(event, RunStarted):
            return state, ()
        return hold_top_k(self.monitor, state, score, k=self.k, weights_only=self.weights_only)


def keep_top_k(monitor: Monitor, *, k: int | None = 1, weights_only: bool = False) -> Policy:
    """Keep the checkpoints of the `k` best evaluations by `monitor`, or of all with `k=None`.

    A non-finite score never ranks, and a tie keeps the earlier entry. With `weights_only` they
    leave out the optimizer and the like, and cannot be resumed from.

    >>> import functrain as ft
    >>> policy = keep_top_k(ft.Monitor("accuracy", mode="max"), k=2)
    >>> state, effects = ft.reduce(policy, ft.TrainState(step=7), ft.Evaluated({"accuracy": 0.9}))
    >>> state.top_k["accuracy"][0].checkpoint, effects
    ('step-00000007', (Save(weights_only=False),))
    """
    check_monitor(monitor)
    limit = None if k is None else checks.whole("k", k)
    return KeepTopK(monitor, limit, checks.flag("weights_only", weights_only))


@frozen
class KeepLatest:
    trigger: Condition
    n: int
    weights_only: bool

    @property
    def _memory(self) -> str:
        return "keep_latest/weights" if self.weights_only else "keep_latest"

    @property
    def declaration(self) -> Declaration:
        events = (Interrupted, RunEnded)
        return Declaration(events=events, triggers=[self.trigger], memory=[self._memory])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if isinstance(event, Interrupted):
            # Not held: the newest checkpoint stays anyway, and the table equals an unbroken run's.
            if state.slot(self._memory):
                state = state.with_slot(self._memory, None)
            return state, (Save(self.weights_only),)
        if isinstance(event, RunEnded):
            if not state.healthy or self._has_saved_the_end(state):
                return state, ()
            state = state.with_slot(self._memory, (state.step, state.epoch))
        elif not self.trigger(state, event):
            return state, ()
        return hold_next(state, self._memory, n=self.n, weights_only=self.weights_only)

    def _has_saved_the_end(self, state: TrainState) -> bool:
        held = state.held.get(self._memory, ())
        still_there = bool(held) and held[-1].startswith(step_name(state.step))
        return still_there and state.slot(self._memory) == (state.step, state.epoch)


def keep_latest(trigger: Condition, *, n: int = 1, weights_only: bool = False) -> Policy:
    """Save on `trigger` and at a normal end, keeping the last `n`. Also save when interrupted.

    With `weights_only` they leave out the optimizer and the like, and cannot be resumed from. The
    checkpoint of an interruption is extra, and goes once a newer one is committed.
    """
    check_trigger(trigger)
    return KeepLatest(trigger, checks.whole("n", n), checks.flag("weights_only", weights_only))


@frozen
class KeepMilestones:
    trigger: Condition
    weights_only: bool

    @property
    def _memory(self) -> str:
        return "keep_milestones/weights" if self.weights_only else "keep_milestones"

    @property
    def declaration(self) -> Declaration:
        return Declaration(events=(), triggers=[self.trigger], memory=[self._memory])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if not self.trigger(state, event):
            return state, ()
        return hold_next(state, self._memory, weights_only=self.weights_only)


def keep_milestones(trigger: Condition, *, weights_only: bool = False) -> Policy:
    """Save on `trigger`, and keep every one of these checkpoints.

    With `weights_only` they leave out the optimizer and the like, and cannot be resumed from.
    """
    check_trigger(trigger)
    return KeepMilestones(trigger, checks.flag("weights_only", weights_only))


@frozen
class RestoreBestAtEnd:
    monitor: Monitor

    @property
    def declaration(self) -> Declaration:
        events = (*SCORE_EVENTS, RunEnded)
        return Declaration(events=events, manages=["restore_best"], monitors=[self.monitor])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        state, score = observe(self.monitor, state, event)
        if score:
            return hold_best(self.monitor, state, score, weights_only=True)
        if isinstance(event, RunEnded) and state.healthy:
            return state, (RestoreBest(self.monitor.name),)
        return state, ()


def restore_best(monitor: Monitor) -> Policy:
    """Keep the best weights by `monitor`, and load them at a normal end, after the last save."""
    check_monitor(monitor)
    return RestoreBestAtEnd(monitor)


@frozen
class SaveOnError:
    kinds: tuple[str, ...]

    declaration = Declaration(events=[Failed])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if isinstance(event, Failed) and not set(self.kinds).isdisjoint(event.kinds):
            return state, (Save(),)
        return state, ()


def save_on_error(*kinds: type[BaseException]) -> Policy:
    """Write a dump when an exception of one of these `kinds` ends the run. Default: `Exception`.

    A dump is a checkpoint for finding out what went wrong. The step may be half done, so a run
    never resumes from a dump. The exception still propagates.
    """
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise ConfigError(f"save_on_error takes exception classes, got {kind!r}")
    return SaveOnError(tuple(map(class_name, kinds or (Exception,))))


@frozen
class RemoveAtEnd:
    keep_best: bool

    declaration = Declaration(events=[RunEnded], manages=["remove_checkpoints"])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if isinstance(event, RunEnded) and state.healthy:
            return state, (RemoveCheckpoints(self.keep_best),)
        return state, ()


def remove_checkpoints(*, keep_best: bool = True) -> Policy:
    """At a normal end, delete the run's checkpoints, except each monitor's best if `keep_best`.

    If no best was saved, the newest stays in its place. `restore_best` acts first.
    Those that the run was told to save stay too. The run cannot be continued afterwards.
    """
    return RemoveAtEnd(checks.flag("keep_best", keep_best))
