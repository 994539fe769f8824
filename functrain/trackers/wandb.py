"""Weights & Biases."""

import html
import io
import json
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from functrain.core import checks
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.trackers import wandb_private
from functrain.trackers._service import Service
from functrain.trackers.backlog import Position
from functrain.trackers.connection import POSITION, Connection, Row, outcome, was_interrupted
from functrain.trackers.follower import Bookmark, Connect
from functrain.trackers.media import content
from functrain.trackers.protocol import Histogram, RunInfo
from functrain.trackers.values import as_numbers, valid_text

# W&B's own step cannot go back, as a resume must. Lightning and our readers know this name too.
_STEP = "trainer/global_step"
_OURS = ("id", "resume", "resume_from", "fork_from", "reinit")
_KILLED = 255  # the exit code that W&B gives to Ctrl-C
_DELETED = "previously created and deleted"
_HELPER_SECONDS = 1.0


class WandB(Service):
    """Logs to one run in Weights & Biases, which a resume continues. It needs the extra `wandb`.

    The run gets the runner's `config`, every log, the best scores and the reason why it stopped.
    It follows the run's folder on a thread, and catches up after an outage.

    Args:
        project: The W&B project. By default W&B chooses, as from `WANDB_PROJECT`.
        name: What W&B calls a new run. By default it is the name of the run's folder.
        options: Passed to `wandb.init`, such as `entity`, `tags` or `mode="offline"`. W&B's files
            go in the run's folder, unless `dir` or `WANDB_DIR` says otherwise.

    >>> trackers = [WandB("digits", tags=["baseline"])]
    """

    _seconds = 0.5

    def __init__(
        self, project: str | None = None, *, name: str | None = None, **options: Any
    ) -> None:
        super().__init__("wandb", (options.get("entity"), project))
        if "config" in options:
            raise ConfigError("WandB records the runner's config, so pass config= to the runner")
        if taken := [key for key in _OURS if key in options]:
            raise ConfigError(
                f"WandB takes no {taken[0]}=, since the run's folder says which W&B run to "
                "continue. For a new one, choose another folder or pass fresh=True to the runner."
            )
        self._project = None if project is None else checks.text("project", project)
        self._name = None if name is None else checks.text("name", name)
        self._options = options

    @property
    def run(self) -> Any:
        """W&B's own object, on the main rank from the start on. It waits for the first answer."""
        connection = self._connection()
        return connection.run if isinstance(connection, _Run) else None

    def _connector(self, run: RunInfo, parent: Mapping[str, Any], left: Bookmark) -> Connect:
        import wandb

        folder = run.folder.absolute()
        # A sweep's trial has opened its run to read its parameters, and may have no other.
        trial: Any = wandb.run if wandb.run is not None and wandb.run.sweep_id else None
        options = {"dir": os.environ.get("WANDB_DIR", folder), **self._options}
        name = valid_text(self._name or os.environ.get("WANDB_NAME", folder.name))
        # Left to choose, W&B would take a WANDB_RUN_ID that is the parent's, or a deleted run's.
        is_id_free = not parent

        def connect(last: Bookmark) -> Connection | None:
            nonlocal is_id_free
            config = {**run.config, **({"forked_from": parent} if parent and not last else {})}
            if trial is not None:
                if trial.id == parent.get("run_id"):
                    raise ConfigError(f"a fork must not write to its parent's run {trial.id}")
                trial.config.update(
                    {k: each for k, each in config.items() if k not in trial.config}
                )
                return _Run(trial, folder, is_ours=False)
            try:
                opened = wandb.init(
                    project=self._project,
                    name=None if last else name,  # it may have been renamed since
                    id=last.get("id") or (None if is_id_free else secrets.token_hex(6)),
                    resume="allow" if last else None,
                    reinit="create_new",
                    config=config,
                    **options,
                )
            except Exception as error:
                _forget_a_dead_helper(0)
                if not last or _DELETED not in str(error):
                    raise
                is_id_free = False
                return None
            return _Run(opened, folder, is_ours=True)

        return connect


