"""What the batches of an update weigh, where `count=` is no function.

A loss is a mean over something: samples, tokens, pixels or the labels that are not masked. Batches
are weighed by their samples only if all of those are in the same proportion in every batch of the
update, on every rank. Then it cannot matter which was meant. Otherwise the step asks.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from functrain.core import checks
from functrain.distributed.ranks import Ranks
from functrain.errors import DataError
from functrain.tensors.batches import MicroBatches, fields_of

Counting: TypeAlias = Callable[[Any], Any] | Literal["samples"] | None

_FUNCTION = "a function from a batch to the number that its loss is the mean over"
_IGNORED = -100  # the label that torch's losses leave out
_WITH_IGNORED = {torch.int64, torch.int32, np.dtype("int64"), np.dtype("int32")}


class Form(NamedTuple):
    """All that a batch's weight may depend on.

    `samples` has two readings, as `[x, y]` is two columns and `[image, image]` two samples. One
    holds if all parts then agree. `amounts` are what a loss might be the mean over, by their
    description, or None if they cannot be seen.
    """

    samples: tuple[int | None, int | None]
    amounts: tuple[tuple[str, int], ...] | None


def counting_function(count: Counting) -> Callable[[Any], Any] | None:
    """Checks a step's `count=`."""
    if count is None or (isinstance(count, str) and count == "samples"):
        return None
    checks.function("count", count, f'{_FUNCTION}, or "samples"')
    return count


class SampleCounter:
    """Weighs the batches of each update. `is_meant` says that the loss is a mean over samples."""

    def __init__(self, *, is_meant: bool) -> None:
        self._is_meant, self._updates = is_meant, 0
        #: Whether this update may wait for the device, as the 1st, 2nd, 4th, 8th and so on may.
        self.looks_closely = False

    def __call__(self, group: MicroBatches, ranks: Ranks) -> tuple[list[Any], float]:
        """Each batch's weight, which is 0 for a filler, and the total over the ranks."""
        self._updates += 1
        self.looks_closely = not self._is_meant and self._updates.bit_count() == 1
        mine = [self._form(batch) for batch in group[: len(group) - group.fillers]]
        forms: Counter[Form] = ranks.combine(Counter(mine), operator.add)
        weights = weigh(forms, is_meant=self._is_meant)
        total = sum(weights[form] * number for form, number in forms.items())
        return [float(weights[form]) for form in mine] + [0.0] * group.fillers, float(total)

    def _form(self, batch: Any) -> Form:
        amounts = None if self._is_meant else _amounts(batch, self.looks_closely)
        return Form(_samples(batch), amounts)


def weigh(forms: Counter[Form], *, is_meant: bool) -> dict[Form, int]:
    """The weight of each form among the real batches of one update."""
    if forms.total() < 2:  # a lone batch is its own mean
        return dict.fromkeys(forms, 1)
    readings = [{form: form.samples[n] for form in forms} for n in (0, 1)]
    possible: list[Any] = [each for each in readings if None not in each.values()]
    if is_meant:
        if not possible:
            raise DataError(
                'count="samples" cannot tell how many samples a batch holds, as its tensors do not '
                f"have one leading size. Pass as count= {_FUNCTION}."
            )
        # The number of columns never changes, so a list whose length does is one of samples.
        varying = [each for each in possible if len({*each.values()}) > 1]
        return dict((varying or possible)[0])
    if any(form.amounts is None for form in forms):
        raise _ask("what they hold cannot be seen")
    if len(forms) == 1:
        return dict(possible[-1]) if possible else dict.fromkeys(forms, 1)
    doubt = "their tensors do not have one leading size"
    for reading in possible:
        if (found := _out_of_proportion(reading)) is None:
            return dict(reading)
        doubt = found
    raise _ask(doubt)


def _out_of_proportion(samples: Mapping[Form, int]) -> str | None:
    (first, size), *others = sorted(samples.items(), key=lambda item: (-item[1], repr(item[0])))
    ours = dict(first.amounts or ())
    for form, their_size in others:
        theirs = dict(form.amounts or ())
        for name in {**ours, **theirs}:
            one, other = ours.get(name, 0), theirs.get(name, 0)
            if one * their_size != other * size:
                return _two_batches(size, their_size, f"{one} and {other} {name}")
    return None


def check_divisors(batches: Collection[tuple[float, Sequence[float]]]) -> None:
    """Each real batch's weight, with what the terms of its loss were seen to be divided by.

    A term that is the same in all batches, such as a penalty on the weights, is not about them.
    """
    if len({len(divisors) for _, divisors in batches}) != 1:
        return
    (size, ours), *others = sorted(batches, reverse=True)
    for term, one in enumerate(ours):
        theirs = [(their_size, divisors[term]) for their_size, divisors in others]
        if any(not math.isclose(one, other, rel_tol=1e-3) for _, other in theirs):
            for their_size, other in theirs:
                if not math.isclose(one * their_size, other * size, rel_tol=1e-3):
                    what = f"losses that are divided by {one:g} and {other:g}"
                    raise _ask(_two_batches(size, their_size, what))


