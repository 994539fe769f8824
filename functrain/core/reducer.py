"""Policies, and the functions that apply and join them.

A policy is any callable `(state, event) -> (state, effects)`. It decides and never acts. `reduce`
first moves the counters, so every policy in a chain sees the same position, whatever its place.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import TypeAlias

from attrs import astuple, evolve, frozen

from functrain.core import checks
from functrain.core.commands import obey
from functrain.core.declaration import Declaration, declaration_of, joined
from functrain.core.description import Described, call, shown
from functrain.core.effects import Effect, Transition
from functrain.core.events import (
    BatchesSkipped,
    CheckpointsRemoved,
    Diverged,
    EpochEnded,
    Evaluated,
    Event,
    Failed,
    Forked,
    Interrupted,
    RunStarted,
    StepEnded,
    Told,
)
from functrain.core.state import ScheduleState, Score, Stop, TrainState, after_step, replace
from functrain.core.values import assoc
from functrain.errors import ConfigError

Policy: TypeAlias = Callable[[TrainState, Event], Transition]

_FINISHED, _TOLD_TO_FINISH = "told/finish", Stop("finished", "told to finish")


def reduce(
    policy: Policy, state: TrainState, event: Event
) -> tuple[TrainState, tuple[Effect, ...]]:
    """Advance the counters of `state` for `event`, then apply `policy`.

    >>> state, effects = reduce(chain(), TrainState(), StepEnded())
    >>> state.step, state.batch, effects
    (1, 1, ())
    """
    return apply((policy, obey) if type(event) is Told else (policy,), advance(state, event), event)


def advance(state: TrainState, event: Event) -> TrainState:
    """The counters after `event`."""
    match event:
        case StepEnded():
            return after_step(state, event)
        case EpochEnded():
            return replace(state, epoch=state.epoch + 1, batch=0)
        case Evaluated(name=name):
            if name is not None:
                named = assoc(state.evaluated, name, state.evaluated.get(name, 0) + 1)
                state = replace(state, evaluated=named)
            return replace(state, evaluations=state.evaluations + 1)
        case RunStarted():
            stopped = _TOLD_TO_FINISH if _FINISHED in state.slots else None
            schedule = ScheduleState(scale=state.schedule.scale)
            return replace(state, stopped=stopped, schedule=schedule)
        case Told("finish"):
            return state.with_slot(_FINISHED, True).stop(*astuple(_TOLD_TO_FINISH))
        case Told("pause"):
            return state.stop("interrupted", "told to pause")
        case Forked(lacks):
            state = _forget(_without_bests_in(state, lacks), frozenset(lacks))
            return evolve(state, slots={k: v for k, v in state.slots.items() if k != _FINISHED})
        case Interrupted():
            return state.stop("interrupted", f"interrupted by {event.cause}")
        case BatchesSkipped(steps):
            return replace(
                state, batch=state.batch + steps, skipping=max(state.skipping - steps, 0)
            )
        case Diverged():
            return state.stop("diverged", event.message)
        case Failed():
            return state.stop("failed", event.message or "an exception ended the run")
        case CheckpointsRemoved():
            return _forget(state, frozenset(event.names))
        case type():
            raise ConfigError(f"an event is an instance: write {event.__name__}(), with brackets")
    return state


def _without_bests_in(state: TrainState, gone: Sequence[str]) -> TrainState:
    best = {}
    for name, score in state.best.items():
        ranked = (
            each for each in (score, *state.top_k.get(name, ())) if each.checkpoint not in gone
        )
        if first := next(ranked, None):
            best[name] = first
    return evolve(state, best=best)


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


def apply(
    policies: Iterable[Policy], state: TrainState, event: Event
) -> tuple[TrainState, tuple[Effect, ...]]:
    """Call these policies in turn, and join their effects."""
    effects: tuple[Effect, ...] = ()
    for policy in policies:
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


def name_of(policy: Policy) -> str:
    return getattr(policy, "__name__", None) or shown(policy)


def _not_a_transition(policy: Policy, event: Event, result: object) -> ConfigError:
    policy = getattr(policy, "__self__", policy)
    return ConfigError(
        f"the policy {name_of(policy)} returned {shown(result):.80} for "
        f"{type(event).__name__}. A policy returns (state, [effects]), and `state, ()` for "
        "events that it ignores."
    )


@frozen
class Chain(Described):
    policies: tuple[Policy, ...]

    @property
    def declaration(self) -> Declaration:
        return joined([declaration_of(each) for each in self.policies])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        return apply(self.policies, state, event)

    def _built_by(self) -> object:
        return call("chain", *self.policies)


def chain(*policies: Policy) -> Policy:
    """One policy that applies these `policies` in turn and joins their effects. Chains nest."""
    found: list[Policy] = []
    for policy in policies:
        check_policy("each argument of chain", policy)
        found += [_beside(found, member) for member in members(policy)]
    return Chain(tuple(found))


def check_policy(name: str, policy: object) -> None:
    checks.function(name, policy, "a policy: a callable (state, event) -> (state, effects)")
    # By its signature, so that a user's builder gets the same advice as ours.
    is_function = isinstance(policy, FunctionType) and "state" not in policy.__code__.co_varnames
    if is_function and policy.__annotations__.get("return") is Policy:
        builder = getattr(policy, "__name__", "")
        raise ConfigError(f"{builder} builds a policy: write {builder}(...)")


def _beside(earlier: Iterable[Policy], policy: Policy) -> Policy:
    """Two policies with one job or one memory would undo each other's work."""
    ours = declaration_of(policy)
    for rival in earlier:
        theirs = declaration_of(rival)
        if jobs := set(ours.manages) & set(theirs.manages):
            raise ConfigError(
                f"{shown(rival)} and {shown(policy)} both manage {min(jobs)!r}. Keep one of them. "
                "If they differ only in their periods, join the triggers with |."
            )
        for memory in sorted(set(ours.memory) & set(theirs.memory)):
            policy = _TakingTurns(policy, rival, memory)
    return policy


