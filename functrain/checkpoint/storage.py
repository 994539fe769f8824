"""File operations under a run's root, on a local disk or at an fsspec URL.

Paths are relative and use slashes. Nothing here expands wildcards, so any folder name is safe.
"""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from functrain.errors import ConfigError

Location = str | os.PathLike[str]


class LocalStorage:
    renames_folders = True

    def __init__(self, root: Location) -> None:
        self._shown = Path(root).expanduser()
        self._root = self._shown.absolute()  # the program may change directory later

    def describe(self, path: str) -> str:
        return str(self._shown / path)

    def folders(self, path: str) -> list[str]:
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self._root / path) as found,
        ):
            return sorted(entry.name for entry in found if entry.is_dir())
        return []

    def files(self, path: str) -> list[str]:
        """Every file below `path`, relative to it."""
        top = self._root / path
        found = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
        return sorted(file.relative_to(top).as_posix() for file in found)

    def open(self, path: str) -> IO[bytes]:
        return (self._root / path).open("rb", buffering=0)

    def local_path(self, path: str) -> Path:
        return self._root / path

    def local_copy(self, path: str) -> AbstractContextManager[Path]:
        return nullcontext(self._root / path)

    @contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        """Write a file that is on the disk when the block ends."""
        target = self._root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def move(self, source: str, target: str) -> None:
        """Move a file or a folder, durably."""
        old, new = self._root / source, self._root / target
        new.parent.mkdir(parents=True, exist_ok=True)
        for folder, _, _ in os.walk(old):
            sync_folder(Path(folder))
        old.rename(new)
        sync_folder(new.parent)
        sync_folder(new.parent.parent)

    def delete(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    def delete_folder(self, path: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._root / path)

    def delete_if_empty(self, path: str) -> None:
        for folder, _, _ in os.walk(self._root / path, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()

    def has_links(self, path: str) -> bool:
        """Whether deleting below `path` could reach into another folder."""
        top = self._root / path
        inner = (Path(folder, name) for folder, names, _ in os.walk(top) for name in names)
        return top.is_symlink() or any(folder.is_symlink() for folder in inner)


def sync_folder(folder: Path) -> None:
    """Make a folder's entries durable, where the system can."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


class RemoteStorage:
    renames_folders = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        try:
            # A cached listing would hide what another rank or process has written.
            self._fs, root = fsspec.url_to_fs(url, **{"use_listings_cache": False, **options})
        except (ImportError, ValueError) as error:
            raise ConfigError(
                f"cannot use the storage {_without_password(url)}: {error}"
            ) from error
        self._root, self._shown = root.rstrip("/"), _without_password(url).rstrip("/")

    def _at(self, path: str) -> str:
        return f"{self._root}/{path}"

    def describe(self, path: str) -> str:
        return f"{self._shown}/{path}"

    def folders(self, path: str) -> list[str]:
        # From the files, since some stores go on listing a folder after its last file is gone.
        return sorted({name.partition("/")[0] for name in self.files(path) if "/" in name})

    def files(self, path: str) -> list[str]:
        top = self._at(path) + "/"
        with suppress(FileNotFoundError):
            found = (name.removeprefix(top) for name in self._fs.find(top) if name.startswith(top))
            return sorted(name for name in found if name and not name.endswith("/"))
        return []

    def open(self, path: str) -> IO[bytes]:
        file: IO[bytes] = self._fs.open(self._at(path), "rb")
        return file

    def local_path(self, path: str) -> Path:
        raise ConfigError(f"a host can write only to a local folder, and not to {self._shown}")

    @contextmanager
    def local_copy(self, path: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="functrain-") as folder:
            copy = Path(folder, "file")
            self._fs.get_file(self._at(path), str(copy))
            yield copy

    def _into(self, path: str, write: Callable[[str], Any]) -> Any:
        """Make folders only for stores that need them: on S3 that could create a bucket."""
        try:
            return write(self._at(path))
        except FileNotFoundError:
            self._fs.makedirs(self._at(path).rpartition("/")[0], exist_ok=True)
            return write(self._at(path))

    @contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        with self._into(path, partial(self._fs.open, mode="wb")) as file:
            yield file

    def move(self, source: str, target: str) -> None:
        """Copy, then delete. Object stores have no rename."""
        pairs = [(f"{source}/{name}", f"{target}/{name}") for name in self.files(source)]
        for old, new in pairs or [(source, target)]:
            self._into(new, partial(self._fs.cp_file, self._at(old)))
        if pairs:
            self.delete_folder(source)
        else:
            self.delete(source)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._at(path))

    def delete_folder(self, path: str) -> None:
        # Markers begin with a dot, and must outlive the files that they explain.
        for name in sorted(self.files(path), key=lambda name: name.startswith(".")):
            self.delete(f"{path}/{name}")
        self.delete_if_empty(path)

    def delete_if_empty(self, path: str) -> None:
        if not self.files(path):
            with suppress(OSError, ValueError):
                self._fs.rmdir(self._at(path))

    def has_links(self, path: str) -> bool:
        return False


Storage = LocalStorage | RemoteStorage


def is_url(location: object) -> bool:
    return isinstance(location, str) and re.match(r"[A-Za-z][\w+.:-]+://", location) is not None


def open_storage(location: Location, options: Mapping[str, Any] | None = None) -> Storage:
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"a run's location must be a path or a URL, got {location!r}")
    if isinstance(location, str) and location.startswith("file://"):
        return LocalStorage(location.removeprefix("file://"))
    return (
        RemoteStorage(str(location), options or {}) if is_url(location) else LocalStorage(location)
    )


def _without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*):[^/@]*@", r"\1@", url)
