"""Policies, and the two functions that apply them.

A policy is any callable `(state, event) -> (state, effects)`. It decides and never acts. `reduce`
first moves the counters, so every policy in a chain sees the same position, whatever its place.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import TypeAlias

from attrs import evolve, field, frozen

from functrain.core import checks
from functrain.core.effects import Effect
from functrain.core.events import (
    CheckpointsRemoved,
    EpochEnded,
    Evaluated,
    Event,
    Failed,
    Interrupted,
    Measured,
    RunStarted,
    StepEnded,
)
from functrain.core.state import ScheduleState, Score, TrainState, replace
from functrain.errors import ConfigError

Transition: TypeAlias = tuple[TrainState, Sequence[Effect]]
Policy: TypeAlias = Callable[[TrainState, Event], Transition]

POLICY = "a policy: a callable (state, event) -> (state, effects)"


def reduce(
    policy: Policy, state: TrainState, event: Event
) -> tuple[TrainState, tuple[Effect, ...]]:
    """Advance the counters for `event`, then apply `policy`.

    >>> state, effects = reduce(chain(), TrainState(), StepEnded())
    >>> state.step, state.batch, effects
    (1, 1, ())
    """
    if isinstance(event, StepEnded):
        step, batch, elapsed = state.step + 1, state.batch + 1, state.elapsed + event.seconds
        state = replace(state, step=step, batch=batch, elapsed=elapsed, saves=0)
    elif not isinstance(event, Measured):
        state = _advance(state, event)
    return (policy if type(policy) is Chain else Chain((policy,))).apply(state, event)


def _advance(state: TrainState, event: Event) -> TrainState:
    """The counters after any event but the two that come every step."""
    match event:
        case EpochEnded():
            return replace(state, epoch=state.epoch + 1, batch=0)
        case Evaluated():
            return replace(state, evaluations=state.evaluations + 1)
        case RunStarted():
            return replace(state, stopped=None, schedule=ScheduleState(scale=state.schedule.scale))
        case Interrupted():
            return state.stop("interrupted", f"interrupted by {event.cause}")
        case Failed():
            return state.stop("failed", event.message or "an exception ended the run")
        case CheckpointsRemoved():
            return _forget(state, frozenset(event.names))
        case type():
            raise ConfigError(f"an event is an instance: write {event.__name__}(), with brackets")
    return state


def _forget(state: TrainState, gone: frozenset[str]) -> TrainState:
    def unsaved(score: Score) -> Score:
        return evolve(score, checkpoint=None) if score.checkpoint in gone else score

    def without(tables: Mapping[str, Sequence[object]]) -> dict[str, list[object]]:
        return {
            owner: [row for row in rows if getattr(row, "checkpoint", row) not in gone]
            for owner, rows in tables.items()
        }

    best = {name: unsaved(score) for name, score in state.best.items()}
    return evolve(state, best=best, top_k=without(state.top_k), held=without(state.held))


@frozen
class Chain:
    policies: tuple[Policy, ...]
    # Who to call for the two events of every step. Built-ins list in `_ignores` those they skip.
    _listeners: Mapping[type, Sequence[Policy]] = field(init=False, eq=False, repr=False)

    @_listeners.default
    def _find_listeners(self) -> Mapping[type, Sequence[Policy]]:
        return {
            kind: [each for each in self.policies if kind not in getattr(each, "_ignores", ())]
            for kind in (StepEnded, Measured)
        }

    def apply(self, state: TrainState, event: Event) -> tuple[TrainState, tuple[Effect, ...]]:
        effects: tuple[Effect, ...] = ()
        for policy in self._listeners.get(type(event), self.policies):
            result = policy(state, event)
            try:
                state, requested = result
                if requested != ():
                    effects += tuple(requested)
            except (TypeError, ValueError):
                raise _not_a_transition(policy, event, result) from None
            if type(state) is not TrainState:
                raise _not_a_transition(policy, event, result)
        return state, effects

    __call__ = apply


def _not_a_transition(policy: Policy, event: Event, result: object) -> ConfigError:
    return ConfigError(
        f"the policy {getattr(policy, '__name__', policy)} returned {result!r:.80} for "
        f"{type(event).__name__}. A policy returns (state, [effects]), and `state, ()` for "
        "events that it ignores."
    )


def chain(*policies: Policy) -> Policy:
    """One policy that applies these in turn and joins their effects. Chains nest."""
    members: list[Policy] = []
    for policy in policies:
        checks.function("each argument of chain", policy, POLICY)
        module = policy.__module__ if isinstance(policy, FunctionType) else None
        if module and module.startswith("functrain.policies."):
            raise ConfigError(f"{policy.__name__} builds a policy: write {policy.__name__}(...)")
        members += policy.policies if isinstance(policy, Chain) else [policy]
    _refuse_rivals(members)
    return Chain(tuple(members))


def _refuse_rivals(policies: Sequence[Policy]) -> None:
    """Two built-ins with one memory would overwrite each other, and the order would matter."""
    owners: dict[str, Policy] = {}
    for policy in policies:
        memory = getattr(policy, "_memory", None)
        if memory in owners:
            raise ConfigError(
                f"{owners[memory]} and {policy} both manage {memory!r}. Keep one of them. "
                "To act at two periods, join the triggers with |."
            )
        if memory is not None:
            owners[memory] = policy


def members(policy: Policy) -> Iterator[Policy]:
    """The policies that `policy` applies unconditionally."""
    yield from policy.policies if isinstance(policy, Chain) else (policy,)
