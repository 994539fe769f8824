"""The one checkpoint store: it saves and loads a live run's objects, on all its ranks."""

import shutil
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from attrs import evolve, frozen

from functrain.checkpoint import resume
from functrain.checkpoint.background import Background
from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.claim import Claim
from functrain.checkpoint.commit import Committer, Draft
from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.record import Record
from functrain.checkpoint.resume import Verify
from functrain.checkpoint.verifying import on_main_verifying
from functrain.core.disk import Disk, free_name, unused
from functrain.core.state import Kind, TrainState
from functrain.distributed.agreement import check_same_state
from functrain.distributed.dtensor import is_sharded
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError
from functrain.serialization import objects as stateful
from functrain.serialization import snapshot as snapshots
from functrain.serialization import tree
from functrain.serialization.buffers import Buffers
from functrain.serialization.loading import (
    check_names,
    load_objects,
    read_state_dict,
    warn_of_lost_differences,
)
from functrain.serialization.reshard import Seat, keys_elsewhere
from functrain.serialization.stored import Files
from functrain.storage.lock import unwritable
from functrain.tensors import rng

T = TypeVar("T")
Export = Callable[[Path, TrainState], object]


class Payload(Protocol):
    """The part of a checkpoint that a host writes in its own format. `Embedding` explains it."""

    how_to_resume: str

    def save(self, folder: Path, weights_only: bool) -> None: ...

    def restore(self, folder: Path, weights_only: bool) -> None: ...

    def after_commit(self, resumable: Path) -> None: ...


@frozen
class Resumed:
    """Where a run goes on from. `ranks` is how many saved it."""

    name: str
    state: TrainState
    bookmarks: Mapping[str, Any]
    ranks: int
    objects: Collection[str] = ()


