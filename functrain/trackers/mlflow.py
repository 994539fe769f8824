"""MLflow."""

import io
import json
import math
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic, time
from typing import Any

import xxhash

from functrain.core import checks
from functrain.core.config import plain_config
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.trackers._service import Service
from functrain.trackers.backlog import Position, is_timing
from functrain.trackers.connection import POSITION, Connection, Row, outcome, was_interrupted
from functrain.trackers.follower import Bookmark, Connect
from functrain.trackers.media import content
from functrain.trackers.protocol import Histogram, RunInfo
from functrain.trackers.values import as_numbers, file_name, flat_config, valid_text

# After files were refused, numbers have the thread to themselves for this many times as long.
_PATIENCE = 10
_OUTBOX_ROWS = "functrain/rows"
# The highest step of any point that may have arrived without a position that covers it.
_UNSURE_UNTIL = "functrain/unsure_until"
_LONGEST_NAME, _LONGEST_VALUE = 200, 6000
_IN_ONE_REQUEST = 900  # MLflow's client splits what has over 1,000 metrics and tags


class MLflow(Service):
    """Logs to one run in MLflow, which a resume continues. It needs the extra `mlflow`.

    The run gets the runner's `config` as parameters, every log, the best scores and its status.
    It follows the run's folder on a thread, and catches up after an outage.

    Args:
        experiment: The experiment's name. It is made if there is none. By default it is the one in
            `MLFLOW_EXPERIMENT_NAME` or `MLFLOW_EXPERIMENT_ID`, or else MLflow's "Default".
        name: What MLflow calls a new run. By default it is the name of the run's folder.
        tracking_uri: A server's URL, or a store such as "sqlite:///mlflow.db". By default MLflow
            chooses, as from `MLFLOW_TRACKING_URI`.
        tags: Names and values to put on the run.

    >>> trackers = [MLflow("digits", tracking_uri="sqlite:///mlflow.db")]
    """

    _seconds = 5.0

    def __init__(
        self,
        experiment: str | None = None,
        *,
        name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__("mlflow", (tracking_uri, experiment))
        if not isinstance(tags, Mapping | None):
            raise ConfigError(f"tags must be a dict of names and values, got {tags!r:.80}")
        self._experiment = None if experiment is None else checks.text("experiment", experiment)
        self._name = None if name is None else checks.text("name", name)
        self._uri = None if tracking_uri is None else checks.text("tracking_uri", tracking_uri)
        self._tags = flat_config(plain_config(tags))
        self._client: Any = None

    @property
    def client(self) -> Any:
        """An `MlflowClient`, on the main rank from the start on. It waits for the first answer."""
        self._connection()
        return self._client

    @property
    def run_id(self) -> str | None:
        """The run to use `client` on."""
        self._connection()
        bookmark = self._follower and self._follower.bookmark
        return bookmark["id"] if bookmark else None

    def _connector(self, run: RunInfo, parent: Mapping[str, Any], left: Bookmark) -> Connect:
        from mlflow import MlflowClient
        from mlflow.tracking.context.registry import resolve_tags

        tags = {f"forked_from/{key}": _text(each) for key, each in parent.items()}
        if "run_id" in parent:
            tags["mlflow.parentRunId"] = parent["run_id"]  # which nests it in MLflow's list
        name, self._client = valid_text(self._name or run.folder.absolute().name), None

        def connect(last: Bookmark) -> Connection | None:
            client = self._client = self._client or MlflowClient(self._uri)
            if last:
                found = _find(client, last["id"])
                return found and _Run(client, found, run.config, self._tags)
            if left and (old := _find(client, left["id"])) and old.info.status == "RUNNING":
                client.set_terminated(left["id"], "KILLED")
            experiment = self._experiment_id(client)
            made = client.create_run(experiment, tags=resolve_tags(tags), run_name=name)
            return _Run(client, made, run.config, self._tags)

        return connect

    def _experiment_id(self, client: Any) -> Any:
        from mlflow.exceptions import MlflowException

        if not (name := self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if (found := client.get_experiment_by_name(name)) is None:
            try:
                return client.create_experiment(name)
            except MlflowException:  # the jobs of a sweep all try at once
                if (found := client.get_experiment_by_name(name)) is None:
                    raise
        return found.experiment_id


def _find(client: Any, run_id: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        found = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return found if found.info.lifecycle_stage == "active" else None


class _Run(Connection):
    """MLflow stores points and tags apart, even of one request, so a kill can part them.

    So `_UNSURE_UNTIL` is raised before points are sent, and put back along with their position.
    A later connection sends a point up to that step only if the run's history lacks it.
    A request that lands late does no harm: the same point with the same time is stored once.
    """

    def __init__(
        self, client: Any, found: Any, config: Mapping[str, Any], tags: Mapping[str, Any]
    ) -> None:
        self._client, self._id, self._data = client, found.info.run_id, found.data
        self._config, self._tags = config, tags
        self.address = {"id": self._id}
        # The files still to be sent, each with the position before its row.
        self._files: deque[tuple[Position, str, Any, int]] = deque()
        self._files_wait_until, self._uploaded = 0.0, 0
        self._was_unsure_until = self._unsure_until = int(self._data.tags.get(_UNSURE_UNTIL, -1))
        self._histories: dict[str, dict[int, float]] = {}

    def arrived(self, last: Mapping[str, Any]) -> Position | int:
        if POSITION not in (tags := self._data.tags):
            return int(tags.get(_OUTBOX_ROWS, 0))
        position: Position = json.loads(tags[POSITION])
        return position

    def prepare(self, position: Position, warn: Callable[[str], None]) -> None:
        from mlflow.entities import Param

        self._position, self._warn = position, warn
        old, tags = self._data.params, self._data.tags
        self._client.update_run(self._id, status="RUNNING")
        for name in {"stop/reason", "stop/message"} & tags.keys():
            self._client.delete_tag(self._id, name)
        config = {allowed(key): _text(each) for key, each in flat_config(self._config).items()}
        # MLflow refuses to change a parameter, so a new value goes in a tag.
        both = {f"changed/{key}": (old[key], config[key]) for key in config.keys() & old.keys()}
        changed = {tag: now for tag, (first, now) in both.items() if tags.get(tag, first) != now}
        new = [Param(key, each) for key, each in config.items() if key not in old]
        self._log({**self._tags, **changed}, params=new)

    def _log(self, tags: Mapping[str, Any], **more: Any) -> None:
        from mlflow.entities import RunTag

        each = [RunTag(allowed(key), _text(value)) for key, value in tags.items()]
        self._client.log_batch(self._id, tags=each, synchronous=True, **more)

    def send(self, rows: Sequence[Row]) -> None:
        metrics = []
        for row in rows:
            metrics += _metrics(as_numbers(row.values), row.step, row.time)
            others = (
                e for e in row.values.items() if not isinstance(e[1], float | int | Histogram)
            )
            self._files += ((self._position, *each, row.step) for each in others)
            self._position = row.position
        if monotonic() >= self._files_wait_until:
            self._send_files()
        metrics = [each for each in metrics if not self._is_there(each)]
        if (highest := max((each.step for each in metrics), default=-1)) > self._unsure_until:
            self._unsure_until = highest
            self._log({_UNSURE_UNTIL: highest})
        # The position goes with the last ones, so that it is never ahead of the points.
        if earlier := metrics[:-_IN_ONE_REQUEST]:
            self._log({}, metrics=earlier)
        self._log(self._reached(), metrics=metrics[-_IN_ONE_REQUEST:])

    def _is_there(self, metric: Any) -> bool:
        """Whether it is the newest point of its step, left by a connection that was cut short."""
        if metric.step > self._was_unsure_until:
            return False
        if metric.key not in self._histories:
            points = self._client.get_metric_history(self._id, metric.key)
            in_order = sorted(points, key=lambda each: each.timestamp)
            self._histories[metric.key] = {each.step: each.value for each in in_order}
        if (there := self._histories[metric.key].pop(metric.step, None)) is None:
            return False
        return is_timing(metric.key) or _as_stored(there) == _as_stored(metric.value)

    def _reached(self) -> dict[str, Any]:
        """A file that waits holds the position back, behind numbers that have been sent."""
        if not self._files:
            self._unsure_until = self._was_unsure_until
        position = self._files[0][0] if self._files else self._position
        return {POSITION: json.dumps(position), _UNSURE_UNTIL: self._unsure_until}

    def _send_files(self) -> None:
        """They go to another store, whose failure must not hold up the numbers."""
        began = monotonic()
        try:
            while self._files:
                _, name, value, step = self._files[0]
                began = monotonic()
                self._send_file(name, content(value), step)
                self._files.popleft()
                self._uploaded += 1
        except Exception as error:
            if not self._files_wait_until:
                self._warn(f"cannot store files, and will catch up from the folder: {error!r}")
            self._files_wait_until = (now := monotonic()) + _PATIENCE * (now - began)

    def _send_file(self, name: str, value: str | bytes | None, step: int) -> None:
        from PIL import Image

        if isinstance(value, str):
            path = "text/" + file_name(name, step, "txt")
            self._client.log_text(self._id, valid_text(value), path)
        elif value is not None:
            image, key = Image.open(io.BytesIO(value)), allowed(name, ascii_only=True)
            self._client.log_image(self._id, image, key=key, step=step, synchronous=True)

    def show(self, best: Mapping[str, float], step: int) -> None:
        self._log({}, metrics=_metrics(best, step, time()))

    def finish(self, state: TrainState) -> bool:
        self._send_files()
        self._log({**outcome(state), **self._reached()})
        status = "FINISHED" if state.healthy else "KILLED" if was_interrupted(state) else "FAILED"
        self._client.set_terminated(self._id, status)
        if self._files:
            raise OSError(f"its store of files has not taken {len(self._files)} of them")
        return True

    def uploaded(self) -> int:
        return self._uploaded


def _metrics(numbers: Mapping[str, float], step: int, when: float) -> list[Any]:
    from mlflow.entities import Metric

    return [Metric(allowed(name), each, int(when * 1000), step) for name, each in numbers.items()]


def _as_stored(value: float) -> float | None:
    """To compare by. MLflow's databases have no infinity."""
    return None if math.isnan(value) else max(-sys.float_info.max, min(value, sys.float_info.max))


def allowed(name: str, *, ascii_only: bool = False) -> str:
    """A name that MLflow takes, with odd characters spelled out: `acc@1` is `acc_at_1`.

    It refuses a whole batch for one odd character, or for a name that is odd as a path.
    """

    def spelled(match: re.Match[str]) -> str:
        return "".join("_at_" if each == "@" else f"_x{ord(each):x}_" for each in match[0])

    odd = r"[^\w./ -]|^/|/(?=/|$)|^\.\.|(?<![^/])\.\.?(?=/|$)"
    name = re.sub(odd, spelled, name, flags=re.ASCII if ascii_only else 0) or "_"
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}-{xxhash.xxh32_hexdigest(name.encode())}"


def _text(value: object) -> str:
    text = valid_text(str(value))
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
