"""Tensors that are made of other tensors, such as torchao's quantized ones."""

from collections.abc import Iterator
from typing import Any

import torch

from functrain.distributed.dtensor import is_sharded


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether this tensor's class stands between its operations and its bytes."""
    dispatch: Any = type(tensor).__torch_dispatch__
    return dispatch is not torch.Tensor.__torch_dispatch__ and not is_sharded(tensor)


def take_apart(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """A wrapper's inner tensors, and the context that its class needs to join them."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def plain_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor itself, or those inside it."""
    if not is_wrapper(tensor):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        for part in take_apart(tensor)[0].values():
            yield from plain_parts(part)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def loaded_class(name: str) -> Any:
    """The wrapper class of this name, if the program has defined one. Nothing is imported."""
    waiting: list[type] = [torch.Tensor]
    while waiting:
        kind = waiting.pop()
        if class_name(kind) == name and hasattr(kind, "__tensor_unflatten__"):
            return kind
        waiting += kind.__subclasses__()
    return None
