"""Recognising sharded tensors without importing the slow modules that define them."""

import math
import sys
from typing import Any

import xxhash


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def whole(tensor: Any) -> Any:
    """The full tensor. For a sharded one this is a collective."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> Any:
    """This rank's part of the tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def mesh_mark(tensor: Any) -> str:
    """Equal for sharded tensors that lie on the same ranks."""
    return xxhash.xxh3_64_hexdigest(tensor.device_mesh.mesh.flatten().sort().values.numpy())


def corner_of(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part begins in the full tensor. The part must be a block of it."""
    if not is_sharded(tensor):
        return (0,) * len(tensor.shape)
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def why_not_a_block(tensor: Any) -> str | None:
    """What this rank has, if its part of a sharded tensor is no block of the full one."""
    cuts = [getattr(each, "dim", None) for each in tensor.placements]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            return "a DTensor of partial sums"
        # FSDP over tensor parallelism interleaves shards, which the later cuts then put together.
        later = (n for n in range(axis + 1, len(cuts)) if cuts[n] == cuts[axis])
        factor = getattr(placement, "split_factor", None)
        if factor is not None and factor != math.prod(map(tensor.device_mesh.size, later)):
            return "a DTensor with interleaved shards"
    return None
