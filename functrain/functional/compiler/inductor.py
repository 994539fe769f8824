"""Hands a traced graph to Inductor, with the options that suit it."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from functrain.functional.compiler.compiler_private import (
    TracingContext,
    compile_fx,
    without_outer_cache,
)
from functrain.functional.compiler.kernels import choose_kernels
from functrain.functional.compiler.shapes import Plan
from functrain.functional.compiler.tracing import Trace, explained, values_in

# Up to this many elements in its inputs, Python is much of the time that a graph takes on a CPU.
_SMALL = 2**21
_FEW_NODES = 400
_SETTINGS: Any = torch.compiler.config


def compiled(trace: Trace, plan: Plan, frugal: bool) -> Any:
    options: dict[str, Any] = {
        "size_asserts": False,  # The guard checks the sizes.
        # It would put off the weights' gradients until the update, and keep all that they need.
        "reorder_for_locality": False,
    }
    if frugal:
        # Or it keeps an activation for a product, and also its inputs, to compute it again.
        options["realize_reads_threshold"] = 0
    inputs = [*trace.examples(), *(trace.mode.from_tensor(each) for each in trace.captured)]
    # Inductor tunes its code for the sizes that it sees, which its cache does not go by.
    tag = _SETTINGS.cache_key_tag + (repr(plan) if plan.variables else "")
    with explained("compile"), _SETTINGS.patch(cache_key_tag=tag), trace.with_variables():
        if all(getattr(each, "is_cpu", True) for each in values_in(trace.module)):
            choose_kernels(trace.module)
            options["pattern_matcher"] = False  # It would put the biases back into the products.
            is_small = not plan.variables and sum(each.numel() for each in inputs) <= _SMALL
            if is_small and "torch.ops.functrain." not in trace.module.code:
                with suppress(RuntimeError):  # Not every operation can be called from C++.
                    return _compile(trace.module, inputs, options | {"cpp_wrapper": True})
        return _compile(trace.module, inputs, options)


def _compile(module: fx.GraphModule, inputs: Sequence[Tensor], options: dict[str, Any]) -> Any:
    """torch wraps the code in layers that take an eighth of a tiny step, and may have no work."""
    own = copy.deepcopy(module)  # Inductor changes what it is given.
    examples = [each.detach() for each in inputs]
    compile = torch.no_grad()(partial(compile_fx.compile_fx, own, examples, config_patches=options))
    is_tiny = options.get("cpp_wrapper") and len(module.graph.nodes) <= _FEW_NODES
    if not is_tiny or torch.is_autocast_enabled("cpu") or any(t.requires_grad for t in inputs):
        return compile()
    bare = []

    def inner(graph: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
        code: Any = compile_fx.compile_fx_inner(graph, examples, **settings)
        if len(examples) == len(inputs) and _only_computes(TracingContext.get().fw_metadata):
            bare.append(code.current_callable)
        return code

    with without_outer_cache():  # which would answer without a call to `inner`
        wrapped = compile(inner_compile=inner)
    return (lambda *tensors: bare[0](list(tensors))) if len(bare) == 1 else wrapped


def _only_computes(facts: Any) -> bool:
    """Whether a graph changes no input, and returns no view that has to be made again."""
    changes = any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
    return not (
        changes or facts.num_outputs_aliased or facts.num_intermediate_bases or facts.tokens
    )
