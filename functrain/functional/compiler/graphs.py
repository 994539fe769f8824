"""Compiles a function of tensor trees into one graph, once for each set of shapes.

It traces the very code that runs eagerly, backward pass included, and hands the graph to
Inductor. Going through `torch.compile` would add per-call checks that outweigh a small model.
"""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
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
from functrain.functional.compiler.trees import split, tensors_of
from functrain.functional.compiler.watch import Watch
from functrain.functional.keys import Stream, tracing
from functrain.tensors.random_streams import shielded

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
    """Call it with a random stream, and then the function's arguments.

    With `in_place` the function returns a pair, whose first part overwrites its first argument.
    """

    def __init__(
        self, function: Callable[..., Any], watched: Sequence[object], in_place: bool = False
    ) -> None:
        self._function = partial(_overwriting, function) if in_place else function
        self._watched = watched
        self._graphs: list[_Graph] = []

    def __call__(self, stream: Stream | None, *arguments: Any) -> Any:
        for graph in self._graphs:
            if (tensors := graph.inputs(arguments)) is not None:
                break
        else:
            graph, tensors = self._graph_for(arguments), split(arguments)[0]
        if stream is None or not graph.random:
            return graph.run(tensors)
        with stream:
            return graph.run(tensors)

    def draws(self, *arguments: Any) -> bool:
        """Whether the function draws random numbers. It compiles nothing."""
        return _Graph(self._function, arguments, ()).random

    def _graph_for(self, arguments: Any) -> "_Graph":
        with shielded():  # Whatever compiling draws, the global generators stay as they are.
            new = _Graph(self._function, arguments, self._watched)
            for old in self._graphs:
                if old.serves_for(new, arguments):
                    return old
            new.compile(arguments)
        self._graphs.insert(0, new)
        if len(self._graphs) == 1 and new.blind_spot:
            warnings.warn(_BLIND.format(new.blind_spot), RuntimeWarning, stacklevel=4)
        if len(self._graphs) == _MANY:
            warnings.warn(_COMPILED_OFTEN, RuntimeWarning, stacklevel=4)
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


class _Graph:
    def __init__(
        self, function: Callable[..., Any], arguments: Any, watched: Sequence[object]
    ) -> None:
        tensors, self._structure = split(arguments)
        before = _host_streams()
        with _explained(), _ValuesRead() as read, tracing():
            self._module = self._trace(function, tensors)
        self._captured = _lift_captured(self._module)
        self._guard, self._captured_guard = _guard(tensors), _guard(self._captured)
        self._watch = Watch(watched, read.tensors)
        has_drawn = before != _host_streams()
        self.blind_spot = _HOST_RANDOM if has_drawn else self._watch.blind_spot
        nodes = self._module.graph.nodes
        self.random = any(
            torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in nodes
        )
        literals = [getattr(self._module, node.target) for node in nodes if node.op == "get_attr"]
        self._content = (
            self._module.code,
            [each.tolist() if isinstance(each, Tensor) else each for each in literals],
            list(map(id, self._captured)),
            self._result,
            self._sources,
        )

    def compile(self, arguments: Any) -> None:
        tensors = *split(arguments)[0], *self._captured
        with _explained():
            self._compiled = _compile(self._module, [each.detach() for each in tensors])

    def serves_for(self, new: "_Graph", arguments: Any) -> bool:
        """Whether `new` was traced only for a change that has turned out not to matter."""
        if self._content != new._content:
            return False
        self._watch.excuse()
        return self.inputs(arguments) is not None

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
