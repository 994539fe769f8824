"""Policies inside Lightning's `Trainer`, and Lightning's loggers as trackers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from copy import copy, deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from functrain.core.counts import Count
from functrain.core.state import TrainState
from functrain.distributed import progress
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, EffectError
from functrain.integrations._adapter import EVALUATION, Adapter
from functrain.integrations._hosts import (
    call_early,
    handler_under_sharding,
    instead,
    instead_once,
    is_users,
    requires,
)
from functrain.integrations._loaders import Resumable, Stateful, is_sized
from functrain.integrations._notes import Notes, notes_in
from functrain.integrations.lightning import _hooks as hooks
from functrain.integrations.lightning import _private as private
from functrain.tensors import rng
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
# The plateau schedulers that Lightning steps after a validation, by their interval.
_PLATEAUS = {"step": "schedulers of the step", "epoch": "schedulers of the epoch"}


class PolicyCallback(Adapter, Callback):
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
    reader = "Lightning"
    how_to_resume = "To resume, call trainer.fit(..., ckpt_path=callback.latest_checkpoint())."

    _trainer: Trainer
    _has_started = False
    _evaluating = False
    _loaders: Sequence[Resumable] = ()
    _validated: Mapping[str, Any]
    # These stay empty: each fit has its own. They undo changes to the Trainer, or to its hooks.
    _until_fit_start = _until_close = _until_epoch_end = ExitStack()

    @property
    def state_key(self) -> str:
        # Not the class's name, so that a subclass resumes the same checkpoints.
        return "functrain"

    @property
    def state(self) -> TrainState:
        """Until a fit it is the folder's: a strategy that spawns trains with copies."""
        return super().state if "_trainer" in vars(self) else self.saved_state()

    @state.setter
    def state(self, state: TrainState) -> None:
        Adapter.state.fset(self, state)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> PolicyCallback:
        """In a fit, a copy of a module that refers to this, as for an average, shares the run."""
        if "_trainer" in vars(self) and self._trainer.state.status == "running":
            return self
        other = memo[id(self)] = copy(self)
        vars(other).update(deepcopy(vars(self), memo))
        return other

    # Before the first batch.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(self).pop("log", None)  # Lightning puts the module's log() on every callback
        if stage != "fit":
            return
        self.fail(ConfigError("the Trainer started again without finishing"))
        self._trainer, self._has_started = trainer, False
        self.load_state_dict({})
        _check(trainer, handles_stages=self.handles_stages)
        # Like Lightning's own checkpoints, ours must see what the other callbacks did to the model.
        savers = classes("pytorch.callbacks.Checkpoint")
        trainer.callbacks = sorted(  # type: ignore[attr-defined]
            hooks.callbacks(trainer), key=lambda each: (isinstance(each, savers), each is self)
        )
        self._record: Mapping[str, Any] = {}
        self._put_off: list[Callable[[], object]] = []
        self._resumed: Notes = {}
        self._until_fit_start, self._until_close = ExitStack(), ExitStack()
        self._until_epoch_end = ExitStack()
        self._loaders = []
        self._change(private.standing_in_for_loaders(trainer, self._stand_ins))
        if trainer.strategy.restore_checkpoint_after_setup:
            first_load = instead_once(trainer.strategy, "load_checkpoint", self._load_sharded)
            self._until_epoch_end.enter_context(first_load)
            return
        if self.handles_stages:
            # The handler comes before the weights, and it needs optimizers that come after them.
            held_back = instead(trainer.strategy, "load_model_state_dict", self._put_off_weights)
            self._until_fit_start.enter_context(held_back)
        for callback in hooks.finetuners(trainer):
            held_back = instead(callback, "on_fit_start", self._put_off_groups)
            self._until_fit_start.enter_context(held_back)

    def _change(self, undo: Any) -> None:
        self._until_close.enter_context(undo)

    def _load_sharded(self, load: Callable[..., Any], path: Any, **keywords: Any) -> Any:
        """It loads the model and the optimizers in place, before any hook sees the checkpoint."""
        trainer = self._trainer
        self.before_loading(path, self._objects())
        is_anew = set(_numbered("optimizer", trainer.optimizers)) <= self.begins_anew
        with private.without_optimizers(trainer) if is_anew else nullcontext():
            return load(path, **keywords)

    def _put_off_weights(self, load: Callable[..., Any], checkpoint: Any, **keywords: Any) -> None:
        weights = {"state_dict": checkpoint.get(_LIVE_WEIGHTS, checkpoint["state_dict"])}
        self._put_off.append(partial(load, weights, **keywords))

    def _put_off_groups(self, restore: Callable[..., Any], *arguments: Any) -> None:
        """`BaseFinetuning` replaces the program's groups with the saved ones."""

        def later() -> None:
            built = [each.param_groups for each in self._trainer.optimizers]
            restore(*arguments)
            # A checkpoint that names the parameters gets its groups as the optimizer loads.
            if "hosted" in self._record.get("bookmarks", ()):
                for optimizer, groups in zip(self._trainer.optimizers, built, strict=True):
                    optimizer.param_groups = groups

        self._put_off.append(later)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit" or self.is_running:
            return
        self._record = checkpoint.get("callbacks", {}).get(self.state_key, {})
        self._resumed = notes = notes_in(self._record.get("bookmarks", {}), Ranks.of())[0]
        if notes and self._record["checkpoint"] is None:
            private.set_position(checkpoint, self._record, notes["batches"])
        if notes:  # the module's hooks have seen this sanity check, and a real validation since
            self._change(private.without_sanity_check(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._until_fit_start.close()
        self.before_loading(self._record, self._objects())
        while self._put_off:
            self._put_off.pop(0)()
        self._built_switches = hooks.switches(trainer)

    def _stand_ins(self, loaders: Sequence[Any]) -> list[Resumable]:
        """Lightning begins a pass at once. In a resume, that must wait for the run's start."""
        is_resumed = self.will_resume and not self._has_started
        places = self._resumed.get("loaders", ()) if is_resumed else ()
        reads_ahead = not all(map(is_sized, loaders))
        self._loaders = [
            Stateful(loader, reads_ahead=reads_ahead)
            if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
            else Resumable(loader, self.saved_objects, places[n] if n < len(places) else None)
            for n, loader in enumerate(loaders)
        ]
        for each in self._loaders:
            each.is_asleep = is_resumed
        return self._loaders

    def seek(self, state: TrainState, is_own: bool) -> list[str]:
        trainer, done = self._trainer, self._batches["current"]
        if done and len(self._resumed.get("loaders", self._loaders)) != len(self._loaders):
            return [f"loaders: {len(self._resumed['loaders'])} -> {len(self._loaders)}"]
        private.set_epoch(trainer, self._loaders)
        reloads = bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]
        return [
            problem
            for each in self._loaders
            for problem in each.go_on(done, is_own=is_own, knows_epoch=True, may_differ=reloads)
        ]

    def is_repeatable(self, state: TrainState) -> bool:
        return all(each.is_repeatable for each in self._loaders)

    def _objects(self) -> dict[str, Any]:
        trainer = self._trainer
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        return {
            "model": trainer.lightning_module,
            **_numbered("optimizer", trainer.optimizers),
            **_numbered(self.scheduler_name, schedulers),
        }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer)
        streams = rng.capture() if trainer.global_step else None

        def after_the_modules(original: Callable[[], None]) -> None:
            original()
            if streams:
                rng.restore(streams, same_process=True)
            self._make_up()

        self._change(instead_once(trainer.strategy, "on_train_start", after_the_modules))

    def _begin(self, trainer: Trainer) -> None:
        self._has_started, self._global_step = True, trainer.global_step
        self._seen: dict[str, Any] = {}
        self._until_epoch_end.close()
        self._before_cut: hooks.Snapshot | None = None
        self._has_epoch_hooks = False
        self._batches = self._resumed.get("batches") or private.batches_done(trainer)
        self._switches = self._resumed.get("switches", {})
        hooks.set_switches(trainer, self._switches)
        private.recall_metrics(trainer, self._resumed.get("metrics", {}))
        if self.policy_evaluates:
            self._change(private.changed(trainer, "check_val_every_n_epoch", sys.maxsize))
        epoch_loop = trainer.fit_loop.epoch_loop
        self._change(instead(epoch_loop, "update_lr_schedulers", self._step_schedulers))
        for callback in hooks.finetuners(trainer):
            self._change(instead(callback, "finetune_function", self._finetune))
        if self.will_resume:
            self._change(private.going_on_as_unbroken(trainer, self._wake_loaders))
            private.recall_reload(trainer, self._resumed.get("reloaded"))
        self.start(self._objects(), resumed=trainer.global_step > 0, scaler=trainer.scaler)

    def _wake_loaders(self) -> bool:
        """Whether they go on from their places. If not, the epoch begins again."""
        goes_on = not self.has_accepted("data")
        for each in self._loaders:
            each.is_asleep = False
            if not goes_on:
                each.begin_anew()
        return goes_on

    def _finetune(self, function: Callable[..., None], *arguments: Any) -> None:
        with self.editing_groups():
            function(*arguments)

    def make_up(self) -> None:
        """That waits for the module's `on_train_start`."""

    def _make_up(self) -> None:
        trainer, owed = self._trainer, self.owed
        is_over = self.epoch_is_over or any(e not in (EVALUATION, _PLATEAUS["step"]) for e in owed)
        if not self.state.healthy:
            return
        with (
            private.before_the_epochs_end(trainer, self._batches["last"])
            if is_over
            else nullcontext()
        ):
            if is_over and not self.state.stopped:
                self._expect_epoch_end(owed)
            if self.owes_evaluation:
                private.validate(trainer)
            self._step_plateaus("step")
            if is_over and not self.state.stopped:
                self._repeat_epoch_end()
        # To Lightning, an epoch that a stop cut short is over.
        if trainer.current_epoch > self.state.epoch:
            self.end_epoch()

    def _repeat_epoch_end(self) -> None:
        trainer = self._trainer
        for name, owner in hooks.at_epoch_end(trainer).items():
            if owner is self:
                self._end_epoch_for_its_hooks()
            elif name in self.owed:
                private.call_hook(trainer, owner, hooks.EPOCH_END)
        private.log_the_epoch(trainer)
        self._step_plateaus("epoch")
        self._after_epoch()

    def _step_plateaus(self, interval: str) -> None:
        if _PLATEAUS[interval] in self.owed and not self._waits_for_a_score(interval):
            private.step_plateaus(self._trainer, interval)
            self.paid(_PLATEAUS[interval])

    # Training.

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not batch_idx:
            now = hooks.switches(trainer).items()
            self._switches = {k: each for k, each in now if each != self._built_switches.get(k)}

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
        is_due, is_last = private.is_about_to_validate(trainer), trainer.is_last_batch
        self._batches = private.batches_done(trainer, is_last=is_last)
        intervals = ["step"] * updated + ["epoch"] * is_last
        self.owed = [EVALUATION] * is_due
        self.owed += [_PLATEAUS[each] for each in intervals if hooks.has_plateau(trainer, each)]
        if is_last:
            self._expect_epoch_end()
        call = partial(private.call_hook, trainer, pl_module, "on_train_batch_end")
        self.early = [
            partial(call_early, pl_module, "on_train_batch_end", call, outputs, batch, batch_idx)
        ]
        self.step(metrics, updated=updated, last=is_last, evaluation_due=is_due)
        self.early = []

    def on_validation_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        progress.tick()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluating:
            self._validated = private.logged_by_validation(trainer)
        elif self.is_running and not trainer.sanity_checking:
            scores = private.logged_by_validation(trainer)
            call = partial(private.call_hook, trainer, pl_module, "on_validation_end")
            self.early = [partial(call_early, pl_module, "on_validation_end", call)]
            self.paid(EVALUATION)
            self.evaluated(scores)
            self.early = []

    def _step_schedulers(
        self, step: Callable[..., None], interval: str, update_plateau_schedulers: bool
    ) -> None:
        if not update_plateau_schedulers:
            step(interval, update_plateau_schedulers=False)
            return
        if not self._waits_for_a_score(interval):
            step(interval, update_plateau_schedulers=True)
            self.paid(_PLATEAUS[interval])
        if interval == "step" and self._is_cut_short():
            self._before_cut = hooks.Snapshot(self._trainer, self)

    def _waits_for_a_score(self, interval: str) -> bool:
        """A run that has stopped at an epoch's last step evaluates that epoch if it goes on."""
        return interval == "epoch" and self.policy_evaluates and self.epoch_is_over

    def _is_cut_short(self) -> bool:
        trainer = self._trainer
        is_ending = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return is_ending and not trainer.is_last_batch

    def _expect_epoch_end(self, names: Sequence[str] | None = None) -> None:
        """From now on, note each of these hooks as it is called. By default they are all."""
        self._has_epoch_hooks = True
        for name, owner in hooks.at_epoch_end(self._trainer).items():
            if owner is self or (names is not None and name not in names):
                continue
            self.owed = [*self.owed, name] if names is None else self.owed
            noted = instead(owner, hooks.EPOCH_END, partial(self._call_epoch_hook, name))
            self._until_epoch_end.enter_context(noted)
            if is_users(owner, hooks.EPOCH_END, *hooks.PACKAGES):
                self.expect_hooks_with_memory()

    def _call_epoch_hook(self, name: str, hook: Callable[..., None], *arguments: Any) -> None:
        with self.paying(name):
            hook(*arguments)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_cut_short():
            return
        self._batches = private.batches_done(trainer, is_last=True)
        if self._has_epoch_hooks:  # and not if a hook has ended the epoch before its last batch
            self._end_epoch_for_its_hooks()
        # No hook comes after the module's own, and after the schedulers that it may step.
        self._until_epoch_end.enter_context(private.at_the_epochs_end(trainer, self._after_epoch))

    def _end_epoch_for_its_hooks(self) -> None:
        """The module, the monitoring callbacks and a plateau scheduler look for its scores."""
        if self.policy_evaluates and self.epoch_is_over:
            self.end_epoch()

    def _after_epoch(self) -> None:
        self._until_epoch_end.close()
        self.owed = [
            each for each in self.owed if each == _PLATEAUS["epoch"] and self.epoch_is_over
        ]
        was_expected, self._has_epoch_hooks = self._has_epoch_hooks, False
        self.after_hooks(ends_epoch=self.epoch_is_over or not was_expected)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finish()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Resumed at its limit, Lightning skips all training hooks, and the end is still owed.
        if not self._has_started and self.will_resume:
            trainer.strategy.model_to_device()
            self._begin(trainer)
            self._make_up()
            self.finish()
            pl_module.cpu()
        self.after_close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.fail(exception)
        self.after_close()

    def after_entering(self) -> None:
        if self._trainer.model is not None:
            refuse_unaveraged(self._trainer.model)

    def after_close(self) -> None:
        for changes in (self._until_epoch_end, self._until_fit_start, self._until_close):
            changes.close()
        for each in self._loaders:
            each.end_pass()

    def halt(self) -> None:
        self._trainer.should_stop = True

    # The effects.

    def may_evaluate(self) -> bool:
        trainer = self._trainer
        owners = hooks.at_epoch_end(trainer).values()
        has_hooks = any(is_users(each, hooks.EPOCH_END, *hooks.PACKAGES) for each in owners)
        return trainer.enable_validation or has_hooks

    def evaluate(self) -> Mapping[str, Any]:
        trainer = self._trainer
        if not trainer.enable_validation:
            raise EffectError(
                "a policy asks for an evaluation, and this Trainer cannot validate. It needs a "
                "validation_step, a validation loader, and limit_val_batches above 0."
            )
        self._evaluating, self._validated = True, {}
        try:
            private.validate(trainer)
        finally:
            self._evaluating = False
        if not self._validated:
            raise EffectError("a policy asks for an evaluation, and validation_step logs nothing")
        return self._validated

    def also_saved(self) -> Sequence[Any] | None:
        trainer = self._trainer
        saves_more = is_users(trainer.lightning_module, "on_save_checkpoint", *hooks.PACKAGES)
        if saves_more or not trainer.strategy.lightning_restore_optimizer:
            return None
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        callbacks = [each for each in hooks.callbacks(trainer) if each is not self]
        return [*trainer.optimizers, *schedulers, *callbacks]

    def before_save(self) -> None:
        if self._has_epoch_hooks and self.owed:
            private.reduce_the_epochs_metrics(self._trainer)

    def notes(self) -> Notes:
        trainer, batches = self._trainer, self._batches
        is_closed, ahead = batches["last"] > batches["current"], private.batches_ahead(trainer)
        return {
            "batches": batches,
            "loaders": [each.place(is_closed=is_closed, ahead=ahead) for each in self._loaders],
            "reloaded": private.last_reload(trainer),
            "switches": self._switches,
            "metrics": private.metrics_for_hooks(trainer),
        }

    def save(self, folder: Path, weights_only: bool) -> None:
        # As trainer.save_checkpoint, without a barrier that a failed write would never reach.
        # Its weights-only form passes over callbacks, so it would lack the average that scored.
        before = self._before_cut
        with before.rates_put_back() if before else nullcontext():
            checkpoint = private.whole_checkpoint(self._trainer)
        if before:
            before.put_into(checkpoint)
        for key in _ONLY_FOR_RESUMING if weights_only else ():
            checkpoint.pop(key, None)
        record = self.state_dict()
        checkpoint.setdefault("callbacks", {})[self.state_key] = record
        private.set_position(checkpoint, record, self._batches)
        self._trainer.strategy.save_checkpoint(checkpoint, folder / self.checkpoint_file)

    def restore(self, folder: Path, weights_only: bool) -> None:
        strategy, module = self._trainer.strategy, self._trainer.lightning_module
        checkpoint = private.load(self._trainer, folder / self.checkpoint_file, weights_only)
        if not weights_only:
            hooks.roll_back_averages(self._trainer, checkpoint)
        if not weights_only and _LIVE_WEIGHTS in checkpoint:
            checkpoint["state_dict"] = checkpoint[_LIVE_WEIGHTS]
        module.on_load_checkpoint(checkpoint)
        strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
        if not weights_only:
            strategy.load_optimizer_state_dict(checkpoint)


def _check(trainer: Trainer, *, handles_stages: bool) -> None:
    if sum(isinstance(each, PolicyCallback) for each in hooks.callbacks(trainer)) > 1:
        raise ConfigError("a Trainer takes one PolicyCallback. Join the policies with chain.")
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
    if handles_stages and trainer.strategy.restore_checkpoint_after_setup:
        raise handler_under_sharding(type(trainer.strategy).__name__)


def _numbered(name: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: each for index, each in enumerate(values)}


def _counts_in(outputs: Mapping[Any, Any], prefix: str = "") -> dict[str, Count]:
    """The rest of a step's outputs is for the user's own hooks, and may be anything."""
    counts = {}
    for key, value in outputs.items():
        if isinstance(value, Count):
            counts[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping):
            counts |= _counts_in(value, f"{prefix}{key}/")
    return counts
