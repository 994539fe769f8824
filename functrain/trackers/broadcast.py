"""Tells several trackers the same thing, and keeps their failures away from the run."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from attrs import evolve

from functrain.core.redaction import redact_text
from functrain.core.serialize import encode
from functrain.core.state import TrainState
from functrain.core.values import freeze
from functrain.errors import ConfigError, TrackerError
from functrain.tensors import rng
from functrain.trackers._service import Service
from functrain.trackers.mlflow import MLflow
from functrain.trackers.progress import ProgressBar
from functrain.trackers.protocol import RunInfo, Tracker
from functrain.trackers.report import Summary
from functrain.trackers.tensorboard import TensorBoard
from functrain.trackers.values import valid_run, valid_state, valid_text
from functrain.trackers.wandb import WandB

# Once started they draw no random numbers, and shielding would cost more than they do.
_OURS = frozenset({TensorBoard, ProgressBar, Summary, MLflow, WandB})


class Broadcast:
    """Silent unless `active`, which is true on the main rank. None means the default trackers.

    Once the process `is_signalled` to end, no service is waited for.
    """

    def __init__(
        self,
        trackers: Iterable[Tracker] | None,
        *,
        active: bool,
        is_signalled: Callable[[], bool] = bool,
    ) -> None:
        trackers = (TensorBoard(), ProgressBar()) if trackers is None else trackers
        if not isinstance(trackers, Iterable) or isinstance(trackers, str):
            raise ConfigError(f"trackers must be a list of trackers, got {trackers!r}")
        self._given: dict[str, Tracker] = {}
        for tracker in trackers:
            if isinstance(tracker, type) or not callable(getattr(tracker, "log", None)):
                raise ConfigError(f"a tracker is an object with log(values, step), got {tracker!r}")
            # Named by class, so that bookmarks survive adding or reordering other trackers.
            name = type(tracker).__name__
            while name in self._given:
                name += "+"
            if active:
                self._given[name] = tracker
        self._trackers: dict[str, Tracker] = {}
        self._is_signalled = is_signalled
        self._bookmarks: dict[str, Any] = {}
        self._warned: set[tuple[str, str]] = set()

    def start(self, run: RunInfo, bookmarks: Mapping[str, Any], is_parents: bool = False) -> None:
        """`is_parents` says that a fork's parent made the bookmarks."""
        # A tracker that fails to start, or is left out for one start, goes on from where it was.
        self._bookmarks, run = {} if is_parents else dict(bookmarks), valid_run(run)
        for name, tracker in self._given.items():
            mark: Any = {"parent_bookmark" if is_parents else "bookmark": bookmarks.get(name)}
            if isinstance(tracker, Service):
                tracker._is_signalled = self._is_signalled
            try:
                _call(tracker, "start", evolve(run, **mark))
            except Exception as error:
                if run.resumed_from is None or is_parents:
                    self._refuse(name, run.state, error)
                self._warn(name, "start", error)
            else:
                self._trackers[name] = tracker

    def _refuse(self, name: str, state: TrainState, error: Exception) -> None:
        problem = redact_text(f"the tracker {name} cannot start: {error!r}")
        self.close(state.stop("failed", problem), "")
        advice = "Nothing was trained. Mend that, or take it out of trackers=."
        raise TrackerError(f"{problem}. {advice}") from None  # whose text may have a secret

    def log(
        self, values: Mapping[str, Any], step: int, drawn: Mapping[str, Any] | None = None
    ) -> None:
        """`drawn` are the same values with each picture's bytes, which spares drawing it again."""
        for name, tracker in self._trackers.items():
            self._tell(
                name, "log", dict(drawn if drawn and type(tracker) in _OURS else values), step
            )

    def progress(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        for name in self._trackers:
            self._tell(name, "progress", state, metrics)

    def flush(self) -> dict[str, Any]:
        """Each tracker's bookmark."""
        for name, tracker in self._trackers.items():
            try:
                self._bookmarks[name] = encode(freeze(_call(tracker, "flush"), "its bookmark"))
            except Exception as error:
                self._bookmarks[name] = None  # an older one might have it take back too much
                self._warn(name, "flush", error)
        return dict(self._bookmarks)

    def close(self, state: TrainState, summary: str) -> None:
        for tracker in self._trackers.values():
            if isinstance(tracker, Service):
                tracker._end(state)
        for name in self._trackers:
            self._tell(name, "close", valid_state(state), valid_text(summary))

    def _tell(self, name: str, method: str, *arguments: Any) -> None:
        try:
            _call(self._trackers[name], method, *arguments)
        except Exception as error:
            self._warn(name, method, error)

    def _warn(self, name: str, method: str, error: Exception) -> None:
        if (name, method) not in self._warned:
            self._warned.add((name, method))
            message = (
                f"the tracker {name} failed in {method}(): {error!r}. The run goes on, and its "
                "folder has all that is logged."
            )
            warnings.warn(redact_text(message), stacklevel=3)


def _call(tracker: Tracker, method: str, *arguments: Any) -> Any:
    call = getattr(tracker, method, None)
    if call is None or getattr(call, "__func__", None) is getattr(Tracker, method):
        return None
    is_safe = method != "start" and type(tracker) in _OURS
    with nullcontext() if is_safe else rng.shielded(resets_devices=False):
        return call(*arguments)
