"""All that the adapter uses of the Trainer's private names. A test checks that they exist."""

from collections.abc import Callable
from functools import partial
from typing import Any

_METHODS = {
    "epoch": "_run_epoch",
    "step": "training_step",
    "rate": "_get_learning_rate",
    "evaluation": "_evaluate",
    "save": "_save_checkpoint",
}


def wrap(trainer: Any, **wrappers: Callable[..., Any]) -> Callable[[], None]:
    """Replace methods of this instance, each given the original first. Return the undoing."""
    replaced = {name: vars(trainer)[name] for name in _METHODS.values() if name in vars(trainer)}
    for role, name in _METHODS.items():
        setattr(trainer, name, partial(wrappers[role], getattr(trainer, name)))

    def unwrap() -> None:
        for name in _METHODS.values():
            delattr(trainer, name)
        vars(trainer).update(replaced)

    return unwrap


def save(trainer: Any, folder: str, weights_only: bool) -> None:
    trainer.save_model(folder, _internal_call=True)
    if not weights_only:
        trainer._save_optimizer_and_scheduler(folder)
        trainer._save_scaler(folder)
        trainer._save_rng_state(folder)


def load(trainer: Any, folder: str, weights_only: bool) -> None:
    """The scheduler stays where it is."""
    trainer._load_from_checkpoint(folder)
    if not weights_only:
        position = trainer.lr_scheduler.state_dict()
        trainer._load_optimizer_and_scheduler(folder)
        trainer.lr_scheduler.load_state_dict(position)
