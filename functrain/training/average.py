"""A running average of a model's weights."""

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
from functrain.tensors.memory import are_equal
from functrain.tensors.modules import (
    on_gradient,
    plain_buffers,
    plain_name,
    plain_parameters,
    plain_state_dict,
    reshard,
)
from functrain.tensors.torch_private import parameters_of, version_of

_UPDATES, _SINCE, _OWN_BUFFERS = "functrain.updates", "functrain.since", "functrain.buffers"


# A weak reference to its module, its name there, and its shape.
_Home = tuple[Any, str, tuple[int, ...]]


class WeightAverage(Overlay):
    """The exponential moving average of a model's parameters, or with no `decay` the plain mean.

    Put it in the runner's objects, and let `policies.average_weights` step it. It is kept in at
    least float32, where half precision would round every update away. The first update copies the
    weights, and until then the live ones stand in. Buffers, such as BatchNorm's statistics, are
    not averaged: the live ones are used, unless `applied` has fitted others. A frozen parameter is
    its own average, and is copied only once it changes. A new layer's average begins anew.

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
        self._versions: dict[str, int] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        # Where each parameter is, and for a late one how many updates its average has missed.
        self._homes: dict[str, _Home] = {}
        self._since: dict[str, int] = {}
        self.updates = 0

    def _live(self) -> dict[str, torch.Tensor]:
        """The parameters as they are now, with each average under its parameter's present name."""
        reshard(self._model)
        live, homes, seen = {}, {}, set()
        for path, module in self._model.named_modules():
            for key, each in parameters_of(module).items():
                if each is None or id(each) in seen or nn.parameter.is_lazy(each):
                    continue
                seen.add(id(each))
                if each.is_floating_point() or each.is_complex():
                    name = plain_name(self._model, f"{path}.{key}" if path else key)
                    live[name], homes[name] = each, (weakref.ref(module), key, tuple(each.shape))
        if homes != self._homes:
            self._follow(homes)
        return live

    def _follow(self, homes: dict[str, _Home]) -> None:
        """Layers were replaced, added or wrapped."""
        known = {home: name for name, home in self._homes.items() if home[0]() is not None}
        old = {name: known.get(home, "") for name, home in homes.items()}
        self._averages = {n: self._averages[was] for n, was in old.items() if was in self._averages}
        since = {n: self._since.get(was, 0) if was else self.updates for n, was in old.items()}
        self._since = {name: missed for name, missed in since.items() if missed}
        self._versions = {n: self._versions[was] for n, was in old.items() if was in self._versions}
        self._watched = {name for name in self._watched if old.get(name) == name}
        self._homes, self._has_infinity, self._buffers = homes, {}, {}

    def step(self) -> None:
        """Fold the live weights into the average."""
        if self._applied:
            raise ConfigError("the average cannot be updated inside `with average.applied():`")
        live = self._live()
        frozen, self._buffers = self._frozen(live), {}
        self.updates += 1
        for name, parameter in live.items():
            if name in self._averages:
                count = self.updates - self._since.get(name, 0)
                weight = 1 / count if self._decay is None else 1 - self._decay
                self._fold(name, local(parameter.detach()), weight)
            elif name in frozen and not self._was_written(name, parameter):
                self._watch(name, parameter)
            else:
                self._averages[name] = _widened(parameter)
                self._since |= {name: self.updates - 1} if self.updates > 1 else {}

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

    def _was_written(self, name: str, parameter: torch.Tensor) -> bool:
        version = 0 if parameter.is_inference() else version_of(parameter)
        return self._versions.setdefault(name, version) != version

    def _note_loaded(self) -> None:
        self._versions = {}
        for name, parameter in self._live().items():
            self._was_written(name, parameter)

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Within the block the model has the averaged weights, and afterwards its own again.

        Buffers that the block changes, as torch's `update_bn` does, are the average's own until its
        next update.
        """
        note_read(self)
        live = {n: each.detach() for n, each in self._live().items() if n in self._averages}
        own = {name: each.clone() for name, each in live.items()}
        buffers = {name: each.clone() for name, each in self._live_buffers().items()}
        was_applied, self._applied = self._applied, True
        try:
            self._replace_live_weights()
            yield self._model
        finally:
            self._applied = was_applied
            reshard(self._model)
            for name, each in live.items():
                each.copy_(own[name])
            self._take_buffers(buffers)

    def _live_buffers(self) -> dict[str, torch.Tensor]:
        found = plain_buffers(self._model).items()
        return {name: each.detach() for name, each in found if not nn.parameter.is_lazy(each)}

    def _take_buffers(self, before: Mapping[str, torch.Tensor]) -> None:
        self._buffers = {}
        for name, each in self._live_buffers().items():
            was = before.get(name, each)
            if was.shape == each.shape and not are_equal(local(each), local(was)):
                self._buffers[name] = each.clone()
                each.copy_(was)

    def _settings(self) -> dict[str, Any]:
        return {"decay": self._decay}

    def _replace_live_weights(self) -> None:
        for name, parameter in self._live().items():
            if name in self._averages:
                parameter.detach().copy_(self._averages[name])
        for name, buffer in self._live_buffers().items() if self._buffers else ():
            if name in self._buffers:
                buffer.copy_(self._buffers[name])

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
        notes = {self.FROZEN: frozen, _SINCE: dict(self._since), _OWN_BUFFERS: list(self._buffers)}
        return (
            weights
            | self._buffers
            | {_UPDATES: self.updates}
            | {k: v for k, v in notes.items() if v}
        )

    def _make_room(self, saved: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        frozen = set(saved.get(self.FROZEN, ()))
        live = self._live() if saved[_UPDATES] else {}
        old, self._averages, self._since = self._averages, {}, dict(saved.get(_SINCE, {}))
        for name, parameter in live.items():
            if name in frozen:
                if self._since.get(name) != saved[_UPDATES]:  # or it awaits its first update
                    self._watch(name, parameter)
            elif name in old and old[name].shape == parameter.shape:
                self._averages[name] = old[name]
            else:
                self._averages[name] = _widened(parameter)
        buffers = self._live_buffers()
        self._buffers = {name: buffers[name].clone() for name in saved.get(_OWN_BUFFERS, ())}
        return self._averages | self._buffers

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which `state_dict` gave."""
        for name, average in self._make_room(state).items():
            average.copy_(state[name])
        # The model is being loaded too, which is no change of its frozen weights.
        self.updates, self._has_infinity, self._versions = state[_UPDATES], {}, {}


def _begin(owner: "weakref.ref[WeightAverage]", name: str, parameter: torch.Tensor) -> None:
    """A parameter has been unfrozen. It has had this value at every update so far."""
    average = owner()
    is_known = average is not None and name in average._watched
    if average and is_known and average.updates and name not in average._averages:
        average._averages[name] = _widened(parameter)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
