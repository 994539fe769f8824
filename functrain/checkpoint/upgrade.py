"""Gives an older checkpoint the bookmarks of today's, so that nothing else has to know its format.

Format 1 has its place in the journal, but not its lineage, config or policy. Formats 1 and 2 have
the optimizers' settings as text, by the groups' numbers.
"""

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, dropwhile
from typing import Any, TypeVar

from attrs import evolve

from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.record import Record
from functrain.core.state import Score, TrainState

Saved = TypeVar("Saved", Manifest, Record)


def upgraded(
    saved: Saved,
    starts: Callable[[], Sequence[dict[str, Any]]],
    others: Callable[[], Iterable[Manifest]],
) -> Saved:
    """`starts` gives the journal's start notes, newest first, and `others` all manifests."""
    if "optimizers" in saved.bookmarks and "settings" not in saved.bookmarks:
        settings = _settings(saved.bookmarks["optimizers"])
        saved = evolve(saved, bookmarks={**saved.bookmarks, "settings": settings})
    position = saved.bookmarks.get("journal")
    if not position or "lineage" in saved.bookmarks:
        return saved
    notes = list(dropwhile(lambda note: note["segment"] != position["segment"], starts()))
    cuts = dict(Lineage.from_starts(notes).cuts)
    has_origin = any(cuts[each["segment"]] != 0 and not each["parent"] for each in notes)
    # Without the journal, the run's earlier checkpoints are known by the scores that they share.
    for other in () if has_origin else others():
        earlier = other.bookmarks.get("journal")
        if earlier and _is_ancestor(other, saved) and earlier["segment"] != position["segment"]:
            cuts[earlier["segment"]] = max(earlier["events"], cuts.get(earlier["segment"]) or 0)
    program = {key: notes[0][key] for key in ("config", "policy") if notes and key in notes[0]}
    return evolve(saved, bookmarks={**saved.bookmarks, **program, "lineage": cuts})


def _settings(optimizers: Mapping[str, Sequence[Mapping[str, str]]]) -> dict[str, Any]:
    def values(texts: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
        for key, text in texts.items():
            with suppress(SyntaxError, ValueError):
                value = ast.literal_eval(text)
                yield key, list(value) if isinstance(value, tuple) else value

    # Whether a group was added in mid-run was not noted.
    return {
        name: {
            f"#{n}": {"built": dict(values(each)), "late": True} for n, each in enumerate(groups)
        }
        for name, groups in optimizers.items()
    }


def _is_ancestor(other: Manifest, saved: Manifest | Record) -> bool:
    is_kin = not _scores(other.state).isdisjoint(_scores(saved.state))
    return other.name in saved.state.checkpoints or (is_kin and other.state.step < saved.state.step)


def _scores(state: TrainState) -> set[Score]:
    return {*state.best.values(), *chain.from_iterable(state.top_k.values())}
