"""Write, publish, then delete."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from attrs import frozen

from functrain.checkpoint.catalog import Catalog, blocks_of, record_of
from functrain.checkpoint.claim import Claim
from functrain.checkpoint.keeping import Keeper
from functrain.checkpoint.manifest import FileRecord, Manifest, stays_inside
from functrain.core.state import Kind, TrainState, step_of
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError, RunFolderError
from functrain.serialization.snapshot import Snapshot
from functrain.serialization.tensor_file import blocks
from functrain.version import __version__


@frozen
class Draft:
    """A checkpoint to commit. `exported` is a local folder with the user's own files."""

    name: str
    kind: Kind
    state: TrainState
    snapshot: Snapshot
    bookmarks: Mapping[str, Any]
    exported: Path | None


class Committer:
    """Commits a run's checkpoints. Only the main rank's `keeper` knows which ones exist.

    `write_payload` has a host write its files into a draft's staging folder. They enter the
    manifest beside ours, and so are verified, published, kept and deleted alike.
    """

    def __init__(
        self,
        catalog: Catalog,
        claim: Claim,
        at_once: int | None,
        write_payload: Callable[[Draft, Path], None] | None,
    ) -> None:
        self._catalog, self._claim = catalog, claim
        self._at_once, self._write_payload = at_once, write_payload
        self.keeper = Keeper(catalog)
        # The last checkpoint's name, and those of its files that are known to be sound.
        self.last: tuple[str, Mapping[str, FileRecord]] | None = None

    def commit(self, draft: Draft, ranks: Ranks) -> None:
        """On return the checkpoint is durable. On failure every rank raises and none is lost."""
        try:
            ranks.on_main(lambda: self._begin(draft))
            mine = ranks.all_do(lambda: self._write(draft), at_once=self._at_once)
            written = ranks.gather_on_main(mine) or [mine]
            files = {name: record for records in written for name, record in records.items()}
            others = [name for records in written[1:] for name in records]
            ranks.on_main(lambda: self._publish(draft, files, others, ranks.size))
        except RunFolderError:
            raise  # the storage is another run's now, and so is whatever has this name
        except Exception as error:
            if ranks.is_main:
                with suppress(Exception):  # the next start clears whatever this cannot
                    self._claim.check()
                    self._catalog.abandon(draft.name)
            raise CheckpointError(
                f"cannot save {self._catalog.describe(draft.name)}: {error}. Earlier checkpoints "
                "are intact. Check the free space and permissions, then run the same command again."
            ) from error
        self.last = draft.name, files

    def _begin(self, draft: Draft) -> None:
        self._claim.check()
        if not self._catalog.storage.renames_folders:
            self.keeper.make_way(draft.name, draft.state, draft.snapshot.objects)
        self._catalog.begin(draft.name)

    def _write(self, draft: Draft) -> dict[str, FileRecord]:
        if self._write_payload and draft.kind != "dump":
            self._write_payload(draft, self._catalog.staging_path(draft.name))
        records = {file: self._write_tensors(draft, file) for file in draft.snapshot.files}
        if draft.exported is not None:
            for path in sorted(path for path in draft.exported.rglob("*") if path.is_file()):
                file = f"export/{path.relative_to(draft.exported).as_posix()}"
                if not stays_inside(file):
                    raise CheckpointError(f"the exported file {file!r} needs a simpler name")
                records[file] = self._catalog.write(draft.name, file, blocks_of(path))
        return records

    def _write_tensors(self, draft: Draft, file: str) -> FileRecord:
        """A second save at one step, as at a run's end, shares the files that are the same."""
        tensors = draft.snapshot.files[file]
        if self.last and step_of(self.last[0]) == draft.state.step:
            source, known = self.last[0], self.last[1].get(file)
            is_same = known and source != draft.name and record_of(blocks(tensors)) == known
            if known and is_same and self._catalog.share(draft.name, file, source):
                return known
        return self._catalog.write(draft.name, file, blocks(tensors))

    def _publish(
        self, draft: Draft, files: Mapping[str, FileRecord], by_others: list[str], ranks: int
    ) -> None:
        self._catalog.check_staged(draft.name, by_others)
        keeper = self.keeper
        if self._write_payload and draft.kind != "dump":
            if not (hosts := self._catalog.adopt(draft.name, files)):
                raise CheckpointError("the host wrote no file into the folder that it was given")
            files = {**files, **hosts}
        disk = keeper.disk.copy()
        releases = disk.commit(draft.name, draft.kind, draft.state)
        if draft.kind != "dump":
            releases += [name for name in keeper.overdue if name != draft.name]
            self._claim.before_commit(keeper.lineage)
        manifest = Manifest(
            name=draft.name,
            kind=draft.kind,
            sequence=keeper.sequence + 1,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            functrain=__version__,
            ranks=ranks,
            state=draft.state,
            bookmarks=draft.bookmarks,
            files=files,
            objects=draft.snapshot.objects,
            random=draft.snapshot.random,
            releases=releases,
        )
        if self._catalog.storage.renames_folders:
            keeper.make_way(draft.name, draft.state, draft.snapshot.objects)
        self._catalog.publish(manifest)
        keeper.disk = disk
        keeper.release(manifest)
