"""The pure training step: `value_and_grad`, and then `apply_gradients`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from functrain.core import checks
from functrain.core.events import SKIPPED
from functrain.errors import ConfigError
from functrain.functional.carry import Carry, members_of, tree_map
from functrain.functional.compiler.shapes import held_history
from functrain.functional.differentiation import ValueAndGrad, value_and_grad
from functrain.functional.donation import Donations, overwrite
from functrain.functional.forward import mapped
from functrain.functional.gradient import LossFn
from functrain.functional.hyper import (
    Numbers,
    as_inputs,
    checked_inputs,
    refuse_cut_gradients,
)
from functrain.functional.keys import Stream, next_key
from functrain.functional.optim.combinators import Chain, are_finite, complete
from functrain.functional.optim.pairs import OptimizerLike
from functrain.functional.reports import Report
from functrain.functional.stages import stage
from functrain.functional.tensors import Hyper, Rate, Tensors, if_else
from functrain.functional.update import Update, frozen_with_average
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
    constant: Sequence[str] = (),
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
        constant: Names of what a compiled step reads and need not follow, as a refusal gives them.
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
        constant=constant,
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

    def __init__(self, first_half: ValueAndGrad, optimizer: Chain, donate: bool) -> None:
        self.optimizer = optimizer
        self._first_half, self._options = first_half, first_half.gradient
        options = self._options
        self._plain = not (options.traced or options.stacked or options.differentiable)
        self._donations = Donations() if donate else None
        self._update = Update(optimizer, options.traced, first_half.constant, donate)
        self._whole: Any = None
        self._is_built = False
        self._last: Any = None  # a graph, its history of shapes, a rate, and that rate as its input

    def _build(self, carry: Carry, lr: Rate, hyper: Hyper) -> None:
        traced, in_place = self._options.traced, self._donations is not None
        params = self._first_half.trainable(carry)
        self._update.check_state(carry, params)
        # An optimizer that draws has a random stream of its own, and a graph has only one.
        if traced and not self._update.draws(carry, params, lr, hyper):
            roots, constant = self._first_half.roots | self._update.roots, self._first_half.constant
            self._whole = stage(
                self._both_halves, traced, roots, constant, has_batch=True, frugal=in_place
            )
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
        if is_usual and self._last and (result := self._again(carry, batches, lr, batch)):
            return result
        rate, numbers = self._prepare(carry, lr, hyper)
        self._first_half.try_attributes(carry, batches[0])
        if self._donations is None:
            return self._advance(carry, batches, rate, numbers, batch)
        with self._donations.take(carry, self._first_half.binding.trainable, tuple(batches)) as own:
            new, metrics = self._advance(own, batches, rate, numbers, batch)
        self._donations.note(
            own if self._options.traced else new, self._first_half.binding.trainable
        )
        return new, metrics

    def _again(
        self, carry: Carry, batches: MicroBatches, lr: Any, given: Any
    ) -> tuple[Carry, Any] | None:
        """A short cut for small models. The last graph's guards stand for the checks it passed."""
        graph, history, last_lr, rate = self._last
        if history is not held_history.get():
            return None
        if lr != last_lr:
            if not 0 <= lr < math.inf:
                return None
            rate = torch.full_like(rate, lr)
            self._last = graph, history, lr, rate
        if batches.fillers or (tensors := graph.inputs((carry, batches[0], rate, {}))) is None:
            return None
        with Stream(carry.key, self._first_half.devices) if graph.random else _NO_STREAM:
            carry, report = graph.run(tensors)
        if report.counts or report.handed:
            return carry, self._first_half.metrics(report.means, [report], 0, carry, given)
        return carry, report.means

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
        self, carry: Carry, batches: MicroBatches, lr: Rate, hyper: Hyper, given: Any
    ) -> tuple[Carry, dict[str, Any]]:
        first_half = self._first_half
        weights = first_half.weights(carry, batches)
        if weights is None and self._whole is not None:
            stream = Stream(carry.key, first_half.devices)
            carry, report = self._whole(stream, carry, batches[0], lr, hyper)
            graph = self._whole.last
            is_plain = first_half.is_unweighted and self._donations is None
            is_settled = not (graph.plan.variables or first_half.has_untried_attributes)
            self._last = (graph, held_history.get(), None, lr) if is_plain and is_settled else None
            return carry, first_half.metrics(report.means, [report], 0, carry, given)
        new, metrics, grads = first_half.of_batches(carry, batches, weights, given)
        if not grads:
            return new, metrics
        if self._donations is not None:  # A metric may be a parameter itself.
            metrics = {k: v.clone() if isinstance(v, Tensor) else v for k, v in metrics.items()}
        if self.optimizer.skips_nonfinite:
            new, metrics[SKIPPED] = _unless_nonfinite(grads, lr, new, carry)
        params = first_half.trainable(new)
        self._update.check_state(new, params)
        return self._update(new, params, grads, lr, hyper, self._options.differentiable), metrics

    def _both_halves(
        self, carry: Carry, batch: Any, lr: Rate, hyper: Hyper
    ) -> tuple[Carry, Report]:
        grads, buffers, written, report = self._first_half.of_batch(carry, batch)
        new = Carry(carry.params | written, buffers, carry.opt_state, next_key(carry.key))
        params = self._first_half.trainable(new)
        self._update.check_state(new, params)
        with torch.no_grad():
            if self.optimizer.skips_nonfinite and grads:
                new, report.means[SKIPPED] = _unless_nonfinite(grads, lr, new, carry)
                params = self._first_half.trainable(new)
            old, frozen = (params, new.opt_state), frozen_with_average(new, params)
            moved, state = self._update.descend(old, grads, lr, hyper, frozen)
        new = new._replace(params=new.params | moved, opt_state=state)
        if self._donations is not None:
            report = tree_map(torch.clone, report)  # A metric may be a parameter itself.
            new = overwrite(carry, new, [p for n, p in carry.params.items() if n not in params])
        return new, report


def _unless_nonfinite(grads: Tensors, lr: Rate, new: Carry, old: Carry) -> tuple[Carry, Tensor]:
    """Take back what the forward pass of a skipped update changed, and say whether it is one."""
    is_finite = mapped(are_finite, grads, lr) if members_of(new) else are_finite(grads, lr)

    def chosen(now: Tensors, before: Tensors) -> Tensors:
        # A buffer that has another shape now is a cache.
        alike = [name for name in now if now[name].shape == before[name].shape]
        return now | {name: if_else(is_finite, now[name], before[name]) for name in alike}

    params, buffers = chosen(new.params, old.params), chosen(new.buffers, old.buffers)
    return new._replace(params=params, buffers=buffers), (~is_finite).float()
