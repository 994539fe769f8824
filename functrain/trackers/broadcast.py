"""Tells several trackers the same thing, and keeps their failures away from the run."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from attrs import evolve

from functrain.core.redaction import redact_text
from functrain.core.serialize import encode
from functrain.core.state import TrainState
from functrain.core.values import freeze
from functrain.errors import ConfigError
from functrain.tensors import rng
from functrain.trackers.order import InOrder
from functrain.trackers.progress import ProgressBar
from functrain.trackers.protocol import RunInfo, Tracker
from functrain.trackers.tensorboard import TensorBoard


class Broadcast:
    """Silent unless `active`, which is true on the main rank. None means the default trackers."""

    def __init__(self, trackers: Iterable[Tracker] | None, *, active: bool) -> None:
        trackers = (TensorBoard(), ProgressBar()) if trackers is None else trackers
        if not isinstance(trackers, Iterable) or isinstance(trackers, str):
            raise ConfigError(f"trackers must be a list of trackers, got {trackers!r}")
        self._trackers: dict[str, Tracker] = {}
        for tracker in trackers:
            if isinstance(tracker, type) or not callable(getattr(tracker, "log", None)):
                raise ConfigError(f"a tracker is an object with log(values, step), got {tracker!r}")
            # Named by class, so that bookmarks survive adding or reordering other trackers.
            name = type(tracker).__name__
            while name in self._trackers:
                name += "+"
            if active:
                self._trackers[name] = tracker
        self._warned: set[tuple[str, str]] = set()
        self._in_order = InOrder(self._log)
        #: To be called with each step whose metrics have arrived.
        self.measured = self._in_order.measured

    def start(self, run: RunInfo, bookmarks: Mapping[str, Any], is_parents: bool = False) -> None:
        """`is_parents` says that a fork's parent made the bookmarks."""
        self.measured(run.state.step)
        for name in list(self._trackers):
            mark: Any = {"parent_bookmark" if is_parents else "bookmark": bookmarks.get(name)}
            self._tell(name, "start", evolve(run, **mark))
            if (name, "start") in self._warned:
                del self._trackers[name]

    def log(self, values: Mapping[str, Any], step: int, now: int) -> None:
        """Log at `step`, while the run is at the step `now`."""
        if self._trackers:
            self._in_order.log(values, step, now)

    def _log(self, values: Mapping[str, Any], step: int) -> None:
        for name in self._trackers:
            self._tell(name, "log", dict(values), step)

    def progress(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        for name in self._trackers:
            self._tell(name, "progress", state, metrics)

    def flush(self) -> dict[str, Any]:
        """Each tracker's bookmark."""
        self._in_order.release()
        return {name: self._tell(name, "flush") for name in self._trackers}

    def close(self, state: TrainState, summary: str) -> None:
        self._in_order.release()
        for name in self._trackers:
            self._tell(name, "close", state, summary)

    def _tell(self, name: str, method: str, *arguments: Any) -> Any:
        call = getattr(self._trackers[name], method, None)
        try:
            # Ours draw no random numbers, and shielding would cost more than they do.
            is_ours = type(self._trackers[name]) in (TensorBoard, ProgressBar)
            with nullcontext() if is_ours else rng.shielded():
                result = None if call is None else call(*arguments)
            return encode(freeze(result, "its bookmark")) if method == "flush" else None
        except Exception as error:
            if (name, method) not in self._warned:
                self._warned.add((name, method))
                message = f"the tracker {name} failed in {method}(), and the run goes on: {error!r}"
                warnings.warn(redact_text(message), stacklevel=2)
            return None
