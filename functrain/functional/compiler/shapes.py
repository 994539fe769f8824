"""Which sizes of a batch a graph takes as variables.

The first batch gets a graph for exactly its shapes. The first that differs gets one in which the
sizes that have changed are variables. The two may round differently, so which of them a batch gets
goes by a history of shapes alone, and a holder saves that history.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
# For each kind of batch, the shapes of those that no earlier graph would take.
History: TypeAlias = dict[str, list[Shapes]]

# The history of the holder that is taking a step.
held_history: ContextVar[History | None] = ContextVar("held_history", default=None)


class Plan(NamedTuple):
    """A graph that is traced at `shapes`. Each of `variables` is a tensor and a dimension."""

    shapes: Shapes
    variables: tuple[tuple[int, int], ...] = ()

    def may_take(self, shapes: Shapes) -> bool:
        return set(_differences(self.shapes, shapes)) <= set(self.variables)


def plan_for(history: Sequence[Shapes]) -> Plan:
    """The plan for the last of these shapes.

    >>> plan_for([((8, 20), (8,))]).variables
    ()
    >>> plan_for([((8, 20), (8,)), ((8, 31), (8,))]).variables
    ((0, 0), (0, 1), (1, 0))
    """
    shapes = history[-1]
    places = {place for earlier in history for place in _differences(earlier, shapes)}
    # The number of rows too, since an epoch's last batch is often smaller.
    rows = {shapes[tensor][0] for tensor, _ in places}
    places |= {(tensor, 0) for tensor, shape in enumerate(shapes) if shape and shape[0] in rows}
    # To torch, the sizes 0 and 1 are never variables.
    return Plan(shapes, tuple(sorted((t, dim) for t, dim in places if shapes[t][dim] > 1)))


def _differences(one: Shapes, other: Shapes) -> Iterator[tuple[int, int]]:
    for tensor, (ours, theirs) in enumerate(zip(one, other, strict=True)):
        yield from ((tensor, dim) for dim, size in enumerate(ours) if size != theirs[dim])
