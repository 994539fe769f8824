"""Splits a batch, or any other tree, into its tensors and all the rest."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from typing import Any

import optree
import torch
from attrs import frozen
from torch import Tensor

from functrain.errors import DataError

PLAIN = (type(None), bool, int, float, str, bytes, Enum, torch.dtype, torch.device, torch.Size)

_NAMESPACE = "functrain.functional"
_ONLY_TENSORS = {Tensor}


@frozen
class _Constant:
    value: Any


@frozen
class _Record:
    """A dataclass or a mapping that optree does not know."""

    kind: type
    content: Any


def _rebuild(kind: Any, children: Any) -> Any:
    (content,) = children
    return kind(content) if issubclass(kind, Mapping) else kind(**content)


_register: Any = partial(optree.register_pytree_node, namespace=_NAMESPACE)
# The type is part of a constant, as 1 == 1.0 == True.
_register(_Constant, lambda node: ((), (type(node.value), node.value)), lambda typed, _: typed[1])
_register(_Record, lambda node: ((node.content,), node.kind), _rebuild)


def split(tree: Any, what: str = "this batch") -> tuple[list[Any], optree.PyTreeSpec]:
    """The tensors, and a structure whose `unflatten` puts the tree back together."""
    leaves, structure = optree.tree_flatten(tree)
    if set(map(type, leaves)) == _ONLY_TENSORS:
        return leaves, structure
    opened = structure.unflatten(_opened(leaf, what) for leaf in leaves)
    return optree.tree_flatten(opened, namespace=_NAMESPACE)


def tensors_of(tree: Any, structure: optree.PyTreeSpec) -> list[Any] | None:
    """What `tree` has in the places of that structure's tensors, or None if it has another."""
    if structure.namespace:
        tensors, found = split(tree)
        return tensors if found == structure else None
    try:
        return structure.flatten_up_to(tree)  # Ten times as fast as flattening and comparing.
    except ValueError:
        return None


def _opened(leaf: Any, what: str) -> Any:
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, PLAIN):
        return _Constant(leaf)
    if isinstance(leaf, Mapping):
        content: Any = dict(leaf)
    elif is_dataclass(leaf):
        content = {each.name: getattr(leaf, each.name) for each in fields(leaf)}
    else:
        raise DataError(
            f"{what} holds a {type(leaf).__name__}, which cannot be compiled or stacked. "
            "Use tensors and plain values, in tuples, lists, mappings and dataclasses."
        )
    return _Record(type(leaf), optree.tree_map(partial(_opened, what=what), content))
