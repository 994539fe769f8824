"""The user's objects: what each one is, and what functrain's own kinds offer their handlers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.serialization import tree
from functrain.serialization.devices import Weights
from functrain.serialization.layout import FROZEN
from functrain.serialization.plain_values import adapted
from functrain.serialization.trainable import Trainable
from functrain.tensors.devices import compute_device
from functrain.tensors.modules import (
    plain_buffers,
    plain_parameters,
)
from functrain.tensors.param_groups import is_optimizer as is_optimizer


def check_objects(objects: Any) -> dict[str, Any]:
    if not isinstance(objects, Mapping):
        raise ConfigError(f"objects must be a dict such as {{'model': model}}, got {objects!r:.80}")
    objects = {name: adapted(value) for name, value in objects.items()}
    for name, value in objects.items():
        # The name becomes a file's name, also where file names ignore case.
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII):
            raise ConfigError(f"an object's name must be letters, digits, _ and -, got {name!r}")
        if sum(str(other).lower() == name.lower() for other in objects) > 1:
            raise ConfigError(f"two objects are called {name!r}, apart from case. Rename one.")
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise ConfigError(
                f"objects[{name!r}] is a {type(value).__name__}, which cannot be checkpointed. "
                "Put it into a functrain.Box, or give it state_dict() and load_state_dict()."
            )
    return dict(objects)


def module_of(value: object) -> nn.Module | None:
    """The module that this object is, or stands for."""
    if isinstance(value, Trainable):
        return value.model
    return value if isinstance(value, nn.Module) else None


def model_behind(value: object) -> nn.Module | None:
    """The module whose keys this object's state dict has."""
    return value._model if isinstance(value, Overlay) else module_of(value)


def is_model(name: str, value: object) -> bool:
    return name == "model" or module_of(value) is not None


def holds_weights(name: str, value: object) -> bool:
    """Whether it counts as weights, which a weights-only checkpoint is for."""
    return is_model(name, value) or getattr(value, "holds_weights", False) is True


def named_parameters(objects: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Every module's parameters, under names such as "model.head.weight"."""
    return {
        f"{name}.{key}": parameter
        for name, value in objects.items()
        if (module := module_of(value)) is not None
        for key, parameter in plain_parameters(module).items()
    }


def devices_of_weights(objects: Mapping[str, Any]) -> Weights:
    """On a build of torch that has no accelerator, there is nothing to tell."""

    def weights(name: str, value: Any) -> Iterable[tuple[str, torch.Tensor]]:
        if (module := model_behind(value)) is not None:
            return (plain_parameters(module) | plain_buffers(module)).items()
        return tree.tensors_in(value.state_dict()) if holds_weights(name, value) else ()

    if torch.accelerator.current_accelerator() is None:
        return {}
    return {
        (name, key): compute_device(tensor)
        for name, value in objects.items()
        for key, tensor in weights(name, value)
    }


class Cursor(ABC):
    """A position in the data. It goes with the counters, so a rollback never moves it.

    A checkpointer saves it and reads it, and the run decides whether it can go on from there. Those
    without a name are saved under `KEY`, which a user's object cannot have.
    """

    KEY = "functrain.feed"

    @abstractmethod
    def _note_save(self, state: TrainState) -> None:
        """Its next state dict is for a checkpoint of `state`."""


def note_loaded(objects: Mapping[str, Any]) -> None:
    for each in objects.values():
        if isinstance(each, Overlay):
            each._note_loaded()


def cursors(objects: Mapping[str, Any]) -> dict[str, Cursor]:
    return {name: value for name, value in objects.items() if isinstance(value, Cursor)}


class Hinted:
    """An object whose state has `HINTS`: plain values, for which any rank's serve as well."""

    HINTS: ClassVar[tuple[str, ...]] = ()


class Average(ABC):
    """Weights that may be scored in place of a model's."""

    @abstractmethod
    def _replace_live_weights(self) -> None:
        """Give the model these weights for good."""


class Overlay(Average):
    """Other values for some parameters of `_model`, such as their average.

    Its state dict is the whole model's, and lists under `FROZEN` the parameters for which it has
    the live values. A checkpoint that has the model does not store those again.
    """

    FROZEN = FROZEN
    holds_weights = True
    _model: nn.Module
    #: Whether the model has its values for now.
    _applied = False

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What it was built with, as JSON values."""

    @abstractmethod
    def _note_loaded(self) -> None:
        """The model is as training will find it."""

    @abstractmethod
    def _make_room(self, saved: Mapping[str, Any]) -> Mapping[str, torch.Tensor]:
        """The tensors in which it will keep what it needs of `saved`, to be filled in place."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Stack(ABC):
    """Weights that may be those of several models, whose number can change during a run."""

    holds_weights = True

    @abstractmethod
    def _healthiest(self) -> Mapping[str, Any]:
        """The state dict of the member with the fewest values that are not finite."""

    @abstractmethod
    def _sized_as(self, saved: Any) -> Mapping[str, Any]:
        """The state dict that it would have with as many members as `saved` has."""
