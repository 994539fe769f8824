"""Rewrites a graph for the CPU, so that its float32 operations get faster kernels.

Each choice goes by shapes and by the processor, and never by a timing: a resume gets the same bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.proxy import GraphAppendingTracer

from functrain.functional.compiler.compiler_private import onednn_linear

aten = torch.ops.aten
# MKL takes up to five times as long for a result with fewer columns than a vector has lanes.
_LANES = 16
# A call to oneDNN has a fixed cost, which a product earns back from this many multiplications on.
_LARGE_PRODUCT = 2**22

# tanh(x) / x as a ratio of polynomials in x², highest power first. They are a minimax fit up to
# where tanh rounds to 1, and in float32 their relative error is under 4e-7.
_NUMERATOR = 1.39620849e-08, 2.10437635e-05, 0.00352193883, 0.134032152, 1.0
_DENOMINATOR = 8.02389578e-07, 0.000332875714, 0.0259772259, 0.467365398, 1.0
_SATURATED = 8.7
_GELU_SCALE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def choose_kernels(module: fx.GraphModule) -> None:
    graph = module.graph
    proxy: Any = partial(fx.Proxy, tracer=GraphAppendingTracer(graph))
    for node in list(graph.nodes):
        is_float32 = getattr(node.meta.get("val"), "dtype", None) is torch.float32
        if is_float32 and (rewrite := _rewrite_for(node)):
            with graph.inserting_before(node):
                new = rewrite(*fx.map_arg(node.args, proxy)).node
            new.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(new)
            graph.erase_node(node)
    module.recompile()


def _rewrite_for(node: fx.Node) -> Callable[..., Any] | None:
    if node.target in (aten.mm.default, aten.bmm.default, aten.addmm.default) and not node.kwargs:
        return lambda *arguments: _product(node, *arguments)
    if node.kwargs == {"approximate": "tanh"}:
        forms: dict[Any, Any] = {
            aten.gelu.default: _gelu,
            aten.gelu_backward.default: _gelu_backward,
        }
        return forms.get(node.target)
    # GELU written out. Elsewhere the last digits of a tanh near 1 may matter.
    is_gate = any(user.target is aten.add.Tensor and user.args[1] == 1 for user in node.users)
    return _tanh if node.target is aten.tanh.default and is_gate else None


def _product(node: fx.Node, *arguments: Any) -> Any:
    """Adding a bias is left to the next loop."""
    *bias, left, right = arguments
    rows, columns = _hints(node.meta["val"].shape[-2:])
    (inner,) = _hints(left.node.meta["val"].shape[-1:])
    multiply: Any = aten.bmm.default if node.target is aten.bmm.default else aten.mm.default
    is_large = min(rows, columns, inner) >= _LANES and rows * columns * inner >= _LARGE_PRODUCT
    if multiply is aten.mm.default and is_large and prefers_onednn():
        # It needs its left side in rows. Where that takes a copy, the smaller side goes there.
        needs_copy = _hints(left.node.meta["val"].stride())[-1] != 1
        multiply, is_turned = _through_onednn, needs_copy and columns < rows
    else:
        is_narrow = columns < _LANES and columns < rows
        is_turned = is_narrow or (rows >= _LANES and _is_transposed(node))
    if is_turned:
        # Views of the result need its old strides. Inductor makes no copy for a loop.
        turned = _turn(multiply(_turn(right), _turn(left)))
        result = aten.clone.default(turned, memory_format=torch.contiguous_format)
    else:
        result = multiply(left, right)
    return aten.add.Tensor(result, *bias) if bias else result


@cache
def prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and oneDNN does not."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    description = Path("/proc/cpuinfo")
    is_amd = has_avx512 and description.exists() and "AuthenticAMD" in description.read_text()
    return is_amd and torch.backends.mkldnn.is_available()


def _through_onednn(left: Any, right: Any) -> Any:
    rows = aten.clone.default(left, memory_format=torch.contiguous_format)
    return torch.ops.functrain.onednn_product.default(rows, right)


def _onednn_product(left: Tensor, right: Tensor) -> Any:
    columns = right.T if right.is_contiguous() or right.T.is_contiguous() else right.T.contiguous()
    return onednn_linear(left, columns)


# An operation of our own, since Inductor takes torch's only for weights that are constants.
_library = torch.library.Library("functrain", "FRAGMENT")
_library.define("onednn_product(Tensor left, Tensor right) -> Tensor")
_library.impl("onednn_product", _onednn_product, "CPU")
_library.impl("onednn_product", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), "Meta")


def _turn(matrix: Any) -> Any:
    return aten.transpose.int(matrix, -2, -1)


def _is_transposed(product: fx.Node) -> bool:
    """Whether its only use is as its own transpose, as a stacked weight's gradient is."""
    value, node = product.meta["val"], product
    while len(node.users) == 1 and getattr(next(iter(node.users)).target, "is_view", False):
        node = next(iter(node.users))
    view = node.meta["val"]
    return isinstance(view, torch.Tensor) and _layout(view) == _layout(value.mT)


def _layout(tensor: torch.Tensor) -> list[int]:
    return _hints([*tensor.shape, *tensor.stride()])


def _hints(sizes: Any) -> list[int]:
    """A variable counts as the size that it was traced at, and stays a variable."""
    return [each if isinstance(each, int) else each.node.hint for each in sizes]


def _tanh(x: Any) -> Any:
    """Plain arithmetic, where torch's calls a library for each vector."""
    square = x * x
    ratio = x * _polynomial(_NUMERATOR, square) / _polynomial(_DENOMINATOR, square)
    return aten.where.self(square > _SATURATED**2, aten.sign.default(x), ratio)


def _polynomial(coefficients: Sequence[float], x: Any) -> Any:
    value: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        value = x * value + coefficient
    return value


def _gelu_gate(x: Any) -> Any:
    return _tanh(x * (x * x * (_GELU_SCALE * _GELU_CUBE) + _GELU_SCALE))


def _gelu(x: Any) -> Any:
    return x * (_gelu_gate(x) * 0.5 + 0.5)


def _gelu_backward(grad: Any, x: Any) -> Any:
    gate, slope = _gelu_gate(x), x * x * (3 * _GELU_SCALE * _GELU_CUBE) + _GELU_SCALE
    return grad * (gate + 1 + x * (1 - gate * gate) * slope) * 0.5
