"""What a fork knows of the run that it came from."""

import json

from attrs import asdict, frozen

from functrain.core.redaction import redact_url
from functrain.errors import RunFolderError

FILE_NAME = "parent.json"


@frozen
class Parent:
    """The parent's `folder` or URL, and the `checkpoint` and `step` at which the fork began.

    `asked` is the call that made it, and `mark` is in the lineage of this fork alone. `segment` is
    the parent's latest at the time, which tells it from a later run in its folder. `monitor`
    chose its best, if one did. It `lacks` the checkpoints that the parent had deleted by then.
    """

    folder: str
    checkpoint: str
    step: int
    asked: tuple[str, str] = ("", "")
    mark: str = ""
    segment: str = ""
    monitor: str | None = None
    lacks: tuple[str, ...] | None = None

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, where: object) -> "Parent":
        try:
            found = json.loads(data)
            given, at = map(redact_url, found.get("asked", ("", "")))  # which was not always done
            place = redact_url(found["folder"]), str(found["checkpoint"]), int(found["step"])
            marks = str(found.get("mark", "")), str(found.get("segment", ""))
            lacks = None if found.get("lacks") is None else tuple(map(str, found["lacks"]))
            return cls(*place, (given, at), *marks, found.get("monitor"), lacks)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise RunFolderError(
                f"{where} should say what this run was forked from, and cannot be read: "
                f"{error!r:.200}. Restore it from a copy, or delete it."
            ) from None
