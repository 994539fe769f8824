"""Refuses a model that keeps state in a plain attribute, which a step would put back every time.

Most attributes that a forward pass assigns are scratch or a cache, and losing them changes nothing.
A trial tells the two kinds apart: it runs the model with and without what an earlier pass left.
"""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from functrain.errors import ConfigError
from functrain.functional.binding import Place
from functrain.functional.tensors import Tensors


class Pass(NamedTuple):
    """A forward pass. `tensors` are the parameters and buffers after it."""

    loss: Tensor
    tensors: Tensors
    attributes: Mapping[Place, Any]


def refuse_state(earlier: Pass, run: Callable[[Tensors, Mapping[Place, Any]], Pass]) -> None:
    """`run` makes the next pass from these tensors and attributes, always with the same draws."""
    without, kept = run(earlier.tensors, {}), run(earlier.tensors, earlier.attributes)
    advancing = _differing(run(earlier.tensors, kept.attributes).attributes, kept.attributes)
    if not advancing and _is_same(kept[:2], without[:2]):
        return
    # What differs between two like passes, such as a time, says nothing.
    control = run(earlier.tensors, {})
    unsteady = _differing(control.attributes, without.attributes)
    places = [place for place in advancing if place not in unsteady]
    if not places and not _is_same(kept[:2], without[:2]) and _is_same(control[:2], without[:2]):
        places = list(earlier.attributes)
    if places:
        names = ", ".join(repr(place.name) for place in places[:3])
        raise ConfigError(
            f"the forward pass leaves state for the next one in the attribute {names}. A pure step "
            "keeps only the carry, so that state would start anew in every step. Make it a tensor "
            "with register_buffer, or put it in the batch."
        )


def _differing(one: Mapping[Place, Any], other: Mapping[Place, Any]) -> list[Place]:
    return [
        place
        for place in {**one, **other}
        if not (place in one and place in other and _is_same(one[place], other[place]))
    ]


def _is_same(one: Any, other: Any) -> bool:
    ours, theirs = optree.tree_leaves(one), optree.tree_leaves(other)
    return len(ours) == len(theirs) and all(map(_is_same_leaf, ours, theirs))


def _is_same_leaf(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return True  # a cache of another size
        return torch.allclose(one, other, 1e-6 * one.is_floating_point(), 0, equal_nan=True)
    return not isinstance(one, Number | str) or bool(one == other)
