"""The part of running a policy inside a host that is the same for every host."""

import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from functrain.checkpoint.lookup import find
from functrain.checkpoint.storage import is_url
from functrain.core import checks
from functrain.core.events import EpochEnded, Evaluated, Event
from functrain.core.monitor import Monitor
from functrain.core.reducer import POLICY, Policy, members
from functrain.core.state import TrainState
from functrain.errors import CheckpointError, ConfigError, EffectError
from functrain.integrations._checkpoints import Host, HostCatalog
from functrain.integrations._runner import HostRunner
from functrain.policies.evaluation import EvaluateOn
from functrain.runtime.checkpointer import Export
from functrain.runtime.performer import Handler
from functrain.tensors import random_streams
from functrain.trackers import TensorBoard, Tracker
from functrain.trackers.values import printable


class Embedding(ABC):
    """A policy inside a loop that it does not own. Subclass it to support another host.

    A subclass says how the host saves, restores, evaluates and stops. From the host's hooks it
    calls `start`, `step`, `end_epoch`, and `finish` or `fail`. docs/frameworks.md has a whole one.

    `objects` are checkpointed besides what the host saves, such as a `WeightAverage`. The default
    `trackers` are TensorBoard and a closing summary. The other arguments are as in `Runner`.

    >>> import tempfile
    >>> from functrain import policies
    >>> class Bare(Embedding):
    ...     save = restore = lambda self, folder, weights_only: None
    ...     def halt(self):
    ...         print("halting at step", self.state.step)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     host = Bare(policies.stop_after(steps=1), folder, trackers=[])
    ...     host.start({})
    ...     host.step({"loss": 0.5})
    ...     host.finish()
    halting at step 1
    """

    #: The file inside a checkpoint's folder that the host loads, if it does not load the folder.
    checkpoint_file = ""
    #: Ends the error messages about resuming.
    how_to_resume = "Have the host load latest_checkpoint() before it starts."

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        *,
        objects: Mapping[str, Any] | None = None,
        handlers: Mapping[type, Handler] | None = None,
        trackers: Iterable[Tracker] | None = None,
        config: Any = None,
        fresh: bool = False,
        sync_every: int | None = None,
        export: Export | None = None,
        signals: Iterable[int] = (signal.SIGTERM, signal.SIGINT),
        on_signal: Literal["exit", "continue"] | Callable[[TrainState], object] = "exit",
    ) -> None:
        checks.function("policy", policy, POLICY)
        if not isinstance(folder, str | os.PathLike) or is_url(folder) or folder == "":
            raise ConfigError(f"folder must be a local path, got {folder!r}")
        self.folder = self._given_folder = Path(folder).expanduser()
        self._policy = policy
        self._options: dict[str, Any] = {
            "objects": objects,
            "handlers": handlers,
            "trackers": [TensorBoard(), _Summary()] if trackers is None else trackers,
            "config": config,
            "fresh": fresh,
            "sync_every": sync_every,
            "export": export,
            "signals": signals,
            "on_signal": on_signal,
        }
        self._runner: HostRunner | None = None
        self._state = TrainState()
        self._loaded: Mapping[str, Any] | None = None
        self._last_record: dict[str, Any] = {}

    # What a subclass provides.

    @abstractmethod
    def save(self, folder: Path, weights_only: bool) -> None:
        """Write the host's checkpoint into `folder`, with `state_dict()` inside. On every rank."""

    @abstractmethod
    def restore(self, folder: Path, weights_only: bool) -> None:
        """Load the weights that `save` wrote, and the optimizer unless `weights_only`.

        This is no resume: the host's counters and data position must stay as they are.
        """

    @abstractmethod
    def halt(self) -> None:
        """Make the host leave its loop before the next update. It may be called again."""

    def evaluate(self) -> Mapping[str, Any]:
        """Evaluate the current weights, and return the metrics."""
        raise EffectError(f"a policy asks for an evaluation, and {type(self).__name__} has none")

    def _committed(self) -> None:
        """A checkpoint was published, and older ones deleted. On the main rank."""
        return

    # What users read.

    @property
    def state(self) -> TrainState:
        """The policy's state, as of now."""
        return (self._runner and self._runner._latest_state) or self._state

    def latest_checkpoint(self) -> str | None:
        """What the host should load to resume: the newest sound checkpoint, or None."""
        if self._options["fresh"] and self.folder == self._given_folder:
            return None
        name = HostCatalog(self.folder).newest_sound()
        return None if name is None else self._path(name)

    def best_checkpoint(self, monitor: Monitor | str | None = None) -> str:
        """What the host should load for the best weights."""
        return self._path(find(HostCatalog(self.folder), "best", monitor).name)

    def _path(self, name: str) -> str:
        return str(HostCatalog(self.folder).path(name) / self.checkpoint_file)

    def log(self, values: Mapping[str, Any]) -> None:
        """Hand numbers, groups of them, text, figures or tensors to the trackers, at this step."""
        self._running().log(values)

    def dispatch(self, event: Event) -> None:
        """Reduce an event of your own, on every rank."""
        self._heed(self._running().dispatch(self.state, event))

    # What travels inside the host's checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """The `TrainState` and the positions of the logs, as JSON values."""
        runner = self._runner
        return runner._record() if runner and runner._latest_state else self._last_record

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `start` continue from what `state_dict` returned."""
        if self._runner is None:
            self._loaded = state_dict or None

    # What the host's hooks call.

    def start(self, objects: Mapping[str, Any], *, resumed: bool = False) -> None:
        """Begin, once the host has loaded any checkpoint. `resumed` says that it has trained.

        `objects` are the host's models and optimizers, by the names that policies use.
        """
        if self._runner is not None:
            self.fail(ConfigError("the host started again without finishing"))
        loaded, self._loaded = self._loaded, None
        if resumed and loaded is None:
            raise CheckpointError(
                "the host has trained already, and loaded no checkpoint with a TrainState inside, "
                f"so the policy would start at step 0. {self.how_to_resume}"
            )
        host = Host(objects, self.save, self.restore, self.how_to_resume, self._committed)
        runner = HostRunner(
            self._policy, self._given_folder, host, evaluate=self._evaluate, **self._options
        )
        self._runner = runner.__enter__()
        self.folder = runner.folder
        with self._closing_on_error():
            if loaded is not None:
                runner._resume_from(loaded)
            self._heed(runner.start())
            if runner._ledger.due_at == self.state.step and self._wants_hosts_score:
                with random_streams.shielded():
                    scores = self.evaluate()
                self.evaluated(scores)
            if runner._ledger.epoch_over:
                self.end_epoch()

    def step(
        self,
        metrics: Mapping[str, Any] | None = None,
        *,
        updated: bool = True,
        last: bool = False,
        evaluation_due: bool = False,
    ) -> None:
        """Report a batch, whether the optimizer stepped, and whether it is the epoch's `last`.

        An update's metrics are the means over its batches. `evaluation_due` says that the host is
        about to evaluate by itself, so that a resume from this step's checkpoint makes up for it.
        """
        runner = self._running()
        runner._ledger.epoch_over = last
        if updated:
            if evaluation_due:
                runner._ledger.due_at = self.state.step + 1
            self._heed(runner.step(self.state, metrics))
        else:
            runner._add_batch(metrics)

    def evaluated(self, metrics: Mapping[str, Any]) -> None:
        """Report an evaluation that the host made on a schedule of its own.

        It counts unless `policies.evaluate` decides when to evaluate, or this step has a score.
        """
        if self._wants_hosts_score:
            self.dispatch(Evaluated(_numbers(metrics)))

    def end_epoch(self) -> None:
        """Report that the data ran out. As in a plain loop, a stopped run hears nothing of it."""
        if self._running()._mid_epoch and not self.state.stopped:
            self.dispatch(EpochEnded())

    def finish(self) -> None:
        """Dispatch `RunEnded` and close the run. After a signal this exits, by default."""
        with self._closing_on_error():
            self._running().finish(self.state)
        self._close(None)

    def fail(self, error: BaseException) -> None:
        """Dispatch `Failed` and close the run, if it is open. Raising is left to the caller."""
        self._close(error)

    def _heed(self, state: TrainState) -> None:
        if state.stopped:
            self.halt()

    @property
    def _policy_evaluates(self) -> bool:
        return any(isinstance(each, EvaluateOn) for each in members(self._policy))

    @property
    def _wants_hosts_score(self) -> bool:
        is_scored = self._running()._ledger.scored_at == self.state.step
        return self.state.healthy and not (self._policy_evaluates or is_scored)

    def _evaluate(self) -> Any:
        return _numbers(self.evaluate())

    def _running(self) -> HostRunner:
        if self._runner is None:
            raise ConfigError(f"this works only while the host trains with {type(self).__name__}")
        return self._runner

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def _close(self, error: BaseException | None) -> None:
        if (runner := self._runner) is None:
            return
        # For a host that saves after the end. A full disk must not keep the folder locked.
        with suppress(Exception):
            self._last_record = self.state_dict()
        try:
            runner.__exit__(error and type(error), error, None)
        finally:
            self._state, self._runner = self.state, None


class _Summary(Tracker):
    """A host draws its own progress bar, and knows nothing of why the run stopped."""

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if "recover" in values:
            print(printable(str(values["recover"])), file=sys.stderr)

    def close(self, state: TrainState, summary: str) -> None:
        print(printable(summary), file=sys.stderr)


def _numbers(metrics: Any) -> Any:
    """A host's metrics without those that cannot be monitored, such as a confusion matrix."""
    if not isinstance(metrics, Mapping):
        return metrics
    return {
        name: _numbers(value)
        for name, value in metrics.items()
        if isinstance(value, Real | Mapping) or getattr(value, "shape", None) == ()
    }
