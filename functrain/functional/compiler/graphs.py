"""Compiles a function of tensor trees into one graph, once for each set of shapes.

It traces the very code that runs eagerly, backward pass included, and hands the graph to
Inductor. Going through `torch.compile` would add per-call checks that outweigh a small model.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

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
from functrain.functional.compiler.trees import split, tensors_of
from functrain.functional.compiler.watch import Watch
from functrain.functional.keys import Stream

_MANY = 8
_COMPILED_OFTEN = (
    f"this step has been compiled {_MANY} times: once for each shape of batch, and for each "
    "Python value in the batch, the model or loss_fn. Pad batches to a few shapes, and put values "
    "that change in the batch, as tensors."
)
_NOT_ONE_GRAPH = (
    "compile=True needs one graph, and this step branches on a tensor's value, reads it with "
    ".item(), or indexes with a boolean mask. Use torch.where instead, or compile=False."
)
_NEEDS_VALUES = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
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


class Compiled:
    """Call it with a random stream, and then the function's arguments."""

    def __init__(self, function: Callable[..., Any], watched: Sequence[object]) -> None:
        self._function = function
        self._watched = watched
        self._graphs: list[_Graph] = []

    def __call__(self, stream: Stream, *arguments: Any) -> Any:
        for graph in self._graphs:
            if (tensors := graph.inputs(arguments)) is not None:
                break
        else:
            tensors, structure = split(arguments)
            try:
                with stream:  # Whatever compiling draws, the global generators stay as they are.
                    graph = _Graph(self._function, tensors, structure, self._watched)
            except _NEEDS_VALUES as error:
                raise ConfigError(_NOT_ONE_GRAPH) from error
            self._graphs.insert(0, graph)
            if len(self._graphs) == _MANY:
                warnings.warn(_COMPILED_OFTEN, RuntimeWarning, stacklevel=3)
        if not graph.random:
            return graph.run(tensors)
        with stream:
            return graph.run(tensors)


class _Graph:
    def __init__(
        self,
        function: Callable[..., Any],
        tensors: list[Tensor],
        structure: optree.PyTreeSpec,
        watched: Sequence[object],
    ) -> None:
        self._structure = structure
        with _ValuesRead() as read:
            module = self._trace(function, tensors)
        self._captured = _lift_captured(module)
        self._guard = _guard(tensors)
        self._watch = Watch(watched, read.tensors)
        self.random = any(
            torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            for node in module.graph.nodes
        )
        self._captured_guard = _guard(self._captured)
        self._compiled = _compile(module, [each.detach() for each in (*tensors, *self._captured)])

    def inputs(self, arguments: Any) -> list[Tensor] | None:
        """The tensors of `arguments`, if this graph is the right one for them."""
        tensors = tensors_of(arguments, self._structure)
        fits = (
            tensors is not None
            and (self._guard.check(*tensors) or self._guard.check(*map(_alias, tensors)))
            and self._captured_guard.check(*self._captured)
            and self._watch.unchanged()
        )
        return tensors if fits else None

    def run(self, tensors: list[Tensor]) -> Any:
        results = self._compiled(*tensors, *self._captured)
        if self._sources is not None:
            pool = [*tensors, *results]
            results = [pool[source] for source in self._sources]
        return self._result.unflatten(results)

    def _trace(self, function: Callable[..., Any], tensors: list[Tensor]) -> fx.GraphModule:
        def flat(*inputs: Tensor) -> list[Tensor]:
            outputs, self._result = optree.tree_flatten(
                function(*self._structure.unflatten(inputs))
            )
            # What passes through, such as frozen weights, stays out of the graph.
            given = {id(tensor) for tensor in inputs}
            computed = [tensor for tensor in outputs if id(tensor) not in given]
            places = {id(tensor): place for place, tensor in enumerate([*inputs, *computed])}
            passes = len(computed) < len(outputs)
            self._sources = [places[id(tensor)] for tensor in outputs] if passes else None
            return computed

        # New objects, or a tensor that was passed twice would be traced as one input.
        examples = map(_alias, tensors)
        return make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)


def _compile(module: fx.GraphModule, inputs: Any) -> Any:
    with torch.no_grad():
        return inductor(module, inputs, {"size_asserts": False})  # The guard checks the sizes.


def _alias(leaf: Any) -> Any:
    return leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


def _guard(tensors: list[Tensor]) -> Any:
    """Checks dtypes, devices, shapes and strides. It also fails if one object comes twice."""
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
