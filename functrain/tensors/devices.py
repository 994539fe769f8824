"""What differs from one kind of device to another."""

import torch

from functrain.distributed.sharding import is_sharded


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
            return torch.device(kind)
    return parameter.device
