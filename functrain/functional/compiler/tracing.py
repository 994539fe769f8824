"""Turns a function of tensor trees into a graph, by running it on tensors that have no values.

It traces the very code that runs eagerly, backward pass included.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.overrides import TorchFunctionMode

from functrain.errors import ConfigError, FunctrainError
from functrain.functional.compiler import sequences
from functrain.functional.compiler.code import is_library, reads_of
from functrain.functional.compiler.collectives import Collectives
from functrain.functional.compiler.compiler_private import (
    PACKS_A_SEQUENCE,
    ConstantSource,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    as_a_compiler,
    enable_python_dispatcher,
    fake_mode,
    fake_tensor,
    schema_of,
    storage_id,
    without_modes,
)
from functrain.functional.compiler.draws import Draws, is_draw
from functrain.functional.compiler.execution import Execution, unrecorded
from functrain.functional.compiler.shapes import Plan
from functrain.functional.keys import tracing
from functrain.tensors.rng import shielded

_NOT_ONE_GRAPH = (
    "compile=True needs one graph, and this step branches on a tensor's value, reads it with "
    ".item(), or makes a shape depend on it, as a boolean index, nonzero or bincount does{}. "
    "Compute every case and choose with torch.where(condition, a, b), or use compile=False."
)
_PACKED = (
    "compile=True needs shapes that do not depend on a tensor's values, and a packed sequence's "
    "do. Give the layer the padded batch and mask its outputs, or use compile=False."
)
_NEEDS_VALUES = (
    symbolic_shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_TO_PYTHON = {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__bool__",
    "__float__",
    "__index__",
    "__int__",
}
_DATA: Any = Tensor.data


class Trace:
    """The graph `module` takes `tensors`, and then those that were `captured` from outside.

    The tensors of the batch begin at `start`, and have the shapes of `plan`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        tensors: Sequence[Tensor],
        structure: optree.PyTreeSpec,
        plan: Plan,
        start: int,
        package: str,
    ) -> None:
        self.execution, self.collectives = Execution(package), Collectives()
        self.read: list[Tensor] = []
        self.shape_env = symbolic_shapes.ShapeEnv()
        self.mode = fake_mode(self.shape_env)
        self.symbols = {place: self._symbol(plan, *place) for place in plan.variables}
        self._tensors, self._plan, self._start = tensors, plan, start
        with shielded(), explained("trace"):
            numbers = _numpy_state()
            self.module = self._run(function, structure)
            if numbers != _numpy_state() and self._names("random"):
                self.execution.outside["numpy.random"] = "NumPy's random numbers"
        self.module.graph.eliminate_dead_code()
        if symbolic_shapes.free_unbacked_symbols(values_in(self.module)):
            raise ConfigError(_NOT_ONE_GRAPH.format(""))
        _loosen_views(self.module)
        self.captured = _lift_captured(self.module)
        nodes = self.module.graph.nodes
        self.random = any(is_draw(node.target, node.args, node.kwargs) for node in nodes)
        literals = [getattr(self.module, node.target) for node in nodes if node.op == "get_attr"]
        self.content = (
            _listing(self.module),
            list(map(_literal, literals)),
            list(map(id, self.captured)),
            self.result,
            self.sources,
        )

    def examples(self) -> list[Tensor]:
        """New objects, or a tensor that was passed twice would be traced as one input."""
        examples = []
        for index, tensor in enumerate(self._tensors, start=-self._start):
            if self.symbols and 0 <= index < len(self._plan.shapes):
                sizes = enumerate(self._plan.shapes[index])
                shape: Any = [self.symbols.get((index, dim), size) for dim, size in sizes]
                with self.mode:
                    example = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
            else:
                example = self.mode.from_tensor(tensor.detach())
            examples.append(example.requires_grad_(tensor.requires_grad))
        return examples

    def has_fixed_its_variables(self) -> bool:
        """As vmap or a loop over the steps does. The rows count only if nothing else varies."""
        sizes = [
            symbol for (_, dim), symbol in self.symbols.items() if dim
        ] or self.symbols.values()
        return bool(sizes) and all(each.node.expr.is_number for each in sizes)

    def with_variables(self) -> AbstractContextManager[Any]:
        """Or the operations that work out their shapes in C++ would make constants of them."""
        return enable_python_dispatcher() if self.symbols else nullcontext()

    def _symbol(self, plan: Plan, tensor: int, dim: int) -> Any:
        size, source = plan.shapes[tensor][dim], ConstantSource(f"size_{tensor}_{dim}")
        symbol = self.shape_env.create_symbol(size, source, symbolic_shapes.DimDynamic.DYNAMIC)
        return self.shape_env.create_symintnode(symbol, hint=size, source=source)

    def _names(self, name: str) -> bool:
        codes = self.execution.codes.items()
        return any(name in reads_of(c).names for c, g in codes if not is_library(g.get("__name__")))

    def _run(self, function: Callable[..., Any], structure: optree.PyTreeSpec) -> fx.GraphModule:
        draws = Draws()

        def flat(*inputs: Tensor) -> list[Tensor]:
            arguments = structure.unflatten(inputs)
            operations = _Operations(draws, self.collectives)
            with _Functions(self.read), operations, self.execution.recording():
                result = function(*arguments)
            outputs, self.result = optree.tree_flatten(result)
            # What passes through, such as frozen weights, stays out of the graph.
            given = {id(tensor) for tensor in inputs}
            computed = [tensor for tensor in outputs if id(tensor) not in given]
            places = {id(tensor): place for place, tensor in enumerate([*inputs, *computed])}
            token = [] if self.collectives.token is None else [self.collectives.token]
            passes = len(computed) < len(outputs) or token
            self.sources = [places[id(tensor)] for tensor in outputs] if passes else None
            return computed + token

        examples = self.examples()
        # On one thread, so that a GPU's backward pass is recorded too.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, tracing(), as_a_compiler(), self.with_variables(), self.mode:
            return proxy_tensor.make_fx(flat)(*examples)


