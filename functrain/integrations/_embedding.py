"""What a host's hooks call, and what it provides in return. The same for every host."""

import os
import re
import signal
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from attrs import evolve

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.checkpointer import Export, Payload
from functrain.checkpoint.facts import Facts
from functrain.checkpoint.lookup import best_score, look_up, scored_weights
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.record import Ledger, Record
from functrain.checkpoint.resume_plan import newest_sound
from functrain.checkpoint.verification import until_sound
from functrain.core.declaration import declaration_of
from functrain.core.effects import EnterStage
from functrain.core.events import SKIPPED, EpochEnded, Evaluated, Event
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, check_policy
from functrain.core.state import TrainState
from functrain.data.feed import Feed
from functrain.distributed import progress
from functrain.errors import CheckpointError, ConfigError, EffectError
from functrain.integrations._hosts import numbers_in, only_numbers
from functrain.integrations._stages import StageHandler
from functrain.integrations._updates import Pending, Position, RateWatch
from functrain.runtime.effects import Handler, stages_reached
from functrain.runtime.evaluation import Evaluator, check_evaluators
from functrain.runtime.options import Options
from functrain.runtime.run import Run
from functrain.runtime.world import Hosting
from functrain.serialization.objects import module_of
from functrain.storage import lock
from functrain.tensors import rng
from functrain.tensors.modules import reshard
from functrain.trackers import TensorBoard, Tracker
from functrain.trackers.report import Summary

# Hosts call their weights files model.safetensors, model_1.safetensors and so on.
_HOSTS_FILE = re.compile(r"(adapter_)?model(_\d+)?", re.IGNORECASE)