@frozen
class _TakingTurns(Described):
    """Whether two conditions take turns can be told only as the events come."""

    policy: Policy
    rival: Policy
    memory: str

    @property
    def declaration(self) -> Declaration:
        return declaration_of(self.policy)

    def __call__(self, state: TrainState, event: Event) -> Transition:
        result = self.policy(state, event)
        if self._changes(state, result) and self._changes(state, self.rival(state, event)):
            raise ConfigError(
                f"{shown(self.rival)} and {shown(self.policy)} share the memory {self.memory!r}, "
                f"and both act on this {type(event).__name__}, which would count twice. Keep one "
                "of them, or let their conditions take turns."
            )
        return result

    def _changes(self, state: TrainState, result: Transition) -> bool:
        return bool(result[0].slots.get(self.memory) != state.slots.get(self.memory))

    def _built_by(self) -> object:
        return self.policy


def members(policy: Policy) -> tuple[Policy, ...]:
    """The policies that `policy` applies unconditionally."""
    return policy.policies if isinstance(policy, Chain) else (policy,)


@frozen
class Declared(Described):
    policy: Policy
    declaration: Declaration

    def __call__(self, state: TrainState, event: Event) -> Transition:
        return self.policy(state, event) if self.declaration.needs(state, event) else (state, ())

    def _built_by(self) -> object:
        return call("declare", self.policy) if isinstance(self.policy, Chain) else self.policy


def declare(policy: Policy, declaration: Declaration) -> Policy:
    """`policy` with this `declaration`. It is shown only the events that the declaration needs.

    >>> def count(state, event):
    ...     return state.with_slot("epochs", state.slot("epochs", 0) + 1), ()
    >>> policy = declare(count, Declaration(events=[EpochEnded], memory=["epochs"]))
    >>> [reduce(policy, TrainState(), event)[0].slots for event in (StepEnded(), EpochEnded())]
    [{}, {'epochs': 1}]
    """
    check_policy("policy", policy)
    if not isinstance(declaration, Declaration):
        raise ConfigError(f"declaration must be a Declaration, got {declaration!r:.80}")
    inner = declaration_of(policy)
    if inner.events is not None or isinstance(policy, Chain):  # what its parts say still holds
        both = joined([declaration, inner])
        own = {name: getattr(declaration, name) for name in ("events", "triggers", "late_metrics")}
        declaration = evolve(both, **own)
    return Declared(policy, declaration)
