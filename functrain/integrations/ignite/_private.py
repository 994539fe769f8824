"""All that the adapter uses of an Engine's private names. A test checks that they exist."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from functrain.core.checks import unused
from functrain.integrations._hosts import instead


def firing(engine: Any, wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    """Within the block each event goes to `wrapper`, with the engine's own way to fire it first."""
    return instead(engine, "_fire_event", wrapper)


@contextmanager
def reading(engine: Any, stand_in: Callable[[Any], Any]) -> Iterator[None]:
    """Within the block the engine iterates over a stand-in. A user still sees their own data."""

    def begin_a_pass(original: Callable[[], None]) -> None:
        data = engine.state.dataloader
        engine.state.dataloader = stand_in(data)
        try:
            original()
        finally:
            engine.state.dataloader = data

    def set_data(original: Callable[[Any], None], data: Any) -> None:
        original(stand_in(data))
        engine.state.dataloader = data

    with (
        instead(engine, "_setup_dataloader_iter", begin_a_pass),
        instead(engine, "set_data", set_data),
    ):
        yield


def handlers(engine: Any, event: Any) -> list[tuple[Any, Callable[[], None]]]:
    """Each handler of this event, with a way to call it as the engine would."""
    engine.last_event_name = event
    return [(e[0], partial(_call, engine, event, e)) for e in engine._event_handlers[event]]


def _call(engine: Any, event: Any, entry: Any) -> None:
    alone = SimpleNamespace(
        logger=engine.logger, state=engine.state, _event_handlers={event: [entry]}
    )
    type(engine)._fire_event(alone, event)


def named_handlers(engine: Any, event: Any) -> dict[str, tuple[Any, Callable[[], None]]]:
    """Under names that a resume has too."""
    found: dict[str, tuple[Any, Callable[[], None]]] = {}
    for handler, call in handlers(engine, event):
        name = getattr(handler, "__qualname__", type(handler).__qualname__)
        found[unused(name, found)] = handler, call
    return found


def go_on_from(engine: Any, iterations: int) -> None:
    """So many of the coming epoch are done."""
    engine._init_iter, engine._dataloader_iter = iterations, None
