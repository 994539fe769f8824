"""How a model's work is divided among the ranks: which share out the data, and which a batch."""

import sys
from typing import Any

import optree
import torch.distributed as dist
from torch import nn

from functrain.distributed.dtensor import is_sharded
from functrain.distributed.ranks import Ranks, group_of
from functrain.errors import ConfigError, DataError
from functrain.tensors.digests import digest
from functrain.tensors.modules import reshard
from functrain.tensors.torch_private import HIDDEN_SHARD, averaged_by, fsdp_meshes

SHARE_BATCHES = (
    "The results would mix unrelated samples. Give the Feed only the data-parallel ranks, as in "
    'Feed(loader, group=mesh["dp"]), where that dimension may have size 1.'
)


class Division:
    """`data` is the group over which gradients are averaged, if any. By default it is the model's.

    `peers` are groups of ranks that work on the same batch, as in tensor parallelism.
    """

    def __init__(self, model: nn.Module, group: Any = None) -> None:
        reshard(model)
        self.data = _averaging_group(model) if group is None else group_of(group)
        sharers = set(() if self.data is None else dist.get_process_group_ranks(self.data))
        meshes = {each.device_mesh: None for each in model.parameters() if is_sharded(each)}  # type: ignore[attr-defined]
        axes = (mesh.get_group(dim) for mesh in meshes for dim in range(mesh.ndim))
        by_members = {tuple(dist.get_process_group_ranks(axis)): axis for axis in axes}
        self.peers = [
            Ranks.of(axis)
            for members, axis in by_members.items()
            if len(members) > 1 and not sharers.issuperset(members)
        ]
        self._batches = 0

    def data_ranks(self) -> Ranks:
        return Ranks() if self.data is None else Ranks.of(self.data)

    def check_shared(self, batch: Any) -> None:
        """Compare the 1st, 2nd, 4th, 8th batch and so on, as each look waits for the device."""
        self._batches += 1
        if not self.peers or self._batches.bit_count() != 1:
            return
        tree: Any = list(batch) if isinstance(batch, tuple) else batch
        leaves = optree.tree_leaves(tree)
        mark = None if any(map(is_sharded, leaves)) else digest(batch)
        is_mixed = not all([peers.same(mark) for peers in self.peers])  # noqa: C419
        for ranks in (
            *self.peers,
            self.data_ranks(),
        ):  # so that all raise, and none is left waiting
            is_mixed = ranks.any(is_mixed)
        if is_mixed:
            self._batches -= 1  # or a second try would pass
            raise DataError(
                f"ranks with parts of one model were given different batches. {SHARE_BATCHES} If "
                "their gradients are in fact averaged, pass them as group= here."
            )


def _averaging_group(model: nn.Module) -> Any:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    meshes = []
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
        if fsdp is not None and isinstance(module, fsdp.FSDPModule):
            meshes += fsdp_meshes(module)
    # Experts may be sharded over fewer ranks than the layers around them.
    return group_of(max(meshes, key=lambda mesh: mesh.size())) if meshes else None


def refuse_unaveraged(model: nn.Module) -> None:
    """DDP averages only what trained as it was built, so the ranks would drift apart in silence."""
    for ddp in model.modules():
        if isinstance(ddp, nn.parallel.DistributedDataParallel):
            named = ddp.module.named_parameters()
            trained = sum(p.requires_grad for n, p in named if n not in ddp.parameters_to_ignore)
            if trained > averaged_by(ddp) and ddp.process_group.size() > 1:
                raise ConfigError(
                    "parameters have been unfrozen since DDP was built, and it would not average "
                    "their gradients. Wrap the model before you freeze any of it, with "
                    "find_unused_parameters=True."
                )


def refuse_hidden_shards(model: nn.Module) -> None:
    """Shards that are plain tensors would be taken for whole gradients."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in fsdp.FullyShardedDataParallel.fsdp_modules(model):
            if module.world_size > 1:
                raise ConfigError(
                    "train_step cannot weigh, measure or clip the gradients of FSDP1 "
                    "(FullyShardedDataParallel). Use FSDP2's fully_shard, or a step of your own."
                )
    if any(hasattr(each, HIDDEN_SHARD) for each in model.parameters()):
        raise ConfigError(
            "train_step cannot measure the gradients of DDP around tensor parallelism, which hides "
            "the shards. Use fully_shard on the data-parallel mesh in place of DDP."
        )
