"""Turns a graph's matrix products the way that a CPU's BLAS and Inductor's loops run fastest."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
# MKL takes up to five times as long for a result with fewer columns than a vector has lanes.
_LANES = 16


def rearrange(module: fx.GraphModule) -> None:
    """Compute `(b.T @ a.T).T` where that is faster, and leave adding a bias to the next loop."""
    graph = module.graph
    for node in list(graph.nodes):
        is_product = node.target in (aten.mm.default, aten.bmm.default, aten.addmm.default)
        if not is_product or node.kwargs or node.meta["val"].dtype is not torch.float32:
            continue
        *bias, left, right = node.args
        rows, columns = node.meta["val"].shape[-2:]
        product = aten.mm.default if bias else node.target
        with graph.inserting_before(node):
            if (columns < _LANES and columns < rows) or (rows >= _LANES and _is_transposed(node)):
                turned = graph.call_function(product, (_turn(right), _turn(left)))
                # Views of the result need its old strides. Inductor makes no copy for a loop.
                options: Any = {"memory_format": torch.contiguous_format}
                new = graph.call_function(aten.clone.default, (_turn(turned),), options)
            else:
                new = graph.call_function(product, (left, right))
            if bias:
                new = graph.call_function(aten.add.Tensor, (new, *bias))
        node.replace_all_uses_with(new)
        graph.erase_node(node)
    module.recompile()


def _turn(node: Any) -> fx.Node:
    turned: fx.Node = node.graph.call_function(aten.transpose.int, (node, -2, -1))
    return turned


def _is_transposed(product: fx.Node) -> bool:
    """Whether its only use is as its own transpose, as a stacked weight's gradient is."""
    value, node = product.meta["val"], product
    while len(node.users) == 1 and getattr(next(iter(node.users)).target, "is_view", False):
        node = next(iter(node.users))
    view = node.meta["val"]
    is_tensor = isinstance(view, torch.Tensor)
    return is_tensor and view.shape == value.mT.shape and view.stride() == value.mT.stride()
