"""Using a carry's weights outside the step."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from functrain.errors import ConfigError
from functrain.functional.binding import Binding, Bound
from functrain.functional.carry import Carry, members_of
from functrain.functional.forward import aliases, forward, over_members, plain_kernels
from functrain.functional.keys import (
    NOT_A_STEP,
    Stream,
    accelerators,
    checked_key,
    in_stream,
    in_trace,
)
from functrain.tensors.torch_private import forward_hooks_of

M = TypeVar("M", bound=nn.Module)


def call(
    model: nn.Module,
    function: Callable[[Any, Any], Any],
    carry: Carry,
    batch: Any,
    *,
    training: bool | None = None,
    stacked_batches: bool = False,
    key: Tensor | int | None = None,
) -> Any:
    """`function(model, batch)` on the carry's tensors. It is pure, and gradients flow through it.

    `function` is any function of `model` and `batch`, and sees the tensors of `carry` in place of
    the model's own. `training` overrides the model's mode for this call. For a stack, each tensor
    of the result gains a first dimension, and `stacked_batches` gives each member a batch of its
    own.

    Random numbers come from `key`, which is a carry's key or a seed. Without one they come from
    the step or the call that this one is inside, and otherwise from `carry.key`.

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

    with _stream(carry, key), Bound(binding) as bound:
        if not members:
            return forward(bound, run, aliases(carry.params), carry.buffers, batch).result
        with plain_kernels(binding):
            return over_members(
                lambda *own: forward(bound, run, *own).result,
                carry.params,
                carry.buffers,
                batch=batch,
                members=members[0],
                own_batches=stacked_batches,
            )


def _stream(carry: Carry, key: Tensor | int | None) -> AbstractContextManager[None]:
    if key is None and in_stream():
        return nullcontext()
    if in_trace():
        raise ConfigError(
            "a compiled step has one random stream, so a call inside it cannot have a key. Leave "
            "key= out, and the call draws new numbers in every step. Or pass noise in the batch."
        )
    own = carry.key if key is None else checked_key(key)
    return Stream(own, accelerators(carry.params), part=NOT_A_STEP, absolute=True)


def to_module(model: M, carry: Carry) -> M:
    """A copy of `model` with copies of the carry's weights, to evaluate, export or train on.

    `carry` must be a single one. `model` is left as it is.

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
    # The old weight_norm and pruning keep a computed weight, which deepcopy refuses.
    for part in binding.modules:
        derived = (each for each in vars(part).values() if isinstance(each, Tensor))
        copies |= {id(each): each.detach().clone() for each in derived if not each.is_leaf}
    module = copy.deepcopy(model, copies)
    _recompute_weights(module)
    return module


def _recompute_weights(model: nn.Module) -> None:
    """Or `.weight` would be the first one until the next forward pass."""
    for module in model.modules():
        for hook in forward_hooks_of(module)[0].values():
            if isinstance(hook, WeightNorm | BasePruningMethod):
                hook(module, ())
            elif isinstance(hook, SpectralNorm):
                setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
