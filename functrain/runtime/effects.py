"""Carries out the effects that act on the user's objects, handlers and trackers."""

import sys
from collections.abc import Mapping
from typing import Any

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
from functrain.core.printing import printable
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import EffectError
from functrain.runtime.built import Built
from functrain.runtime.handlers import Handler, hand_over
from functrain.runtime.logs import Logs
from functrain.tensors.param_groups import Optimizers
from functrain.tensors.schedulers import set_rates_again
from functrain.trackers.statistics import statistics


class Effects:
    """`alone` is set once an exception has parted this rank from the others."""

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
        self.alone = False
        self.built: Built | None = None

    @property
    def repeating(self) -> TrainState | None:
        return self.built.repeating if self.built else None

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
                self._logs.log(values, state.step, state.step)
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

    def _enter(self, effect: EnterStage, state: TrainState) -> None:
        if self.built is None or effect.name in self.built.entered:
            return
        was_scheduled = bool(self._optimizers.scheduled_rates())
        self._optimizers.to_bases()
        self.built.enter(effect, state)
        for each in self._objects.values() if was_scheduled else ():
            set_rates_again(each)  # a scheduler that was overruled, in case the stage leaves it

    def _object(self, effect: LogStatistics | StepObject) -> Any:
        if effect.name not in self._objects:
            raise EffectError(
                f"a policy asks for {effect}, but objects has no {effect.name!r}. Add it there, or "
                "give the policy the object's name. "
                + checks.alternatives(effect.name, self._objects)
            )
        return self._objects[effect.name]
