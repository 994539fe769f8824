"""All that the adapter uses of the Trainer's private names. A test checks that they exist."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from accelerate.utils import save_fsdp_model

from functrain.integrations._hosts import overridden

_METHODS = {
    "epoch": "_run_epoch",
    "step": "training_step",
    "rate": "_get_learning_rate",
    "evaluation": "_evaluate",
    "save": "_save_checkpoint",
}


def wrapped(trainer: Any, **wrappers: Callable[..., Any]) -> dict[str, Any]:
    """The methods to override, by name. Each wrapper is given the original first."""
    return {
        name: partial(wrappers[role], getattr(trainer, name)) for role, name in _METHODS.items()
    }


def wrap_attempts(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """For good, since `train` has looked this method up before any callback hears of it."""
    trainer._inner_training_loop = partial(wrapper, trainer._inner_training_loop)


def before_loading(trainer: Any, first: Callable[[str], None]) -> AbstractContextManager[None]:
    """Call `first` with the checkpoint from which the optimizer is about to be loaded."""
    load_optimizer = trainer._load_optimizer_and_scheduler

    def both(checkpoint: str | None) -> None:
        if checkpoint is not None:
            first(checkpoint)
        load_optimizer(checkpoint)

    return overridden(trainer, {"_load_optimizer_and_scheduler": both})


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
