"""The runner: it feeds a policy events, and hands each effect to whatever carries it out."""

import os
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from time import perf_counter
from types import TracebackType
from typing import Any, Literal, Self

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.objects import check_objects
from functrain.checkpoint.storage import is_url
from functrain.core import checks
from functrain.core.effects import Log
from functrain.core.events import (
    CheckpointsRemoved,
    EpochEnded,
    Evaluated,
    Event,
    Failed,
    Measured,
    RunEnded,
    RunStarted,
    StepEnded,
)
from functrain.core.reducer import POLICY, Policy, chain
from functrain.core.serialize import to_plain
from functrain.core.settle import settle
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError
from functrain.journal.writer import Journal
from functrain.runtime import ending, oversights, report, resume
from functrain.runtime import folder as folders
from functrain.runtime.checkpointer import Checkpointer, Export
from functrain.runtime.performer import Handler, Performer, check_handlers
from functrain.runtime.signals import Signals, exit_for
from functrain.runtime.world import Evaluator, RunWorld
from functrain.tensors.fillers import forget_fillers
from functrain.tensors.meter import measured_now
from functrain.trackers.broadcast import Broadcast
from functrain.trackers.protocol import RunInfo, Tracker
from functrain.trackers.values import plain_config

_DEFAULT_SYNC_EVERY = 10
_PROGRESS_SECONDS = 0.2


