"""Batches: groups for accumulation, their sizes, and moving them to a device."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import optree
import torch

from functrain.core import checks
from functrain.errors import DataError

Device = torch.device | str | int

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class MicroBatches(tuple[Any, ...]):
    """The batches of one accumulated update. The type tells it from a batch that is a tuple.

    The last `fillers` of them only keep this rank in step with the others, and weigh nothing.
    """

    fillers: int

    def __new__(cls, batches: Iterable[Any], fillers: int = 0) -> "MicroBatches":
        group = tuple.__new__(cls, batches)
        if not group:
            raise DataError("MicroBatches needs at least one batch")
        group.fillers = fillers
        return group

    def map(self, function: Callable[[Any], Any]) -> "MicroBatches":
        """The same group with `function` applied to each batch."""
        return MicroBatches(map(function, self), self.fillers)


def counts_of(group: MicroBatches, count: Callable[[Any], Any]) -> list[Any]:
    """`count` of each batch, and 0 for each filler."""
    return [*map(count, group[: len(group) - group.fillers]), *[0.0] * group.fillers]


def sample_count(batch: Any) -> int:
    """The number of samples in a batch: the leading size of its first tensor or array."""
    size = _leading_size(batch)
    if size is None:
        raise DataError(
            f"cannot tell how many samples this {type(batch).__name__} holds, as it has no tensor "
            "with a leading dimension. Pass count=, a function from a batch to its size."
        )
    return size


def as_count(value: Any) -> float | torch.Tensor:
    """What `count=` returned: a float, or a tensor if reading it would wait for the device."""
    if isinstance(value, torch.Tensor) and not value.ndim and not value.is_cpu:
        return value.detach()
    if getattr(value, "ndim", 0) or not hasattr(value, "__float__") or not value >= 0:
        raise DataError(f"count= must return one number, 0 or more, got {value!r:.80}")
    return float(value)


def _leading_size(value: Any) -> int | None:
    if hasattr(value, "shape"):
        return value.shape[0] if len(value.shape) else None
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, each.name) for each in fields(value)]
    if isinstance(value, list | tuple):
        return next((size for size in map(_leading_size, value) if size is not None), None)
    return None


def to_device(batch: Any, device: Device) -> Any:
    """Move every tensor of a pytree, and every other leaf that has a `.to` method."""
    # A copy to the host must block: nothing else would wait for it before it is read.
    non_blocking = torch.device(device).type == "cuda"

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        if hasattr(leaf, "to"):
            return leaf.to(device)
        if isinstance(leaf, Mapping):
            return type(leaf)(to_device(dict(leaf), device))  # type: ignore[call-arg]
        if is_dataclass(leaf) and not isinstance(leaf, type):
            moved = {
                each.name: to_device(getattr(leaf, each.name), device) for each in fields(leaf)
            }
            return type(leaf)(**moved)
        return leaf

    return optree.tree_map(move, batch)


def autocast_dtype(precision: str) -> torch.dtype | None:
    """The dtype to autocast to for "bf16" and "fp16", and None for "fp32"."""
    checks.one_of("precision", precision, _PRECISIONS)
    return _PRECISIONS[precision]
