"""What differs from one kind of device to another."""

from collections.abc import Iterable

import torch

from functrain.distributed.dtensor import is_sharded

# Kinds whose generators can swap states. Like XPU, they have read the host's memory by the time
# that a copy which does not block returns.
LIKE_CUDA = {"cuda"}


def widest_float(device: torch.device) -> torch.dtype:
    """float64, except on MPS and on the XPUs that lack it."""
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    return torch.float32 if device.type == "mps" else torch.float64


def compute_device(parameter: torch.Tensor) -> torch.device:
    """Where a parameter is used. FSDP's CPU offload keeps it somewhere else between uses."""
    if is_sharded(parameter):
        kind = parameter.device_mesh.device_type  # type: ignore[attr-defined]
        if kind != parameter.device.type:
            return torch.device(kind, torch.get_device_module(kind).current_device())
    return parameter.device


def leading_parameter(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    """The first on an accelerator, or else the first. It is the accelerator that autocasts."""
    rest = iter(parameters)
    first = next(rest)
    if not first.is_cpu or torch.accelerator.current_accelerator() is None:
        return first
    return next((each for each in rest if not each.is_cpu), first)


def can_pin_for(device: torch.device | None) -> bool:
    """Whether pinned host memory serves this device. On MPS, asking for it can raise."""
    accelerator = torch.accelerator.current_accelerator()
    if device is None or accelerator is None:
        return False
    return device.type == accelerator.type and device.type != "mps"


def takes_queued_copies(device: torch.device) -> bool:
    """Whether a copy to it may be `non_blocking`, even from memory that is about to be freed."""
    return device.type in LIKE_CUDA or device.type == "xpu"


def send(
    tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """`tensor.to(device, dtype)`, without waiting for the work that a GPU has queued.

    A copy to the host does wait: nothing else would, before it is read.
    """
    # The dtype first, as the device may lack the one that it has now.
    tensor = tensor if dtype is None else tensor.to(dtype)
    return tensor.to(device, non_blocking=takes_queued_copies(device))
