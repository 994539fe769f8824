"""Repeats a small graph inside one compiled loop, which saves it most of its time."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from functrain.functional.compiler.graphs import Graph, compiled
from functrain.tensors.rng import shielded

# The most steps in one call. The loop is compiled for this many, and told how many to take.
_CAPACITY = 64
# The steps of one turn share their buffers, and each of their nodes adds to the time to compile.
_WIDTHS, _MOST_NODES = (8, 4, 2, 1), 1200
# A larger graph spends its time in its kernels.
_MOST_ELEMENTS = 2**20

Steps = tuple[list[Tensor], list[Tensor]]  # the carried tensors, and each report for each step


class Loop:
    """The graph's first inputs come back as its first outputs. The other outputs are reports."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        nodes = len(graph.module.graph.nodes)
        self._width = next((each for each in _WIDTHS if each * nodes <= _MOST_NODES), 0)
        is_small = graph.is_plain and self._width > 0 and graph.elements <= _MOST_ELEMENTS
        self._is_of_use = is_small and not graph.random  # A graph cannot seed each of its steps.
        self._compiled: Any = None

    def __call__(self, carried: list[Tensor], series: Sequence[Tensor]) -> Any:
        if not (self._is_of_use and all(map(Tensor.is_contiguous, series))):
            return None
        total = series[0].shape[0]
        length, parts = total - total % self._width, []
        for start in range(0, length, _CAPACITY):
            end = min(start + _CAPACITY, length)
            rows = series if end - start == total else [each[start:end] for each in series]
            if self._compiled is None and not self._build(carried, rows):
                return None
            carried, reports = self._run(carried, rows)
            parts.append(reports)
        if len(parts) > 1:
            reports = list(map(torch.cat, zip(*parts, strict=True)))
        return self._graph.result.unflatten([*carried, *reports]) if parts else None

    def _build(self, carried: list[Tensor], rows: Sequence[Tensor]) -> bool:
        """Inductor may round differently in a loop, so it is used only if that changes no bit."""
        sources = self._graph.sources or [-1] * len(carried)
        self._moving = [source != index for index, source in enumerate(sources[: len(carried)])]
        self._is_of_use = False
        with shielded(), suppress(RuntimeError):  # A loop refuses what aliases or changes inputs.
            inputs = [each.detach() for each in self._inputs(carried, rows)]
            with torch.no_grad():
                module = make_fx(lambda *each: self._loop(*each), tracing_mode="fake")(*inputs)
            self._compiled = compiled(module, inputs, is_small=True)
            found, expected = self._run(carried, rows), self._one_by_one(carried, rows)
            pairs = zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True)
            self._is_of_use = all(torch.allclose(*pair, 0, 0, equal_nan=True) for pair in pairs)
        return self._is_of_use

    def _one_by_one(self, carried: list[Tensor], rows: Sequence[Tensor]) -> Steps:
        history = []
        for own in zip(*rows, strict=True):
            leaves: Any = self._graph.result.flatten_up_to(self._graph.run([*carried, *own]))
            carried = leaves[: len(carried)]
            history.append(leaves[len(carried) :])
        return carried, list(map(torch.stack, zip(*history, strict=True)))

    def _inputs(self, carried: Sequence[Tensor], rows: Sequence[Tensor]) -> list[Tensor]:
        length = rows[0].shape[0]
        if spare := _CAPACITY - length:
            rows = [torch.cat([each, each.new_empty(spare, *each.shape[1:])]) for each in rows]
        turns = torch.full((), length // self._width, device="cpu")
        return [turns, *carried, *rows, *self._graph.captured]

    def _run(self, carried: Sequence[Tensor], rows: Sequence[Tensor]) -> Steps:
        results = iter(self._compiled(*self._inputs(carried, rows)))
        pairs = zip(carried, self._moving, strict=True)
        new = [next(results) if moves else old for old, moves in pairs]
        length = rows[0].shape[0]
        return new, [each if length == _CAPACITY else each[:length] for each in results]

    def _step(self, carried: Any, own: Any, fixed: Any) -> Steps:
        leaves = self._graph.leaves([*carried, *own], self._graph.module(*carried, *own, *fixed))
        return leaves[: len(carried)], leaves[len(carried) :]

    def _loop(self, turns: Tensor, *inputs: Tensor) -> Any:
        ends = len(self._moving), len(inputs) - len(self._graph.captured)
        carried, series, fixed = inputs[: ends[0]], inputs[ends[0] : ends[1]], inputs[ends[1] :]
        shape = _CAPACITY // self._width, self._width
        _, reports = self._step(carried, [each[0] for each in series], fixed)
        histories = [each.new_zeros(*shape, *each.shape) for each in reports]
        moved, kept = self._those(carried, True), self._those(carried, False)
        groups = moved, histories, kept, [each.unflatten(0, shape) for each in series], fixed

        def body(turn: Tensor, *arguments: Tensor) -> Any:
            given = iter(arguments)
            moved, histories, kept, series, fixed = ([next(given) for _ in each] for each in groups)
            carried = [(moved if moves else kept).pop(0) for moves in self._moving]
            rows, reports = [each.index_select(0, turn[None])[0] for each in series], []
            for index in range(self._width):
                carried, own = self._step(carried, [each[index] for each in rows], fixed)
                reports.append(own)
            columns = zip(histories, *reports, strict=True)
            noted = [old.index_copy(0, turn[None], torch.stack(new)[None]) for old, *new in columns]
            return turn + 1, *self._those(carried, True), *noted

        _, *results = torch.ops.higher_order.while_loop(
            lambda turn, *arguments: turn < arguments[-1],
            body,
            (torch.zeros_like(turns), *moved, *histories),
            (*kept, *groups[3], *fixed, turns),
        )
        return *results[: len(moved)], *(each.flatten(0, 1) for each in results[len(moved) :])

    def _those(self, carried: Sequence[Tensor], moving: bool) -> list[Tensor]:
        return [each for each, moves in zip(carried, self._moving, strict=True) if moves == moving]
