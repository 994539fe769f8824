"""A checkpoint's content in memory, ready to be written."""

from collections.abc import Mapping
from typing import Any

import torch
from attrs import evolve, frozen

from functrain.checkpoint import objects as stateful
from functrain.checkpoint import replicas, tree
from functrain.checkpoint.tensor_file import DTYPE_CODES
from functrain.core.disk import Kind
from functrain.distributed.ranks import Ranks
from functrain.distributed.sharding import is_sharded
from functrain.tensors import random_streams

# An object's name has no dot, so these cannot collide with an object's file.
_RANDOM_FILE = "random.streams.safetensors"
_OWN_FILE = "{name}.own-{rank}.safetensors"
_SHARD_FILE = "{name}.rank-{rank}.safetensors"

Files = dict[str, dict[str, torch.Tensor]]


@frozen
class Snapshot:
    """The layouts for the manifest, and the tensors that this rank writes, by file."""

    objects: Mapping[str, Any]
    random: Mapping[str, Any] | None
    files: Files


def take(objects: Mapping[str, Any], kind: Kind, ranks: Ranks) -> Snapshot:
    """Collect the objects' states. The tensors are the live ones, not copies."""
    if kind == "weights":
        objects = {
            name: each for name, each in objects.items() if stateful.holds_weights(name, each)
        }
    parts: dict[str, tuple[Any, dict[str, torch.Tensor]]] = {}

    def read_all() -> None:
        for name, value in objects.items():
            parts[name] = tree.split(stateful.read(value), repr(name))

    ranks.on_each(read_all)
    files: Files = {}
    layouts = {
        name: _lay_out_object(name, objects[name], *parts[name], files, ranks) for name in parts
    }
    random = None
    if kind != "weights":
        streams = tree.split(ranks.gather(random_streams.capture()), "the random streams")
        random = _lay_out(_RANDOM_FILE.removesuffix(".safetensors"), *streams, files, ranks)
    return Snapshot(layouts, random, files)


def _lay_out_object(
    name: str,
    value: Any,
    skeleton: Any,
    tensors: dict[str, torch.Tensor],
    files: Files,
    ranks: Ranks,
) -> dict[str, Any]:
    """The main rank's layout, and under "ranks" whatever the others have of their own."""
    details = stateful.describe(name, value)
    layout = details | _lay_out(name, skeleton, tensors, files, ranks)
    differences = replicas.own_keys(name, value, skeleton, tensors, ranks)
    if all(keys is None for keys in differences):
        return layout
    file, own = _OWN_FILE.format(name=name, rank=ranks.rank), None
    outline = details | {"values": skeleton}
    main_outline = ranks.on_main(lambda: outline)
    if (keys := differences[ranks.rank]) is not None:
        files[file] = {key: tensors[key] for key in keys}
        own = {key: each for key, each in outline.items() if each != main_outline.get(key)}
        own["tensors"] = {key: layout["tensors"][key] | {"file": file} for key in keys}
    return layout | {
        "ranks": {str(rank): each for rank, each in enumerate(ranks.gather(own)) if each}
    }


def _lay_out(
    name: str, skeleton: Any, tensors: dict[str, torch.Tensor], files: Files, ranks: Ranks
) -> dict[str, Any]:
    """Add this rank's share of one object to `files`, and describe the whole of it."""
    file = f"{name}.safetensors"
    described: dict[str, Any] = {
        key: {"dtype": DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape)}
        for key, tensor in tensors.items()
    }
    shards = {key: tensor for key, tensor in tensors.items() if is_sharded(tensor)}
    if ranks.is_main:
        files[file] = {key: tensor for key, tensor in tensors.items() if key not in shards}
    if shards:
        from functrain.checkpoint import sharded

        shard_file = _SHARD_FILE.format(name=name, rank=ranks.rank)
        files[shard_file], chunks = sharded.plan_chunks(shards, shard_file, ranks)
        for key in shards:
            described[key]["chunks"] = chunks[key]
    return {"file": file, "tensors": described, "values": skeleton}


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
