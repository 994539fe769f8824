"""What a host's hooks call, and what it provides in return. The same for every host."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from functrain.checkpoint.record import Ledger, Record
from functrain.core.declaration import declaration_of
from functrain.core.events import SKIPPED, EpochEnded, Evaluated
from functrain.core.state import TrainState
from functrain.data.feed import Feed
from functrain.distributed import progress
from functrain.errors import CheckpointError, ConfigError, EffectError
from functrain.integrations._hosted import Hosted, check_names
from functrain.integrations._metrics import Pending, numbers_in, only_numbers
from functrain.integrations._payload import HostsPayload
from functrain.integrations._position import Position
from functrain.integrations._rates import RateWatch
from functrain.runtime.run import Run
from functrain.runtime.stages import enter_again
from functrain.tensors import rng


class Embedding(Hosted):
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
        signals, on_signal, on_change, stall_seconds: As in `Runner`.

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
        if draft := run.store.writing:
            record = Record(
                draft.state, run.store.run_id, draft.name, draft.kind, draft.bookmarks, ledger
            )
        else:
            record = Record(state, run.store.run_id, None, "resumable", run.bookmarks(), ledger)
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
            enter_again(self._policy, state, self._stage_handler)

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
        check_names(self._extras, objects)
        self._rate_watch = RateWatch({**objects, **self._extras})
        # `fresh` must not move a run that its host resumes in the same process.
        goes_on = self._loaded and self._loaded.get("run") == self._last_record.get("run")
        options: dict[str, Any] = {**self._options, "fresh": False} if goes_on else self._options
        run = Run(
            self._policy,
            self.folder if goes_on else self._given_folder,
            objects=self._extras,
            evaluate=only_numbers(self._evaluators or (lambda: self.evaluate())),
            payload=HostsPayload(self, objects),
            hosted=objects,
            on_effect=self._rate_watch.note,
            **options,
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
    ) -> None:
        """Begin, once the host has loaded any checkpoint. `resumed` says that it has trained.

        `objects` are the host's models and optimizers, by the names that policies use. A `feed`
        is checkpointed as `fit` would. With the host's fp16 `scaler`, steps report `skipped`.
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
            self._micro_batches, self._position = Pending(), Position(state, ledger)
            if self._stage_handler is not None:
                self._stage_handler.head_for(state.stages, objects)
                self._stage_handler.check_entered(state.stages)
            if feed is not None:
                self._running().carry(feed)
            self._rate_watch.watch(scaler)
            self._heed(self._running().start(record))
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
