"""Copies of a snapshot, for a save that goes on in the background."""

from collections.abc import Mapping

import torch
from attrs import evolve
from torch import Tensor

from functrain.serialization.safetensors import SMALL, in_file_order
from functrain.serialization.snapshot import Snapshot
from functrain.tensors.devices import can_pin_for

Place = tuple[str, str]  # a file, and a key in it

_ALIGNMENT = 512


class Buffers:
    """Host memory for snapshots that must outlast the next step. It is reused from save to save."""

    def __init__(self) -> None:
        self._pinned, self._plain = _Pool(is_pinned=True), _Pool(is_pinned=False)

    def copy(self, snapshot: Snapshot) -> Snapshot:
        tensors = {
            (file, key): each[key]
            for file, each in snapshot.files.items()
            for key in in_file_order(each)
        }
        devices = set(filter(can_pin_for, {tensor.device for tensor in tensors.values()}))
        copies = self._pinned.copy({at: t for at, t in tensors.items() if t.device in devices})
        copies |= self._plain.copy({at: t for at, t in tensors.items() if at not in copies})
        for device in devices:
            torch.accelerator.synchronize(device)
        files = {
            file: {key: copies[file, key] for key in each} for file, each in snapshot.files.items()
        }
        return evolve(snapshot, files=files)


class _Pool:
    """Tensors share a few blocks. Small ones lie in their file's order, to be written as one.

    torch rounds each pinned block up to a power of two, which could nearly double the memory.
    So pinned blocks have such sizes to begin with.
    """

    def __init__(self, *, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self._blocks: list[Tensor] = []
        self._forms: list[tuple[torch.dtype, torch.Size]] = []
        self._views: list[Tensor] = []

    def copy(self, tensors: Mapping[Place, Tensor]) -> dict[Place, Tensor]:
        sources = list(tensors.values())
        if (forms := [(each.dtype, each.shape) for each in sources]) != self._forms:
            self._forms, self._views = [], []  # which lets go of blocks that are replaced
            self._forms, self._views = forms, self._views_like(sources)
        for view, source in zip(self._views, sources, strict=True):
            view.copy_(source, non_blocking=self._is_pinned)
        return dict(zip(tensors, self._views, strict=True))

    def _views_like(self, tensors: list[Tensor]) -> list[Tensor]:
        """Largest first, each in the first block with room. The same tensors need no new block."""
        sizes = [max(each.nbytes + -each.nbytes % _ALIGNMENT, _ALIGNMENT) for each in tensors]
        left, views = sum(sizes), {}
        if not self._is_pinned and left > sum(map(len, self._blocks)):
            self._blocks.clear()
            self._blocks.append(torch.empty(left, dtype=torch.uint8, device="cpu"))
        rooms = list(self._blocks)
        for number in sorted(range(len(sizes)), key=lambda n: -max(sizes[n], SMALL)):
            size, tensor = sizes[number], tensors[number]
            index = next((i for i, room in enumerate(rooms) if room.numel() >= size), len(rooms))
            if index == len(rooms):
                self._blocks.append(_pinned_bytes(_block_size(size, left)))
                rooms.append(self._blocks[-1])
            views[number] = rooms[index][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            rooms[index], left = rooms[index][size:], left - size
        return [views[number] for number in range(len(sizes))]


def _block_size(largest: int, total: int) -> int:
    """A power of two for all of `total`, or half of that if the half would be well filled."""
    whole = 1 << (total - 1).bit_length()
    return whole if total > whole * 7 // 8 or largest > whole // 4 else whole // 2


def _pinned_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
