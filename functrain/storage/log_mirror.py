"""A copy of the journal and the curves beside the checkpoints, for a run that changes machines.

Files are kept in pieces that are named by their content, so a commit sends only what is new.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from functrain import files
from functrain.journal.format import FILE_NAME as JOURNAL
from functrain.journal.format import parse
from functrain.journal.parent import FILE_NAME as PARENT
from functrain.journal.parent import Parent
from functrain.journal.reader import Backwards, whole_lines_end
from functrain.storage.base import Storage, cannot_read
from functrain.storage.local import LocalStorage

_FOLDER = "run-logs"
CURVES = "tensorboard/events.out.tfevents.*.functrain"
_PIECE = re.compile(
    r"(journal\.jsonl|tensorboard/events\.out\.tfevents\.\d+\.functrain)@(\d+)-(\d+)-([0-9a-f]+)"
)
_PIECE_BYTES = 1 << 20
_TRIES = 5


class Mirror:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._stored: set[str] | None = None
        # The names of each file's full pieces. Within one start, files only grow.
        self._full: dict[str, list[str]] = defaultdict(list)

    def send(self, folder: Path) -> None:
        if self._stored is None:
            if parent := read_parent(LocalStorage(folder)):
                self._storage.replace(PARENT, parent.to_bytes())
            self._stored = set(filter(_PIECE.fullmatch, self._storage.files(_FOLDER)))
        wanted: set[str] = set()
        for path in (folder / JOURNAL, *folder.glob(CURVES)):
            wanted.update(self._send_file(path, path.relative_to(folder).as_posix(), self._stored))
        for name in self._stored - wanted:
            self._storage.delete(f"{_FOLDER}/{name}")
            self._stored.remove(name)

    def _send_file(self, path: Path, relative: str, stored: set[str]) -> list[str]:
        full = self._full[relative]
        with path.open("rb") as file:
            file.seek(len(full) * _PIECE_BYTES)
            while piece := file.read(_PIECE_BYTES):
                name = f"{relative}@{len(full)}-{len(piece)}-{xxhash.xxh3_64_hexdigest(piece)}"
                if name not in stored:
                    self._storage.replace(f"{_FOLDER}/{name}", piece)
                    stored.add(name)
                if len(piece) < _PIECE_BYTES:
                    return [*full, name]
                full.append(name)
        return full

    def _pieces(self) -> dict[str, dict[int, list[str]]]:
        """By file and number. A kill can leave two versions of one, and the longer comes first."""
        try:
            matches = filter(None, map(_PIECE.fullmatch, self._storage.files(_FOLDER)))
        except OSError as error:
            raise cannot_read(self._storage.describe(_FOLDER), error) from error
        pieces: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for match in sorted(matches, key=lambda match: -int(match[3])):
            pieces[match[1]][int(match[2])].append(match[0])
        return pieces

    def _download(self, relative: str, number: int, versions: list[str]) -> bytes:
        """Nothing, if no version is sound. A live run replaces its last piece with a longer one."""
        for _ in range(_TRIES):
            try:
                for name in versions:
                    with self._storage.open(f"{_FOLDER}/{name}") as file:
                        piece = files.read_up_to(file, _PIECE_BYTES)
                    if name.endswith(xxhash.xxh3_64_hexdigest(piece)):
                        return piece
                break
            except FileNotFoundError:
                versions = self._pieces()[relative][number]
            except OSError as error:
                raise cannot_read(self._storage.describe(_FOLDER), error) from error
        return b""

    def journal(self) -> Backwards:
        def blocks() -> Iterator[bytes]:
            for number, versions in sorted(self._pieces()[JOURNAL].items(), reverse=True):
                yield self._download(JOURNAL, number, versions)

        return Backwards(blocks, self._storage.describe(_FOLDER))

    def fetch(self, folder: Path) -> None:
        """Put the copy in the folder. What the folder had besides was undone, and is set aside."""
        pieces = self._pieces()
        if parent := read_parent(self._storage):
            LocalStorage(folder).replace(PARENT, parent.to_bytes())
        if JOURNAL not in pieces:
            return
        # The journal last, since it tells the next start whether this was done.
        names = sorted(pieces, key=lambda name: (name == JOURNAL, name))
        for path in folder.glob(CURVES):
            relative = path.relative_to(folder).as_posix()
            # Those before the copy's first are from before the run began to keep one.
            if relative not in pieces and relative > names[0]:
                _set_aside(path, folder)
        for relative in names:
            self._fetch_file(relative, pieces[relative], folder)

    def _fetch_file(self, relative: str, pieces: dict[int, list[str]], folder: Path) -> None:
        path = folder / relative
        with files.replacing(path) as file:
            for number in range(len(pieces)):
                piece = self._download(relative, number, pieces[number])
                if not number and relative == JOURNAL and _goes_on_from(piece, folder):
                    with path.open("rb") as earlier:
                        shutil.copyfileobj(earlier, file)
                        file.truncate(file.seek(whole_lines_end(earlier)))
                file.write(piece)
                if len(piece) < _PIECE_BYTES:
                    break
            if path.exists() and not files.begins_with(file, path):
                _set_aside(path, folder)


def read_parent(storage: Storage) -> Parent | None:
    """None for a run that is no fork."""
    with suppress(FileNotFoundError, NotADirectoryError), storage.open(PARENT) as file:
        return Parent.from_bytes(files.read_up_to(file, _PIECE_BYTES), storage.describe(PARENT))
    return None


def _set_aside(path: Path, folder: Path) -> None:
    # TensorBoard reads any file with "tfevents" in its name.
    files.set_aside(path, folder, path.name.replace("events.out.tfevents", "undone"))


def _goes_on_from(journal: bytes, folder: Path) -> bool:
    """Whether this journal began on a new machine, with a resume of the one in `folder`."""
    with suppress(KeyError, TypeError, ValueError):
        start = parse(journal.partition(b"\n")[0], JOURNAL)
        here = {note["segment"] for note in Backwards.in_folder(folder).notes("start")}
        return start["parent"]["segment"] in here and start["segment"] not in here
    return False
