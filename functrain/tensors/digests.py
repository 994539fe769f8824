"""Short digests of tensors and of nested values, for telling whether two are the same."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash

from functrain.distributed.dtensor import local
from functrain.tensors.devices import send
from functrain.tensors.memory import bytes_of
from functrain.tensors.subclasses import plain_parts

_ROW, _ROWS_AT_ONCE = 4096, 1024
_WORDS = {1: torch.uint8, 2: torch.int16}


def digest(value: Any) -> str:
    """Of the tensors, arrays, numbers and strings in `value`. Checkpoints store these."""
    return _hash(_contents(value))


def weight_digest(tensor: torch.Tensor) -> str:
    """Of this rank's part of a tensor, and of its dtype too. Checkpoints store these."""
    return _hash(_tensor_contents(tensor, lambda part: f"{part.dtype}{list(part.shape)}"))


def replica_digest(tensor: torch.Tensor) -> str:
    """For comparing ranks, and never stored. Of a device's tensor, only sums come to the host."""
    if tensor.is_cpu or not tensor.numel():
        return weight_digest(tensor)
    return digest([str(tensor.dtype), list(tensor.shape), _row_sums(tensor)])


def _row_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Each word is multiplied by a random number for its place in a row, and sums wrap around.

    A word has at most 32 bits of the 64, so unequal rows have equal sums once in 2**32 at worst.
    """
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    words = dense.as_strided([dense.numel()], [1]).view(_WORDS.get(dense.itemsize, torch.int32))
    factors, rest = _factors(tensor.device), len(words) % _ROW
    # A few rows at a time, as the products are up to eight times their size.
    rows = words[rest:].view(-1, _ROW).split(_ROWS_AT_ONCE)
    return torch.cat([(e * factors[: e.shape[1]]).sum(1) for e in (words[None, :rest], *rows)])


@cache
def _factors(device: torch.device) -> torch.Tensor:
    return send(torch.from_numpy(np.random.PCG64(0).random_raw(_ROW).view(np.int64) | 1), device)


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
