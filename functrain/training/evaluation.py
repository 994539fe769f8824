"""Evaluating a model on a loader, counting each sample exactly once on any number of ranks."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from functrain.core import checks
from functrain.core.values import flatten
from functrain.data import loading, memory, parts
from functrain.data.dealing import Dealer
from functrain.data.position import Start
from functrain.distributed.interruption import (
    EvaluationCutShort,
    groups_may_stop_apart,
    signalled_here,
)
from functrain.distributed.ranks import Ranks
from functrain.distributed.reductions import Sums, add_sums
from functrain.errors import ConfigError, DataError, MetricError
from functrain.serialization.scored import note_measured
from functrain.tensors.batches import Device, autocast_dtype, to_device
from functrain.tensors.devices import compute_device, leading_parameter
from functrain.tensors.meter import to_host, widest_float
from functrain.tensors.modules import modes_restored, reshard
from functrain.tensors.parallelism import Division
from functrain.tensors.replicas import first_ranks_buffers

PerSample = Callable[[Any, Any], Mapping[str, Any]]
Values = dict[str, torch.Tensor]

# The loaders that were found to be the same on so many ranks.
_compared: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def mean_metrics(
    model: nn.Module,
    loader: Any,
    per_sample_metrics: PerSample,
    *,
    device: Device | None = None,
    precision: str = "fp32",
    sharded: bool = False,
    group: Any = None,
) -> dict[str, float]:
    """The mean of each metric over all samples, in eval mode and without gradients.

    All ranks must call this, and all get the same result.

    Args:
        model: The module to evaluate. Its mode is put back afterwards.
        loader: A `DataLoader`, or any other batches that `Feed` takes.
        per_sample_metrics: Takes `(model, batch)`, and returns a dict of tensors with one value per
            sample. Each metric has its own count, so one may be per token.
        device: Where to move each batch, if anywhere.
        precision: "fp32", or autocast to "bf16" or "fp16".
        sharded: Says that the loader already gives each rank its own share, as in `Feed`.
        group: The ranks that share the work. By default the model's data-parallel ones, if any.

    >>> batches = [torch.tensor([0.0, 0.0]), torch.tensor([3.0])]
    >>> mean_metrics(nn.Identity(), batches, lambda model, batch: {"value": model(batch)})
    {'value': 1.0}
    """
    totals: Values = {}
    counts: dict[str, int] = {}

    def add(values: Values) -> None:
        for name, value in values.items():
            if value.numel() != len(value):
                raise MetricError(
                    f"metric {name!r} has shape {tuple(value.shape)}, and should have one value "
                    "per sample. Reduce its other dimensions, or flatten it."
                )
            totals[name] = value.to(widest_float(value.device)).sum() + totals.get(name, 0)
            counts[name] = len(value) + counts.get(name, 0)

    ranks = _visit(model, loader, per_sample_metrics, add, device, precision, sharded, group)
    sums = dict(zip(totals, to_host(list(totals.values())), strict=True))
    mine: Sums = {name: (sums[name], counts[name], None) for name in sums}
    overall = ranks.combine(mine, add_sums)
    means = {name: total / n if n else float("nan") for name, (total, n, _) in overall.items()}
    note_measured(model, means)
    return means


def gather_samples(
    model: nn.Module,
    loader: Any,
    per_sample_metrics: PerSample,
    *,
    device: Device | None = None,
    precision: str = "fp32",
    sharded: bool = False,
    group: Any = None,
) -> dict[str, torch.Tensor]:
    """Like `mean_metrics`, but return every sample's values, for metrics such as AUROC.

    `model`, `loader`, `per_sample_metrics`, `device`, `precision`, `sharded` and `group` are as
    they are there. Every rank gets all the values, on the CPU, in the loader's order and without
    padding.

    >>> batches = [torch.tensor([1, 2]), torch.tensor([3])]
    >>> gather_samples(nn.Identity(), batches, lambda model, batch: {"label": batch})
    {'label': tensor([1, 2, 3])}
    """
    mine: list[Values] = []

    def keep(values: Values) -> None:
        mine.append({name: value.to("cpu", copy=True) for name, value in values.items()})

    ranks = _visit(model, loader, per_sample_metrics, keep, device, precision, sharded, group)
    everyone = ranks.gather(mine)
    turns = range(max(map(len, everyone)))
    batches = [of_rank[turn] for turn in turns for of_rank in everyone if turn < len(of_rank)]
    names = dict.fromkeys(name for batch in batches for name in batch)
    return {name: _joined(name, [each[name] for each in batches if name in each]) for name in names}


def _joined(name: str, pieces: list[torch.Tensor]) -> torch.Tensor:
    if len(shapes := {tuple(part.shape[1:]) for part in pieces}) > 1:
        raise MetricError(
            f"a sample's {name!r} has shape {min(shapes)} in one batch and {max(shapes)} in "
            "another. Pad it to one shape, or flatten it."
        )
    return torch.cat(pieces)


def _visit(
    model: nn.Module,
    loader: Any,
    per_sample: PerSample,
    accept: Callable[[Values], None],
    device: Device | None,
    precision: str,
    sharded: bool,
    group: Any,
) -> Ranks:
    """Give `accept` the values of each batch that is this rank's to count, among those ranks."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch Module, got a {type(model).__name__}")
    checks.function("the per-sample function", per_sample, "a function (model, batch) -> dict")
    dtype = autocast_dtype(precision)
    where = compute_device(
        leading_parameter([*model.parameters()] or [torch.empty(0, device=device)])
    ).type
    division = Division(model, group)
    # Ranks with parts of one model need the same batch, so only the data-parallel ones share out.
    follows_model = division.peers or (division.data is not None and not sharded)
    ranks = division.data_ranks() if follows_model else Ranks.of(group)
    listeners = [Ranks.of()] if group is None else [ranks, *division.peers]
    may_stop = group is None or groups_may_stop_apart()
    seen = 0
    with modes_restored(model), torch.no_grad(), first_ranks_buffers(model, ranks):
        model.eval()
        for batch, is_filler in _batches(loader, sharded, ranks):
            if reduce(lambda flag, each: each.any(flag), listeners, signalled_here() and may_stop):
                raise EvaluationCutShort
            division.check_shared(batch)
            with torch.autocast(where, dtype) if dtype else nullcontext():
                values = per_sample(model, batch if device is None else to_device(batch, device))
            if not is_filler:
                accept({name: _per_sample(name, value) for name, value in flatten(values).items()})
            seen += 1
    reshard(model)
    if not seen:
        raise DataError("the evaluation loader gave no batch. It is empty, or a spent iterator.")
    return ranks


