"""Keeps logs in the order of their steps, though a step's metrics arrive several steps late.

What the loop logs at step 7 waits until the metrics of step 7 have been fetched. Otherwise the
loss of step 1 would follow it, and W&B drops a point whose step is below one that it has seen.
"""

import copy
import heapq
import itertools
from collections.abc import Callable, Mapping
from typing import Any


class InOrder:
    """Calls `send` with each log's values and the rest, once no earlier metrics are to come."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send, self._measured = send, 0
        self._waiting: list[tuple[Any, ...]] = []
        self._arrivals = itertools.count()

    def log(self, due: int, values: Mapping[str, Any], *rest: Any) -> None:
        """It waits for the metrics of the step `due`."""
        if due <= self._measured:
            self._send(values, *rest)
        else:
            kept = {name: _as_it_is_now(value) for name, value in values.items()}
            heapq.heappush(self._waiting, (due, next(self._arrivals), kept, *rest))

    def measured(self, step: int) -> None:
        """The metrics of this step have arrived."""
        if step > self._measured:
            self._measured = step
        while self._waiting and self._waiting[0][0] <= step:
            self._send(*heapq.heappop(self._waiting)[2:])

    def release(self) -> None:
        """Wait no longer, as at a save or the end."""
        while self._waiting:
            self._send(*heapq.heappop(self._waiting)[2:])


def _as_it_is_now(value: Any) -> Any:
    """A loop may clear a figure, and draw on it again, as soon as it has logged it."""
    if not hasattr(value, "savefig"):
        return value
    kept = copy.deepcopy(value)
    figure = getattr(kept, "figure", kept)  # seaborn's grids hold theirs
    if getattr(getattr(figure, "canvas", None), "manager", None) is not None:
        from matplotlib import pyplot

        pyplot.close(figure)  # or the copy would be pyplot's current figure, and never be freed
    return kept
