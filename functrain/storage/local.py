"""A storage on a disk, where a folder is written under another name and committed by a rename."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

from functrain import files
from functrain.distributed import progress
from functrain.storage.base import RECORD, REMOVING, STAGING, Location, Storage


class LocalStorage(Storage):
    root: Path

    def __init__(self, root: Location) -> None:
        self._shown = Path(root).expanduser()
        self.root = self._shown.absolute()  # the program may change directory later

    def describe(self, path: str) -> str:
        return str(self._shown / path)

    def folders(self, path: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.root / path) as found:
            return sorted(entry.name for entry in found if entry.is_dir())
        return []

    def files(self, path: str) -> list[str]:
        top = self.root / path
        walk = os.walk(top, onerror=_raise_unless_absent)
        found = (Path(folder, name) for folder, _, names in walk for name in names)
        return sorted(file.relative_to(top).as_posix() for file in found)

    def open(self, path: str) -> IO[bytes]:
        progress.tick()
        return (self.root / path).open("rb", buffering=0)

    def local_copy(self, path: str) -> AbstractContextManager[Path]:
        return nullcontext(self.root / path)

    @contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        with (self.root / path).open("wb") as file:
            yield file
            files.sync_file(file)

    def replace(self, path: str, content: bytes) -> None:
        with files.replacing(self.root / path) as file:
            file.write(content)

    def touch(self, path: str) -> None:
        (self.root / path).touch()

    def share(self, source: Storage, path: str, target: str) -> bool:
        with suppress(OSError):
            if source.root is not None:
                (self.root / target).parent.mkdir(parents=True, exist_ok=True)
                (self.root / target).hardlink_to((source.root / path).resolve())
                return True
        return False

    def move(self, source: str, target: str) -> None:
        old, new = self.root / source, self.root / target
        files.make_folder(new.parent)
        for folder, _, _ in os.walk(old):
            files.sync_folder(Path(folder))
        old.rename(new)
        files.sync_folder(new.parent)

    def delete(self, path: str) -> None:
        (self.root / path).unlink(missing_ok=True)
        progress.tick()

    def delete_folder(self, path: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.root / path)

    def delete_if_empty(self, path: str) -> None:
        for folder, _, _ in os.walk(self.root / path, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()

    def has_links(self, path: str) -> bool:
        top = self.root / path
        inner = (Path(folder, name) for folder, names, _ in os.walk(top) for name in names)
        return top.is_symlink() or any(folder.is_symlink() for folder in inner)

    def staging(self, folder: str) -> str:
        parent, _, name = folder.rpartition("/")
        return f"{parent}/{STAGING}-{name}"

    def begin(self, folder: str, make_way: Callable[[], None]) -> None:
        files.make_folder((self.root / folder).parent)
        self.delete_folder(self.staging(folder))
        (self.root / self.staging(folder)).mkdir()

    def publish(self, folder: str, record: bytes, make_way: Callable[[], None]) -> None:
        with self.create(f"{self.staging(folder)}/{RECORD}") as file:
            file.write(record)
        make_way()
        self.move(self.staging(folder), folder)

    def _withdraw(self, folder: str) -> None:
        (self.root / folder / RECORD).rename(self.root / folder / REMOVING)
        files.sync_folder(self.root / folder)

    def _settle_deletions(self, folder: str) -> None:
        for each, _, _ in os.walk(self.root / folder):
            files.sync_folder(Path(each))

    def discard_staged(self, folder: str) -> None:
        self.delete_folder(self.staging(folder))


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
