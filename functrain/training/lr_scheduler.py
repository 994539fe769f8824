"""A schedule as a torch `LRScheduler`, for loops and frameworks that expect one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from functrain.core import checks
from functrain.core.rates import Group, group_values
from functrain.errors import CheckpointError, ConfigError
from functrain.tensors.param_groups import built_with, set_value
from functrain.tensors.torch_private import LAST_RATES

__all__ = ["as_lr_scheduler"]

Curve = Callable[[int], float]


class ScheduledRates(LRScheduler):
    """Computes every rate from the position, so the schedule itself is never saved."""

    def __init__(self, schedule: Curve | tuple[Curve, ...], optimizer: Optimizer) -> None:
        self.schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[float | torch.Tensor]:
        groups = self.optimizer.param_groups
        if not isinstance(self.schedule, tuple):
            value = self._value(self.schedule)
            bases = [
                Group("", number, float(built_with(group, "lr")), group.get("lr_scale"))
                for number, group in enumerate(groups)
            ]
            return [each or 0.0 for each in group_values(bases, {(None, None): value})]
        if len(self.schedule) != len(groups):
            raise ConfigError(
                f"there are {len(self.schedule)} schedules for {len(groups)} parameter groups. "
                "Give one for each group, or a single one for all."
            )
        return [self._value(schedule) for schedule in self.schedule]

    def _value(self, schedule: Curve) -> float:
        # SequentialLR winds a scheduler back to -1 until its turn comes.
        step = max(self.last_epoch, 0)
        return checks.number(f"the rate at step {step}", float(schedule(step)), minimum=0)

    def state_dict(self) -> dict[str, Any]:
        # In a SequentialLR another scheduler may be in charge, and then loading must not interfere.
        rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        return {
            "last_epoch": self.last_epoch,
            "in_charge": rates == list(map(float, self.get_last_lr())),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to the saved position, and set the rates that the schedule gives there."""
        position = state_dict.get("last_epoch")
        if type(position) is not int:
            raise CheckpointError(
                f"a scheduler's state has its position under 'last_epoch', got {state_dict!r:.80}"
            )
        self.last_epoch = position
        rates = self.get_lr()
        if state_dict.get("in_charge", True):
            for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
                set_value(group, "lr", float(rate))
            rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        setattr(self, LAST_RATES, rates)


def as_lr_scheduler(schedule: Curve | Sequence[Curve], optimizer: Optimizer) -> LRScheduler:
    """A torch scheduler that sets the rate to `schedule(n)` after `n` calls of its `step()`.

    The first parameter group of `optimizer` takes the value, and the others keep the ratio to it
    that they were built with. `schedule` may be any function of the step, or a list with one for
    each group.

    >>> from functrain.schedules import linear
    >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    >>> scheduler = as_lr_scheduler(linear(start=1.0, end=0.0, steps=4), optimizer)
    >>> optimizer.step()
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.75]
    """
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"as_lr_scheduler takes a schedule and then a torch optimizer, got {optimizer!r:.80}"
        )
    curves = tuple(schedule) if isinstance(schedule, Sequence) else schedule
    for curve in curves if isinstance(curves, tuple) else [curves]:
        checks.function("schedule", curve, "a schedule, or a list with one for each group")
    return ScheduledRates(curves, optimizer)
