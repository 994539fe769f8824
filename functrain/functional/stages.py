"""A stage is a function of tensor trees that runs in a random stream, eagerly or as one graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from functrain.errors import ConfigError
from functrain.functional.keys import Stream


def stage(
    function: Callable[..., Any],
    compile: bool,
    roots: Mapping[str, object],
    constant: Sequence[str],
    *,
    has_batch: bool,
    frugal: bool = False,
) -> Any:
    """Call it with a stream, or None if it draws nothing, and then the function's arguments."""
    if not compile:
        return partial(_run_eagerly, function)
    # Inductor takes a second to import.
    from functrain.functional.compiler.cache import Compiled
    from functrain.functional.compiler.graphs import Source

    return Compiled(Source(function, roots, constant), has_batch, frugal)


def checked_constant(constant: object) -> tuple[str, ...]:
    if not isinstance(constant, list | tuple) or not all(type(each) is str for each in constant):
        raise ConfigError(
            "constant must be a list of names as a refusal gives them, such as ['table', 'time'], "
            f"got {constant!r:.80}"
        )
    return tuple(constant)


def _run_eagerly(function: Callable[..., Any], stream: Stream | None, *arguments: Any) -> Any:
    if stream is None:
        return function(*arguments)
    with stream:
        return function(*arguments)
