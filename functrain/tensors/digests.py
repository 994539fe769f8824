"""Short digests of tensors and of nested values, for telling whether two are the same."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from functrain.distributed.dtensor import local
from functrain.tensors.memory import bytes_of
from functrain.tensors.subclasses import plain_parts


def digest(value: Any) -> str:
    """Of the tensors, arrays, numbers and strings in `value`. Checkpoints store these."""
    return _hash(_contents(value))


def weight_digest(tensor: torch.Tensor) -> str:
    """Of this rank's part of a tensor, and of its dtype too. Checkpoints store these."""
    return _hash(_tensor_contents(tensor, lambda part: f"{part.dtype}{list(part.shape)}"))


def _hash(parts: Iterator[Any]) -> str:
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def _tensor_contents(tensor: torch.Tensor, heading: Callable[[Any], str]) -> Iterator[Any]:
    tensor = tensor.detach()
    for whole in tensor.unbind() if tensor.is_nested else plain_parts(local(tensor)):
        part = whole.dequantize() if whole.is_quantized else whole.to_dense()
        yield heading(part).encode()
        if not part.is_meta:
            yield bytes_of(part)


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield from _tensor_contents(value, lambda part: repr(tuple(part.shape)))
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | range | np.generic):
        yield ascii(value).encode() + b","
    elif is_dataclass(value):
        yield from _contents([getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, Mapping):
        yield from _contents([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple | np.ndarray):
        for item in value:
            yield from _contents(item)
