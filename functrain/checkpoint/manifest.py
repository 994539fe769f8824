"""`manifest.json`: what a checkpoint holds, and the checksums that vouch for it."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import xxhash
from attrs import frozen

from functrain.core import checks
from functrain.core.serialize import DEEPEST, from_plain, nests_too_deeply, to_plain
from functrain.core.state import Kind, TrainState
from functrain.core.values import EMPTY
from functrain.errors import CheckpointError, DamagedCheckpointError
from functrain.serialization.layout import LARGEST_MANIFEST, files_of

FORMAT = 3
_ENDING = b',\n"checksum": "%b"\n}\n'


@frozen
class FileRecord:
    size: int
    xxh3_128: str


@frozen
class Manifest:
    """`sequence` orders a run's commits. `bookmarks` say how far its logs had come.

    `objects` has each object's plain values and the layout of its tensors. `random` has the same
    for the random streams of all ranks. `releases` names the checkpoints that this one ends the
    need for.
    """

    name: str
    kind: Kind
    state: TrainState
    bookmarks: Mapping[str, Any] = EMPTY
    objects: Mapping[str, Any] = EMPTY
    random: Mapping[str, Any] | None = None
    files: Mapping[str, FileRecord] = EMPTY
    releases: Sequence[str] = ()
    sequence: int = 0
    ranks: int = 1
    time: str = ""
    functrain: str = ""

    @property
    def size(self) -> int:
        """The bytes in all files but the manifest."""
        return sum(record.size for record in self.files.values())

    def to_bytes(self) -> bytes:
        content = {"format": FORMAT, **attrs.asdict(self, recurse=False)}
        content["state"] = to_plain(self.state)
        content["files"] = {path: attrs.asdict(record) for path, record in self.files.items()}
        lines = [_compact(key) + b": " + _compact(value) for key, value in content.items()]
        body = b"{\n" + b",\n".join(lines)
        data = body + _ENDING % _checksum_as_written(body).encode()
        if len(data) > LARGEST_MANIFEST or nests_too_deeply(content):
            raise CheckpointError(
                f"its manifest would be over {LARGEST_MANIFEST >> 20} MiB, or nest deeper than "
                f"{DEEPEST} levels. Keep bulky values in tensors, and not in lists or slots"
            )
        return data

    def files_for(self, names: Collection[str], *, streams: bool) -> list[str]:
        """The files that loading these objects needs, a host's included."""
        unused = [layout for name, layout in self.objects.items() if name not in names]
        unused = [layout for layout in unused if not (streams and layout.get("cursor"))]
        unused += [self.random] if self.random and not streams else []
        skipped = {file for layout in unused for file in files_of(layout)}
        return [f for f in self.files if f not in skipped and not f.startswith("export/")]


@frozen
class Damaged:
    """Stands for a manifest that cannot be read."""

    problem: str


#: What a folder under a checkpoint's name has. None is for what a killed save or deletion left.
Entry = Manifest | Damaged | None


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _checksum_as_written(body: bytes) -> str:
    lines = (line.replace(b'": ', b'":', 1) for line in body.split(b"\n"))
    return xxhash.xxh3_128_hexdigest(b"".join(lines) + b"}")


def _matches(checksum: object, content: Mapping[str, Any], data: bytes) -> bool:
    """The checksum is of the content as compact JSON, so other line ends or spaces do no harm.

    A file that is just as `to_bytes` wrote it has that text already, and need not be encoded again.
    """
    body = data.removesuffix(_ENDING % str(checksum).encode())
    is_as_written = checksum == _checksum_as_written(body)
    return is_as_written or checksum == xxhash.xxh3_128_hexdigest(_compact(content))


def parse(data: bytes, where: str) -> Manifest:
    """Read and verify a manifest. `where` names it in errors."""
    if len(data) > LARGEST_MANIFEST:
        raise DamagedCheckpointError(f"{where} is over the limit of {LARGEST_MANIFEST >> 20} MiB")
    try:
        content = json.loads(data)
        checks.readable_format(where, content["format"], FORMAT)
        if content["format"] > 1 and nests_too_deeply(content):
            raise RecursionError
        if not _matches(content.pop("checksum"), content, data):
            raise DamagedCheckpointError(f"{where} does not match its own checksum")
        del content["format"]
        content["state"] = from_plain(content["state"])
        content["files"] = {path: FileRecord(**each) for path, each in content["files"].items()}
        if missing := attrs.fields_dict(Manifest).keys() - {*content, "releases"}:
            raise KeyError(min(missing))
        manifest = Manifest(**content)
        layouts = [*manifest.objects.values(), *filter(None, [manifest.random])]
        named = {name for layout in layouts for name in files_of(layout)}
    except RecursionError:
        raise DamagedCheckpointError(f"{where} nests deeper than {DEEPEST} levels") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"{where} cannot be read: {error!r:.200}") from None
    for path in (*manifest.files, *named):
        if path not in manifest.files or not stays_inside(path):
            raise DamagedCheckpointError(f"{where} names {path!r}, which is not one of its files")
    return manifest


def stays_inside(path: str) -> bool:
    is_relative = all(part not in ("", ".", "..") for part in path.split("/"))
    return is_relative and "\\" not in path and "\0" not in path and path[1:2] != ":"
