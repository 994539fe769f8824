"""Companions: objects besides the weights that a score depends on, such as a normalizer.

The best is saved and restored with them. They are told from the machinery of training, which a
return to the best must not wind back.
"""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from functrain.errors import CheckpointError
from functrain.serialization import tree
from functrain.serialization.layout import has_numbers
from functrain.serialization.objects import Cursor, holds_weights, is_optimizer
from functrain.serialization.plain_values import GENERATORS

_DRIVERS = (torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
_CONTAINERS = (Mapping, list, tuple, set, frozenset, deque)
_NOT_DATA = (*_CONTAINERS, str, bytes, torch.Tensor, np.ndarray, torch.nn.Module)


def may_be_companion(name: str, value: object) -> bool:
    """It is one if its state also has tensors, arrays or floats."""
    if holds_weights(name, value) or getattr(value, "holds_weights", None) is False:
        return False
    if is_optimizer(value) or _drives_training(value) or _is_a_source(value):
        return False
    held = [each for each in _held_by(value) if not isinstance(each, int | str | None)]
    is_a_wrapped_source = bool(held) and all(map(_is_a_source, held))
    return not (is_a_wrapped_source or any(map(_drives_training, held)))


def is_companion(name: str, value: Any) -> bool:
    """For an object that a host saves."""
    try:
        return may_be_companion(name, value) and has_numbers(
            tree.split(value.state_dict(), name)[0]
        )
    except CheckpointError:  # a host pickles, so the numbers may be inside anything
        return True


def _drives_training(value: object) -> bool:
    # Statically, since the `__getattr__` of a config that it holds may answer anything, or raise.
    has_groups = inspect.getattr_static(value, "param_groups", None) is not None
    return has_groups or isinstance(value, _DRIVERS)


def _is_a_source(value: object) -> bool:
    """Of data or of chance. Any iterable can serve as a loader or a sampler."""
    is_iterable = isinstance(value, Iterable) and not isinstance(value, _NOT_DATA)
    return is_iterable or isinstance(value, (Cursor, Dataset, *GENERATORS))


def _held_by(value: object) -> Iterator[Any]:
    """One of each type among its attributes, and among the items of those that are containers."""
    state = object.__getstate__(value)  # a dict, or with slots a pair of them
    for attributes in state if isinstance(state, tuple) else (state,):
        for each in attributes.values() if isinstance(attributes, dict) else ():
            items = each.values() if isinstance(each, dict) else each
            is_plain = isinstance(each, dict | list | tuple)
            yield from {type(item): item for item in items}.values() if is_plain else (each,)
