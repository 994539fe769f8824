"""Write, publish, then delete."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from attrs import frozen

from functrain.checkpoint import tensor_file
from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import FileRecord, Manifest, stays_inside
from functrain.checkpoint.snapshot import Snapshot
from functrain.core.disk import Disk, Kind
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError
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
    """Commits a run's checkpoints. Only the main rank's `disk` knows which ones exist.

    `write_payload` has a host write its files into a draft's staging folder. They enter the
    manifest beside ours, and so are verified, published, kept and deleted alike.
    """

    def __init__(
        self,
        catalog: Catalog,
        at_once: int | None,
        write_payload: Callable[[Draft, Path], None] | None,
    ) -> None:
        self._catalog, self._at_once, self._write_payload = catalog, at_once, write_payload
        self._sequence = 0
        self.disk = Disk()

    def take_over(self, existing: Sequence[Manifest]) -> None:
        for manifest in existing:
            self._sequence, self.disk.kinds[manifest.name] = manifest.sequence, manifest.kind
            if manifest.kind == "resumable":
                self.disk.resumable = manifest.name, manifest.state

    def finish_deleting(self, resumed: Manifest) -> None:
        """A kill between publishing a checkpoint and deleting older ones leaves those behind."""
        names = list(self.disk.kinds)
        keep = resumed.state.checkpoints.union(names[names.index(resumed.name) :])
        self.delete(self.disk.keep_only(keep))

    def commit(self, draft: Draft, ranks: Ranks) -> None:
        """On return the checkpoint is durable. On failure every rank raises and none is lost."""
        try:
            ranks.on_main(lambda: self._catalog.begin(draft.name))
            written = ranks.on_each(lambda: self._write(draft), at_once=self._at_once)
            files = {name: record for records in written for name, record in records.items()}
            if others := [name for records in written[1:] for name in records]:
                ranks.on_main(lambda: self._catalog.check_staged(draft.name, others))
            ranks.on_main(lambda: self._publish(draft, files, ranks.size))
        except Exception as error:
            if ranks.is_main:
                with suppress(Exception):  # the next start clears whatever this cannot
                    self._catalog.abandon(draft.name)
            raise CheckpointError(
                f"cannot save {self._catalog.describe(draft.name)}: {error}. Earlier checkpoints "
                "are intact. Check the free space and permissions, then run the same command again."
            ) from error

    def _write(self, draft: Draft) -> dict[str, FileRecord]:
        if self._write_payload and draft.kind != "dump":
            self._write_payload(draft, self._catalog.staging_path(draft.name))
        contents = {file: tensor_file.blocks(each) for file, each in draft.snapshot.files.items()}
        if draft.exported is not None:
            for path in sorted(path for path in draft.exported.rglob("*") if path.is_file()):
                file = f"export/{path.relative_to(draft.exported).as_posix()}"
                if not stays_inside(file):
                    raise CheckpointError(f"the exported file {file!r} needs a simpler name")
                contents[file] = _read_blocks(path)
        return {
            file: self._catalog.write(draft.name, file, each) for file, each in contents.items()
        }

    def _publish(self, draft: Draft, files: Mapping[str, FileRecord], ranks: int) -> None:
        if self._write_payload and draft.kind != "dump":
            if not (hosts := self._catalog.adopt(draft.name, files)):
                raise CheckpointError("the host wrote no file into the folder that it was given")
            files = {**files, **hosts}
        self._sequence += 1
        manifest = Manifest(
            name=draft.name,
            kind=draft.kind,
            sequence=self._sequence,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            functrain=__version__,
            ranks=ranks,
            state=draft.state,
            bookmarks=draft.bookmarks,
            files=files,
            objects=draft.snapshot.objects,
            random=draft.snapshot.random,
        )
        self._catalog.publish(manifest)
        self.delete(self.disk.commit(draft.name, draft.kind, draft.state))

    def delete(self, names: Iterable[str]) -> None:
        """Delete these checkpoints. Failing to costs only space, so it does not end the run."""
        for name in names:
            try:
                self._catalog.remove(self._catalog.manifest(name))
            except Exception as error:
                message = f"could not delete {self._catalog.describe(name)}: {error}"
                warnings.warn(message, stacklevel=2)


def _read_blocks(path: Path) -> Iterator[bytes | memoryview]:
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            yield block
