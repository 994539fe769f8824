"""What a host's hooks call, and what it provides in return. The same for every host."""

import os
import re
import signal
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from attrs import evolve
from torch.optim.lr_scheduler import LambdaLR

from functrain.checkpoint.catalog import FOLDER, Catalog
from functrain.checkpoint.checkpointer import Export, Payload
from functrain.checkpoint.facts import Facts
from functrain.checkpoint.lookup import best_score, look_up, scored_weights
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.record import Ledger, Record
from functrain.checkpoint.resume_plan import newest_sound
from functrain.checkpoint.verification import until_sound
from functrain.core.declaration import declaration_of
from functrain.core.effects import EnterStage, SetRate
from functrain.core.events import SKIPPED, EpochEnded, Evaluated, Event, RunStarted
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, check_policy, reduce
from functrain.core.state import TrainState
from functrain.data.feed import Feed
from functrain.distributed import progress
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError, ConfigError, EffectError
from functrain.integrations._hosts import numbers_in, only_numbers
from functrain.integrations._loading import Loading, is_another_class
from functrain.integrations._notes import notes_in, of_one_rank
from functrain.integrations._updates import Pending, Position, RateWatch
from functrain.runtime.built import Built
from functrain.runtime.evaluation import Evaluator, check_evaluators
from functrain.runtime.handlers import Handler
from functrain.runtime.options import Options
from functrain.runtime.provenance import settings_in
from functrain.runtime.run import Run
from functrain.runtime.settings import has_settings
from functrain.runtime.world import Hosting
from functrain.serialization.objects import module_of
from functrain.storage import lock
from functrain.tensors import rng
from functrain.tensors.modules import reshard
from functrain.tensors.param_groups import bare, is_optimizer
from functrain.tensors.schedulers import is_scheduler
from functrain.trackers import TensorBoard, Tracker
from functrain.trackers.report import Summary

# Hosts call their weights files model.safetensors, model_1.safetensors and so on.
_HOSTS_FILE = re.compile(r"(adapter_)?model(_\d+)?", re.IGNORECASE)

Saved = Mapping[str, Any] | str | os.PathLike[str] | None


