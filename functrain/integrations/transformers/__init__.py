"""Policies inside the `Trainer` of transformers.

A Trainer's callback can only ask for an evaluation or a save at a later time, and hears of neither
the loss nor an exception. This one therefore finds its Trainer, and wraps a few of that
instance's methods for as long as it trains.
"""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from functrain.checkpoint.catalog import FOLDER
from functrain.core import checks
from functrain.core.counts import Count, add_up, split_counts
from functrain.core.reducer import Policy
from functrain.core.state import TrainState, step_of
from functrain.distributed import progress
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, EffectError, MetricError
from functrain.integrations._adapter import EVALUATION, Adapter
from functrain.integrations._hosts import call_early, is_users, overridden, requires
from functrain.integrations._notes import Notes
from functrain.serialization import tree
from functrain.tensors import rng
from functrain.tensors.parallelism import refuse_unaveraged

with requires("transformers", "transformers", "accelerate"):
    import accelerate  # noqa: F401  (the Trainer would miss it only later)
    from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import ExportableState
    from transformers.trainer_utils import has_length

from functrain.integrations.accelerate._fsdp import check_fsdp
from functrain.integrations.transformers import _private as private
from functrain.integrations.transformers._attempts import KEY, Attempts, objects_of
from functrain.integrations.transformers._layout import batches_done, layout_of, objections
from functrain.integrations.transformers._order import Order

__all__ = ["PolicyCallback"]

_LINK = re.compile(r"checkpoint-\d+")
_EPOCH_HOOKS, _EPOCH_EVALUATION = "hooks of the epoch", "evaluation of the epoch"


