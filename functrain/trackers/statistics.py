"""Statistics of parameters and gradients, computed on the device and fetched in one transfer."""

import math
from typing import Any

import torch

from functrain.core.effects import LogStatistics
from functrain.distributed.dtensor import whole
from functrain.errors import EffectError
from functrain.serialization.objects import module_of
from functrain.tensors.meter import to_host
from functrain.tensors.modules import plain_name
from functrain.trackers.protocol import Histogram
from functrain.trackers.values import BINS

_SCALARS = ("mean", "std", "norm", "min", "max")


def statistics(value: object, request: LogStatistics) -> dict[str, Any]:
    """Values to log, under "parameters/<name>/..." and "gradients/<name>/...".

    Of `ft.trainable(model)`, only the parameters that train.
    """
    if (model := module_of(value)) is None:
        raise EffectError(f"log_statistics needs objects[{request.name!r}] to be a Module")
    rows, histograms = {}, request.histograms
    for name, parameter in model.named_parameters():
        if model is not value and not parameter.requires_grad:
            continue
        for group, tensor in (("parameters", parameter), ("gradients", parameter.grad)):
            if tensor is not None and tensor.numel():
                rows[f"{group}/{plain_name(model, name)}"] = _summary(tensor, histograms)
    values: dict[str, Any] = {}
    for tag, row in zip(rows, to_host(list(rows.values())), strict=True):
        found = dict(zip(_SCALARS, row, strict=False))
        values |= {f"{tag}/{name}": value for name, value in found.items()}
        if histograms and all(map(math.isfinite, found.values())):
            counts = tuple(row[len(_SCALARS) :])
            values[tag] = Histogram(found["min"], found["max"], counts, found["mean"], found["std"])
    return values


def _summary(tensor: torch.Tensor, histogram: bool) -> torch.Tensor:
    tensor = whole(tensor.detach())
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    values = (tensor.abs() if tensor.is_complex() else tensor).flatten().float()
    std, mean = torch.std_mean(values, correction=0)
    low, high = torch.aminmax(values)
    scalars = torch.stack([mean, std, torch.linalg.vector_norm(values), low, high])
    if not histogram:
        return scalars
    # histc and bincount would each wait for the device to learn the range.
    bins = ((values - low) / (high - low) * BINS).nan_to_num(0, 0, 0).clamp(0, BINS - 1).long()
    counts = bins.new_zeros(BINS).scatter_add_(0, bins, bins.new_ones(()).expand_as(bins))
    return torch.cat([scalars, counts.float()])
