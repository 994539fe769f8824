"""Finds the graph for a call's arguments, and makes a new one if there is none."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from functrain.functional.compiler.graphs import Form, Graph
from functrain.functional.compiler.loops import Loop
from functrain.functional.compiler.trees import split
from functrain.functional.keys import Stream
from functrain.tensors.rng import shielded

_MANY = 8
_COMPILED_OFTEN = (
    f"this step has been compiled {_MANY} times: once for each shape of batch, and for each "
    "Python value in the batch, the model or loss_fn. Pad batches to a few shapes, and put values "
    "that change in the batch, as tensors."
)
_BLIND = (
    "this step reads {}. A compiled step cannot follow that, and keeps the values that it first "
    "saw. If they change, put them in the batch as tensors, or use compile=False."
)


class Compiled:
    """Call it with a random stream, and then the function's arguments.

    With `in_place` the function returns a pair, whose first part overwrites its first argument.
    """

    def __init__(
        self, function: Callable[..., Any], watched: Sequence[object], in_place: bool = False
    ) -> None:
        self._function = partial(_overwriting, function) if in_place else function
        self._watched, self._in_place = watched, in_place
        self._graphs: list[Graph] = []
        self.last: Graph | None = None
        self._repeated: Any = None, None, 0
        self._loops: dict[Graph, Loop] = {}

    def __call__(self, stream: Stream | None, *arguments: Any) -> Any:
        graph, tensors = self._find(arguments)
        if stream is None or not graph.random:
            return graph.run(tensors)
        with stream:
            return graph.run(tensors)

    def repeat(self, carried: Any, series: Any, check: Callable[[], None]) -> Any:
        """Call the function with `carried` and each row of the arguments `series`, in one loop.

        It returns a pair, whose first part is carried on and whose second is stacked. So does
        this, after as many rows as suit it, or it returns None if a loop would gain nothing.
        `check` is called first, unless the arguments are like the last ones.
        """
        form, graph, size = self._repeated
        if not (form and (tensors := form.tensors((carried, series))) and graph.is_current()):
            check()
            columns, structure = split(series)
            graph, _ = self._find((carried, *structure.unflatten([each[0] for each in columns])))
            tensors, structure = split((carried, series))
            size = len(tensors) - len(columns)
            self._repeated = Form(tensors, structure), graph, size
        if graph not in self._loops:
            self._loops[graph] = Loop(graph)
        return self._loops[graph](tensors[:size], tensors[size:])

    def _find(self, arguments: Any) -> tuple[Graph, list[Tensor]]:
        for graph in self._graphs:
            if (tensors := graph.inputs(arguments)) is not None:
                break
        else:
            graph, tensors = self._graph_for(arguments), split(arguments)[0]
        self.last = graph
        return graph, tensors

    def draws(self, *arguments: Any) -> bool:
        """Whether the function draws random numbers. It compiles nothing."""
        return Graph(self._function, arguments, ()).random

    def _graph_for(self, arguments: Any) -> Graph:
        with shielded():  # Whatever compiling draws, the global generators stay as they are.
            new = Graph(self._function, arguments, self._watched)
            for old in self._graphs:
                if old.serves_for(new, arguments):
                    return old
            new.compile(split(arguments)[0], frugal=self._in_place)
        self._graphs.insert(0, new)
        if len(self._graphs) == 1 and new.blind_spot:
            warnings.warn(_BLIND.format(new.blind_spot), RuntimeWarning, stacklevel=5)
        if len(self._graphs) == _MANY:
            warnings.warn(_COMPILED_OFTEN, RuntimeWarning, stacklevel=5)
        return new


def _overwriting(function: Callable[..., Any], old: Any, *arguments: Any) -> Any:
    new, rest = function(old, *arguments)
    targets, structure = optree.tree_flatten(old)
    if optree.tree_structure(new) != structure:
        return new, rest
    # Copies, as any result may be a view of what is overwritten. Inductor drops those it can.
    rest = optree.tree_map(torch.clone, rest)
    pairs = zip(targets, optree.tree_leaves(new), strict=True)
    values = [value if value is target else value.clone() for target, value in pairs]
    for index, (target, value) in enumerate(zip(targets, values, strict=True)):
        if value is not target and (value.shape, value.dtype) == (target.shape, target.dtype):
            values[index] = target.copy_(value)
    return structure.unflatten(values), rest