class PolicyCallback(Adapter, TrainerCallback):
    """Runs `policy` in `trainer.train`, with its checkpoints and logs in `folder`.

    Monitors take the Trainer's names, such as "eval_loss". To resume, pass
    `resume_from_checkpoint=callback.latest_checkpoint()`, or True.

    Args:
        policy: What decides on rates, evaluations, checkpoints and stopping.
        folder: The run's folder, which may be the Trainer's `output_dir`.
        counts: A Trainer's step returns only a loss, so this gives the counts of each batch, as in
            `lambda inputs: {"tokens": Count(inputs["input_ids"].numel())}`.

    The other `options` are those of `Embedding`.

    >>> from functrain import policies
    >>> callback = PolicyCallback(policies.stop_after(steps=100), "runs/none-yet")
    >>> callback.state.step, callback.latest_checkpoint()
    (0, None)
    """

    how_to_resume = (
        "To resume, call trainer.train(resume_from_checkpoint=callback.latest_checkpoint())."
    )
    how_to_prepare = "Pass this callback in Trainer(callbacks=[...]), and not to add_callback."
    overrules_scheduler = True  # a Trainer always has one
    reader = "the Trainer"

    _may_load_streams = True
    _trainer: Any = None
    _attempts: Attempts | None = None
    _overrides = ExitStack()  # stays empty: each run has its own

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        *,
        counts: Callable[[Any], Mapping[str, Count]] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(policy, folder, **options)
        if counts is not None:
            checks.function("counts", counts, "a function from a batch to a dict of Counts")
        self._count = counts

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer = _calling_trainer(state)[0]
        self._attempts = Attempts(self._trainer, self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, self._ignored_keys = _calling_trainer(state)
        _check(trainer)
        check_fsdp(trainer.accelerator, handles_stages=self.handles_stages)
        attempts = self._attempts if self._attempts and self._attempts.trainer is trainer else None
        self._check_attempts(trainer, is_wrapped=attempts is not None)
        if self.is_running:
            self.fail(ConfigError("the Trainer started again without finishing"))
        self._trainer, self._loss, self._is_wrapped = trainer, 0.0, attempts is not None
        self._has_begun_an_epoch = self._ran_out = False
        self._counted: list[dict[str, Count]] = []
        self._evaluation: Mapping[str, Any] | None = None
        self._loader, self._fetches, self._draws = kwargs["train_dataloader"], 0, True
        self._layout, self._epochs_before = layout_of(trainer, self._loader), 0
        self.load_state_dict(state.stateful_callbacks.get(KEY, {}))
        _put_back(self._others(), state.stateful_callbacks if state.global_step else {})
        if attempts and attempts.checkpoint:
            private.load_streams(trainer, attempts.checkpoint)
        methods = private.wrapped(
            trainer,
            epoch=self._run_epoch,
            step=self._training_step,
            rate=self._applied_rate,
            evaluation=self._scheduled_evaluation,
            save=self._scheduled_save,
            after_step=self._after_step,
            streams=self._load_streams,
            batches=self._fetch,
        )
        self._overrides = ExitStack()
        self._overrides.enter_context(overridden(trainer, methods))
        self._order = Order(self._loader)
        self._overrides.enter_context(self._order.standing_in())
        try:
            objects = objects_of(trainer, self)
            self.start(objects, resumed=state.global_step > 0, scaler=trainer.accelerator.scaler)
        except BaseException:
            self.after_close()
            raise

    def _check_attempts(self, trainer: Any, *, is_wrapped: bool) -> None:
        if self.handles_stages and not is_wrapped:
            problem = "EnterStage could not be handled in time for a resume"
            raise ConfigError(f"{problem}. {self.how_to_prepare}")
        if trainer.args.auto_find_batch_size:
            private.note_batch_size(trainer)
            if not is_wrapped:
                problem = "auto_find_batch_size would fail if memory ran out after a checkpoint"
                raise ConfigError(f"{problem}. {self.how_to_prepare}")

    def likely_groups(self, optimizer: Any) -> Iterator[Sequence[Mapping[str, Any]]]:
        yield private.groups_as_built(self._trainer)

    def _others(self) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if each is not self]

    def _early(self, hook: str) -> list[Callable[[], ExitStack | None]]:
        """This hook of each callback that comes after this one."""
        handler = self._trainer.callback_handler
        later = handler.callbacks[handler.callbacks.index(self) + 1 :]
        return [partial(call_early, e, hook, partial(self._call, e, hook)) for e in later]

    def _call(self, callback: Any, hook: str) -> None:
        trainer = self._trainer
        with overridden(trainer.callback_handler, {"callbacks": [callback]}):
            trainer.callback_handler.call_event(hook, trainer.args, trainer.state, trainer.control)

    # Going on from a checkpoint.

    def notes(self) -> Notes:
        return {
            "layout": self._layout,
            "draws": self._draws,
            "ran out": self._ran_out,
            "order": None if self._ran_out else self._order.place(with_noise=self._draws),
        }

    def seek(self, state: TrainState, is_own: bool) -> list[str]:
        self._draws = self.saved_notes.get("draws", True)
        self._order.go_on(
            self.saved_notes.get("order"), batches_done(self._trainer, self._layout), is_own=is_own
        )
        return objections(self._trainer, self.saved_notes.get("layout"), self._layout)

    def is_repeatable(self, state: TrainState) -> bool:
        """Workers do not load what the Trainer skips, so their streams are others after it."""
        workers = self._trainer.args.dataloader_num_workers
        if not self._is_wrapped or (workers and self._trainer.args.dataloader_persistent_workers):
            return False
        is_noisy = workers or (self._draws and not self._order.has_the_noise)
        return self.saved_notes.get("ran out") or not is_noisy

    def make_up(self) -> None:
        trainer, owed = self._trainer, list(self.owed)
        self._ran_out = self.epoch_is_over or (not self.state.batch and self.state.step > 0)
        self._epochs_before = (
            0 if has_length(self._loader) else self.state.epoch + self.epoch_is_over
        )
        if self.state.healthy and (owed or self.owes_evaluation or self.epoch_is_over):
            for call in self._early("on_train_begin"):
                self._overrides.enter_context(call() or ExitStack())
            self._has_begun_an_epoch = True
            if EVALUATION in owed or (self.owes_evaluation and not owed):
                self._evaluate_as_scheduled()
            if _EPOCH_HOOKS in owed:
                trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            if _EPOCH_EVALUATION in self.owed:
                self._evaluate_as_scheduled()
            if self.epoch_is_over:
                self.after_hooks(ends_epoch=True)
            self._has_begun_an_epoch = False
        self._streams, self._callback_states = rng.capture(), _states_of(self._others())
        if self.has_accepted("data"):
            self._order.forget()
        elif self._is_wrapped and self._order.has_the_noise:
            self._order.streams = self._streams

    def _evaluate_as_scheduled(self) -> None:
        private.evaluate_as_scheduled(self._trainer, self._ignored_keys)
        self._report_evaluation()

    def _load_streams(self, load: Callable[[str], None], checkpoint: str) -> None:
        """They were loaded as the run started. To find its place, the Trainer has drawn since."""
        if not (self._is_wrapped or self.has_accepted("seed")):
            load(checkpoint)
        elif self._fetches and self._order.streams is None:
            rng.restore(self._streams, same_process=True)

    def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The first batch has drawn the epoch's order too, so the second tells of any noise."""
        self._fetches += 1
        if self._fetches > 2:
            return fetch(*args, **kwargs)
        before, batches = rng.capture(), fetch(*args, **kwargs)
        if self._fetches == 1:
            self.refuse_data(Ranks.of().combine(self._order.objections(), max))
            self._order.forget()
        else:
            self._draws = not tree.is_same(before, rng.capture())
        return batches

    # Training.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        metrics: dict[str, Any] = {"loss": self._loss, **add_up(self._counted)}
        self._loss, self._counted = 0.0, []
        self._ran_out = has_length(self._loader) and float(state.epoch).is_integer()
        by_epoch = args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
        is_due = control.should_evaluate or (self._ran_out and by_epoch)
        self.owed = [_EPOCH_HOOKS] * self._ran_out
        if self._ran_out and any(
            is_users(e, "on_epoch_end", "transformers") for e in self._others()
        ):
            self.expect_hooks_with_memory()
        note_evaluation = partial(self._expect_evaluation, EVALUATION)
        self.early = [*self._early("on_step_end"), note_evaluation]
        self.step(metrics, last=self._ran_out, evaluation_due=is_due)
        self.early = []

    def _expect_evaluation(self, name: str) -> None:
        """Any callback may ask for one."""
        if self._trainer.control.should_evaluate and name not in self.owed:
            self.owed = [name, *self.owed]

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        progress.tick()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (self._ran_out or not control.should_training_stop):
            return
        for call in self._early("on_epoch_end"):
            call()
        self.owed, self._ran_out = [], True
        # A checkpoint at the end of the epoch must know of the epoch's evaluation.
        self._expect_evaluation(_EPOCH_EVALUATION)
        if not self.owed:
            self.after_hooks(ends_epoch=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.finish()

    def halt(self) -> None:
        self._trainer.control.should_training_stop = True

    def after_entering(self) -> None:
        refuse_unaveraged(self._trainer.model_wrapped)

    def after_close(self) -> None:
        self._overrides.close()

    # The Trainer's methods, each given the original first.

    def _run_epoch(self, run: Callable[..., None], **kwargs: Any) -> None:
        trainer, is_first = self._trainer, not self._has_begun_an_epoch
        self._has_begun_an_epoch = True
        # The Trainer takes one step before it looks at either of these.
        if self.state.stopped or trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
            return
        self._ran_out = False
        if is_first and self.state.batch:  # the callbacks have seen this epoch begin once before
            _put_back(self._others(), self._callback_states)
        if self._epochs_before:
            # It takes data with no length for one endless epoch, and would skip all of this one.
            done = self.state.batch * trainer.args.gradient_accumulation_steps
            kwargs["epoch"] += self._epochs_before
            kwargs.update(epochs_trained=self._epochs_before, steps_trained_in_current_epoch=done)
        with self.closing_on_error():
            run(**kwargs)

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The Trainer's own total hides NaN. Its parts are scaled to add up to the mean."""
        if self._count is not None:  # first, as the Trainer may take the labels out
            others, counts = split_counts(self._count(args[1]))
            if others:
                raise MetricError(f"counts= must return only Counts. Wrap {min(others)!r} in one.")
            self._counted.append(counts)
        loss = step(*args, **kwargs)
        self._loss = self._loss + loss.detach().float().reshape(())
        return loss

    def _applied_rate(self, from_scheduler: Callable[[], float]) -> float:
        """Asked right after the update, for the Trainer's log."""
        return float(self._trainer.optimizer.param_groups[0]["lr"])

    def _after_step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._report_evaluation()

    def _scheduled_evaluation(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.closing_on_error():
            if not self._has_begun_an_epoch:  # eval_on_start comes again with every resume
                with rng.shielded() if self.state.step else nullcontext():
                    return evaluate(*args, **kwargs)
            name = _EPOCH_EVALUATION if _EPOCH_EVALUATION in self.owed else EVALUATION
            self._expect_evaluation(name)
            with self.paying(name):
                self._evaluation = evaluate(*args, **kwargs)
            self._ends_epoch = name == _EPOCH_EVALUATION
        return self._evaluation

    def _report_evaluation(self) -> None:
        """Once the Trainer has noted its own best."""
        if (metrics := self._evaluation) is not None:
            self._evaluation = None
            self.evaluated(metrics)
            if self._ends_epoch:
                self.after_hooks(ends_epoch=True)

    def _scheduled_save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self._report_evaluation()
        if not self.may_save():
            return
        trainer.state.stateful_callbacks[KEY] = self.state_dict()
        # The Trainer would write through a link of this step's name, into a committed checkpoint.
        Ranks.of().on_main(partial(self._unlink, trainer.state.global_step))
        with progress.watching(Path(trainer.args.output_dir)):
            save(*args, **kwargs)

    # The effects.

    def evaluate(self) -> Mapping[str, Any]:
        trainer = self._trainer
        if trainer.eval_dataset is None:
            raise EffectError(
                "a policy asks for an evaluation, and the Trainer has no eval_dataset"
            )
        planned = trainer.control.should_log, trainer.control.should_evaluate
        metrics: Mapping[str, Any] = trainer.evaluate(ignore_keys=self._ignored_keys)
        trainer.control.should_log, trainer.control.should_evaluate = planned
        return metrics

    def may_evaluate(self) -> bool:
        trainer = self._trainer
        hooks = [
            (each, hook) for each in self._others() for hook in ("on_step_end", "on_epoch_end")
        ]
        is_plain = type(trainer) is Trainer and not any(is_users(*e, "transformers") for e in hooks)
        return trainer.args.eval_strategy != "no" or not is_plain

    def also_saved(self) -> Sequence[Any] | None:
        """A subclass may save anything."""
        trainer = self._trainer
        return () if type(trainer) is Trainer and not trainer.is_fsdp_enabled else None

    def save(self, folder: Path, weights_only: bool) -> None:
        trainer = self._trainer
        trainer.store_flos()
        with _under_own_names(trainer):
            private.save(trainer, str(folder), weights_only)
        if trainer.args.should_save:
            states = _states_of([*self._others(), trainer.control])
            trainer.state.stateful_callbacks = {**states, KEY: self.state_dict()}
            trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))

    def restore(self, folder: Path, weights_only: bool) -> None:
        private.load(self._trainer, str(folder), weights_only)

    # resume_from_checkpoint=True looks for output_dir/checkpoint-<step>, so that is made a link.

    def after_commit(self, resumable: Path) -> None:
        self._unlink()
        output = Path(self._trainer.args.output_dir).resolve()
        link = output / f"checkpoint-{step_of(resumable.name)}"
        try:
            if not link.exists():
                output.mkdir(parents=True, exist_ok=True)
                link.symlink_to(os.path.relpath(resumable.resolve(), output), True)
        except (OSError, ValueError) as error:
            warnings.warn(f"cannot link {link}: {error}. {self.how_to_resume}", stacklevel=2)

    def _unlink(self, step: int | None = None) -> None:
        """Remove the links that lead into this run's checkpoints, or the one for `step`."""
        ours = (self.folder / FOLDER).resolve()
        for path in Path(self._trainer.args.output_dir).glob(f"checkpoint-{step or '*'}"):
            if _LINK.fullmatch(path.name) and path.is_symlink() and path.resolve().parent == ours:
                path.unlink()


