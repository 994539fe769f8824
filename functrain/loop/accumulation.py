"""Weighs micro-batches, across ranks, so that their gradients add up to the full batch's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from functrain.errors import DataError
from functrain.support.batches import MicroBatches
from functrain.support.sharding import is_sharded

Share = float | torch.Tensor


def data_parallel_group(model: nn.Module) -> Any:
    """The ranks over which this model's gradients are averaged, or None."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
    sharded: Any = next((each for each in model.parameters() if is_sharded(each)), None)
    if sharded is None:
        return None
    mesh = sharded.device_mesh
    return mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD


def without_gradient_sync(model: nn.Module) -> AbstractContextManager[Any]:
    """DDP need not exchange gradients until the last micro-batch."""
    return model.no_sync() if hasattr(model, "no_sync") else nullcontext()  # type: ignore[operator]


def shares(
    group: MicroBatches, count: Callable[[Any], Any], ranks: Any, device: torch.device
) -> tuple[list[Share], list[Share]]:
    """Each micro-batch's count, and that as a fraction of the total over all ranks.

    They are floats where the host knows them, and tensors where asking would wait for the device.
    """
    real = len(group) - group.fillers
    counts = [_checked(count(batch)) for batch in group[:real]] + [0.0] * group.fillers
    total: Any = sum(counts)
    if ranks is not None:
        total = torch.zeros((), dtype=torch.float64, device=device) + total
        dist.all_reduce(total, group=ranks)
        total = total.item() if total.is_cpu else total
    if isinstance(total, torch.Tensor):
        return counts, [torch.where(total > 0, each / total, 0.0) for each in counts]
    return counts, [each / total if total else 0.0 for each in counts]


def _checked(count: Any) -> Share:
    if isinstance(count, torch.Tensor) and not count.is_cpu and not count.ndim:
        return count.detach().float()
    if getattr(count, "ndim", 0) or not hasattr(count, "__float__") or not count >= 0:
        raise DataError(f"count= must return one number, 0 or more, got {count!r:.80}")
    return float(count)


def weighted(value: Any, share: Share) -> Any:
    """`value * share`, which is 0 for a share of 0 even if the value is NaN."""
    if isinstance(share, torch.Tensor):
        return torch.where(share > 0, value * share, 0.0)
    if share == 1:
        return value
    if share:
        return value * share
    return torch.zeros_like(value, dtype=torch.float32) if torch.is_tensor(value) else 0.0


@contextmanager
def silenced_if_empty(loss: torch.Tensor, count: Share) -> Iterator[None]:
    """Make the backward pass of a micro-batch that counts for nothing add exactly nothing.

    Its mean loss is 0/0, and a weight of 0 does not cancel a NaN. Skipping the pass would leave
    the other ranks waiting, so each gradient is replaced just before it is accumulated.
    """
    if not isinstance(count, torch.Tensor) and count:
        yield
        return

    def silence(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        (gradient,) = gradients
        if gradient is None:
            return gradients
        if isinstance(count, torch.Tensor) and not gradient.is_sparse:
            return (torch.where(count > 0, gradient, 0),)
        return gradients if count else (torch.zeros_like(gradient),)

    hooks = [node.register_prehook(silence) for node in _accumulators(loss)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _accumulators(loss: torch.Tensor) -> list[Any]:
    seen: set[Any] = set()
    unvisited: list[Any] = [loss.grad_fn]
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in seen:
            seen.add(node)
            unvisited += [source for source, _ in node.next_functions]
    return [node for node in seen if hasattr(node, "variable")]


def sum_over_ranks(metrics: Mapping[str, Any], ranks: Any, device: torch.device) -> dict[str, Any]:
    names = sorted(metrics)
    values = [torch.zeros((), dtype=torch.float64, device=device) + metrics[name] for name in names]
    totals = torch.stack(values)
    dist.all_reduce(totals, group=ranks)
    by_name = dict(zip(names, totals.unbind(), strict=True))
    return {name: by_name[name] for name in metrics}
