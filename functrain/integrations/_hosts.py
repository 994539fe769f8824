"""What every adapter needs: importing its host, changing it for a while, reading its metrics."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any


@contextmanager
def requires(extra: str, *packages: str) -> Iterator[None]:
    """Turn the absence of one of these top-level packages into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in packages:
            raise
        raise ModuleNotFoundError(
            f"functrain.integrations.{extra} needs the package {missing}. In your clone of "
            f'functrain, run: pip install ".[{extra}]"',
            name=missing,
        ) from error


@contextmanager
def overridden(owner: object, changes: Mapping[str, Any]) -> Iterator[None]:
    """Give this instance these attributes, and afterwards its own or its class's again."""
    before = {name: vars(owner)[name] for name in changes if name in vars(owner)}
    vars(owner).update(changes)
    try:
        yield
    finally:
        for name in changes:
            del vars(owner)[name]
        vars(owner).update(before)


def numbers_in(metrics: Any) -> Any:
    """A host's metrics without those that cannot be monitored, such as a confusion matrix."""
    if not isinstance(metrics, Mapping):
        return metrics
    return {
        name: numbers_in(value)
        for name, value in metrics.items()
        if isinstance(value, Real | Mapping) or math.prod(getattr(value, "shape", (0,))) == 1
    }


def only_numbers(evaluate: Any) -> Any:
    """An evaluator, or a dict of them, whose results pass through `numbers_in`."""
    if isinstance(evaluate, Mapping):
        return {name: only_numbers(each) for name, each in evaluate.items()}
    return lambda: numbers_in(evaluate())
