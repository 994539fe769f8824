"""Many steps in one call, along the first dimension of a batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from functrain.core import checks
from functrain.core.counts import Count
from functrain.core.events import SKIPPED
from functrain.errors import ConfigError, DataError, MetricError
from functrain.functional.carry import Carry
from functrain.functional.compiler.trees import split
from functrain.functional.hyper import check_mapping
from functrain.functional.reports import Aux
from functrain.tensors.batches import MicroBatches


def scan(step: Callable[..., tuple[Carry, Mapping[str, Any]]]) -> "Scan":
    """Build `carry, metrics = steps(carry, batches, rates)`, which equals a loop over `step`.

    `step` is from `train_step`, or any function that is called as one is. Each tensor of `batches`
    has the steps along its first dimension, and so has each metric. `rates`, and each value of
    the optional `hyper`, is one number for all steps, or a list or tensor with an entry for each
    step. For a stack, an entry may be a row with a number for each member.

    >>> from functrain import functional
    >>> model, optimizer = torch.nn.Linear(1, 1, bias=False), functional.sgd()
    >>> _ = torch.nn.init.ones_(model.weight)
    >>> steps = scan(functional.train_step(model, lambda model, x: model(x).mean(), optimizer))
    >>> carry = functional.init(model, optimizer, seed=0)
    >>> steps(carry, torch.ones(3, 4, 1), [0.5, 0.25, 0.125])[1]
    {'loss': tensor([1.0000, 0.5000, 0.2500])}
    """
    checks.function("step", step, "a function from (carry, batch, lr) to (carry, metrics)")
    return Scan(step)


@frozen
class Scan:
    step: Callable[..., tuple[Carry, Mapping[str, Any]]]

    def __call__(
        self, carry: Carry, batches: Any, rates: Any, *, hyper: Mapping[str, Any] | None = None
    ) -> tuple[Carry, dict[str, Any]]:
        is_group = isinstance(batches, MicroBatches)
        tensors, structure = split(tuple(batches) if is_group else batches)
        length = _length(tensors)
        if hyper is None:
            hyper = {}
        else:
            check_mapping(hyper)
        for name, values in {"rates": rates, **hyper}.items():
            if _is_series(values) and len(values) != length:
                raise ConfigError(
                    f"{name} must be one number, or have an entry for each of the {length} steps, "
                    f"and it has {len(values)}"
                )
        history = []
        for index in range(length):
            batch: Any = structure.unflatten([tensor[index] for tensor in tensors])
            batch = MicroBatches(batch, batches.fillers) if is_group else batch
            numbers = {name: _entry(values, index) for name, values in hyper.items()}
            options = {"hyper": numbers} if numbers else {}
            carry, metrics = self.step(carry, batch, _entry(rates, index), **options)
            history.append(metrics)
        return carry, _joined(history)


def _is_series(values: Any) -> bool:
    return isinstance(values, list | tuple) or bool(getattr(values, "ndim", 0))


def _entry(values: Any, index: int) -> Any:
    return values[index] if _is_series(values) else values


def _length(tensors: Sequence[Tensor]) -> int:
    lengths = {tensor.shape[0] if tensor.ndim else 0 for tensor in tensors}
    if len(lengths) != 1 or 0 in lengths:
        raise DataError(
            "each tensor of batches must start with the number of steps, which is 1 or more, and "
            f"their shapes are {[tuple(tensor.shape) for tensor in tensors][:8]}. Join a list of "
            "batches with torch.utils.data.default_collate."
        )
    return lengths.pop()


def _joined(history: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for name, last in {name: each for step in history for name, each in step.items()}.items():
        if name == SKIPPED:  # which only the steps that were skipped report
            values = [metrics.get(name, last * 0) for metrics in history]
        elif all(name in metrics for metrics in history):
            values = [metrics[name] for metrics in history]
        else:
            raise MetricError(f"only some of the steps report {name!r}. Report it in every step.")
        joined[name] = _stacked(name, values)
    return joined


def _stacked(name: str, values: Sequence[Any]) -> Any:
    if isinstance(values[0], Count):
        return Count(_stacked(name, [each.value for each in values]), values[0].summed)
    if not isinstance(values[0], Aux):
        return torch.stack([torch.as_tensor(each) for each in values])
    rows, structures = zip(*(split(each, f"the metric {name!r}") for each in values), strict=True)
    if len({(s, *(t.shape for t in row)) for s, row in zip(structures, rows, strict=True)}) > 1:
        raise MetricError(
            f"a scan stacks the tensors of {name!r}, so each step's must have the same shapes, and "
            "the same other values. Make those tensors, or write a loop."
        )
    return structures[0].unflatten(map(torch.stack, zip(*rows, strict=True)))
