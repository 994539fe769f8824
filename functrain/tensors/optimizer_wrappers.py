"""Telling an optimizer, in whatever wrappers it has."""

from typing import Any


def is_optimizer(value: object) -> bool:
    return hasattr(value, "param_groups")


def bare(optimizer: Any) -> Any:
    """Without the wrappers that a host puts around it."""
    while is_optimizer(optimizer) and is_optimizer(inner := getattr(optimizer, "optimizer", None)):
        optimizer = inner
    return optimizer
