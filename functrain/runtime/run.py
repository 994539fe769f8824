"""A real run, for a runner or a host. It is the `World` of its driver.

    open ─▶ start ─▶ step, dispatch, log ─▶ finish ─▶ close

It decides nothing, and hands each effect to the layer that carries it out.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from attrs import evolve

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.checkpointer import Checkpointer, Payload
from functrain.checkpoint.lookup import scored_weights
from functrain.checkpoint.ownership import Ownership
from functrain.checkpoint.program import Program, explain
from functrain.checkpoint.record import Record
from functrain.checkpoint.resume_plan import ResumePlan
from functrain.core.config import plain_config
from functrain.core.counts import Count
from functrain.core.description import shown
from functrain.core.driver import Driver
from functrain.core.effects import Effect, Evaluate, Restore, SetRate
from functrain.core.events import (
    Evaluated,
    Event,
    Failed,
    Interrupted,
    RunEnded,
    RunStarted,
    StageEnded,
    StepEnded,
    Told,
)
from functrain.core.reducer import Policy, check_policy
from functrain.core.serialize import to_plain
from functrain.core.state import Kind, TrainState
from functrain.core.world import best_to_restore
from functrain.data.observer import OBSERVER
from functrain.distributed import progress
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError, ConfigError, ResumeWarning
from functrain.runtime import commands, oversights
from functrain.runtime.effects import Effects
from functrain.runtime.evaluation import check_evaluators, evaluate_on_ranks
from functrain.runtime.layouts import find_layout
from functrain.runtime.logs import Logs
from functrain.runtime.options import Options
from functrain.runtime.signals import Signals, exit_for
from functrain.runtime.sync import Sync
from functrain.runtime.watchdog import Watchdog
from functrain.serialization.objects import Average, Cursor, check_objects, cursors
from functrain.serialization.scored import Scored
from functrain.serialization.validation import Validation
from functrain.storage import lock
from functrain.tensors import rng
from functrain.tensors.fillers import forget_fillers
from functrain.tensors.param_groups import Optimizers
from functrain.trackers.report import summary
from functrain.trackers.values import loggable

_PROGRESS_SECONDS = 0.2
# How long an exception waits for a background save, which may be stuck on a dead rank.
_SAVE_GRACE_SECONDS = 5.0
_ANOTHER_STAGES = (
    "These may be an earlier stage's weights, since the best is the run's. If a handler has "
    "replaced a layer, give the later stage's metric another name, or drop its restore_best."
)


class Run:
    """A host adds its `payload`, the objects that this saves, as `hosted`, and `on_effect`, which
    hears of each effect once it is performed.
    """

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        options: Options,
        *,
        payload: Payload | None = None,
        hosted: Mapping[str, Any] | None = None,
        on_effect: Callable[[Effect], object] | None = None,
    ) -> None:
        check_policy("policy", policy)
        self.folder = lock.local(folder)
        self._policy, self._options, self._config = policy, options, plain_config(options.config)
        self._payload, self._on_effect = payload, on_effect
        self._evaluators = check_evaluators(options.evaluate, policy)
        self._own = dict(options.objects)
        self._objects = check_objects({**(hosted or {}), **self._own})
        saves_more = options.export is not None or payload is not None
        self._validation = Validation(self._own, hosted or {}, saves_more=saves_more)
        self._signals, self.ranks = Signals(options.signals), Ranks.of(options.group)
        self._watchdog = Watchdog(options.stall_seconds, self.ranks, self._steps_taken)
        self._logs = Logs(options.trackers, is_main=self.ranks.is_main)
        self._optimizers = Optimizers(self._objects)
        self._effects = Effects(
            self._objects, self._optimizers, options.handlers, self._logs, self.ranks
        )
        self._scored = Scored(self._objects)
        self._observer = OBSERVER.get()
        self._ownership: Ownership | None = None
        self._next_progress, self._has_stepped = 0.0, False
        self.driver: Driver | None = None
        self.phase = "new"
        #: Tells one run from another in a host's checkpoints.
        self.identity = ""

    @property
    def state(self) -> TrainState | None:
        return self.driver.state if self.driver else self._effects.repeating

    def _steps_taken(self) -> int:
        return -1 if self.driver is None else self.driver.state.step

    def _require(self, phase: str, advice: str) -> None:
        if self.phase != phase:
            raise ConfigError(f"{advice} (this runner is {self.phase})")

    # Its life.

    def open(self) -> None:
        self._require("new", "a Runner can be entered once. Make a new one to resume")
        self._watchdog.start(catches_sigterm=self._signals.would_catch_sigterm)
        try:
            self._take_folder()
        except BaseException:
            self._watchdog.stop()
            raise
        self._signals.install()
        self.phase = "entered"

    def _take_folder(self) -> None:
        options, storage = self._options, self._options.storage
        if self._observer is not None:
            self._observer.see_places(self.folder.absolute(), storage)
        if options.fresh:
            old = self.folder
            self.folder = self.ranks.on_main(lambda: lock.make_fresh(old))
            storage = storage and lock.stamp_like(storage, old, self.folder)
        self._root = self.folder.absolute()
        catalog = Catalog(storage or self.folder, options.storage_options, self._root)
        ownership = Ownership(catalog.storage, self._root)
        self._checkpointer = Checkpointer(
            catalog,
            ownership,
            self._own,
            self.ranks,
            payload=self._payload,
            export=options.export,
            background=options.background,
            io_ranks=options.io_ranks,
            on_commit=self._logs.note_commit,
        )
        self.ranks.on_main(lambda: ownership.lock(self.folder))
        self._ownership = ownership
        if storage is None:
            lock.warn_unless_shared(self.folder)

    def carry(self, cursor: Cursor) -> None:
        """Checkpoint it too, unless it is among the objects already."""
        if self.phase == "entered" and all(each is not cursor for each in self._own.values()):
            self._own[Cursor.KEY] = cursor  # which the checkpointer shares

    def start(self, loaded: Record | None = None) -> TrainState:
        """`loaded` is what a host found in the checkpoint that it has loaded."""
        self._require("entered", "call start() once, inside `with Runner(...) as runner:`")
        ranks, checkpointer = self.ranks, self._checkpointer
        self._program = Program(
            self._policy, list(self._own), self._config, self._options.on_change
        )
        ranks.all_do(self._validation.check_savable)
        plan = checkpointer.plan_start(self._program, loaded)
        self.identity = loaded.run if loaded else str(plan.lineage.latest)
        ranks.on_main(lambda: self._prepare_logs(plan))

        self._effects.enter_stages_again(self._policy, plan.state)
        checkpointer.load(plan)
        ranks.all_do(self._validation.note_start)
        if plan.origin:
            # A host has loaded its optimizers already, so how they were built cannot be seen.
            built = {} if self._payload else plan.bookmarks.get("optimizers", {})
            self._optimizers.after_resume(built, plan.state)

        checkpointer.take_over(plan)
        ranks.on_main(lambda: self._open_logs(plan))
        return self._start_driver(plan)

    def _prepare_logs(self, plan: ResumePlan) -> None:
        storage = self._checkpointer.catalog.storage
        apart = None if storage.is_at(self._root) else storage.describe("")
        details = {"ranks": self.ranks.size, "storage": apart, **self._program.recorded()}
        self._logs.prepare(str(plan.lineage.latest), plan, details)

    def _open_logs(self, plan: ResumePlan) -> None:
        if plan.changes:
            message = explain(plan.changes, str(self._root), plan.state.step)
            warnings.warn(message, ResumeWarning, stacklevel=2)
        is_moved = any(each._has_changed for each in cursors(self._own).values())
        is_moved |= plan.load is not None and plan.load.ranks != self.ranks.size
        self._logs.open(self.folder, plan, self._program, is_moved=is_moved)

    def _start_driver(self, plan: ResumePlan) -> TrainState:
        ranks, checkpointer = self.ranks, self._checkpointer
        if self._evaluators and not self._payload:  # a host may evaluate on its own schedule
            oversights.warn_if_nothing_evaluates(self._policy)
        has_stages = ranks.any(any(checkpointer.elsewhere.values()))
        layout = find_layout({**self._objects, **self._own}, ranks, has_stages=has_stages)
        self._is_pipeline = layout.is_pipeline
        self._sync = sync = Sync(
            plan.state,
            ranks,
            layout.data,
            self._signals,
            checkpointer.background,
            self._options.sync_every,
            self._logs.mailbox,
        )
        self.ready, self.fetch, self.record = sync.ready, sync.fetch, self._logs.record
        driver = self.driver = Driver(self._policy, plan.state, self)
        self.phase = "running"
        # Before, for anything that RunStarted saves, and after, as an unbroken run had no restart.
        checkpointer.restore_streams()
        self.record = self._record_while_starting
        state = driver.start(plan.missing, plan.forked)
        self.record = self._logs.record
        checkpointer.restore_streams(finally_=True)
        self._optimizers.after_start(trains_on=not state.stopped)
        if plan.load and ranks.is_main and not _has_a_cursor(plan.load.objects, self._own):
            oversights.warn_if_ranks_changed(state, plan.load.ranks, ranks.size)
        if self._observer is not None:
            self._observer.see_start(self._root, state)
        return driver.heed()

    def _record_while_starting(
        self, event: Event, state: TrainState, effects: Sequence[Effect]
    ) -> None:
        if type(event) is StageEnded:
            self._checkpointer.restore_streams(finally_=True)  # its successor's handler may draw
        self._logs.record(event, state, effects)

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
        sync = self._sync
        rate = self._optimizers.applied_rates() if rate is None else rate
        event = sync.measure(state.step + 1, {} if metrics is None else metrics, rate)
        latest = sync.ready[-1] if sync.ready else None
        state = driver.step(event)
        if latest is not None and (state.stopped or sync.clock >= self._next_progress):
            self._next_progress = perf_counter() + _PROGRESS_SECONDS
            self._logs.show_progress(state, latest)
            if self.ranks.size == 1 and not self._checkpointer.background.busy:
                self._checkpointer.background.wait()
        if sync.commands:
            wait, mailbox = self._checkpointer.background.wait, self._logs.mailbox
            commands.obey(sync.commands, driver, mailbox, self._objection_to, wait, self.log)
            state = driver.state
        if self._observer and self._observer.see_step(state, self._objects, metrics or {}, rate):
            return driver.dispatch(Interrupted("check_resume"))
        return state

    def _after_first_step(self, state: TrainState) -> None:
        self._has_stepped = True
        if not self._own:
            return
        for cursor in cursors(self._own).values():
            cursor._note_first_step()
        try:
            self.ranks.all_do(self._validation.check_savable)
        except CheckpointError as error:
            if oversights.is_known_to_save(self._policy, state):
                raise
            warnings.warn(f"any save will fail: {error}", stacklevel=4)

    def _objection_to(self, told: Told) -> str | None:
        state = self.state or TrainState()
        if told.command == "evaluate" and not self._evaluators:
            return "the runner has no evaluate="
        if told.command == "evaluate" and self._payload and not state.evaluations:
            return "its host has not evaluated so far, and may not be able to"
        try:
            self.ranks.all_do(self._validation.check_savable)
            self.ranks.all_do(lambda: self._validation.check_save("resumable", state.step))
        except CheckpointError as error:
            return f"a command needs a checkpoint, and {error}"
        return None

    def dispatch(self, state: TrainState, event: Event) -> TrainState:
        driver = self.driver_at(state)
        if isinstance(event, RunStarted | RunEnded | Failed):
            raise ConfigError(f"the runner dispatches {type(event).__name__} itself")
        if isinstance(event, StepEnded):
            counts = {name: Count(each, summed=True) for name, each in event.counts.items()}
            return self.step(driver.state, counts)
        if isinstance(event, Evaluated):
            self._scored.end(event.metrics, was_watched=False)
        progress.tick()
        return driver.dispatch(self._sync.agree(event))

    def log(self, values: Mapping[str, Any]) -> None:
        if self._effects.repeating is not None:
            return  # logged when the stage was first entered
        if self.driver is None or self.phase == "closed":
            raise ConfigError("log() works between start() and the end of the with block")
        step = self.driver.state.step
        self._logs.trackers.log(loggable(values), step, step)

    def finish(self, state: TrainState) -> TrainState:
        driver = self.driver_at(state)
        self._sync.sync()
        state = driver.dispatch(RunEnded())
        self._checkpointer.background.wait()
        self._sync.sync()
        if self._logs.mailbox and state.healthy:
            commands.refuse_the_rest(self._sync.commands, self._logs.mailbox, state.step)
        oversights.warn_of_idle_averages(self._objects, state)
        self._watchdog.stop()
        self._signals.uninstall()
        forget_fillers()
        self.phase = "finished"
        return state

    def close(self, error: BaseException | None) -> None:
        objects = dict(self._objects)
        try:
            if self.driver is not None:
                self._wind_down(self.driver, error)
        finally:
            self.phase = "closed"
            # A loader's workers take seconds to end if they are left to the garbage collector.
            self._objects.clear()
            self._own.clear()
            self._scored.close()
            self._options = evolve(self._options, objects=None)
            self._optimizers.own_rate.stop_watching()
            self._watchdog.stop()
            self._signals.uninstall()
            self._logs.close()
            if self._ownership is not None and self.ranks.is_main:
                # The folder stays locked for as long as an abandoned background save still writes.
                self._checkpointer.background.when_idle(self._ownership.close)
        if error is not None or self.driver is None:
            return
        if self._observer is not None:
            self._observer.see_end(self.driver.state, objects)
        if self._sync.signal and callable(self._options.on_signal):
            self._options.on_signal(self.driver.state)
        elif self._sync.signal and self._options.on_signal == "exit":
            exit_for(self._sync.signal)

    def _wind_down(self, driver: Driver, error: BaseException | None) -> None:
        """There is no collective here: the other ranks may be dead or elsewhere."""
        checkpointer, self._effects.alone = self._checkpointer, True
        if not isinstance(error, KeyboardInterrupt):
            checkpointer.background.join(
                _SAVE_GRACE_SECONDS if error and self.ranks.size > 1 else None
            )
        if error is not None and self.phase == "running":
            failed = Failed.from_exception(error)
            with _as_warning("could not handle the failure"):
                driver.dispatch(failed)
            driver.state = driver.state.stop("failed", failed.message)
        state, resumable = driver.state, checkpointer.index.resumable
        with _as_warning("could not complete the journal"):
            is_finished = self.phase == "finished"
            self._logs.note("end", finished=is_finished, state=to_plain(state), durable=True)
        report = summary(
            state, checkpointer.catalog.describe, resumable.name if resumable else None
        )
        self._logs.trackers.close(state, report)
        if error is None:
            checkpointer.background.wait()

    def bookmarks(self) -> dict[str, Any]:
        """For a checkpoint: how far the logs have come, and what run and program this is."""
        return {
            **self._logs.bookmarks(),
            **self._program.recorded(),
            "optimizers": self._optimizers.as_built(),
            "scored": dict(self._scored.names),
            "lineage": dict(self._checkpointer.lineage.cuts),
            **({"run": self.identity} if self._payload else {}),
        }

    # The `World`. `ready`, `fetch` and `record` are set as the run starts.

    @property
    def interruption(self) -> Interrupted | None:
        return self._sync.interruption

    def perform(self, effect: Effect, state: TrainState) -> None:
        if type(effect) is SetRate:
            self._optimizers.apply(effect)
        elif self._effects.alone:
            # One failing handler must not cost the others, or the dump, their turn.
            with _as_warning(f"could not carry out {shown(effect):.80}"):
                self._perform(effect, state)
        else:
            self._perform(effect, state)
        if self._on_effect is not None:
            self._on_effect(effect)

    def _perform(self, effect: Effect, state: TrainState) -> None:
        self._effects.perform(effect, state)
        if isinstance(effect, Restore):
            with self._restoring(effect, state):
                self._checkpointer.restore(effect)

    def restore_best(self, monitor: str, state: TrainState) -> None:
        best = best_to_restore(state, monitor)
        with self._restoring(Restore(str(best.checkpoint), weights_only=True), state):
            manifest = self._checkpointer.restore_best(monitor, best)
            if isinstance(
                average := self._objects.get(scored_weights(manifest, monitor) or ""), Average
            ):
                average._replace_live_weights()

    @contextmanager
    def _restoring(self, effect: Restore, state: TrainState) -> Iterator[None]:
        if effect.weights_only:
            self.ranks.all_do(self._validation.check_has_weights)
        settings = self._optimizers.settings()
        try:
            with self._aside():
                yield
        except CheckpointError as error:
            if len(state.stages) < 2:
                raise
            raise CheckpointError(f"{error} {_ANOTHER_STAGES}") from error
        if effect.weights_only:
            self._optimizers.after_new_weights()
        else:
            self._optimizers.put_back(settings)
        self._logs.note("restored", checkpoint=effect.checkpoint, weights_only=effect.weights_only)

    def can_restore(self, effect: Restore) -> bool:
        if self._effects.alone:
            return True  # finding out takes a collective
        with self._aside():
            return self._checkpointer.can_restore(effect)

    def evaluate(self, request: Evaluate, state: TrainState) -> Event:
        if self.interruption:
            return self.interruption
        with self._aside():
            result = evaluate_on_ranks(
                self._evaluators,
                request,
                self._scored,
                self.ranks,
                lambda: bool(self._signals.received),
                self._is_pipeline,
            )
        if result is None:
            self._sync.sync()
        return result or self.interruption

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        with self._aside():
            if kind == "dump":
                self._checkpointer.dump(state, name, self._objects)
            else:
                self.ranks.all_do(lambda: self._validation.check_save(kind, state.step))
                self._checkpointer.save(state, name, kind, self.bookmarks)

    def remove(self, keep: frozenset[str]) -> None:
        self._checkpointer.remove_all_but(
            keep, lambda names: self._logs.note("removed", checkpoints=names, durable=True)
        )

    def is_cut_off(self) -> bool:
        return False

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work that is not training: it moves neither the random streams nor the throughput."""
        started = perf_counter()
        progress.tick()
        with rng.shielded():
            yield
        progress.tick()
        self._logs.throughput.exclude(perf_counter() - started)


def _has_a_cursor(layouts: Mapping[str, Any], objects: Mapping[str, Any]) -> bool:
    return bool(cursors(objects)) and any(each.get("cursor") for each in layouts.values())


@contextmanager
def _as_warning(what: str) -> Iterator[None]:
    """On the way out, a second failure must not hide the first."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{what}: {error}", stacklevel=3)
