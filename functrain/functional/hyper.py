"""Checks a step's rate and hyperparameters, and gives them the form that its optimizer gets."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.optimizer import Optimizer, check_known
from functrain.functional.tensors import Hyper, Rate
from functrain.tensors.devices import send

# One number, or one for each member of a stack.
Numbers: TypeAlias = float | Sequence[float] | Tensor

RATE_BOUNDS = {"minimum": 0}


def checked_inputs(
    optimizer: Optimizer, lr: Any, hyper: Any, members: tuple[int, ...]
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
    settings = optimizer._settings() if hyper else {}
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


def is_series(values: Any) -> bool:
    return isinstance(values, list | tuple) or bool(getattr(values, "ndim", 0))


def entry(values: Any, index: int) -> Any:
    return values[index] if is_series(values) else values


def as_series(
    name: str, values: Any, bounds: Mapping[str, float], shape: tuple[int, ...], like: Tensor
) -> Tensor:
    """A row for each step of a scan, from one value or that many. `shape` ends with the members."""
    members = shape[1:]
    if not is_series(values):
        return as_tensor(checked(name, values, bounds, members), shape, like)
    if not isinstance(values, Tensor):
        if set(map(type, values)) != {float}:
            rows = [checked(name, each, bounds, members) for each in values]
            return torch.stack([as_tensor(row, members, like) for row in rows])
        values = torch.tensor(values, dtype=torch.float64, device="cpu")
        for extreme in values.aminmax():
            checks.number(name, extreme.item(), **bounds)
    elif values.ndim > 1:
        checked(name, values[0], bounds, members)
    return as_tensor(values[:, None] if members and values.ndim == 1 else values, shape, like)


def refuse_cut_gradients(what: str, values: Mapping[str, Rate]) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor) and value.requires_grad:
            raise ConfigError(
                f"{what.format(name)} requires a gradient, which this step would cut off. "
                "Detach it, or build the step with differentiable=True."
            )
