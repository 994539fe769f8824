"""A checkpoint's content in memory, ready to be written."""

from collections.abc import Mapping
from typing import Any

import torch
from attrs import frozen

from functrain.core.state import Kind
from functrain.distributed.dtensor import local
from functrain.distributed.ranks import Ranks
from functrain.serialization import objects as stateful
from functrain.serialization import optimizer_state, tree
from functrain.serialization.objects import Cursor, Overlay, holds_weights
from functrain.serialization.placement import Files, Part, place
from functrain.serialization.trainable import Trainable
from functrain.tensors import rng, schedule_free
from functrain.tensors.modules import plain_parameters, reshard, within

# An object's name has a dot nowhere, so no object has this name.
_RANDOM = "random.streams"


@frozen
class Snapshot:
    """The tensors that this rank writes, by file, and on the main rank the manifest's layouts."""

    objects: Mapping[str, Any]
    random: Mapping[str, Any] | None
    files: Files


def take(objects: Mapping[str, Any], kind: Kind, ranks: Ranks) -> Snapshot:
    """Collect the objects' states. The tensors are the live ones, not copies."""
    names = [n for n, each in objects.items() if kind != "weights" or holds_weights(n, each)]
    changed = _changed_on_any_rank(objects, ranks)
    parts: dict[str, Part] = {}

    def read_all() -> None:
        with schedule_free.evaluation_weights(objects.values()) as moved:
            memory = {local(each).untyped_storage().data_ptr() for each in moved}
            for name in names:
                if holds_weights(name, objects[name]):
                    parts[name] = _read(name, objects, changed)
                    _copy_out(parts[name].tensors, memory)
        parts.update({name: _read(name, objects, changed) for name in names if name not in parts})

    ranks.all_do(read_all)
    layouts, files = place({name: parts[name] for name in sorted(names)}, ranks)
    random = None
    if kind != "weights" and (streams := ranks.gather_on_main(rng.capture())):
        layout, file = place(
            {_RANDOM: Part({}, *tree.split(streams, "the random streams"))}, Ranks()
        )
        random, files = layout[_RANDOM], files | file
    return Snapshot({name: layouts[name] for name in names if name in layouts}, random, files)


def _changed_on_any_rank(objects: Mapping[str, Any], ranks: Ranks) -> set[tuple[str, str]]:
    """A frozen weight that has changed in one shard is stored by all ranks."""
    partial = {name: each for name, each in objects.items() if isinstance(each, Trainable)}

    def look() -> set[tuple[str, str]]:
        return {(name, key) for name, each in partial.items() for key in each.changed()}

    return set(ranks.combine(ranks.all_do(look), set.union)) if partial else set()


def _read(name: str, objects: Mapping[str, Any], changed: set[tuple[str, str]]) -> Part:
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
    skeleton, tensors = tree.split(state, repr(name))
    if (module := stateful.model_behind(value)) is None:
        return Part(details, skeleton, tensors)
    parameters = plain_parameters(module)
    return Part(details, skeleton, tensors, [k for k in tensors if within(k, parameters) is None])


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
