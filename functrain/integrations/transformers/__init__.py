"""Policies inside the `Trainer` of transformers.

A Trainer's callback can only ask for an evaluation or a save at a later time, and hears of neither
the loss nor an exception. This one therefore finds its Trainer, and wraps a few of that
instance's methods for as long as it trains.
"""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from functrain.checkpoint.catalog import FOLDER
from functrain.core import checks
from functrain.core.counts import Count, add_up, split_counts
from functrain.core.reducer import Policy
from functrain.core.state import step_of
from functrain.distributed import progress
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, EffectError, MetricError
from functrain.integrations import Embedding
from functrain.integrations._hosts import overridden, requires
from functrain.tensors.parallelism import refuse_unaveraged

with requires("transformers", "transformers", "accelerate"):
    import accelerate  # noqa: F401  (the Trainer would miss it only later)
    from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import ExportableState
    from transformers.trainer_utils import has_length

from functrain.integrations.accelerate._fsdp import check_fsdp
from functrain.integrations.transformers import _private as private
from functrain.integrations.transformers._attempts import KEY, Attempts

__all__ = ["PolicyCallback"]

_LINK = re.compile(r"checkpoint-\d+")


class PolicyCallback(Embedding, TrainerCallback):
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

    overrules_scheduler = True  # a Trainer always has one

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
        if args.auto_find_batch_size or self.handles_stages:
            self._trainer = _calling_trainer(state)[0]
            self._attempts = Attempts(self._trainer, self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, self._ignored_keys = _calling_trainer(state)
        _check(trainer)
        check_fsdp(trainer.accelerator, handles_stages=self.handles_stages)
        self._check_attempts(trainer)
        self.fail(ConfigError("the Trainer started again without finishing"))
        self._trainer, self._loss, self._epoch_waits = trainer, 0.0, False
        self._has_begun_an_epoch = False
        self._counted: list[dict[str, Count]] = []
        self.load_state_dict(state.stateful_callbacks.get(KEY, {}))
        methods = private.wrapped(
            trainer,
            epoch=self._run_epoch,
            step=self._training_step,
            rate=self._applied_rate,
            evaluation=self._scheduled_evaluation,
            save=self._scheduled_save,
        )
        self._overrides = ExitStack()
        self._overrides.enter_context(overridden(trainer, methods))
        try:
            objects = {"model": trainer.model, "optimizer": trainer.optimizer}
            self.start(objects, resumed=state.global_step > 0, scaler=trainer.accelerator.scaler)
        except BaseException:
            self.after_close()
            raise

    def _check_attempts(self, trainer: Any) -> None:
        is_wrapped = self._attempts is not None and self._attempts.trainer is trainer
        advice = "Pass this callback in Trainer(callbacks=[...]), and not to add_callback."
        if self.handles_stages and not is_wrapped:
            raise ConfigError(f"EnterStage could not be handled in time for a resume. {advice}")
        if trainer.args.auto_find_batch_size:
            private.note_batch_size(trainer)
            if not is_wrapped:
                problem = "auto_find_batch_size will fail if memory runs out after a checkpoint"
                warnings.warn(f"{problem}. {advice}", stacklevel=2)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        metrics: dict[str, Any] = {"loss": self._loss, **add_up(self._counted)}
        self._loss, self._counted = 0.0, []
        self._ran_out = has_length(kwargs["train_dataloader"]) and float(state.epoch).is_integer()
        by_epoch = args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
        is_due = control.should_evaluate or (self._ran_out and by_epoch)
        self.step(metrics, last=self._ran_out, evaluation_due=is_due)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        progress.tick()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._ran_out or not control.should_training_stop:
            # A checkpoint at the end of the epoch must know of the epoch's evaluation.
            self._epoch_waits = control.should_evaluate
            if not self._epoch_waits:
                self.end_epoch()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.finish()

    def halt(self) -> None:
        self._trainer.control.should_training_stop = True

    def after_entering(self) -> None:
        refuse_unaveraged(self._trainer.model_wrapped)
        # The Trainer's scheduler has an entry for each group, and would fail on a new one.
        scheduler, groups = self._trainer.lr_scheduler, self._trainer.optimizer.param_groups
        for group in groups[len(getattr(scheduler, "base_lrs", groups)) :]:
            scheduler.base_lrs.append(group.setdefault("initial_lr", group["lr"]))
            if hasattr(scheduler, "lr_lambdas"):
                scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])

    def after_close(self) -> None:
        self._overrides.close()

    # The Trainer's methods, each given the original first.

    def _run_epoch(self, run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer, self._ran_out, self._has_begun_an_epoch = self._trainer, False, True
        # The Trainer takes one step before it looks at either of these.
        if self.state.stopped or trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
            return
        with self.closing_on_error():
            run(*args, **kwargs)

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

    def _scheduled_evaluation(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.closing_on_error():
            metrics = evaluate(*args, **kwargs)
            if self._has_begun_an_epoch:  # eval_on_start comes again with every resume
                self.evaluated(metrics)
            if self._epoch_waits:
                self._epoch_waits = False
                self.end_epoch()
        return metrics

    def _scheduled_save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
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

    def save(self, folder: Path, weights_only: bool) -> None:
        trainer = self._trainer
        trainer.store_flos()
        with _under_own_names(trainer):
            private.save(trainer, str(folder), weights_only)
        if trainer.args.should_save:
            callbacks = [*trainer.callback_handler.callbacks, trainer.control]
            exportable: Any = [each for each in callbacks if isinstance(each, ExportableState)]
            states: Any = TrainerState(stateful_callbacks=exportable).stateful_callbacks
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