def _states_of(callbacks: Sequence[Any]) -> Any:
    exportable: Any = [each for each in callbacks if isinstance(each, ExportableState)]
    return deepcopy(TrainerState(stateful_callbacks=exportable).stateful_callbacks)


def _put_back(callbacks: Sequence[Any], states: Mapping[str, Any]) -> None:
    """By default the Trainer saves its callbacks' state, and does not load it."""
    for name, saved in states.items():
        named = (each for each in callbacks if type(each).__name__ == name)
        for callback, state in zip(
            named, saved if isinstance(saved, list) else [saved], strict=False
        ):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, deepcopy(value))


def _under_own_names(trainer: Any) -> AbstractContextManager[None]:
    """`save_pretrained` renames some models' weights, and the Trainer then loads none of those."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if not isinstance(model, PreTrainedModel) or "save_pretrained" in vars(model):
        return nullcontext()
    save = partial(model.save_pretrained, save_original_format=False)
    return overridden(model, {"save_pretrained": save})


def _calling_trainer(state: object) -> tuple[Trainer, list[str] | None]:
    """The Trainer, and the `ignore_keys_for_eval` that its `train` was given."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, Trainer) and owner.state is state:
            return owner, frame.f_locals.get("ignore_keys_for_eval")
        frame = frame.f_back
    raise ConfigError("PolicyCallback works in transformers.Trainer and its subclasses only")


def _check(trainer: Any) -> None:
    if sum(isinstance(each, PolicyCallback) for each in trainer.callback_handler.callbacks) > 1:
        raise ConfigError("a Trainer takes one PolicyCallback. Join the policies with chain.")
    if trainer.args.load_best_model_at_end:
        raise ConfigError(
            "load_best_model_at_end would swap the weights before the policy's last checkpoint. "
            "Leave it out, and add policies.restore_best."
        )
    if trainer.is_deepspeed_enabled:
        raise ConfigError(
            "DeepSpeed steps its own optimizer and scheduler, so a policy cannot drive this Trainer"
        )
