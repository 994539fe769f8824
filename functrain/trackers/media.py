"""How logged values are kept: numbers in the journal, and text and pictures as files beside it."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from attrs import asdict, frozen

from functrain import files
from functrain.journal.format import MEDIA
from functrain.storage.lock import unwritable
from functrain.trackers.protocol import Histogram
from functrain.trackers.values import file_name


@frozen
class File:
    """A text or a picture that was logged."""

    path: Path
    digest: str

    def read(self) -> str | bytes | None:
        """None if it was deleted, or spoiled by a power cut."""
        with suppress(FileNotFoundError):
            if xxhash.xxh3_64_hexdigest(data := self.path.read_bytes()) == self.digest:
                return data.decode() if self.path.suffix == ".txt" else data
        return None


def content(value: Any) -> Any:
    return value.read() if isinstance(value, File) else value


class Media:
    def __init__(self, run: Path) -> None:
        self._folder = run.absolute() / MEDIA
        self._unsynced: list[Path] = []

    def for_journal(self, values: Mapping[str, Any], step: int) -> dict[str, Any]:
        """`values` are floats, histograms, text, and the bytes of pictures."""
        return {
            name: each if type(each) is float else self._plain(name, each, step)
            for name, each in values.items()
        }

    def _plain(self, name: str, value: Any, step: int) -> Any:
        if isinstance(value, Histogram):
            return asdict(value)
        data, suffix = (value.encode(), "txt") if isinstance(value, str) else (value, "png")
        try:
            path = self.store(file_name(name, step, suffix), data)
        except OSError as error:
            raise unwritable(self._folder, error) from error
        return {"file": path.name, "xxh3": xxhash.xxh3_64_hexdigest(data)}

    def store(self, name: str, data: bytes) -> Path:
        """A file is never changed, so other data under one name gets a number."""
        path = first = self._folder / name
        for number in itertools.count(2):
            if not path.exists():
                with files.replacing(path, durable=False) as file:
                    file.write(data)
            elif path.read_bytes() != data:
                path = first.with_stem(f"{first.stem}-{number}")
                continue
            break
        self._unsynced.append(path)
        return path

    def sync(self) -> None:
        try:
            while self._unsynced:
                with suppress(FileNotFoundError):  # the user may tidy up
                    with self._unsynced.pop().open("r+b") as file:
                        files.sync_file(file)
                    if not self._unsynced:
                        files.sync_folder(self._folder)
        except OSError as error:
            raise unwritable(self._folder, error) from error

    def from_journal(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Floats, histograms and `File`s."""
        return {name: self._value(each) for name, each in values.items()}

    def _value(self, plain: Any) -> Any:
        if not isinstance(plain, dict):
            return plain
        if "file" in plain:
            return File(self._folder / Path(plain["file"]).name, plain["xxh3"])
        return Histogram(**{**plain, "counts": tuple(plain["counts"])})
