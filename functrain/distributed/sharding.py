"""Recognising sharded tensors without importing the slow modules that define them."""

import sys
from typing import Any


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def whole(tensor: Any) -> Any:
    """The full tensor. For a sharded one this is a collective."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> Any:
    """This rank's part of the tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor
