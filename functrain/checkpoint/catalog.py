"""A run's `checkpoints/` folder: gathering the facts, and writing, verifying and deleting files.

It decides nothing, and needs no torch.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from attrs import evolve

from functrain import files
from functrain.checkpoint import manifest as manifests
from functrain.checkpoint.facts import NAME, Facts, Tail
from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.lookup import latest_state
from functrain.checkpoint.manifest import Damaged, Entry, FileRecord, Manifest, stays_inside
from functrain.checkpoint.ownership import Owner
from functrain.checkpoint.upgrade import Saved, upgraded
from functrain.core.checks import unused
from functrain.core.redaction import redact_program, redact_url
from functrain.core.state import TrainState
from functrain.distributed import progress
from functrain.errors import CheckpointError, ConfigError, DamagedCheckpointError, RunFolderError
from functrain.journal.format import FILE_NAME as JOURNAL
from functrain.journal.outline import read_outline
from functrain.journal.reader import Backwards
from functrain.journal.writer import append_note
from functrain.serialization.layout import LARGEST_MANIFEST
from functrain.storage.base import RECORD, REMOVING, STAGING, Location, Storage, cannot_read, is_url
from functrain.storage.local import LocalStorage
from functrain.storage.log_mirror import Mirror, read_parent
from functrain.storage.remote import RemoteStorage

T = TypeVar("T")

FOLDER = "checkpoints"

# It stays in a new checkpoint until those that it releases are deleted, which tells them from
# ones that were put back later.
_RELEASING = ".releasing"
_BLOCK = 1 << 18  # still in the cache when it is hashed
_STRETCH = 1 << 24
_REMEMBERED = 8
_LOOKS = 5


def read_state(folder: Location, *, storage_options: Mapping[str, Any] | None = None) -> TrainState:
    """The state in the newest checkpoint of the run in `folder`.

    That may be a storage's URL, for which fsspec is given `storage_options`.
    """
    return Catalog(folder, storage_options).decide(latest_state)


def open_storage(location: Location, options: Mapping[str, Any] | None = None) -> Storage:
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"a run's location must be a path or a URL, got {location!r}")
    if isinstance(location, str) and location.startswith("file://"):
        return LocalStorage(location.removeprefix("file://"))
    if is_url(location):
        return RemoteStorage(str(location), options or {})
    return LocalStorage(location)


class _Entries(Mapping[str, Entry]):
    """Reads each manifest when it is first asked for."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Entry]) -> None:
        self._names, self._read = dict.fromkeys(names), cache(read)

    def __getitem__(self, name: str) -> Entry:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Catalog:
    """`folder` is the run's own, where `location` is a storage apart from it."""

    def __init__(
        self,
        location: Location,
        options: Mapping[str, Any] | None = None,
        folder: Path | None = None,
    ) -> None:
        self.storage = open_storage(location, options)
        root = folder or self.storage.root
        self._folder = root if folder or (root and (root / JOURNAL).is_file()) else None
        # A commit reads the manifests that it is about to delete, and has mostly written them.
        self._recent: dict[bytes, Manifest] = {}

    # Reading. None of it changes anything, so it is safe on a live run.

    @property
    def has_journal(self) -> bool:
        """False for a storage, which has only a copy."""
        return self._folder is not None

    def describe(self, name: str = "") -> str:
        return self.storage.describe(f"{FOLDER}/{name}".rstrip("/"))

    def path(self, name: str) -> Path:
        """A checkpoint's folder, for a host."""
        return self._local(f"{FOLDER}/{name}")

    def _local(self, path: str) -> Path:
        if self.storage.root is None:
            raise ConfigError(f"a host can write only to a local folder, not to {self.describe()}")
        return self.storage.root / path

    def local_copies(self, name: str) -> Callable[[str], AbstractContextManager[Path]]:
        return lambda file: self.storage.local_copy(f"{FOLDER}/{name}/{file}")

    def journal(self, *, mirrored: bool = False) -> Backwards:
        if self._folder is None or mirrored:
            return Mirror(self.storage).journal()
        return Backwards.in_folder(self._folder)

    def facts(self, *, mirrored: bool = False) -> Facts:
        """`mirrored` says that the storage has a later journal than the folder."""
        # In this order, a live run's journal names nothing that the listing is too old for, and
        # its owner's file lacks no segment that has saved.
        tail = Tail.of(self.journal(mirrored=mirrored).notes())
        if mirrored and not tail.has_begun:
            return self.facts()
        folder = None if mirrored else self._folder
        names, lineage = self.names(), Owner.read(self.storage).lineage
        if names and not lineage.cuts and folder and self.storage.is_at(folder):
            lineage = Lineage.from_starts(self.journal().notes("start"))
        return Facts(
            _Entries(names, self.entry),
            lineage,
            tail,
            read_parent(LocalStorage(folder) if folder else self.storage),
            where=self.describe(),
            folder=str(self._folder or self.storage.describe("")),
            elsewhere=self._other(folder) if folder else None,
        )

    def _other(self, folder: Path) -> str | None:
        """The storage that the run last had, if that is not this one. "" stands for its folder."""
        ours = "" if self.storage.is_at(folder) else self.storage.describe("")
        theirs = redact_url(str(read_outline(folder).get("storage") or ""))
        return None if theirs == ours else theirs

    def decide(
        self, decision: Callable[[Facts], T], gather: Callable[[], Facts] | None = None
    ) -> T:
        """A live run deletes checkpoints, so a refusal counts only if the folder stood still."""
        gather = gather or self.facts
        for _ in range(_LOOKS):
            facts = gather()
            try:
                return decision(facts)
            except (CheckpointError, RunFolderError):
                if self.names() == list(facts.checkpoints):
                    raise
        return decision(gather())

    def names(self) -> list[str]:
        """Folders named like checkpoints, whatever is in them."""
        try:
            return [name for name in self.storage.folders(FOLDER) if NAME.fullmatch(name)]
        except OSError as error:
            raise cannot_read(self.describe(), error) from error

    def files(self, name: str) -> list[str]:
        try:
            return self.storage.files(f"{FOLDER}/{name}")
        except OSError as error:
            raise cannot_read(self.describe(name), error) from error

    def entry(self, name: str) -> Entry:
        found = self._entry(name, self.files(name))
        return self.upgraded(found) if isinstance(found, Manifest) else found

    def _entry(self, name: str, present: Collection[str]) -> Entry:
        has_content = RECORD in present or any(each.endswith(".safetensors") for each in present)
        if REMOVING in present or not has_content:
            return None
        try:
            manifest = self.manifest(name)
        except DamagedCheckpointError as error:
            is_going = STAGING in present or self.files(name) != present
            return None if is_going else Damaged(str(error))
        return manifest if _RELEASING in present else evolve(manifest, releases=())

    def upgraded(self, saved: Saved) -> Saved:
        def others() -> Iterator[Manifest]:
            found = (self._entry(name, self.files(name)) for name in self.names())
            return (each for each in found if isinstance(each, Manifest))

        return upgraded(saved, lambda: list(self.journal().notes("start")), others)

    def manifest(self, name: str, file: str = RECORD) -> Manifest:
        where = f"{self.describe(name)}/{file}"
        try:
            with self.storage.open(f"{FOLDER}/{name}/{file}") as stream:
                data = files.read_up_to(stream, LARGEST_MANIFEST + 1)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{where} is missing") from None
        except OSError as error:
            raise cannot_read(where, error) from error
        return self._recent.get(xxhash.xxh3_128_digest(data)) or manifests.parse(data, where)

    def verify(self, manifest: Manifest, names: Iterable[str] | None = None) -> None:
        """Raise `DamagedCheckpointError` unless these files, by default all, are as committed."""
        for file in manifest.files if names is None else names:
            where, expected = f"{self.describe(manifest.name)}/{file}", manifest.files[file]
            try:
                with self.local_copies(manifest.name)(file) as path:
                    found = record_of(blocks_of(path))
            except FileNotFoundError:
                raise DamagedCheckpointError(f"{where} is missing") from None
            except OSError as error:
                raise cannot_read(where, error) from error
            if found.size != expected.size:
                raise DamagedCheckpointError(f"{where} has {found.size} bytes, not {expected.size}")
            if found != expected:
                raise DamagedCheckpointError(f"{where} does not match its checksum")

    # Writing. `make_way` is as in `Storage.begin`.

    def _staging(self, name: str) -> str:
        return self.storage.staging(f"{FOLDER}/{name}")

    def staging_path(self, name: str) -> Path:
        """Where a host writes its files."""
        (path := self._local(self._staging(name))).mkdir(parents=True, exist_ok=True)
        return path

    def begin(self, name: str, make_way: Callable[[], None]) -> None:
        self.storage.begin(f"{FOLDER}/{name}", make_way)

    def write(self, name: str, file: str, blocks: Iterable[bytes | memoryview]) -> FileRecord:
        """Write one file of a checkpoint that is not yet published."""
        with self.storage.create(f"{self._staging(name)}/{file}") as stream:
            return record_of(blocks, _eager_write(stream))

    def share(self, name: str, file: str, source: "Catalog", original: str) -> bool:
        """In place of `write`, use the file of the checkpoint `original`, if the storage can."""
        path, target = f"{FOLDER}/{original}/{file}", f"{self._staging(name)}/{file}"
        return self.storage.share(source.storage, path, target)

    def adopt(self, name: str, known: Collection[str]) -> dict[str, FileRecord]:
        """Make the staged files that are not `known` durable, and take their checksums."""
        records = {}
        for file in self.storage.files(self._staging(name)):
            if not stays_inside(file):
                raise CheckpointError(f"the host's file {file!r} needs a simpler name")
            if file not in known:
                records[file] = record_of(blocks_of(path := self.staging_path(name) / file))
                with path.open("r+b") as stream:
                    files.sync_file(stream)
        return records

    def check_staged(self, name: str, names: Iterable[str]) -> None:
        """Raise unless this process can see these files, which other ranks have written."""
        for file in names:
            try:
                self.storage.open(f"{self._staging(name)}/{file}").close()
            except FileNotFoundError:
                raise CheckpointError(
                    f"another rank wrote {file} where the main rank cannot see it. All ranks "
                    "need the same folder on a shared file system, or a storage= URL"
                ) from None

    def publish(self, manifest: Manifest, make_way: Callable[[], None]) -> None:
        """Call `mark_released` once its `releases` are deleted."""
        if manifest.releases:
            self.storage.touch(f"{self._staging(manifest.name)}/{_RELEASING}")
        self.storage.publish(f"{FOLDER}/{manifest.name}", data := manifest.to_bytes(), make_way)
        self._recent[xxhash.xxh3_128_digest(data)] = manifest
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]

    def copy_from(self, source: "Catalog", manifest: Manifest) -> None:
        """Commit another run's checkpoint here, sharing its bytes where the file system can."""
        name = manifest.name
        self.clean_up(name)
        self.begin(name, lambda: None)
        for file, expected in manifest.files.items():
            with source.local_copies(name)(file) as path:
                write = record_of if self.share(name, file, source, name) else None
                found = (write or partial(self.write, name, file))(blocks_of(path))
            source.storage.drop_copies()
            if found != expected:
                where = f"{source.describe(name)}/{file}"
                raise DamagedCheckpointError(f"{where} does not match its checksum")
        bookmarks = redact_program(manifest.bookmarks)
        self.publish(evolve(manifest, releases=(), bookmarks=bookmarks), lambda: None)

    # Deleting.

    def mark_released(self, name: str) -> None:
        self.storage.delete(f"{FOLDER}/{name}/{_RELEASING}")

    def note_removal_complete(self) -> None:
        """So that a checkpoint that is put back later stays."""
        if self._folder:
            append_note(self._folder, "removed")

    def remove(self, manifest: Manifest, place: str = "") -> None:
        """Delete the files that the manifest lists. Whatever else is in the folder stays."""
        self.storage.remove(place or f"{FOLDER}/{manifest.name}", [*manifest.files, _RELEASING])

    def set_aside(self, name: str) -> str:
        """Move a checkpoint out of the run's way, and return its new path in the storage."""
        target = f"{files.SET_ASIDE}/{unused(name, self.storage.folders(files.SET_ASIDE))}"
        self.storage.move(f"{FOLDER}/{name}", target)
        return target

    def clean_up(self, name: str) -> None:
        """Clear away what a failed or killed save or deletion left under this name."""

        def listed_in(record: str) -> list[str] | None:
            with suppress(DamagedCheckpointError):
                if (manifest := self.manifest(name, record)).name == name:
                    return [*manifest.files, _RELEASING]
            return None

        self.storage.discard_staged(f"{FOLDER}/{name}")
        self.storage.clean_up(f"{FOLDER}/{name}", listed_in)

    def clean_up_all(self, sound: Collection[str]) -> None:
        """The same for every name but the `sound` ones."""
        for folder in self.storage.folders(FOLDER):
            if folder not in sound and NAME.fullmatch(name := folder.removeprefix(f"{STAGING}-")):
                self.clean_up(name)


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
