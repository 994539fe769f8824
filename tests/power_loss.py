"""Records what a program does to a folder, and builds the folders that a power cut could leave.

The disk here promises only what POSIX does. A file's bytes are safe once the file is synced, and
a name once its folder is. A rename is whole or absent. Anything else may or may not have happened,
in any combination.
"""

import os
import random
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import functrain

_PACKAGE = Path(functrain.__file__).parent
_CHANGES = {"os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir", "os.truncate"}


class Named(NamedTuple):
    """One call's changes to `{(folder, name): inode or None}`."""

    entries: dict


class Wrote(NamedTuple):
    inode: int
    content: bytes


class Synced(NamedTuple):
    """`site` has the calls that led to it, innermost first."""

    inode: int
    site: tuple


class Promised(NamedTuple):
    """Something that the program was told is done."""

    what: object


class Recording:
    """Looks at the folder before each call that changes it. Use it in a process of its own."""

    def __init__(self, root):
        self.history, self._root = [], Path(root)
        self._entries, self._contents, self._folders = {}, {}, set()
        self._open = {}  # so that no inode's number is used again
        self._is_on = False
        self._root.mkdir()
        self._top = self._root.stat().st_ino
        sys.addaudithook(self._audit)

    @contextmanager
    def running(self):
        real, os.fsync, self._is_on = os.fsync, self._sync, True
        try:
            yield
            self._look()
        finally:
            os.fsync, self._is_on = real, False

    def promise(self, what):
        self._look()
        self.history.append(Promised(what))

    def _audit(self, event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if self._is_on and (writes or event in _CHANGES):
            self._look()

    def _sync(self, descriptor):
        self._look()
        frame, site = sys._getframe(1), []
        while frame and (file := Path(frame.f_code.co_filename)).is_relative_to(_PACKAGE.parent):
            site.append(f"{file.name}:{frame.f_lineno} {frame.f_code.co_name}")
            frame = frame.f_back
        self.history.append(Synced(os.fstat(descriptor).st_ino, tuple(site)))

    def _look(self):
        entries = {}
        for folder, folders, files in os.walk(self._root):
            for name in (*folders, *files):
                path = Path(folder, name)
                inode = entries[Path(folder).stat().st_ino, name] = path.stat().st_ino
                if inode not in self._open:
                    self._open[inode] = os.open(path, os.O_RDONLY)
                if name in folders:
                    self._folders.add(inode)
                elif (content := path.read_bytes()) != self._contents.get(inode):
                    self._contents[inode] = content
                    self.history.append(Wrote(inode, content))
        changed = {key: entries.get(key) for key, _ in entries.items() ^ self._entries.items()}
        if changed:
            self.history.append(Named(dict(sorted(changed.items(), key=lambda item: item[0][1]))))
        self._entries = entries

    def sites(self, depth):
        """The distinct syncs, told apart by their innermost `depth` calls."""
        return sorted({each.site[:depth] for each in self.history if isinstance(each, Synced)})

    def outcomes(self, *, without=(), thorough=False):
        """After each call, `(promises, files)` for several power cuts, each pair once.

        The syncs whose site begins with `without` do nothing.
        """
        disk, promises, seen = _Disk(self._top, self._folders), (), set()
        chance = random.Random(0)
        for record in self.history:
            if isinstance(record, Promised):
                promises += (record.what,)
            elif not (without and getattr(record, "site", ())[: len(without)] == without):
                disk.apply(record)
            for kept, fate in _cuts(disk.unsynced(), chance, thorough):
                if (outcome := (promises, disk.files(kept, fate))) not in seen:
                    seen.add(outcome)
                    yield outcome


def _lost(versions):
    """Each fate takes a file's contents, from the last that was synced to the last written."""
    return versions[0]


def _whole(versions):
    return versions[-1]


def _untruncated(versions):
    return max(reversed(versions), key=len)


def _cut(versions):
    safe, written = versions[0], versions[-1]
    return written[: (_shared(safe, written) + len(written)) // 2]


def _garbled(versions):
    """The size is right, and the first half of the new blocks have what was there before."""
    safe, written = versions[0], versions[-1]
    start = _shared(safe, written)
    end = (start + len(written) + 1) // 2
    return written[:start] + (b"\0\xff\n{" * len(written))[: end - start] + written[end:]


def _shared(safe, written):
    return len(os.path.commonprefix([safe, written]))  # noqa: RUF071


def _cuts(unsynced, chance, thorough):
    """Which of the unsynced changes of names are kept, and what becomes of unsynced bytes."""
    yield set(), _lost
    yield from ((set(unsynced), fate) for fate in (_lost, _cut, _garbled, _untruncated))
    for one in unsynced if thorough else unsynced[-2:]:
        yield {one}, _lost
        yield set(unsynced) - {one}, _whole
    for fate in (_lost, _cut, _garbled, _whole) if thorough else ():
        yield {each for each in unsynced if chance.random() < 0.5}, fate


class _Disk:
    def __init__(self, top, folders):
        self._top, self._folders = top, folders
        self._changes, self._waiting = [], {}
        self._versions = {}

    def apply(self, record):
        match record:
            case Wrote(inode, content):
                self._versions.setdefault(inode, [b""]).append(content)
            case Named(entries):
                # A rename is safe once the folder that has the new name is synced.
                key = max(entries, key=lambda key: entries[key] is not None)
                self._waiting[len(self._changes)] = key[0]
                self._changes.append(entries)
            case Synced(inode):
                self._versions[inode] = self._versions.get(inode, [b""])[-1:]
                self._waiting = {n: each for n, each in self._waiting.items() if each != inode}

    def unsynced(self):
        return list(self._waiting)

    def files(self, kept, fate):
        """Pairs of a path and its bytes, or None for a folder."""
        entries = {}
        for number, change in enumerate(self._changes):
            if number in kept or number not in self._waiting:
                entries |= change

        def below(folder, prefix):
            for (parent, name), inode in entries.items():
                if parent == folder and inode in self._folders:
                    yield prefix + name, None
                    yield from below(inode, f"{prefix}{name}/")
                elif parent == folder and inode is not None:
                    yield prefix + name, fate(self._versions[inode])

        return tuple(sorted(below(self._top, "")))


def build(root, files):
    root.mkdir()
    for path, content in files:
        (root / path).mkdir() if content is None else (root / path).write_bytes(content)
    return root
