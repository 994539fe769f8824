"""A run's `checkpoints/` folder: listing, verifying, publishing and deleting. No torch here.

A checkpoint exists once a folder of its name has a manifest. On a disk it is written in a staging
folder and renamed. A remote store cannot rename, so there it is written in place, under a marker,
with the manifest last. Deleting begins by renaming the manifest. A kill at any point therefore
leaves either a whole checkpoint or a leftover that `clean_up` recognises.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import xxhash
from attrs import frozen

from functrain.checkpoint import manifest as manifests
from functrain.checkpoint.manifest import FileRecord, Manifest, stays_inside
from functrain.checkpoint.storage import Location, open_storage
from functrain.core.disk import unused
from functrain.errors import CheckpointError, DamagedCheckpointError

FOLDER = "checkpoints"
SET_ASIDE = "set-aside"

_STAGING = ".staging"
_REMOVING = ".removing"
_OUR_NAME = re.compile(r"step-\d{8,}(-(interrupted|failed|diverged))?(-rank-\d+)?(-\d+)?")
_BLOCK = 1 << 22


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
                manifest = self.manifest(name)
            except DamagedCheckpointError as error:
                if self._was_committed(name):
                    unreadable[name] = str(error)
            else:
                if manifest.name == name:  # otherwise it is somebody's copy
                    found.append(manifest)
        return Listing(tuple(sorted(found, key=lambda each: each.sequence)), unreadable)

    def _was_committed(self, name: str) -> bool:
        files = self.storage.files(f"{FOLDER}/{name}")
        if _REMOVING in files or _STAGING in files:
            return False
        return any(file == manifests.FILE_NAME or file.endswith(".safetensors") for file in files)

    def manifest(self, name: str, file: str = manifests.FILE_NAME) -> Manifest:
        where = f"{self.describe(name)}/{file}"
        try:
            with self.storage.open(f"{FOLDER}/{name}/{file}") as stream:
                return manifests.parse(stream.read(), where)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{where} is missing") from None
        except OSError as error:
            raise cannot_read(where, error) from error

    def verify(self, manifest: Manifest, files: Iterable[str] | None = None) -> None:
        """Raise `DamagedCheckpointError` unless these files, by default all, are as committed."""
        for file in manifest.files if files is None else files:
            where, expected = f"{self.describe(manifest.name)}/{file}", manifest.files[file]
            try:
                with self.storage.open(f"{FOLDER}/{manifest.name}/{file}") as stream:
                    found = _measure(stream)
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
        """Prepare for `write`."""
        if self.storage.renames_folders:
            self.storage.delete_folder(self._staging(name))
        else:
            self._vacate(name)
            self.write(name, _STAGING, ())

    def write(self, name: str, file: str, blocks: Iterable[bytes | memoryview]) -> FileRecord:
        """Write one file of a checkpoint that is not yet published."""
        digest, size = xxhash.xxh3_128(), 0
        with self.storage.create(f"{self._staging(name)}/{file}") as stream:
            for block in blocks:
                digest.update(block)
                stream.write(block)
                size += len(block)
        return FileRecord(size, digest.hexdigest())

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
                with (self.staging_path(name) / file).open("r+b") as stream:
                    records[file] = _measure(stream)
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
        staging = self._staging(manifest.name)
        self.write(manifest.name, manifests.FILE_NAME, [manifest.to_bytes()])
        if self.storage.renames_folders:
            self._vacate(manifest.name)
            self.storage.move(staging, f"{FOLDER}/{manifest.name}")
        else:
            self.storage.delete(f"{staging}/{_STAGING}")

    def abandon(self, name: str) -> None:
        """Drop what was written for a checkpoint that will not be published."""
        if self.storage.renames_folders:
            self.storage.delete_folder(self._staging(name))
        else:
            self._tidy(name)

    def _vacate(self, name: str) -> None:
        """Free a name that was last used after the checkpoint from which the run resumed."""
        if name not in self.names():
            return
        self._tidy(name)
        manifest = self._own_manifest(name)
        if manifest:
            self.remove(manifest)
        if self.storage.files(f"{FOLDER}/{name}"):
            self.set_aside(name)
        self.storage.delete_if_empty(f"{FOLDER}/{name}")

    def _own_manifest(self, name: str, file: str = manifests.FILE_NAME) -> Manifest | None:
        try:
            manifest = self.manifest(name, file)
        except DamagedCheckpointError:
            return None
        return manifest if manifest.name == name else None

    def remove(self, manifest: Manifest) -> None:
        """Delete the files that the manifest lists. Whatever else is in the folder stays."""
        folder = f"{FOLDER}/{manifest.name}"
        if not self.storage.has_links(folder):
            self.storage.move(f"{folder}/{manifests.FILE_NAME}", f"{folder}/{_REMOVING}")
            self._finish_removing(manifest)

    def _finish_removing(self, manifest: Manifest) -> None:
        folder = f"{FOLDER}/{manifest.name}"
        for file in (manifests.FILE_NAME, *manifest.files, _STAGING, _REMOVING):
            self.storage.delete(f"{folder}/{file}")
        self.storage.delete_if_empty(folder)

    def set_aside(self, name: str) -> str:
        """Move a checkpoint out of the run's way, and say where it went."""
        target = f"{SET_ASIDE}/{unused(name, self.storage.folders(SET_ASIDE))}"
        self.storage.move(f"{FOLDER}/{name}", target)
        return self.storage.describe(target)

    def clean_up(self) -> None:
        """Clear away what a killed save or deletion left behind."""
        for name in self.storage.folders(FOLDER):
            if _OUR_NAME.fullmatch(name):
                self._tidy(name)
            elif _OUR_NAME.fullmatch(name.removeprefix(f"{_STAGING}-")):
                self.storage.delete_folder(f"{FOLDER}/{name}")

    def _tidy(self, name: str) -> None:
        folder = f"{FOLDER}/{name}"
        files = self.storage.files(folder)
        if self.storage.has_links(folder):
            return
        if _REMOVING in files and (doomed := self._own_manifest(name, _REMOVING)):
            self._finish_removing(doomed)
        elif _STAGING in files and self._own_manifest(name):
            self.storage.delete(f"{folder}/{_STAGING}")
        elif _STAGING in files:
            self.storage.delete_folder(folder)
        elif not files:
            self.storage.delete_if_empty(folder)


def _measure(stream: IO[bytes]) -> FileRecord:
    digest, size = xxhash.xxh3_128(), 0
    while block := stream.read(_BLOCK):
        digest.update(block)
        size += len(block)
    return FileRecord(size, digest.hexdigest())


def cannot_read(where: str, error: OSError) -> CheckpointError:
    # Not damage: a network fault or a permission must not get a good checkpoint set aside.
    return CheckpointError(f"cannot read {where}: {error}. The checkpoints are as they were.")
