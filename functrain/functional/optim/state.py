"""Reads any optimizer's state by one rule: what it keeps for each parameter is in dicts by name.

Beside such a dict may stand a vector of whole numbers, in the order of the sorted names.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from functrain.errors import ConfigError


def names_in(state: Any, names: Collection[str]) -> set[str]:
    """Which of the model's parameters `names` this state is for."""
    if not isinstance(state, dict | tuple | list):
        return set()
    parts = state.values() if isinstance(state, dict) else state
    inner = {name for part in parts for name in names_in(part, names)}
    is_by_name = isinstance(state, dict) and all(key in names for key in state)
    return set(state) if is_by_name and not inner else inner


def carried_over(old: dict[str, Any], new: dict[str, Any], names: Collection[str]) -> Any:
    """A chain's fresh state `new`, with all that `old` has for it."""
    if old.keys() != new.keys():
        raise ConfigError(
            f"the carry has the state of {sorted(old)}, and this optimizer that of "
            f"{sorted(new)}. Use the optimizer that the carry was made with."
        )
    return _merged(old, new, names)


def _merged(old: Any, new: Any, names: Collection[str]) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        if all(key in names for key in old.keys() ^ new.keys()):
            old = old | _reordered_vectors(old, new, names)
            return {
                k: _merged(old[k], each, names) if k in old else each for k, each in new.items()
            }
    elif isinstance(new, Tensor):
        if isinstance(old, Tensor) and old.shape == new.shape:
            return old
    elif isinstance(new, tuple | list) and type(old) is type(new) and len(old) == len(new):
        parts = [_merged(*pair, names) for pair in zip(old, new, strict=True)]
        return getattr(type(new), "_make", type(new))(parts)
    elif old is None and new is None:
        return None
    raise ConfigError(
        "the carry's optimizer state cannot be carried over. It must come from the same optimizer, "
        "which must keep what it has for each parameter in a dict by the parameter's name."
    )


def _reordered_vectors(old: dict[str, Any], new: dict[str, Any], names: Collection[str]) -> Any:
    before, after = (sorted(names_in(state, names)) for state in (old, new))
    vectors = {}
    for key in new:
        if _is_vector(old.get(key), before) and _is_vector(new[key], after):
            values = dict(zip(after, new[key].tolist(), strict=True))
            values |= zip(before, old[key].tolist(), strict=True)
            vectors[key] = old[key].new_tensor([values[name] for name in after])
    return vectors


def _is_vector(value: Any, names: Collection[str]) -> bool:
    return isinstance(value, Tensor) and (value.dtype, *value.shape) == (torch.int64, len(names))
