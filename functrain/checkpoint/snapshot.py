"""A checkpoint's content in memory, ready to be written."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from attrs import frozen

from functrain.checkpoint import objects as stateful
from functrain.checkpoint import optimizer_state, replicas, tree
from functrain.checkpoint.objects import Cursor, Overlay, holds_weights
from functrain.checkpoint.tensor_file import DTYPE_CODES
from functrain.checkpoint.trainable import Trainable
from functrain.core.disk import Kind
from functrain.distributed.ranks import Ranks
from functrain.distributed.sharding import is_sharded, local
from functrain.tensors import random_streams, schedule_free
from functrain.tensors.modules import plain_parameters, reshard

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
    names = [n for n, each in objects.items() if kind != "weights" or holds_weights(n, each)]
    changed = _changed_on_any_rank(objects, ranks)
    parts: dict[str, _Part] = {}

    def read_all() -> None:
        with schedule_free.evaluation_weights(objects.values()) as moved:
            memory = {local(each).untyped_storage().data_ptr() for each in moved}
            for name in names:
                if holds_weights(name, objects[name]):
                    parts[name] = _read(name, objects, changed)
                    _copy_out(parts[name].tensors, memory)
        parts.update({name: _read(name, objects, changed) for name in names if name not in parts})

    ranks.on_each(read_all)
    files: Files = {}
    layouts = {
        name: _lay_out_object(name, objects[name], parts[name], files, ranks) for name in names
    }
    random = None
    if kind != "weights":
        streams = tree.split(ranks.gather(random_streams.capture()), "the random streams")
        random = _lay_out(_RANDOM_FILE.removesuffix(".safetensors"), *streams, files, ranks)
    return Snapshot(layouts, random, files)


class _Part(NamedTuple):
    """`details` is what the manifest needs besides the state, to tell later whether it fits."""

    details: dict[str, Any]
    skeleton: Any
    tensors: dict[str, torch.Tensor]


def _changed_on_any_rank(objects: Mapping[str, Any], ranks: Ranks) -> set[tuple[str, str]]:
    """A frozen weight that has changed in one shard is stored by all ranks."""
    partial = {name: each for name, each in objects.items() if isinstance(each, Trainable)}

    def look() -> list[tuple[str, str]]:
        return [(name, key) for name, each in partial.items() for key in each.changed()]

    return set().union(*ranks.on_each(look)) if partial else set()


def _read(name: str, objects: Mapping[str, Any], changed: set[tuple[str, str]]) -> _Part:
    value = objects[name]
    details: dict[str, Any] = {"weights": holds_weights(name, value)}
    if isinstance(value, Cursor):
        details["cursor"] = True
    if isinstance(value, Trainable):
        state = value.state_with({key for owner, key in changed if owner == name})
    else:
        state = stateful.read(value)
    if stateful.is_optimizer(value):
        details |= optimizer_state.describe(value, stateful.named_parameters(objects))
        if details.get("training"):
            state = {**state, optimizer_state.TRAINING_WEIGHTS: schedule_free.moved_by(value)}
    elif isinstance(value, Overlay) and Overlay.FROZEN in state and (rest := _rest(value, objects)):
        details["rest"], state = rest, stateful.without_frozen(state, state[Overlay.FROZEN])
    return _Part(details, *tree.split(state, repr(name)))


def _rest(overlay: Overlay, objects: Mapping[str, Any]) -> str | None:
    """The object that stores the overlay's model, in any wrapper."""

    def identity(module: Any) -> dict[str, int]:
        reshard(module)
        return {key: id(each) for key, each in plain_parameters(module).items()}

    ours, modules = identity(overlay._model), {n: stateful.module_of(v) for n, v in objects.items()}
    return next((n for n, m in modules.items() if m is not None and identity(m) == ours), None)


def _copy_out(tensors: dict[str, torch.Tensor], memory: set[int]) -> None:
    """Replace the tensors that lie in this memory, which is about to change, with copies."""
    for key, tensor in tensors.items() if memory else ():
        if local(tensor).untyped_storage().data_ptr() in memory:
            tensors[key] = tensor.clone()


def _lay_out_object(
    name: str, value: Any, part: _Part, files: Files, ranks: Ranks
) -> dict[str, Any]:
    """The main rank's layout, and under "ranks" whatever the others have of their own."""
    details, skeleton, tensors = part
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
    firsts: dict[Any, str] = {}
    described = {key: _describe(key, tensor, firsts) for key, tensor in tensors.items()}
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


def _describe(key: str, tensor: torch.Tensor, firsts: dict[Any, str]) -> dict[str, Any]:
    """A file has each tensor contiguous and on its own, so the rest of how it was is noted here."""
    described: dict[str, Any] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape)}
    if is_sharded(tensor) or not tensor.numel():
        return described
    shape, strides = tensor.shape, tensor.stride()
    order = sorted(range(tensor.ndim), key=lambda dim: (-strides[dim], -shape[dim]))
    if order != sorted(order) and 0 not in strides:
        described["order"] = order
    if (first := firsts.setdefault(tree.memory_of(tensor), key)) != key:
        described["same"] = first
    if not tensor.is_cpu:
        described["device"] = tensor.device.type
    return described
