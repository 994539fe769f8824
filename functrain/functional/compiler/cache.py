"""Finds the graph for a call's arguments, and makes a new one if there is none."""

import warnings
from collections import defaultdict
from typing import Any

from torch import Tensor

from functrain.functional.compiler.graphs import Graph, Source
from functrain.functional.compiler.shapes import History, Plan, Shapes, held_history, plan_for
from functrain.functional.compiler.tracing import Trace
from functrain.functional.compiler.trees import split
from functrain.functional.keys import Stream

_MANY, _MOST_GRAPHS, _MOST_SHAPES = 8, 32, 4096


class Compiled:
    """Call it with a random stream, and then the function's arguments.

    With `has_batch` the second of those is a batch, whose sizes may vary. A `frugal` graph
    puts memory before time.
    """

    def __init__(self, source: Source, has_batch: bool, frugal: bool) -> None:
        self._source, self._has_batch, self._frugal = source, has_batch, frugal
        self._graphs: dict[Plan, list[Graph]] = defaultdict(list)
        self._failed: set[Plan] = set()
        self._traces = 0
        self._own_history: History = {}
        # What was chosen for each shape, which holds as long as the history does.
        self._history, self._chosen = self._own_history, dict[Shapes, Graph]()
        self.last: Graph | None = None

    def __call__(self, stream: Stream | None, *arguments: Any) -> Any:
        graph, tensors = self._find(arguments)
        self.last = graph
        if stream is None or not graph.random:
            return graph.run(tensors)
        with stream:
            return graph.run(tensors)

    def draws(self, *arguments: Any) -> bool:
        """Whether the function draws random numbers. It compiles nothing."""
        return Trace(self._source.function, *split(arguments), Plan(()), 0, "").random

    def _find(self, arguments: Any) -> tuple[Graph, list[Tensor]]:
        history = self._own_history if (held := held_history.get()) is None else held
        if history is not self._history or len(self._chosen) > _MOST_SHAPES:
            self._history, self._chosen = history, {}
        batch = split(arguments[1])[0] if self._has_batch else []
        shapes = tuple([tuple(each.shape) for each in batch])
        graph = self._chosen.get(shapes)
        if graph is None or (tensors := graph.inputs(arguments)) is None:
            kind = " ".join(
                [self._source.function.__name__, *(f"{each.dtype}[{each.ndim}]" for each in batch)]
            )
            tensors = split(arguments)[0]
            graph = self._choose(history.setdefault(kind, []), shapes, arguments, tensors)
            self._chosen[shapes] = graph
        return graph, tensors

    def _choose(
        self, history: list[Shapes], shapes: Shapes, arguments: Any, tensors: list[Tensor]
    ) -> Graph:
        """The graph of the first shapes in the history that has one for these, or a new one."""
        for length in range(1, len(history) + 2):
            entries = [*history, shapes][:length]
            for plan in dict.fromkeys([plan_for(entries), Plan(entries[-1])]):
                if graph := self._graph_of(plan, shapes, arguments, tensors):
                    history[:] = entries if length > len(history) else history
                    return graph
        raise AssertionError("a graph for exactly these shapes takes them")

    def _graph_of(
        self, plan: Plan, shapes: Shapes, arguments: Any, tensors: list[Tensor]
    ) -> Graph | None:
        if plan in self._failed or not plan.may_take(shapes):
            return None
        graphs = self._graphs[plan]
        try:
            graph = next((each for each in graphs if each.inputs(arguments) is not None), None)
            if graph is None:
                graph = Graph(self._source, arguments, plan, len(split(arguments[0])[0]))
                self._note_trace(graphs)
                graphs[:] = [graph, *graphs[:_MOST_GRAPHS]]
            if graph.admits(shapes):
                graph.compile(tensors, graphs, self._frugal)
        except Exception:
            if not plan.variables:
                raise
            self._failed.add(plan)  # Not all code can do with a size that is no int.
            return None
        return graph if graph.admits(shapes) else None

    def _note_trace(self, earlier: list[Graph]) -> None:
        self._traces += 1
        if self._traces != _MANY:
            return
        if changes := earlier[0].watch.changes() if earlier else []:
            cause = (
                f"{changes[0]} has changed. Put a value that changes in the batch, as a tensor. If "
                f"the step does not use it, pass constant={changes[:1]}"
            )
        else:
            cause = (
                "the batch had other Python values, or shapes that the model's code cannot take as "
                "variables. Make those values tensors, and pad batches to a few shapes."
            )
        text = f"this step is slow, as it has been traced {_MANY} times. The last time, {cause}"
        warnings.warn(text, RuntimeWarning, stacklevel=8)
