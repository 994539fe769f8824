"""MLflow.

Numbers are sent in batches from the training thread. A thread of their own would move Python's
random stream whenever a request was tried again, and a resume would no longer be exact.
"""

import io
import os
import re
import warnings
from collections.abc import Mapping
from time import monotonic, time
from typing import Any

import xxhash

from functrain.core import checks
from functrain.core.config import plain_config
from functrain.core.redaction import redact_text
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.trackers.outbox import Row
from functrain.trackers.protocol import RunInfo
from functrain.trackers.remote import Remote, outcome, parentage, parents_id
from functrain.trackers.values import as_numbers, file_name, flat_config

_SEND_SECONDS = 5.0
# After a request that failed, the run trains for this many times as long before it tries again.
_PATIENCE = 10
_ROWS_TAG = "functrain/rows"
_LONGEST_NAME, _LONGEST_VALUE = 200, 6000


class MLflow(Remote):
    """Logs to one run in MLflow, which a resume continues. It needs the extra `mlflow`.

    The run gets the runner's `config` as parameters, every log, the best scores and its status.
    From the start on, the main rank has `client`, an `MlflowClient`, and the `run_id` to use it on.

    Args:
        experiment: The experiment's name. It is made if there is none. By default it is the one in
            `MLFLOW_EXPERIMENT_NAME` or `MLFLOW_EXPERIMENT_ID`, or else MLflow's "Default".
        name: What MLflow calls a new run. By default it is the name of the run's folder.
        tracking_uri: A server's URL, or a store such as "sqlite:///mlflow.db". By default MLflow
            chooses, as from `MLFLOW_TRACKING_URI`.
        tags: Names and values to put on the run.

    >>> trackers = [MLflow("digits", tracking_uri="sqlite:///mlflow.db")]
    """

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
        self.client: Any = None
        self.run_id: str | None = None

    def _open(self, run: RunInfo, wanted: str | None, last: Mapping[str, Any]) -> dict[str, Any]:
        from mlflow import MlflowClient

        self.client = MlflowClient(self._uri)
        found = self._find(wanted)
        if wanted and found is None:
            warnings.warn(f"MLflow no longer has the run {wanted}, so this makes one", stacklevel=2)
        if found is None:
            left = self._find(last.get("id"))
            if left is not None and left.info.status == "RUNNING":
                self.client.set_terminated(left.info.run_id, "KILLED")  # nothing will resume it
            found = self._create(run)
        self.run_id, tags = found.info.run_id, found.data.tags
        self.client.update_run(self.run_id, status="RUNNING")
        for name in {"stop/reason", "stop/message"} & tags.keys():
            self.client.delete_tag(self.run_id, name)
        self._set_tags(self._tags | self._record_config(run, found.data.params, tags))
        self._rows = self._rows_there = int(tags.get(_ROWS_TAG, 0))
        self._waiting: list[Any] = []
        self._send_at, self._is_failing = 0.0, False
        self._warned: set[str] = set()
        return {"id": self.run_id}

    def _find(self, run_id: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            found = self.client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found if found and found.info.lifecycle_stage == "active" else None

    def _create(self, run: RunInfo) -> Any:
        from mlflow.tracking.context.registry import resolve_tags

        tags = {f"forked_from/{key}": str(each) for key, each in parentage(run).items()}
        if parent := parents_id(run):
            tags["mlflow.parentRunId"] = parent  # which nests it in MLflow's list
        name = self._name or run.folder.absolute().name
        return self.client.create_run(self._experiment_id(), tags=resolve_tags(tags), run_name=name)

    def _experiment_id(self) -> Any:
        from mlflow.exceptions import MlflowException

        if not (name := self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if (found := self.client.get_experiment_by_name(name)) is None:
            try:
                return self.client.create_experiment(name)
            except MlflowException:  # the jobs of a sweep all try at once
                if (found := self.client.get_experiment_by_name(name)) is None:
                    raise
        return found.experiment_id

    def _record_config(
        self, run: RunInfo, old: Mapping[str, str], tags: Mapping[str, str]
    ) -> dict[str, str]:
        """MLflow refuses to change a parameter, so return a tag for each that has a new value."""
        from mlflow.entities import Param

        config = {allowed(key): _text(each) for key, each in flat_config(run.config).items()}
        new = [Param(key, each) for key, each in config.items() if key not in old]
        self.client.log_batch(self.run_id, params=new, synchronous=True)
        changed = {f"changed/{key}": (old[key], config[key]) for key in config.keys() & old.keys()}
        return {tag: now for tag, (first, now) in changed.items() if tags.get(tag, first) != now}

    def _set_tags(self, tags: Mapping[str, Any]) -> None:
        from mlflow.entities import RunTag

        each = [RunTag(allowed(key), _text(value)) for key, value in tags.items()]
        self.client.log_batch(self.run_id, tags=each, synchronous=True)

    def _arrived(self, last: Mapping[str, Any]) -> int:
        return self._rows_there

    def _next_index(self) -> int:
        return self._rows

    def _send(self, row: Row) -> None:
        self._rows += 1
        self._add(as_numbers(row.values), row.step, row.time)
        for name, value in row.values.items():
            if isinstance(value, str | bytes):
                self._send_file(name, value, row.step)
                if not self._is_failing:
                    self._send_at = 0.0  # to note that it has come, or a resume sends it again
        self._send_if_due()

    def _add(self, numbers: Mapping[str, float], step: int, when: float) -> None:
        from mlflow.entities import Metric

        # With the time that it first had, a point that is sent again is not stored again.
        self._waiting += [Metric(allowed(n), v, int(when * 1000), step) for n, v in numbers.items()]

    def _send_file(self, name: str, value: str | bytes, step: int) -> None:
        from PIL import Image

        try:
            if isinstance(value, str):
                text = value.encode(errors="replace").decode()
                self.client.log_text(self.run_id, text, "text/" + file_name(name, step, "txt"))
            else:
                image, key = Image.open(io.BytesIO(value)), allowed(name, ascii_only=True)
                self.client.log_image(self.run_id, image, key=key, step=step, synchronous=True)
        except Exception as error:  # files go to another store, which must not cost the numbers
            self._warn("files", f"MLflow could not store {name!r}, and the run goes on: {error!r}")

    def _send_if_due(self) -> None:
        if (self._waiting or self._rows > self._rows_there) and monotonic() >= self._send_at:
            self._send_waiting()

    def _send_waiting(self) -> None:
        started = monotonic()
        try:
            self.client.log_batch(self.run_id, metrics=self._waiting, synchronous=True)
            self._waiting = []
            if self._rows > self._rows_there:
                self._set_tags({_ROWS_TAG: self._rows})
            self._rows_there, self._is_failing = self._rows, False
        except Exception as error:
            self._is_failing = True
            self._warn("numbers", f"MLflow took no numbers, so they are kept for later: {error!r}")
        now = monotonic()
        self._send_at = now + max(_SEND_SECONDS, _PATIENCE * (now - started))

    def _warn(self, about: str, message: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            warnings.warn(redact_text(message), stacklevel=2)

    def _show(self, best: Mapping[str, float], step: int) -> None:
        self._add(best, step, time())

    def progress(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        super().progress(state, metrics)
        self._send_if_due()

    def flush(self) -> Any:
        # The run may resume on another machine, which would not have the outbox.
        if self._outbox is not None and not self._is_failing:
            self._send_waiting()
        return super().flush()

    def _finish(self, state: TrainState) -> bool:
        self._send_waiting()
        if self._is_failing:
            self._warn("end", "MLflow lacks this run's last numbers. A resume will send them.")
        self._set_tags(outcome(state))
        is_interrupted = state.stopped and state.stopped.reason == "interrupted"
        status = "FINISHED" if state.healthy else "KILLED" if is_interrupted else "FAILED"
        self.client.set_terminated(self.run_id, status)
        return not self._is_failing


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
    text = str(value).encode(errors="replace").decode()
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