class Embedding(ABC):
    """A policy inside a loop that it does not own. Subclass it to support another host.

    A subclass says how the host saves, restores, evaluates and stops. From the host's hooks it
    calls `before_loading`, `start`, `step`, `end_epoch`, and `finish` or `fail`.
    docs/frameworks.md has a whole one.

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
    #: Ends the error messages about a host that has loaded too early.
    how_to_prepare = "Call before_loading before the host loads them."

    _may_load_streams = True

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
        self._built: Built | None = None
        self._last_built: Built | None = None
        self._loading: Loading | None = None
        self._notes: dict[str, Any] = {}
        self._gathered: Mapping[str, Any] = {}
        # While the host is between two steps: the streams that a save would have.
        self._streams_between_steps: Mapping[str, Any] | None = None
        self._hosted_run: Run | None = None
        self._state = TrainState()
        self._loaded: Mapping[str, Any] | None = None
        self._last_record: dict[str, Any] = {}
        self._draft: Manifest | None = None

    # What a user calls.

    @property
    def state(self) -> TrainState:
        """The policy's state, as of now. While the host trains, it may be set to an edited one."""
        if (run := self._hosted_run) and run.driver:
            return run.driver.state
        return (self._built and self._built.repeating) or self._state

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
        if self._options.fresh and self.folder == self._given_folder:
            raise CheckpointError(
                f"with fresh=True the run is not in {self.folder}, and it has not started in this "
                "process. Give its own folder, with no fresh=True."
            )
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
        if not (self._built and self._built.repeating):  # it was logged as the stage first began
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

    def set_rate(self, effect: SetRate) -> None:
        """Apply a schedule's `effect`, in a host that gives `start` no optimizer of torch's."""
        raise EffectError(
            f"a policy sets {effect.setting!r}, and nothing here can apply that. Give start() the "
            f"optimizer, or give {type(self).__name__} a set_rate(effect) if that is not torch's."
        )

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
        """Whether `EnterStage` has a handler, which may change the shape of what is loaded."""
        return EnterStage in self._options.handlers

    # What travels inside the host's checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """The `TrainState` and the positions of the logs, as JSON values."""
        if not self.is_running:
            return self._last_record
        # No collective, since a host may ask one rank alone.
        run, state = self._running(), self.state
        ledger = self._position.ledger(state)
        if draft := self._draft:
            bookmarks = {**draft.bookmarks, **self._gathered}
            record = Record(
                draft.state, run.world.identity, draft.name, draft.kind, bookmarks, ledger
            )
        else:
            notes = of_one_rank(self._own_notes() | {"streams": rng.capture()}, run.ranks)
            bookmarks = {**run.world.bookmarks(state), **notes}
            record = Record(state, run.world.identity, None, "resumable", bookmarks, ledger)
        return record.to_plain()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `start` continue from `state_dict`, which `state_dict()` returned."""
        if not self.is_running:
            self._loaded = state_dict or None

    def before_loading(self, saved: Saved, objects: Mapping[str, Any]) -> None:
        """Before the host loads, note how the program built `objects`, and enter the run's stages.

        `saved` is the path that `latest_checkpoint()` gave, or what `load_state_dict` will be
        given. It is None for a new run. `objects` are as in `start`.
        """
        if self.is_running:
            return
        origin, was_loading = _origin(saved), self._loading is not None
        built = self._built_of(objects, origin.state.stages if origin else ())
        if not was_loading:
            built.note_seed(keeps_streams=self._may_load_streams)
        if origin:
            self._end_loading()
            built.enter_again(self._policy, origin.state)
            then, hosted = settings_in(origin.bookmarks, Ranks.of()), origin.bookmarks.get("hosted")
            self._loading = Loading(built.objects, self._compared(objects), then, hosted)

    def enter_stages(self, state_dict: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
        """The same as `before_loading`, with a `state_dict` and the `objects`."""
        self.before_loading(state_dict, objects)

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
        # `fresh` must not move a run that its host resumes in the same process.
        goes_on = self._loaded and self._loaded.get("run") == self._last_record.get("run")
        evaluate = only_numbers(self._options.evaluate or (lambda: self.evaluate()))
        run = Run(
            self._policy,
            self.folder if goes_on else self._given_folder,
            evolve(self._options, evaluate=evaluate, fresh=self._options.fresh and not goes_on),
            self._hosting(objects),
        )
        self._rate_watch = RateWatch(
            run.world.objects, run.world.optimizers, self.overrules_scheduler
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
            self._start(
                objects, None if loaded is None else Record.from_plain(loaded), at, feed, scaler
            )

    def _start(
        self,
        objects: Mapping[str, Any],
        record: Record | None,
        at: TrainState | None,
        feed: Feed | None,
        scaler: Any,
    ) -> None:
        run, self._ledger = self._running(), record.ledger if record else Ledger()
        self._position = Position(record.state if record else at or TrainState(), self._ledger)
        self._micro_batches, self._has_stepped = Pending(), False
        self._are_batches_known = True
        self._notes, is_own = notes_in(record.bookmarks if record else {}, run.ranks)
        self._origin_folder = self._folder_of(record)
        built = self._as_built(objects, record)
        # A host's own checkpoint has only the streams of the rank that wrote it.
        built.is_repeatable = not record or bool(record.checkpoint) or run.ranks.size == 1
        self._before_start(built, record, is_own)
        if feed is not None:
            run.carry(feed)
        self._rate_watch.watch(scaler)
        self._heed(run.start(record, built, at))
        self._built, self._last_built = None, built
        if is_own and "streams" in self._notes and not run.world.has_accepted("seed"):
            rng.restore(self._notes["streams"])
        self._after_start()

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
        self._streams_between_steps = None
        if updated is None:
            updated = rates.stepped or rates.skips.scale_has_fallen()
        if self._micro_batches or not updated:
            self._micro_batches.add({} if metrics is None else metrics)
        if not updated:
            progress.tick()
            return
        is_first, self._has_stepped = not self._has_stepped, True
        if state.stopped and is_first and self._origin_folder:
            # Some hosts take a batch before they look whether they are to stop.
            self._restore(self._origin_folder, weights_only=False)
            self._position = Position(state, self._ledger)
            self.halt()
            return
        rates.keep_the_policys()
        if self._micro_batches:
            if self._are_batches_known and run.world.feeds.is_read_beyond(state):
                self._note_unknown_batches("the loop made one update of several of a feed's steps")
            metrics, self._micro_batches = self._micro_batches.result(), Pending()
        if (skipped := rates.skips.take()) is not None:
            metrics = {SKIPPED: skipped, **(metrics or {})}
        self._position.note_update(state, evaluation_due=evaluation_due)
        self._heed(run.step(state, metrics, rates.take_applied()))
        if evaluation_due:
            self._streams_between_steps = rng.capture()

    def evaluated(self, metrics: Mapping[str, Any]) -> None:
        """Report the `metrics` of an evaluation that the host made on a schedule of its own.

        It counts unless `policies.evaluate` decides when to evaluate, or this step has a score.
        """
        self._streams_between_steps = None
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
        """Dispatch `Failed` for `error` and close the run, if it is open. The caller raises.

        If what failed is an evaluation that `step` said was due, the finished steps are saved.
        """
        run, streams = self._hosted_run, self._streams_between_steps
        try:
            if run and streams and isinstance(error, Exception):
                rng.restore(streams, same_process=True)
                run.save_before(error)
        finally:
            self.close_run(error)

    def close_run(self, error: BaseException | None = None) -> None:
        """Close the logs and free the folder, if the run is open. `finish` and `fail` do this.

        `error` is the exception that ended the run, if one did.
        """
        if (run := self._hosted_run) is None:
            return
        self._end_loading()
        # For a host that saves after the end. A full disk must not keep the folder locked.
        with suppress(Exception):
            self._last_record = self.state_dict()
        try:
            self._rate_watch.unwatch()
            run.close(error)
        finally:
            self._state, self._hosted_run = self.state, None
            self._built = self._streams_between_steps = None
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

    def _note_unknown_batches(self, reason: str) -> None:
        """For `batch_at`, which would otherwise take a feed's place for that of the step."""
        self._are_batches_known = False
        self._running().world.logs.note("feed", step=self.state.step, unknown=reason)

    def _hosting(self, objects: Mapping[str, Any]) -> Hosting:
        schedulers = [name for name, each in objects.items() if is_scheduler(each)]
        return Hosting(
            self._called(),
            Payload(self.how_to_resume, self._save, self._restore, self.after_commit),
            objects,
            others=lambda: None,
            overruled=schedulers if self.overrules_scheduler else (),
            may_evaluate=True,
            finds_its_place=True,
            set_rate=self.set_rate,
        )

    def _save(self, folder: Path, draft: Manifest) -> None:
        self._reshard()
        self._draft = draft  # for `state_dict`, which the host asks for in its own way
        try:
            self.save(folder, draft.kind == "weights")
        finally:
            self._draft = None

    def _restore(self, folder: Path, weights_only: bool) -> None:
        self._reshard()
        self.restore(folder, weights_only)

    def _reshard(self) -> None:
        """An evaluation leaves FSDP2's root gathered, and a host would take that for the model."""
        for module in map(module_of, self._running().world.objects.values()):
            if module is not None:
                reshard(module)

    def _folder_of(self, record: Record | None) -> Path | None:
        """That of the checkpoint which the host has loaded, if it is one of this run's."""
        folder = record and record.checkpoint and Catalog(self.folder).path(record.checkpoint)
        return folder if folder and folder.is_dir() else None

    def _will_train(self, record: Record) -> bool:
        state = record.state
        return not (state.stopped and reduce(self._policy, state, RunStarted())[0].stopped)

    def _own_notes(self) -> dict[str, Any]:
        """What a resume needs to know of this rank's place in the host's loop."""
        return {}

    def _before_start(self, built: Built, record: Record | None, is_own: bool) -> None:
        """`is_own` says whether the notes are this rank's."""
        return

    def _after_start(self) -> None:
        """Make up for what came after the checkpoint's step."""
        if self._position.evaluation_was_due(self.state) and self._wants_hosts_score:
            self._streams_between_steps = rng.capture()
            self.evaluated(self.evaluate())
        if self._position.epoch_is_over(self.state):
            self.end_epoch()

    # The program as it was built.

    def _compared(self, objects: Mapping[str, Any]) -> Mapping[str, Any]:
        return objects

    def _built_of(self, objects: Mapping[str, Any], stages: Sequence[str]) -> Built:
        """Optimizers outlive a run where a host trains again, and a group is added only once."""
        everything = {**self._compared(objects), **self._options.objects}
        if (built := self._built) is None or not _are_the_same(built.objects, everything):
            built = Built(everything, self._options.handlers, Ranks.of(), self.after_entering)
            self._built, self._last_built = built, self._built or self._last_built
        last = self._last_built
        if last and not built.entered and _have_one_optimizer(last.objects, everything):
            is_on_the_way = last.entered == list(stages[: len(last.entered)])
            built.entered = list(last.entered) if is_on_the_way else []
        return built

    def _as_built(self, objects: Mapping[str, Any], record: Record | None) -> Built:
        stages, earlier = record.state.stages if record else (), self._built
        built, was_guarded = self._built_of(objects, stages), self._loading is not None
        self._end_loading()
        if not (record and self._may_load_streams and built is earlier):
            built.note_seed()
        if record is None:
            return built
        if self.handles_stages and built.entered != list(stages):
            raise ConfigError(
                f"the host has loaded a checkpoint of the stage {stages[-1]!r} before the handler "
                f"of EnterStage prepared the model and the optimizer for it. {self.how_to_prepare}"
            )
        then = settings_in(record.bookmarks, Ranks.of())
        if built is not earlier:
            for name in (each for each in objects if each in then):
                self._check_is_as_built(name, objects[name], then[name])
            built.settings.take_as_loaded(objects)
        for name in () if was_guarded else objects:
            if is_another_class(objects[name], then.get(name, {})):
                raise ConfigError(
                    f"the host has given {name!r} the saved state of another class. "
                    + self.how_to_resume
                )
        built.settings.look_again(then)
        return built

    def _check_is_as_built(self, name: str, value: Any, then: Mapping[str, Any]) -> None:
        """A load replaces an object's settings, but for an optimizer's defaults and functions."""
        if is_optimizer(value):
            saved = [each for each in then.values() if not each.get("late")]
            is_known = any(
                all(
                    has_settings(group, type(bare(value)), each)
                    for group, each in zip(groups, saved, strict=False)
                )
                for groups in self._likely_groups(bare(value))
            )
        else:
            is_known = isinstance(value, LambdaLR) or not is_scheduler(value)
        if not is_known:
            raise ConfigError(
                f"the host has loaded the settings of {name!r} before functrain saw them, so an "
                f"edit of the program would be ignored. {self.how_to_prepare}"
            )

    def _likely_groups(self, optimizer: Any) -> Iterator[Sequence[Mapping[str, Any]]]:
        yield [getattr(optimizer, "defaults", {})] * len(optimizer.param_groups)

    def _end_loading(self) -> None:
        if self._loading is not None:
            self._loading.close()
        self._loading = None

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


def _origin(saved: Saved) -> Manifest | Record | None:
    if not isinstance(saved, str | os.PathLike):
        return Record.from_plain(saved) if saved else None
    path = Path(saved).resolve()
    folder = next((each for each in (path, path.parent) if each.parent.name == FOLDER), None)
    entry = folder and Catalog(folder.parent.parent).entry(folder.name)
    return entry if isinstance(entry, Manifest) else None


def _are_the_same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """A host may wrap its model in between."""
    return one.keys() == other.keys() and _have_one_optimizer(one, other)


def _have_one_optimizer(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    ids = [[id(bare(e)) for e in each.values() if is_optimizer(e)] for each in (one, other)]
    return ids[0] == ids[1]


def _check_names(extras: Mapping[str, Any], hosted: Mapping[str, Any]) -> None:
    for name in extras:
        if name in hosted or _HOSTS_FILE.fullmatch(name):
            raise ConfigError(
                f"the name {name!r} is for what the host saves, and objects[{name!r}] is "
                "something else. Hand it to the host, or give it another name."
            )
