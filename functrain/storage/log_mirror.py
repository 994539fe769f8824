"""A copy of the journal and the curves beside the checkpoints, for a run that changes machines.

Files are kept in pieces that are named by their content, so a commit sends only what is new.
"""

import itertools
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from functrain.core.disk import unused
from functrain.journal.format import FILE_NAME as JOURNAL
from functrain.journal.parent import FILE_NAME as PARENT
from functrain.journal.parent import Parent, read_parent
from functrain.journal.reader import notes_backwards, whole_lines_end
from functrain.storage.local import SET_ASIDE, LocalStorage, Storage, read_up_to

_FOLDER = "run-logs"
CURVES = "tensorboard/events.out.tfevents.*.functrain"
_PIECE = re.compile(
    r"(journal\.jsonl|tensorboard/events\.out\.tfevents\.\d+\.functrain)@(\d+)-(\d+)-([0-9a-f]+)"
)
_PIECE_BYTES = 1 << 20


class Mirror:
    def __init__(self, storage: Storage, folder: Path) -> None:
        self._storage, self._folder = storage, folder
        self._stored: set[str] | None = None
        # The names of each file's full pieces. Within one start, files only grow.
        self._full: dict[str, list[str]] = defaultdict(list)

    def _listed(self) -> list[re.Match[str]]:
        return [match for name in self._storage.files(_FOLDER) if (match := _PIECE.fullmatch(name))]

    def send(self) -> None:
        if self._stored is None:
            if parent := read_parent(self._folder):
                self._storage.replace(PARENT, parent.to_bytes())
            self._stored = {match[0] for match in self._listed()}
        wanted: set[str] = set()
        for path in (self._folder / JOURNAL, *self._folder.glob(CURVES)):
            wanted.update(self._send_file(path, self._stored))
        for name in self._stored - wanted:
            self._storage.delete(f"{_FOLDER}/{name}")
            self._stored.remove(name)

    def _send_file(self, path: Path, stored: set[str]) -> list[str]:
        relative = path.relative_to(self._folder).as_posix()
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

    def fetch(self) -> None:
        """Put the copy in the folder. What the folder had besides was undone, and is set aside."""
        pieces: dict[str, list[re.Match[str]]] = defaultdict(list)
        # A kill can leave two versions of a piece, of which the longer is the later.
        for match in sorted(self._listed(), key=lambda match: (int(match[2]), -int(match[3]))):
            pieces[match[1]].append(match)
        if parent := stored_parent(self._storage):
            LocalStorage(self._folder).replace(PARENT, parent.to_bytes())
        if JOURNAL not in pieces:
            return
        # The journal last, since it tells the next start whether this was done.
        names = sorted(pieces, key=lambda name: (name == JOURNAL, name))
        for path in self._folder.glob(CURVES):
            relative = path.relative_to(self._folder).as_posix()
            # Those before the copy's first are from before the run began to keep one.
            if relative not in pieces and relative > names[0]:
                self._set_aside(path)
        for relative in names:
            path, partial = self._folder / relative, self._folder / ".fetching"
            blocks = self._download(pieces[relative])
            first = next(blocks, b"")
            with partial.open("wb") as file:
                if relative == JOURNAL and _goes_on_from(first, self._folder):
                    with path.open("rb") as earlier:
                        shutil.copyfileobj(earlier, file)
                        file.seek(whole_lines_end(earlier))
                file.writelines(itertools.chain([first], blocks))
                file.truncate()
                file.flush()
                os.fsync(file.fileno())
            if path.exists() and not _begins_with(partial, path):
                self._set_aside(path)
            path.parent.mkdir(exist_ok=True)
            partial.replace(path)

    def _download(self, pieces: list[re.Match[str]]) -> Iterator[bytes]:
        wanted = 0
        for match in pieces:
            if int(match[2]) == wanted:
                with self._storage.open(f"{_FOLDER}/{match[0]}") as file:
                    piece = read_up_to(file, _PIECE_BYTES)
                if xxhash.xxh3_64_hexdigest(piece) == match[4]:
                    yield piece
                    wanted = wanted + 1 if len(piece) == _PIECE_BYTES else -1

    def _set_aside(self, path: Path) -> None:
        folder = self._folder / SET_ASIDE
        folder.mkdir(exist_ok=True)
        # TensorBoard reads any file with "tfevents" in its name.
        name = path.name.replace("events.out.tfevents", "undone")
        path.rename(folder / unused(name, (each.name for each in folder.iterdir())))


def stored_parent(storage: Storage) -> Parent | None:
    with suppress(FileNotFoundError, NotADirectoryError), storage.open(PARENT) as file:
        return Parent.from_bytes(read_up_to(file, _PIECE_BYTES), storage.describe(PARENT))
    return None


def _goes_on_from(journal: bytes, folder: Path) -> bool:
    """Whether this journal began on a new machine, with a resume of the one in `folder`."""
    with suppress(KeyError, TypeError, ValueError):
        start = json.loads(journal.partition(b"\n")[0])
        here = {note["segment"] for note in notes_backwards(folder, "start")}
        return start["parent"]["segment"] in here and start["segment"] not in here
    return False


def _begins_with(path: Path, start: Path) -> bool:
    with path.open("rb") as file, start.open("rb") as other:
        while piece := other.read(_PIECE_BYTES):
            if file.read(len(piece)) != piece:
                return False
    return True
