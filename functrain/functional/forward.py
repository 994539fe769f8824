"""Runs a function of `(model, batch)` on a carry's tensors, for one model or a stack."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from functrain.errors import DataError
from functrain.functional.binding import Binding, Bound
from functrain.functional.compiler.trees import split
from functrain.functional.recurrent import PlainRecurrence
from functrain.functional.tensors import Tensors


def forward(
    bound: Bound, function: Callable[[Any], Any], params: Tensors, buffers: Tensors, batch: Any
) -> tuple[Any, Tensors]:
    """`function(batch)`, and the buffers after it. The ones given stay as they are."""
    lent = {name: buffer.clone() for name, buffer in buffers.items()}
    bound.lend(params, lent)
    return function(batch), bound.buffers(lent)


def over_members(
    function: Callable[..., Any], *stacks: Any, batch: Any, members: int, own_batches: bool
) -> Any:
    """vmap `function(*stacks, batch)`, with other random numbers for each member."""
    if not own_batches:
        return torch.vmap(lambda *own: function(*own, batch), randomness="different")(*stacks)
    tensors, structure = split(batch)
    for tensor in tensors:
        if tensor.shape[:1] != (members,):
            raise DataError(
                f"with stacked_batches=True, each tensor of a batch starts with the {members} "
                f"members, and one has shape {tuple(tensor.shape)}"
            )

    def one(own_tensors: Any, *own: Any) -> Any:
        return function(*own, structure.unflatten(own_tensors))

    return torch.vmap(one, randomness="different")(tensors, *stacks)


@contextmanager
def plain_kernels(binding: Binding) -> Iterator[None]:
    """The fused kernels of attention and recurrence lack second derivatives or vmap rules."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            sdpa_kernel(SDPBackend.MATH),
            PlainRecurrence() if binding.recurrent else nullcontext(),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
