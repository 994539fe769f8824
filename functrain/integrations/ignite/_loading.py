"""Reading a checkpoint of Ignite's without filling a device with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from functrain.tensors.batches import map_leaves


def load_on_host(file: Path) -> tuple[Any, Callable[[Any, torch.device], Any]]:
    """The checkpoint, and a function that gives a part of it back what was on an accelerator."""
    addresses = set()

    def note(storage: Any, location: str) -> Any:
        if location != "cpu":
            addresses.add(storage.data_ptr())
        return storage

    def with_devices(part: Any, device: torch.device) -> Any:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            is_plain = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
            was_there = is_plain and tensor.untyped_storage().data_ptr() in addresses
            return tensor.to(device) if was_there else tensor

        return map_leaves(move, part) if addresses else part

    # Verified against its manifest just now, and the user's objects may have saved anything.
    return torch.load(file, map_location=note, weights_only=False), with_devices
