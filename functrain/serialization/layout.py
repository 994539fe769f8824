"""Layouts: how a manifest describes an object's plain values and tensors. No torch here."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

ObjectLayout = Mapping[str, Any]

LARGEST_MANIFEST = 1 << 28
# A fingerprint of each weight that this checkpoint, or an earlier one of the run, leaves out.
BASE = "functrain.base"
# The parameters for which an overlay, such as an average, has the model's own values.
FROZEN = "functrain.frozen"


def files_of(layout: ObjectLayout) -> list[str]:
    """The files with an object's tensors."""
    parts = (layout, *layout.get("ranks", {}).values())
    tensors = [tensor for part in parts for tensor in part["tensors"].values()]
    places = [*tensors, *(chunk for tensor in tensors for chunk in tensor.get("chunks", ()))]
    return sorted({layout["file"], *(place["file"] for place in places if "file" in place)})


def layout_for(layout: ObjectLayout, rank: int) -> dict[str, Any]:
    """The layout of an object as this rank had it. `placement.py` explains the form."""
    if not (own := layout.get("ranks", {}).get(str(rank))):
        return {key: each for key, each in layout.items() if key != "ranks"}
    base = layout_for(layout, like if 0 < (like := own.get("like", 0)) < rank else 0)
    changed = {
        key: each for key, each in (base | own).items() if each is not None or key == "values"
    }
    return changed | {"tensors": base["tensors"] | own["tensors"]}


def variants(layout: ObjectLayout) -> dict[int, dict[str, Any]]:
    """Each form in which ranks had an object, under the first rank to have it."""
    others = layout.get("ranks", {}).items()
    ranks = [
        int(rank) for rank, own in others if own["tensors"] or own.keys() - {"tensors", "like"}
    ]
    return {rank: layout_for(layout, rank) for rank in (0, *ranks)}


def is_divided(layout: ObjectLayout) -> bool:
    """Whether the ranks' optimizers had different parameters."""
    return any("names" in own for own in layout.get("ranks", {}).values())


def differs_only_in(layout: ObjectLayout, keys: Collection[str]) -> bool:
    """Whether the ranks had the same state dict, apart from the plain values under these keys."""
    first, *others = (
        form | {"values": {key: each for key, each in entries(form).items() if key not in keys}}
        for form in variants(layout).values()
    )
    return all(form == first for form in others)


def entries(layout: ObjectLayout) -> dict[str, Any]:
    """The skeleton of each key in a state dict."""
    values = layout["values"] if isinstance(layout["values"], dict) else {}
    pairs = values.get("dict", {}).items() if "dict" in values else values.get("ordered", ())
    return dict(pairs) if all(isinstance(key, str) for key, _ in pairs) else {}


def saved_keys(layout: ObjectLayout) -> set[str]:
    """The model's keys, also those that were left out as frozen."""
    found = entries(layout)
    left_out = [*found.get(BASE, {}).get("dict", ()), *found.get(FROZEN, ())]
    return {key for key in (*found, *left_out) if not key.startswith("functrain.")}


def tensor_keys(skeleton: Any) -> Iterator[str]:
    """The keys of the tensors that it refers to."""
    return (body for tag, body in _nodes(skeleton) if tag == "tensor")


def has_numbers(skeleton: Any) -> bool:
    """Whether it has a tensor, an array or a float."""
    return any(tag in ("tensor", "float") for tag, _ in _nodes(skeleton))


def _nodes(skeleton: Any) -> Iterator[tuple[str, Any]]:
    """The tag and the body of each value that has a tag, and of each float."""
    if isinstance(skeleton, float):
        yield "float", skeleton
    elif isinstance(skeleton, dict):
        ((tag, body),) = skeleton.items()
        yield tag, body
        yield from _nodes([*body.values()] if tag == "dict" else body)
    elif isinstance(skeleton, list):
        for item in skeleton:
            yield from _nodes(item)
