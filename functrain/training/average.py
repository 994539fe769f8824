"""A running average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from functrain.core import checks
from functrain.distributed.sharding import local
from functrain.errors import ConfigError
from functrain.tensors.modules import plain_name, plain_state_dict, reshard

_UPDATES = "functrain.updates"


class WeightAverage:
    """The exponential moving average of a model's parameters, or with no `decay` the plain mean.

    Put it in the runner's objects, and let `policies.average_weights` step it. It is kept in at
    least float32, where half precision would round every update away. The first update copies the
    weights, and until then the live ones stand in. Buffers, such as BatchNorm's statistics, are
    not averaged: the live ones are used and saved.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> average = WeightAverage(model)
    >>> for value in (1.0, 3.0):
    ...     _ = nn.init.constant_(model.weight, value)
    ...     average.step()
    >>> with average.applied():
    ...     model.weight.item()
    2.0
    """

    holds_weights = True

    def __init__(self, model: nn.Module, *, decay: float | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model must be a torch Module, got a {type(model).__name__}")
        self._model = model
        self._decay = None if decay is None else checks.number("decay", decay, minimum=0, below=1)
        self._averages: dict[str, torch.Tensor] = {}
        self._applied = False
        self.updates = 0

    def _live(self) -> dict[str, torch.Tensor]:
        reshard(self._model)
        return {
            plain_name(self._model, name): parameter.detach()
            for name, parameter in self._model.named_parameters()
            if parameter.is_floating_point() or parameter.is_complex()
        }

    def step(self) -> None:
        """Fold the live weights into the average."""
        if self._applied:
            raise ConfigError("the average cannot be updated inside `with average.applied():`")
        self.updates += 1
        weight = 1 / self.updates if self._decay is None else 1 - self._decay
        for name, live in self._live().items():
            if name in self._averages:
                average = local(self._averages[name])
                average.lerp_(local(live).to(average.dtype), weight)
            else:
                self._averages[name] = _widened(live)

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Within the block the model has the averaged weights, and afterwards its own again."""
        live = {name: each for name, each in self._live().items() if name in self._averages}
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

    def state_dict(self) -> dict[str, Any]:
        """The model's state dict with averaged parameters, so it loads into the plain model."""
        weights = plain_state_dict(self._model)
        first_names: dict[int, str] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            key = plain_name(self._model, name)
            tied_to = first_names.setdefault(id(parameter), key)
            if tied_to in self._averages:
                weights[key] = self._averages[tied_to]
        return weights | {_UPDATES: self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state[_UPDATES]
        live = self._live() if self.updates else {}
        self._averages = {name: _widened(each).copy_(state[name]) for name, each in live.items()}


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