class Runner:
    """Runs `policy` for real, in `folder`. Entering it again with that folder resumes the run.

    Args:
        objects: What to checkpoint, by name: anything with `state_dict` and `load_state_dict`.
        evaluate: Returns a dict of metrics, which may be nested, when a policy asks.
        handlers: For each effect class of your own, a function `(effect, state)`.
        trackers: Where logs go. The default is TensorBoard and a progress bar.
        config: Hyperparameters to record, as a dict, a record or an argparse namespace.
        fresh: Start in a new folder beside `folder`, named with the time. See `runner.folder`.
        sync_every: Steps between fetching metrics. By default 1 for one CPU process, else 10.
        export: A function `(folder, state)` whose files join each checkpoint, under `export/`.
            It runs on the main rank alone, so it must make no collective.
        background: Copy the tensors and write them on a thread, while training goes on.
        storage: An fsspec URL or a path that holds the checkpoints in place of `folder`.
        storage_options: Passed to fsspec, for example credentials. They are never recorded.
        group: The process group, if not all ranks.
        io_ranks: How many ranks may read or write a checkpoint at once. By default all.
        signals: The signals on which to finish the step in hand and dispatch `Interrupted`.
        on_signal: What leaving the `with` block then does: "exit" with a non-zero status,
            "continue", or call this function with the final state.
    """

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        *,
        objects: Mapping[str, Any] | None = None,
        evaluate: Evaluator | None = None,
        handlers: Mapping[type, Handler] | None = None,
        trackers: Iterable[Tracker] | None = None,
        config: Any = None,
        fresh: bool = False,
        sync_every: int | None = None,
        export: Export | None = None,
        background: bool = False,
        storage: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        group: Any = None,
        io_ranks: int | None = None,
        signals: Iterable[int] = (signal.SIGTERM, signal.SIGINT),
        on_signal: Literal["exit", "continue"] | Callable[[TrainState], object] = "exit",
    ) -> None:
        checks.function("policy", policy, POLICY)
        if not isinstance(folder, str | os.PathLike) or is_url(folder) or folder == "":
            raise ConfigError(
                f"folder must be a local path, got {folder!r}. A URL goes in storage=."
            )
        if evaluate is not None:
            checks.function("evaluate", evaluate, "a function that returns a dict of metrics")
        if export is not None:
            checks.function("export", export, "a function (folder, state)")
        if not callable(on_signal):
            checks.one_of("on_signal", on_signal, ("exit", "continue"))
        self.folder = Path(folder).expanduser()
        self._policy = chain(policy)
        self._objects = check_objects({} if objects is None else objects)
        self._evaluate, self._export, self._on_signal = evaluate, export, on_signal
        self._config = plain_config(config)
        self._fresh = checks.flag("fresh", fresh)
        self._background = checks.flag("background", background)
        self._sync_every = None if sync_every is None else checks.whole("sync_every", sync_every)
        self._io_ranks = None if io_ranks is None else checks.whole("io_ranks", io_ranks)
        self._storage, self._storage_options = storage, storage_options
        self._signals = Signals(signals)
        self._ranks = Ranks.of(group)
        self._polls_signals = sync_every is None and self._ranks.size > 1
        self._trackers = Broadcast(trackers, active=self._ranks.is_main)
        self._performer = Performer(
            self._objects, check_handlers(handlers), self._trackers, self._ranks
        )
        self._phase = "new"
        self._lock: Any = None
        self._journal: Journal | None = None
        self._next_progress = 0.0

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that logs."""
        return self._ranks.is_main

    def __enter__(self) -> Self:
        self._require("new", "a Runner can be entered once. Make a new one to resume")
        storage = self._storage
        if self._fresh:
            old = self.folder
            self.folder = self._ranks.on_main(lambda: folders.make_fresh(old))
            storage = storage and folders.stamp_like(storage, old, self.folder)
        self._checkpointer = self._new_checkpointer(storage or self.folder)
        self._root = self.folder.absolute()
        self._ranks.on_main(self._take_lock)
        if storage is None:
            folders.warn_unless_shared(self.folder)
        self._signals.install()
        self._phase = "entered"
        return self

    def _new_checkpointer(self, location: str | os.PathLike[str]) -> Checkpointer:
        return Checkpointer(
            Catalog(location, self._storage_options),
            self._objects,
            self._ranks,
            export=self._export,
            background=self._background,
            io_ranks=self._io_ranks,
        )

    def _new_world(self, state: TrainState, **parts: Any) -> RunWorld:
        # Here, so that a host's runner leaves it out: a host may evaluate on its own schedule.
        if self._evaluate is not None:
            oversights.warn_if_nothing_evaluates(self._policy)
        return RunWorld(state, **parts)

    def _take_lock(self) -> None:
        self._lock = folders.lock(self.folder)

    def start(self) -> TrainState:
        """Load the newest sound checkpoint, if any, dispatch `RunStarted`, and return the state."""
        self._require("entered", "call start() once, inside `with Runner(...) as runner:`")
        resumed = self._checkpointer.resume(self._root)
        state = resumed.state if resumed else TrainState()
        if resumed:
            self._ranks.on_main(lambda: resume.refuse_to_repeat(self._root, resumed, self._policy))
            self._performer.optimizers.after_resume(resumed.bookmarks.get("optimizers", {}))
        self._ranks.on_main(lambda: self._open_logs(state, resumed))
        self._world = self._new_world(
            state,
            ranks=self._ranks,
            signals=self._signals,
            evaluator=self._evaluate,
            performer=self._performer,
            checkpointer=self._checkpointer,
            trackers=self._trackers,
            journal=self._journal,
        )
        self._phase = "running"
        if missing := self._checkpointer.missing(state):
            warnings.warn(f"the run no longer has the checkpoints {missing}", stacklevel=2)
            state = self._settle(state, CheckpointsRemoved(missing))
        # Before, for anything that RunStarted saves, and after, as an unbroken run had no restart.
        self._checkpointer.restore_streams()
        state = self._settle(state, RunStarted())
        self._checkpointer.restore_streams()
        if resumed and self.is_main:
            oversights.warn_if_ranks_changed(state, resumed.ranks, self._ranks.size)
        return self._heed_signal(state)

    def _open_logs(self, state: TrainState, resumed: Manifest | None) -> None:
        name, bookmarks = (resumed.name, resumed.bookmarks) if resumed else (None, {})
        policies = report.describe_policies(self._policy)
        try:
            self._journal = Journal(self._root)
        except OSError as error:
            raise folders.unwritable(self.folder, error) from error
        details = {
            "resumed_from": name,
            "ranks": self._ranks.size,
            "storage": self._storage and self._checkpointer.catalog.storage.describe(""),
            "config": self._config,
            "policy": policies,
        }
        self._journal.start(state, bookmarks.get("journal"), details)
        limits = report.limits_of(self._policy)
        run = RunInfo(self.folder, state, self._config, policies, limits, name)
        self._trackers.start(run, bookmarks.get("trackers", {}))

    def step(self, state: TrainState, metrics: Mapping[str, Any] | None = None) -> TrainState:
        """Report one optimizer update and its metrics, which may be tensors on any device."""
        world = self._running(state)
        if state.stopped is not None:
            raise ConfigError(
                f"the run has stopped ({state.stopped.message}), and the loop took another step. "
                "Check state.stopped before each step, the first included."
            )
        meter, step = world.meter, state.step + 1
        metrics = {} if metrics is None else metrics
        rate = self._performer.optimizers.applied_rate()
        if self._sync_every == 1 and self._ranks.size == 1:
            meter.ready.append(measured_now(step, metrics, rate))
        else:
            meter.add(step, metrics, rate)
            if self._sync_every is None:
                is_costly = self._ranks.size > 1 or meter.on_accelerator()
                self._sync_every = _DEFAULT_SYNC_EVERY if is_costly else 1
            if step % self._sync_every == 0:
                world.sync()
            elif self._polls_signals:
                world.poll_signals(step)
        latest = meter.ready[-1] if meter.ready else None
        state = settle(self._policy, state, StepEnded(world.take_seconds()), world)
        while meter.ready:
            state = settle(self._policy, state, meter.ready.popleft(), world)
        world.state = state
        if latest is not None and (state.stopped or perf_counter() >= self._next_progress):
            self._show_progress(state, latest)
        return state if world.signal is None else self._heed_signal(state)

    def _show_progress(self, state: TrainState, latest: Measured) -> None:
        self._next_progress = perf_counter() + _PROGRESS_SECONDS
        rate = {} if latest.lr is None else {"lr": latest.lr}
        self._trackers.progress(state, {**latest.metrics, **rate})
        if self._journal is not None:
            self._journal.flush()
        if self._ranks.size == 1 and not self._checkpointer.background.busy:
            self._checkpointer.background.wait()
        self._world.note_commits()

    def dispatch(self, state: TrainState, event: Event) -> TrainState:
        """Reduce any other event, such as `EpochEnded()` or one of your own, on every rank."""
        world = self._running(state)
        if isinstance(event, RunStarted | RunEnded | Failed):
            raise ConfigError(f"the runner dispatches {type(event).__name__} itself")
        if isinstance(event, StepEnded):
            return self.step(state)
        rollbacks = world.rollbacks
        state = self._catch_up(state)
        if isinstance(event, Evaluated) and world.rollbacks > rollbacks:
            warnings.warn("ignoring an evaluation of weights since rolled back", stacklevel=2)
        elif state.healthy or not isinstance(event, EpochEnded):
            # A loop that breaks on a signal reports the epoch's end, though most of it is to come.
            state = self._settle(state, world.agree(event))
        return self._heed_signal(state)

    def log(self, values: Mapping[str, Any]) -> None:
        """Log numbers, groups of them, text, figures, or tensors as histograms, at this step."""
        if self._phase != "finished":
            self._require("running", "log() works between start() and the end of the with block")
        state = self._world.state
        self._performer.perform(Log(state.step, values), state)

    def finish(self, state: TrainState) -> TrainState:
        """Dispatch `RunEnded`, wait for the last save, and return the final state."""
        world = self._running(state)
        world.sync()
        state = self._heed_signal(self._catch_up(state))
        state = self._settle(state, RunEnded())
        self._checkpointer.background.wait()
        world.sync()
        oversights.warn_if_best_is_unsaved(self._policy, state)
        oversights.warn_of_idle_averages(self._objects, state)
        self._signals.uninstall()
        forget_fillers()
        self._phase = "finished"
        return state

    def _settle(self, state: TrainState, event: Event) -> TrainState:
        state = self._world.state = settle(self._policy, state, event, self._world)
        return state

    def _catch_up(self, state: TrainState) -> TrainState:
        for measured in self._world.measurements():
            state = self._settle(state, measured)
        return state

    def _heed_signal(self, state: TrainState) -> TrainState:
        if self._world.signal is None or not state.healthy:
            return state
        return self._settle(self._catch_up(state), self._world.interruption())

    def _require(self, phase: str, advice: str) -> None:
        if self._phase != phase:
            raise ConfigError(f"{advice} (this runner is {self._phase})")

    def _running(self, state: TrainState) -> RunWorld:
        if self._phase != "running":
            self._require("running", "this works between start() and finish()")
        world = self._world
        if state is not world.state and getattr(state, "step", None) != world.state.step:
            raise ConfigError(
                f"the run is at step {world.state.step}, and was given {state!r:.60}. Keep what "
                "each call returns, as in `state = runner.step(state, metrics)`."
            )
        return world

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._phase in ("running", "finished"):
                self._wind_down(error)
        finally:
            self._phase = "closed"
            self._signals.uninstall()
            if self._journal is not None:
                self._journal.close()
            if self._lock is not None:
                ending.release_when_idle(self._checkpointer.background, self._lock.release)
        if error is None and hasattr(self, "_world") and self._world.signal:
            if callable(self._on_signal):
                self._on_signal(self._world.state)
            elif self._on_signal == "exit":
                exit_for(self._world.signal)

    def _wind_down(self, error: BaseException | None) -> None:
        """Close the run. There is no collective here: the other ranks may be dead or elsewhere."""
        world, background = self._world, self._checkpointer.background
        world.alone = True
        ending.let_the_save_end(background, error, self._ranks.size)
        if error is not None and self._phase == "running":
            failed = Failed.from_exception(error)
            with ending.as_warning("could not handle the failure"):
                self._settle(world.state, failed)
            world.state = world.state.stop("failed", failed.message)
        with ending.as_warning("could not complete the journal"):
            world.note_commits()
            if self._journal is not None:
                finished = self._phase == "finished"
                self._journal.note("end", finished=finished, state=to_plain(world.state))
                self._journal.flush(durable=True)
        locate = self._checkpointer.catalog.describe
        resumable = self._checkpointer.newest_resumable()
        self._trackers.close(world.state, report.summary(world.state, locate, resumable))
        if error is None:
            background.wait()
