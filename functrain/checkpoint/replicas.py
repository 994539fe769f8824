"""Finds what a rank has of its own: BatchNorm statistics, a data cursor, a pipeline stage.

A tensor that is not sharded looks replicated. Saving the main rank's alone would silently hand it
to every rank on resume.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from functrain.checkpoint import objects as stateful
from functrain.checkpoint import tensor_file
from functrain.distributed.ranks import Ranks
from functrain.distributed.sharding import is_sharded
from functrain.tensors.modules import plain_parameters

_SAMPLE = 256


def own_keys(
    name: str, value: Any, skeleton: Any, tensors: Mapping[str, torch.Tensor], ranks: Ranks
) -> list[list[str] | None]:
    """For each rank, the tensors in which it differs from the main one, or None if in nothing."""
    if ranks.size == 1:
        return [None]
    dense = _trained_densely(name, value, tensors)
    mine = {
        key: _digest(tensor, sampled=key in dense)
        for key, tensor in tensors.items()
        if not is_sharded(tensor)
    }
    outline = xxhash.xxh3_64_digest(json.dumps(skeleton).encode())
    if len(set(ranks.gather(xxhash.xxh3_64_digest(outline + b"".join(mine.values()))))) == 1:
        return [None] * ranks.size
    everyone = ranks.gather((outline, mine))
    main = everyone[0][1]
    return [
        None if theirs == everyone[0] else [k for k, v in theirs[1].items() if main.get(k) != v]
        for theirs in everyone
    ]


def _trained_densely(name: str, value: Any, tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """Weights and moments are large, and where they differ a sample shows it."""
    if (module := stateful.module_of(value)) is not None:
        return set(plain_parameters(module))
    is_bulk = stateful.is_optimizer(value) or stateful.holds_weights(name, value)
    return set(tensors) if is_bulk else set()


def _digest(tensor: torch.Tensor, *, sampled: bool) -> bytes:
    digest = xxhash.xxh3_64(repr(tensor.shape).encode())
    if sampled:
        tensor = tensor.reshape(-1)[:: tensor.numel() // _SAMPLE + 1]
    for block in tensor_file.blocks({"": tensor}):
        digest.update(block)
    return digest.digest()
