"""One optimizer update for an ordinary module and its optimizers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from attrs import define, field
from torch import nn

from functrain.core import checks
from functrain.core.counts import Count, add_up, as_nothing
from functrain.core.events import SKIPPED
from functrain.core.values import as_float
from functrain.distributed.dtensor import whole
from functrain.distributed.ranks import Ranks
from functrain.distributed.reductions import Totals
from functrain.errors import ConfigError
from functrain.tensors.autograd import divisors
from functrain.tensors.batches import MicroBatches, as_count, autocast_dtype, counts_of
from functrain.tensors.devices import compute_device
from functrain.tensors.fillers import as_micro_batches
from functrain.tensors.losses import unpack
from functrain.tensors.parallelism import Division, refuse_hidden_shards, refuse_unaveraged
from functrain.tensors.sizes import Counting, SampleCounter, check_divisors, counting_function
from functrain.tensors.weighing import Weight, add_weighted, check_same_names
from functrain.training import accumulation
from functrain.training.gradients import Gradients, by_mesh, complete_partial_sums
from functrain.training.optimizer_list import OptimizerList
from functrain.training.scaler import left_to_unscale, scaler_of

LossFunction = Callable[[Any, Any], Any]
Counts = dict[str, Count]

_RESERVED = ("grad_norm", SKIPPED)


def train_step(
    model: nn.Module,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    count: Counting = None,
    clip_norm: float | None = None,
    clip_value: float | None = None,
    clip_parameters: Iterable[torch.Tensor] | None = None,
    precision: str = "fp32",
    skip_nonfinite: bool = False,
    skip_if: Callable[[Mapping[str, Any]], Any] | None = None,
    on_gradients: Callable[[nn.Module], object] | None = None,
    group: Any = None,
) -> Callable[[Any], dict[str, Any]]:
    """Build `step(batch) -> metrics`, which makes one update from a batch or `MicroBatches`.

    The metrics are "loss", "grad_norm" before clipping, and those of `loss_fn`. They stay on the
    device. The gradients are left in place until the next step. The model's mode is not changed.
    A `Count` among them is summed over micro-batches and ranks, even if the update is skipped.

    Args:
        model: The module to train, as it is called, so after any wrapping or compiling.
        loss_fn: `(model, batch)` to the mean loss, or to `(loss, dict of means and counts)`.
        optimizer: One, or a list that divides the parameters, such as Muon and AdamW. A list has
            one norm, one clip, one loss scaler and one decision to skip.
        count: What those means are over: "samples", or a function that counts a batch's tokens,
            say. It is needed where that decides what the batches of an update weigh.
            An update with nothing to count is skipped, unless only the device knows that.
        clip_norm: The most that the gradients' total norm may be.
        clip_value: The most that any one gradient element may be.
        clip_parameters: The parameters to clip, if not all of the optimizers'.
        precision: "fp32", or autocast to "bf16" or "fp16". For fp16, a loss scaler is kept and
            checkpointed in the optimizer's state.
        skip_nonfinite: Leave weights and buffers alone if the loss or a gradient is not finite,
            and report "skipped". Like fp16, this waits for the device once a step.
        skip_if: Skip those updates, and any for which this function of the metrics is true on some
            rank, as in `lambda metrics: metrics["grad_norm"] > 10`. The metrics stay as measured.
        on_gradients: Called with the model once an update, after unscaling and before clipping.
        group: The data-parallel ranks, as a process group or a mesh. By default those over which
            DDP or FSDP averages the model's gradients.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.ones_(model.weight)
    >>> step = train_step(model, lambda m, x: m(x).mean(), torch.optim.SGD(model.parameters(), 0.5))
    >>> step(torch.tensor([[1.0], [3.0]])), model.weight.item()
    ({'loss': tensor(2.), 'grad_norm': tensor(2.)}, 0.0)
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch Module, got a {type(model).__name__}")
    optimizers = OptimizerList(optimizer, model)
    checks.function("loss_fn", loss_fn, "a function (model, batch) -> loss")
    if skip_if is not None:
        checks.function("skip_if", skip_if, "a function of the step's metrics")
    if on_gradients is not None:
        checks.function("on_gradients", on_gradients, "a function of the model")
    if clip_parameters is not None and clip_norm is None and clip_value is None:
        raise ConfigError("clip_parameters= needs clip_norm= or clip_value=")
    refuse_hidden_shards(model)
    division = Division(model, group)
    ranks = division.data
    return _Step(
        model,
        loss_fn,
        optimizers,
        counting_function(count),
        SampleCounter(is_meant=count is not None),
        None if clip_norm is None else checks.number("clip_norm", clip_norm, above=0),
        None if clip_value is None else checks.number("clip_value", clip_value, above=0),
        None if clip_parameters is None else list(clip_parameters),
        autocast_dtype(precision),
        checks.flag("skip_nonfinite", skip_nonfinite),
        skip_if,
        on_gradients,
        ranks if ranks is not None and dist.get_world_size(ranks) > 1 else None,
        division,
    )


