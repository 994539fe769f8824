"""The carry: every tensor that one step hands to the next."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.binding import Binding
from functrain.functional.keys import new_key
from functrain.functional.optim.combinators import complete
from functrain.functional.optim.ema import EMA, averages_in, with_averages
from functrain.functional.optim.names import by_path, mismatch
from functrain.functional.optim.pairs import OptimizerLike
from functrain.functional.optim.state import carried_over
from functrain.functional.tensors import Tensors, widened
from functrain.serialization.scored import note_read


class Carry(NamedTuple):
    """A pytree of tensors. Treat them as immutable, and use `_replace` to change a field.

    `params` and `buffers` have the names of `named_parameters` and `named_buffers`, so a tied
    tensor appears once. `opt_state` has each optimizer's state under its name. `key` is
    `[seed, steps taken]`.
    """

    params: Tensors
    buffers: Tensors
    opt_state: dict[str, Any]
    key: Tensor


def init(model: nn.Module, optimizer: OptimizerLike, *, seed: int) -> Carry:
    """The first carry for `model`. `seed` is for dropout, not for the weights.

    It has copies of the buffers and of the parameters that require a gradient, for which
    `optimizer` makes its state. Frozen weights share their memory with the model's.

    >>> from functrain import functional
    >>> carry = init(nn.Linear(3, 2), functional.adamw(), seed=0)
    >>> list(carry.params), list(carry.opt_state)
    (['weight', 'bias'], ['adam'])
    """
    if checks.whole("seed", seed, minimum=0) >= 2**63:
        raise ConfigError(f"seed must be below 2**63, got {seed}")
    binding = Binding(model)
    params = {
        name: param.detach().clone() if param.requires_grad else param.detach()
        for name, param in binding.params.items()
    }
    buffers = {name: buffer.detach().clone() for name, buffer in binding.buffers.items()}
    return Carry(params, buffers, _first_state(binding, optimizer, params), new_key(int(seed)))


def reinit(model: nn.Module, optimizer: OptimizerLike, carry: Carry) -> Carry:
    """The carry for the parameters of `model` that are trainable now, after freezing or unfreezing.

    `optimizer` is the one that `carry` was made with. Parameters that were training keep their
    moments, those that join start anew, and those now frozen keep only their average. It takes a
    stack too.

    >>> from functrain import functional
    >>> model, optimizer = nn.Linear(3, 2), functional.adamw()
    >>> _ = model.weight.requires_grad_(False)
    >>> carry = init(model, optimizer, seed=0)
    >>> list(reinit(model.requires_grad_(True), optimizer, carry).opt_state["adam"]["mean"])
    ['weight', 'bias']
    """
    if members_of(carry):
        own = (_state_now(model, optimizer, each) for each in unstack(carry))
        state = tree_map(lambda *leaves: torch.stack(leaves), *own)
    else:
        state = _state_now(model, optimizer, carry)
    old = averages_in(carry.opt_state)
    state = with_averages(state, lambda link, new: unlike(old[link], carry.params) | new)
    return carry._replace(opt_state=state)


def _state_now(model: nn.Module, optimizer: OptimizerLike, carry: Carry) -> Any:
    binding = Binding(model)
    binding.check_fits(carry.params, carry.buffers, ())
    fresh = _first_state(binding, optimizer, carry.params)
    return carried_over(carry.opt_state, fresh, carry.params)


def unlike(averages: Tensors, params: Tensors) -> Tensors:
    """Those that differ from their weights. A frozen weight stands for an average that does not."""
    return {name: each for name, each in averages.items() if not each.equal(params[name].to(each))}


def averaged(carry: Carry) -> Carry:
    """The carry with the average that `ema` keeps in place of its parameters, for evaluation.

    `carry` must have been made with an optimizer that ends in `ema`.

    >>> from functrain import functional
    >>> optimizer = functional.chain(functional.sgd(), functional.ema(0.99))
    >>> carry = functional.init(torch.nn.Linear(1, 1), optimizer, seed=0)
    >>> averaged(carry).params["bias"] == carry.params["bias"]
    tensor([True])
    """
    if EMA not in carry.opt_state:
        raise ConfigError("this carry holds no average. End the optimizer's chain with ema(decay).")
    note_read()
    average = carry.opt_state[EMA]["average"]
    return carry._replace(
        params={name: average.get(name, p).to(p.dtype) for name, p in carry.params.items()}
    )


def _first_state(binding: Binding, optimizer: OptimizerLike, params: Tensors) -> Any:
    binding.check_trainable()
    state = complete(optimizer).init(widened({name: params[name] for name in binding.trainable}))
    for path, leaf in by_path(state).items():
        if not isinstance(leaf, Tensor):
            raise ConfigError(
                f"an optimizer's state holds only tensors, and {path} is {leaf!r:.80}. "
                "Wrap it in torch.tensor, so that it can be stacked and compiled."
            )
    return state


def stack(carries: Iterable[Carry]) -> Carry:
    """Join `carries` along a new first dimension, for a step with `stacked=True`.

    >>> from functrain import functional
    >>> carries = [init(nn.Linear(3, 2), functional.sgd(), seed=seed) for seed in range(5)]
    >>> stack(carries).params["weight"].shape
    torch.Size([5, 2, 3])
    """
    if isinstance(carries, Carry) or not (members := list(carries)):
        raise ConfigError("stack needs a list of one or more carries")
    for index, member in enumerate(members):
        if members_of(member):
            raise ConfigError(f"carry {index} is a stack already. Use unstack on it first.")
        if difference := mismatch(member, members[0]):
            raise ConfigError(f"carry {index} is not like the first: {difference}")
    stacked: Carry = tree_map(lambda *leaves: torch.stack(leaves), *members)
    return stacked


def unstack(carry: Carry) -> list[Carry]:
    """The members of the stack `carry`. Each is a copy, so it keeps no other alive.

    >>> from functrain import functional
    >>> carries = [init(nn.Linear(3, 2), functional.sgd(), seed=seed) for seed in (7, 8)]
    >>> unstack(stack(carries))[1].key
    tensor([8, 0])
    """
    if not members_of(carry):
        raise ConfigError(
            "unstack needs a carry that functional.stack made, and this one is single"
        )
    return [member(carry, index) for index in range(len(carry.key))]


def select(carry: Carry, members: Sequence[int] | Tensor) -> Carry:
    """A new stack of these members of the stack `carry`, which keeps, drops, clones or orders them.

    `members` is a list or a tensor of indices. A clone has the weights, the moments and the key
    of its original, and yet draws dropout masks of its own.

    >>> from functrain import functional
    >>> carries = [init(nn.Linear(3, 2), functional.sgd(), seed=seed) for seed in (7, 8, 9)]
    >>> select(stack(carries), [2, 2, 0, 0]).key[:, 0]
    tensor([9, 9, 7, 7])
    """
    indices = checked_members(carry, members)
    chosen: Carry = tree_map(lambda leaf: leaf[indices], carry)
    return chosen


def checked_members(carry: Carry, members: Any) -> list[int]:
    if not members_of(carry):
        raise ConfigError("select needs a carry that functional.stack made, and this one is single")
    size = len(carry.key)
    given = members.tolist() if hasattr(members, "tolist") else members
    if isinstance(given, list | tuple | range) and given:
        indices = [each.tolist() if hasattr(each, "tolist") else each for each in given]
        if all(type(index) is int and -size <= index < size for index in indices):
            return indices
    raise ConfigError(
        f"members must be a list of one or more indices below {size}, such as [0, 0, {size - 1}], "
        f"got {members!r:.80}"
    )


def member(carry: Carry, index: int) -> Carry:
    single: Carry = tree_map(lambda leaf: leaf[index].clone(), carry)
    return single


def members_of(carry: object) -> tuple[int, ...]:
    """The leading shape of every tensor: `(n,)` for a stack of n, and `()` for a single carry."""
    if not isinstance(carry, Carry):
        raise ConfigError(
            f"expected a Carry from functional.init, got a {type(carry).__name__}. "
            "A step takes (carry, batch, lr) and returns (carry, metrics)."
        )
    return carry.key.shape[:-1]


def tree_map(function: Any, *trees: Any) -> Any:
    return optree.tree_map(function, *trees)
