"""Which checkpoints are a run's own.

Every checkpoint names a *position*: the journal segment that saved it, and a count of that
segment's events. A *lineage* has each segment in which the run has saved, with the count at which
the next one took over. That is 0 for an attempt that a crash undid, and None for the latest.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from attrs import field, frozen

Bookmarks = Mapping[str, Any]


@frozen
class Lineage:
    cuts: Mapping[str, int | None] = field(factory=dict)

    @classmethod
    def of(cls, bookmarks: Bookmarks) -> "Lineage":
        """All that led to a checkpoint."""
        position = bookmarks.get("journal")
        own = {position["segment"]: position["events"]} if position else {}
        return cls({**bookmarks.get("lineage", {}), **own})

    @classmethod
    def from_starts(cls, starts: Iterable[Mapping[str, Any]]) -> "Lineage":
        """From a journal's start notes, newest first."""
        cuts: dict[str, int | None] = {}
        for note in starts:
            segment, parent = note["segment"], note["parent"]
            if cuts.setdefault(segment, 0 if cuts else None) != 0 and parent:
                cuts[parent["segment"]] = parent["events"]
        return cls(cuts)

    @property
    def latest(self) -> str | None:
        return next((segment for segment, cut in self.cuts.items() if cut is None), None)

    def saved(self, bookmarks: Bookmarks) -> bool:
        """Whether this run saved that checkpoint, perhaps in an attempt that it has left."""
        return (bookmarks.get("journal") or {}).get("segment") in self.cuts

    def leads_through(self, bookmarks: Bookmarks) -> bool:
        """Whether the run as it now is descends from that checkpoint."""
        if not self.saved(bookmarks):
            return False
        cut = self.cuts[bookmarks["journal"]["segment"]]
        return cut is None or bookmarks["journal"]["events"] <= cut

    def through(self, bookmarks: Bookmarks, segment: str | None = None) -> "Lineage":
        """The lineage once `segment` goes on from that checkpoint, or its own segment does."""
        latest = segment or bookmarks["journal"]["segment"]
        return Lineage({**dict.fromkeys(self.cuts, 0), **Lineage.of(bookmarks).cuts, latest: None})
