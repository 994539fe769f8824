"""A real run's life, from locking its folder to closing its logs, for a runner or a host."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.record import Record
from functrain.checkpoint.restoring import Restorer
from functrain.checkpoint.store import Export, Payload, Store
from functrain.core import checks
from functrain.core.config import plain_config
from functrain.core.counts import Count
from functrain.core.driver import Driver
from functrain.core.effects import Effect
from functrain.core.events import (
    Event,
    Failed,
    Interrupted,
    Measured,
    RunEnded,
    RunStarted,
    StepEnded,
)
from functrain.core.reducer import Policy, check_policy
from functrain.core.state import TrainState
from functrain.data.observer import OBSERVER
from functrain.distributed import progress
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError, ConfigError
from functrain.runtime import oversights
from functrain.runtime.ending import wind_down
from functrain.runtime.evaluators import Evaluator, check_evaluators
from functrain.runtime.handlers import Handler, check_handlers
from functrain.runtime.logs import Logs
from functrain.runtime.obeying import obey_letters, refuse_letters
from functrain.runtime.signals import Signals, exit_for
from functrain.runtime.stages import Entrances
from functrain.runtime.watchdog import Watchdog
from functrain.runtime.world import RunWorld
from functrain.serialization.objects import Cursor, check_objects, cursors
from functrain.serialization.validation import Validation
from functrain.storage import lock as folders
from functrain.tensors.fillers import forget_fillers
from functrain.tensors.param_groups import Optimizers
from functrain.trackers.broadcast import Broadcast
from functrain.trackers.protocol import Tracker
from functrain.trackers.values import loggable

_PROGRESS_SECONDS = 0.2


class Run:
    """The arguments are `Runner`'s. A host adds its `payload`, the objects that this saves, as
    `hosted`, and `on_effect`, which hears of each effect once it is performed.
    """

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        *,
        objects: Mapping[str, Any] | None,
        evaluate: Evaluator | Mapping[str, Evaluator] | None,
        handlers: Mapping[type, Handler] | None,
        trackers: Iterable[Tracker] | None,
        config: Any,
        fresh: bool,
        sync_every: int | None,
        export: Export | None,
        signals: Iterable[int],
        on_signal: str | Callable[[TrainState], object],
        on_change: str,
        stall_seconds: float | None,
        background: bool = False,
        storage: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        group: Any = None,
        io_ranks: int | None = None,
        payload: Payload | None = None,
        hosted: Mapping[str, Any] | None = None,
        on_effect: Callable[[Effect], object] | None = None,
    ) -> None:
        check_policy("policy", policy)
        self.folder = folders.local(folder)
        self.evaluators = check_evaluators(evaluate, policy)
        if export is not None:
            checks.function("export", export, "a function (folder, state)")
        if not callable(on_signal):
            checks.one_of("on_signal", on_signal, ("exit", "continue"))
        checks.one_of("on_change", on_change, ("warn", "error"))
        self._own = check_objects({} if objects is None else objects)
        self.objects = check_objects({**(hosted or {}), **self._own})
        saves_more = export is not None or payload is not None
        self.validation = Validation(self._own, hosted or {}, saves_more=saves_more)
        self.on_effect, self.is_hosted = on_effect, payload is not None
        self.handlers = check_handlers(handlers)
        self._policy, self._payload, self._on_signal = policy, payload, on_signal
        self.logs = Logs(self, policy, plain_config(config), on_change)
        self.entrances = Entrances(self, policy)
        self._fresh, self.has_storage = checks.flag("fresh", fresh), bool(storage)
        self.sync_every = None if sync_every is None else checks.whole("sync_every", sync_every)
        self._storage, self._storage_options = storage, storage_options
        self._saving: dict[str, Any] = {
            "payload": payload,
            "export": None if export is None else progress.watched(export),
            "background": checks.flag("background", background),
            "io_ranks": None if io_ranks is None else checks.whole("io_ranks", io_ranks),
        }
        self.signals, self.ranks = Signals(signals), Ranks.of(group)
        self._watchdog = Watchdog(stall_seconds, self.ranks, self._steps_taken)
        self.trackers = Broadcast(trackers, active=self.ranks.is_main)
        self.optimizers = Optimizers(self.objects)
        self.driver: Driver | None = None
        self.phase = "new"
        self._lock: Any = None
        self._observer = OBSERVER.get()
        self._next_progress, self._has_stepped = 0.0, False

    def open(self) -> None:
        self._require("new", "a Runner can be entered once. Make a new one to resume")
        self._watchdog.start(catches_sigterm=self.signals.would_catch_sigterm)
        try:
            self._take_folder()
            if self._storage is None:
                folders.warn_unless_shared(self.folder)
        except BaseException:
            self._watchdog.stop()
            raise
        self.signals.install()
        self.phase = "entered"

    def _steps_taken(self) -> int:
        return -1 if self.driver is None else self.driver.state.step

    def _take_folder(self) -> None:
        storage = self._storage
        if self._observer is not None:
            self._observer.see_places(self.folder.absolute(), storage)
        if self._fresh:
            old = self.folder
            self.folder = self.ranks.on_main(lambda: folders.make_fresh(old))
            storage = storage and folders.stamp_like(storage, old, self.folder)
        catalog = Catalog(storage or self.folder, self._storage_options)
        self._root = self.folder.absolute()
        self.store = Store(catalog, self._root, self._own, self.ranks, **self._saving)
        self.restorer = Restorer(self.store, self.ranks, self._payload, self._saving["io_ranks"])
        self.ranks.on_main(self._take_lock)

    def _take_lock(self) -> None:
        self._lock = folders.lock(self.folder)

    def carry(self, cursor: Cursor) -> None:
        """Checkpoint it too, unless it is among the objects already."""
        if self.phase == "entered" and all(each is not cursor for each in self._own.values()):
            self._own[Cursor.KEY] = cursor  # which the store shares

    def start(self, loaded: Record | None = None) -> TrainState:
        """`loaded` is what a host found in the checkpoint that it has loaded."""
        self._require("entered", "call start() once, inside `with Runner(...) as runner:`")
        self.ranks.all_do(self.validation.check_savable)
        resumed = self.store.resume(loaded, self.entrances.repeat)
        self.ranks.all_do(self.validation.note_start)
        state = resumed.state if resumed else TrainState()
        if resumed:
            # A host has loaded its optimizers already, so how they were built cannot be seen.
            built = {} if self._payload else resumed.bookmarks.get("optimizers", {})
            self.optimizers.after_resume(built, state)
        is_new_fork = self.ranks.on_main(lambda: self.logs.open(self._root, state, resumed))
        if self.evaluators and not self._payload:  # a host may evaluate on its own schedule
            oversights.warn_if_nothing_evaluates(self._policy)
        self._world = RunWorld(self, state.step)
        driver = self.driver = Driver(self._policy, state, self._world)
        self.phase = "running"
        # Before, for anything that RunStarted saves, and after, as an unbroken run had no restart.
        self.store.restore_streams()
        state = driver.start(self.store.missing(state), is_new_fork=is_new_fork)
        self.store.restore_streams(finally_=True)
        self.optimizers.after_start(trains_on=not state.stopped)
        if resumed and self.ranks.is_main and not cursors(self._own).keys() & resumed.objects:
            oversights.warn_if_ranks_changed(state, resumed.ranks, self.ranks.size)
        if self._observer is not None:
            self._observer.see_start(self._root, state)
        return driver.heed()

    def bookmarks(self) -> dict[str, Any]:
        return self.logs.bookmarks()

    def driver_at(self, state: TrainState) -> Driver:
        """The driver, going on from the state that the loop gave."""
        if self.phase != "running" or self.driver is None:
            raise ConfigError(
                f"this works between start() and finish() (this runner is {self.phase})"
            )
        self.driver.adopt(state)
        return self.driver

    def step(
        self, state: TrainState, metrics: Mapping[str, Any] | None, rate: Any = None
    ) -> TrainState:
        """`rate` is the one that the update was made with, if the optimizer no longer has it."""
        driver = self.driver
        if driver is None or state is not driver.state or self.phase != "running":
            driver = self.driver_at(state)
            state = driver.state
        if state.stopped is not None:
            raise ConfigError(
                f"the run has stopped ({state.stopped.message}), and the loop took another step. "
                "Check state.stopped before each step, the first included."
            )
        if not self._has_stepped:
            self._after_first_step(state)
        world = self._world
        rate = self.optimizers.applied_rates() if rate is None else rate
        event = world.measure(state.step + 1, {} if metrics is None else metrics, rate)
        latest = world.ready[-1] if world.ready else None
        state = driver.step(event)
        if latest is not None and (state.stopped or world.clock >= self._next_progress):
            self._show_progress(state, latest)
        if world.letters:
            obey_letters(self, world, driver)
            state = driver.state
        if self._observer and self._observer.see_step(state, self.objects, metrics or {}, rate):
            return driver.dispatch(Interrupted("check_resume"))
        return state

    def _after_first_step(self, state: TrainState) -> None:
        self._has_stepped = True
        if not self._own:
            return
        for cursor in cursors(self._own).values():
            cursor._note_first_step()
        try:
            self.ranks.all_do(self.validation.check_savable)
        except CheckpointError as error:
            if oversights.is_known_to_save(self._policy, state):
                raise
            warnings.warn(f"any save will fail: {error}", stacklevel=4)

    def _show_progress(self, state: TrainState, latest: Measured) -> None:
        self._next_progress = perf_counter() + _PROGRESS_SECONDS
        rate = {} if latest.lr is None else {"lr": latest.lr}
        self.trackers.progress(state, {**latest.metrics, **rate})
        if self.logs.journal is not None:
            self.logs.journal.flush()
        if self.ranks.size == 1 and not self.store.background.busy:
            self.store.background.wait()
        self._world.note_commits()

    def dispatch(self, state: TrainState, event: Event) -> TrainState:
        driver = self.driver_at(state)
        if isinstance(event, RunStarted | RunEnded | Failed):
            raise ConfigError(f"the runner dispatches {type(event).__name__} itself")
        if isinstance(event, StepEnded):
            counts = {name: Count(each, summed=True) for name, each in event.counts.items()}
            return self.step(driver.state, counts)
        progress.tick()
        return driver.dispatch(self._world.agree(event))

    def log(self, values: Mapping[str, Any]) -> None:
        if self.entrances.repeating is not None:
            return  # logged when the stage was first entered
        if self.driver is None or self.phase == "closed":
            raise ConfigError("log() works between start() and the end of the with block")
        step = self.driver.state.step
        self.trackers.log(loggable(values), step, step)

    def finish(self, state: TrainState) -> TrainState:
        driver = self.driver_at(state)
        self._world.sync()
        state = driver.dispatch(RunEnded())
        self.store.background.wait()
        self._world.sync()
        refuse_letters(self, self._world, driver)
        oversights.warn_of_idle_averages(self.objects, state)
        self._watchdog.stop()
        self.signals.uninstall()
        forget_fillers()
        self.phase = "finished"
        return state

    def _require(self, phase: str, advice: str) -> None:
        if self.phase != phase:
            raise ConfigError(f"{advice} (this runner is {self.phase})")

    def close(self, error: BaseException | None) -> None:
        try:
            if self.driver is not None:
                wind_down(self, self._world, self.driver, error)
            if self._lock is not None:
                self.store.claim.give_back()
        finally:
            self.phase = "closed"
            # A loader's workers take seconds to end if they are left to the garbage collector.
            objects, self.objects = self.objects, {}
            self._own.clear()
            self.optimizers.own_rate.stop_watching()
            self._watchdog.stop()
            self.signals.uninstall()
            if self.logs.journal is not None:
                self.logs.journal.close()
            if self._lock is not None:
                # The folder stays locked for as long as an abandoned background save still writes.
                self.store.background.when_idle(self._lock.release)
        if error is None and self.driver is not None and self._observer is not None:
            self._observer.see_end(self.driver.state, objects)
        if error is None and self.driver is not None and self._world.signal:
            if callable(self._on_signal):
                self._on_signal(self.driver.state)
            elif self._on_signal == "exit":
                exit_for(self._world.signal)
