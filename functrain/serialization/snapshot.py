"""A checkpoint's content in memory, ready to be written."""

from collections.abc import Mapping
from typing import Any

import torch
from attrs import frozen

from functrain.core.state import Kind
from functrain.distributed.dtensor import local
from functrain.distributed.ranks import Ranks
from functrain.serialization import tree
from functrain.serialization.companions import may_be_companion
from functrain.serialization.devices import home_of
from functrain.serialization.handlers import handlers_for
from functrain.serialization.layout import ObjectLayout, has_numbers
from functrain.serialization.objects import devices_of_weights
from functrain.serialization.placement import Part, TensorsByFile, place
from functrain.tensors import rng, schedule_free

# An object's name has a dot nowhere, so no object has this name.
_RANDOM = "random.streams"


@frozen
class Snapshot:
    """The tensors that this rank writes, by file, and on the main rank the manifest's layouts."""

    objects: Mapping[str, ObjectLayout]
    random: ObjectLayout | None
    files: TensorsByFile


def take(objects: Mapping[str, Any], kind: Kind, ranks: Ranks) -> Snapshot:
    """Collect the objects' states. The tensors are the live ones, not copies."""
    parts = parts_of(objects, kind, ranks)
    layouts, files = place(dict(sorted(parts.items())), ranks, home_of(devices_of_weights(objects)))
    random = None
    if kind != "weights" and (streams := ranks.gather_on_main(rng.capture())):
        layout, file = place(
            {_RANDOM: Part({}, *tree.split(streams, "the random streams"))}, Ranks()
        )
        random, files = layout[_RANDOM], files | file
    return Snapshot({name: layouts[name] for name in objects if name in layouts}, random, files)


def parts_of(objects: Mapping[str, Any], kind: Kind, ranks: Ranks) -> dict[str, Part]:
    handlers, parts = handlers_for(objects), dict[str, Part]()
    weights = [name for name, each in handlers.items() if each.holds_weights]
    candidates = {name for name, value in objects.items() if may_be_companion(name, value)}

    def find_changes() -> set[tuple[str, str]]:
        return {(name, key) for name in weights for key in handlers[name].changed()}

    # A frozen weight that has changed in one shard is stored by all ranks.
    changed = ranks.combine(ranks.all_do(find_changes), set.union)

    def read(name: str) -> None:
        parts[name] = handlers[name].part(objects, {key for owner, key in changed if owner == name})

    def read_all() -> set[str]:
        with schedule_free.evaluation_weights(objects.values()) as moved:
            memory = {local(each).untyped_storage().data_ptr() for each in moved}
            for name in weights:
                read(name)
                _copy_out(parts[name].tensors, memory)
        for name in objects:
            if name not in parts and (kind != "weights" or name in candidates):
                read(name)
        return {name for name in candidates if has_numbers(parts[name].skeleton)}

    companions = ranks.combine(ranks.all_do(read_all), set.union)
    for name in companions:
        parts[name].details["companion"] = True
    return {n: parts[n] for n in parts if kind != "weights" or n in companions or n in weights}


def _copy_out(tensors: dict[str, torch.Tensor], memory: set[int]) -> None:
    """Replace the tensors that lie in this memory, which is about to change, with copies."""
    for key, tensor in tensors.items() if memory else ():
        if local(tensor).untyped_storage().data_ptr() in memory:
            tensors[key] = tensor.clone()
