"""Optimizers that train at one point and evaluate at another, and move the weights between them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

MODE = "train_mode"
# Where such an optimizer keeps copies of the weights, in each parameter's state.
_ITERATES = ("x", "y", "z")


def is_training(optimizer: Any) -> bool | None:
    """The optimizer's mode, or None if it has only one."""
    if not all(hasattr(optimizer, name) for name in ("param_groups", "state", "train", "eval")):
        return None
    groups = optimizer.param_groups
    mode = getattr(optimizer, MODE, groups[0].get(MODE) if groups else None)
    return None if mode is None else bool(mode)


def moved_by(optimizer: Any) -> dict[int, torch.Tensor]:
    """The parameters that it has stepped, by their position. A switch leaves the others alone."""
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return {index: each for index, each in enumerate(parameters) if optimizer.state.get(each)}


@contextmanager
def evaluation_weights(objects: Iterable[Any]) -> Iterator[list[torch.Tensor]]:
    """Within the block these parameters have the values that an evaluation sees.

    Switching there and back rounds, so afterwards the very bits are put back from a copy.
    """
    optimizers = list(filter(is_training, objects))
    moved = [each.detach() for optimizer in optimizers for each in moved_by(optimizer).values()]
    exact = [each.clone() for each in moved]
    try:
        for optimizer in optimizers:
            optimizer.eval()
        yield moved
    finally:
        for optimizer in optimizers:
            optimizer.train()
        for parameter, before in zip(moved, exact, strict=True):
            parameter.copy_(before)


def restart_from_weights(optimizer: Any) -> None:
    """Make both points the present weights. The next switch would drag them towards the old."""
    if is_training(optimizer) is not None:
        for parameter in moved_by(optimizer).values():
            for key, iterate in optimizer.state[parameter].items():
                if key in _ITERATES:
                    iterate.detach().copy_(parameter.detach())
