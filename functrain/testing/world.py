"""A run in memory. It dispatches events in the runner's order, through the same `settle`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from attrs import define, field

from functrain.core.effects import Effect, Evaluate, Restore, SetRate
from functrain.core.events import (
    EpochEnded,
    Evaluated,
    Event,
    Failed,
    Measured,
    StepEnded,
    TrialEvaluated,
)
from functrain.core.reducer import Policy
from functrain.core.settle import Kind, Stored, expendable, settle
from functrain.core.state import TrainState
from functrain.errors import CheckpointError


class Reduction(NamedTuple):
    """An event, and the state and effects that the policy answered with."""

    event: Event
    state: TrainState
    effects: tuple[Effect, ...]


class Saved(NamedTuple):
    kind: Kind
    state: TrainState


@define
class MemoryRun:
    """A runner and its `World` in one. `score` stands for the evaluation, `disk` for the folder."""

    policy: Policy
    score: Callable[[Evaluate], Mapping[str, Any]]
    state: TrainState
    disk: dict[str, Saved] = field(factory=dict)
    sync_every: int = 1
    history: list[Reduction] = field(factory=list, init=False)
    restores: list[str] = field(factory=list, init=False)
    _optimizers: set[str] = field(factory=set, init=False)
    _waiting: list[Measured] = field(factory=list, init=False)
    _rates: dict[tuple[bool, bool], float] = field(factory=dict, init=False)

    def step(self, metrics: Mapping[str, Any], seconds: float) -> None:
        # The narrowest schedule that covers the first group decides its rate.
        rate = self._rates[max(self._rates)] if self._rates else None
        if len(self._optimizers) > 1:
            rate = None  # only the runner's objects say which optimizer comes first
        self._waiting.append(Measured(self.state.step + 1, metrics, rate))
        self._settle(StepEnded(seconds))
        if self.state.step % self.sync_every == 0:
            self.flush()

    def dispatch(self, event: Event) -> None:
        if isinstance(event, Failed):
            self._waiting.clear()  # after an exception the runner fetches nothing from the device
        self.flush()
        if self.state.healthy or not isinstance(event, EpochEnded):
            self._settle(event)

    def flush(self) -> None:
        while self._waiting:
            self._settle(self._waiting.pop(0))

    def _settle(self, event: Event) -> None:
        self.state = settle(self.policy, self.state, event, self)

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        self.history.append(Reduction(event, state, tuple(effects)))

    def perform(self, effect: Effect, state: TrainState) -> None:
        match effect:
            case SetRate(setting="lr", group=None | 0):
                self._optimizers.update(filter(None, [effect.optimizer]))
                self._rates[effect.group is not None, effect.optimizer is not None] = effect.value
            case Restore(checkpoint=name, weights_only=weights_only):
                if name not in self.disk:
                    raise CheckpointError(
                        f"a policy asked to restore {name!r}, which would not be on disk. There "
                        f"would be: {list(self.disk)}. Keep a checkpoint with state.hold(...)."
                    )
                if self.disk[name].kind == "weights" and not weights_only:
                    raise CheckpointError(
                        f"{name!r} would have weights only, so the optimizer cannot be rolled "
                        "back to it. Use Restore(..., weights_only=True)."
                    )
                self.restores.append(name)

    def measurements(self) -> Iterable[Measured]:
        waiting, self._waiting = self._waiting, []
        return waiting

    def evaluate(self, request: Evaluate, state: TrainState) -> Event:
        return (TrialEvaluated if request.trial else Evaluated)(self.score(request))

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        if name in self.disk and not state.healthy and name not in state.checkpoints:
            name = next(free for n in count(2) if (free := f"{name}-{n}") not in self.disk)
        self.disk.pop(name, None)
        self.disk[name] = Saved(kind, state)
        stored = [Stored(key, each.kind, each.state.checkpoints) for key, each in self.disk.items()]
        for old in expendable(stored):
            del self.disk[old]

    def remove(self, keep: frozenset[str]) -> None:
        self.disk = {
            name: saved for name, saved in self.disk.items() if name in keep or saved.kind == "dump"
        }
