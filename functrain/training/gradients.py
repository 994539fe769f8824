"""Measuring and clipping gradients, be they dense, sparse or sharded, without a device sync."""

from collections.abc import Iterable

import torch
from torch import nn

from functrain.distributed.sharding import local, whole


def _gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    gradients = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                parameter.grad = gradient = gradient.coalesce()
                gradient = gradient.values()
            gradients.append(gradient)
    return gradients


def total_norm(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    gradients = _gradients(parameters)
    kinds = {(type(each), each.device) for each in gradients}
    norm: torch.Tensor
    if len(kinds) == 1 and type(gradients[0]) is torch.Tensor:
        # The usual case. torch's general function takes longer to sort them than to measure them.
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    else:
        norm = whole(nn.utils.get_total_norm(gradients))
    return norm


def clip_by_norm(parameters: Iterable[torch.Tensor], norm: torch.Tensor, most: float) -> None:
    factor = (most / (norm + 1e-6)).clamp(max=1.0)
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for gradient in map(local, _gradients(parameters)):
        by_device.setdefault(gradient.device, []).append(gradient)
    for device, gradients in by_device.items():
        torch._foreach_mul_(gradients, factor.to(device))


def clip_by_value(parameters: Iterable[torch.Tensor], most: float) -> None:
    for gradient in _gradients(parameters):
        local(gradient).clamp_(-most, most)
