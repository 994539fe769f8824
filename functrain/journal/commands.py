"""Commands for a live run: small JSON files in its folder's `commands/`.

The run carries one out, commits a checkpoint that has its id, and only then answers and deletes it.
A run that resumes answers those whose ids its checkpoint has, and carries out the others.
"""

import json
import os
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from functrain import files
from functrain.core import checks
from functrain.core.events import Told
from functrain.errors import CommandError, ConfigError, RunFolderError
from functrain.journal.format import FILE_NAME as JOURNAL
from functrain.journal.reader import Backwards

_FOLDER, _ANSWERS = "commands", "answers"
_NAME = re.compile(r"[\w-]{1,80}\.json")
_LARGEST = 1000
_POLL_SECONDS = 0.05

#: A command's id, and its event or else what is wrong with it.
Command = tuple[str, Told | str]


class Mailbox:
    """The run's end of it, on the main rank. `done` has the step of each that it has carried out.

    Nothing in here raises, since no command may end a run.
    """

    def __init__(self, folder: Path, done: Mapping[str, int]) -> None:
        self._folder = folder / _FOLDER
        self._taken = set(done)
        self.done = dict(done)
        for each, step in done.items():
            self.answer(each, {"step": step})

    def take(self) -> list[Command]:
        """The commands that have come since the last call, oldest first."""
        try:
            names = sorted(filter(_NAME.fullmatch, files.names_in(self._folder)))
        except OSError:
            return []
        new = [name.removesuffix(".json") for name in names]
        new = [each for each in new if each not in self._taken]
        self._taken.update(new)
        return [(each, self._read(each)) for each in new]

    def _read(self, identity: str) -> Told | str:
        path = self._folder / f"{identity}.json"
        try:
            if not path.is_file() or path.stat().st_size > _LARGEST:
                return f"a command is a file of {_LARGEST} bytes at most"
            return Told(**json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError, OverflowError, RecursionError) as error:
            return f"this is not a command: {error}"

    def answer(self, identity: str, answer: Mapping[str, Any]) -> None:
        command = self._folder / f"{identity}.json"
        with suppress(OSError):  # then its id stays in `done`, and in every checkpoint
            if command.exists():
                _write(self._folder / _ANSWERS / command.name, answer, durable=False)
                command.unlink()
                files.sync_folder(self._folder)  # or it could come back, once its id is forgotten
            self.done.pop(identity, None)


def _write(path: Path, content: Mapping[str, Any], *, durable: bool) -> None:
    with files.replacing(path, durable=durable) as file:
        file.write(json.dumps(content).encode())


def tell(
    folder: str | os.PathLike[str], command: str, value: float | None = None, *, wait: float = 10.0
) -> int | None:
    """Give a run a command, and return the step at which it was carried out.

    If the run has not answered in time, this returns None, and the command waits for the run's
    next step, even if that comes after a restart. If the run refuses, this raises `CommandError`.

    Args:
        folder: The folder that the runner was given.
        command: "save", "evaluate", "pause", "finish" or "scale-rate".
        value: For "scale-rate", the factor.
        wait: How many seconds to wait for the answer.
    """
    told, deadline = Told(command, value), time.monotonic() + checks.number("wait", wait, minimum=0)
    if not isinstance(folder, str | os.PathLike):
        raise ConfigError(f"folder must be a local path, got {folder!r:.80}")
    root = Path(folder).expanduser()
    if not (root / JOURNAL).is_file():
        raise RunFolderError(
            f"{folder} has no {JOURNAL}, so no run has started there. Give the folder that the "
            "Runner was given, and not its storage."
        )
    if (final := Backwards.in_folder(root).final_state()) and final.stopped and final.healthy:
        raise CommandError(f"the run ended at step {final.step}: {final.stopped.message}")
    name = f"{time.time_ns():020d}-{secrets.token_hex(4)}.json"
    try:
        _write(root / _FOLDER / name, {"command": told.command, "value": told.value}, durable=True)
    except OSError as error:
        raise RunFolderError(f"cannot leave a command in {folder}: {error}") from error
    reply = root / _FOLDER / _ANSWERS / name
    while name not in files.names_in(reply.parent):
        if time.monotonic() >= deadline:
            return None
        time.sleep(_POLL_SECONDS)
    answer = json.loads(reply.read_bytes())
    with suppress(OSError):
        reply.unlink()
    if "refused" in answer:
        raise CommandError(f"the run refuses {command}: {answer['refused']}")
    return int(answer["step"])