def _two_batches(one: float, other: float, what: str) -> str:
    return f"two with {one:g} and {other:g} samples have {what}"


def _ask(doubt: str) -> DataError:
    return DataError(
        f"the step cannot tell what the batches of an update weigh: {doubt}. If the loss is a mean "
        f'over samples, along the first dimension, pass count="samples". Otherwise pass as count= '
        f'{_FUNCTION}, such as lambda batch: (batch["labels"] != -100).sum().'
    )


def _amounts(batch: Any, looks_closely: bool) -> tuple[tuple[str, int], ...] | None:
    found: dict[str, int] = {}

    def add(what: str, number: Any) -> None:
        found[what] = found.get(what, 0) + int(number)

    for name, leaf in _leaves(batch, ""):
        if (size := _leading_size(leaf)) is None:
            if _stated_size(leaf) is not None:
                return None  # its loss may be over graphs, nodes or edges
            continue
        dtype, ndim = getattr(leaf, "dtype", None), leaf.ndim
        where = f"in {name or 'the batch'} ({ndim}-d {str(dtype).removeprefix('torch.')})"
        add(f"rows {where}", size)
        elements = leaf.numel() if isinstance(leaf, Tensor) else math.prod(leaf.shape)
        add(f"elements {where}", elements)
        if _can_read(leaf, looks_closely):
            if "mask" in name.lower() or (ndim > 1 and dtype in (torch.bool, np.bool_)):
                add(f"elements that are not 0 {where}", (leaf != 0).sum())
            elif dtype in _WITH_IGNORED:
                add(f"elements that are not {_IGNORED} {where}", (leaf != _IGNORED).sum())
    return tuple(sorted(found.items())) or None


def _can_read(leaf: Any, may_wait: bool) -> bool:
    if type(leaf) is not Tensor:
        return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
    is_dense = leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_meta)
    return is_dense and (leaf.is_cpu or may_wait)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each with the last key on the way to it."""
    if isinstance(value, PackedSequence):
        yield name, value.data
    elif isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list | tuple):
        names = map(repr, value._fields) if hasattr(value, "_fields") else itertools.repeat(name)
        for item, its_name in zip(value, names, strict=False):
            if not isinstance(item, str | int | float):
                yield from _leaves(item, its_name)
    elif named := value if isinstance(value, Mapping) else fields_of(value):
        for key, item in named.items():
            yield from _leaves(item, repr(key))
    else:
        yield name, value


def _samples(batch: Any) -> tuple[int | None, int | None]:
    """With its lists read as samples, and as columns."""
    # A batch that is a tuple is always one of columns, as in `return images, targets`.
    parts = batch if type(batch) is tuple else (batch,)
    found = [each for part in parts for each in _listed_sizes(part)]
    if stated := {size for size, kind in found if kind == "stated"}:
        return _agreed(stated), None
    listed = {size for size, kind in found if kind == "arrays"} or {size for size, _ in found}
    columns = {_leading_size(leaf) for _, leaf in _leaves(batch, "")} - {None}
    return _agreed(listed), _agreed(columns)


def _listed_sizes(value: Any) -> Iterator[tuple[int, str]]:
    if (size := _leading_size(value)) is not None:
        yield size, "arrays"
    elif (size := _stated_size(value)) is not None:
        yield size, "stated"
    elif not _is_list_of_like_things(value):
        named = value if isinstance(value, Mapping) else fields_of(value)
        for part in value if isinstance(value, list | tuple) else named.values():
            yield from _listed_sizes(part)
    elif any(_leading_size(leaf) is not None for _, leaf in _leaves(value[0], "")):
        yield len(value), "arrays"
    elif isinstance(value[0], str):
        yield len(value), "texts"


def _agreed(sizes: set[Any]) -> int | None:
    return next(iter(sizes)) if len(sizes) == 1 else None


def _leading_size(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return value.size(0) if value.ndim else None  # a nested tensor has no shape
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape and hasattr(value, "ndim") else None


def _stated_size(value: Any) -> int | None:
    """What packed sequences and graphs say, since their tensors go by elements, nodes or edges."""
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    said = (getattr(value, name, None) for name in ("num_graphs", "batch_size"))
    return next((int(each) for each in said if isinstance(each, Integral)), None)


def _is_list_of_like_things(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    if not is_list or not value or isinstance(value[0], list):
        return False
    first = _kind(value[0])
    return all(_kind(each) == first for each in value[1:])


def _kind(value: Any) -> Any:
    """What all samples of one dataset have in common."""
    if hasattr(value, "dtype"):
        return value.dtype, getattr(value, "ndim", None)
    if isinstance(value, Mapping):
        return set(value)
    return tuple(map(_kind, value)) if isinstance(value, tuple) else type(value)