class Store:
    """Saves `objects` in functrain's format. A host's `payload` adds its files beside them.

    `writing` is the checkpoint that the payload is being asked for, if any.
    """

    def __init__(
        self,
        catalog: Catalog,
        folder: Path,
        objects: Mapping[str, Any],
        ranks: Ranks,
        *,
        payload: Payload | None,
        export: Export | None,
        background: bool,
        io_ranks: int | None,
    ) -> None:
        self.catalog, self.objects, self._ranks = catalog, objects, ranks
        self._payload, self._export, self._io_ranks = payload, export, io_ranks
        self._buffers = Buffers() if background else None
        self._thread_ranks = ranks.for_thread() if background else ranks
        self._folder, self.claim = folder, Claim(catalog.storage, folder)
        write_payload = self._write_payload if payload else None
        self._committer = Committer(catalog, self.claim, io_ranks, write_payload)
        self._streams: Any = None
        self.elsewhere: dict[str, set[str]] = {}
        self.background = Background()
        self.committed: deque[tuple[str, Kind]] = deque()
        self.run_id = ""
        self.writing: Draft | None = None

    def resume(
        self, loaded: Record | None, prepare: Callable[[TrainState], None]
    ) -> Resumed | None:
        """Load what the run resumes from, if anything, except for its random streams.

        `loaded` is the record in the checkpoint that a host has loaded. `prepare` is given the
        state before anything is loaded.
        """
        if (
            self._payload
            and len(set(steps := self._ranks.gather(loaded and loaded.state.step))) > 1
        ):
            raise CheckpointError(f"the ranks resumed from different steps: {steps}")
        chosen, self.claim.segment = self.on_main(
            lambda verify: (self._choose(loaded, verify), self.claim.segment)
        )
        if start := chosen or loaded:
            prepare(start.state)
        self.elsewhere = keys_elsewhere(self.objects, self._ranks)
        chosen = chosen and evolve(
            chosen, objects=stateful.with_cursor_renamed(chosen.objects, self.objects)
        )
        self.run_id = loaded.run if loaded else self.claim.segment
        if not all(self._ranks.on_each(lambda: self._ranks.is_main or self.claim.is_visible())):
            warnings.warn(
                f"not all ranks see the main rank's {self.catalog.storage.describe('')}, so they "
                "could not resume. Give a path on a shared file system, or a URL.",
                stacklevel=4,
            )
        for name, cursor in stateful.cursors(self.objects).items():
            if chosen is None or name not in chosen.objects:
                cursor.load_state_dict({})  # it may have served another run
        if chosen is not None:
            self._ranks.all_do(lambda: self._load_all(chosen), at_once=self._io_ranks)
            self.catalog.storage.drop_copies()
            verified = chosen.files_for(self.objects, streams=True)
            self._committer.last = chosen.name, {file: chosen.files[file] for file in verified}
            return Resumed(
                chosen.name, chosen.state, chosen.bookmarks, chosen.ranks, chosen.objects
            )
        if loaded is None or self._payload is None:
            return None
        if lacking := sorted(self.objects.keys() - {stateful.Cursor.KEY}):
            raise CheckpointError(
                f"the checkpoint that was loaded lacks {lacking}, which only those "
                f"in {self.catalog.describe()} have. {self._payload.how_to_resume}"
            )
        name = loaded.checkpoint or f"a checkpoint at step {loaded.state.step}"
        # The record does not say how many ranks saved it, so no change is assumed.
        return Resumed(name, loaded.state, loaded.bookmarks, self._ranks.size)

    def on_main(self, work: Callable[[Verify], T]) -> T:
        return on_main_verifying(work, self.catalog, self._ranks, self._io_ranks)

    def _choose(self, loaded: Record | None, verify: Verify) -> Manifest | None:
        advice = self._payload.how_to_resume if self._payload else None
        self.claim.take()
        try:
            chosen, self._committer.keeper = resume.choose(
                self.catalog,
                self._folder,
                self.claim.segment,
                self.objects,
                loaded,
                advice,
                verify,
            )
        except OSError as error:
            raise unwritable(self.catalog.describe(), error) from error
        return chosen

    @property
    def disk(self) -> Disk:
        """Known on the main rank only."""
        return self._committer.keeper.disk

    @property
    def lineage(self) -> Lineage:
        """Known on the main rank only."""
        return self._committer.keeper.lineage

    def _load_all(self, manifest: Manifest) -> None:
        check_names(manifest.objects, self.objects, self.catalog.describe(manifest.name))
        present = {name: each for name, each in self.objects.items() if name in manifest.objects}
        self.load(manifest, present)
        streams = read_state_dict(self._files(manifest), manifest.random or {})
        # Ranks that the saved run did not have keep the streams that they started with.
        self._streams = streams[self._ranks.rank] if self._ranks.rank < len(streams) else None

    def load(self, manifest: Manifest, objects: Mapping[str, Any]) -> None:
        rank = self._ranks.rank if manifest.ranks == self._ranks.size else None
        if rank is None:
            warn_of_lost_differences(manifest.objects, manifest.ranks, objects)
        load_objects(self._files(manifest), manifest.objects, objects, Seat(rank, self.elsewhere))

    def _files(self, manifest: Manifest) -> Files:
        return Files(self.catalog.describe(manifest.name), self.catalog.local_copies(manifest.name))

    def restore_streams(self, *, finally_: bool = False) -> None:
        if self._streams is not None:
            rng.restore(self._streams)
        self._streams = None if finally_ else self._streams

    def missing(self, state: TrainState) -> list[str]:
        """The checkpoints that `state` holds and the storage lacks."""
        return self._ranks.on_main(lambda: sorted(state.checkpoints.difference(self.disk.kinds)))

    def newest_resumable(self) -> str | None:
        """Known on the main rank only."""
        return self.disk.resumable[0] if self.disk.resumable else None

    def save(
        self, state: TrainState, name: str, kind: Kind, bookmarks: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.background.wait()
        check_same_state(state, self._ranks)
        if kind == "resumable" and (cursors := stateful.cursors(self.objects).values()):
            self._ranks.all_do(lambda: [cursor._note_save(state) for cursor in cursors])
        snapshot = snapshots.take(self.objects, kind, self._ranks)
        name, marks, exported = self._ranks.on_main(
            lambda: (
                free_name(name, state, self.catalog.names),
                bookmarks(),
                self._run_export(state),
            )
        )
        if self._payload:
            marks = {**marks, "run": self.run_id}
        if self._buffers is not None:
            snapshot = self._buffers.copy(snapshot)
        draft = Draft(name, kind, state, snapshot, marks, exported if self._ranks.is_main else None)
        if self._buffers is None:
            self._commit(draft, self._ranks)
        else:
            self.background.start(lambda: self._commit(draft, self._thread_ranks))
        if self._payload:
            self._ranks.on_main(self._announce)

    def _write_payload(self, draft: Draft, folder: Path) -> None:
        self.writing = draft
        try:
            if self._payload:
                self._payload.save(folder, draft.kind == "weights")
        finally:
            self.writing = None

    def _announce(self) -> None:
        if self._payload and (name := self.newest_resumable()):
            self._payload.after_commit(self.catalog.path(name))

    def _run_export(self, state: TrainState) -> Path | None:
        if self._export is None:
            return None
        folder = Path(tempfile.mkdtemp(prefix="functrain-export-"))
        try:
            self._export(folder, state)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder

    def _commit(self, draft: Draft, ranks: Ranks) -> None:
        try:
            self._committer.commit(draft, ranks)
            self.committed.append((draft.name, draft.kind))
        finally:
            if draft.exported is not None:
                shutil.rmtree(draft.exported, ignore_errors=True)

    def dump(self, state: TrainState, name: str, objects: Mapping[str, Any]) -> None:
        """Save this rank's objects with no collective, since the other ranks may be anywhere.

        A host's are saved in our format too, as its own save may wait for ranks that are gone.
        """
        for key, value in objects.items():
            if any(map(is_sharded, tree.split(stateful.read(value), repr(key))[1].values())):
                raise CheckpointError(f"{key!r} is sharded, and one rank cannot save it alone")
        if self._ranks.size > 1:
            name += f"-rank-{self._ranks.rank}"
        snapshot = snapshots.take(objects, "dump", Ranks())
        draft = Draft(unused(name, self.catalog.names()), "dump", state, snapshot, {}, None)
        self._commit(draft, Ranks())

    def remove_all_but(self, keep: frozenset[str], announce: Callable[[list[str]], None]) -> None:
        """`announce` must note the names durably, so that a kill leaves none behind."""

        def remove() -> None:
            self.claim.check()
            keeper = self._committer.keeper
            announce(names := keeper.disk.keep_only(keep) + keeper.overdue)
            self.claim.send_logs()
            keeper.overdue = keeper.delete(names, None)

        self.background.wait()
        self._ranks.on_main(remove)
