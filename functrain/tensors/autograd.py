"""Walking the graph behind a loss."""

from collections.abc import Iterator
from typing import Any

import torch


def graph_nodes(loss: torch.Tensor) -> Iterator[Any]:
    seen: set[Any] = set()
    unvisited: list[Any] = [loss.grad_fn]
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in seen:
            seen.add(node)
            unvisited += [source for source, _ in node.next_functions]
            yield node
