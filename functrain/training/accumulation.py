"""Weighs micro-batches, across ranks, so that their gradients add up to the full batch's."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn

from functrain.distributed.dtensor import is_sharded
from functrain.errors import MetricError
from functrain.tensors.autograd import graph_nodes
from functrain.tensors.devices import send, widest_float
from functrain.tensors.weighing import Weight

_MOST_METRICS = 256
_MARK_BITS = 32


def without_gradient_sync(model: nn.Module) -> AbstractContextManager[Any]:
    """DDP need not exchange gradients until the last micro-batch."""
    return model.no_sync() if hasattr(model, "no_sync") else nullcontext()  # type: ignore[operator]


def shares(
    counts: list[Weight], ranks: Any, device: torch.device, total: Any = None
) -> tuple[list[Weight], list[Weight], Weight]:
    """Each micro-batch's count, that as a fraction of the total over all ranks, and the total.

    They are floats where the host knows them, and tensors where asking would wait for the device.
    The `total` is given if the ranks have agreed on it already.
    """
    counts = [each.float() if isinstance(each, torch.Tensor) else each for each in counts]
    if total is None and ranks is None:
        total = sum(counts)
    elif total is None:
        total = torch.zeros((), dtype=widest_float(device), device=device) + sum(counts)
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

    def silence(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:  # a compiled graph has it as an input, but the loss does not use it
            return None
        if isinstance(count, torch.Tensor) and not gradient.is_sparse:
            return torch.where(send(count > 0, gradient.device), gradient, 0)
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


def copy_new_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Give each gradient memory of its own, and return the parameters that have none so far.

    A first gradient is the backward pass's own output, which a CUDA graph overwrites in its next
    replay. Zeroed buffers would do too, but an unused parameter would then be decayed.
    """
    waiting = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            waiting.append(parameter)
        elif not is_sharded(gradient):  # FSDP makes those outside any graph
            parameter.grad = gradient.clone()
    return waiting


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
    mark = xxhash.xxh32_intdigest(repr(all_names).encode())
    # Bit by bit, since sums of bits are exact in float32 too.
    bits = (mark >> torch.arange(_MARK_BITS, device=device)) & 1
    message = torch.zeros(_MARK_BITS + _MOST_METRICS, dtype=widest_float(device), device=device)
    marks, values = message[:_MARK_BITS].copy_(bits), message[_MARK_BITS:]
    for index, name in enumerate(names):
        values[index].fill_(metrics[name])
    dist.all_reduce(message, group=ranks)
    agreed = (marks == bits * dist.get_world_size(ranks)).all()
    if agreed.is_cpu and not agreed:
        raise MetricError(
            f"loss_fn gave the metrics {all_names} on this rank, and others on another. "
            "Return the same names on every rank."
        )
    totals = torch.where(agreed, values[: len(names)], torch.nan)
    by_name = dict(zip(names, totals.unbind(), strict=True))
    return {name: by_name[name] for name in metrics}
