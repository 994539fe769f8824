"""Short digests of batches and other nested values, for telling whether two are the same."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from functrain.distributed.dtensor import local
from functrain.tensors.subclasses import plain_parts


def digest(value: Any) -> str:
    """Of the tensors, arrays, numbers and strings in `value`."""
    hasher = xxhash.xxh3_64()
    for part in _contents(value):
        hasher.update(part)
    return hasher.hexdigest()


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        for whole in value.unbind() if value.is_nested else plain_parts(local(value.detach())):
            part = whole.dequantize() if whole.is_quantized else whole.to_dense()
            yield repr(tuple(part.shape)).encode()
            if part.numel() and not part.is_meta:
                flat = part.cpu().resolve_conj().resolve_neg().reshape(-1).contiguous()
                yield flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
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
