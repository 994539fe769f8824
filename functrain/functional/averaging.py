"""The mean over micro-batches and ranks, in which each batch weighs as much as its count."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import optree
import torch
import torch.distributed as dist
from torch import Tensor

from functrain.distributed.ranks import Ranks
from functrain.errors import RankError
from functrain.functional.gradient import Outcome
from functrain.functional.reports import Report
from functrain.functional.tensors import Tensors, widened
from functrain.tensors.devices import send
from functrain.tensors.digests import weight_digest
from functrain.tensors.weighing import Weight, add_weighted, check_same_names, divided, leading


class Total:
    """Running sums. A batch of count 0 leaves no trace in them, even if it is full of NaNs."""

    def __init__(self, buffers: Tensors) -> None:
        self.buffers = buffers
        # Also by a filler, since ranks do not exchange them, and must stay together.
        self.written: Tensors = {}
        self._grads: Tensors = {}
        self._metrics: Tensors = {}
        self._count: Weight = 0.0

    def add(self, outcome: Outcome, count: Weight) -> None:
        check_same_names(self._metrics, outcome.report.means)
        add_weighted(self._metrics, outcome.report.means, count)
        add_weighted(self._grads, outcome.grads, count)
        self._count = self._count + count
        self.written |= outcome.written
        if isinstance(count, Tensor):
            self.buffers = {
                name: torch.where(leading(count > 0, new), new, self.buffers[name])
                for name, new in outcome.buffers.items()
            }
        elif count:
            self.buffers = outcome.buffers

    def join_ranks(self, group: Any, trainable: Tensors) -> None:
        """Sum over the ranks. As under DDP, all take the buffers of the first."""
        loss = self._metrics["loss"]
        used = [name in self._grads for name in trainable]
        unused = {name: p for name, p in trainable.items() if name not in self._grads}
        grads = self._grads | {name: torch.zeros_like(p) for name, p in widened(unused).items()}
        # Every rank must send the same shapes, whether it counted with a tensor or a number.
        count = torch.zeros_like(loss) + self._count
        mine = send(torch.tensor(used, device="cpu"), loss.device, loss.dtype)
        tree = (grads, self._metrics, count, mine)
        grads, self._metrics, self._count, users = _joined(
            tree, lambda flat: dist.all_reduce(flat, group=group)
        )
        # Reading `users` waits for the device, so only a rank that has to know does it.
        anywhere = users.tolist() if unused else used
        self._grads = {name: grads[name] for name, n in zip(trainable, anywhere, strict=True) if n}
        first = dist.get_global_rank(group, 0)
        self.buffers = _joined(self.buffers, lambda flat: dist.broadcast(flat, first, group=group))

    def is_empty(self) -> bool:
        """Whether nothing was counted, as far as the host can tell without waiting."""
        count = self._count
        return (count.is_cpu and not count.any()) if isinstance(count, Tensor) else not count

    def mean(self) -> Outcome:
        # A batch that did not use a parameter still counts, with a gradient of 0.
        grads = {name: divided(total, self._count) for name, total in self._grads.items()}
        metrics = {name: divided(total, self._count) for name, total in self._metrics.items()}
        return Outcome(grads, self.buffers, self.written, Report(metrics, {}, {}))


def _joined(tree: Any, collective: Callable[[Tensor], object]) -> Any:
    """Run an in-place collective on copies of a tree's tensors, once for each dtype and device."""
    leaves, structure = optree.tree_flatten(tree)
    buckets = defaultdict(list)
    for index, leaf in enumerate(leaves):
        buckets[leaf.dtype, leaf.device].append(index)
    for indices in buckets.values():
        flat = torch.cat([leaves[index].reshape(-1) for index in indices])
        collective(flat)
        parts = flat.split([leaves[index].numel() for index in indices])
        for index, part in zip(indices, parts, strict=True):
            leaves[index] = part.view(leaves[index].shape)
    return structure.unflatten(leaves)


def check_same_weights(ranks: Ranks, params: Tensors) -> None:
    """Averaged gradients keep ranks together only if they start together."""
    digests = {name: weight_digest(param) for name, param in sorted(params.items())}
    first, *others = ranks.gather(digests)
    for rank, theirs in enumerate(others, start=1):
        if different := sorted({name for name, _ in first.items() ^ theirs.items()}):
            raise RankError(
                f"ranks 0 and {rank} start from different weights, such as {different[0]!r}. "
                "Call torch.manual_seed with one seed on every rank before building the model."
            )
