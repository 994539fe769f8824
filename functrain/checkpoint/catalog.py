"""A run's `checkpoints/` folder: listing, verifying, publishing and deleting. No torch here.

A checkpoint exists once a folder of its name has a manifest. On a disk it is written in a staging
folder and renamed. A remote store cannot rename, so there it is written in place, under a marker,
with the manifest last. Deleting begins with a marker too: on a disk, the manifest renamed. A kill
at any point therefore leaves either a whole checkpoint or a leftover that `clean_up` recognises.
A third marker stays in a new checkpoint until those that it releases are deleted, which tells
them from ones put back later.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import xxhash
from attrs import evolve, frozen

from functrain.checkpoint import manifest as manifests
from functrain.checkpoint.manifest import FileRecord, Manifest, stays_inside
from functrain.core.disk import unused
from functrain.core.redaction import redact_program
from functrain.distributed import progress
from functrain.errors import CheckpointError, DamagedCheckpointError
from functrain.serialization.layout import LARGEST_MANIFEST
from functrain.storage.local import SET_ASIDE, Location, cannot_read, open_storage, read_up_to

FOLDER = "checkpoints"

_STAGING = ".staging"
_REMOVING = ".removing"
_RELEASING = ".releasing"
_OUR_NAME = re.compile(r"step-\d{8,}(-(interrupted|failed|diverged))?(-rank-\d+)?(-\d+)?")
_BLOCK = 1 << 18  # still in the cache when it is hashed
_STRETCH = 1 << 24


@frozen
class Listing:
    """The checkpoints whose manifests are sound, oldest first, and what ails the others."""

    manifests: tuple[Manifest, ...]
    unreadable: Mapping[str, str]


class Catalog:
    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self.storage = open_storage(location, options)

    def describe(self, name: str = "") -> str:
        return self.storage.describe(f"{FOLDER}/{name}".rstrip("/"))

    def path(self, name: str) -> Path:
        """A checkpoint's folder, for a host. Hosts write to a local disk only."""
        return self.storage.local_path(f"{FOLDER}/{name}")

    def local_copies(self, name: str) -> Callable[[str], AbstractContextManager[Path]]:
        return lambda file: self.storage.local_copy(f"{FOLDER}/{name}/{file}")

    def names(self) -> list[str]:
        """Folders named like checkpoints, whatever is in them."""
        try:
            return [name for name in self.storage.folders(FOLDER) if _OUR_NAME.fullmatch(name)]
        except OSError as error:
            raise cannot_read(self.describe(), error) from error

    def scan(self) -> Listing:
        """Read every manifest. It changes nothing, so it is safe on a live run."""
        found, unreadable = [], {}
        for name in self.names():
            try:
                manifest = self.committed(name)
            except DamagedCheckpointError as error:
                unreadable[name] = str(error)
            else:
                if manifest and manifest.name == name:  # otherwise it is somebody's copy
                    found.append(manifest)
        return Listing(tuple(sorted(found, key=lambda each: each.sequence)), unreadable)

    def committed(self, name: str) -> Manifest | None:
        """The manifest, or None if the folder has only what a save or a deletion left."""
        try:
            manifest = self.manifest(name)
        except DamagedCheckpointError:
            files = self.files(name)
            has_content = any(f == manifests.FILE_NAME or f.endswith(".safetensors") for f in files)
            if has_content and _REMOVING not in files and _STAGING not in files:
                raise
            return None
        is_going = not self.storage.renames_folders and _REMOVING in self.files(name)
        return None if is_going else manifest

    def files(self, name: str) -> list[str]:
        try:
            return self.storage.files(f"{FOLDER}/{name}")
        except OSError as error:
            raise cannot_read(self.describe(name), error) from error

    def manifest(self, name: str, file: str = manifests.FILE_NAME) -> Manifest:
        where = f"{self.describe(name)}/{file}"
        try:
            with self.storage.open(f"{FOLDER}/{name}/{file}") as stream:
                return manifests.parse(read_up_to(stream, LARGEST_MANIFEST + 1), where)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{where} is missing") from None
        except OSError as error:
            raise cannot_read(where, error) from error

    def verify(self, manifest: Manifest, files: Iterable[str] | None = None) -> None:
        """Raise `DamagedCheckpointError` unless these files, by default all, are as committed."""
        for file in manifest.files if files is None else files:
            where, expected = f"{self.describe(manifest.name)}/{file}", manifest.files[file]
            try:
                with self.storage.local_copy(f"{FOLDER}/{manifest.name}/{file}") as path:
                    found = record_of(blocks_of(path))
            except FileNotFoundError:
                raise DamagedCheckpointError(f"{where} is missing") from None
            except OSError as error:
                raise cannot_read(where, error) from error
            if found.size != expected.size:
                raise DamagedCheckpointError(f"{where} has {found.size} bytes, not {expected.size}")
            if found != expected:
                raise DamagedCheckpointError(f"{where} does not match its checksum")

    def _staging(self, name: str) -> str:
        return f"{FOLDER}/{_STAGING}-{name}" if self.storage.renames_folders else f"{FOLDER}/{name}"

    def begin(self, name: str) -> None:
        """Prepare for `write`. Where folders cannot be renamed, the name must be free."""
        if self.storage.renames_folders:
            self.storage.delete_folder(self._staging(name))
        else:
            self.write(name, _STAGING, ())

    def write(self, name: str, file: str, blocks: Iterable[bytes | memoryview]) -> FileRecord:
        """Write one file of a checkpoint that is not yet published."""
        with self.storage.create(f"{self._staging(name)}/{file}") as stream:
            return record_of(blocks, _eager_write(stream))

    def share(self, name: str, file: str, source: str) -> bool:
        """In place of `write`, use the file of the checkpoint `source`, if the storage can."""
        try:
            self.storage.share(f"{FOLDER}/{source}/{file}", f"{self._staging(name)}/{file}")
        except (OSError, NotImplementedError):
            return False
        return True

    def copy_from(self, source: "Catalog", manifest: Manifest) -> None:
        """Commit another run's checkpoint here, sharing its bytes where the file system can."""
        name = manifest.name
        self.begin(name)
        for file, expected in manifest.files.items():
            with source.storage.local_copy(f"{FOLDER}/{name}/{file}") as path:
                is_shared = source.storage.renames_folders and self._link(name, file, path)
                blocks = blocks_of(path)
                found = record_of(blocks) if is_shared else self.write(name, file, blocks)
            source.storage.drop_copies()
            if found != expected:
                where = f"{source.describe(name)}/{file}"
                raise DamagedCheckpointError(f"{where} does not match its checksum")
        self.publish(evolve(manifest, releases=(), bookmarks=redact_program(manifest.bookmarks)))

    def _link(self, name: str, file: str, source: Path) -> bool:
        with suppress(OSError):
            if self.storage.renames_folders:
                (link := self.staging_path(name) / file).parent.mkdir(parents=True, exist_ok=True)
                link.hardlink_to(source.resolve())
                return True
        return False

    def staging_path(self, name: str) -> Path:
        """Where a host writes its files."""
        path = self.storage.local_path(self._staging(name))
        path.mkdir(parents=True, exist_ok=True)
        return path

    def adopt(self, name: str, known: Mapping[str, FileRecord]) -> dict[str, FileRecord]:
        """Make the staged files that are not `known` durable, and take their checksums."""
        records = {}
        for file in self.storage.files(self._staging(name)):
            if not stays_inside(file):
                raise CheckpointError(f"the host's file {file!r} needs a simpler name")
            if file not in known:
                records[file] = record_of(blocks_of(path := self.staging_path(name) / file))
                with path.open("r+b") as stream:
                    os.fsync(stream.fileno())
        return records

    def check_staged(self, name: str, files: Iterable[str]) -> None:
        """Raise unless this process can see these files, which other ranks have written."""
        for file in files:
            try:
                self.storage.open(f"{self._staging(name)}/{file}").close()
            except FileNotFoundError:
                raise CheckpointError(
                    f"another rank wrote {file} where the main rank cannot see it. All ranks "
                    "need the same folder on a shared file system, or a storage= URL"
                ) from None

    def publish(self, manifest: Manifest) -> None:
        """The name must be free. Call `mark_released` once its `releases` are deleted."""
        staging = self._staging(manifest.name)
        if manifest.releases:
            self.write(manifest.name, _RELEASING, ())
        self.write(manifest.name, manifests.FILE_NAME, [manifest.to_bytes()])
        if self.storage.renames_folders:
            self.storage.move(staging, f"{FOLDER}/{manifest.name}")
        else:
            self.storage.delete(f"{staging}/{_STAGING}")

    def is_releasing(self, name: str) -> bool:
        return _RELEASING in self.files(name)

    def mark_released(self, name: str) -> None:
        self.storage.delete(f"{FOLDER}/{name}/{_RELEASING}")

    def abandon(self, name: str) -> None:
        """Drop what was written for a checkpoint that will not be published."""
        if self.storage.renames_folders:
            self.storage.delete_folder(self._staging(name))
        else:
            self.tidy(name)

    def _own_manifest(self, name: str, file: str = manifests.FILE_NAME) -> Manifest | None:
        try:
            manifest = self.manifest(name, file)
        except DamagedCheckpointError:
            return None
        return manifest if manifest.name == name else None

    def remove(self, manifest: Manifest) -> None:
        """Delete the files that the manifest lists. Whatever else is in the folder stays."""
        folder = f"{FOLDER}/{manifest.name}"
        if self.storage.has_links(folder):
            return
        if self.storage.renames_folders:
            self.storage.move(f"{folder}/{manifests.FILE_NAME}", f"{folder}/{_REMOVING}")
        else:
            self.storage.replace(f"{folder}/{_REMOVING}", b"")
        self._finish_removing(manifest)

    def _finish_removing(self, manifest: Manifest) -> None:
        folder = f"{FOLDER}/{manifest.name}"
        for file in (*manifest.files, manifests.FILE_NAME, _STAGING, _RELEASING, _REMOVING):
            self.storage.delete(f"{folder}/{file}")
        self.storage.delete_if_empty(folder)

    def set_aside(self, name: str) -> str:
        """Move a checkpoint out of the run's way, and return its new path in the storage."""
        target = f"{SET_ASIDE}/{unused(name, self.storage.folders(SET_ASIDE))}"
        self.storage.move(f"{FOLDER}/{name}", target)
        return target

    def clean_up(self, sound: Collection[str]) -> None:
        """Clear away what a killed save or deletion left, without looking into `sound` ones."""
        for name in self.storage.folders(FOLDER):
            if _OUR_NAME.fullmatch(name) and name not in sound:
                self.tidy(name)
            elif name.startswith(_STAGING) and _OUR_NAME.fullmatch(name[len(_STAGING) + 1 :]):
                self.storage.delete_folder(f"{FOLDER}/{name}")

    def tidy(self, name: str) -> None:
        folder = f"{FOLDER}/{name}"
        files = self.storage.files(folder)
        if self.storage.has_links(folder):
            return
        if _REMOVING in files:
            if doomed := self._own_manifest(name, _REMOVING) or self._own_manifest(name):
                self._finish_removing(doomed)
            elif not self.storage.renames_folders and manifests.FILE_NAME not in files:
                self.storage.delete(f"{folder}/{_REMOVING}")
                self.storage.delete_if_empty(folder)
        elif _STAGING in files and self._own_manifest(name):
            self.storage.delete(f"{folder}/{_STAGING}")
        elif _STAGING in files:
            self.storage.delete_folder(folder)
        elif not files:
            self.storage.delete_if_empty(folder)


def _eager_write(stream: Any) -> Callable[[Any], None]:
    """Has the disk begin on each stretch at once, so that its work overlaps with the hashing."""
    sent = written = 0

    def write(block: Any) -> None:
        nonlocal sent, written
        stream.write(block)
        written += len(block)
        if written - sent >= _STRETCH:
            with suppress(AttributeError, OSError):  # not Linux, or not a local file
                os.posix_fadvise(stream.fileno(), sent, written - sent, os.POSIX_FADV_DONTNEED)
            sent = written

    return write


def record_of(
    blocks: Iterable[bytes | memoryview], pass_on: Callable[[Any], object] = len
) -> FileRecord:
    digest, size = xxhash.xxh3_128(), 0
    for block in blocks:
        digest.update(block)
        pass_on(block)
        size += len(block)
        progress.tick()
    return FileRecord(size, digest.hexdigest())


def blocks_of(path: Path) -> Iterator[memoryview]:
    """A file's content. Each block is overwritten by the next."""
    block = memoryview(bytearray(_BLOCK))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            yield block[:count]
