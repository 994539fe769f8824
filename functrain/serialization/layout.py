"""Layouts: how a manifest describes an object's plain values and tensors. No torch here."""

from collections.abc import Mapping
from typing import Any

LARGEST_MANIFEST = 1 << 28


def files_of(layout: Mapping[str, Any]) -> list[str]:
    """The files with an object's tensors."""
    parts = (layout, *layout.get("ranks", {}).values())
    tensors = [tensor for part in parts for tensor in part["tensors"].values()]
    places = [*tensors, *(chunk for tensor in tensors for chunk in tensor.get("chunks", ()))]
    return sorted({layout["file"], *(place["file"] for place in places if "file" in place)})


def layout_for(layout: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """The layout of an object as this rank had it. `placement.py` explains the form."""
    if not (own := layout.get("ranks", {}).get(str(rank))):
        return {key: each for key, each in layout.items() if key != "ranks"}
    base = layout_for(layout, like if 0 < (like := own.get("like", 0)) < rank else 0)
    changed = {
        key: each for key, each in (base | own).items() if each is not None or key == "values"
    }
    return changed | {"tensors": base["tensors"] | own["tensors"]}


def variants(layout: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """Each form in which ranks had an object, under the first rank to have it."""
    others = layout.get("ranks", {}).items()
    ranks = [
        int(rank) for rank, own in others if own["tensors"] or own.keys() - {"tensors", "like"}
    ]
    return {rank: layout_for(layout, rank) for rank in (0, *ranks)}
