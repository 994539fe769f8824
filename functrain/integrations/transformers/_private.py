"""All that the adapter uses of the Trainer's private names. A test checks that they exist."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import save_fsdp_model
from transformers.trainer import SCHEDULER_NAME

from functrain.integrations._hosts import instead, overridden

_METHODS = {
    "epoch": "_run_epoch",
    "step": "training_step",
    "rate": "_get_learning_rate",
    "evaluation": "_evaluate",
    "save": "_save_checkpoint",
    "after_step": "_maybe_log_save_evaluate",
    "streams": "_load_rng_state",
    "batches": "get_batch_samples",
}


def wrapped(trainer: Any, **wrappers: Callable[..., Any]) -> dict[str, Any]:
    """The methods to override, by name. Each wrapper is given the original first."""
    return {
        name: partial(wrappers[role], getattr(trainer, name)) for role, name in _METHODS.items()
    }


def wrap_attempts(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """For good, since `train` has looked this method up before any callback hears of it."""
    trainer._inner_training_loop = partial(wrapper, trainer._inner_training_loop)


def loading_optimizer(trainer: Any, wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    return instead(trainer, "_load_optimizer_and_scheduler", wrapper)


def load_scheduler(trainer: Any, folder: str) -> None:
    trainer.lr_scheduler.load_state_dict(
        torch.load(Path(folder, SCHEDULER_NAME), weights_only=True)
    )


def load_streams(trainer: Any, folder: str) -> None:
    trainer._load_rng_state(folder)


def evaluate_as_scheduled(trainer: Any, ignored_keys: list[str] | None) -> None:
    """With all that follows from it, such as a plateau scheduler's step."""
    trainer._determine_best_metric(metrics=trainer._evaluate(None, ignored_keys), trial=None)


def groups_as_built(trainer: Any) -> Any:
    """Those of the optimizer that the Trainer would make, if it had been given none."""
    with overridden(trainer, {"optimizer": None}):
        trainer.create_optimizer()
        return trainer.optimizer.param_groups


def batch_size(trainer: Any) -> int:
    return int(trainer._train_batch_size)


def note_batch_size(trainer: Any) -> None:
    """A resumed state has the size of its checkpoint, even if that no longer fits."""
    trainer.state.train_batch_size = trainer._train_batch_size


def save(trainer: Any, folder: str, weights_only: bool) -> None:
    trainer.save_model(folder, _internal_call=True)
    if not weights_only:
        trainer._save_optimizer_and_scheduler(folder)
        trainer._save_scaler(folder)
        trainer._save_rng_state(folder)
    elif trainer.is_fsdp_enabled:
        # What the Trainer loads under FSDP it writes only beside the optimizer.
        accelerator, plugin = trainer.accelerator, trainer.accelerator.state.fsdp_plugin
        save_fsdp_model(plugin, accelerator, trainer.model, folder, adapter_only=True)


def load(trainer: Any, folder: str, weights_only: bool) -> None:
    """The scheduler stays where it is."""
    trainer._load_from_checkpoint(folder)
    if not weights_only:
        position = trainer.lr_scheduler.state_dict()
        trainer._load_optimizer_and_scheduler(folder)
        trainer.lr_scheduler.load_state_dict(position)
