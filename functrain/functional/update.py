"""The second half of a step: the optimizer turns gradients into new weights."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.carry import Carry, members_of, tree_map
from functrain.functional.donation import overwrite
from functrain.functional.forward import mapped
from functrain.functional.hyper import Numbers, as_inputs, checked_inputs
from functrain.functional.keys import UPDATE, Stream, accelerators, in_trace
from functrain.functional.optim.combinators import Chain, complete, functions_in, pairs_in
from functrain.functional.optim.ema import averages_in, with_averages
from functrain.functional.optim.names import mismatch
from functrain.functional.optim.pairs import OptimizerLike
from functrain.functional.optim.state import names_in
from functrain.functional.stages import checked_constant, stage
from functrain.functional.tensors import (
    Hyper,
    InPlace,
    Rate,
    Tensors,
    each,
    named,
    pick,
    widened,
)
from functrain.tensors.torch_private import FOREACH

# `apply_gradients` is not built once as a step is, so its graphs and checks are kept here.
_recent: deque[tuple[object, "Update"]] = deque(maxlen=32)


def apply_gradients(
    optimizer: OptimizerLike,
    carry: Carry,
    grads: Mapping[str, Tensor],
    lr: Numbers | None,
    *,
    hyper: Mapping[str, Numbers] | None = None,
    compile: bool = False,
    constant: Sequence[str] = (),
) -> Carry:
    """The carry after one update with these gradients, the second half of `train_step`.

    `optimizer` is the one that `carry` was made with, and `carry` may be a stack. `grads` is a
    dict by name, as from `value_and_grad`. A parameter that it lacks is left alone. `lr` is the
    rate, and `hyper` replaces other numbers of the optimizer by name. For a stack each may be a
    list. `compile` makes one graph of the update, which later calls with that optimizer reuse, and
    `constant` is as in `train_step`. Gradients flow through an update that is not compiled, if
    anything given requires them.

    >>> from functrain import functional
    >>> model, optimizer = torch.nn.Linear(1, 1, bias=False), functional.sgd()
    >>> _ = torch.nn.init.ones_(model.weight)
    >>> carry = functional.init(model, optimizer, seed=0)
    >>> apply_gradients(optimizer, carry, {"weight": torch.ones(1, 1)}, 0.25).params
    {'weight': tensor([[0.7500]])}
    """
    members = members_of(carry)
    is_traced = checks.flag("compile", compile) and not in_trace()
    update = _update_for(optimizer, is_traced, checked_constant(constant))
    lr, numbers = checked_inputs(update.optimizer, lr, hyper, members)
    _check_gradients(grads, carry.params)
    if not grads:
        return carry
    moments = with_averages(carry.opt_state, lambda link, average: {})
    known = {*grads, *names_in(moments, carry.params)}
    params = {name: param for name, param in carry.params.items() if name in known}
    update.check_state(carry, params)
    given: Any = params, dict(grads), carry.opt_state, lr, numbers
    differentiable = torch.is_grad_enabled() and any(
        isinstance(leaf, Tensor) and leaf.requires_grad for leaf in optree.tree_leaves(given)
    )
    if differentiable and compile:
        raise ConfigError(
            "gradients cannot flow through a compiled update. Detach what requires one, or use "
            "compile=False."
        )
    plain = not (compile or members or differentiable or in_trace())
    like = next(iter(params.values()))
    rate, inputs = as_inputs(lr, numbers, members, like, floats_will_do=plain)
    return update(carry, params, widened(dict(grads)), rate, inputs, differentiable)


def _update_for(optimizer: OptimizerLike, compile: bool, constant: Sequence[str]) -> "Update":
    key = optimizer, compile, constant
    for known, update in _recent:
        if known == key:
            return update
    update = Update(complete(optimizer), compile, constant)
    _recent.appendleft((key, update))
    return update


def _check_gradients(grads: object, params: Tensors) -> None:
    if not isinstance(grads, Mapping):
        raise ConfigError(f"grads must be a dict of tensors by name, got {grads!r:.80}")
    for name, grad in grads.items():
        if name not in params:
            raise ConfigError(
                f"there is a gradient for {name!r}, which the carry lacks. "
                + checks.alternatives(str(name), params)
            )
        if not isinstance(grad, Tensor) or grad.shape != params[name].shape:
            found = f"shape {tuple(grad.shape)}" if isinstance(grad, Tensor) else f"{grad!r:.80}"
            raise ConfigError(
                f"the gradient of {name!r} must be a tensor of shape "
                f"{tuple(params[name].shape)}, got {found}"
            )
        if grad.dtype == torch.float64 != params[name].dtype:
            raise ConfigError(
                f"the gradient of {name!r} is float64, and its parameter is {params[name].dtype}. "
                "Convert it with .to(parameter)."
            )


def frozen_with_average(carry: Carry, trainable: Tensors) -> Tensors:
    names = (name for average in averages_in(carry.opt_state).values() for name in average)
    return {n: carry.params[n] for n in names if n not in trainable and n in carry.params}


class Update:
    """With `in_place`, the caller owns the carry's memory, and has no more use for its values."""

    def __init__(
        self, optimizer: Chain, compile: bool, constant: Sequence[str], in_place: bool = False
    ) -> None:
        self.optimizer = optimizer
        self.is_custom = any(pair.descends is None for pair in pairs_in(optimizer))
        self.roots = {"optimizer": tuple(functions_in(optimizer))}
        # A user's optimizer may keep the very tensors that it is given.
        self._overwrites = in_place and not self.is_custom
        function = self._descend_in_place if compile and in_place else self.descend
        self._stage = stage(
            function, compile, self.roots, constant, has_batch=False, frugal=in_place
        )
        self._checked: object = None

    def check_state(self, carry: Carry, params: Tensors) -> None:
        """Refuse a state that is not this optimizer's for `params`."""
        state: Any = carry.opt_state
        layout = tuple(params), tuple(state)
        if layout == self._checked:
            return
        frozen = frozen_with_average(carry, params)
        state = with_averages(state, lambda _, own: {n: own[n] for n in own if n not in frozen})
        if members_of(carry):
            state, params = tree_map(lambda leaf: leaf[0], (state, params))
        with torch.no_grad(), Stream(carry.key, accelerators(params)):
            expected = self.optimizer.init(widened(params))
        if difference := mismatch(state, expected):
            raise ConfigError(
                f"the carry's optimizer state does not fit this step: {difference}. Give "
                "functional.init the same optimizer as here. After freezing or unfreezing "
                "parameters, call functional.reinit(model, optimizer, carry)."
            )
        self._checked = layout

    def __call__(
        self,
        carry: Carry,
        params: Tensors,
        grads: Tensors,
        lr: Rate,
        hyper: Hyper,
        differentiable: bool,
    ) -> Carry:
        """Update `params`, the trainable ones. `carry` has the next key already."""
        stream, old = None, (params, carry.opt_state)
        arguments = old, grads, lr, hyper, frozen_with_average(carry, params)
        if self.is_custom:
            stream = Stream(carry.key, accelerators(params), part=UPDATE)
        if type(lr) is float:  # Then nothing requires a gradient.
            moved, state = self._stage(stream, *arguments)
        else:
            with torch.set_grad_enabled(differentiable):
                moved, state = self._stage(stream, *arguments)
        return Carry(carry.params | moved, carry.buffers, state, carry.key)

    def draws(self, carry: Carry, params: Tensors, lr: Rate, hyper: Hyper) -> bool:
        """Whether its graph needs a random stream."""
        arguments: Any = (params, carry.opt_state), widened(params), lr, hyper, {}
        with torch.no_grad():
            return self.is_custom and bool(self._stage.draws(*arguments))

    def descend(
        self, old: tuple[Tensors, Any], grads: Tensors, lr: Rate, hyper: Hyper, frozen: Tensors
    ) -> tuple[Tensors, Any]:
        params, state = old
        # A graph gets its dicts in any order, and a sum over them must not depend on that.
        grads = {name: grads[name] for name in params if name in grads}
        is_stack = not isinstance(lr, float) and lr.ndim
        descend = partial(mapped, self._descend) if is_stack else self._descend
        moved, state = descend(grads, state, params, lr, dict(hyper), frozen)
        return params | moved, state

    def _descend_in_place(self, old: tuple[Tensors, Any], *arguments: Any) -> Any:
        return overwrite(old, self.descend(old, *arguments))

    def _descend(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper, frozen: Tensors
    ) -> tuple[Tensors, Any]:
        wide = widened(params)
        if self._overwrites and isinstance(lr, float):
            lr = InPlace(lr)
        updates, state = self.optimizer.advance(grads, state, wide, lr, hyper, widened(frozen))
        weights = pick(wide, updates)
        if type(lr) is InPlace and weights:
            FOREACH["add_"](weights, list(updates.values()))
            moved = named(updates, weights)
        else:
            moved = named(updates, each(lr, "add", weights, list(updates.values())))
        for name, new in moved.items():
            if new.dtype is not params[name].dtype:
                moved[name] = new.to(params[name].dtype)
        return moved, state
