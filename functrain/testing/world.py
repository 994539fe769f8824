"""A run in memory: the driver's `World` in `simulate` and `check_laws`."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from functrain.checkpoint.lookup import check_restorable
from functrain.checkpoint.retention import Disk
from functrain.core.anatomy import parts
from functrain.core.counts import amounts, split_counts
from functrain.core.declaration import declaration_of
from functrain.core.driver import Driver
from functrain.core.effects import Effect, EnterStage, Evaluate, Restore, SetRate
from functrain.core.events import (
    BatchesSkipped,
    Evaluated,
    Event,
    Interrupted,
    Measured,
    StepEnded,
    TrialEvaluated,
)
from functrain.core.reducer import Policy
from functrain.core.state import TrainState
from functrain.core.values import flatten
from functrain.core.world import Unperformed, best_to_restore
from functrain.errors import CheckpointError


class Reduction(NamedTuple):
    """An event, and the state and effects that the policy answered with."""

    event: Event
    state: TrainState
    effects: tuple[Effect, ...]


def asks_for_evaluations(policy: Policy) -> bool:
    return any(
        isinstance(part, Evaluate) or declaration_of(part).evaluates for part in parts(policy)
    )


class MemoryRun:
    """`score` stands for the evaluation, and `disk` for the folder."""

    def __init__(
        self,
        policy: Policy,
        score: Callable[[Evaluate], Mapping[str, Any]],
        state: TrainState,
        disk: Disk,
        sync_every: int = 1,
    ) -> None:
        self.driver = Driver(policy, state, self)
        self.score, self.disk, self._sync_every = score, disk, sync_every
        self.history: list[Reduction] = []
        self.restores: list[str] = []
        self.warnings: list[str] = []
        self.ready: deque[Measured] = deque()
        self.interruption: Interrupted | None = None
        self.save, self.warn = disk.save, self.warnings.append
        self._waiting: list[Measured] = []
        self._optimizers: dict[str, dict[bool, float]] = {}
        self._rates: dict[tuple[bool, bool], float] = {}

    @property
    def rate(self) -> float | None:
        """The narrowest schedule that covers the first group decides it."""
        return self._rates[max(self._rates)] if self._rates else None

    def step(self, metrics: Mapping[str, Any], seconds: float) -> None:
        rate = self.rate
        if len(self._optimizers) > 1:
            rate = None  # only the runner's objects say which optimizer comes first
        # Beside a schedule for all, one for a single optimizer shows that there are several.
        has_several = len(self._optimizers) + any(not named for _, named in self._rates) > 1
        rates = {name: own[max(own)] for name, own in self._optimizers.items() if has_several}
        step = self.driver.state.step + 1
        means, counts = split_counts(metrics)
        self._waiting.append(Measured(step, means, rate, rates=rates))
        if step % self._sync_every == 0:
            self.fetch()
        self.driver.step(StepEnded(seconds, counts=amounts(counts)))

    def skip(self, epoch_length: float) -> None:
        """As a feed would, up to the epoch's end."""
        state = self.driver.state
        self.driver.dispatch(BatchesSkipped(int(min(state.skipping, epoch_length - state.batch))))

    def fetch(self) -> None:
        self.ready += self._waiting
        self._waiting.clear()

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        self.history.append(Reduction(event, state, tuple(effects)))

    def perform(self, effect: Effect, state: TrainState) -> None:
        match effect:
            case SetRate(setting="lr", group=None | 0):
                if effect.optimizer is not None:
                    own = self._optimizers.setdefault(effect.optimizer, {})
                    own[effect.group is not None] = effect.value
                self._rates[effect.group is not None, effect.optimizer is not None] = effect.value
            case EnterStage():  # the last stage's schedules are gone
                self._rates, self._optimizers = {}, {}
            case Restore(checkpoint=name):
                if name not in self.disk.manifests:
                    raise CheckpointError(
                        f"a policy asked to restore {name!r}, which would not be on disk. There "
                        f"would be: {list(self.disk.manifests)}. Keep one with state.hold(...)."
                    )
                check_restorable(effect, self.disk.manifests[name].kind, repr(name))
                self.restores.append(name)

    def restore_best(self, monitor: str, state: TrainState) -> None:
        name = str(best_to_restore(state, monitor).checkpoint)
        self.perform(Restore(name, weights_only=True), state)

    def diverged(self, state: TrainState) -> None:
        """There are no weights."""

    def absorbs(self, error: Exception, cause: Unperformed | None, state: TrainState) -> bool:
        return False

    def can_restore(self, effect: Restore) -> bool:
        return True

    def evaluate(self, request: Evaluate, state: TrainState) -> Event:
        scores, name = flatten(self.score(request)), request.name
        own = {key: each for key, each in scores.items() if key.startswith(f"{name}/")}
        answer = TrialEvaluated if request.trial else Evaluated
        return answer(own if own and name is not None else scores, name=name)

    def is_cut_off(self) -> bool:
        return False

    def remove(self, keep: frozenset[str]) -> None:
        self.disk.keep_only(keep)
