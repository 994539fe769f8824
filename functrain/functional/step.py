"""The pure training step: `value_and_grad`, and then `apply_gradients`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.carry import Carry
from functrain.functional.differentiation import ValueAndGrad, value_and_grad
from functrain.functional.donation import Donations
from functrain.functional.gradient import Counted, LossFn
from functrain.functional.hyper import Numbers, as_inputs, checked_inputs, refuse_cut_gradients
from functrain.functional.keys import Stream, next_key
from functrain.functional.optimizer import Optimizer, OptimizerLike, complete
from functrain.functional.stages import stage
from functrain.functional.tensors import Hyper, Rate, Tensors
from functrain.functional.update import Update
from functrain.tensors.batches import MicroBatches
from functrain.tensors.fillers import as_micro_batches


def train_step(
    model: nn.Module,
    loss_fn: LossFn,
    optimizer: OptimizerLike,
    *,
    count: Callable[[Any], Any] | None = None,
    precision: str = "fp32",
    compile: bool = False,
    stacked: bool = False,
    stacked_batches: bool = False,
    differentiable: bool = False,
    donate: bool = False,
    group: Any = None,
) -> "Step":
    """Build `carry, metrics = step(carry, batch, lr)`, which changes nothing that it is given.

    `loss_fn(model, batch)` returns the mean loss, or `(loss, metrics)`. `optimizer` is the one
    that the carry was made with, and `step(..., hyper={"weight_decay": 0.1})` replaces its numbers.
    Micro-batches and the ranks of `group` weigh as much as their `count(batch)`, by default their
    samples. A `Count` among the metrics is summed over them instead.
    `precision` is "fp32" or "bf16". `compile` makes one graph of the step. `stacked` trains a
    `stack` of carries, at one rate or one each, on one batch or, with `stacked_batches`, one each.
    `differentiable` lets gradients flow from the new carry to the old one, the batch and the rate.
    `donate` lets the step reuse the old carry's memory, and using that carry again is an error.

    >>> from functrain import functional
    >>> model, optimizer = nn.Linear(1, 1, bias=False), functional.sgd()
    >>> _ = nn.init.ones_(model.weight)
    >>> step = train_step(model, lambda model, x: model(x).mean(), optimizer)
    >>> carry, metrics = step(functional.init(model, optimizer, seed=0), torch.ones(4, 1), 0.25)
    >>> carry.params, metrics, model.weight.item()
    ({'weight': tensor([[0.7500]])}, {'loss': tensor(1.)}, 1.0)
    """
    gradient = value_and_grad(
        model,
        loss_fn,
        count=count,
        precision=precision,
        compile=compile,
        stacked=stacked,
        stacked_batches=stacked_batches,
        differentiable=differentiable,
        group=group,
    )
    if checks.flag("donate", donate) and differentiable:
        raise ConfigError("gradients through a step need its old carry. Use donate=False.")
    return Step(gradient, complete(optimizer), donate)


class Step:
    """Compiled, both halves are one graph, unless a mean over batches or ranks lies between."""

    def __init__(self, first_half: ValueAndGrad, optimizer: Optimizer, donate: bool) -> None:
        self.optimizer = optimizer
        self._first_half, self._options = first_half, first_half.gradient
        options = self._options
        self._plain = not (options.traced or options.stacked or options.differentiable)
        self._donations = Donations() if donate else None
        self._update = Update(optimizer, options.traced, donate)
        self._whole: Any = None
        self._is_built = False

    def _build(self, carry: Carry, lr: Rate, hyper: Hyper) -> None:
        traced, in_place = self._options.traced, self._donations is not None
        params = self._first_half.trainable(carry)
        self._update.check_state(carry, params)
        # An optimizer that draws has a random stream of its own, and a graph has only one.
        if traced and not self._update.draws(carry, params, lr, hyper):
            watched = *self._first_half.watched, *self.optimizer._functions()
            self._whole = stage(self._both_halves, traced, watched, in_place)
        self._is_built = True

    def __call__(
        self,
        carry: Carry,
        batch: Any,
        lr: Numbers | None,
        *,
        hyper: Mapping[str, Numbers] | None = None,
    ) -> tuple[Carry, dict[str, Any]]:
        self._first_half.prepare(carry)
        rate, numbers = self._inputs(carry, lr, hyper)
        if not self._is_built:
            self._build(carry, rate, numbers)
        batches = as_micro_batches(batch)
        if self._donations is None:
            return self._advance(carry, batches, rate, numbers)
        with self._donations.take(carry, self._first_half.binding.trainable) as own:
            new, metrics = self._advance(own, batches, rate, numbers)
        self._donations.note(own if self._options.traced else new)
        return new, metrics

    def _inputs(self, carry: Carry, lr: Any, hyper: Any) -> tuple[Rate, Hyper]:
        members = carry.key.shape[:-1]
        rate, numbers = checked_inputs(self.optimizer, lr, hyper, members)
        if not self._options.differentiable and (numbers or isinstance(rate, Tensor)):
            refuse_cut_gradients("{}", {"lr": rate, **numbers})
        like = self._first_half.like(carry)
        return as_inputs(rate, numbers, members, like, floats_will_do=self._plain)

    def _advance(
        self, carry: Carry, batches: MicroBatches, lr: Rate, hyper: Hyper
    ) -> tuple[Carry, dict[str, Any]]:
        first_half = self._first_half
        weights = first_half.weights(carry, batches)
        if weights is None and self._whole is not None:
            stream = Stream(carry.key, first_half.like(carry))
            carry, (metrics, counts) = self._whole(stream, carry, batches[0], lr, hyper)
            return carry, first_half.with_counts(metrics, [counts], 0, carry)
        carry, metrics, grads = first_half.of_batches(carry, batches, weights)
        if not grads:
            return carry, metrics
        if self._donations is not None:  # A metric may be a parameter itself.
            metrics = {k: v.clone() if isinstance(v, Tensor) else v for k, v in metrics.items()}
        params = first_half.trainable(carry)
        self._update.check_state(carry, params)
        return self._update(carry, params, grads, lr, hyper, self._options.differentiable), metrics

    def _both_halves(
        self, carry: Carry, batch: Any, lr: Rate, hyper: Hyper
    ) -> tuple[Carry, tuple[Tensors, Counted]]:
        outcome = self._first_half.of_batch(carry, batch)
        params = self._first_half.trainable(carry)
        self._update.check_state(carry, params)
        with torch.no_grad():
            old = params, carry.opt_state
            (moved, state), _ = self._update.descend(old, outcome.grads, lr, hyper)
        new = Carry(carry.params | moved, outcome.buffers, state, next_key(carry.key))
        return new, (outcome.metrics, outcome.counts)
