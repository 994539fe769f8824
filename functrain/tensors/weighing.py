"""Sums and means in which each batch weighs as much as its count, without waiting for a device."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from functrain.errors import MetricError

# A tensor when reading it would wait for a device, or when each member of a stack has its own.
Weight: TypeAlias = float | Tensor


def leading(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value, or one per member of a stack, to broadcast over `like`."""
    return values.to(like.device).reshape(values.shape + (1,) * (like.ndim - values.ndim))


def _fitted(weight: Tensor, value: Any) -> Tensor:
    return leading(weight, value).to(value.dtype) if isinstance(value, Tensor) else weight


def _weighted(value: Any, weight: Weight) -> Any:
    """A new `value * weight`, which is 0 for a weight of 0 even if the value is NaN."""
    if isinstance(weight, Tensor):
        weight = _fitted(weight, value)
        return torch.where(weight > 0, value * weight, 0)
    if not weight:
        return torch.zeros_like(value) if isinstance(value, Tensor) else 0.0
    # Multiplying would turn whole numbers into float32, which rounds them above 2**24.
    return value.clone() if weight == 1 and isinstance(value, Tensor) else value * weight


def add_weighted(sums: dict[str, Any], values: Mapping[str, Any], weight: Weight) -> None:
    """Add each value, times `weight`, to the sum of its name."""
    for name, value in values.items():
        part = _weighted(value, weight)
        if isinstance(part, Tensor) and part.ndim and name in sums:
            part.add_(sums[name])  # Gradients are large. Single numbers may differ in type.
        elif name in sums:
            part = sums[name] + part
        sums[name] = part


def check_same_names(sums: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
    """A step divides all its sums by one count, so no micro-batch may leave a metric out."""
    if sums and sums.keys() != metrics.keys():
        raise MetricError(
            f"loss_fn gave the metrics {sorted(sums)} for one micro-batch and "
            f"{sorted(metrics)} for another. Return the same names every time."
        )


def divided(total: Any, count: Weight) -> Any:
    """The mean that a weighted sum stands for, or 0 if nothing was counted."""
    if isinstance(count, Tensor):
        return total / _fitted(torch.where(count > 0, count, 1), total)
    return total / (count or 1)


class Mean:
    """Each metric's mean over the batches that have it. It keeps neither their tensors nor graphs.

    >>> mean = Mean()
    >>> mean.add({"loss": 1.0, "rare": 5.0})
    >>> mean.add({"loss": torch.tensor(5.0)}, count=3)
    >>> mean.result()
    {'loss': tensor(4.), 'rare': 5.0}
    """

    def __init__(self) -> None:
        self._sums: dict[str, Any] = {}
        self._counts: dict[str, Weight] = {}
        self._has_batches = False

    def __bool__(self) -> bool:
        return self._has_batches

    def add(self, metrics: Mapping[str, Any], count: Weight = 1.0) -> None:
        add_weighted(self._sums, {name: _summable(each) for name, each in metrics.items()}, count)
        for name in metrics:
            self._counts[name] = self._counts.get(name, 0.0) + count
        self._has_batches = True

    def result(self) -> dict[str, Any]:
        return {name: divided(total, self._counts[name]) for name, total in self._sums.items()}


def _summable(metric: Any) -> Any:
    """A metric without its graph. Half precision would round a sum, and overflow at 65,504."""
    if not isinstance(metric, Tensor):
        return metric
    return metric.detach().float() if metric.itemsize < 4 else metric.detach()
