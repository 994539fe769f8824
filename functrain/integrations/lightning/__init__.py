"""Policies inside Lightning's `Trainer`, and Lightning's loggers as trackers."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from functrain.core.counts import Count
from functrain.distributed import progress
from functrain.errors import ConfigError, EffectError
from functrain.integrations import Embedding
from functrain.integrations._hosts import overridden, requires
from functrain.integrations._stages import handler_under_sharding
from functrain.integrations.lightning import _private as private
from functrain.tensors.parallelism import refuse_unaveraged
from functrain.trackers.lightning_logger import as_tracker
from functrain.trackers.lightning_packages import classes

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    with requires("lightning", "lightning"):
        Callback = type("Callback", classes("pytorch.Callback"), {})

__all__ = ["PolicyCallback", "as_tracker"]

# Where Lightning's WeightAveraging puts the live weights, as "state_dict" then has the average.
_LIVE_WEIGHTS = "current_model_state"
_ONLY_FOR_RESUMING = ("optimizer_states", "lr_schedulers", "callbacks", _LIVE_WEIGHTS)


class PolicyCallback(Embedding, Callback):
    """Runs `policy` in `trainer.fit`, with its checkpoints and logs in `folder`.

    Monitors take the names that `validation_step` logs. A `Count` goes in the dict that
    `training_step` returns. To resume, pass `ckpt_path=callback.latest_checkpoint()` to `fit`.
    The Trainer may be that of `lightning` or of `pytorch_lightning`.

    `objects`, `evaluate`, `handlers`, `trackers`, `config`, `fresh`, `sync_every`, `export`,
    `signals`, `on_signal`, `on_change`, `accept`, `stall_seconds` and `deadline` are as in
    `Embedding`.

    >>> from functrain import policies
    >>> callback = PolicyCallback(policies.stop_after(steps=100), "runs/none-yet")
    >>> callback.state.step, callback.latest_checkpoint()
    (0, None)
    """

    checkpoint_file = "lightning.ckpt"
    how_to_resume = "To resume, call trainer.fit(..., ckpt_path=callback.latest_checkpoint())."

    _trainer: Trainer
    _has_started = False
    _evaluating = False
    _scores: Mapping[str, Any]
    _put_off = ExitStack()  # stays empty: each fit has its own
    _waiting: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        # Not the class's name, so that a subclass resumes the same checkpoints.
        return "functrain"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(self).pop("log", None)  # Lightning puts the module's log() on every callback
        if stage != "fit":
            return
        self._trainer, self._has_started = trainer, False
        self.load_state_dict({})
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(each, PolicyCallback) for each in callbacks) > 1:
            raise ConfigError("a Trainer takes one PolicyCallback. Join the policies with chain.")
        # Like Lightning's own checkpoints, ours must see what the other callbacks did to the model.
        savers = classes("pytorch.callbacks.Checkpoint")
        trainer.callbacks = sorted(  # type: ignore[attr-defined]
            callbacks, key=lambda each: (isinstance(each, savers), each is self)
        )
        if trainer.min_epochs or trainer.min_steps:
            raise ConfigError(
                "with min_epochs or min_steps, Lightning would train on after the policy has "
                "stopped. Leave them out, and use early_stop(..., grace_evaluations=)."
            )
        if isinstance(trainer.strategy.checkpoint_io, classes("pytorch.plugins.AsyncCheckpointIO")):
            raise ConfigError(
                "AsyncCheckpointIO returns before a checkpoint is written, so an older one could "
                "be deleted too early. Leave that plugin out."
            )
        if self.handles_stages:
            if trainer.strategy.restore_checkpoint_after_setup:
                raise handler_under_sharding(type(trainer.strategy).__name__)
            # The handler comes before the weights, and it needs optimizers that come after them.
            self._put_off, self._waiting = ExitStack(), None
            held_back = {"load_model_state_dict": self._hold_back}
            self._put_off.enter_context(overridden(trainer.strategy, held_back))

    def _hold_back(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        self._waiting = checkpoint

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._put_off.close()
        checkpoint, self._waiting = self._waiting, None
        if checkpoint is not None:
            self.enter_stages(
                checkpoint.get("callbacks", {}).get(self.state_key), _objects(trainer)
            )
            weights = {"state_dict": checkpoint.get(_LIVE_WEIGHTS, checkpoint["state_dict"])}
            trainer.strategy.load_model_state_dict(weights, strict=pl_module.strict_loading)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.fail(ConfigError("the Trainer started again without finishing"))
        self._has_started, self._global_step = True, trainer.global_step
        self._seen: dict[str, Any] = {}
        self._validation_period = trainer.check_val_every_n_epoch
        if self.policy_evaluates:
            trainer.check_val_every_n_epoch = sys.maxsize
        self.start(_objects(trainer), resumed=trainer.global_step > 0, scaler=trainer.scaler)
        # To Lightning, an epoch that a stop cut short is over.
        if trainer.current_epoch > self.state.epoch:
            self.end_epoch()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        metrics = private.logged_by_batch(trainer, self._seen)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            # Lightning has divided it by the number of batches in an update.
            metrics.setdefault("loss", loss.detach().reshape(()) * trainer.accumulate_grad_batches)
        if isinstance(outputs, Mapping):
            metrics |= _counts_in(outputs)
        updated, self._global_step = trainer.global_step > self._global_step, trainer.global_step
        is_due = private.is_about_to_validate(trainer)
        self.step(metrics, updated=updated, last=trainer.is_last_batch, evaluation_due=is_due)

    def on_validation_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        progress.tick()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluating:
            self._scores = private.logged_by_validation(trainer)
        elif self.is_running and not trainer.sanity_checking:
            self.evaluated(private.logged_by_validation(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        was_cut_short = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if was_cut_short and not trainer.is_last_batch:
            return
        if self.policy_evaluates and pl_module.automatic_optimization:
            self.end_epoch()  # now, as a plateau scheduler is about to look for the score
        else:
            # No hook comes after the module's own, and after the schedulers that it may step.
            private.at_the_epochs_end(trainer, self.end_epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finish()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Resumed at its limit, Lightning skips all training hooks, and the end is still owed.
        if not self._has_started and self.will_resume:
            trainer.strategy.model_to_device()
            self.on_train_start(trainer, pl_module)
            self.finish()
            pl_module.cpu()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._put_off.close()
        self.fail(exception)

    def after_entering(self) -> None:
        if self._trainer.model is not None:
            refuse_unaveraged(self._trainer.model)

    def after_close(self) -> None:
        self._trainer.check_val_every_n_epoch = self._validation_period
        private.at_the_epochs_end(self._trainer, None)

    def halt(self) -> None:
        self._trainer.should_stop = True

    def evaluate(self) -> Mapping[str, Any]:
        trainer = self._trainer
        if not trainer.enable_validation:
            raise EffectError(
                "a policy asks for an evaluation, and this Trainer cannot validate. It needs a "
                "validation_step, a validation loader, and limit_val_batches above 0."
            )
        self._evaluating, self._scores = True, {}
        try:
            private.validate(trainer)
        finally:
            self._evaluating = False
        if not self._scores:
            raise EffectError("a policy asks for an evaluation, and validation_step logs nothing")
        return self._scores

    def save(self, folder: Path, weights_only: bool) -> None:
        # As trainer.save_checkpoint, without a barrier that a failed write would never reach.
        # Its weights-only form passes over callbacks, so it would lack the average that scored.
        checkpoint = private.whole_checkpoint(self._trainer)
        for key in _ONLY_FOR_RESUMING if weights_only else ():
            checkpoint.pop(key, None)
        record = self.state_dict()
        checkpoint.setdefault("callbacks", {})[self.state_key] = record
        private.set_position(checkpoint, record)
        self._trainer.strategy.save_checkpoint(checkpoint, folder / self.checkpoint_file)

    def restore(self, folder: Path, weights_only: bool) -> None:
        strategy, module = self._trainer.strategy, self._trainer.lightning_module
        checkpoint = private.load(self._trainer, folder / self.checkpoint_file, weights_only)
        if not weights_only and _LIVE_WEIGHTS in checkpoint:
            checkpoint["state_dict"] = checkpoint[_LIVE_WEIGHTS]
        module.on_load_checkpoint(checkpoint)
        strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
        if not weights_only:
            strategy.load_optimizer_state_dict(checkpoint)


def _objects(trainer: Trainer) -> dict[str, Any]:
    optimizers = {
        f"optimizer_{index}" if index else "optimizer": optimizer
        for index, optimizer in enumerate(trainer.optimizers)
    }
    return {"model": trainer.lightning_module, **optimizers}


def _counts_in(outputs: Mapping[Any, Any], prefix: str = "") -> dict[str, Count]:
    """The rest of a step's outputs is for the user's own hooks, and may be anything."""
    counts = {}
    for key, value in outputs.items():
        if isinstance(value, Count):
            counts[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping):
            counts |= _counts_in(value, f"{prefix}{key}/")
    return counts
