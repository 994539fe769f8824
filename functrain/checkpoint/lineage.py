"""Which checkpoints are a run's own.

Every checkpoint names a *position*: the journal segment that saved it, and a count of that
segment's events. A *lineage* has each segment in which the run has saved, with the count at which
the next one took over. That is 0 for an attempt that a crash undid, and None for the latest.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from attrs import field, frozen

from functrain.journal.reader import notes_backwards
from functrain.serialization.layout import LARGEST_MANIFEST
from functrain.storage.local import Storage, cannot_read, read_up_to

_OWNER = ".owner"

Bookmarks = Mapping[str, Any]


@frozen
class Lineage:
    cuts: Mapping[str, int | None] = field(factory=dict)

    @classmethod
    def of(cls, bookmarks: Bookmarks) -> "Lineage":
        """All that led to a checkpoint, as far as it says. Format 1 has only its position."""
        position = bookmarks.get("journal")
        own = {position["segment"]: position["events"]} if position else {}
        return cls({**bookmarks.get("lineage", {}), **own})

    @classmethod
    def from_journal(cls, folder: Path) -> "Lineage":
        """This reads the whole journal, so it serves only where there is no owner's file."""
        cuts: dict[str, int | None] = {}
        for note in notes_backwards(folder, "start"):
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
        # What a checkpoint of format 1 does not say of its past, the folder's journal may.
        is_vague = "lineage" not in bookmarks and self.leads_through(bookmarks)
        cuts = {each: (cut or 0) if is_vague else 0 for each, cut in self.cuts.items()}
        latest = segment or bookmarks["journal"]["segment"]
        return Lineage({**cuts, **Lineage.of(bookmarks).cuts, latest: None})

    def including(self, ancestors: Iterable[Bookmarks]) -> "Lineage":
        cuts = dict(self.cuts)
        for bookmarks in ancestors:
            if not Lineage(cuts).leads_through(bookmarks):
                cuts |= Lineage.of(bookmarks).cuts
        return Lineage(cuts)


@frozen
class Owner:
    """The file in which a storage names its run's lineage, and the `segment` that may commit."""

    segment: str | None = None
    lineage: Lineage = Lineage()

    @classmethod
    def read(cls, storage: Storage) -> "Owner":
        try:
            with storage.open(_OWNER) as file:
                content = json.loads(read_up_to(file, LARGEST_MANIFEST))
            cuts = {key: cut and int(cut) for key, cut in content["lineage"].items()}
            return cls(content["segment"], Lineage(cuts))
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except OSError as error:
            raise cannot_read(storage.describe(_OWNER), error) from error
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            return cls()  # the checkpoints and the journal say the same, only more slowly

    def write(self, storage: Storage) -> None:
        content = {"segment": self.segment, "lineage": self.lineage.cuts}
        storage.replace(_OWNER, json.dumps(content).encode())
