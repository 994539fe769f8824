"""A tracker that writes fitlog's records."""

import json
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functrain.core import checks
from functrain.core.monitor import Monitor
from functrain.core.state import Score, TrainState
from functrain.errors import ConfigError, MonitorError
from functrain.integrations._hosts import requires
from functrain.trackers import RunInfo
from functrain.trackers.outlet import Outlet
from functrain.trackers.values import file_name, png

with requires("fitlog", "fitlog", "requests"):
    import fitlog

__all__ = ["Fitlog"]

# Points logged after the checkpoint that a run resumes from are cut from these. Those of its own
# step, such as a test score after the end, stay unless they are logged again.
_CURVES = ("loss.log", "metric.log", "best_metric.log")


class Fitlog(Outlet):
    """Logs to a record in `log_dir`, by default `fitlog/` in the run's folder.

    Names that start with `loss_prefix` go to fitlog's loss curves and others to its metrics. Its
    table shows the whole evaluation at which `monitor` was best, so a test score appears beside
    the validation score that chose it. A run that ranks by one monitor need not name it.

    >>> trackers = [Fitlog("logs")]
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        monitor: Monitor | str | None = None,
        loss_prefix: str = "train/",
    ) -> None:
        if not isinstance(log_dir, str | os.PathLike | None):
            raise ConfigError(f"log_dir must be a path, got {log_dir!r}")
        self._log_dir = None if log_dir is None else Path(log_dir).expanduser().absolute()
        name = monitor.name if isinstance(monitor, Monitor) else monitor
        self._monitor = None if name is None else checks.text("monitor", name)
        self._loss_prefix = checks.text("loss_prefix", loss_prefix)

    def start(self, run: RunInfo) -> None:
        folder, mark = self._log_dir or run.folder.absolute() / "fitlog", run.bookmark
        folder.mkdir(parents=True, exist_ok=True)
        self._late: dict[Path, int] = {}
        self._first_step = run.state.step
        if mark and (folder / mark["record"] / "meta.log").exists():
            folder /= mark["record"]
            for name in _CURVES:
                if (folder / name).exists() and (folder / name).stat().st_size > mark[name]:
                    self._late[folder / name] = mark[name]
            self._cut()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Append to an already exist log")
            fitlog.set_log_dir(str(folder), new_log=True)
        fitlog.create_log_folder()
        self._record = Path(fitlog.get_log_folder(absolute=True) or folder)
        self._shown: Score | None = None
        if "steps" in run.limits:
            fitlog.add_progress(int(run.limits["steps"]))
        self._open(run, self, None)
        self._show_best(run.state)

    def _cut(self) -> None:
        """After each file's bookmark, keep only the last point of each name at the first step."""
        for path, size in self._late.items():
            with path.open("r+b") as file:
                file.seek(size)
                late = (e for e in file if e.startswith(b"Step:%d\t" % self._first_step))
                kept = {_name_in(line): line for line in late if line.endswith(b"\n")}
                file.seek(size)
                file.writelines(kept.values())
                file.truncate()

    # fitlog fails on a dict under current NumPy, so each value goes by itself, with a name.

    def _numbers(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            add = fitlog.add_loss if name.startswith(self._loss_prefix) else fitlog.add_metric
            add(_readable(value), step=step, name=name)
        if step == self._first_step:
            self._cut()
        else:
            self._late = {}

    def _hyperparameters(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            fitlog.add_hyper(value, name=name)

    def _text(self, name: str, text: str, step: int) -> bool:
        # The one part of a record in which fitlog leaves hyphens and line ends alone.
        fitlog.add_to_line(f"step {step}, {name}: {text}")
        return True

    def _figure(self, name: str, figure: Any, step: int) -> bool:
        file = file_name(name, step, "png")
        (self._record / file).write_bytes(png(figure))
        return self._text(name, f"see {file}", step)

    def progress(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        self._show_best(state)

    def _show_best(self, state: TrainState) -> None:
        best = state.best.get(self._monitor or min(state.best, default=""))
        if best is None or (self._shown and self._shown.evaluation == best.evaluation):
            return
        self._shown = best
        for name, value in {**best.metrics, "step": best.step, "epoch": best.epoch}.items():
            fitlog.add_best_metric(_readable(value), name=name)

    def flush(self) -> Any:
        self._late = {}
        sizes = {name: (self._record / name).stat().st_size for name in _CURVES}
        return {"record": self._record.name, **sizes}

    def close(self, state: TrainState, summary: str) -> None:
        self._show_best(state)
        if state.stopped:
            fitlog.add_other(state.stopped.reason, name="stop_reason")
            fitlog.add_other(state.stopped.message, name="stop_message")
        self._text("summary", summary, state.step)
        fitlog.finish(0 if state.healthy else 1)
        if state.best and self._monitor is not None and self._monitor not in state.best:
            raise MonitorError(
                f"this run does not rank by {self._monitor!r}, so fitlog has no best scores. "
                + checks.alternatives(self._monitor, state.best)
            )


def _name_in(line: bytes) -> str:
    point = json.loads(line.partition(b"\t")[2])
    return str(*point.get("loss", point.get("metric", ())))


def _readable(value: float) -> float | str:
    """fitlog rewrites -Infinity as _Infinity, and then cannot read its own file."""
    return "minus infinity" if value == -math.inf else value
