"""A storage at an fsspec URL. Folders are written in place, under a marker, the record last."""

import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from functrain import jitter
from functrain.core.redaction import redact_text, redact_url
from functrain.distributed import progress
from functrain.errors import ConfigError
from functrain.storage.base import RECORD, REMOVING, STAGING, Storage

T = TypeVar("T")

_WAITS = (0.0, 0.5, 2.0)
# A download asks for this many ranges at once, of a size that takes about a second.
_RANGES, _SHORTEST_RANGE, _LONGEST_RANGE = 8, 1 << 16, 1 << 25
# s3fs copies more than this part by part, with no sign of progress, and no faster than an upload.
_LARGEST_COPY = 128 << 20
_COPY_SECONDS = 30.0


class _Apart:
    """A store's client, or one of its files, whose retries leave the random stream alone."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        return jitter.apart()(found) if callable(found) else found

    def __enter__(self) -> "_Apart":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RemoteStorage(Storage):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        shown = redact_url(url)
        try:
            with jitter.apart():
                client, root = fsspec.url_to_fs(url, **options)
        except (ImportError, OSError, ValueError) as error:
            raise ConfigError(
                f"cannot use the storage {shown}: {redact_text(str(error))}"
            ) from None
        self._fs = _Apart(client)
        self._root, self._shown = root.rstrip("/"), shown.rstrip("/")
        self._copies: dict[str, Path] = {}
        weakref.finalize(self, _drop, self._copies)

    def _at(self, path: str) -> str:
        # A cached listing would hide what another rank or process has written. The option that
        # turns the cache off is not safe: sftp hands it on to paramiko.
        self._fs.invalidate_cache()
        progress.tick()
        return f"{self._root}/{path}"

    def describe(self, path: str) -> str:
        return f"{self._shown}/{path}"

    def _entries(self, path: str) -> dict[str, bool]:
        """Whether each entry is a folder. fsspec's `find` would take any failure for none."""
        for _ in range(2):  # a store may answer 404 once for what exists
            with suppress(FileNotFoundError, NotADirectoryError):
                top = self._at(path).strip("/")
                found = self._fs.ls(self._at(path), detail=True)
                names = {each["name"].strip("/"): each["type"] == "directory" for each in found}
                return {name.rpartition("/")[2]: names[name] for name in names if name != top}
        return {}

    def folders(self, path: str) -> list[str]:
        """Some stores go on listing a folder after its last file is gone."""
        return sorted(name for name, is_folder in self._entries(path).items() if is_folder)

    def files(self, path: str) -> list[str]:
        found = []
        for name, is_folder in self._entries(path).items():
            inner = self.files(f"{path}/{name}") if is_folder else None
            found += [name] if inner is None else [f"{name}/{each}" for each in inner]
        return sorted(found)

    def _is_listed(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name in self._entries(folder)

    def _read(self, path: str, read: Callable[[str], T]) -> T:
        """A file is missing only if the listing of its folder agrees."""
        for seconds in _WAITS:
            time.sleep(seconds)
            try:
                return read(self._at(path))
            except Exception as error:
                if not self._is_listed(path):
                    raise FileNotFoundError(self.describe(path)) from error
                if not isinstance(error, FileNotFoundError):
                    raise
        raise OSError(f"the store lists {self.describe(path)}, and yet does not find it")

    def open(self, path: str) -> IO[bytes]:
        return cast(IO[bytes], _Apart(self._read(path, partial(self._fs.open, mode="rb"))))

    @contextmanager
    def local_copy(self, path: str) -> Iterator[Path]:
        if path not in self._copies:
            copy = self._copies[path] = Path(tempfile.mkdtemp(prefix="functrain-"), "file")
            try:
                with progress.watching(copy.parent):
                    self._read(path, partial(self._download, copy))
            except BaseException:
                shutil.rmtree(self._copies.pop(path).parent, ignore_errors=True)
                raise
        yield self._copies[path]

    def _download(self, target: Path, source: str) -> None:
        """It ticks as bytes come, since a client may give the file its full size first."""
        from fsspec.callbacks import Callback

        if not self._fs.async_impl:
            ticking = Callback(hooks={"tick": lambda *_, **__: progress.tick()})
            self._fs.get_file(source, str(target), callback=ticking)
            return
        # An object store's own `get_file` is silent for as much as 500 MiB.
        size, length = self._fs.size(source), _SHORTEST_RANGE
        with target.open("wb") as file:
            while (done := file.tell()) < size:
                began, starts = time.monotonic(), list(range(done, size, length)[:_RANGES])
                ends = [min(each + length, size) for each in starts]
                for part in self._fs.cat_ranges([source] * len(starts), starts, ends):
                    if isinstance(part, BaseException):
                        raise part
                    file.write(part)
                if file.tell() != ends[-1]:
                    raise OSError("the store sent other bytes than it was asked for")
                progress.tick()
                factor = min(4.0, 1 / max(time.monotonic() - began, 1e-3))
                length = min(max(int(length * factor), _SHORTEST_RANGE), _LONGEST_RANGE)

    def drop_copies(self) -> None:
        _drop(self._copies)

    def _into(self, path: str, write: Callable[[str], Any]) -> Any:
        """Object stores, the asynchronous ones, need no folders, and S3 might make a bucket."""
        folder = self._at(path).rpartition("/")[0]
        if self._fs.async_impl:
            with suppress(FileNotFoundError):
                return write(self._at(path))
        if not self._fs.isdir(folder):
            self._fs.makedirs(folder, exist_ok=True)
        return write(self._at(path))

    @contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        with jitter.apart(), self._into(path, partial(self._fs.open, mode="wb")) as file:
            yield file

    def replace(self, path: str, content: bytes) -> None:
        with self.create(path) as file:
            file.write(content)

    def share(self, source: Storage, path: str, target: str) -> bool:
        """The store makes the copy. sftp, ftp and smb cannot."""
        with suppress(OSError, NotImplementedError):
            if source is self and (size := self._fs.size(self._at(path))) <= _LARGEST_COPY:
                self._into(target, partial(self._fs.cp_file, self._at(path)))
                return self._has_arrived(target, size)
        return False

    def _has_arrived(self, copy: str, size: int) -> bool:
        """Azure only begins a copy, and the file is empty until that is complete."""
        deadline = time.monotonic() + _COPY_SECONDS
        while self._fs.size(self._at(copy)) != size:
            if time.monotonic() >= deadline:
                self.delete(copy)
                return False
            time.sleep(_COPY_SECONDS / 100)
        return True

    def move(self, source: str, target: str) -> None:
        """Copy a folder, then delete it."""
        for name in self.files(source):
            old, new = f"{source}/{name}", f"{target}/{name}"
            if not self.share(self, old, new):
                # Through a local file, since one FTP connection cannot read and write at once.
                with self.local_copy(old) as copy, copy.open("rb") as file, self.create(new) as to:
                    shutil.copyfileobj(file, to)
                shutil.rmtree(self._copies.pop(old).parent, ignore_errors=True)
        self.replace(f"{source}/{STAGING}", b"")  # so that what a kill leaves of it is cleared away
        self.delete(f"{source}/{RECORD}")
        self.delete_folder(source)

    def delete(self, path: str) -> None:
        try:
            self._fs.rm_file(self._at(path))
        except FileNotFoundError:
            return
        except Exception:  # which is how FTP says the same
            if self._is_listed(path):
                raise

    def delete_folder(self, path: str) -> None:
        self._abort_uploads(path)
        # Markers begin with a dot, and must outlive the files that they explain.
        for name in sorted(self.files(path), key=lambda name: name.startswith(".")):
            self.delete(f"{path}/{name}")
        self.delete_if_empty(path)

    def _abort_uploads(self, folder: str) -> None:
        """S3 keeps, hides and bills the parts of an upload that a kill cut short."""
        if hasattr(self._fs, "abort_mpu"):
            bucket, _, prefix = self._at(f"{folder}/").partition("/")
            with suppress(OSError):  # it takes permissions of its own, and costs only space
                found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
                for each in found.get("Uploads", ()):
                    self._fs.abort_mpu(bucket, each["Key"], each["UploadId"])

    def delete_if_empty(self, path: str) -> None:
        for name in self.folders(path):
            self.delete_if_empty(f"{path}/{name}")
        with suppress(Exception):  # each store has errors of its own
            if not self._entries(path):
                self._fs.rmdir(self._at(path))

    def staging(self, folder: str) -> str:
        return folder

    def begin(self, folder: str, make_way: Callable[[], None]) -> None:
        make_way()
        self.replace(f"{folder}/{STAGING}", b"")

    def publish(self, folder: str, record: bytes, make_way: Callable[[], None]) -> None:
        self.replace(f"{folder}/{RECORD}", record)
        self.delete(f"{folder}/{STAGING}")

    def _withdraw(self, folder: str) -> None:
        self.replace(f"{folder}/{REMOVING}", b"")


def _drop(copies: dict[str, Path]) -> None:
    while copies:
        shutil.rmtree(copies.popitem()[1].parent, ignore_errors=True)
