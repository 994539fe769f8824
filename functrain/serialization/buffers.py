"""Copies of a snapshot, for a save that goes on in the background."""

from collections.abc import Mapping

import torch
from attrs import evolve
from torch import Tensor

from functrain.serialization.snapshot import Snapshot
from functrain.tensors.devices import can_pin_for

Place = tuple[str, str]  # a file, and a key in it

_ALIGNMENT = 512


class Buffers:
    """Host memory for snapshots that must outlast the next step. It is reused from save to save.

    torch rounds each pinned block up to a power of two, which could nearly double the memory.
    So the blocks here have such sizes to begin with, and the tensors share them.
    """

    def __init__(self) -> None:
        self._plain: dict[Place, Tensor] = {}
        self._blocks: list[Tensor] = []

    def copy(self, snapshot: Snapshot) -> Snapshot:
        queued = {
            (file, key): tensor
            for file, tensors in snapshot.files.items()
            for key, tensor in tensors.items()
            if tensor.numel() and can_pin_for(tensor.device)
        }
        pinned = self._pinned_like(queued)
        for place, tensor in queued.items():
            pinned[place].copy_(tensor, non_blocking=True)
        files = {
            file: {
                key: pinned[file, key] if (file, key) in pinned else self._copy((file, key), tensor)
                for key, tensor in tensors.items()
            }
            for file, tensors in snapshot.files.items()
        }
        for device in {tensor.device for tensor in queued.values()}:
            torch.accelerator.synchronize(device)
        return evolve(snapshot, files=files)

    def _copy(self, place: Place, tensor: Tensor) -> Tensor:
        buffer = self._plain.get(place)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = self._plain[place] = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu"
            )
        return buffer.copy_(tensor)

    def _pinned_like(self, tensors: Mapping[Place, Tensor]) -> dict[Place, Tensor]:
        """Largest first, each in the first block with room. The same tensors need no new block."""
        sizes = {place: each.nbytes + -each.nbytes % _ALIGNMENT for place, each in tensors.items()}
        left, rooms, views = sum(sizes.values()), list(self._blocks), {}
        for place in sorted(sizes, key=sizes.__getitem__, reverse=True):
            size, tensor = sizes[place], tensors[place]
            index = next((i for i, room in enumerate(rooms) if room.numel() >= size), len(rooms))
            if index == len(rooms):
                self._blocks.append(_pinned_bytes(_block_size(size, left)))
                rooms.append(self._blocks[-1])
            views[place] = rooms[index][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            rooms[index], left = rooms[index][size:], left - size
        return views


def _block_size(largest: int, total: int) -> int:
    """A power of two for all of `total`, or half of that if the half would be well filled."""
    whole = 1 << (total - 1).bit_length()
    return whole if total > whole * 7 // 8 or largest > whole // 4 else whole // 2


def _pinned_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
