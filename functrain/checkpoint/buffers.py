"""Copies of a snapshot, for a save that goes on in the background."""

import torch
from attrs import evolve

from functrain.checkpoint.snapshot import Snapshot


class Buffers:
    """Host memory for snapshots that must outlast the next step. It is reused from save to save."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], torch.Tensor] = {}

    def copy(self, snapshot: Snapshot) -> Snapshot:
        files = {
            file: {key: self._copy((file, key), tensor) for key, tensor in tensors.items()}
            for file, tensors in snapshot.files.items()
        }
        sources = (tensor for tensors in snapshot.files.values() for tensor in tensors.values())
        for device in {tensor.device for tensor in sources if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return evolve(snapshot, files=files)

    def _copy(self, place: tuple[str, str], tensor: torch.Tensor) -> torch.Tensor:
        buffer = self._buffers.get(place)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = self._buffers[place] = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
        return buffer.copy_(tensor, non_blocking=tensor.is_cuda)
