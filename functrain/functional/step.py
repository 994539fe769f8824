"""The pure training step: `value_and_grad`, and then `apply_gradients`."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.carry import Carry, members_of
from functrain.functional.differentiation import ValueAndGrad, value_and_grad
from functrain.functional.donation import Donations
from functrain.functional.gradient import Counted, LossFn
from functrain.functional.hyper import (
    RATE_BOUNDS,
    Numbers,
    as_inputs,
    as_series,
    checked_inputs,
    entry,
    refuse_cut_gradients,
)
from functrain.functional.keys import Stream, next_key
from functrain.functional.optimizer import Optimizer, OptimizerLike, complete
from functrain.functional.stages import stage
from functrain.functional.tensors import Hyper, Rate, Tensors
from functrain.functional.update import Update
from functrain.tensors.batches import MicroBatches
from functrain.tensors.fillers import as_micro_batches
from functrain.tensors.sizes import Counting

_NO_STREAM = nullcontext()


def train_step(
    model: nn.Module,
    loss_fn: LossFn,
    optimizer: OptimizerLike,
    *,
    count: Counting = None,
    precision: str = "fp32",
    compile: bool = False,
    stacked: bool = False,
    stacked_batches: bool = False,
    differentiable: bool = False,
    donate: bool = False,
    group: Any = None,
) -> "Step":
    """Build `carry, metrics = step(carry, batch, lr)`, which changes nothing that it is given.

    `step(..., hyper={"weight_decay": 0.1})` replaces the optimizer's numbers for that update.

    Args:
        model: The module that is run on the carry's tensors.
        loss_fn: Takes `(model, batch)`, and returns the mean loss, or `(loss, metrics)`.
        optimizer: The one that the carry was made with.
        count: Gives the weight of a batch among micro-batches and ranks, as in `ft.train_step`. A
            `Count` among the metrics is summed over them instead.
        precision: "fp32" or "bf16".
        compile: Make one graph of the step.
        stacked: Train a `stack` of carries, at one rate or one each.
        stacked_batches: Give each member of the stack a batch of its own.
        differentiable: Let gradients flow from the new carry to the old one, the batch and the
            rate.
        donate: Let the step reuse the old carry's memory. Using that carry again is an error.
        group: The ranks over which the gradients are averaged.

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
        self._last: Any = None  # a graph, a rate, and that rate as its input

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
        batches = as_micro_batches(batch)
        is_usual = hyper is None and type(lr) is float and len(batches) == 1
        if is_usual and self._last and (result := self._again(carry, batches, lr)):
            return result
        rate, numbers = self._prepare(carry, lr, hyper)
        if self._donations is None:
            return self._advance(carry, batches, rate, numbers)
        with self._donations.take(carry, self._first_half.binding.trainable, tuple(batches)) as own:
            new, metrics = self._advance(own, batches, rate, numbers)
        self._donations.note(own if self._options.traced else new)
        return new, metrics

    def _again(self, carry: Carry, batches: MicroBatches, lr: Any) -> tuple[Carry, Any] | None:
        """A short cut for small models. The last graph's guards stand for the checks it passed."""
        graph, last_lr, rate = self._last
        if lr != last_lr:
            if not 0 <= lr < math.inf:
                return None
            rate = torch.full_like(rate, lr)
            self._last = graph, lr, rate
        if batches.fillers or (tensors := graph.inputs((carry, batches[0], rate, {}))) is None:
            return None
        with Stream(carry.key, rate) if graph.random else _NO_STREAM:
            carry, (metrics, counts) = graph.run(tensors)
        if counts:
            metrics = self._first_half.with_counts(metrics, [counts], 0, carry)
        return carry, metrics

    def repeat(
        self, carry: Carry, batches: Any, rates: Any, hyper: Mapping[str, Any], length: int
    ) -> tuple[Carry, Tensors, list[dict[str, Any]]] | None:
        """The first steps of a scan, if a compiled loop can take them: metrics, and then counts."""
        first_half = self._first_half

        def check() -> None:
            self._prepare(carry, entry(rates, 0), {key: entry(hyper[key], 0) for key in hyper})

        if hyper or rates is None or not self._is_built:
            check()
        if self._whole is None or self._donations is not None or not first_half.is_unweighted:
            return None
        shape, like = (length, *members_of(carry)), first_half.like(carry)
        settings = self.optimizer._settings()
        numbers = {
            key: as_series(key, hyper[key], settings[key].bounds, shape, like) for key in hyper
        }
        series = batches, as_series("lr", rates, RATE_BOUNDS, shape, like), numbers
        if (result := self._whole.repeat(carry, series, check)) is None:
            return None
        carry, (metrics, counts) = result
        steps = (dict(zip(counts, row, strict=True)) for row in zip(*counts.values(), strict=True))
        return carry, metrics, [first_half.with_counts({}, [each], 0, carry) for each in steps]

    def _prepare(self, carry: Carry, lr: Any, hyper: Any) -> tuple[Rate, Hyper]:
        members = self._first_half.prepare(carry)
        rate, numbers = checked_inputs(self.optimizer, lr, hyper, members)
        if not self._options.differentiable and (numbers or type(rate) is not float):
            refuse_cut_gradients("{}", {"lr": rate, **numbers})
        like = self._first_half.like(carry)
        inputs = as_inputs(rate, numbers, members, like, floats_will_do=self._plain)
        if not self._is_built:
            self._build(carry, *inputs)
        return inputs

    def _advance(
        self, carry: Carry, batches: MicroBatches, lr: Rate, hyper: Hyper
    ) -> tuple[Carry, dict[str, Any]]:
        first_half = self._first_half
        weights = first_half.weights(carry, batches)
        if weights is None and self._whole is not None:
            stream = Stream(carry.key, first_half.like(carry))
            carry, (metrics, counts) = self._whole(stream, carry, batches[0], lr, hyper)
            if first_half.is_unweighted and self._donations is None:
                self._last = self._whole.last, None, lr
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
