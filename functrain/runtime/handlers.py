"""The user's handlers of effects, and on which ranks they run."""

from collections.abc import Callable, Mapping
from typing import Any

from attrs import frozen

from functrain.core import checks
from functrain.core.effects import BUILT_IN, Effect
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError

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
