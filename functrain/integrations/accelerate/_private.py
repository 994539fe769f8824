"""All that the adapter uses of an Accelerator's private names. A test checks that they exist."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch import nn

from functrain.integrations._hosts import overridden
from functrain.serialization.companions import is_companion
from functrain.serialization.objects import holds_weights
from functrain.tensors.param_groups import bare


def save_state(accelerator: Any, folder: str, weights_only: bool) -> None:
    left_out = ("_optimizers", "_schedulers", "_dataloaders") if weights_only else ()
    with overridden(accelerator, {name: [] for name in left_out}):
        accelerator.save_state(folder)


def load_tensors(accelerator: Any, folder: str, weights_only: bool) -> None:
    """`load_state` takes everything back, so what must go forward is hidden from it."""
    unmoved = SimpleNamespace(load_state_dict=lambda state: None)
    changes: dict[str, Any] = {
        "step": accelerator.step,
        "scaler": None,
        "_schedulers": [],
        "_dataloaders": [],
        "_optimizers": [] if weights_only else accelerator._optimizers,
        "_custom_objects": [
            each
            if holds_weights("", each) or (weights_only and is_companion("", each))
            else unmoved
            for each in accelerator._custom_objects
        ],
    }
    with overridden(accelerator, changes):
        accelerator.load_state(folder)


def saves(accelerator: Any, value: object) -> bool:
    """Whether `save_state` covers `value`, which may be inside a wrapper or around one."""
    optimizers = accelerator._optimizers
    inner = (*map(bare, optimizers), *prepared(accelerator)["scheduler"])
    known = (*optimizers, *inner, *accelerator._schedulers, *accelerator._custom_objects)
    if any(value is each for each in (*known, *accelerator._models)):
        return True
    covered = {id(each) for model in accelerator._models for each in model.parameters()}
    own = {id(each) for each in value.parameters()} if isinstance(value, nn.Module) else set()
    return bool(own) and own <= covered


def prepared(accelerator: Any) -> dict[str, list[Any]]:
    """What `save_state` covers and has settings, by kind. Schedulers are without their wrappers."""
    return {
        "model": accelerator._models,
        "optimizer": accelerator._optimizers,
        "scheduler": [getattr(each, "scheduler", each) for each in accelerator._schedulers],
    }


def loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def registered(accelerator: Any) -> list[Any]:
    return list(accelerator._custom_objects)


@contextmanager
def without(accelerator: Any, left_out: Sequence[Any]) -> Iterator[None]:
    """`load_state` goes by position, so this hides only the last ones. It may have begun."""
    lists = accelerator._optimizers, accelerator._schedulers
    before = [list(each) for each in lists]
    for each in lists:
        while each and any(getattr(each[-1], "scheduler", each[-1]) is e for e in left_out):
            each.pop()
    try:
        yield
    finally:
        for each, whole in zip(lists, before, strict=True):
            each[:] = whole
