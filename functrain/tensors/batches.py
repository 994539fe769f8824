"""Batches: groups for accumulation, and moving them to a device."""

import copy
import inspect
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import optree
import torch

from functrain.core import checks
from functrain.errors import DataError
from functrain.tensors.devices import send, takes_queued_copies

Device = torch.device | str | int

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class MicroBatches(tuple[Any, ...]):
    """The `batches` of one accumulated update. The type tells it from a batch that is a tuple.

    The last `fillers` of them only keep this rank in step with the others, and weigh nothing.
    """

    fillers: int

    def __new__(cls, batches: Iterable[Any], fillers: int = 0) -> "MicroBatches":
        group = tuple.__new__(cls, batches)
        if not group:
            raise DataError("MicroBatches needs at least one batch")
        group.fillers = fillers
        return group

    @property
    def batches(self) -> tuple[Any, ...]:
        """As a plain tuple."""
        return tuple(self)

    def map(self, function: Callable[[Any], Any]) -> "MicroBatches":
        """The same group with `function` applied to each batch."""
        return MicroBatches(map(function, self), self.fillers)


def counts_of(group: MicroBatches, count: Callable[[Any], Any]) -> list[Any]:
    """`count` of each batch, and 0 for each filler."""
    return [*map(count, group[: len(group) - group.fillers]), *[0.0] * group.fillers]


def as_count(value: Any) -> float | torch.Tensor:
    """What `count=` returned: a float, or a tensor if reading it would wait for the device."""
    if isinstance(value, torch.Tensor) and not value.ndim and not value.is_cpu:
        return value.detach()
    if getattr(value, "ndim", 0) or not hasattr(value, "__float__") or not value >= 0:
        raise DataError(f"count= must return one number, 0 or more, got {value!r:.80}")
    return float(value)


def fields_of(value: Any) -> dict[str, Any]:
    """What a dataclass holds. Of anything else, nothing."""
    if not is_dataclass(value) or isinstance(value, type):
        return {}
    return {e.name: getattr(value, e.name) for e in fields(value) if hasattr(value, e.name)}


def map_leaves(
    function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool] = lambda each: False
) -> Any:
    """`tree_map`, which also goes into dataclasses and any mapping."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) or is_leaf(leaf):
            return function(leaf)
        if isinstance(
            leaf, UserDict
        ):  # such as a tokenizer's output, which has more than its items
            leaf = copy.copy(leaf)
            leaf.data = map_leaves(function, leaf.data, is_leaf)
        elif isinstance(leaf, Mapping):
            return type(leaf)(map_leaves(function, dict(leaf), is_leaf))  # type: ignore[call-arg]
        elif contents := fields_of(leaf):
            # A copy, since the constructor may not take every field, and would do its work twice.
            leaf, contents = copy.copy(leaf), getattr(leaf, "__dict__", {}) | contents
            for name, value in map_leaves(function, contents, is_leaf).items():
                object.__setattr__(leaf, name, value)
        return leaf

    return optree.tree_map(visit, batch, is_leaf=is_leaf)


def to_device(batch: Any, device: Device) -> Any:
    """Move every tensor of a pytree. Whatever has a `.to` method is left to move itself."""
    target = torch.device(device)

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return send(leaf, target)
        if takes_queued_copies(target) and _takes_non_blocking(leaf.to):
            moved = leaf.to(device, non_blocking=True)
        else:
            moved = leaf.to(device)
        return leaf if moved is None else moved  # some move in place

    return map_leaves(move, batch, _moves_itself)


def _takes_non_blocking(to: Any) -> bool:
    with suppress(TypeError, ValueError):
        return "non_blocking" in inspect.signature(to).parameters
    return False


def _moves_itself(value: Any) -> bool:
    # A PackedSequence is a tuple, and yet one of its tensors has to stay on the host.
    return callable(getattr(value, "to", None)) and not isinstance(value, type)


def autocast_dtype(precision: str) -> torch.dtype | None:
    """The dtype to autocast to for "bf16" and "fp16", and None for "fp32"."""
    checks.one_of("precision", precision, _PRECISIONS)
    return _PRECISIONS[precision]
