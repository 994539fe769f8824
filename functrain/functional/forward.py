"""Runs a function of `(model, batch)` on a carry's tensors, for one model or a stack."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import optree
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from functrain.errors import ConfigError, DataError
from functrain.functional.binding import Binding, Bound
from functrain.functional.compiler.trees import split
from functrain.functional.keys import in_trace
from functrain.functional.recurrent import PlainRecurrence
from functrain.functional.tensors import Tensors


class Forward(NamedTuple):
    """The function's result, the buffers after it, and the parameters that it wrote to."""

    result: Any
    buffers: Tensors
    written: Tensors


def aliases(params: Tensors) -> Tensors:
    """New objects for `forward`. Each is a node of its own, if gradients are to reach it."""
    return {name: p.view_as(p) if p.requires_grad else p.detach() for name, p in params.items()}


def forward(
    bound: Bound, function: Callable[[Any], Any], params: Tensors, buffers: Tensors, batch: Any
) -> Forward:
    """`function(batch)` on the aliases `params`. The values of all that is given stay the same."""
    lent = {name: buffer.clone() for name, buffer in buffers.items()}
    bound.lend(params, lent)
    writes = bound.protect(params)
    if in_trace():
        with writes:
            result = function(batch)
    else:
        result = function(batch)
    # cuDNN repacks a recurrent layer's weights, which looks like a change and is none.
    may_repack = bound.binding.recurrent and not all(param.is_cpu for param in params.values())
    written = writes.written(check=not may_repack) | bound.replaced(params)
    return Forward(result, bound.buffers(lent), written)


def mapped(function: Callable[..., Any], *stacks: Any) -> Any:
    """vmap, with other random numbers for each member. What vmap cannot run goes one by one."""
    try:
        return torch.vmap(function, randomness="different")(*stacks)
    except RuntimeError as error:
        if in_trace() or isinstance(error, torch.OutOfMemoryError):
            raise
    leaves: list[Any]
    leaves, structure = optree.tree_flatten(stacks)  # type: ignore[arg-type]
    members = zip(*(leaf.unbind() for leaf in leaves), strict=True)
    results = [function(*structure.unflatten([t.clone() for t in own])) for own in members]
    try:
        return optree.tree_map(lambda *own: torch.stack(own), *results)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(
            "the members of a stack must report the same names and shapes, and write to the same "
            f"parameters: {error!s:.200}"
        ) from None


def over_members(
    function: Callable[..., Any], *stacks: Any, batch: Any, members: int, own_batches: bool
) -> Any:
    """`function(*stacks, batch)` for each member."""
    if not own_batches:
        return mapped(lambda *own: function(*own, batch), *stacks)
    tensors, structure = split(batch)
    for tensor in tensors:
        if tensor.shape[:1] != (members,):
            raise DataError(
                f"with stacked_batches=True, each tensor of a batch starts with the {members} "
                f"members, and one has shape {tuple(tensor.shape)}"
            )

    def one(own_tensors: Any, *own: Any) -> Any:
        return function(*own, structure.unflatten(own_tensors))

    return mapped(one, tensors, *stacks)


@contextmanager
def turned_off(backend: Any) -> Iterator[None]:
    was_enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = was_enabled


@contextmanager
def plain_kernels(binding: Binding) -> Iterator[None]:
    """The fused kernels of attention and recurrence lack second derivatives or vmap rules."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            sdpa_kernel(SDPBackend.MATH),
            PlainRecurrence() if binding.recurrent else nullcontext(),
            # nn.RNN asks whether cuDNN will do in a way that no mode sees.
            turned_off(torch.backends.cudnn) if binding.recurrent else nullcontext(),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
