"""The pure training step: gradient, mean over micro-batches and ranks, and update."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from functrain.core import checks
from functrain.core.events import SKIPPED
from functrain.distributed.ranks import Ranks
from functrain.distributed.totals import Totals
from functrain.errors import ConfigError
from functrain.functional.averaging import Total, check_same_weights
from functrain.functional.binding import Binding
from functrain.functional.carry import Carry, member, members_of, mismatch
from functrain.functional.compiler.trees import split
from functrain.functional.counting import total_counts
from functrain.functional.forward import over_members
from functrain.functional.gradient import Counted, Gradient, LossFn, Outcome
from functrain.functional.keys import Stream, next_key
from functrain.functional.optimizer import Optimizer, OptimizerLike, complete, functions_of
from functrain.functional.tensors import Rate, Tensors, each, named, pick, widened
from functrain.tensors.batches import MicroBatches, as_count, autocast_dtype, counts_of
from functrain.tensors.devices import send
from functrain.tensors.fillers import as_micro_batches
from functrain.tensors.sizes import SampleCounter
from functrain.tensors.weighing import Weight

T = TypeVar("T")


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
    group: Any = None,
) -> "Step":
    """Build `carry, metrics = step(carry, batch, lr)`, which changes nothing that it is given.

    `loss_fn(model, batch)` returns the mean loss, or `(loss, metrics)`. Micro-batches and the
    ranks of `group` weigh as much as their `count(batch)`, by default their samples. A `Count`
    among the metrics is summed over them instead.
    `precision` is "fp32" or "bf16". `compile` makes one graph of the step. `stacked` trains a
    `stack` of carries, at one rate or one each, on one batch or, with `stacked_batches`, one each.
    `differentiable` lets gradients flow from the new carry to the old one, the batch and the rate.

    >>> from functrain import functional
    >>> model, optimizer = nn.Linear(1, 1, bias=False), functional.sgd()
    >>> _ = nn.init.ones_(model.weight)
    >>> step = train_step(model, lambda model, x: model(x).mean(), optimizer)
    >>> carry, metrics = step(functional.init(model, optimizer, seed=0), torch.ones(4, 1), 0.25)
    >>> carry.params, metrics, model.weight.item()
    ({'weight': tensor([[0.7500]])}, {'loss': tensor(1.)}, 1.0)
    """
    checks.function("loss_fn", loss_fn, "a function from (model, batch) to the loss")
    if count is not None:
        checks.function("count", count, "a function from a batch to its size")
    if precision == "fp16":
        raise ConfigError(
            "precision='fp16' needs loss scaling, which a pure step does not have. "
            "Use precision='bf16', or ft.train_step."
        )
    gradient = Gradient(
        Binding(model),
        loss_fn,
        autocast_dtype(precision),
        stacked=checks.flag("stacked", stacked),
        stacked_batches=checks.flag("stacked_batches", stacked_batches),
        differentiable=checks.flag("differentiable", differentiable),
        traced=checks.flag("compile", compile),
    )
    gradient.binding.check_trainable()
    if stacked_batches and not stacked:
        raise ConfigError("stacked_batches=True needs stacked=True")
    if differentiable and compile:
        raise ConfigError("gradients cannot flow through a compiled step. Use compile=False.")
    return Step(gradient, complete(optimizer), count, group)


class Step:
    """One batch on one rank is a single stage, and so a single graph.

    Micro-batches and ranks take two, with the averaging between them, so that neither the
    time to compile nor the memory grows with their number.
    """

    def __init__(
        self,
        gradient: Gradient,
        optimizer: Optimizer,
        count: Callable[[Any], Any] | None,
        group: Any,
    ) -> None:
        self._gradient = gradient
        self._binding = gradient.binding
        self._optimizer = optimizer
        self._count, self._samples = count, SampleCounter()
        self._group = group
        self._ranks: Ranks | None = None
        self._totals: Totals | None = None
        self._state_names: set[str] = set()
        self._plain = not (gradient.traced or gradient.stacked or gradient.differentiable)
        self._whole_stage = self._stage(self._whole)
        self._gradient_stage = self._stage(self._checked_gradient)
        self._update_stage = self._stage(self._update)

    def _stage(self, function: Callable[..., T]) -> Callable[..., T]:
        if not self._gradient.traced:
            return partial(_run_eagerly, function)
        from functrain.functional.compiler.graphs import (
            Compiled,  # Inductor takes a second to import.
        )

        watched = self._binding.model, self._gradient.loss_fn, *functions_of(self._optimizer)
        return Compiled(function, watched)

    def __call__(
        self, carry: Carry, batch: Any, lr: float | Sequence[float] | Tensor | None
    ) -> tuple[Carry, dict[str, Any]]:
        members = members_of(carry)
        self._binding.check_unchanged()
        ranks = self._ranks or self._begin(carry)
        like = carry.params.get(self._binding.trainable[0], carry.key)
        rate = self._rate(lr, members, like)
        batches = as_micro_batches(batch)
        alone = len(batches) == 1 and not batches.fillers and ranks.size == 1
        # A lone batch is its own mean, unless its count is 0.
        weights = [1.0] if alone and self._count is None else self._weights(batches, members, ranks)
        if alone and isinstance(weights[0], float) and weights[0]:
            stream = Stream(carry.key, like)
            carry, metrics, counts = self._whole_stage(stream, carry, batches[0], rate)
            counted = [counts]
        else:
            carry, metrics, counted = self._in_stages(carry, batches, weights, rate, like, ranks)
        if any(counted):
            return carry, metrics | total_counts(counted, batches.fillers, members, self._totals)
        return carry, metrics

    def _in_stages(
        self,
        carry: Carry,
        batches: MicroBatches,
        weights: Sequence[Weight],
        rate: Rate,
        like: Tensor,
        ranks: Ranks,
    ) -> tuple[Carry, Tensors, list[Counted]]:
        total, counted = Total(carry.buffers), []
        with torch.set_grad_enabled(self._gradient.differentiable):
            for part, (micro_batch, weight) in enumerate(zip(batches, weights, strict=True)):
                stream = Stream(carry.key, like, ranks.rank, part)
                current = carry._replace(buffers=total.buffers)
                outcome = self._gradient_stage(stream, current, micro_batch)
                total.add(outcome, weight)
                counted.append(outcome.counts)
                del outcome  # or its gradients would stay in memory during the next
            if ranks.size > 1:
                total.join_ranks(self._group, self._trainable(carry))
            outcome = total.mean()
        if total.is_empty():
            skipped = {SKIPPED: torch.ones_like(outcome.metrics["loss"])}
            return carry._replace(key=next_key(carry.key)), outcome.metrics | skipped, counted
        return *self._update_stage(Stream(carry.key, like, part=-1), carry, outcome, rate), counted

    def _begin(self, carry: Carry) -> Ranks:
        """Checks too slow for every call. Only now is it sure that the process group exists."""
        self._check_model(carry)
        self._check_state(carry)
        ranks = Ranks.of(self._group)
        if ranks.size > 1:
            if self._gradient.differentiable:
                raise ConfigError(
                    "gradients cannot flow through the mean over ranks. To give each rank steps "
                    "of its own, pass a group= that holds that rank alone."
                )
            self._group = dist.group.WORLD if self._group is None else self._group
            check_same_weights(ranks, carry.params)
        # With a group of one too, as a runner must not add up the ranks outside it.
        self._totals = None if self._group is None else Totals(ranks)
        self._ranks = ranks
        return ranks

    def _check_model(self, carry: Carry) -> None:
        members = members_of(carry)
        if bool(members) != self._gradient.stacked:
            raise ConfigError(
                "this carry is a stack, so build the step with stacked=True"
                if members
                else "a step with stacked=True needs a carry from functional.stack"
            )
        self._binding.check_fits(carry.params, carry.buffers, members)
        if not self._gradient.differentiable:
            for name, param in carry.params.items():
                if param.requires_grad:
                    raise _cut_gradient(f"the carry's {name!r}")

    def _check_state(self, carry: Carry) -> None:
        single = member(carry, 0) if self._gradient.stacked else carry
        with torch.no_grad(), Stream(carry.key, carry.key):
            expected = self._optimizer.init(widened(self._trainable(single)))
        if difference := mismatch(single.opt_state, expected):
            raise ConfigError(
                f"the carry's optimizer state does not fit this step: {difference}. Give "
                "functional.init the same optimizer, and freeze the same parameters, as here."
            )
        self._state_names = set(expected)

    def _trainable(self, carry: Carry) -> Tensors:
        return {name: carry.params[name] for name in self._binding.trainable}

    def _rate(self, lr: Any, members: tuple[int, ...], like: Tensor) -> Rate:
        if type(lr) is not float or not 0 <= lr < math.inf:
            lr = _checked_rate(lr, members, self._gradient.differentiable)
        if self._plain and not isinstance(lr, Tensor):
            return float(lr)
        dtype = torch.float64 if like.dtype is torch.float64 else torch.float32
        if isinstance(lr, Tensor):
            return send(lr, like.device, dtype).expand(members).contiguous()
        return torch.full(members, lr, dtype=dtype, device=like.device)

    def _weights(
        self, batches: MicroBatches, members: tuple[int, ...], ranks: Ranks
    ) -> list[Weight]:
        if (count := self._count) is None:
            own = batches.map(_first_members) if self._gradient.stacked_batches else batches
            return self._samples(own, on_ranks=ranks.size > 1)

        def measure(batch: Any) -> Weight:
            if not self._gradient.stacked_batches:
                return as_count(count(batch))
            counts: Tensor = over_members(
                lambda own: torch.as_tensor(count(own)),
                batch=batch,
                members=members[0],
                own_batches=True,
            )
            return send(counts, next(iter(self._binding.params.values())).device)

        return counts_of(batches, measure)

    def _whole(self, carry: Carry, batch: Any, lr: Rate) -> tuple[Carry, Tensors, Counted]:
        outcome = self._checked_gradient(carry, batch)
        return *self._update(carry, outcome, lr), outcome.counts

    def _checked_gradient(self, carry: Carry, batch: Any) -> Outcome:
        self._check_model(carry)
        if carry.opt_state.keys() != self._state_names:
            self._check_state(carry)
        return self._gradient(carry.params, carry.buffers, batch)

    def _update(self, carry: Carry, outcome: Outcome, lr: Rate) -> tuple[Carry, Tensors]:
        arguments = outcome.grads, carry.opt_state, self._trainable(carry), lr
        if self._plain:
            moved, state = self._descend(*arguments)
        else:
            descend = self._descend
            if self._gradient.stacked:
                descend = torch.vmap(descend, randomness="different")
            with torch.set_grad_enabled(self._gradient.differentiable):
                moved, state = descend(*arguments)
        new = Carry(carry.params | moved, outcome.buffers, state, next_key(carry.key))
        return new, outcome.metrics

    def _descend(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate
    ) -> tuple[Tensors, Any]:
        wide = widened(params)
        updates, state = self._optimizer.update(grads, state, wide, lr)
        moved = named(updates, each(lr, "add", pick(wide, updates), list(updates.values())))
        for name, new in moved.items():
            if new.dtype is not params[name].dtype:
                moved[name] = new.to(params[name].dtype)
        return moved, state


def _first_members(batch: Any) -> Any:
    """Its part of a stacked batch, which has the same shapes as every other member's."""
    tensors, structure = split(batch)
    return structure.unflatten([each[0] if each.ndim else each for each in tensors])


def _run_eagerly(function: Callable[..., Any], stream: Stream, *arguments: Any) -> Any:
    with stream:
        return function(*arguments)


def _checked_rate(lr: Any, members: tuple[int, ...], differentiable: bool) -> Rate:
    if lr is None:
        raise ConfigError(
            "lr is None, as state.lr is until a schedule sets it. Pass a number, or add "
            "policies.follow_schedule(schedules.constant(value=...)) to the policy."
        )
    if isinstance(lr, list | tuple):
        rates = [checks.number("each lr", rate, minimum=0) for rate in lr]
        lr = torch.tensor(rates, dtype=torch.float64, device="cpu")
    if not isinstance(lr, Tensor):
        return checks.number("lr", lr, minimum=0)
    if lr.ndim and lr.shape != members:
        each_member = f", or one for each of the {members[0]} members" if members else ""
        raise ConfigError(f"lr must be one number{each_member}, got shape {tuple(lr.shape)}")
    if lr.requires_grad and not differentiable:
        raise _cut_gradient("lr")
    return lr


def _cut_gradient(what: str) -> ConfigError:
    return ConfigError(
        f"{what} requires a gradient, which this step would cut off. "
        "Detach it, or build the step with differentiable=True."
    )
