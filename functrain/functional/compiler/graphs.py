"""Compiles a function of tensor trees into one graph, once for each set of shapes.

It traces the very code that runs eagerly, backward pass included, and hands the graph to
Inductor. Going through `torch.compile` would add per-call checks that outweigh a small model.
"""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, fx
from torch._C._dynamo.guards import TensorGuards
from torch._inductor import compile as inductor
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from functrain.errors import ConfigError
from functrain.functional.compiler.products import rearrange
from functrain.functional.compiler.trees import split, tensors_of
from functrain.functional.compiler.watch import Watch
from functrain.functional.keys import tracing

# Up to this many elements in its inputs, Python is much of the time that a graph takes on a CPU.
_SMALL = 2**21
_HOST_RANDOM = "random numbers from Python or NumPy, where it could draw them with torch"
_NOT_ONE_GRAPH = (
    "compile=True needs one graph, and this step branches on a tensor's value, reads it with "
    ".item(), or indexes with a boolean mask. Use torch.where instead, or compile=False."
)
_NEEDS_VALUES = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_TO_PYTHON = frozenset(["item", "tolist", "__bool__", "__float__", "__index__", "__int__"])


class _ValuesRead(TorchFunctionMode):
    """Collects the tensors from outside whose values a trace takes for constants."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in _TO_PYTHON and not fake_tensor.is_fake(args[0]):
            self.tensors.append(args[0])
        return result


class Form:
    """The structure of a tree, and the dtypes, devices, shapes and strides of its tensors."""

    def __init__(self, tensors: list[Tensor], structure: optree.PyTreeSpec) -> None:
        self._guard, self._structure = _guard(tensors), structure

    def tensors(self, tree: Any) -> list[Tensor] | None:
        """Those of `tree`, if it has this form."""
        found = tensors_of(tree, self._structure)
        check = self._guard.check
        return (
            found if found is not None and (check(*found) or check(*map(_alias, found))) else None
        )


class Graph:
    def __init__(
        self, function: Callable[..., Any], arguments: Any, watched: Sequence[object]
    ) -> None:
        tensors, self._structure = split(arguments)
        before = _host_streams()
        with _explained(), _ValuesRead() as read, tracing():
            self.module = self._trace(function, tensors)
        self.captured = _lift_captured(self.module)
        self._form, self._captured_guard = Form(tensors, self._structure), _guard(self.captured)
        self._watch = Watch(watched, read.tensors)
        has_drawn = before != _host_streams()
        self.blind_spot = _HOST_RANDOM if has_drawn else self._watch.blind_spot
        nodes = self.module.graph.nodes
        self.random = any(
            torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in nodes
        )
        results: Any = [node.meta.get("val") for node in nodes]
        values: list[Any] = optree.tree_leaves(results)
        made = [each for each in values if isinstance(each, Tensor)]
        # Whether it is all on the CPU, and no size or number in it depends on a tensor's values.
        self.is_plain = not any(isinstance(each, _SYMBOLS) for each in values) and all(
            each.is_cpu and set(map(type, each.shape)) <= {int} for each in made
        )
        self.elements = sum(each.numel() for each in made) if self.is_plain else 0
        literals = [getattr(self.module, node.target) for node in nodes if node.op == "get_attr"]
        self._content = (
            self.module.code,
            [each.tolist() if isinstance(each, Tensor) else each for each in literals],
            list(map(id, self.captured)),
            self.result,
            self.sources,
        )

    def compile(self, tensors: Sequence[Tensor], frugal: bool) -> None:
        inputs = *tensors, *self.captured
        if self.is_plain:
            rearrange(self.module)
        is_small = self.is_plain and sum(each.numel() for each in inputs) <= _SMALL
        self._compiled = compiled(self.module, inputs, is_small, frugal)

    def serves_for(self, new: "Graph", arguments: Any) -> bool:
        """Whether `new` was traced only for a change that has turned out not to matter."""
        if self._content != new._content:
            return False
        self._watch.excuse()
        return self.inputs(arguments) is not None

    def inputs(self, arguments: Any) -> list[Tensor] | None:
        """The tensors of `arguments`, if this graph is the right one for them."""
        tensors = self._form.tensors(arguments)
        return tensors if tensors is not None and self.is_current() else None

    def is_current(self) -> bool:
        """Whether all that it reads besides its arguments is as it was traced."""
        return bool(self._captured_guard.check(*self.captured)) and self._watch.unchanged()

    def run(self, tensors: list[Tensor]) -> Any:
        results = self._compiled(*tensors, *self.captured)
        return self.result.unflatten(self.leaves(tensors, results) if self.sources else results)

    def leaves(self, tensors: Sequence[Tensor], computed: Sequence[Tensor]) -> list[Tensor]:
        """The tensors of the function's result, from the graph's inputs and outputs."""
        pool = [*tensors, *computed]
        return [pool[source] for source in self.sources] if self.sources else list(computed)

    def _trace(self, function: Callable[..., Any], tensors: list[Tensor]) -> fx.GraphModule:
        def flat(*inputs: Tensor) -> list[Tensor]:
            outputs, self.result = optree.tree_flatten(function(*self._structure.unflatten(inputs)))
            # What passes through, such as frozen weights, stays out of the graph.
            given = {id(tensor) for tensor in inputs}
            computed = [tensor for tensor in outputs if id(tensor) not in given]
            places = {id(tensor): place for place, tensor in enumerate([*inputs, *computed])}
            passes = len(computed) < len(outputs)
            self.sources = [places[id(tensor)] for tensor in outputs] if passes else None
            return computed

        # New objects, or a tensor that was passed twice would be traced as one input.
        examples = map(_alias, tensors)
        return make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)


def compiled(
    module: fx.GraphModule, inputs: Sequence[Tensor], is_small: bool, frugal: bool = False
) -> Any:
    options: dict[str, Any] = {"size_asserts": False}  # The guard checks the sizes.
    if frugal:
        # Or it keeps an activation for a product, and also its inputs, to compute it again.
        options["realize_reads_threshold"] = 0
    examples = [each.detach() for each in inputs]
    if is_small:
        # Its patterns would put the biases back into the products.
        direct = options | {"cpp_wrapper": True, "pattern_matcher": False}
        with suppress(RuntimeError):  # Not every operation can be called from C++.
            return _compile(module, examples, direct)
    with _explained():
        return _compile(module, examples, options)


def _compile(module: fx.GraphModule, inputs: Any, options: dict[str, Any]) -> Any:
    with torch.no_grad():
        return inductor(copy.deepcopy(module), inputs, options)  # It changes what it is given.


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except _NEEDS_VALUES as error:
        raise ConfigError(_NOT_ONE_GRAPH) from error


def _host_streams() -> object:
    state: Any = np.random.get_state(legacy=False)
    return random.getstate(), optree.tree_map(lambda leaf: np.asarray(leaf).tobytes(), state)


def _alias(leaf: Any) -> Any:
    return leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


def _guard(tensors: list[Tensor]) -> Any:
    """It also fails if one object comes twice."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _lift_captured(module: fx.GraphModule) -> list[Tensor]:
    """Make inputs of tensors from outside, such as a teacher's weights, as they may change."""
    graph = module.graph
    last = graph.find_nodes(op="placeholder")[-1]
    captured: dict[int, tuple[fx.Node, Tensor]] = {}
    lifted = set()
    for node in graph.find_nodes(op="get_attr"):
        value = getattr(module, node.target)
        literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if isinstance(value, Tensor) and not literal:
            if id(value) not in captured:
                with graph.inserting_after(last):
                    last = graph.placeholder(f"captured_{len(captured)}")
                last.meta.update(node.meta)
                captured[id(value)] = last, value
            node.replace_all_uses_with(captured[id(value)][0])
            lifted.add(node.target)
            graph.erase_node(node)
    for name in lifted:
        delattr(module, name)
    module.recompile()
    return [tensor for _, tensor in captured.values()]
