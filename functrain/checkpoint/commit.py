"""Write, publish, then delete."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from attrs import frozen

from functrain.checkpoint import tensor_file
from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import FileRecord, Manifest, stays_inside
from functrain.checkpoint.snapshot import Snapshot
from functrain.core.settle import Kind, Stored, expendable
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
    """Commits a run's checkpoints. Only the main rank's copy knows which ones exist."""

    def __init__(self, catalog: Catalog, existing: Sequence[Manifest], at_once: int | None) -> None:
        self._catalog = catalog
        self._at_once = at_once
        self._sequence = max((manifest.sequence for manifest in existing), default=0)
        self.stored: list[Stored] = [manifest.stored for manifest in existing]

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
        self.stored = [*(each for each in self.stored if each.name != draft.name), manifest.stored]
        self.delete(expendable(self.stored))

    def delete(self, names: Iterable[str]) -> None:
        """Delete these checkpoints. Failing to costs only space, so it does not end the run."""
        for name in list(names):
            self.stored = [each for each in self.stored if each.name != name]
            try:
                self._catalog.remove(self._catalog.manifest(name))
            except Exception as error:
                message = f"could not delete {self._catalog.describe(name)}: {error}"
                warnings.warn(message, stacklevel=2)


def _read_blocks(path: Path) -> Iterator[bytes | memoryview]:
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            yield block
