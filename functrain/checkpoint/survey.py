"""Sorts a folder's checkpoints into the run's own and the rest, reading as few as it can.

A manifest has the whole state, so reading all would take time in the square of their number.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.lineage import Bookmarks, Lineage, Owner
from functrain.checkpoint.manifest import Manifest
from functrain.core.state import Score, TrainState, step_of
from functrain.errors import DamagedCheckpointError
from functrain.storage.local import LocalStorage


class Survey:
    """It changes nothing. `is_usurped` says that the folder had a run, and has only others' now.

    `unreadable` has what ails those manifests that were looked at.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, storage = catalog, catalog.storage
        # Listed first: a live run names a new segment in the owner's file before it publishes.
        self.names = catalog.names()
        self._names_at: dict[int, list[str]] = defaultdict(list)
        for name in self.names:
            self._names_at[step_of(name)].append(name)
        self.steps = sorted(self._names_at, reverse=True)
        self.lineage = Owner.read(storage).lineage
        if self.names and not self.lineage.cuts and isinstance(storage, LocalStorage):
            self.lineage = Lineage.from_journal(storage.local_path(""))
        self.unreadable: dict[str, str] = {}
        self._read: dict[str, Manifest | None] = {}
        self.is_usurped = False
        self._follow_descendants()

    def read(self, name: str) -> Manifest | None:
        if name not in self._read:
            self._read[name] = None
            try:
                self._read[name] = self.catalog.committed(name)
            except DamagedCheckpointError as error:
                self.unreadable[name] = str(error)
        return self._read[name]

    def at(self, step: int) -> list[Manifest]:
        """The checkpoints of any run at this step, newest first, without dumps and copies."""
        found = ((name, self.read(name)) for name in self._names_at[step])
        kept = (each for name, each in found if each and each.name == name and each.kind != "dump")
        return sorted(kept, key=lambda each: each.sequence, reverse=True)

    def everyones(self) -> Iterator[Manifest]:
        return chain.from_iterable(map(self.at, self.steps))

    def own(self) -> Iterator[Manifest]:
        """Those that the run descends from, newest first."""
        return (each for each in self.everyones() if self.lineage.leads_through(each.bookmarks))

    def _follow_descendants(self) -> None:
        """The run may have gone on elsewhere, or have been copied here without its journal."""
        others: list[Manifest] = []
        newest: Manifest | None = None
        for each in self.everyones():
            if not self.lineage.leads_through(each.bookmarks):
                others.append(each)
            elif newest is None or each.kind == "resumable":
                newest = each
            if each.kind == "resumable" and (newest is each or not self.lineage.cuts):
                break
        others.sort(key=lambda each: each.kind != "resumable")
        heirs = [each for each in others if self._is_heir(each, newest)]
        if heirs or (others and newest is None):
            self.is_usurped = bool(self.lineage.cuts) and not heirs
            adopted = (heirs or others)[0]
            self.lineage = self.past_of(adopted.bookmarks, adopted.state)

    def _is_heir(self, manifest: Manifest, newest: Manifest | None) -> bool:
        past = Lineage.of(manifest.bookmarks)
        if newest is None:
            return not self.lineage.cuts.keys().isdisjoint(past.cuts)
        # Format 1 does not name its ancestors, but it may still have one of their scores.
        is_old = "lineage" not in manifest.bookmarks and manifest.sequence > newest.sequence
        is_kin = is_old and not scores_in(manifest.state).isdisjoint(scores_in(newest.state))
        return manifest.kind == "resumable" and (is_kin or past.leads_through(newest.bookmarks))

    def past_of(
        self, bookmarks: Bookmarks, state: TrainState, segment: str | None = None
    ) -> Lineage:
        """The lineage if the run goes on from the checkpoint with these."""
        lineage = self.lineage.through(bookmarks, segment)
        if "lineage" in bookmarks:
            return lineage
        held = map(self.read, state.checkpoints.intersection(self.names))
        return lineage.including(each.bookmarks for each in held if each)


def scores_in(state: TrainState) -> set[Score]:
    return {*state.best.values(), *chain.from_iterable(state.top_k.values())}
