"""Settle, then save: the order in which an event's consequences happen.

The runner, the simulator, replay and the host adapters all call `settle`, each with its own
`World`, so they cannot disagree about it.

1. The event is reduced. Effects such as rates, logs and rollbacks are performed at once.
2. If weights are to be evaluated or saved, the guards first see every step's metrics.
3. The evaluation runs and is reduced.
4. All requests to save become one checkpoint of the settled state, unless the run diverged.
5. The best weights are restored, and then checkpoints are removed, if that was asked.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

from attrs import frozen

from functrain.core.effects import Effect, Evaluate, RemoveCheckpoints, Restore, RestoreBest, Save
from functrain.core.events import CheckpointsRemoved, Event, Failed, Measured
from functrain.core.reducer import Policy, reduce
from functrain.core.state import TrainState, replace, step_name
from functrain.errors import EffectError

# A dump is written as an exception ends the run. It is never resumed from, and never deleted.
Kind = Literal["resumable", "weights", "dump"]

_DEFERRED = (Evaluate, Save, RestoreBest, RemoveCheckpoints)


class World(Protocol):
    """Whatever carries out effects: a real run, a simulation or a recording."""

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        """Note that `event` was reduced, with this result."""

    def perform(self, effect: Effect, state: TrainState) -> None:
        """Carry out any effect that the methods below do not cover."""

    def measurements(self) -> Iterable[Measured]:
        """Hand over the metrics of all steps that policies have not yet seen."""

    def evaluate(self, request: Evaluate, state: TrainState) -> Event | None:
        """Return the result, or the event that cut it short, or None if there is neither."""

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        """Commit a checkpoint, then delete those that `expendable` names."""

    def remove(self, keep: frozenset[str]) -> None:
        """Delete all the run's checkpoints except these and dumps."""


def settle(policy: Policy, state: TrainState, event: Event, world: World) -> TrainState:
    """Reduce `event`, carry out everything that follows from it, and return the settled state."""
    before = state
    requests: list[Effect] = []
    state = _react(policy, state, event, world, requests)
    if not requests:
        if state.held is not before.held:
            _refuse_unsaved(state)
        return state

    for measured in world.measurements():
        state = _react(policy, state, measured, world, requests)
    for request in (Evaluate(trial=True), Evaluate()):
        if request in requests and state.healthy:
            answer = world.evaluate(request, state)
            if answer is not None:
                state = _react(policy, state, answer, world, requests)

    if saves := [request for request in requests if isinstance(request, Save)]:
        state = _save(before, state, _kind(event, saves), world)
    else:
        _refuse_unsaved(state)
    return _wind_up(policy, state, requests, world) if state.healthy else state


def _react(
    policy: Policy, state: TrainState, event: Event, world: World, requests: list[Effect]
) -> TrainState:
    state, effects = reduce(policy, state, event)
    world.record(event, state, effects)
    for effect in effects:
        if isinstance(effect, _DEFERRED):
            requests.append(effect)
        else:
            world.perform(effect, state)
    return state


def _refuse_unsaved(state: TrainState) -> None:
    if state.next_checkpoint in state.checkpoints:
        raise EffectError(
            f"a policy holds the checkpoint {state.next_checkpoint!r}, but none asked to write "
            "it. Return Save() together with the state that holds it."
        )


def _kind(event: Event, saves: Sequence[Save]) -> Kind:
    if isinstance(event, Failed):
        return "dump"
    return "weights" if all(save.weights_only for save in saves) else "resumable"


def _save(before: TrainState, state: TrainState, kind: Kind, world: World) -> TrainState:
    stop, name = state.stopped, state.next_checkpoint
    if stop and stop.reason == "diverged" and kind != "dump":
        return replace(state, best=before.best, top_k=before.top_k, held=before.held)
    if stop and not stop.normal and (kind == "dump" or name not in state.checkpoints):
        # An unbroken run has no such checkpoint, so it must leave no mark on the state.
        name = f"{step_name(state.step)}-{stop.reason}"
    else:
        state = replace(state, saves=state.saves + 1)
    world.save(state, name, kind)
    return state


def _wind_up(
    policy: Policy, state: TrainState, requests: Sequence[Effect], world: World
) -> TrainState:
    for request in requests:
        score = state.best_saved(request.monitor) if isinstance(request, RestoreBest) else None
        if score and score.checkpoint:
            world.perform(Restore(score.checkpoint, weights_only=True), state)
    for request in requests:
        if isinstance(request, RemoveCheckpoints):
            best = [state.best_saved(name) for name in state.best if request.keep_best]
            keep = frozenset(score.checkpoint for score in best if score and score.checkpoint)
            if request.keep_best and not keep:
                # No best was ever saved, and the run must not be left with no weights at all.
                keep = frozenset(sorted(state.checkpoints)[-1:])
            world.remove(keep)
            removed = CheckpointsRemoved(sorted(state.checkpoints - keep))
            state = _react(policy, state, removed, world, [])
    return state


@frozen
class Stored:
    """A committed checkpoint, and the checkpoints that the state inside it holds."""

    name: str
    kind: Kind
    holds: frozenset[str]


def expendable(stored: Sequence[Stored]) -> list[str]:
    """The checkpoints to delete after a commit, given all of them, oldest first.

    The newest and the newest resumable one stay, with all that their states hold.
    """
    if not stored or stored[-1].kind == "dump":
        return []
    resumable = [each for each in stored if each.kind == "resumable"]
    keep = {name for each in (stored[-1], *resumable[-1:]) for name in (each.name, *each.holds)}
    return [each.name for each in stored if each.name not in keep and each.kind != "dump"]
