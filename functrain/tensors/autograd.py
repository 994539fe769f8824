"""Walking the graph behind a loss."""

from collections.abc import Iterator
from typing import Any

import torch

from functrain.tensors.torch_private import divisor_of

# The operations by which a loss is made of its terms.
_OF_TERMS = ("Add", "Sub", "Mul", "Div", "Neg", "ToCopy", "Clone")


def graph_nodes(loss: torch.Tensor) -> Iterator[Any]:
    seen: set[Any] = set()
    unvisited: list[Any] = [loss.grad_fn]
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in seen:
            seen.add(node)
            unvisited += [source for source, _ in node.next_functions]
            yield node


def divisors(loss: torch.Tensor) -> tuple[float, ...]:
    """What a loss's terms are means over, as far as its graph shows. It waits for the device."""
    found, terms = [], [loss.grad_fn]
    for node in terms:
        if (divisor := divisor_of(node)) is not None:
            found.append(divisor)
        if type(node).__name__.partition("Backward")[0] in _OF_TERMS:
            terms += [each for each, _ in node.next_functions if each not in terms]  # type: ignore[union-attr]
    return tuple(found)