class _Run(Connection):
    """Each row has the position that it brings the run to."""

    def __init__(self, run: Any, folder: Path, *, is_ours: bool) -> None:
        self.run, self._folder, self._is_ours = run, folder, is_ours
        file = os.path.relpath(run.settings.sync_file, folder)
        self.address = {"id": run.id, "offline": run.offline, "file": file}
        self._uploaded = 0

    def arrived(self, last: Mapping[str, Any]) -> Position | int | None:
        run, excess = self.run, 0
        is_online = not (last["offline"] or run.offline or run.disabled)
        if is_online or last["file"] == self.address["file"]:
            rows, text = run.step, run.summary.get(POSITION)
            excess = max(0, run.summary.get("_step", 0) + 1 - rows)  # it may be uploaded first
        elif (file := self._folder / last["file"]).exists():
            text = wandb_private.last_value(file, POSITION)
            rows = 0 if text else wandb_private.rows_in(file)
        else:
            return None
        if not text:
            return int(rows)
        position: dict[str, int | None] = json.loads(text)
        segment, count = position.popitem()
        return {**position, segment: count and max(0, count - excess)}

    def prepare(self, position: Position, warn: Callable[[str], None]) -> None:
        self._warn, self._refused = warn, False
        for name in (_STEP, POSITION):
            self.run.define_metric(name, hidden=True)
        self.run.define_metric("*", step_metric=_STEP)
        if position:
            ended = {"stop/reason": None, "stop/message": None}
            self.run.summary.update({**ended, POSITION: json.dumps(position)})

    def send(self, rows: Sequence[Row]) -> None:
        for row in rows:
            place = {_STEP: row.step, POSITION: json.dumps(row.position)}
            try:
                self.run.log({n: _media(content(v)) for n, v in row.values.items()} | place)
            except Exception as error:
                # If the fault is not the row's own, this fails too.
                self.run.log(as_numbers(row.values) | place)
                if not self._refused:
                    self._refused = True
                    self._warn(f"refuses a file, which stays in the run's folder: {error!r}")

    def show(self, best: Mapping[str, float], step: int) -> None:
        self.run.summary.update({valid_text(name): each for name, each in best.items()})

    def finish(self, state: TrainState) -> bool:
        self.run.summary.update(outcome(state))
        if self._is_ours:
            code = 0 if state.healthy else _KILLED if was_interrupted(state) else 1
            self.run.finish(exit_code=code)
        return self._is_ours and not self.run.disabled

    def drop(self) -> None:
        if self._is_ours and not _forget_a_dead_helper(_HELPER_SECONDS):
            self.run.finish(exit_code=1)  # or its id would still be in use

    def uploaded(self) -> int:
        with suppress(Exception):  # the run is finished, or the helper does not answer
            self._uploaded = wandb_private.uploaded_bytes(self.run, _HELPER_SECONDS)
        return self._uploaded

    def abandon(self) -> None:
        if self._is_ours:
            wandb_private.do_not_wait_at_exit()


def _forget_a_dead_helper(seconds: float) -> bool:
    """A SIGTERM to every process of a job ends it. The next `wandb.init` then starts another."""
    import wandb

    if is_dead := wandb_private.await_helpers_death(seconds):
        with suppress(Exception, SystemExit):
            wandb.teardown()
    return is_dead


def _media(value: Any) -> Any:
    import numpy as np
    import wandb

    if isinstance(value, str):
        text = html.escape(valid_text(value))
        return wandb.Html(f"<pre>{text}</pre>")
    if isinstance(value, bytes):
        from PIL import Image

        return wandb.Image(Image.open(io.BytesIO(value)))
    if isinstance(value, Histogram):
        edges = np.linspace(value.low, value.high, len(value.counts) + 1)
        return wandb.Histogram(np_histogram=(np.array(value.counts), edges))
    return value
