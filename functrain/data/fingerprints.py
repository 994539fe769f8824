"""Tells whether data is the same as another process had, on this machine or another."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from attrs import frozen
from torch.utils.data import IterableDataset, Subset

from functrain.data import memory, parts
from functrain.data.loading import WorkerSetup, rebuilt, unchanged
from functrain.tensors.batches import fields_of
from functrain.tensors.digests import digest
from functrain.tensors.rng import Seeded

#: For each part of a sample: a digest, and for floats a tolerance and sums. None if it varies.
Sketch = Sequence[Sequence[Any] | None]

_MOST_PARTS, _MOST_VALUES = 32, 1 << 16
_SAMPLES, _LOADS, _LOADS_IN_DOUBT = 4, 3, 12
_TOLERANCE = 1e-4  # two processors may round a resized image differently


def sketch(value: Any) -> list[Any]:
    found = [_of_part(each) for each in _parts(value)]
    return found[:_MOST_PARTS]


def differ(one: Sketch, other: Sketch) -> bool:
    if len(one) != len(other):
        return bool(one and other)
    return any(
        ours[0] != theirs[0] or not _are_close(ours[1:], theirs[1:])
        for ours, theirs in zip(one, other, strict=True)
        if ours is not None and theirs is not None
    )


def _are_close(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    pairs = zip(ours[1:], theirs[1:], strict=False)
    return all(abs(one - other) <= max(ours[0], theirs[0]) for one, other in pairs)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from _parts([value[key] for key in sorted(value, key=str)])
    elif named := fields_of(value):
        yield from _parts(named)
    elif not isinstance(value, list | tuple):
        yield value
    elif len(value) > _MOST_PARTS and all(type(each) in (int, str) for each in value):
        yield list(map(_without_folder, value))
    else:
        for item in value[:_MOST_PARTS]:
            yield from _parts(item)


def _without_folder(value: Any) -> Any:
    """A cluster may give each job its own copy of the files."""
    is_path = isinstance(value, str) and value.startswith(os.sep) and "\n" not in value
    return value.rpartition(os.sep)[2] if is_path else value


def _of_part(part: Any) -> list[Any]:
    if type(part) is torch.Tensor and part.is_floating_point():
        if part.layout != torch.strided or part.is_nested or part.is_meta:
            return [digest(part)]
        values = _some(part.detach().flatten()).cpu().double().numpy()
        precision = torch.finfo(part.dtype).eps
    elif isinstance(part, float | np.floating | np.ndarray) and np.result_type(part).kind == "f":
        values = _some(np.ravel(part)).astype(np.float64)
        precision = float(np.finfo(np.result_type(part)).eps)
    else:
        return [digest(_without_folder(part))]
    # Infinities and NaN are compared by their places.
    is_finite, angles = np.abs(values) < 1e30, np.arange(len(values))
    values = np.where(is_finite, values, 0)
    sums = np.linalg.norm(values), values @ np.cos(angles), values @ np.sin(angles)
    tolerance = max(_TOLERANCE, 2 * precision) * sums[0]
    return [digest([tuple(np.shape(part)), is_finite]), *map(float, (tolerance, *sums))]


def _some(values: Any) -> Any:
    return values[:: 1 + len(values) // _MOST_VALUES]


def subsets(dataset: Any) -> str:
    """Stands for the indices of each `Subset`, as `random_split` makes them."""
    found = [each.indices for each in parts.nested(dataset) if isinstance(each, Subset)]
    return digest([np.asarray(_some(_as_sliceable(each))) for each in found]) if found else ""


def _as_sliceable(indices: Any) -> Any:
    if isinstance(indices, torch.Tensor):
        return indices.cpu().long().numpy()
    return indices if isinstance(indices, list | tuple | range | np.ndarray) else list(indices)


def content(loader: Any, *, is_in_doubt: bool = False) -> dict[str, Any] | None:
    """A few samples, in those parts that come out the same each time. None if none can be loaded.

    Only under equal "conditions" can two be compared.
    """
    dataset = parts.dataset_of(loader)
    if not _can_load_from(dataset):
        return None
    inside = parts.nested(dataset)
    if any(map(memory.holds_iterator, inside)):  # loading would use samples up
        return None
    in_worker = dataset is not loader and loader.num_workers > 0
    samples = _Samples(dataset, _LOADS_IN_DOUBT if is_in_doubt else _LOADS)
    if in_worker:  # where the loader would, since a dataset may not be fit to open in this process
        setup, apart = WorkerSetup(dataset, loader.worker_init_fn), torch.Generator()
        options = {"num_workers": 1, "pin_memory": False, "collate_fn": unchanged, "timeout": 0}
        once = {"batch_size": None, "sampler": [0], "generator": apart, "worker_init_fn": setup}
        (found,) = rebuilt(loader, samples, **options, **once)
    else:
        found = samples[0]
    attributes = (item for each in inside for item in getattr(each, "__dict__", {}).items())
    epochs = [value for name, value in attributes if "epoch" in name and type(value) is int]
    return found and {"samples": found, "conditions": [in_worker, *epochs]}


def has_other_content(then: Mapping[str, Any] | None, now: Any, loader: Any) -> bool:
    """`now` is the loader's `content`. Augmentation that no seed reaches may be rare."""

    def is_other(now: Any) -> bool:
        if not then or not now or then["conditions"] != now["conditions"]:
            return False
        return any(map(differ, then["samples"], now["samples"]))

    return is_other(now) and is_other(content(loader, is_in_doubt=True))


