"""Checkpoints that a host writes in its own format, and functrain commits.

The host writes into the staging folder. Its files then enter the manifest beside functrain's, so
they are verified, published, kept and deleted exactly as a runner's are.
"""

import os
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash
from attrs import frozen

from functrain.checkpoint.catalog import FOLDER, Catalog
from functrain.checkpoint.commit import Committer, Draft
from functrain.checkpoint.manifest import FileRecord, Manifest, stays_inside
from functrain.core.effects import Restore
from functrain.core.settle import Kind
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError, DamagedCheckpointError, RunFolderError
from functrain.integrations._record import Ledger, Record
from functrain.runtime import resume
from functrain.runtime.checkpointer import Checkpointer, Export
from functrain.version import __version__


@frozen
class Host:
    """A host's `objects`, and how it writes and reads them: `(folder, weights_only)`.

    `how_to_resume` is for error messages. `committed` hears of each commit, on the main rank.
    """

    objects: Mapping[str, Any]
    save: Callable[[Path, bool], object]
    restore: Callable[[Path, bool], object]
    how_to_resume: str
    committed: Callable[[], object] = lambda: None


class HostCatalog(Catalog):
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(folder)
        self._root = Path(folder).expanduser().absolute()

    def path(self, name: str) -> Path:
        return self._root / FOLDER / name

    def staging_path(self, name: str) -> Path:
        return self._root / self._staging(name)

    def adopt(self, name: str, known: Mapping[str, FileRecord]) -> dict[str, FileRecord]:
        """Make the staged files that are not `known` durable, and take their checksums."""
        records = {}
        for file in self.storage.files(self._staging(name)):
            if not stays_inside(file):
                raise CheckpointError(f"the host's file {file!r} needs a simpler name")
            if file not in known:
                with (self.staging_path(name) / file).open("r+b") as stream:
                    digest = xxhash.xxh3_128()
                    while block := stream.read(1 << 22):
                        digest.update(block)
                    os.fsync(stream.fileno())
                    records[file] = FileRecord(stream.tell(), digest.hexdigest())
        return records

    def newest_sound(self) -> str | None:
        """The name of the newest resumable checkpoint whose files are as they were committed."""
        for manifest in reversed(self.scan().manifests):
            if manifest.kind == "resumable":
                try:
                    self.verify(manifest)
                except DamagedCheckpointError as error:
                    warnings.warn(f"ignoring a damaged checkpoint: {error}", stacklevel=3)
                else:
                    return manifest.name
        return None


class HostCommitter(Committer):
    _catalog: HostCatalog

    def __init__(
        self, catalog: HostCatalog, existing: Sequence[Manifest], write: Callable[[Draft], object]
    ) -> None:
        super().__init__(catalog, existing, None)
        self._write_host_files = write

    def _write(self, draft: Draft) -> dict[str, FileRecord]:
        if draft.kind != "dump":
            self._catalog.staging_path(draft.name).mkdir(parents=True, exist_ok=True)
            self._write_host_files(draft)
        return super()._write(draft)

    def _publish(self, draft: Draft, files: Mapping[str, FileRecord], ranks: int) -> None:
        hosts = self._catalog.adopt(draft.name, files)
        if not hosts and draft.kind != "dump":
            raise CheckpointError("the host wrote no file into the folder that it was given")
        super()._publish(draft, {**files, **hosts}, ranks)


