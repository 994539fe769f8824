"""Deals an epoch's batches into steps, so that every rank takes the same number of them.

Step `t` covers batches `t * accumulate * ranks` onward, dealt round like cards. Two ranks therefore
see the batches that one process sees with twice the accumulation. Where the last round falls
short, a rank repeats a batch as a filler, because DDP and FSDP need everyone in every pass.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from torch.utils.data import Dataset, IterableDataset

from functrain.data import loading
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, DataError
from functrain.tensors.batches import MicroBatches
from functrain.tensors.random_streams import Seeded, derive_seed, nth_seed

T = TypeVar("T")


def _deal(items: Iterable[T], size: int, rank: int, ranks: int) -> Iterator[tuple[list[T], int]]:
    """For each step, this rank's items and how many of them are fillers."""
    remaining = iter(items)
    while everyone := list(itertools.islice(remaining, size * ranks)):
        mine = everyone[rank::ranks]
        fillers = -(-len(everyone) // ranks) - len(mine)
        yield mine + everyone[:fillers], fillers


def _load(
    loader: loading.IndexedLoader, steps: Iterable[tuple[list[loading.Job], int]]
) -> Iterator[MicroBatches]:
    if not loader.has_workers:
        for jobs, fillers in steps:
            yield MicroBatches(map(loader.load_here, jobs), fillers)
        return
    shapes: deque[tuple[int, int]] = deque()  # workers run ahead of the steps

    def all_jobs() -> Iterator[loading.Job]:
        for jobs, fillers in steps:
            shapes.append((len(jobs), fillers))
            yield from jobs

    batches = loader.load_in_workers(all_jobs())
    for first in batches:
        size, fillers = shapes.popleft()
        yield MicroBatches((first, *itertools.islice(batches, size - 1)), fillers)


class Dealer:
    """`split` says that each rank's loader has only its own part of the data already."""

    def __init__(self, loader: Any, accumulate: int, ranks: Ranks, *, split: bool) -> None:
        is_dataset = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
        is_iterable = isinstance(loader, Iterable) or loading.is_sequence(loader)
        if is_dataset or not is_iterable or isinstance(loader, str | bytes | Mapping):
            raise ConfigError(
                f"expected a DataLoader, or a list or iterable of batches, got a "
                f"{type(loader).__name__}. Wrap a dataset in a DataLoader."
            )
        if ranks.size > 1 and type(loader).__module__.startswith("accelerate."):
            raise DataError(
                "this loader was prepared by Accelerate, which splits and pads it, so samples "
                "would be lost or counted twice. Pass the plain DataLoader."
            )
        self._loader, self._accumulate, self._ranks = loader, accumulate, ranks
        self._indexed = loading.IndexedLoader(loader) if loading.is_indexed(loader) else None
        has_sampler = loading.distributed_sampler(loader) is not None
        self._place = (0, 1) if split or has_sampler else (ranks.rank, ranks.size)
        self._stream = ranks.rank if split or has_sampler else 0
        # A DistributedSampler pads, so its parts are equal. Others may run out at different times.
        self._may_be_uneven = split and ranks.size > 1

    def steps(self) -> int | None:
        """The steps in an epoch, if the loader has a length."""
        try:
            lengths = [len(self._loader)]
        except TypeError:
            return None
        if self._may_be_uneven:
            lengths = self._ranks.gather(lengths[0])
        return -(-max(lengths) // (self._accumulate * self._place[1]))

    def groups(self, seed: int, first_step: int = 0) -> Iterator[MicroBatches]:
        """This rank's batches for each step of the epoch that `seed` stands for."""
        if not self._may_be_uneven:
            return self._groups(seed, first_step)
        return self._evened(self._groups(seed, first_step), seed)

    def _groups(self, seed: int, first_step: int) -> Iterator[MicroBatches]:
        def my_steps(items: Iterable[T]) -> Iterator[tuple[list[T], int]]:
            return itertools.islice(_deal(items, self._accumulate, *self._place), first_step, None)

        first_seed = derive_seed(seed, self._stream)
        if self._indexed is not None:
            order = loading.index_batches(self._loader, seed)
            jobs = zip(map(partial(nth_seed, first_seed), itertools.count()), order, strict=False)
            yield from _load(self._indexed, my_steps(jobs))
        elif type(self._loader) in (list, tuple):
            yield from itertools.starmap(MicroBatches, my_steps(self._loader))
        elif loading.is_sequence(self._loader):
            seeded = Seeded()
            for positions, fillers in my_steps(range(len(self._loader))):
                batches = []
                for position in positions:
                    with seeded(nth_seed(first_seed, position)):
                        batches.append(self._loader[position])
                yield MicroBatches(batches, fillers)
        else:
            streamed = loading.streamed_batches(self._loader, seed, self._stream)
            yield from itertools.starmap(MicroBatches, my_steps(streamed))

    def _evened(self, groups: Iterator[MicroBatches], seed: int) -> Iterator[MicroBatches]:
        spare: tuple[Any, ...] = ()
        while True:
            mine = tuple(next(groups, ()))
            most = max(self._ranks.gather(len(mine)))
            if not most:
                return
            if len(mine) < most and not spare:
                spare = tuple(next(self._groups(seed, 0), ()))[:1]
                if not spare:
                    raise DataError(f"rank {self._ranks.rank} has no data at all. Give it some.")
            yield MicroBatches(mine + spare * (most - len(mine)), most - len(mine))
