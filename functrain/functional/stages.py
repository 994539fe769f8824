"""A stage is a function of tensor trees that runs in a random stream, eagerly or as one graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from functrain.functional.keys import Stream


def stage(
    function: Callable[..., Any], compile: bool, watched: Sequence[object], in_place: bool = False
) -> Any:
    """Call it with a stream, or None if it draws nothing, and then the function's arguments."""
    if not compile:
        return partial(_run_eagerly, function)
    from functrain.functional.compiler.cache import Compiled  # Inductor takes a second to import.

    return Compiled(function, watched, in_place)


def _run_eagerly(function: Callable[..., Any], stream: Stream | None, *arguments: Any) -> Any:
    if stream is None:
        return function(*arguments)
    with stream:
        return function(*arguments)
