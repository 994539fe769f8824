"""Using a carry's weights outside the step."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from functrain.errors import ConfigError
from functrain.functional.binding import Binding, Bound
from functrain.functional.carry import Carry, members_of
from functrain.functional.forward import forward, over_members, plain_attention
from functrain.functional.keys import Stream

M = TypeVar("M", bound=nn.Module)

_NOT_A_STEP = -2  # So that a call draws other masks than the step that follows it.


def call(
    model: nn.Module,
    function: Callable[[Any, Any], Any],
    carry: Carry,
    batch: Any,
    *,
    training: bool | None = None,
    stacked_batches: bool = False,
) -> Any:
    """`function(model, batch)` on the carry's tensors. It is pure, and gradients flow through it.

    `training` overrides the model's mode for this call. For a stack, each tensor of the result
    gains a first dimension, and `stacked_batches` gives each member a batch of its own.

    >>> import torch
    >>> from functrain import functional
    >>> model = nn.Linear(3, 2)
    >>> carries = functional.stack([functional.init(model, functional.sgd(), seed=0)] * 5)
    >>> call(model, lambda model, x: model(x), carries, torch.ones(4, 3)).shape
    torch.Size([5, 4, 2])
    """
    binding, members = Binding(model), members_of(carry)
    binding.check_fits(carry.params, carry.buffers, members)
    if stacked_batches and not members:
        raise ConfigError("stacked_batches=True needs a carry from functional.stack")

    def run(batch: Any) -> Any:
        return function(model if training is None else model.train(training), batch)

    like = next(iter(carry.params.values()), carry.key)
    with Stream(carry.key, like, part=_NOT_A_STEP), Bound(binding) as bound:
        if not members:
            return forward(bound, run, carry.params, carry.buffers, batch)[0]
        with plain_attention():
            return over_members(
                lambda *own: forward(bound, run, *own)[0],
                carry.params,
                carry.buffers,
                batch=batch,
                members=members[0],
                own_batches=stacked_batches,
            )


def to_module(model: M, carry: Carry) -> M:
    """A copy of `model` with copies of the carry's weights, to evaluate, export or train on.

    >>> from functrain import functional
    >>> model = nn.Linear(1, 1, bias=False)
    >>> carry = functional.init(model, functional.sgd(), seed=0)
    >>> to_module(model, carry._replace(params={"weight": model.weight * 0 + 3})).weight.item()
    3.0
    """
    if members_of(carry):
        raise ConfigError("a module holds one member of a stack. Pick it with functional.unstack.")
    binding = Binding(model)
    binding.check_fits(carry.params, carry.buffers, ())
    # deepcopy takes these for the copies of the model's own tensors, so ties stay ties.
    copies: dict[int, Any] = {
        id(param): nn.Parameter(carry.params[name].detach().clone(), param.requires_grad)
        for name, param in binding.params.items()
    }
    copies |= {id(own): carry.buffers[name].clone() for name, own in binding.buffers.items()}
    return copy.deepcopy(model, copies)
