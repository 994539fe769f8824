"""What a host's batches have reported since its last update."""

from collections.abc import Mapping
from typing import Any

from functrain.core.counts import Count, add_up, split_counts
from functrain.tensors.weighing import Mean


class Pending:
    """The means of the metrics and the sums of the counts. It is true once it has had a batch."""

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
