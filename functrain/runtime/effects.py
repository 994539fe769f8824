"""Carries out the effects that act on the user's objects, handlers and trackers."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from attrs import frozen

from functrain.core import checks
from functrain.core.description import shown
from functrain.core.effects import (
    BUILT_IN,
    Effect,
    EnterStage,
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
from functrain.core.events import RunStarted
from functrain.core.printing import printable
from functrain.core.reducer import Policy, reduce
from functrain.core.state import TrainState, replace
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, EffectError
from functrain.runtime.logs import Logs
from functrain.runtime.settings import BuiltSettings
from functrain.serialization.objects import module_of
from functrain.tensors.parallelism import refuse_unaveraged
from functrain.tensors.param_groups import Optimizers
from functrain.trackers.statistics import statistics

Handler = Callable[[Any, TrainState], object]


@frozen
class OnMainRank:
    handler: Handler

    def __call__(self, effect: Effect, state: TrainState) -> object:
        return self.handler(effect, state)


def on_main_rank(handler: Handler) -> Handler:
    """Make an effect's `handler` run on the main rank only. If it fails, every rank raises."""
    checks.function("handler", handler, "a function (effect, state)")
    return OnMainRank(handler)


def check_handlers(handlers: Mapping[type, Handler] | None) -> dict[type, Handler]:
    if not isinstance(handlers, Mapping | None):
        raise ConfigError(f"handlers must be a dict of effect classes, got {handlers!r}")
    for kind, handler in (handlers or {}).items():
        if not isinstance(kind, type) or kind in BUILT_IN:
            raise ConfigError(
                f"a key of handlers must be an effect class of your own, got {kind!r}"
            )
        checks.function(f"the handler of {kind.__name__}", handler, "a function (effect, state)")
    return dict(handlers or {})


def hand_over(
    handlers: Mapping[type, Handler], effect: Effect, state: TrainState, ranks: Ranks, alone: bool
) -> bool:
    """Call the effect's handler, if it has one. `alone` forbids collectives."""
    handler = next((handlers[kind] for kind in type(effect).__mro__ if kind in handlers), None)
    if handler is None:
        return False

    def handle() -> None:
        handler(effect, state)

    if isinstance(handler, OnMainRank) and not alone:
        ranks.on_main(handle)
    elif ranks.is_main or not isinstance(handler, OnMainRank):
        handle()
    return True


class Effects:
    """`alone` is set once an exception has parted this rank from the others.

    `repeating` is the state that a stage's handler is given, while a resume calls it again.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        optimizers: Optimizers,
        handlers: Mapping[type, Handler],
        logs: Logs,
        ranks: Ranks,
    ) -> None:
        self._objects, self._optimizers, self._handlers = objects, optimizers, handlers
        self._logs, self._ranks = logs, ranks
        self._entered: set[str] = set()
        self.repeating: TrainState | None = None
        self.alone = False
        self.settings: BuiltSettings

    def perform(self, effect: Effect, state: TrainState) -> None:
        """The run sees to what needs a checkpoint."""
        is_own = type(effect) not in BUILT_IN and type(effect) is not EnterStage
        is_handled = is_own and hand_over(self._handlers, effect, state, self._ranks, self.alone)
        # A user's subclass also does what its base does.
        match effect:
            case SetRate():
                self._optimizers.apply(effect)
            case EnterStage():
                self._enter(effect, state)
            case Log():
                self._logs.log_with_throughput(effect, state)
            case LogStatistics():
                values = statistics(self._object(effect), effect)
                self._logs.trackers.log(values, state.step, state.step)
            case StepObject():
                self._object(effect).step(*(() if effect.value is None else (effect.value,)))
            case Trace():
                rank = f"[rank {self._ranks.rank}] " if self._ranks.size > 1 else ""
                sys.stderr.write(f"{rank}{printable(effect.line)}\n")
            case Save() | Restore() | RestoreBest() | RemoveCheckpoints():
                pass
            case _ if not is_handled:
                raise EffectError(
                    f"a policy asks for {shown(effect):.200}, and nothing here can do that. "
                    f"Pass handlers={{{type(effect).__name__}: a function (effect, state)}}."
                )

    def _object(self, effect: LogStatistics | StepObject) -> Any:
        if effect.name not in self._objects:
            raise EffectError(
                f"a policy asks for {effect}, but objects has no {effect.name!r}. "
                + checks.alternatives(effect.name, self._objects)
            )
        return self._objects[effect.name]

    def _enter(self, effect: EnterStage, state: TrainState) -> None:
        """Once for each stage in each process."""
        if effect.name in self._entered:
            return
        self._optimizers.to_bases()
        with self.settings.rebuilding(), self._optimizers.showing_bases():
            hand_over(self._handlers, effect, state, self._ranks, alone=False)
        self._entered.add(effect.name)
        for module in map(module_of, self._objects.values()):
            if module is not None:
                refuse_unaveraged(module)

    def enter_stages_again(self, policy: Policy, state: TrainState) -> None:
        """Bring the objects into the shape that they had in `state`, before its tensors load."""
        try:
            for effect, then in stages_reached(policy, state):
                self.repeating = then
                self._enter(effect, then)
        finally:
            self.repeating = None


def stages_reached(policy: Policy, state: TrainState) -> list[tuple[EnterStage, TrainState]]:
    """What the handler of each stage so far is given on a resume, in order."""
    if not state.stages:
        return []
    # This is also where stages that were renamed or reordered are refused.
    if EnterStage(state.stages[0]) not in reduce(policy, state, RunStarted())[1]:
        raise ConfigError(
            f"this run has been through the stages {list(state.stages)}, and the policy has "
            "none. Keep them in policies.stages, and add new ones after them."
        )
    reached = enumerate(state.stages, 1)
    return [(EnterStage(name), replace(state, stages=state.stages[:n])) for n, name in reached]
