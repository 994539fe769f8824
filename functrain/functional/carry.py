"""The carry: every tensor that one step hands to the next."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.binding import Binding
from functrain.functional.keys import new_key
from functrain.functional.optimizer import OptimizerLike, complete
from functrain.functional.tensors import Tensors, widened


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
    """A carry with copies of the model's tensors. `seed` is for dropout, not for the weights.

    `optimizer` makes its state for the parameters of `model` that require a gradient.

    >>> from functrain import functional
    >>> carry = init(nn.Linear(3, 2), functional.adamw(), seed=0)
    >>> list(carry.params), list(carry.opt_state)
    (['weight', 'bias'], ['adam'])
    """
    if checks.whole("seed", seed, minimum=0) >= 2**63:
        raise ConfigError(f"seed must be below 2**63, got {seed}")
    binding = Binding(model)
    params = {name: param.detach().clone() for name, param in binding.params.items()}
    buffers = {name: buffer.detach().clone() for name, buffer in binding.buffers.items()}
    return Carry(params, buffers, _first_state(binding, optimizer, params), new_key(int(seed)))


def reinit(model: nn.Module, optimizer: OptimizerLike, carry: Carry) -> Carry:
    """The carry for the parameters of `model` that are trainable now, after freezing or unfreezing.

    `optimizer` is the one that `carry` was made with. Parameters that were training keep their
    moments, those that join start anew, and those now frozen lose theirs. It takes a stack too.

    >>> from functrain import functional
    >>> model, optimizer = nn.Linear(3, 2), functional.adamw()
    >>> _ = model.weight.requires_grad_(False)
    >>> carry = init(model, optimizer, seed=0)
    >>> list(reinit(model.requires_grad_(True), optimizer, carry).opt_state["adam"]["mean"])
    ['weight', 'bias']
    """
    if members_of(carry):
        own = (reinit(model, optimizer, each).opt_state for each in unstack(carry))
        return carry._replace(opt_state=tree_map(lambda *leaves: torch.stack(leaves), *own))
    binding = Binding(model)
    binding.check_fits(carry.params, carry.buffers, ())
    fresh = _first_state(binding, optimizer, carry.params)
    state = complete(optimizer)._carried_over(carry.opt_state, fresh, carry.params)
    average = carry.opt_state.get("ema", {}).get("average", {})
    frozen = [
        n
        for n in average
        if n not in binding.trainable and not average[n].equal(carry.params[n].to(average[n]))
    ]
    if frozen:
        warnings.warn(
            f"ema keeps no average of a frozen parameter, so `averaged` now gives the live values "
            f"of {frozen[:3]}. To freeze their averages, first take them from averaged(carry).",
            stacklevel=2,
        )
    return carry._replace(opt_state=state)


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


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves under names such as `adam/mean/0.weight`."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(tree)
    paths = ("/".join(str(getattr(e, "field", e.entry)) for e in entries) for entries in accessors)
    return dict(zip(paths, leaves, strict=True))


def mismatch(found: Any, expected: Any) -> str | None:
    """The first way in which two trees differ in their paths or shapes."""
    ours, theirs = by_path(found), by_path(expected)
    for path, leaf in theirs.items():
        if path not in ours:
            return f"it lacks {path}"
        if ours[path].shape != leaf.shape:
            return f"{path} has shape {tuple(ours[path].shape)} and not {tuple(leaf.shape)}"
    return next((f"it has the extra {path}" for path in ours if path not in theirs), None)
