"""The optimizers that together make a step's one update."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from functrain.errors import ConfigError
from functrain.tensors.devices import leading_parameter
from functrain.tensors.modules import plain_parameters
from functrain.tensors.param_groups import is_optimizer


class OptimizerList:
    """One optimizer or several, each of which has its own parameters and steps unaided."""

    def __init__(self, given: Any, model: nn.Module) -> None:
        is_list = isinstance(given, Sequence) and not isinstance(given, str)
        self.members = list(given) if is_list and not is_optimizer(given) else [given]
        if not self.members:
            raise ConfigError("optimizer is an empty list. Give it at least one torch optimizer.")
        for member in self.members:
            _check(member)
        self._model = model
        self._checked = 0
        self.parameters()

    def parameters(self) -> list[torch.Tensor]:
        """Those of all the members now, since a group can be added at any time."""
        parameters = []
        for member in self.members:
            for group in member.param_groups:
                parameters += group["params"]
        if len(parameters) != self._checked:
            self._check_overlap()
            self._checked = len(parameters)
        return parameters

    def leading_parameter(self) -> torch.Tensor:
        groups = (group for member in self.members for group in member.param_groups)
        return leading_parameter(each for group in groups for each in group["params"])

    def _check_overlap(self) -> None:
        owners: dict[int, int] = {}
        for index, member in enumerate(self.members):
            for parameter in (each for group in member.param_groups for each in group["params"]):
                if (first := owners.setdefault(id(parameter), index)) != index:
                    names = [n for n, p in plain_parameters(self._model).items() if p is parameter]
                    which = repr(names[0]) if names else f"of shape {tuple(parameter.shape)}"
                    raise ConfigError(
                        f"the parameter {which} is in optimizer {first} "
                        f"({type(self.members[first]).__name__}) and in optimizer {index} "
                        f"({type(member).__name__}), and would be updated twice. Give each "
                        "parameter to one of them."
                    )


def _check(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not is_optimizer(optimizer):
        raise ConfigError(f"optimizer must be a torch optimizer or a list of them, got a {name}")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ConfigError(
            f"{name} needs a closure, to evaluate the loss several times in one update, and "
            "train_step evaluates it once. Write the step yourself: any function that calls "
            "optimizer.step(closure) and returns a dict of metrics will do."
        )
