"""One pass over a host's loader, with a record of all that is needed to repeat it."""

import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from functrain.data import fingerprints, parts
from functrain.distributed import progress
from functrain.integrations._hosts import overridden
from functrain.serialization import tree
from functrain.tensors import rng
from functrain.tensors.digests import digest
from functrain.tensors.torch_private import version_of

CPU_STREAMS = ("torch", "numpy", "python")
_END = object()


def samples_indices(loader: Any) -> bool:
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)


def workers_of(loader: Any) -> int:
    return loader.num_workers if isinstance(loader, DataLoader) else 0


def workers_draw(loader: Any) -> bool:
    """Whether loading a batch takes random numbers. A worker of its own loads one to find out."""
    is_read_once = any(isinstance(each, Iterator) for each in parts.samplers(loader))
    if is_read_once or parts.generators_of(loader):
        return True
    trial, probe = copy(loader), _Probe(loader)
    changes = {"num_workers": 1, "persistent_workers": False, "pin_memory": False}
    vars(trial).update(changes, worker_init_fn=probe.begin, collate_fn=probe.has_drawn)
    return bool(next(iter(trial), False))


class _Probe:
    def __init__(self, loader: Any) -> None:
        self._initialise, self._collate = loader.worker_init_fn, loader.collate_fn

    def begin(self, worker: int) -> None:
        if self._initialise is not None:
            self._initialise(worker)
        self._streams = _cpu_streams()
        self._has_generators = bool(parts.generators(get_worker_info().dataset))  # type: ignore[union-attr]

    def has_drawn(self, samples: Any) -> bool:
        self._collate(samples)
        return self._has_generators or not tree.is_same(self._streams, _cpu_streams())


def _cpu_streams() -> tuple[Any, ...]:
    """A forked worker must not touch a device."""
    return torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()


class Draws:
    """What a pass takes from the global random streams. `record` may be that of an earlier one."""

    def __init__(self, record: Mapping[str, Any] | None = None) -> None:
        self.record = dict(record or {})

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Within the block the streams are as they were then. Only those that move are noted."""
        if name in self.record:
            rng.restore(rng.capture() | self.record[name])
            yield
            return
        before = rng.capture()
        yield
        self.record[name] = {key: before[key] for key in _moved(before)}

    def apart(self, items: Iterator[Any]) -> Iterator[Any]:
        """All but the first draw from streams of their own, which training cannot move."""
        before, item = rng.capture(), next(items, _END)
        # Ranks that agree on the streams that it uses must agree on this.
        used = {key: rng.capture()[key] for key in _moved(before) or ["torch"]}
        seed = self.record.setdefault(
            "seed", rng.derive_seed(digest(used), self.record.get("number"))
        )
        for number in count():
            if item is _END:
                return
            yield item
            with rng.Seeded(rng.nth_seed(seed, number)):
                item = next(items, _END)


def _moved(before: Mapping[str, Any]) -> list[str]:
    now = rng.capture()
    return [key for key in CPU_STREAMS if not tree.is_same(before[key], now[key])]


class Indices:
    """Stands between a `DataLoader` and its sampler. Persistent workers keep it for all passes."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self.sampler = getattr(loader, self._name)
        # torch's draw all that they need at once.
        self._may_draw_later = any(
            not type(each).__module__.startswith("torch.") for each in parts.samplers(loader)
        )
        self._draws, self._to_skip = Draws(), 0
        self._source: Iterator[Any] | None = None
        #: For each batch that the loader has asked for and not given: a digest of all so far.
        self.marks: deque[int] = deque()
        self.mark = 0

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        source = iter(self.sampler)
        self._source = self._draws.apart(source) if self._may_draw_later else source
        self.marks.clear()
        self.mark = 0
        return self._noting(self._source)

    def _noting(self, source: Iterator[Any]) -> Iterator[Any]:
        self.skip()
        for each in source:
            self._note(each)
            self.marks.append(self.mark)
            yield each

    def _note(self, indices: Any) -> None:
        is_usual = type(indices) is list and set(map(type, indices)) == {int}
        # Python hashes whole numbers alike in every process, and faster than anything else.
        self.mark = hash(
            (self.mark, *indices) if is_usual else (self.mark, int(digest(indices), 16))
        )

    @property
    def is_in_use(self) -> bool:
        """Not if persistent workers were started before the run."""
        return self._source is not None

    @contextmanager
    def tapping(self, draws: Draws, to_skip: int) -> Iterator[None]:
        """Around the making of the loader's iterator."""
        self._draws, self._to_skip, self._source, self.skipped = draws, to_skip, None, 0
        with overridden(self._loader, {self._name: self}):
            yield

    def skip(self) -> None:
        to_skip, self._to_skip = self._to_skip, 0
        for each in islice(self._source or (), to_skip):
            self._note(each)
            progress.tick()
        if to_skip:
            self.skipped = self.mark


class Pass:
    """The loader's iterator. With `indices`, so many batches are `skipped` and never loaded."""

    def __init__(
        self, loader: Any, indices: Indices | None, draws: Draws, skipped: int = 0
    ) -> None:
        self.draws, self.taken, self.is_over = draws, 0, False
        self.first: Any = None
        self._last: deque[Any] = deque(maxlen=2)
        with (
            draws.phase("iterator"),
            indices.tapping(draws, skipped) if indices is not None else nullcontext(),
        ):
            self._batches = iter(loader)
        self._indices = indices if indices is not None and indices.is_in_use else None
        if self._indices is None and not (workers_of(loader) or type(loader) in (list, tuple)):
            self._batches = draws.apart(self._batches)
        if self._indices is not None and skipped:
            with draws.phase("first batch"):
                self._indices.skip()
            self.taken = skipped
            self._last.append(self._indices.skipped)

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if self.taken:
            batch = next(self._batches, _END)
        else:
            with self.draws.phase("first batch"):
                batch = next(self._batches, _END)
        if batch is _END:
            self.is_over = True
            raise StopIteration
        if self._indices is not None:
            self._last.append(self._indices.marks.popleft())
        else:
            self._last.append(_Batch(batch))
            self.first = self.first if self.taken else self._last[-1].sketch()
        self.taken += 1
        return batch

    def close(self) -> None:
        """Its workers end now. Left to the garbage collector, each would take seconds."""
        self._batches = iter(())

    def mark(self, ahead: int = 0) -> Any:
        """Stands for the batches so far, but for those that the host has read `ahead`."""
        if len(self._last) <= ahead:
            return None
        last = self._last[-1 - ahead]
        return last.sketch() if isinstance(last, _Batch) else last


def marks_differ(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return fingerprints.differ(one, other)
    return type(one) is type(other) and bool(one != other)


class _Batch:
    """A sketch takes too long for every step, so it is made if a checkpoint needs it."""

    def __init__(self, batch: Any) -> None:
        self._leaves = [(e, _version(e)) for e in islice(_leaves(batch), _MOST_LEAVES)]

    def sketch(self) -> list[Any]:
        """With None for each part that the step has changed in place."""
        return [
            part if _version(leaf) == version else None
            for leaf, version in self._leaves
            for part in fingerprints.sketch(leaf)
        ]


_MOST_LEAVES = 32


def _version(leaf: Any) -> int | None:
    return version_of(leaf) if torch.is_tensor(leaf) and not leaf.is_inference() else None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        items: Sequence[Any] = (
            [value[k] for k in sorted(value, key=str)] if isinstance(value, Mapping) else value
        )
        for each in items:
            yield from _leaves(each)
    else:
        yield value
