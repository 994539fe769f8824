"""A copy of a run's logs beside its checkpoints, for a run that changes machines.

A commit sends only what is new, in few requests. Files that grow are kept in pieces that are named
by their content, and the many small files of `media/` in packs.
"""

import io
import json
import re
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from functrain import files
from functrain.journal.format import BOOKMARKS, MEDIA, parse
from functrain.journal.format import FILE_NAME as JOURNAL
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
_PACK = re.compile(r"media-[0-9a-f]+\.zip")
_BOOKMARK = re.compile(rf"{BOOKMARKS}/[\w-]+\.json")
_MEDIUM = re.compile(r"[\w-]+\.(png|txt)")
# A line for each pack that this folder has sent or fetched, with the names in it.
_PACKED = f"{MEDIA}/.packed.jsonl"
_PIECE_BYTES, _PACK_BYTES = 1 << 20, 1 << 24
_TRIES = 5


class Mirror:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._stored: set[str] | None = None
        # The names of each file's full pieces. They hold for as long as the file only grows.
        self._full: dict[str, list[str]] = defaultdict(list)
        self._sizes: dict[str, int] = {}
        self._packed: set[str] = set()
        self._bookmarks: dict[str, bytes] = {}

    def send(self, folder: Path) -> None:
        if self._stored is None:
            if parent := read_parent(LocalStorage(folder)):
                self._storage.replace(PARENT, parent.to_bytes())
            listed, packs = self._storage.files(_FOLDER), _packs_in(folder)
            self._packed = {name for pack in packs.keys() & listed for name in packs[pack]}
            self._stored = set(filter(_PIECE.fullmatch, listed))
        wanted: set[str] = set()
        for path in (folder / JOURNAL, *folder.glob(CURVES)):
            wanted.update(self._send_file(path, path.relative_to(folder).as_posix(), self._stored))
        for name in self._stored - wanted:
            self._storage.delete(f"{_FOLDER}/{name}")
            self._stored.remove(name)
        self._send_media(folder)
        for path in folder.glob(f"{BOOKMARKS}/*.json"):
            if (content := path.read_bytes()) != self._bookmarks.get(path.name):
                self._storage.replace(f"{_FOLDER}/{BOOKMARKS}/{path.name}", content)
                self._bookmarks[path.name] = content

    def _send_media(self, folder: Path) -> None:
        new = set(files.names_in(folder / MEDIA)) - self._packed
        waiting = sorted(filter(_MEDIUM.fullmatch, new))
        while waiting:
            with zipfile.ZipFile(data := io.BytesIO(), "w", strict_timestamps=False) as archive:
                while waiting and data.tell() < _PACK_BYTES:
                    archive.write(folder / MEDIA / (name := waiting.pop()), name)
            pack = f"media-{xxhash.xxh3_64_hexdigest(data.getvalue())}.zip"
            self._storage.replace(f"{_FOLDER}/{pack}", data.getvalue())
            _note_pack(folder, pack, archive.namelist())
            self._packed.update(archive.namelist())

    def _send_file(self, path: Path, relative: str, stored: set[str]) -> list[str]:
        full = self._full[relative]
        with path.open("rb") as file:
            if (size := file.seek(0, io.SEEK_END)) < self._sizes.get(relative, 0):
                full.clear()
            self._sizes[relative] = size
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

    def _listed(self) -> list[str]:
        try:
            return self._storage.files(_FOLDER)
        except OSError as error:
            raise cannot_read(self._storage.describe(_FOLDER), error) from error

    def _pieces(self, listed: list[str] | None = None) -> dict[str, dict[int, list[str]]]:
        """By file and number. A kill can leave two versions of one, and the longer comes first."""
        matches = filter(None, map(_PIECE.fullmatch, self._listed() if listed is None else listed))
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
        pieces = self._pieces(listed := self._listed())
        if parent := read_parent(self._storage):
            LocalStorage(folder).replace(PARENT, parent.to_bytes())
        if JOURNAL not in pieces:
            return
        for name in filter(_BOOKMARK.fullmatch, listed):
            with self._storage.open(f"{_FOLDER}/{name}") as file:
                LocalStorage(folder).replace(name, files.read_up_to(file, _PIECE_BYTES))
        for pack in sorted(set(filter(_PACK.fullmatch, listed)) - _packs_in(folder).keys()):
            self._fetch_pack(pack, folder)
        # The journal last, since it tells the next start whether this was done.
        names = sorted(pieces, key=lambda name: (name == JOURNAL, name))
        for path in folder.glob(CURVES):
            relative = path.relative_to(folder).as_posix()
            # Those before the copy's first are from before the run began to keep one.
            if relative not in pieces and relative > names[0]:
                _set_aside(path, folder)
        for relative in names:
            self._fetch_file(relative, pieces[relative], folder)

    def _fetch_pack(self, pack: str, folder: Path) -> None:
        """Like a piece, one that is damaged is left out."""
        with (
            suppress(zipfile.BadZipFile),
            self._storage.local_copy(f"{_FOLDER}/{pack}") as copy,
            zipfile.ZipFile(copy) as archive,
        ):
            for name in filter(_MEDIUM.fullmatch, archive.namelist()):
                path, content = folder / MEDIA / name, archive.read(name)
                if path.exists() and path.read_bytes() != content:
                    _set_aside(path, folder)
                with files.replacing(path) as file:
                    file.write(content)
            _note_pack(folder, pack, archive.namelist())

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
    try:
        with storage.open(PARENT) as file:
            return Parent.from_bytes(files.read_up_to(file, _PIECE_BYTES), storage.describe(PARENT))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise cannot_read(storage.describe(PARENT), error) from error


def _packs_in(folder: Path) -> dict[str, list[str]]:
    packs: dict[str, list[str]] = {}
    with suppress(FileNotFoundError), (folder / _PACKED).open("rb") as file:
        for line in file:
            with suppress(TypeError, ValueError):  # its files are then sent again
                packs |= json.loads(line)
    return packs


def _note_pack(folder: Path, pack: str, names: list[str]) -> None:
    files.make_folder(folder / MEDIA)
    with (folder / _PACKED).open("a") as file:
        file.write(json.dumps({pack: names}) + "\n")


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