def _batches(loader: Any, sharded: bool, ranks: Ranks) -> Iterator[tuple[Any, bool]]:
    """Each pass is the same, since it leaves no trace in the loader's sampler or generators."""
    checks.flag("sharded", sharded)
    splitter = parts.splitting_sampler(parts.samplers(loader))
    if isinstance(splitter, DistributedSampler) or (splitter is not None and not sharded):
        loader, sharded = _over_the_whole_dataset(loader), False
    dealer = Dealer(loader, ranks, split=sharded, is_repeated=True)
    if not isinstance(loader, DataLoader):
        dealer.check_same_data()
    elif _compared.get(loader) != ranks.size:  # it may take a worker, so once is enough
        dealer.check_same_data()
        _compared[loader] = 0 if sharded else ranks.size
    with memory.restored(parts.generators_of(loader)):
        for group in dealer.groups(Start(0), itertools.repeat(1)):
            yield group[0], bool(group.fillers)


def _over_the_whole_dataset(loader: Any) -> Any:
    """A `DistributedSampler` repeats or drops samples to be even, so its dataset is dealt anew."""
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if not loading.is_plain(loader) or (batch_size is None and loader.batch_sampler is not None):
        raise DataError(
            "cannot tell which samples this loader's DistributedSampler repeats. Evaluate on a "
            "loader without it: the batches are dealt to the ranks for you."
        )
    return loading.rebuilt(loader, loader.dataset, batch_size=batch_size)


def _per_sample(name: str, value: Any) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        raise MetricError(f"metric {name!r} must be a tensor, got {value!r:.80}") from None
    if not tensor.ndim:
        raise MetricError(
            f"metric {name!r} is a single number, and should have one value per sample: a mean of "
            "batch means is wrong when batches differ in size. Use reduction='none'."
        )
    return tensor
