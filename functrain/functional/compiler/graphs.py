"""A traced graph, the conditions under which it holds, and its code from Inductor.

Going through `torch.compile` would add per-call checks that outweigh a small model.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from functrain.errors import ConfigError
from functrain.functional.compiler import collectives
from functrain.functional.compiler.compiler_private import TensorGuards, fake_tensor
from functrain.functional.compiler.inductor import compiled
from functrain.functional.compiler.search import Search
from functrain.functional.compiler.shapes import Plan, Shapes
from functrain.functional.compiler.tracing import Trace
from functrain.functional.compiler.trees import split, tensors_of
from functrain.functional.compiler.watch import Watch
from functrain.tensors.rng import shielded


class Source(NamedTuple):
    """A function, the user's objects that it runs, and the names of what they may take as fixed."""

    function: Callable[..., Any]
    roots: Mapping[str, object]
    constant: Collection[str]

    @property
    def package(self) -> str:
        return str(getattr(self.roots.get("loss_fn"), "__module__", "")).partition(".")[0]


class Graph:
    """The tensors of the batch are those of `arguments` from `start` on, as many as `plan` has."""

    def __init__(self, source: Source, arguments: Any, plan: Plan, start: int) -> None:
        tensors, self._structure = split(arguments)
        trace = partial(
            Trace, source.function, tensors, self._structure, plan, start, source.package
        )
        self._trace: Any = trace()
        if self._trace.has_fixed_its_variables():
            raise ConfigError("a graph for exactly these shapes will be faster")
        self.watch = _watch(source, self._trace, trace)
        self.plan, self.random, self._content = plan, self._trace.random, self._trace.content
        self._captured, self._calls = self._trace.captured, self._trace.collectives.calls
        self._result, self._sources = self._trace.result, self._trace.sources
        self._varying = range(start, start + len(plan.shapes)) if plan.variables else range(0)
        self._guard, self._captured_guard = _guard(tensors, self._varying), _guard(self._captured)
        self._conditions = [_conditions(self._trace)]
        self._compiled: Any = None

    def inputs(self, arguments: Any) -> list[Tensor] | None:
        """The tensors of `arguments`, if this graph is the right one for all but its variables."""
        tensors = tensors_of(arguments, self._structure)
        if tensors is None or not self._takes(tensors):
            return None
        is_current = self._captured_guard.check(*self._captured) and self.watch.unchanged()
        return tensors if is_current else None

    def _takes(self, tensors: list[Tensor]) -> bool:
        return bool(self._guard.check(*tensors) or self._guard.check(*map(_alias, tensors)))

    def admits(self, shapes: Shapes) -> bool:
        """Whether it holds for these values of its variables. Compiling may narrow that."""
        sizes = [shapes[tensor][dim] for tensor, dim in self.plan.variables]
        return self.plan.may_take(shapes) and all(holds(sizes) for holds in self._conditions)

    def compile(self, tensors: list[Tensor], others: Sequence["Graph"], frugal: bool) -> None:
        """`others` have the same plan. If one is the same graph too, its code serves."""
        if self._compiled is not None:
            return
        for other in others:
            is_same = other._compiled is not None and other._content == self._content
            if is_same and other._takes(tensors) and other._captured_guard.check(*self._captured):
                self._compiled, self._trace = other._compiled, None
                self._conditions += other._conditions
                return
        with shielded():  # Whatever compiling draws, the global generators stay as they are.
            self._compiled = compiled(self._trace, self.plan, frugal)
        self._conditions, self._trace = [_conditions(self._trace)], None

    def run(self, tensors: list[Tensor]) -> Any:
        for index in self._varying:
            tensors[index] = tensors[index].contiguous()
        if self._calls:
            collectives.running[:] = self._calls
        results = self._compiled(*tensors, *self._captured)
        if self._sources:
            collectives.running.clear()
            results = map([*tensors, *results].__getitem__, self._sources)
        return self._result.unflatten(results)


def _watch(source: Source, trace: Trace, again: Callable[[], Trace]) -> Watch:
    """Refuse a step whose graph could go stale unnoticed."""
    search = Search(trace.execution, source.constant)
    search.run(source.roots, trace.read)
    _clear(search.caches)
    if search.blind_spots:
        reads = "".join(f"\n  {path}: {what}" for path, what in search.blind_spots.items())
        raise ConfigError(
            f"this step reads what a compiled step cannot follow, so it would keep the first "
            f"value:{reads}\nPut what changes in the batch as tensors, and draw random numbers "
            "with torch. For what never changes, or does not matter, build the step with "
            f"constant={[*source.constant, *search.blind_spots]}"
        )
    watch = Watch(search.cells, search.empty)
    is_steady = not any(map(fake_tensor.is_fake, trace.captured))
    if is_steady and search.may_have_written:
        second = again()
        _clear(search.caches)
        watch.drop_scratch()
        is_steady = second.content == trace.content and watch.unchanged()
    if not is_steady:
        changed = watch.changes()
        raise ConfigError(
            f"this step leaves something in {', '.join(changed[:3]) or 'a Python variable'} for "
            "later steps, but the Python code of a compiled step runs only while it is traced. "
            "Keep state in a buffer, fill a cache before the first step, and return what you want "
            "to see as a metric, in functional.Aux if need be."
            + f" If it does not matter, pass constant={[*source.constant, *changed]}"
            * bool(changed)
        )
    return watch


def _clear(caches: Collection[Any]) -> None:
    for cache in caches:
        cache.cache_clear()


def _conditions(trace: Trace) -> Callable[[list[int]], bool]:
    shape_env, symbols = trace.shape_env, list(trace.symbols.values())
    code = shape_env.produce_guards_expression(symbols, ignore_static=False) if symbols else None
    return partial(shape_env.evaluate_guards_expression, code) if code else lambda sizes: True


def _alias(leaf: Any) -> Any:
    return leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


def _guard(tensors: list[Tensor], varying: Collection[int] = ()) -> Any:
    """Of their types, devices, shapes and strides. It also fails if one object comes twice."""
    sizes: Any
    strides: Any
    sizes, strides = (
        [[None] * t.ndim if index in varying else list(of(t)) for index, t in enumerate(tensors)]
        for of in (Tensor.size, Tensor.stride)
    )
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
