"""Keeps the steps' metrics on the device, and brings them to the host in one transfer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from functrain.core.values import as_float, flatten
from functrain.distributed.dtensor import whole
from functrain.tensors.devices import widest_float as widest_float

Row = tuple[int, dict[str, Any], Any]


class Meter:
    """`waiting` rows are (step, metrics, rate)."""

    def __init__(self) -> None:
        self.waiting: list[Row] = []

    def add(self, step: int, metrics: Mapping[str, Any], rate: Any) -> None:
        kept = {name: _keep(name, value) for name, value in flatten(metrics).items()}
        self.waiting.append((step, kept, None if rate is None else _keep("lr", rate)))

    def on_accelerator(self) -> bool:
        return any(
            isinstance(value, torch.Tensor) for row in self.waiting for value in row[1].values()
        )

    def take_rows(self) -> list[Row]:
        """The waiting rows with floats in place of tensors."""
        rows, self.waiting = self.waiting, []
        values = (value for _, metrics, rate in rows for value in (*metrics.values(), rate))
        floats = iter(to_host([value for value in values if isinstance(value, torch.Tensor)]))

        def plain(value: Any) -> Any:
            return next(floats) if isinstance(value, torch.Tensor) else value

        return [
            (step, {name: plain(value) for name, value in metrics.items()}, plain(rate))
            for step, metrics, rate in rows
        ]


def _keep(name: str, value: Any) -> Any:
    if type(value) is float:
        return value
    if isinstance(value, torch.Tensor) and value.ndim and value.numel() == 1:
        value = value.reshape(())
    is_plain = type(value) is torch.Tensor and not value.ndim
    if is_plain and value.is_cpu and value.is_floating_point():
        return value.item()
    value = whole(value)
    if isinstance(value, torch.Tensor) and not (value.is_cpu or value.ndim or value.is_complex()):
        return value.detach().clone()  # the caller may reuse its tensor, as CUDA graphs do
    return as_float(name, value)


def to_host(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """The values of tensors that share a shape, with one transfer from each device."""
    places: dict[torch.device, dict[torch.dtype, list[int]]] = {}
    for index, tensor in enumerate(tensors):
        places.setdefault(tensor.device, {}).setdefault(tensor.dtype, []).append(index)
    values: dict[int, Any] = {}
    for device, by_dtype in places.items():
        stacks = [torch.stack([tensors[index] for index in each]) for each in by_dtype.values()]
        rows = torch.cat([stack.to(widest_float(device)) for stack in stacks]).tolist()
        values.update(
            zip((index for each in by_dtype.values() for index in each), rows, strict=True)
        )
    return [values[index] for index in range(len(tensors))]
