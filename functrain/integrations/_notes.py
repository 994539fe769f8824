"""Each rank's place in a host's loop, as JSON values among the bookmarks of a `Record`."""

import base64
from collections.abc import Mapping
from typing import Any

import torch

from functrain.distributed.ranks import Ranks
from functrain.serialization import tree
from functrain.tensors.memory import bytes_of

#: Plain values, small tensors and arrays, by name.
Notes = Mapping[str, Any]


def of_one_rank(notes: Notes, ranks: Ranks) -> dict[str, Any]:
    """For a checkpoint that the host writes by itself, where there can be no collective."""
    return {"notes": _packed(notes), "rank_notes": {_name(ranks.rank, ranks): {}}}


def of_all_ranks(notes: Notes, ranks: Ranks) -> dict[str, Any]:
    """On every rank. The main one gets the others', as far as they differ from its own."""
    own = _packed(notes)
    by_rank = {
        _name(rank, ranks): {key: each for key, each in theirs.items() if each != own.get(key)}
        for rank, theirs in enumerate(ranks.gather_on_main(own))
    }
    return {"notes": own, "rank_notes": by_rank}


def notes_in(bookmarks: Mapping[str, Any], ranks: Ranks) -> tuple[dict[str, Any], bool]:
    """This rank's and True, or else another's and False."""
    own = bookmarks.get("rank_notes", {}).get(_name(ranks.rank, ranks))
    notes = {**bookmarks.get("notes", {}), **(own or {})}
    return {key: _unpacked(*each) for key, each in notes.items()}, own is not None


def _name(rank: int, ranks: Ranks) -> str:
    return f"{rank}/{ranks.size}"


def _packed(notes: Notes) -> dict[str, Any]:
    found = {}
    for name, value in notes.items():
        skeleton, tensors = tree.split(value, f"the host's {name}")
        texts = {
            key: [str(each.dtype), list(each.shape), base64.b64encode(bytes_of(each)).decode()]
            for key, each in tensors.items()
        }
        found[name] = [skeleton, texts]
    return found


def _unpacked(skeleton: Any, texts: Mapping[str, Any]) -> Any:
    def tensor(key: str) -> torch.Tensor:
        dtype, shape, text = texts[key]
        data = torch.tensor(list(base64.b64decode(text)), dtype=torch.uint8, device="cpu")
        return data.view(getattr(torch, dtype.removeprefix("torch."))).view(shape)

    return tree.join(skeleton, tensor)