class _Functions(TorchFunctionMode):
    """Handles the calls that torch's own tracing gets wrong, or does not see."""

    def __init__(self, read: list[Tensor]) -> None:
        super().__init__()
        self._read = read

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if function == _DATA.__set__:
            return _set_data(*args)
        if name == PACKS_A_SEQUENCE:
            raise ConfigError(_PACKED)
        if function in sequences.KERNELS and sequences.has_variable_steps(*args):
            return sequences.layers(name, *args)
        if name in _TO_PYTHON and not fake_tensor.is_fake(args[0]):
            self._read.append(args[0])
            with without_modes():
                return function(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _set_data(tensor: Tensor, value: Tensor) -> None:
    """From here on, the graph must take `tensor` for another value."""
    new = value.detach()
    if not fake_tensor.is_fake(tensor):
        tensor.detach().copy_(new)
        return
    _DATA.__set__(tensor, new)
    tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    proxy_tensor.set_proxy_slot(tensor, tracer, proxy_tensor.get_proxy_slot(new, tracer))
    tensor.constant = None  # type: ignore[attr-defined]


class _Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, draws: Draws, collectives: Collectives) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws, self._collectives = draws, collectives

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.cond could not compile its branches

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(operation, HigherOrderOperator):
            return operation(*args, **kwargs)  # which runs functions of the user's
        with unrecorded():
            if operation.namespace == "c10d":
                return self._collectives.record(operation, args, kwargs)
            if is_draw(operation, args, kwargs):
                return self._draws.record(operation, args, kwargs)
            return operation(*args, **kwargs)


@contextmanager
def explained(work: str) -> Iterator[None]:
    """An error from torch's insides becomes one that names the user's line."""
    try:
        yield
    except (FunctrainError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        outside = [(frame, line) for frame, line in frames if _is_users(frame)]
        if outside[-1:] == frames[-1:] and not isinstance(error, RuntimeError):
            raise
        places = [f" at {frame.f_code.co_filename}:{line}" for frame, line in outside[-1:]]
        cause = getattr(error, "inner_exception", error)
        needs_values = isinstance(cause, _NEEDS_VALUES) or "data-dependent" in str(cause)
        modules = {frame.f_globals.get("__name__") for frame, _ in frames}
        if needs_values and modules & {"torch.nn.utils.rnn", "torch.nn.modules.rnn"}:
            raise ConfigError(_PACKED) from error
        if needs_values:
            raise ConfigError(_NOT_ONE_GRAPH.format("".join(places))) from error
        summary = str(cause).strip().partition("\n")[0]
        raise ConfigError(
            f"torch could not {work} this step{''.join(places)}: {type(cause).__name__}: "
            f"{summary:.300}\nRun it with compile=False, which either works or shows a plainer "
            "error."
        ) from error


def _is_users(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return module is not None and not is_library(module)


def _numpy_state() -> object:
    state: Any = np.random.get_state(legacy=False)
    return optree.tree_map(lambda leaf: np.asarray(leaf).tobytes(), state)


def values_in(module: fx.GraphModule) -> list[Any]:
    """The tensors and the variable numbers that it computes."""
    results: Any = [node.meta.get("val") for node in module.graph.nodes]
    kinds = Tensor, torch.SymInt, torch.SymFloat, torch.SymBool
    return [each for each in optree.tree_leaves(results) if isinstance(each, kinds)]


def _listing(module: fx.GraphModule) -> str:
    """Its operations, without the names that tracing happened to give them."""
    numbers: Any = {node: ("node", number) for number, node in enumerate(module.graph.nodes)}
    return repr(
        [
            (
                node.op == "call_function" and node.target,
                fx.map_arg((node.args, node.kwargs), numbers.get),
            )
            for node in numbers
        ]
    )


def _literal(value: Any) -> object:
    if isinstance(value, fx.GraphModule):
        return _listing(value)
    return (value.dtype, repr(value.tolist())) if isinstance(value, Tensor) else value


def _loosen_views(module: fx.GraphModule) -> None:
    """A `reshape` is traced as a view, which it may not be once Inductor has set the strides."""
    written = {
        _storage(argument)
        for node in module.graph.nodes
        if isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable
        for argument in node.all_input_nodes
    }
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        if _storage(node) not in written:
            node.target = torch.ops.aten.reshape.default


def _storage(node: fx.Node) -> object:
    value: Any = node.meta.get("val")
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return storage_id(value) if is_dense else None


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