class Built:
    """A loader as its feed was made, since only that can be compared with another process's.

    A loop may change its dataset as it goes, for example the size of its images.
    """

    def __init__(self, loader: Any, extent: object) -> None:
        self._loader, self._extent = loader, extent
        self._parts = self._parts_now()
        #: Loading samples is left until a run needs it.
        self.content: dict[str, Any] | None = None

    def _parts_now(self) -> list[Any]:
        if not _can_load_from(dataset := parts.dataset_of(self._loader)):
            return []
        ends = [*dataset[:1], *dataset[-1:]] if type(dataset) is list else []
        inside = parts.held(dataset, *parts.samplers(self._loader))
        return ends + [each for part in inside for each in parts.contents(part)]

    def has_grown(self, extent: object) -> bool:
        return extent != self._extent

    def is_intact(self) -> bool:
        """Whether nothing in its dataset or its samplers has been replaced."""
        now = self._parts_now()
        return len(now) == len(self._parts) and all(map(operator.is_, now, self._parts))

    def look_at_content(self) -> None:
        if self.content is None and self.is_intact():
            self.content = content(self._loader)


def _can_load_from(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)


@frozen
class _Samples:
    """As a dataset, its one item is the sketches of a few samples of another."""

    dataset: Any
    loads: int

    def __getitem__(self, _: int) -> list[Any] | None:
        generators, before = parts.generators(self.dataset), memory.Attributes([self.dataset])
        try:
            with memory.restored(generators):
                last, found = len(self.dataset) - 1, []
                for index in sorted({last * n // (_SAMPLES - 1) for n in range(_SAMPLES)}):
                    loads = [self._load(index, generators) for _ in range(self.loads)]
                    found.append(_repeated(loads))
                    if not any(found[-1]):  # it may give the next sample, whatever the index
                        before.reset()
                        return None
        except Exception:  # its keys need not be numbers, and training will meet any real error
            return None
        varying = {n for each in found for n, part in enumerate(each) if part is None}
        return [[None if n in varying else part for n, part in enumerate(e)] for e in found]

    def _load(self, index: int, generators: Sequence[Any]) -> list[Any]:
        with Seeded(0):
            memory.reseed(generators, 0)
            return sketch(self.dataset[index])


def _repeated(loads: Sequence[Sketch]) -> list[Any]:
    if len({len(each) for each in loads}) > 1:
        return []
    return [
        None if any(differ([first], [other]) for other in others) else first
        for first, *others in zip(*loads, strict=True)
    ]
