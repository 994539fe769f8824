"""The part of running a policy inside a host that is the same for every host."""

import os
import re
import signal
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from functrain.checkpoint import folder as folders
from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.lookup import find
from functrain.checkpoint.objects import check_objects
from functrain.checkpoint.record import Ledger, Record
from functrain.checkpoint.resume import newest_sound
from functrain.checkpoint.store import Export
from functrain.checkpoint.survey import Survey
from functrain.core.declaration import declaration_of
from functrain.core.events import EpochEnded, Evaluated, Event
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, check_policy
from functrain.core.state import TrainState
from functrain.data.feed import Feed
from functrain.distributed import progress
from functrain.errors import CheckpointError, ConfigError, EffectError
from functrain.integrations._pending import Pending
from functrain.integrations._rates import RateWatch
from functrain.integrations._watched import Watched
from functrain.runtime.handlers import Handler
from functrain.runtime.run import Run
from functrain.runtime.watchdog import check_stall_seconds
from functrain.tensors import random_streams
from functrain.trackers import TensorBoard, Tracker
from functrain.trackers.report import Summary

# Hosts call their weights files model.safetensors, model_1.safetensors and so on.
_HOSTS_FILE = re.compile(r"(adapter_)?model(_\d+)?", re.IGNORECASE)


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
    #: Whether a policy's rate replaces that of the host's scheduler, where it would be an error.
    overrules_scheduler = False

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
        on_change: Literal["warn", "error"] = "warn",
        stall_seconds: float | None = None,
    ) -> None:
        check_policy("policy", policy)
        self.folder = self._given_folder = folders.local(folder)
        self._policy, self._extras = policy, check_objects({} if objects is None else objects)
        _check_names(self._extras, {})
        self._options: dict[str, Any] = {
            "handlers": handlers,
            "trackers": [TensorBoard(), Summary()] if trackers is None else trackers,
            "config": config,
            "fresh": fresh,
            "sync_every": sync_every,
            "export": export,
            "signals": signals,
            "on_signal": on_signal,
            "on_change": on_change,
            "stall_seconds": check_stall_seconds(stall_seconds),
        }
        self._hosted_run: Run | None = None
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

    def after_commit(self, resumable: Path) -> None:
        """A checkpoint was published, and this is the newest resumable one. On the main rank."""
        return

    def after_close(self) -> None:
        """The run is over, for whatever reason. Undo any change to the host."""
        return

    # What users read.

    @property
    def state(self) -> TrainState:
        """The policy's state, as of now. While the host trains, it may be set to an edited one."""
        run = self._hosted_run
        return run.driver.state if run and run.driver else self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._running().driver_at(state)

    def latest_checkpoint(self) -> str | None:
        """What the host should load to resume: the newest sound checkpoint, or None."""
        if self._options["fresh"] and self.folder == self._given_folder:
            return None
        catalog = Catalog(self.folder)
        chosen, damaged = newest_sound(Survey(catalog), self._extras)
        for problem in damaged.values():
            warnings.warn(f"ignoring a damaged checkpoint: {problem}", stacklevel=2)
        return str(catalog.path(chosen.name) / self.checkpoint_file) if chosen else None

    def best_checkpoint(self, monitor: Monitor | str | None = None) -> str:
        """What the host should load for the best weights."""
        catalog = Catalog(self.folder)
        return str(catalog.path(find(catalog, "best", monitor).name) / self.checkpoint_file)

    def log(self, values: Mapping[str, Any]) -> None:
        """Hand numbers, groups of them, text, figures or tensors to the trackers, at this step."""
        self._running().log(values)

    def dispatch(self, event: Event) -> None:
        """Reduce an event of your own, on every rank."""
        self._heed(self._running().dispatch(self.state, event))

    # What a subclass reads.

    @property
    def is_running(self) -> bool:
        """Whether the run has started, and has not yet been closed."""
        return self._hosted_run is not None and self._hosted_run.driver is not None

    @property
    def will_resume(self) -> bool:
        """Whether `load_state_dict` has given the next `start` a state to continue from."""
        return self._loaded is not None

    @property
    def policy_evaluates(self) -> bool:
        """Whether the policy decides when to evaluate, so that the host's own schedule is moot."""
        return declaration_of(self._policy).evaluates is True

    # What travels inside the host's checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """The `TrainState` and the positions of the logs, as JSON values."""
        if not self.is_running:
            return self._last_record
        # No collective, since a host may ask one rank alone.
        run, state = self._running(), self.state
        ledger = Ledger(self._epoch_is_over, state.step if self._is_scored else None, self._due_at)
        if draft := run.store.writing:
            record = Record(
                draft.state, run.store.run_id, draft.name, draft.kind, draft.bookmarks, ledger
            )
        else:
            record = Record(state, run.store.run_id, None, "resumable", run.bookmarks(), ledger)
        return record.to_plain()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `start` continue from what `state_dict` returned."""
        if not self.is_running:
            self._loaded = state_dict or None

    def may_save(self) -> bool:
        """Before a save of the host's own, show the guards every step. False if it has diverged."""
        state = self._running().driver_at(self.state).catch_up()
        self._heed(state)
        return not (state.stopped and state.stopped.reason == "diverged")

    # What the host's hooks call.

    def open_run(self, objects: Mapping[str, Any]) -> None:
        """Lock the folder, for a host that must do so before it loads. Otherwise `start` does."""
        self.fail(ConfigError("the host started again without finishing"))
        _check_names(self._extras, objects)
        self._rate_watch = RateWatch({**objects, **self._extras})
        run = Run(
            self._policy,
            self._given_folder,
            objects=self._extras,
            evaluate=lambda: _numbers(self.evaluate()),
            payload=Watched(self),
            hosted=objects,
            on_effect=self._rate_watch.note,
            **self._options,
        )
        run.open()
        self._hosted_run, self.folder = run, run.folder

    def start(
        self, objects: Mapping[str, Any], *, resumed: bool = False, feed: Feed | None = None
    ) -> None:
        """Begin, once the host has loaded any checkpoint. `resumed` says that it has trained.

        `objects` are the host's models and optimizers, by the names that policies use. A `feed`
        is checkpointed as `fit` would.
        """
        if self._hosted_run is None or self.is_running:
            self.fail(ConfigError("the host started again without finishing"))
            if resumed and not self.will_resume:
                raise CheckpointError(
                    "the host has trained already, and loaded no checkpoint with a TrainState "
                    f"inside, so the policy would start at step 0. {self.how_to_resume}"
                )
            self.open_run(objects)
        with self.closing_on_error():
            loaded, self._loaded = self._loaded, None
            record = None if loaded is None else Record.from_plain(loaded)
            state, ledger = (record.state, record.ledger) if record else (TrainState(), Ledger())
            self._micro_batches, self._due_at = Pending(), ledger.due_at
            self._ran_out_in = state.epoch if ledger.epoch_over else None
            self._step_began = state.step, state.evaluations - (ledger.scored_at == state.step)
            if feed is not None:
                self._running().carry(feed)
            self._rate_watch.watch()
            self._heed(self._running().start(record))
            if self._due_at == self.state.step and self._wants_hosts_score:
                with random_streams.shielded():
                    scores = self.evaluate()
                self.evaluated(scores)
            if self._epoch_is_over:
                self.end_epoch()

    def step(
        self,
        metrics: Mapping[str, Any] | None = None,
        *,
        updated: bool | None = True,
        last: bool = False,
        evaluation_due: bool = False,
    ) -> None:
        """Report a batch, whether the optimizer stepped, and whether it is the epoch's `last`.

        With `updated=None` the optimizers are watched. An update's metrics are the means over its
        batches, and its counts the sums. `evaluation_due` says that the host is about to evaluate
        by itself, so that a resume from this step's checkpoint makes up for it.
        """
        run, state, rates = self._running(), self.state, self._rate_watch
        self._ran_out_in = state.epoch if last else None
        updated = rates.stepped if updated is None else updated
        if self._micro_batches or not updated:
            self._micro_batches.add({} if metrics is None else metrics)
        if not updated:
            progress.tick()
            return
        rates.keep_the_policys(overrule=self.overrules_scheduler)
        if self._micro_batches:
            metrics, self._micro_batches = self._micro_batches.result(), Pending()
        self._due_at = state.step + 1 if evaluation_due else self._due_at
        self._step_began = state.step + 1, state.evaluations
        self._heed(run.step(state, metrics, rates.take_applied()))

    def evaluated(self, metrics: Mapping[str, Any]) -> None:
        """Report an evaluation that the host made on a schedule of its own.

        It counts unless `policies.evaluate` decides when to evaluate, or this step has a score.
        """
        if self._wants_hosts_score:
            self.dispatch(Evaluated(_numbers(metrics)))

    def end_epoch(self) -> None:
        """Report that the data ran out. As in a plain loop, a stopped run hears nothing of it."""
        self._running()
        has_begun = self.state.batch or self._micro_batches or self._epoch_is_over
        if has_begun and not self.state.stopped:
            self.dispatch(EpochEnded())

    def finish(self, *, close: bool = True) -> None:
        """Dispatch `RunEnded` and close the run. After a signal this exits, by default."""
        with self.closing_on_error():
            self._running().finish(self.state)
        if close:
            self.close_run()

    def fail(self, error: BaseException) -> None:
        """Dispatch `Failed` and close the run, if it is open. Raising is left to the caller."""
        self.close_run(error)

    def close_run(self, error: BaseException | None = None) -> None:
        """Close the logs and free the folder, if the run is open. `finish` and `fail` do this."""
        if (run := self._hosted_run) is None:
            return
        # For a host that saves after the end. A full disk must not keep the folder locked.
        with suppress(Exception):
            self._last_record = self.state_dict()
        try:
            self._rate_watch.unwatch()
            run.close(error)
        finally:
            self._state, self._hosted_run = self.state, None
            self.after_close()

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Call `fail` if the block raises, for a host that has no hook for exceptions."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def _heed(self, state: TrainState) -> None:
        if state.stopped:
            self.halt()

    @property
    def _epoch_is_over(self) -> bool:
        return self._ran_out_in == self.state.epoch

    @property
    def _is_scored(self) -> bool:
        step, evaluations = self._step_began
        return self.state.step == step and self.state.evaluations > evaluations

    @property
    def _wants_hosts_score(self) -> bool:
        self._running()
        return self.state.healthy and not (self.policy_evaluates or self._is_scored)

    def _running(self) -> Run:
        if self._hosted_run is None:
            raise ConfigError(f"this works only while the host trains with {type(self).__name__}")
        return self._hosted_run


def _check_names(extras: Mapping[str, Any], hosted: Mapping[str, Any]) -> None:
    for name in extras:
        if name in hosted or _HOSTS_FILE.fullmatch(name):
            raise ConfigError(
                f"the name {name!r} is for what the host saves, and objects[{name!r}] is "
                "something else. Hand it to the host, or give it another name."
            )


def _numbers(metrics: Any) -> Any:
    """A host's metrics without those that cannot be monitored, such as a confusion matrix."""
    if not isinstance(metrics, Mapping):
        return metrics
    return {
        name: _numbers(value)
        for name, value in metrics.items()
        if isinstance(value, Real | Mapping) or getattr(value, "shape", None) == ()
    }
