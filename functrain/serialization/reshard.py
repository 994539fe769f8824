"""What a rank loads of weights and optimizers that ranks had differently, as a pipeline's do.

A rank gets what it had. What it lacks comes from the others, and what is now another rank's is left
out. Where ranks had different parameters under one name, nothing can stand in for a rank's own.
"""

import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from functrain.distributed.dtensor import is_sharded, mesh_mark
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError, ConfigError
from functrain.serialization import objects as stateful
from functrain.serialization import tree
from functrain.serialization.layout import (
    BASE,
    FROZEN,
    ObjectLayout,
    entries,
    is_divided,
    layout_for,
    tensor_keys,
    variants,
)
from functrain.serialization.stored import CheckpointFiles, resolve
from functrain.tensors.modules import plain_parameters, plain_state_dict
from functrain.tensors.optimizer_loading import parameters_of

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_BY_PARAMETER = ("names", "shapes", "dtypes")


class Seat(NamedTuple):
    """Who is loading. `rank` is the saving rank that this one continues, if there is one.

    `elsewhere` has for each object the keys that other ranks have now, and this one has not.
    """

    rank: int | None = None
    elsewhere: Mapping[str, Collection[str]] = {}


def keys_elsewhere(objects: Mapping[str, Any], ranks: Ranks) -> dict[str, set[str]]:
    """For a `Seat`. It is a collective, and checks that the ranks name their objects alike."""
    if ranks.size == 1:
        return {}
    mine = {
        name: keys_of(value) if stateful.holds_weights(name, value) else []
        for name, value in sorted(objects.items())
    }
    mark = xxhash.xxh3_64_digest(ascii(mine).encode())
    if ranks.same(mark):
        return {}
    firsts = list(ranks.combine({mark: mine}, operator.or_).values())
    if others := [list(each) for each in firsts if each.keys() != firsts[0].keys()]:
        raise ConfigError(
            f"rank 0 has the objects {list(firsts[0])}, and another has {others[0]}. Use the same "
            "names on every rank, such as 'model' for each stage of a pipeline."
        )
    return {name: {k for each in firsts for k in each[name]} - set(mine[name]) for name in mine}


def keys_of(value: Any) -> list[str]:
    state = _whole_state(value)
    return sorted(map(str, state)) if isinstance(state, Mapping) else []


def _whole_state(value: Any) -> Any:
    module = stateful.model_behind(value)
    return value.state_dict() if module is None else plain_state_dict(module)


def joined(
    layout: ObjectLayout, value: Any, rank: int | None, elsewhere: Collection[str], where: str
) -> ObjectLayout:
    """The weights for `value`, or all of them if that is None."""
    if "ranks" not in layout and not elsewhere:
        return layout
    own, forms = layout_for(layout, rank or 0), variants(layout)
    if rank is not None:
        _check_same_meshes(layout, value, rank, where)
    # Keys that only another rank had are not forced on a rank that has its own.
    wanted = None if rank is None or value is None else set(keys_of(value))
    merged: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    for form in (own, *forms.values()):

        def takes(key: str, is_own: bool = form is own) -> bool:
            return key not in elsewhere and (is_own or wanted is None or key in wanted)

        for key, skeleton in entries(form).items():
            if key == BASE:
                base = {k: each for k, each in skeleton["dict"].items() if takes(k)}
                merged[key] = {"dict": base | merged.get(key, {}).get("dict", {})}
            elif key == FROZEN:
                merged[key] = [*dict.fromkeys([*merged.get(key, ()), *filter(takes, skeleton)])]
            elif key not in merged and takes(key):
                merged[key] = skeleton
                tensors |= {name: form["tensors"][name] for name in tensor_keys(skeleton)}
    if not merged:  # no dict of weights, so there is nothing to join
        tensors, values = own["tensors"], own["values"]
    else:
        values = (
            {"dict": merged}
            if "dict" in own["values"]
            else {"ordered": [*map(list, merged.items())]}
        )
    borrowed = tensors.keys() - (set() if rank is None else set(tensor_keys(own["values"])))
    if rivals := _rivals(layout, borrowed):
        _object_to(rivals, layout, value, where)
    return own | {"values": values, "tensors": tensors}


def _rivals(layout: ObjectLayout, keys: Collection[str]) -> dict[str, tuple[int, int]]:
    """Those of these tensors in which two ranks differ, but for buffers, with the two ranks."""
    keys = set(keys).difference(layout.get("buffers", ()))
    firsts: dict[str, tuple[int, Any]] = {}
    rivals: dict[str, tuple[int, int]] = {}
    for rank, form in variants(layout).items() if keys else ():
        for key in filter(keys.__contains__, tensor_keys(form["values"])):
            place = form["tensors"][key].get("file"), form["tensors"][key].get("chunks")
            first, theirs = firsts.setdefault(key, (rank, place))
            if place != theirs:
                rivals.setdefault(key, (first, rank))
    return rivals


