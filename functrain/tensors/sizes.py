"""How many samples a batch holds, which is its weight unless `count=` says otherwise.

A list of like things can be read in two ways. `[x, y]` is two *columns*, each with a row for every
sample, and `[image, image]` is two *samples*. A reading holds if all parts of a batch then have
one size. Where that does not settle it, and the weights depend on it, the user is told.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Number
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from functrain.errors import DataError
from functrain.tensors.batches import MicroBatches, fields_of

_ASK = "Pass count=, a function from a batch to the number that its loss is the mean over."


class _Sizes:
    """The size of each part of one batch, under both readings.

    `labels` are the lengths of lists that have no tensor, which may be one for each sample.
    """

    def __init__(self, batch: Any) -> None:
        self.kind = type(batch).__name__
        self.columns = list(_as_columns(batch))
        self.samples: list[int] = []
        self.labels: list[int] = []
        self.is_stated = self.has_texts = False
        # A batch that is a tuple is always one of columns, as in `return images, targets`.
        for part in batch if type(batch) is tuple else (batch,):
            self._read_as_samples(part)

    def _read_as_samples(self, value: Any, *, is_nested: bool = False) -> None:
        if (size := _leading_size(value)) is not None:
            self.samples.append(size)
        elif (size := _stated_size(value)) is not None:
            self.samples.append(size)
            self.is_stated = True
        elif not _is_list_of_like_things(value):
            for part in _parts(value):
                self._read_as_samples(part, is_nested=is_nested or type(value) is list)
        elif list(_as_columns(value)):
            self.samples.append(len(value))
        else:
            self.labels.append(len(value))
            # Numbers, or the lists inside a list, might as well be the tokens of one sample.
            self.has_texts |= not (is_nested or isinstance(value[0], Number | tuple))

    def only_labels(self) -> int:
        if not self.has_texts or len(set(self.labels)) > 1:
            raise DataError(
                f"cannot tell how many samples this {self.kind} holds, as it has no tensor with a "
                f"leading dimension. {_ASK}"
            )
        return self.labels[0]


class SampleCounter:
    """Weighs the batches of one step. What it remembers serves only to warn, and that once."""

    def __init__(self) -> None:
        self._earlier: list[Sequence[int]] = []
        self._has_warned = False

    def __call__(self, group: MicroBatches, *, on_ranks: bool) -> list[Any]:
        """The samples in each batch, and 0 for each filler."""
        real = [_Sizes(batch) for batch in group[: len(group) - group.fillers]]
        sizes, rivals = _choose(real)
        # This rank's earlier batches stand in for those of the others, which it never sees.
        rivals = [*self._earlier, *rivals]
        self._earlier = rivals[:1] if on_ranks else []
        if not self._has_warned and not all(_in_proportion(rivals[0], each) for each in rivals):
            self._has_warned = True
            warnings.warn(
                f"the size of this {type(group[0]).__name__} batch can be read in several ways, "
                "which weigh the batches of an update differently, so the gradient may be wrong. "
                f"It was taken to be {', '.join(map(str, sizes))}. {_ASK}",
                stacklevel=4,
            )
        return [*map(float, sizes), *[0.0] * group.fillers]


def _choose(batches: list[_Sizes]) -> tuple[list[int], Sequence[Sequence[int]]]:
    """The sizes, and a row for each batch. Unless the rows are in proportion, there is doubt."""
    if not any(each.columns or each.samples for each in batches):
        return [each.only_labels() for each in batches], []
    columns = _agreed([each.columns for each in batches])
    samples = _agreed([each.samples for each in batches])
    if samples is None:
        found = [[*each.columns, *each.samples] or [each.only_labels()] for each in batches]
        return (columns, []) if columns else ([each[0] for each in found], found)
    if columns is None:
        return samples, [(0, 1)]  # out of proportion with any batch that is taken for columns
    if columns == samples:
        return samples, []
    if any(each.is_stated for each in batches):  # its loss may be over elements or nodes
        return samples, list(zip(samples, columns, strict=True))
    # The number of columns never changes, so a list whose length does is one of samples.
    if len(set(samples)) > 1 or all({*each.labels} == {samples[0]} for each in batches):
        return samples, []
    return columns, [(1, samples[0])]


def _agreed(batches: list[list[int]]) -> list[int] | None:
    return [sizes[0] for sizes in batches] if all(len({*sizes}) == 1 for sizes in batches) else None


def _in_proportion(one: Sequence[int], other: Sequence[int]) -> bool:
    ours, theirs = sum(one), sum(other)
    return [each * theirs for each in one] == [each * ours for each in other]


def _as_columns(value: Any) -> Iterator[int]:
    """The leading size of each tensor or array."""
    if isinstance(value, PackedSequence):
        value = value.data
    if (size := _leading_size(value)) is not None:
        yield size
    else:
        for part in _parts(value):
            yield from _as_columns(part)


def _leading_size(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return value.size(0) if value.ndim else None  # a nested tensor has no shape
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def _stated_size(value: Any) -> int | None:
    """What packed sequences and graphs say, since their tensors go by elements, nodes or edges."""
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    said = (getattr(value, name, None) for name in ("num_graphs", "batch_size"))
    return next((int(each) for each in said if isinstance(each, Integral)), None)


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.values())
    return list(fields_of(value).values())


def _is_list_of_like_things(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    if not is_list or not value or isinstance(value[0], list):
        return False
    first = _form(value[0])
    return all(_form(each) == first for each in value[1:])


def _form(value: Any) -> Any:
    """What all samples of one dataset have in common."""
    if hasattr(value, "dtype"):
        return value.dtype, getattr(value, "ndim", None)
    if isinstance(value, Mapping):
        return set(value)
    return tuple(map(_form, value)) if isinstance(value, tuple) else type(value)
