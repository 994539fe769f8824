"""A real run, for a runner or a host: a driver in a `RealWorld`, and the calls of a loop.

open ─▶ start ─▶ step, dispatch, log ─▶ finish ─▶ close
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

from functrain.checkpoint.program import Change
from functrain.checkpoint.record import Record
from functrain.checkpoint.resume_plan import nothing_to_train
from functrain.core.counts import Count
from functrain.core.declaration import is_declared
from functrain.core.driver import Driver
from functrain.core.events import (
    BatchesSkipped,
    Diverged,
    EpochEnded,
    Evaluated,
    Event,
    Failed,
    Interrupted,
    RunEnded,
    RunStarted,
    StepEnded,
    Told,
)
from functrain.core.foresight import may_save
from functrain.core.printing import printable
from functrain.core.reducer import Policy, check_policy, members
from functrain.core.serialize import to_plain
from functrain.core.state import TrainState, step_name
from functrain.data.feed import Feed
from functrain.distributed import progress
from functrain.errors import CheckpointError, ConfigError, DataError
from functrain.runtime import commands
from functrain.runtime.built import Built
from functrain.runtime.options import Options
from functrain.runtime.rescue import owed_effects
from functrain.runtime.signals import Signals, exit_for
from functrain.runtime.watchdog import Watchdog
from functrain.runtime.world import Hosting, RealWorld, as_warning
from functrain.storage import lock
from functrain.trackers.report import summary

_PROGRESS_SECONDS = 0.2
# How long an exception waits for a background save, which may be stuck on a dead rank.
_SAVE_GRACE_SECONDS = 5.0


class Run:
    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        options: Options,
        host: Hosting | None = None,
    ) -> None:
        check_policy("policy", policy)
        host = host or Hosting()
        self._policy, self._call, self._is_hosted = policy, host.call, host.payload is not None
        self._may_evaluate = host.may_evaluate
        self._storage, self._on_signal = options.storage, options.on_signal
        self._signals = Signals(options.signals)
        self.world = RealWorld(policy, lock.local(folder), options, host, self._signals)
        self.ranks = self.world.ranks
        self._watchdog = Watchdog(options.stall_seconds, self.ranks, self._steps_taken)
        self._observer = self.world.observer
        self._next_progress, self._has_stepped, self._checked_save = 0.0, False, -1
        self._checks_due = [Run._after_first_step, Run._after_second_step]
        self.driver: Driver | None = None
        self.phase = "new"
        #: Whether the loop is the user's, which may evaluate by itself.
        self.is_own_loop = True

    @property
    def folder(self) -> Path:
        return self.world.folder

    @property
    def state(self) -> TrainState | None:
        return self.driver.state if self.driver else self.world.effects.repeating

    def _steps_taken(self) -> int:
        return -1 if self.driver is None else self.driver.state.step

    def _require(self, phase: str, advice: str) -> None:
        if self.phase != phase:
            raise ConfigError(f"{advice} (this runner is {self.phase})")

    def open(self) -> None:
        self._require("new", "a Runner can be entered once. Make a new one to resume")
        self._watchdog.start(catches_sigterm=self._signals.would_catch_sigterm)
        try:
            if self._observer is not None:
                self._observer.see_places(self.folder.absolute(), self._storage)
            self.world.take_folder()
        except BaseException:
            self._watchdog.stop()
            raise
        self._signals.install()
        self.phase = "entered"

    def carry(self, feed: Feed) -> None:
        """Before the start: the run's own loop, or a host's, will read this feed."""
        if self.phase == "entered":
            self.world.feeds.carry(feed)

    def start(
        self,
        loaded: Record | None = None,
        built: Built | None = None,
        at: TrainState | None = None,
    ) -> TrainState:
        """A host gives what was in the checkpoint that it has `loaded`, and what was `built`."""
        self._require("entered", "call start() once, inside `with Runner(...) as runner:`")
        world = self.world
        world.setup.check_chain(
            has_evaluator=bool(world.evaluators),
            is_own_loop=self.is_own_loop,
            is_hosted=self._is_hosted,
            host_evaluates=self._may_evaluate,
        )
        plan = world.resume(loaded, built, _first_state(at))
        driver = self.driver = Driver(self._policy, plan.state, world)
        self.phase = "running"
        # Before, for anything that RunStarted saves, and after, as an unbroken run had no restart.
        world.checkpointer.restore_streams()
        driver.start(plan.missing, plan.forked)
        world.checkpointer.restore_streams(finally_=True)
        for effect in owed_effects(world.rescue.owed, self._policy):
            world.perform(effect, driver.state)
        world.setup.watch()
        world.rescue.watch(str(plan.lineage.latest), plan.state.step)
        while driver.state.healthy and (event := world.live_check.next_owed()) is not None:
            driver.dispatch(event)
        if world.feeds.ends_its_epoch(driver.state):
            driver.dispatch(EpochEnded())
        world.watch_feeds(plan, lambda: driver.state)
        state = self._follow_up(driver)
        if plan.origin and state.stopped and state.healthy and self.ranks.is_main:
            sys.stderr.write(
                printable(nothing_to_train(self.folder, plan, state, self._call)) + "\n"
            )
        if self._observer is not None:
            self._observer.see_start(world.root, state)
        return driver.heed()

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
        driver, world = self.driver, self.world
        if driver is None or state is not driver.state or self.phase != "running":
            driver = self.driver_at(state)
            state = driver.state
        if state.stopped is not None:
            raise ConfigError(
                f"the run has stopped ({state.stopped.message}), and the loop took another step. "
                "Check state.stopped before each step, the first included. To end a run yourself, "
                "call runner.finish(state.stop(reason, message))."
            )
        if self._checks_due:
            self._checks_due.pop(0)(self, state)
        if state.skipping:
            self._note_skipped(driver)
        if self.ranks.size > 1:
            world.feeds.end_round()
        sync, rescue, divergence = world.sync, world.rescue, world.divergence
        rate = world.optimizers.applied_rates() if rate is None else rate
        event = sync.measure(state.step + 1, {} if metrics is None else metrics, rate)
        latest = sync.ready[-1] if sync.ready else None
        rescue.settle()
        state = driver.step(event)
        is_suspected = divergence is not None and divergence.is_suspected
        if is_suspected or world.setup.noted or rescue.saved_step != self._checked_save:
            state = self._follow_up(driver)
        if latest is not None and (state.stopped or sync.clock >= self._next_progress):
            self._next_progress = perf_counter() + _PROGRESS_SECONDS
            if sync.clock >= world.timesheet.next_note:
                world.logs.note("time", **world.timesheet.note())
            world.logs.show_progress(state, latest)
            if self.ranks.size == 1 and not world.checkpointer.background.busy:
                world.checkpointer.background.wait()
        if sync.commands:
            wait, mailbox = world.checkpointer.background.wait, world.logs.mailbox
            commands.obey(
                sync.commands,
                driver,
                mailbox,
                self._objection_to,
                wait,
                lambda: self.save_unheld("timed"),
                self.log,
            )
            state = self._follow_up(driver)
        if self._observer is None:
            return state
        for told in self._observer.commands_at(state.step):
            state = driver.dispatch(told)
        if cause := self._observer.see_step(state, world.objects, metrics or {}, rate):
            self._interrupt(driver, cause, must_save=self._observer.needs_a_checkpoint)
        return driver.state

    def _note_skipped(self, driver: Driver) -> None:
        self.world.live_check.last_step = 0  # the skip may be newer than the steps that it repeats
        if steps := self.ranks.max(self.world.feeds.skipped(driver.state)):
            driver.dispatch(BatchesSkipped(steps))

    def _interrupt(self, driver: Driver, cause: str, *, must_save: bool) -> None:
        state, world = driver.dispatch(Interrupted(cause)), self.world
        if must_save and world.rescue.saved_step != state.step and not world.diverged(state):
            world.save(state, f"{step_name(state.step)}-interrupted", "resumable")

    def _after_first_step(self, state: TrainState) -> None:
        world, self._has_stepped = self.world, True
        world.buckets.close()
        world.feeds.check_first_step()
        has_own_rate = world.optimizers.own_rate is not None
        self.ranks.all_do(lambda: world.setup.check_first_step(state, has_own_rate=has_own_rate))
        if not world.own:
            return
        try:
            self.ranks.all_do(world.validation.check_savable)
        except CheckpointError as error:
            if may_save(self._policy, state):
                raise
            if not all(map(is_declared, members(self._policy))):  # one of which may save
                world.setup.refuse([Change("unsaved", str(error))])

    def _after_second_step(self, state: TrainState) -> None:
        self.world.setup.note_second_step(state)
        if self.ranks.size == 1:  # several agree on it after their next save
            self.world.setup.refuse(self.world.setup.unsaved_followers)

    def _follow_up(self, driver: Driver) -> TrainState:
        """Deal with what came up in the middle of an event, now that it is settled."""
        world = self.world
        if (divergence := world.divergence) and divergence.is_suspected:
            verdict, divergence.verdict, divergence.is_suspected = divergence.verdict, None, False
            driver.settle(Diverged(verdict)) if verdict else driver.check_weights()
        has_saved = world.rescue.saved_step != self._checked_save
        self._checked_save = world.rescue.saved_step
        if driver.state.stopped:
            return driver.state
        if has_saved and self._has_stepped:
            self.ranks.all_do(world.setup.check_saved)
        with self._saving_if_refused(driver):
            world.setup.refuse_noted()
        if has_saved:
            world.heed_deadline()
        return driver.heed() if has_saved else driver.state

    def save_unheld(self, why: str) -> None:
        """Like an interruption's, its checkpoint is held by nobody, and leaves no mark."""
        if self.driver and may_save(self._policy, state := self.driver.state, resumable=True):
            self.driver.check_weights()
            if self.driver.state is state and not state.stopped:
                self.world.save(state, f"{step_name(state.step)}-{why}", "resumable")

    @contextmanager
    def _saving_if_refused(self, driver: Driver) -> Iterator[None]:
        """Whether or not the policy keeps such checkpoints, as the script will not go on."""
        try:
            yield
        except ConfigError:
            if self.world.rescue.all_can_save(driver.state, "refused"):
                self._interrupt(driver, "a refusal", must_save=True)
            raise

    def save_before(self, error: Exception) -> None:
        """A host has failed between two steps, as in an evaluation of its own."""
        driver, is_running = self.driver, self.phase == "running"
        if driver and is_running and self.world.rescue.is_worth_saving(error, driver.state):
            with as_warning("could not save the finished steps"):
                driver.dispatch(Interrupted(type(error).__name__))

    def _objection_to(self, told: Told) -> str | None:
        state, world = self.state or TrainState(), self.world
        if told.command == "evaluate" and not world.evaluators:
            return "the runner has no evaluate="
        if told.command == "evaluate" and self._is_hosted and not state.evaluations:
            return "its host has not evaluated so far, and may not be able to"
        try:
            self.ranks.all_do(world.validation.check_savable)
        except CheckpointError as error:
            return f"a command needs a checkpoint, and {error}"
        ruin = world.diverged(state)
        return None if ruin is None else f"a command needs a checkpoint, and {ruin.message}"

    def dispatch(self, state: TrainState, event: Event) -> TrainState:
        driver = self.driver_at(state)
        if isinstance(event, RunStarted | RunEnded | Failed):
            raise ConfigError(f"the runner dispatches {type(event).__name__} itself")
        if isinstance(event, StepEnded):
            counts = {name: Count(each, summed=True) for name, each in event.counts.items()}
            return self.step(driver.state, counts)
        if isinstance(event, Evaluated):
            self.world.scored.end(event.metrics, was_watched=False)
        if isinstance(event, EpochEnded) and driver.state.skipping and driver.state.healthy:
            self._note_skipped(driver)
        progress.tick()
        if self.world.live_check.has_had(event, driver.state.step):
            return driver.state
        driver.dispatch(self.world.sync.agree(event))
        return self._follow_up(driver)

    def log(self, values: Mapping[str, Any]) -> None:
        if self.world.effects.repeating is not None:
            return  # logged when the stage was first entered
        if self.driver is None or self.phase == "closed":
            raise ConfigError("log() works between start() and the end of the with block")
        step = self.driver.state.step
        self.world.logs.log(values, step, step)

    def finish(self, state: TrainState) -> TrainState:
        driver = self.driver_at(state)
        self.world.sync.sync()
        if self._has_stepped and driver.catch_up().healthy:
            with self._saving_if_refused(driver):
                self.world.setup.check_end(driver.state)
        state = driver.dispatch(RunEnded())
        self.world.checkpointer.background.wait()
        self.world.sync.sync()
        if self.world.logs.mailbox and state.healthy:
            commands.refuse_the_rest(self.world.sync.commands, self.world.logs.mailbox, state.step)
        self._watchdog.stop()
        self._signals.uninstall()
        self.world.feeds.close()
        self.phase = "finished"
        return state

    def close(self, error: BaseException | None) -> None:
        world, driver = self.world, self.driver
        objects = dict(world.objects)
        try:
            if driver is not None:
                try:
                    # What is refused about a batch is refused before its update.
                    is_left = isinstance(error, DataError | None) and self.phase == "running"
                    if is_left and world.rescue.all_want_to_save(driver.state, "left"):
                        driver.dispatch(Interrupted("the end of the with block"))
                finally:
                    self._wind_down(driver, error)
        finally:
            self.phase = "closed"
            self._watchdog.stop()
            self._signals.uninstall()
            world.close()
        if error is not None or driver is None:
            return
        if self._observer is not None:
            self._observer.see_end(driver.state, objects)
        if world.sync.signal and callable(self._on_signal):
            self._on_signal(driver.state)
        elif world.sync.signal and self._on_signal == "exit":
            exit_for(world.sync.signal)

    def _wind_down(self, driver: Driver, error: BaseException | None) -> None:
        """There is no collective here: the other ranks may be dead or elsewhere."""
        checkpointer, self.world.effects.alone = self.world.checkpointer, True
        if not isinstance(error, KeyboardInterrupt):
            checkpointer.background.join(
                _SAVE_GRACE_SECONDS if error and self.ranks.size > 1 else None
            )
        if error is not None and self.phase == "running":
            failed = Failed.from_exception(error)
            with as_warning("could not handle the failure"):
                driver.dispatch(failed)
            driver.state = driver.state.stop("failed", failed.message)
        state, resumable = driver.state, checkpointer.index.resumable
        with as_warning("could not write the last logs"):
            self.world.logs.settle()
        with as_warning("could not complete the journal"):
            is_finished = self.phase == "finished"
            self.world.logs.note(
                "end",
                finished=is_finished,
                state=to_plain(state),
                durable=True,
                **self.world.timesheet.note(),
            )
        report = summary(
            state, checkpointer.catalog.describe, resumable.name if resumable else None
        )
        self.world.logs.close_trackers(state, report)
        if error is None:
            checkpointer.background.wait()


def _first_state(at: TrainState | None) -> TrainState:
    if at is not None and (not isinstance(at, TrainState) or at.checkpoints or at.stages):
        raise ConfigError(
            "at must be a TrainState with the job's counters, such as TrainState(step=500), and no "
            f"checkpoints or stages. To go on from a functrain run, use fork. Got {at!r:.80}"
        )
    return at or TrainState()