class HostCheckpointer(Checkpointer):
    """`extras` are objects that the host knows nothing of. They are saved as a runner would."""

    catalog: HostCatalog

    def __init__(
        self,
        catalog: HostCatalog,
        host: Host,
        extras: Mapping[str, Any],
        ranks: Ranks,
        export: Export | None,
    ) -> None:
        super().__init__(catalog, extras, ranks, export=export, background=False, io_ranks=None)
        self._host = host
        self._run = ""
        self._draft: Draft | None = None
        # What the host found in the checkpoint that it loaded.
        self.loaded: Record | None = None
        self.ledger = Ledger()

    def record(self, state: TrainState, bookmarks: Callable[[], Mapping[str, Any]]) -> Record:
        """What belongs inside the checkpoint being written, be that ours or the host's own."""
        if (draft := self._draft) is None:
            return Record(state, self._run, None, "resumable", bookmarks(), self.ledger)
        return Record(draft.state, self._run, draft.name, draft.kind, draft.bookmarks, self.ledger)

    def resume(self, folder: Path) -> Manifest | None:
        """Bring the folder in line with the checkpoint that the host has loaded, if any."""
        self._ranks.on_each(self._check_savable)
        record = self.loaded
        steps = self._ranks.gather(record and record.state.step)
        if len(set(steps)) > 1:
            raise CheckpointError(f"the ranks resumed from different steps: {steps}")
        if record is None:
            self._run = self._ranks.on_main(lambda: self._begin(folder))
            return None
        self._run, self.ledger = record.run, record.ledger
        ours = self._ranks.on_main(lambda: self._continue(record))
        if ours is not None:
            self._ranks.on_each(lambda: self._load_all(ours))
            return ours
        if self._objects:
            raise CheckpointError(
                f"the checkpoint that was loaded lacks {sorted(self._objects)}, which only those "
                f"in {self.catalog.describe()} have. {self._host.how_to_resume}"
            )
        name = record.checkpoint or f"a checkpoint at step {record.state.step}"
        ranks = self._ranks.size  # the record does not say, so no change is assumed
        state, bookmarks = record.state, record.bookmarks
        return Manifest(
            name, "resumable", 0, "", __version__, ranks, state, bookmarks, {}, {}, None
        )

    def _begin(self, folder: Path) -> str:
        chosen, existing = resume.choose(self.catalog, folder)
        if chosen is not None:
            raise RunFolderError(
                f"{self.catalog.describe()} has a run at step {chosen.state.step}, and training is "
                f"starting from the beginning. {self._host.how_to_resume} To train anew, pass "
                "fresh=True or choose another folder."
            )
        self._take_over(existing)
        return secrets.token_hex(8)

    def _continue(self, record: Record) -> Manifest | None:
        """Check the loaded checkpoint, clear its way, and return its manifest if it is here."""
        if record.kind != "resumable":
            raise CheckpointError(
                f"{record.checkpoint} has weights only, so training cannot go on from it. "
                + self._host.how_to_resume
            )
        listing = self.catalog.scan()
        saved = [each for each in listing.manifests if each.kind != "dump"]
        if any(each.bookmarks.get("run") != record.run for each in saved):
            raise RunFolderError(
                f"{self.catalog.describe()} belongs to another run than the checkpoint that was "
                "loaded. Nothing was changed. Give that run's folder, or an empty one."
            )
        if record.checkpoint in listing.unreadable:
            raise DamagedCheckpointError(listing.unreadable[str(record.checkpoint)])
        ours = next((each for each in saved if _is_of(each, record)), None)
        if ours is not None:
            self.catalog.verify(ours)
            later = [each for each in saved if each.sequence > ours.sequence]
        else:
            later = [each for each in saved if each.state.step > record.state.step]
        # A crash leaves only weights after the newest resumable checkpoint. Going back further is
        # a choice, and retention would otherwise delete all that the run had reached since.
        if all(each.kind != "resumable" for each in later):
            later = []
        self.catalog.clean_up()
        leaving = [*listing.unreadable, *(each.name for each in later)]
        for name in leaving:
            warnings.warn(
                f"resuming from step {record.state.step}: moved a later or damaged checkpoint to "
                + self.catalog.set_aside(name),
                stacklevel=2,
            )
        self._take_over([each for each in listing.manifests if each.name not in leaving])
        return ours

    def _take_over(self, existing: Sequence[Manifest]) -> None:
        self._committer = HostCommitter(self.catalog, existing, self._write_host_files)

    def save(
        self, state: TrainState, name: str, kind: Kind, bookmarks: Callable[[], Mapping[str, Any]]
    ) -> None:
        if not isinstance(self._committer, HostCommitter):
            self._take_over(())  # only the main rank has read the folder
        super().save(state, name, kind, lambda: {**bookmarks(), "run": self._run})
        self._ranks.on_main(self._host.committed)

    def _write_host_files(self, draft: Draft) -> None:
        self._draft = draft
        try:
            self._host.save(self.catalog.staging_path(draft.name), draft.kind == "weights")
        finally:
            self._draft = None

    def dump(self, state: TrainState, name: str) -> None:
        """In functrain's format, since a host's save may wait for ranks that are gone."""
        self._objects = {**self._host.objects, **self._objects}
        super().dump(state, name)

    def restore(self, effect: Restore) -> None:
        super().restore(effect)
        folder = self.catalog.path(effect.checkpoint)
        self._ranks.on_each(lambda: self._host.restore(folder, effect.weights_only))


def _is_of(manifest: Manifest, record: Record) -> bool:
    # A name is used again after a resume from an earlier checkpoint, and bookmarks never are.
    return manifest.name == record.checkpoint and manifest.bookmarks == record.bookmarks
