"""Weighs micro-batches, across ranks, so that their gradients add up to the full batch's."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn

from functrain.distributed.sharding import is_sharded
from functrain.errors import MetricError
from functrain.tensors.autograd import graph_nodes
from functrain.tensors.modules import reshard
from functrain.tensors.weighing import Weight

_MOST_METRICS = 256


def data_parallel_group(model: nn.Module) -> Any:
    """The ranks over which this model's gradients are averaged, or None."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
    reshard(model)
    sharded: Any = next((each for each in model.parameters() if is_sharded(each)), None)
    if sharded is None:
        return None
    mesh = sharded.device_mesh
    return mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD


def without_gradient_sync(model: nn.Module) -> AbstractContextManager[Any]:
    """DDP need not exchange gradients until the last micro-batch."""
    return model.no_sync() if hasattr(model, "no_sync") else nullcontext()  # type: ignore[operator]


def shares(
    counts: list[Weight], ranks: Any, device: torch.device
) -> tuple[list[Weight], list[Weight], Weight]:
    """Each micro-batch's count, that as a fraction of the total over all ranks, and the total.

    They are floats where the host knows them, and tensors where asking would wait for the device.
    """
    counts = [each.float() if isinstance(each, torch.Tensor) else each for each in counts]
    total: Any = sum(counts)
    if ranks is not None:
        total = torch.zeros((), dtype=torch.float64, device=device) + total
        dist.all_reduce(total, group=ranks)
        total = total.item() if total.is_cpu else total
    if isinstance(total, torch.Tensor):
        return counts, [torch.where(total > 0, each / total, 0.0) for each in counts], total
    return counts, [each / total if total else 0.0 for each in counts], total


def backward_unless_empty(loss: torch.Tensor, count: Weight, model: nn.Module) -> None:
    """The backward pass, which adds exactly nothing for a micro-batch that counts for nothing.

    Its mean loss is 0/0, and a weight of 0 does not cancel a NaN. Skipping the pass would leave
    the other ranks waiting, so each gradient is replaced just before it is accumulated.
    """
    if not isinstance(count, torch.Tensor) and count:
        loss.backward()
        return

    def silence(gradient: torch.Tensor) -> torch.Tensor:
        if isinstance(count, torch.Tensor) and not gradient.is_sparse:
            return torch.where(count > 0, gradient, 0)
        return gradient if count else torch.zeros_like(gradient)

    # FSDP's gathered weights are only in the graph, and those of a reentrant checkpoint never are.
    leaves = {node.variable for node in graph_nodes(loss) if hasattr(node, "variable")}
    leaves.update(each for each in model.parameters() if each.requires_grad)
    hooks = [leaf.register_hook(silence) for leaf in leaves]
    try:
        loss.backward()
    finally:
        for hook in hooks:
            hook.remove()


def sum_over_ranks(
    metrics: Mapping[str, Any], counts: Iterable[str], ranks: Any, device: torch.device
) -> dict[str, Any]:
    """The message has a fixed size and a mark of its names, so other names cannot get mixed in.

    `counts` only join the mark: they are summed on the host, which all ranks must then do.
    """
    names = sorted(metrics)
    if len(names) > _MOST_METRICS:
        raise MetricError(f"a step on several ranks can have {_MOST_METRICS} metrics, not more")
    all_names = [*names, *sorted(counts)]
    mark = xxhash.xxh32_intdigest(repr(all_names).encode()) >> 16
    message = torch.zeros(_MOST_METRICS + 2, dtype=torch.float64, device=device)
    for index, value in enumerate([mark, mark * mark, *(metrics[name] for name in names)]):
        message[index].fill_(value)
    dist.all_reduce(message, group=ranks)
    # The marks are all equal exactly when their variance is zero.
    agreed = message[0] * message[0] == message[1] * dist.get_world_size(ranks)
    if agreed.is_cpu and not agreed:
        raise MetricError(
            f"loss_fn gave the metrics {all_names} on this rank, and others on another. "
            "Return the same names on every rank."
        )
    totals = torch.where(agreed, message[2 : 2 + len(names)], torch.nan)
    by_name = dict(zip(names, totals.unbind(), strict=True))
    return {name: by_name[name] for name in metrics}
