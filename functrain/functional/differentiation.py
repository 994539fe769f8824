"""The first half of a step: the gradient, as a mean over micro-batches and ranks."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from functrain.core import checks
from functrain.core.events import SKIPPED
from functrain.distributed.ranks import Ranks
from functrain.distributed.reductions import Totals
from functrain.errors import ConfigError
from functrain.functional.attributes import Pass, refuse_state
from functrain.functional.averaging import Total, check_same_weights
from functrain.functional.binding import Binding, Place
from functrain.functional.carry import Carry, member, members_of
from functrain.functional.compiler.trees import split
from functrain.functional.forward import over_members
from functrain.functional.gradient import Gradient, LossFn, Outcome
from functrain.functional.hyper import refuse_cut_gradients
from functrain.functional.keys import NOT_A_STEP, Stream, accelerators, in_trace, next_key
from functrain.functional.reports import Report, handed_on, total_counts
from functrain.functional.stages import checked_constant, stage
from functrain.functional.tensors import Tensors
from functrain.tensors.batches import MicroBatches, as_count, autocast_dtype, counts_of
from functrain.tensors.devices import send
from functrain.tensors.fillers import as_micro_batches
from functrain.tensors.rng import shielded
from functrain.tensors.sizes import Counting, SampleCounter, counting_function
from functrain.tensors.weighing import Weight


def value_and_grad(
    model: nn.Module,
    loss_fn: LossFn,
    *,
    count: Counting = None,
    precision: str = "fp32",
    compile: bool = False,
    constant: Sequence[str] = (),
    stacked: bool = False,
    stacked_batches: bool = False,
    differentiable: bool = False,
    group: Any = None,
) -> "ValueAndGrad":
    """Build `carry, metrics, grads = gradient(carry, batch)`, the first half of `train_step`.

    The new carry has the new buffers and the next key, and the same weights but for those that the
    forward pass wrote to. `grads` is a dict by
    name, for `apply_gradients`. It lacks frozen parameters and those that the loss did not use, and
    is empty if the batch counts for nothing. The same key gives the same dropout masks.

    `model`, `loss_fn`, `count`, `precision`, `compile`, `constant`, `stacked`, `stacked_batches`,
    `differentiable` and `group` are as in `train_step`.

    >>> from functrain import functional
    >>> model = nn.Linear(1, 1, bias=False)
    >>> gradient = value_and_grad(model, lambda model, x: model(x).mean())
    >>> carry = functional.init(model, functional.sgd(), seed=0)
    >>> carry, metrics, grads = gradient(carry, torch.full((4, 1), 3.0))
    >>> grads, carry.key
    ({'weight': tensor([[3.]])}, tensor([0, 1]))
    """
    checks.function("loss_fn", loss_fn, "a function from (model, batch) to the loss")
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
    return ValueAndGrad(gradient, count, group, checked_constant(constant))


class ValueAndGrad:
    """Each micro-batch is a stage, so neither the time to compile nor the memory grows."""

    def __init__(
        self, gradient: Gradient, count: Counting, group: Any, constant: Sequence[str]
    ) -> None:
        self.gradient, self.binding = gradient, gradient.binding
        self.roots = {"model": self.binding.model, "loss_fn": gradient.loss_fn}
        self.constant = constant
        self._count = counting_function(count)
        self._samples = SampleCounter(is_meant=count is not None)
        self._group = group
        self.devices: Sequence[torch.device] = ()
        self._ranks: Ranks | None = None
        self._totals: Totals | None = None
        # Whether a batch that is no filler is the whole of an update, whatever it holds.
        self.is_unweighted = False
        self._calls, self._first_batch, self._tried = 0, None, 0
        self._stage = stage(self.of_batch, gradient.traced, self.roots, constant, has_batch=True)

    def __call__(self, carry: Carry, batch: Any) -> tuple[Carry, dict[str, Any], Tensors]:
        self.prepare(carry)
        batches = as_micro_batches(batch)
        self.try_attributes(carry, batches[0])
        return self.of_batches(carry, batches, self.weights(carry, batches), batch)

    def prepare(self, carry: Carry) -> tuple[int, ...]:
        members = members_of(carry)
        self.binding.refresh()
        if self._ranks is None:
            self._begin(carry)
        return members

    def _begin(self, carry: Carry) -> None:
        """Checks too slow for every call. Only now is it sure that the process group exists."""
        self._check_model(carry)
        ranks = Ranks.of(self._group)
        if ranks.size > 1:
            if self.gradient.differentiable:
                raise ConfigError(
                    "gradients cannot flow through the mean over ranks. To give each rank steps "
                    "of its own, pass a group= that holds that rank alone."
                )
            self._group = ranks.group
            check_same_weights(ranks, carry.params)
        # With a group of one too, as a runner must not add up the ranks outside it.
        self._totals = None if self._group is None else Totals(ranks)
        self._ranks, self.devices = ranks, accelerators(carry.params)
        self.is_unweighted = ranks.size == 1 and self._count is None

    def _check_model(self, carry: Carry) -> None:
        members = members_of(carry)
        if bool(members) != self.gradient.stacked:
            raise ConfigError(
                "this carry is a stack, so build the step with stacked=True"
                if members
                else "a step with stacked=True needs a carry from functional.stack"
            )
        self.binding.check_fits(carry.params, carry.buffers, members)
        if not self.gradient.differentiable:
            refuse_cut_gradients("the carry's {!r}", carry.params)

    @property
    def has_untried_attributes(self) -> bool:
        return len(self.gradient.assigned) > self._tried

    def try_attributes(self, carry: Carry, batch: Any) -> None:
        """Before the first step that could miss what an earlier one assigned."""
        assert self._ranks is not None
        # A forward pass may hold collectives, so no rank may make more of them than another.
        if self.has_untried_attributes and (self._ranks.size == 1 or self._calls == 1):
            if not in_trace():
                self._refuse_state(carry, self._first_batch if self._calls == 1 else batch, batch)
            self._tried = len(self.gradient.assigned)
        self._first_batch = None if self._calls else batch
        self._calls += 1

    def _refuse_state(self, carry: Carry, earlier: Any, batch: Any) -> None:
        if self.gradient.stacked:
            carry = member(carry._replace(opt_state={}), 0)
        if self.gradient.stacked_batches:
            earlier, batch = _first_members(earlier), _first_members(batch)

        def run(batch: Any, part: int, tensors: Tensors, attributes: Mapping[Place, Any]) -> Pass:
            with shielded(), Stream(carry.key, self.devices, part=part):
                return self.gradient.trial(tensors, attributes, batch)

        first = run(earlier, NOT_A_STEP, carry.params | carry.buffers, {})
        refuse_state(first, partial(run, batch, 0))

    def like(self, carry: Carry) -> Tensor:
        """A tensor with the device and the dtype of the training."""
        return carry.params.get(self.binding.trainable[0], carry.key)

    def trainable(self, carry: Carry) -> Tensors:
        return {name: carry.params[name] for name in self.binding.trainable}

    def weights(self, carry: Carry, batches: MicroBatches) -> list[Weight] | None:
        """What each batch weighs. None for a lone one that counts, which is its own mean."""
        assert self._ranks is not None
        alone = len(batches) == 1 and not batches.fillers and self._ranks.size == 1
        if self._count is not None:
            weights = counts_of(batches, lambda batch: self._measure(batch, len(carry.key)))
            return None if alone and isinstance(weights[0], float) and weights[0] else weights
        if alone:
            return None
        own = batches.map(_first_members) if self.gradient.stacked_batches else batches
        return self._samples(own, self._ranks)[0]

    def _measure(self, batch: Any, members: int) -> Weight:
        count: Any = self._count
        if not self.gradient.stacked_batches:
            return as_count(count(batch))
        counts: Tensor = over_members(
            lambda own: torch.as_tensor(count(own)), batch=batch, members=members, own_batches=True
        )
        return send(counts, next(iter(self.binding.params.values())).device)

    def of_batch(self, carry: Carry, batch: Any) -> Outcome:
        self._check_model(carry)
        return self.gradient(carry.params, carry.buffers, batch)

    def of_batches(
        self, carry: Carry, batches: MicroBatches, weights: Sequence[Weight] | None, given: Any
    ) -> tuple[Carry, dict[str, Any], Tensors]:
        """`batches` are what was `given`, as a group."""
        bare = Carry(carry.params, carry.buffers, {}, carry.key)  # A graph needs no moments.
        if weights is None:
            outcome = self._stage(Stream(carry.key, self.devices), bare, batches[0])
            reports = [outcome.report]
        else:
            outcome, reports = self._mean(bare, batches, weights)
        metrics = self.metrics(outcome.report.means, reports, batches.fillers, carry, given)
        params = carry.params | outcome.written if outcome.written else carry.params
        new = Carry(params, outcome.buffers, carry.opt_state, next_key(carry.key))
        return new, metrics, outcome.grads

    def metrics(
        self, means: Tensors, reports: Sequence[Report], fillers: int, carry: Carry, given: Any
    ) -> dict[str, Any]:
        found: dict[str, Any] = means
        if any(counted := [report.counts for report in reports]):
            found = found | total_counts(counted, fillers, members_of(carry), self._totals)
        if any(handed := [report.handed for report in reports]):
            found = found | handed_on(handed, fillers, isinstance(given, MicroBatches))
        return found

    def _mean(
        self, carry: Carry, batches: MicroBatches, weights: Sequence[Weight]
    ) -> tuple[Outcome, list[Report]]:
        assert self._ranks is not None
        total, reports = Total(carry.buffers), []
        with torch.set_grad_enabled(self.gradient.differentiable):
            for part, (micro_batch, weight) in enumerate(zip(batches, weights, strict=True)):
                stream = Stream(carry.key, self.devices, self._ranks.rank, part)
                now = carry._replace(params=carry.params | total.written, buffers=total.buffers)
                outcome = self._stage(stream, now, micro_batch)
                total.add(outcome, weight)
                reports.append(outcome.report)
                del outcome  # or its gradients would stay in memory during the next
            if self._ranks.size > 1:
                total.join_ranks(self._group, self.trainable(carry))
            mean = total.mean()
        if total.is_empty():
            mean.report.means[SKIPPED] = torch.ones_like(mean.report.means["loss"])
            return Outcome({}, carry.buffers, {}, mean.report), reports
        return mean, reports


def _first_members(batch: Any) -> Any:
    """Its part of a stacked batch, which has the same shapes as every other member's."""
    tensors, structure = split(batch)
    return structure.unflatten([each[0] if each.ndim else each for each in tensors])
