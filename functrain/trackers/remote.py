"""What W&B and MLflow have in common: one remote run for a run, with each point once.

A resume continues the remote run that its bookmark names, or else its outbox. A start from step 0
makes a new one. So does a fork's first start, and that one names its parent.
"""

import importlib.util
import time
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import xxhash
from attrs import evolve

from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.trackers.outbox import Outbox, Row, is_same
from functrain.trackers.protocol import RunInfo, Tracker
from functrain.trackers.values import is_picture, png


class Remote(Tracker):
    """A subclass talks to its service. `package` is its module, and functrain's extra for it."""

    def __init__(self, package: str, destination: object) -> None:
        # Not imported, since that takes seconds and only the main rank needs it.
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"trackers.{type(self).__name__} needs the package {package}. In your clone of "
                f'functrain, run: pip install ".[{package}]"',
                name=package,
            )
        # A run may log to two places with one class, and each needs an outbox.
        self._file_name = f"{package}-{xxhash.xxh32_hexdigest(repr(destination).encode())}.jsonl"
        self._outbox: Outbox | None = None

    @abstractmethod
    def _open(self, run: RunInfo, wanted: str | None, last: Mapping[str, Any]) -> dict[str, Any]:
        """Continue the remote run `wanted`, or make one. Return the outbox's header, with its "id".

        `last` is the header that the last start in this folder wrote, if any.
        """

    @abstractmethod
    def _arrived(self, last: Mapping[str, Any]) -> int | None:
        """The index of the first row of the last start that the service lacks, if that is known."""

    @abstractmethod
    def _next_index(self) -> int: ...

    @abstractmethod
    def _send(self, row: Row) -> None: ...

    @abstractmethod
    def _show(self, best: Mapping[str, float], step: int) -> None:
        """Put the best scores where the service lists its runs."""

    @abstractmethod
    def _finish(self, state: TrainState) -> bool:
        """End the remote run, and return whether it has every row."""

    def start(self, run: RunInfo) -> None:
        outbox = Outbox(run.folder.absolute() / "trackers" / self._file_name)
        mark, last, parents = run.bookmark or {}, outbox.header(), parents_id(run)
        if parents and last.get("id") == parents:
            last = {}
        wanted = mark.get("id", last.get("id")) if run.resumed_from else None
        self._header = self._open(run, wanted, last)
        if self._header["id"] == parents:
            raise ConfigError(f"this is a fork, and must not write to its parent's run {parents}")
        if self._header["id"] != wanted:
            mark = {}
        self._number = self._saved_number = mark.get("number", 0)
        kept: list[Row] = []
        lost: list[Row] = []
        if self._header["id"] == last.get("id"):
            arrived = self._arrived(last) or 0
            for row in outbox.rows():
                is_there, is_undone = row.is_among_first(arrived), row.number >= self._number
                if is_there and is_undone:
                    kept.append(evolve(row, index=None))
                # What the loop logged just after the save, it will not log again.
                elif not is_there and (not is_undone or row.step == run.state.step):
                    lost.append(row)
        elif mark:
            self._warn_of_gap(mark, outbox)
        undone = (row for row in (*kept, *lost) if row.number >= self._number)
        self._repeats = {(name, row.step): v for row in undone for name, v in row.values.items()}
        lost = [evolve(row, index=index) for index, row in enumerate(lost, self._next_index())]
        outbox.replace(self._header, [*kept, *lost])
        self._outbox, self._best = outbox, TrainState().best
        for row in lost:
            self._send(row)
        self._show_best(run.state)

    def _warn_of_gap(self, mark: Mapping[str, Any], outbox: Outbox) -> None:
        arrived = self._arrived(mark)
        if arrived is not None and arrived < mark["index"]:
            warnings.warn(
                f"{type(self).__name__} lacks the last {mark['index'] - arrived} logs before the "
                f"checkpoint. They were in {outbox.path}, which is gone, as on another machine. "
                "The journal has every step's metrics.",
                stacklevel=2,
            )

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if self._outbox is None:
            raise ConfigError(f"this {type(self).__name__} is not open: start(run) comes first")
        values = {name: png(each) if is_picture(each) else each for name, each in values.items()}
        if self._repeats:
            values = {n: each for n, each in values.items() if not self._is_repeat(n, step, each)}
        self._number += 1
        if values:
            row = Row(self._number - 1, self._next_index(), int(step), time.time(), values)
            try:
                self._outbox.add(row)
            finally:  # a full disk is no reason to keep it from the service
                self._send(row)

    def _is_repeat(self, name: str, step: int, value: Any) -> bool:
        """Another value is sent, so that the service never has only a point that was undone."""
        if (name, step) not in self._repeats:
            return False
        if name.startswith("throughput/") or is_same(self._repeats[name, step], value):
            return True
        del self._repeats[name, step]
        return False

    def progress(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        self._show_best(state)

    def _show_best(self, state: TrainState) -> None:
        if changed := {n: each for n, each in state.best.items() if each != self._best.get(n)}:
            self._best = state.best
            values = {f"best/{name}": score.value for name, score in changed.items()}
            values |= {f"best_step/{name}": score.step for name, score in changed.items()}
            self._show(values, state.step)

    def flush(self) -> Any:
        if self._outbox is None:
            return None
        self._outbox.sync()
        self._saved_number = self._number
        return {**self._header, "number": self._number, "index": self._next_index()}

    def close(self, state: TrainState, summary: str) -> None:
        if (outbox := self._outbox) is None:
            return
        try:
            self._show_best(state)
            if self._finish(state):
                # Only the rows that a resume from the last checkpoint would repeat still matter.
                rows = (row for row in outbox.rows() if row.number >= self._saved_number)
                outbox.replace(self._header, (evolve(row, index=None) for row in rows))
        finally:
            outbox.close()
            self._outbox = None


def parents_id(run: RunInfo) -> str | None:
    return str(run.parent_bookmark["id"]) if run.parent_bookmark else None


def parentage(run: RunInfo) -> dict[str, Any]:
    """How a fork's new remote run names its parent. Empty for any other run."""
    found = {"folder": run.forked_from, "step": run.state.step, "run_id": parents_id(run)}
    return {key: each for key, each in found.items() if each is not None and run.forked_from}


def outcome(state: TrainState) -> dict[str, str]:
    stop = state.stopped
    return {"stop/reason": stop.reason, "stop/message": stop.message} if stop else {}
