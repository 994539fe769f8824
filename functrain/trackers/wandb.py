"""Weights & Biases."""

import html
import io
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functrain.core import checks
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.trackers.outbox import Row
from functrain.trackers.protocol import Histogram, RunInfo
from functrain.trackers.remote import Remote, outcome, parentage
from functrain.trackers.wandb_private import rows_in

# W&B's own step cannot go back, as a resume must. Lightning and our readers know this name too.
_STEP = "trainer/global_step"
_OURS = ("id", "resume", "resume_from", "fork_from", "reinit")
_KILLED = 255  # the exit code that W&B gives to Ctrl-C


class WandB(Remote):
    """Logs to one run in Weights & Biases, which a resume continues. It needs the extra `wandb`.

    The run gets the runner's `config`, every log, the best scores and the reason why it stopped.
    From the start on, `run` is W&B's own object for it on the main rank, and None on the others.

    Args:
        project: The W&B project. By default W&B chooses, as from `WANDB_PROJECT`.
        name: What W&B calls a new run. By default it is the name of the run's folder.
        options: Passed to `wandb.init`, such as `entity`, `tags` or `mode="offline"`. W&B's files
            go in the run's folder, unless `dir` or `WANDB_DIR` says otherwise.

    >>> trackers = [WandB("digits", tags=["baseline"])]
    """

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
        self.run: Any = None

    def _open(self, run: RunInfo, wanted: str | None, last: Mapping[str, Any]) -> dict[str, Any]:
        import wandb

        self._folder = run.folder.absolute()
        config = dict(run.config)
        if run.forked_from and not wanted:
            config["forked_from"] = parentage(run)
        # A sweep's trial has opened its run to read its parameters, and may have no other.
        self._is_ours = wandb.run is None or not wandb.run.sweep_id
        if self._is_ours:
            options = {"dir": os.environ.get("WANDB_DIR", self._folder), **self._options}
            name = self._name or os.environ.get("WANDB_NAME", self._folder.name)
            self.run = wandb.init(
                project=self._project,
                name=None if wanted else name,  # it may have been renamed since
                # Left to choose, W&B would give a fork the WANDB_RUN_ID that its parent had.
                id=wanted or (secrets.token_hex(6) if run.forked_from else None),
                resume="allow" if wanted else None,
                reinit="create_new",
                config=config,
                **options,
            )
        else:
            self.run = wandb.run
            new = {key: each for key, each in config.items() if key not in self.run.config}
            self.run.config.update(new)
        self.run.define_metric(_STEP, hidden=True)
        self.run.define_metric("*", step_metric=_STEP)
        if wanted:
            self.run.summary.update({"stop/reason": None, "stop/message": None})
        file = os.path.relpath(self.run.settings.sync_file, self._folder)
        return {"id": self.run.id, "offline": self.run.offline, "file": file}

    def _arrived(self, last: Mapping[str, Any]) -> int | None:
        if not (last["offline"] or self.run.offline or self.run.disabled):
            return self._next_index()  # the server has said where its rows end
        file = Path(self._folder, last["file"])
        return rows_in(file) if file.exists() else None

    def _next_index(self) -> int:
        return int(self.run.step)  # asked each time, since the user may log to the run too

    def _send(self, row: Row) -> None:
        self.run.log({**{name: _media(each) for name, each in row.values.items()}, _STEP: row.step})

    def _show(self, best: Mapping[str, float], step: int) -> None:
        self.run.summary.update(dict(best))

    def _finish(self, state: TrainState) -> bool:
        self.run.summary.update(outcome(state))
        if self._is_ours:
            is_interrupted = state.stopped and state.stopped.reason == "interrupted"
            self.run.finish(exit_code=0 if state.healthy else _KILLED if is_interrupted else 1)
        return self._is_ours


def _media(value: Any) -> Any:
    import numpy as np
    import wandb

    if isinstance(value, str):
        text = html.escape(value.encode(errors="replace").decode())
        return wandb.Html(f"<pre>{text}</pre>")
    if isinstance(value, bytes):
        from PIL import Image

        return wandb.Image(Image.open(io.BytesIO(value)))
    if isinstance(value, Histogram):
        edges = np.linspace(value.low, value.high, len(value.counts) + 1)
        return wandb.Histogram(np_histogram=(np.array(value.counts), edges))
    return value
