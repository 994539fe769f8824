"""A running average of a model's weights."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from functrain.core import checks
from functrain.distributed.dtensor import local
from functrain.errors import ConfigError
from functrain.serialization.objects import Overlay
from functrain.serialization.scored import note_read
from functrain.tensors.modules import (
    on_gradient,
    plain_name,
    plain_parameters,
    plain_state_dict,
    reshard,
)
from functrain.tensors.torch_private import version_of

_UPDATES = "functrain.updates"


class WeightAverage(Overlay):
    """The exponential moving average of a model's parameters, or with no `decay` the plain mean.

    Put it in the runner's objects, and let `policies.average_weights` step it. It is kept in at
    least float32, where half precision would round every update away. The first update copies the
    weights, and until then the live ones stand in. Buffers, such as BatchNorm's statistics, are
    not averaged: the live ones are used and saved. A frozen parameter is its own average, and is
    copied only when it gets its first gradient.

    Args:
        model: The module whose parameters are averaged.
        decay: The share of the old average that each update keeps, such as 0.999.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> average = WeightAverage(model)
    >>> for value in (1.0, 3.0):
    ...     _ = nn.init.constant_(model.weight, value)
    ...     average.step()
    >>> with average.applied():
    ...     model.weight.item()
    2.0
    """

    def __init__(self, model: nn.Module, *, decay: float | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model must be a torch Module, got a {type(model).__name__}")
        self._model = model
        self._decay = None if decay is None else checks.number("decay", decay, minimum=0, below=1)
        self._averages: dict[str, torch.Tensor] = {}
        self._has_infinity: dict[str, bool] = {}
        self._watched: set[str] = set()
        self._versions: dict[str, int] | None = {}  # None once a change has been warned of
        self.updates = 0

    def _live(self) -> dict[str, torch.Tensor]:
        reshard(self._model)
        return {
            plain_name(self._model, name): parameter
            for name, parameter in self._model.named_parameters()
            if parameter.is_floating_point() or parameter.is_complex()
        }

    def step(self) -> None:
        """Fold the live weights into the average."""
        if self._applied:
            raise ConfigError("the average cannot be updated inside `with average.applied():`")
        self.updates += 1
        weight = 1 / self.updates if self._decay is None else 1 - self._decay
        live = self._live()
        frozen = self._frozen(live)
        for name, parameter in live.items():
            if name in self._averages:
                self._fold(name, local(parameter.detach()), weight)
            elif name in frozen:
                self._watch(name, parameter)
                self._warn_if_changed(name, parameter)
            else:
                self._averages[name] = _widened(parameter)

    def _frozen(self, live: Mapping[str, torch.Tensor]) -> set[str]:
        # If nothing needs a gradient, the model is trained by other means.
        frozen = {name for name, each in live.items() if not each.requires_grad}
        return frozen - self._averages.keys() if len(frozen) < len(live) else set()

    def _fold(self, name: str, live: torch.Tensor, weight: float) -> None:
        average = local(self._averages[name])
        if name not in self._has_infinity:
            self._has_infinity[name] = bool(average.isinf().any())
        live = live.to(average.dtype)
        average.lerp_(live, weight)
        if self._has_infinity[name]:  # a mask, which lerp turns into NaN
            torch.where(live.isinf(), live, average, out=average)

    def _watch(self, name: str, parameter: torch.Tensor) -> None:
        if name not in self._watched:
            self._watched.add(name)
            on_gradient(parameter, partial(_begin, weakref.ref(self), name))

    def _warn_if_changed(self, name: str, parameter: torch.Tensor) -> None:
        if self._versions is None or parameter.is_inference():
            return
        if self._versions.setdefault(name, version_of(parameter)) != version_of(parameter):
            self._versions = None
            warnings.warn(
                f"{name!r} is frozen and yet was written to. The average uses its live value. To "
                "have it averaged, let it require a gradient.",
                stacklevel=3,
            )

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Within the block the model has the averaged weights, and afterwards its own again."""
        note_read(self)
        live = {n: each.detach() for n, each in self._live().items() if n in self._averages}
        own = {name: each.clone() for name, each in live.items()}
        was_applied, self._applied = self._applied, True
        try:
            for name, each in live.items():
                each.copy_(self._averages[name])
            yield self._model
        finally:
            self._applied = was_applied
            reshard(self._model)
            for name, each in live.items():
                each.copy_(own[name])

    def _settings(self) -> dict[str, Any]:
        return {"decay": self._decay}

    def _replace_live_weights(self) -> None:
        for name, parameter in self._live().items():
            if name in self._averages:
                parameter.detach().copy_(self._averages[name])

    def state_dict(self) -> dict[str, Any]:
        """The model's state dict with averaged parameters, so it loads into the plain model."""
        weights = plain_state_dict(self._model)
        live = self._live()
        first_names = {id(parameter): name for name, parameter in live.items()}
        left_out = live.keys() - self._averages.keys() if self.updates else self._frozen(live)
        frozen = []
        for key, parameter in plain_parameters(self._model).items():
            tied_to = first_names.get(id(parameter))
            if tied_to in self._averages:
                weights[key] = self._averages[tied_to]
            elif tied_to is None or tied_to in left_out:
                frozen.append(key)
        return weights | {_UPDATES: self.updates} | ({self.FROZEN: frozen} if frozen else {})

    def _make_room(self, saved: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        frozen = set(saved.get(self.FROZEN, ()))
        live = self._live() if saved[_UPDATES] else {}
        old, self._averages = self._averages, {}
        for name, parameter in live.items():
            if name in frozen:
                self._watch(name, parameter)
            elif name in old and old[name].shape == parameter.shape:
                self._averages[name] = old[name]
            else:
                self._averages[name] = _widened(parameter)
        return self._averages

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which `state_dict` gave."""
        for name, average in self._make_room(state).items():
            average.copy_(state[name])
        self.updates, self._has_infinity = state[_UPDATES], {}
        if self._versions:
            self._versions = {}  # the model is being loaded too


def _begin(owner: "weakref.ref[WeightAverage]", name: str, parameter: torch.Tensor) -> None:
    """A parameter has been unfrozen. It has had this value at every update so far."""
    average = owner()
    if average is not None and average.updates and name not in average._averages:
        average._averages[name] = _widened(parameter)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