class Embedding(ABC):
    """A policy inside a loop that it does not own. Subclass it to support another host.

    A subclass says how the host saves, restores, evaluates and stops. From the host's hooks it
    calls `start`, `step`, `end_epoch`, and `finish` or `fail`. docs/frameworks.md has a whole one.

    Args:
        policy: What decides, usually a `chain`.
        folder: Where the run keeps its checkpoints and logs.
        objects: What to checkpoint besides what the host saves, such as a `WeightAverage`.
        evaluate: A function that returns metrics, or a dict of them for named evaluations. A
            policy's requests go to it, and by default to the host's own way to evaluate.
        trackers: Where logs go. The default is TensorBoard and a closing summary.
        handlers, config, fresh, sync_every, export: As in `Runner`.
        signals, on_signal, on_change, accept, stall_seconds, deadline: As in `Runner`.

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

    #: Ends the error messages about resuming.
    how_to_resume = "Have the host load latest_checkpoint() before it starts."
    #: Whether a policy's rate replaces that of the host's scheduler, where it would be an error.
    overrules_scheduler = False
    #: The file inside a checkpoint's folder that the host loads, if it does not load the folder.
    checkpoint_file = ""

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        *,
        objects: Mapping[str, Any] | None = None,
        evaluate: Evaluator | Mapping[str, Evaluator] | None = None,
        handlers: Mapping[type, Handler] | None = None,
        trackers: Iterable[Tracker] | None = None,
        config: Any = None,
        fresh: bool = False,
        sync_every: int | None = None,
        export: Export | None = None,
        signals: Iterable[int] = (signal.SIGTERM, signal.SIGINT),
        on_signal: Literal["exit", "continue"] | Callable[[TrainState], object] = "exit",
        on_change: Literal["warn", "error"] = "error",
        accept: Iterable[str] = (),
        stall_seconds: float | None = None,
        deadline: float | datetime | None = None,
    ) -> None:
        check_policy("policy", policy)
        check_evaluators(evaluate, policy)
        trackers = [TensorBoard(), Summary()] if trackers is None else trackers
        self._policy, self._options = policy, Options.among(locals())
        self.folder = self._given_folder = lock.local(folder)
        _check_names(self._options.objects, {})
        self._stage_handler: StageHandler | None = None
        if EnterStage in (handlers := self._options.handlers):
            self._stage_handler = StageHandler(handlers[EnterStage], self.after_entering)
            handlers = {**handlers, EnterStage: self._stage_handler}
            self._options = evolve(self._options, handlers=handlers)
        self._hosted_run: Run | None = None
        self._state = TrainState()
        self._loaded: Mapping[str, Any] | None = None
        self._last_record: dict[str, Any] = {}
        self._draft: Manifest | None = None

    # What a user calls.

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
        if self._options.fresh and self.folder == self._given_folder:
            return None
        catalog = Catalog(self.folder)

        def choose(facts: Facts) -> tuple[Manifest | None, tuple[Manifest | None, Facts]]:
            return (chosen := newest_sound(facts, self._options.objects)), (chosen, facts)

        chosen, facts = until_sound(catalog.facts(), choose, self._options.objects, catalog.verify)
        unreadable = facts.unreadable(chosen.state.step if chosen else 0)
        for problem in {**unreadable, **facts.damage}.values():
            warnings.warn(f"ignoring a damaged checkpoint: {problem}", stacklevel=2)
        return str(catalog.path(chosen.name) / self.checkpoint_file) if chosen else None

    def best_checkpoint(self, monitor: Monitor | str | None = None) -> str:
        """What the host should load for the best weights, by `monitor` if there are several."""
        catalog = Catalog(self.folder)

        def verified(facts: Facts) -> Manifest:
            best = look_up(facts, "best", monitor)
            if scored := scored_weights(best, best_score(facts, monitor)[0]):
                raise CheckpointError(
                    f"the best score is that of {scored!r}, and not of the weights in the host's "
                    "file. Load it with functrain.load_weights(folder, model)."
                )
            catalog.verify(best, best.files_for((), streams=False))
            return best

        return str(catalog.path(catalog.decide(verified).name) / self.checkpoint_file)

    def log(self, values: Mapping[str, Any]) -> None:
        """Log `values` at this step: numbers, groups, text, figures, `Image`s, or tensors."""
        self._running().log(values)

    def dispatch(self, event: Event) -> None:
        """Reduce an `event` of your own, on every rank."""
        self._heed(self._running().dispatch(self.state, event))

    # What a subclass provides.

    @abstractmethod
    def save(self, folder: Path, weights_only: bool) -> None:
        """Write the host's checkpoint into `folder`, with `state_dict()` inside. On every rank.

        With `weights_only` it may leave out the optimizer, since nothing will resume from it.
        """

    @abstractmethod
    def restore(self, folder: Path, weights_only: bool) -> None:
        """Load the weights that `save` wrote in `folder`, and the optimizer unless `weights_only`.

        This is no resume: the host's counters and data position must stay as they are.
        """

    @abstractmethod
    def halt(self) -> None:
        """Make the host leave its loop before the next update. It may be called again."""

    def after_entering(self) -> None:
        """The handler of `EnterStage` has run, and may have unfrozen weights or added a group."""
        return

    def evaluate(self) -> Mapping[str, Any]:
        """Evaluate the current weights, and return the metrics."""
        raise EffectError(f"a policy asks for an evaluation, and {type(self).__name__} has none")

    def after_commit(self, resumable: Path) -> None:
        """A checkpoint was published, and `resumable` is the newest to resume from.

        It is called on the main rank.
        """
        return

    def after_close(self) -> None:
        """The run is over, for whatever reason. Undo any change to the host."""
        return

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

    @property
    def handles_stages(self) -> bool:
        """Whether `EnterStage` has a handler, so that a resume needs `enter_stages`."""
        return self._stage_handler is not None

    # What travels inside the host's checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """The `TrainState` and the positions of the logs, as JSON values."""
        if not self.is_running:
            return self._last_record
        # No collective, since a host may ask one rank alone.
        run, state = self._running(), self.state
        ledger = self._position.ledger(state)
        if draft := self._draft:
            record = Record(
                draft.state, run.world.identity, draft.name, draft.kind, draft.bookmarks, ledger
            )
        else:
            record = Record(
                state, run.world.identity, None, "resumable", run.world.bookmarks(state), ledger
            )
        return record.to_plain()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `start` continue from `state_dict`, which `state_dict()` returned."""
        if not self.is_running:
            self._loaded = state_dict or None

    def enter_stages(self, state_dict: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
        """Before the host loads its model and optimizers, prepare them for the stage it was in.

        `state_dict` is what `load_state_dict` will be given, and `objects` what `start` will.
        """
        if self._stage_handler is not None and state_dict and not self.is_running:
            state = Record.from_plain(state_dict).state
            self._stage_handler.head_for(state.stages, objects)
            for effect, then in stages_reached(self._policy, state):
                self._stage_handler(effect, then)

    def may_save(self) -> bool:
        """Before a save of the host's own, show the guards every step. False if it has diverged."""
        state = self._running().driver_at(self.state).catch_up()
        self._heed(state)
        return not (state.stopped and state.stopped.reason == "diverged")

    # What the host's hooks call.

    def open_run(self, objects: Mapping[str, Any]) -> None:
        """Lock the folder, for a host that must do so before it loads. Otherwise `start` does.

        `objects` are as in `start`.
        """
        self.fail(ConfigError("the host started again without finishing"))
        _check_names(self._options.objects, objects)
        self._rate_watch = RateWatch({**objects, **self._options.objects})
        # `fresh` must not move a run that its host resumes in the same process.
        goes_on = self._loaded and self._loaded.get("run") == self._last_record.get("run")
        evaluate = only_numbers(self._options.evaluate or (lambda: self.evaluate()))
        run = Run(
            self._policy,
            self.folder if goes_on else self._given_folder,
            evolve(self._options, evaluate=evaluate, fresh=self._options.fresh and not goes_on),
            Hosting(self._called(), self._payload(objects), objects, self._rate_watch.note),
        )
        run.open()
        self._hosted_run, self.folder = run, run.folder

    def start(
        self,
        objects: Mapping[str, Any],
        *,
        resumed: bool = False,
        feed: Feed | None = None,
        scaler: Any = None,
        at: TrainState | None = None,
    ) -> None:
        """Begin, once the host has loaded any checkpoint. `resumed` says that it has trained.

        `objects` are the host's models and optimizers, by the names that policies use. A `feed`
        is checkpointed as `fit` would. With the host's fp16 `scaler`, steps report `skipped`.
        `at` takes over a job that has trained without functrain, as in `Runner.start`.
        """
        if self._hosted_run is None or self.is_running:
            self.fail(ConfigError("the host started again without finishing"))
            if resumed and not self.will_resume and at is None:
                raise CheckpointError(
                    "the host has trained already, and loaded no checkpoint with a TrainState "
                    f"inside, so the policy would start at step 0. {self.how_to_resume}"
                )
            self.open_run(objects)
        with self.closing_on_error():
            loaded, self._loaded = self._loaded, None
            record = None if loaded is None else Record.from_plain(loaded)
            state, ledger = (
                (record.state, record.ledger) if record else (at or TrainState(), Ledger())
            )
            self._micro_batches, self._position = Pending(), Position(state, ledger)
            if self._stage_handler is not None:
                self._stage_handler.head_for(state.stages, objects)
                self._stage_handler.check_entered(state.stages)
            if feed is not None:
                self._running().carry(feed)
            self._rate_watch.watch(scaler)
            self._heed(self._running().start(record, at=at))
            if self._position.evaluation_was_due(self.state) and self._wants_hosts_score:
                with rng.shielded():
                    scores = self.evaluate()
                self.evaluated(scores)
            if self._position.epoch_is_over(self.state):
                self.end_epoch()

    def step(
        self,
        metrics: Mapping[str, Any] | None = None,
        *,
        updated: bool | None = True,
        last: bool = False,
        evaluation_due: bool = False,
    ) -> None:
        """Report a batch's `metrics`, whether it `updated`, and whether it is the epoch's `last`.

        With `updated=None` the optimizers are watched. An update has the means of its batches'
        `metrics`, and the sums of their counts. `evaluation_due` says that the host is about to
        evaluate by itself, so that a resume from this step's checkpoint makes up for it.
        """
        run, state, rates = self._running(), self.state, self._rate_watch
        self._position.note_batch(state, last=last)
        if updated is None:
            updated = rates.stepped or rates.skips.scale_has_fallen()
        if self._micro_batches or not updated:
            self._micro_batches.add({} if metrics is None else metrics)
        if not updated:
            progress.tick()
            return
        rates.keep_the_policys(overrule=self.overrules_scheduler)
        if self._micro_batches:
            metrics, self._micro_batches = self._micro_batches.result(), Pending()
        if (skipped := rates.skips.take()) is not None:
            metrics = {SKIPPED: skipped, **(metrics or {})}
        self._position.note_update(state, evaluation_due=evaluation_due)
        self._heed(run.step(state, metrics, rates.take_applied()))

    def evaluated(self, metrics: Mapping[str, Any]) -> None:
        """Report the `metrics` of an evaluation that the host made on a schedule of its own.

        It counts unless `policies.evaluate` decides when to evaluate, or this step has a score.
        """
        if self._wants_hosts_score:
            self.dispatch(Evaluated(numbers_in(metrics)))

    def end_epoch(self) -> None:
        """Report that the data ran out. As in a plain loop, a stopped run hears nothing of it."""
        self._running()
        has_begun = (
            self.state.batch or self._micro_batches or self._position.epoch_is_over(self.state)
        )
        if has_begun and not self.state.stopped:
            self.dispatch(EpochEnded())

    def finish(self, *, close: bool = True) -> None:
        """Dispatch `RunEnded` and close the run. After a signal this exits, by default.

        With `close=False` the run stays open until `close_run`.
        """
        with self.closing_on_error():
            self._running().finish(self.state)
        if close:
            self.close_run()

    def fail(self, error: BaseException) -> None:
        """Dispatch `Failed` for `error` and close the run, if it is open. The caller raises."""
        self.close_run(error)

    def close_run(self, error: BaseException | None = None) -> None:
        """Close the logs and free the folder, if the run is open. `finish` and `fail` do this.

        `error` is the exception that ended the run, if one did.
        """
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

    @property
    def _wants_hosts_score(self) -> bool:
        self._running()
        return self.state.healthy and not (
            self.policy_evaluates or self._position.is_scored(self.state)
        )

    def _payload(self, objects: Mapping[str, Any]) -> Payload:
        def reshard_all() -> None:
            # An evaluation leaves FSDP2's root gathered, and a host would take that for the model.
            for module in map(module_of, objects.values()):
                if module is not None:
                    reshard(module)

        def save(folder: Path, draft: Manifest) -> None:
            reshard_all()
            self._draft = draft  # for `state_dict`, which the host asks for in its own way
            try:
                self.save(folder, draft.kind == "weights")
            finally:
                self._draft = None

        def restore(folder: Path, weights_only: bool) -> None:
            reshard_all()
            self.restore(folder, weights_only)

        return Payload(self.how_to_resume, save, restore, self.after_commit)

    def _called(self) -> str:
        """What a user writes to build it, for messages."""
        return "Runner" if type(self).__name__.startswith("_") else type(self).__name__

    def _heed(self, state: TrainState) -> None:
        if state.stopped:
            self.halt()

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