def has_rivals(layout: ObjectLayout) -> bool:
    """Whether ranks had different weights under one name."""
    forms = variants(layout).values()
    return bool(_rivals(layout, {key for form in forms for key in form["tensors"]}))


def _object_to(
    rivals: Mapping[str, tuple[int, int]], layout: ObjectLayout, value: Any, where: str
) -> None:
    """Buffers are the first rank's, as DDP has it. Not every checkpoint has a list of them."""
    keys = list(rivals)
    if "buffers" not in layout and (module := stateful.model_behind(value)) is not None:
        keys = [key for key in plain_parameters(module) if key in rivals]
    elif "buffers" not in layout:
        keys = [key for key in keys if not key.endswith(_STATISTICS)]
    for key in keys[:1]:
        raise CheckpointError(
            "ranks {} and {} saved different values of {!r} in {}".format(*rivals[key], key, where)
            + ", so they are no copies of one model, and cannot be joined. Resume on the same "
            "ranks, or choose one with rank= in load_weights or export_weights. A pipeline's "
            "stages join if each keeps the names that its layers have in the whole model."
        )


def _check_same_meshes(layout: ObjectLayout, value: Any, rank: int, where: str) -> None:
    """On another mesh, a rank is not the stage that it was, and equal names would hide that."""
    if "meshes" not in layout or value is None:
        return
    tensors: list[Any] = [each for _, each in tree.tensors_in(_whole_state(value))]
    shards = {each.device_mesh: each for each in tensors if is_sharded(each)}
    now = {mesh_mark(each) for each in shards.values()}
    if now and now.isdisjoint(layout["meshes"][rank]) and has_rivals(layout):
        raise CheckpointError(
            f"rank {rank} shared its weights with other ranks when {where} was saved, and the "
            "stages have the same names, so they would be mixed up. Use the mesh that saved it."
        )


def optimizer_state_for(
    optimizer: Any,
    layout: ObjectLayout,
    seat: Seat,
    named: Mapping[str, Tensor],
    files: CheckpointFiles,
) -> tuple[ObjectLayout, Any]:
    """A layout and its outline: a rank's own where that fits, or else gathered by name."""
    own = layout_for(layout, seat.rank or 0)
    names = {id(parameter): name for name, parameter in named.items()}
    live = [[names.get(id(each)) for each in group] for group in parameters_of(optimizer)]
    wanted = {name for group in live for name in group}
    if not (is_divided(layout) or any(seat.elsewhere.values())) or "names" not in own:
        return own, files.outline(own)
    forms = [own, *variants(layout).values()]
    for form in forms:
        had = {name for group in form["names"] for name in group}
        if wanted <= had <= {None, *named}:
            return form, files.outline(form)
    if None in wanted or not wanted <= {n for f in forms for group in f["names"] for n in group}:
        return own, files.outline(own)  # and its handler says what is amiss
    return _gathered(live, [(form, files.outline(form)) for form in forms])


def _gathered(
    live: list[list[Any]], sources: list[tuple[ObjectLayout, Any]]
) -> tuple[ObjectLayout, Any]:
    homes: dict[str, tuple[ObjectLayout, Any, int, int]] = {}
    for form, saved in sources:
        if (
            not has_torchs_form(saved, form)
            or "training" in form
            or form.get("optimizer") == "LBFGS"
        ):
            raise CheckpointError("it cannot be divided anew. Resume with the stages that saved it")
        for number, group in enumerate(form["names"]):
            for index, name in enumerate(group):
                homes.setdefault(name, (form, saved, number, index))
    layout = {**sources[0][0], **{key: [[] for _ in live] for key in _BY_PARAMETER}}
    state, groups, count = {}, [], 0
    for place, names in enumerate(live):
        if not names:
            raise CheckpointError(f"its group {place} is empty, so its settings are unknown")
        settings = [_settings(homes[name][1]["param_groups"][homes[name][2]]) for name in names]
        groups.append(settings[0] | {"params": list(range(count, count + len(names)))})
        for name, theirs in zip(names, settings, strict=True):
            if not tree.is_same(theirs, settings[0]):
                raise CheckpointError(
                    f"{names[0]!r} and {name!r} had different settings, and are now in one group"
                )
            form, saved, number, index = homes[name]
            if (key := saved["param_groups"][number]["params"][index]) in saved["state"]:
                state[count] = saved["state"][key]
            for detail in _BY_PARAMETER:
                layout[detail][place].append(form[detail][number][index])
            count += 1
    return layout, {**sources[0][1], "state": state, "param_groups": groups}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {k: resolve(v) for k, v in group.items() if k not in ("params", "param_names")}


def has_torchs_form(saved: Any, layout: ObjectLayout) -> bool:
    try:
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        return isinstance(saved["state"], dict) and sizes == list(map(len, layout["shapes"]))
    except (KeyError, TypeError, IndexError):
        return False
