"""Gives a recomputation, as in activation checkpointing, the random numbers of the first pass.

Checkpointing does that by putting the generator back, which a graph cannot do. So in a trace the
generator's seed only numbers the draws, and a number that comes again gets the earlier result.
"""

from typing import Any

import optree
import torch

from functrain.errors import ConfigError
from functrain.functional.compiler.compiler_private import in_backward_pass, schema_of

_FIRST = 0x5EED_0000_0000_0000
_SEEDED = (
    "this step seeds one of torch's generators, or puts it back, which a graph cannot do. Draw "
    "those numbers outside the step and put them in the batch, or use compile=False."
)
_OWN_GENERATOR = (
    "this step draws from a torch.Generator of its own, which a graph can neither seed nor "
    "advance. Leave generator= out, so that the draws follow the carry's key, or put them in the "
    "batch."
)


class Draws:
    """Make it where the generators are shielded."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, Any]] = []
        torch.default_generator.manual_seed(_FIRST)

    def record(self, operation: Any, args: Any, kwargs: Any) -> Any:
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            raise ConfigError(_OWN_GENERATOR)
        number = torch.default_generator.initial_seed() - _FIRST
        if number == len(self._made):
            result = operation(*args, **kwargs)
            # A copy, since dropout goes on to scale its mask in place.
            self._made.append((operation, _copy(result)))
        elif (
            in_backward_pass()
            and 0 <= number < len(self._made)
            and self._made[number][0] is operation
        ):
            earlier = self._made[number][1]
            result = args[0].copy_(earlier) if schema_of(operation).is_mutable else _copy(earlier)
        else:
            raise ConfigError(_SEEDED)
        torch.default_generator.manual_seed(_FIRST + number + 1)
        return result


def is_draw(operation: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(operation, "tags", ()):
        return False
    schema = schema_of(operation).arguments
    given = {each.name: each.default_value for each in schema}
    given |= dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return bool(given.get("dropout_p", 1))  # Attention is tagged even where it drops nothing.


def _copy(result: Any) -> Any:
    return optree.tree_map(lambda t: t.clone() if isinstance(t, torch.Tensor) else t, result)
