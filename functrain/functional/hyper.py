"""Checks a step's rate and hyperparameters, and gives them the form that its optimizer gets."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.optim.combinators import Chain
from functrain.functional.optim.pairs import check_known
from functrain.functional.tensors import Hyper, Rate
from functrain.tensors.devices import send

# One number, or one for each member of a stack.
Numbers: TypeAlias = float | Sequence[float] | Tensor

RATE_BOUNDS = {"minimum": 0}


def checked_inputs(
    optimizer: Chain, lr: Any, hyper: Any, members: tuple[int, ...]
) -> tuple[Rate, dict[str, Rate]]:
    if type(lr) is not float or not 0 <= lr < math.inf:
        if lr is None:
            raise ConfigError(
                "lr is None, as state.lr is until a schedule sets it. Pass a number, or add "
                "policies.follow_schedule(schedules.constant(value=...)) to the policy."
            )
        lr = checked("lr", lr, RATE_BOUNDS, members)
    if hyper is None:
        return lr, {}
    check_mapping(hyper)
    settings = optimizer.settings
    check_known(hyper, settings)
    return lr, {key: checked(key, hyper[key], settings[key].bounds, members) for key in hyper}


def check_mapping(hyper: object, name: str = "hyper") -> None:
    if not isinstance(hyper, Mapping):
        raise ConfigError(
            f"{name} must be a dict by name, such as 'weight_decay', got {hyper!r:.80}"
        )


def checked(name: str, value: Any, bounds: Mapping[str, float], members: tuple[int, ...]) -> Rate:
    """A tensor's values are taken on trust, since reading them may wait for a device."""
    if isinstance(value, list | tuple):
        values = [checks.number(f"each {name}", each, **bounds) for each in value]
        value = torch.tensor(values, dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor):
        return checks.number(name, value, **bounds)
    if value.ndim and value.shape != members:
        each_member = f", or one for each of the {members[0]} members" if members else ""
        raise ConfigError(f"{name} must be one number{each_member}, got shape {tuple(value.shape)}")
    return value


def as_inputs(
    lr: Rate, hyper: Hyper, members: tuple[int, ...], like: Tensor, *, floats_will_do: bool
) -> tuple[Rate, Hyper]:
    """All floats, or all tensors with a value for each member."""
    if floats_will_do and {type(lr), *map(type, hyper.values())} == {float}:
        return lr, hyper
    tensors = {key: as_tensor(value, members, like) for key, value in hyper.items()}
    return as_tensor(lr, members, like), tensors


def as_tensor(value: Rate, shape: tuple[int, ...], like: Tensor) -> Tensor:
    dtype = torch.float64 if like.dtype is torch.float64 else torch.float32
    if isinstance(value, Tensor):
        return send(value, like.device, dtype).expand(shape).contiguous()
    return torch.full(shape, value, dtype=dtype, device=like.device)


def refuse_cut_gradients(what: str, values: Mapping[str, Rate]) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor) and value.requires_grad:
            raise ConfigError(
                f"{what.format(name)} requires a gradient, which this step would cut off. "
                "Detach it, or build the step with differentiable=True."
            )
