"""What a host reports, made into what a policy can read."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from functrain.core.counts import Count, add_up, split_counts
from functrain.tensors.weighing import Mean


class Pending:
    """The means and summed counts of the batches since the last update. True if it has any."""

    def __init__(self) -> None:
        self._means = Mean()
        self._counts: dict[str, Count] = {}

    def __bool__(self) -> bool:
        return bool(self._means)

    def add(self, metrics: Mapping[str, Any]) -> None:
        means, counts = split_counts(metrics)
        self._means.add(means)
        if counts:
            self._counts = add_up([self._counts, counts])

    def result(self) -> dict[str, Any]:
        return self._means.result() | self._counts


def numbers_in(metrics: Any) -> Any:
    """A host's metrics without those that cannot be monitored, such as a confusion matrix."""
    if not isinstance(metrics, Mapping):
        return metrics
    return {
        name: numbers_in(value)
        for name, value in metrics.items()
        if isinstance(value, Real | Mapping) or getattr(value, "shape", None) == ()
    }


def only_numbers(evaluate: Any) -> Any:
    """An evaluator, or a dict of them, whose results pass through `numbers_in`."""
    if isinstance(evaluate, Mapping):
        return {name: only_numbers(each) for name, each in evaluate.items()}
    return lambda: numbers_in(evaluate())
