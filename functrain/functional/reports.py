"""What `loss_fn` reports beside the loss: means, counts, and values that are only handed on."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor

from functrain.core.counts import Count, add_up, as_nothing, whole_count
from functrain.distributed.reductions import Totals
from functrain.errors import DataError, MetricError
from functrain.functional.compiler.trees import split
from functrain.functional.tensors import Tensors, widened
from functrain.tensors.losses import unpack

# Only tensors come out of a graph or of vmap, so all else is in their keys, after the name.
Counted: TypeAlias = dict[tuple[str, bool], Tensor]
Handed: TypeAlias = dict[tuple[str, optree.PyTreeSpec], list[Tensor]]


class Aux(NamedTuple):
    """A metric of a pure step that is any pytree, and comes back detached and unaveraged.

    `value` is this rank's own. For `MicroBatches` it comes back as a list, with one for each batch
    that is no filler. A stack or a scan adds a first dimension. A `Holder` leaves it out.

    >>> from functrain import functional
    >>> def loss_fn(model, x):
    ...     return model(x).mean(), {"seen": Aux({"x": x})}
    >>> model, optimizer = torch.nn.Linear(1, 1), functional.sgd()
    >>> step = functional.train_step(model, loss_fn, optimizer)
    >>> step(functional.init(model, optimizer, seed=0), torch.ones(1, 1), 0.1)[1]["seen"].value
    {'x': tensor([[1.]])}
    """

    value: Any


class Report(NamedTuple):
    """One batch's, as tensors. `means` has the loss."""

    means: Tensors
    counts: Counted
    handed: Handed

    def detached(self) -> "Report":
        means = widened({name: mean.detach() for name, mean in self.means.items()})
        return Report(means, self.counts, self.handed)


def as_report(result: Any) -> Report:
    loss, others, counts = unpack(result)
    report = Report({"loss": loss}, {}, {})
    for name, value in others.items():
        if isinstance(value, Aux):
            tensors, structure = _split(name, value)
            # Copies, since a donating step overwrites the weights of which they may be views.
            report.handed[name, structure] = [each.detach().clone() for each in tensors]
        else:
            report.means[name] = _as_mean(name, value, loss)
    for name, count in counts.items():
        report.counts[name, count.summed] = _as_count(name, count.value)
    return report


def _split(name: str, aux: Aux) -> tuple[list[Tensor], optree.PyTreeSpec]:
    for leaf in optree.tree_leaves(aux.value):
        _refuse_read_value(name, leaf)
    try:
        return split(aux.value, f"the metric {name!r}")
    except DataError as error:
        raise MetricError(str(error)) from None


def _as_mean(name: str, value: Any, loss: Tensor) -> Tensor:
    _refuse_read_value(name, value)
    if isinstance(value, Real | torch.SymInt | torch.SymFloat):
        number: Any = float(value) if isinstance(value, Real) else value
        value = loss.new_full((), number, dtype=torch.promote_types(loss.dtype, torch.float))
    if not isinstance(value, Tensor) or value.ndim:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.80}"
        raise MetricError(
            f"metric {name!r} must be one number, got {found}. Reduce it first, for example with "
            ".mean(), or wrap it in functional.Aux."
        )
    return value if value.is_floating_point() else value.float()


def _as_count(name: str, value: Any) -> Tensor:
    """A number stays on the host, where reading it back waits for nothing."""
    _refuse_read_value(name, value)
    if isinstance(value, Tensor) and not value.ndim:
        return value.detach()
    number: Any = value if isinstance(value, torch.SymInt) else whole_count(name, value)
    return torch.full((), number, dtype=torch.int64, device="cpu")


def _refuse_read_value(name: str, value: Any) -> None:
    """A symbol with no hint came from a tensor's values. One with a hint is a size."""
    if (
        isinstance(value, torch.SymFloat | torch.SymInt | torch.SymBool)
        and not value.node.has_hint()
    ):
        raise MetricError(f"with compile=True, keep metric {name!r} a tensor: drop .item()")


def handed_on(batches: Sequence[Handed], fillers: int, is_group: bool) -> dict[str, Aux]:
    values: dict[str, list[Any]] = {name: [] for handed in batches for name, _ in handed}
    for handed in batches[: len(batches) - fillers] if is_group else batches:
        for (name, structure), tensors in handed.items():
            values[name].append(structure.unflatten(tensors))
    return {name: Aux(own if is_group else own[0]) for name, own in values.items()}


def without_aux(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if not isinstance(value, Aux)}


def total_counts(
    batches: Sequence[Counted], fillers: int, members: tuple[int, ...], totals: Totals | None
) -> dict[str, Count]:
    """The sums over micro-batches and ranks. A stack has a tensor, with each member's own."""
    if not members:
        return _total(batches, fillers, totals)
    on_host = [{key: values.cpu() for key, values in batch.items()} for batch in batches]
    by_member = [
        _total([{key: each[index] for key, each in b.items()} for b in on_host], fillers, totals)
        for index in range(members[0])
    ]
    return {
        name: Count(torch.tensor([own[name].value for own in by_member], device="cpu"), summed)
        for name, (_, summed) in by_member[0].items()
    }


def _total(batches: Sequence[Counted], fillers: int, totals: Totals | None) -> dict[str, Count]:
    parts = [{name: Count(n, summed) for (name, summed), n in each.items()} for each in batches]
    real = len(parts) - fillers
    sums = add_up([*parts[:real], *map(as_nothing, parts[real:])])
    return sums if totals is None else totals(sums)
