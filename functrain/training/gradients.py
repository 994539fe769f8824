"""Measuring and clipping gradients, be they dense, sparse or sharded, without a device sync."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from functrain.distributed.dtensor import is_sharded, local
from functrain.tensors.torch_private import FOREACH


class Gradients:
    """The gradients that the parameters have now, collected once for all that follows."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._all: list[Tensor] = []
        kinds = set()
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    parameter.grad = gradient = gradient.coalesce()
                    gradient = gradient.values()
                self._all.append(gradient)
                kinds.add(type(gradient) is Tensor and (gradient.is_cpu or gradient.device))
        # Plain tensors on one device. torch takes longer to sort them than to measure them.
        self._are_alike = len(kinds) == 1 and False not in kinds

    def norm(self) -> Tensor:
        norm: Tensor
        if self._are_alike:
            norm = torch.linalg.vector_norm(torch.stack(FOREACH["norm"](self._all)))
            return norm
        by_layout: dict[Any, list[Tensor]] = {}
        for gradient in self._all:
            by_layout.setdefault(_layout(gradient), []).append(local(gradient))
        norms = [_whole_norm(parts, *layout) for layout, parts in by_layout.items()]
        if len(norms) < 2:
            return norms[0] if norms else torch.zeros(())
        norm = torch.linalg.vector_norm(torch.stack([each.to(norms[0].device) for each in norms]))
        return norm

    def clip_by_norm(self, norm: Tensor, most: float) -> None:
        # Well below the limit the factor is exactly 1, even in half precision.
        if norm.is_cpu and not torch.compiler.is_compiling() and norm.item() + 1e-6 < 0.9 * most:
            return
        factor = (norm + 1e-6).reciprocal_().mul_(most).clamp_(max=1.0)
        if self._are_alike:
            FOREACH["mul_"](self._all, factor)
            return
        by_device: dict[torch.device, list[Tensor]] = {}
        for gradient in map(local, self._all):
            by_device.setdefault(gradient.device, []).append(gradient)
        for device, gradients in by_device.items():
            FOREACH["mul_"](gradients, factor.to(device))

    def clip_by_value(self, most: float) -> None:
        for gradient in self._all:
            local(gradient).clamp_(-most, most)


def _layout(gradient: Any) -> tuple[Any, tuple[int, ...]]:
    """Its mesh, and those of the mesh's dimensions along which ranks have different parts."""
    if not is_sharded(gradient):
        return None, ()
    cuts = (dim for dim, each in enumerate(gradient.placements) if not each.is_replicate())
    return gradient.device_mesh, tuple(cuts)


def _whole_norm(parts: list[Tensor], mesh: Any, cuts: tuple[int, ...]) -> Tensor:
    norm = nn.utils.get_total_norm(parts)
    if mesh is None:
        return norm
    # On the mesh's device, since offloaded gradients are on one that NCCL cannot reach.
    square = norm.to(mesh.device_type, torch.promote_types(norm.dtype, torch.float32)).square()
    for dim in cuts:
        dist.all_reduce(square, group=mesh.get_group(dim))
    return square.sqrt().to(norm.device)


def complete_partial_sums(parameters: Iterable[Any]) -> None:
    """Under sequence parallelism, each rank has only its own tokens' term of some gradients."""
    for parameter in parameters:
        if is_sharded(parameter.grad) and parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)


def by_mesh(parameters: Iterable[Any]) -> list[Any]:
    """Stand-ins for optimizers, since a loss scaler cannot unscale across meshes in one go."""
    groups: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        groups.setdefault(parameter.device_mesh if is_sharded(parameter) else None, []).append(
            parameter
        )
    return [SimpleNamespace(param_groups=[{"params": each}]) for each in groups.values()]