@define(eq=False, repr=False)
class _Step:
    model: nn.Module
    loss_fn: LossFunction
    optimizers: OptimizerList
    count: Callable[[Any], Any] | None
    samples: SampleCounter
    clip_norm: float | None
    clip_value: float | None
    clip_parameters: list[torch.Tensor] | None
    dtype: torch.dtype | None
    skip_nonfinite: bool
    skip_if: Callable[[Mapping[str, Any]], Any] | None
    on_gradients: Callable[[nn.Module], object] | None
    ranks: Any
    division: Division
    trained: int = field(init=False, default=0)
    totals: Totals | None = field(init=False, default=None)
    hosts: Ranks | None = field(init=False, default=None)
    scaler: torch.amp.GradScaler | None = field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        if self.dtype == torch.float16:
            self.scaler = scaler_of(self.optimizers.members, self._device())

    def _device(self) -> torch.device:
        return compute_device(self.optimizers.leading_parameter())

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        if self.scaler is None:
            return loss
        # The scale lives where the first loss was. It would not wait for its own copy to the
        # host, which offloaded gradients need.
        return self.scaler.scale(loss.to(self.optimizers.leading_parameter().device))

    def _check_unfrozen(self, parameters: list[torch.Tensor]) -> None:
        if (trained := sum(each.requires_grad for each in parameters)) != self.trained:
            refuse_unaveraged(self.model)
            self.trained = trained

    def __call__(self, batch: Any) -> dict[str, Any]:
        if self.division.peers:
            self.division.check_shared(batch)
        parameters = self.optimizers.parameters()
        for parameter in parameters:
            parameter.grad = None
        if self.ranks is not None:
            self._check_unfrozen(parameters)
        may_skip = self.skip_nonfinite or self.scaler is not None or self.skip_if is not None
        # A NaN in the forward pass gets into BatchNorm's statistics, update or no update.
        kept = [(each, each.clone()) for each in self.model.buffers()] if may_skip else ()

        is_group = isinstance(batch, MicroBatches)
        if self.count is None and self.ranks is None and (not is_group or len(batch) == 1):
            # A lone batch is its own mean.
            loss, metrics, counts = self._forward(batch[0] if is_group else batch)
            (self._scaled(loss) if self.scaler else loss).backward()
            skip = False
            if counts and as_micro_batches(batch).fillers:
                counts = as_nothing(counts)
            counted = [counts]
        else:
            metrics, counted, total = self._accumulate(as_micro_batches(batch), parameters)
            skip = isinstance(total, float) and not total
        if self.division.peers:
            complete_partial_sums(parameters)
        if self.scaler:
            # The scaler knows these by identity, so they live until its update.
            device = self.optimizers.leading_parameter().device
            unscaled = by_mesh(left_to_unscale(self.scaler, parameters, device))
            for each in unscaled:
                self.scaler.unscale_(each)
        if self.on_gradients:
            self.on_gradients(self.model)
        gradients = Gradients(parameters)
        norm = metrics["grad_norm"] = gradients.norm()
        chosen = gradients if self.clip_parameters is None else Gradients(self.clip_parameters)
        if self.clip_norm is not None:
            chosen.clip_by_norm(norm if chosen is gradients else chosen.norm(), self.clip_norm)
        if self.clip_value is not None:
            chosen.clip_by_value(self.clip_value)

        if may_skip or skip:
            skip = skip or not (norm.isfinite() & metrics["loss"].to(norm.device).isfinite())
            skip = self._any_rank(self.skip_if(metrics)) or skip if self.skip_if else skip
            metrics[SKIPPED] = float(skip)
        if skip:
            for buffer, before in kept:
                buffer.copy_(before)
        else:
            for optimizer in self.optimizers.members:
                optimizer.step()
        if self.scaler:
            self.scaler.update()
        # Last, so that a count on the device is waited for only once all the work is queued.
        return metrics | self._total(counted) if counted[0] else metrics

    def _any_rank(self, flag: Any) -> bool:
        for ranks in (*([self._hosts()] if self.ranks else []), *self.division.peers):
            flag = ranks.any(flag)
        return bool(flag)

    def _total(self, counted: list[Counts]) -> Counts:
        if self.division.data is None and not self.division.peers:
            return add_up(counted)
        # Even over one rank this marks them as totals, so a runner does not add those of its peers.
        self.totals = self.totals or Totals(self.division.data_ranks())
        return self.totals(add_up(counted))

    def _hosts(self) -> Ranks:
        """The data-parallel ranks, for messages that never wait for the device."""
        self.hosts = self.hosts or self.division.data_ranks()
        return self.hosts

    def _accumulate(
        self, group: MicroBatches, parameters: list[torch.Tensor]
    ) -> tuple[dict[str, Any], list[Counts], Weight]:
        """Fill in the gradients, and return the means, each batch's counts and the total weight."""
        count, device = self.count, self._device()
        if count is None:
            weights, known = self.samples(group, self._hosts())
        else:
            weights, known = counts_of(group, lambda batch: as_count(count(batch))), None
        weights, shares, total = accumulation.shares(weights, self.ranks, device, known)
        seen: set[Any] = set()
        # DDP and FSDP average the ranks' gradients, where the shares need their sum.
        rank_count = 1 if self.ranks is None else dist.get_world_size(self.ranks)
        totals: dict[str, Any] = {}
        counted: list[Counts] = []
        for index, (batch, weight, share) in enumerate(zip(group, weights, shares, strict=True)):
            is_last = index == len(group) - 1
            with nullcontext() if is_last else accumulation.without_gradient_sync(self.model):
                loss, metrics, counts = self._forward(batch)
                if self.samples.looks_closely and weight:
                    seen.add((weight, divisors(loss)))
                loss = self._scaled(loss * (share * rank_count))
                accumulation.backward_unless_empty(loss, weight, self.model)
            if not is_last and device.type != "cpu":
                parameters = accumulation.copy_new_gradients(parameters)
            if self.ranks is not None and isinstance(share, torch.Tensor):
                # Ranks add up in the widest float, so shares must not be rounded to a narrower one.
                metrics = {name: torch.zeros_like(share) + each for name, each in metrics.items()}
            check_same_names(totals | counted[0] if counted else {}, metrics | counts)
            counted.append(counts if index < len(group) - group.fillers else as_nothing(counts))
            add_weighted(totals, metrics, share)
        if self.samples.looks_closely:
            check_divisors(self._hosts().combine(seen, set.union))
        if self.ranks is not None:
            totals = accumulation.sum_over_ranks(totals, counted[0], self.ranks, device)
        return totals, counted, total

    def _forward(self, batch: Any) -> tuple[torch.Tensor, dict[str, Any], Counts]:
        """The loss, then it with the other means, detached, and then the counts."""
        if self.dtype is None:
            loss, others, counts = unpack(self.loss_fn(self.model, batch), _RESERVED)
        else:
            with torch.autocast(self._device().type, self.dtype):
                loss, others, counts = unpack(self.loss_fn(self.model, batch), _RESERVED)
        metrics = {"loss": _metric("loss", loss)}
        for name, value in others.items():
            metrics[name] = _metric(name, value)
        if counts:
            counts = {name: Count(_own(value), summed) for name, (value, summed) in counts.items()}
        return loss, metrics, counts


def _metric(name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.ndim:
        return as_float(name, value)
    value = value.detach() if type(value) is torch.Tensor else whole(value.detach())
    # Half precision is too coarse to add up micro-batches in.
    if value.dtype not in (torch.float32, torch.float64):
        return value.float()
    return value if value.is_cpu else _own(value)


def _own(value: Any) -> Any:
    """A CUDA graph's next replay overwrites its outputs, so whatever is kept must be a copy."""
    return value.clone() if isinstance(value, torch.Tensor) and not value.is_cpu else value
