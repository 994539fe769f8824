"""Carries out the effects that touch only this process's objects and logs."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from attrs import frozen
from torch import nn

from functrain.core import checks
from functrain.core.effects import Effect, Log, LogStatistics, SetRate, StepObject, Trace
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, EffectError
from functrain.tensors.optimizers import Optimizers
from functrain.trackers.broadcast import Broadcast
from functrain.trackers.statistics import statistics
from functrain.trackers.values import loggable, printable

Handler = Callable[[Any, TrainState], object]


@frozen
class OnMainRank:
    handler: Handler

    def __call__(self, effect: Effect, state: TrainState) -> object:
        return self.handler(effect, state)


def on_main_rank(handler: Handler) -> Handler:
    """Make an effect's handler run on the main rank only. If it fails there, every rank raises."""
    checks.function("handler", handler, "a function (effect, state)")
    return OnMainRank(handler)


def check_handlers(handlers: Mapping[type, Handler] | None) -> dict[type, Handler]:
    if not isinstance(handlers, Mapping | None):
        raise ConfigError(f"handlers must be a dict of effect classes, got {handlers!r}")
    for kind, handler in (handlers or {}).items():
        if not isinstance(kind, type) or kind.__module__ == Log.__module__:
            raise ConfigError(
                f"a key of handlers must be an effect class of your own, got {kind!r}"
            )
        checks.function(f"the handler of {kind.__name__}", handler, "a function (effect, state)")
    return dict(handlers or {})


class Performer:
    def __init__(
        self,
        objects: Mapping[str, Any],
        handlers: Mapping[type, Handler],
        trackers: Broadcast,
        ranks: Ranks,
    ) -> None:
        self.objects, self._handlers = objects, handlers
        self._trackers, self._ranks = trackers, ranks
        self.optimizers = Optimizers(objects)

    def perform(self, effect: Effect, state: TrainState, *, alone: bool = False) -> None:
        """`alone` forbids collectives, for when an exception has parted this rank from the rest."""
        match effect:
            case SetRate():
                self.optimizers.apply(effect)
            case Log():
                self._trackers.log(loggable(effect.values), effect.step)
            case LogStatistics():
                model = self._object(effect.name, effect)
                if not isinstance(model, nn.Module):
                    raise EffectError(
                        f"log_statistics needs objects[{effect.name!r}] to be a Module"
                    )
                self._trackers.log(statistics(model, histograms=effect.histograms), state.step)
            case StepObject():
                arguments = () if effect.value is None else (effect.value,)
                self._object(effect.name, effect).step(*arguments)
            case Trace():
                rank = f"[rank {self._ranks.rank}] " if self._ranks.size > 1 else ""
                sys.stderr.write(f"{rank}{printable(effect.line)}\n")
            case _:
                self._hand_over(effect, state, alone)

    def _object(self, name: str, effect: Effect) -> Any:
        if name not in self.objects:
            raise EffectError(
                f"a policy asks for {effect}, but objects has no {name!r}. "
                + checks.alternatives(name, self.objects)
            )
        return self.objects[name]

    def _hand_over(self, effect: Effect, state: TrainState, alone: bool) -> None:
        kinds = type(effect).__mro__
        handler = next((self._handlers[kind] for kind in kinds if kind in self._handlers), None)
        if handler is None:
            raise EffectError(
                f"a policy asks for {effect!r:.200}, and nothing here can do that. "
                f"Pass handlers={{{type(effect).__name__}: a function (effect, state)}}."
            )

        def handle() -> None:
            handler(effect, state)

        if not isinstance(handler, OnMainRank):
            handle()
        elif not alone:
            self._ranks.on_main(handle)
        elif self._ranks.is_main:
            handle()
