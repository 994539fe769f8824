"""Deals an epoch's batches into steps, so that every rank takes the same number of them.

A step takes the next `accumulate * ranks` batches, dealt round like cards. Two ranks therefore
see the batches that one process sees with twice the accumulation. Where the last round falls
short, a rank repeats a batch as a filler, because DDP and FSDP need everyone in every pass.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from functrain.data import fingerprints, parts
from functrain.data.indexed import Indexed
from functrain.data.loading import is_plain
from functrain.data.position import BatchLayout, Start
from functrain.data.source import Source, Steps, is_sequence
from functrain.data.streams import Stream
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, DataError
from functrain.tensors.batches import MicroBatches
from functrain.tensors.rng import derive_seed

_IF_SPLIT = "If each rank has its own part of the data, pass sharded=True."


def _deal(
    items: Iterator[Any], sizes: Iterable[int], rank: int, ranks: int, short: deque[bool]
) -> Steps:
    """`short` gets, for each step of several ranks, whether any of them has a filler."""
    for size in sizes:
        if not (everyone := list(itertools.islice(items, size * ranks))):
            return
        if ranks == 1:
            yield everyone, 0
            continue
        mine = everyone[rank::ranks]
        fillers = -(-len(everyone) // ranks) - len(mine)
        short.append(len(everyone) % ranks > 0)
        yield mine + everyone[:fillers], fillers


class Dealer:
    """`split` says that each rank's loader has only its own part of the data already.

    `is_repeated` is for evaluation, where every pass is the same. Every rank must make one.
    """

    def __init__(
        self,
        loader: Any,
        ranks: Ranks,
        *,
        split: bool,
        is_repeated: bool = False,
        trusts_state: bool = False,
    ) -> None:
        _check(loader, ranks)
        self._ranks = ranks
        self.source: Source
        if is_plain(loader) and not isinstance(loader.dataset, IterableDataset):
            self.source = Indexed(loader, is_repeated=is_repeated)
        elif is_sequence(loader) and not isinstance(loader, DataLoader | IterableDataset):
            self.source = Source(loader)
        else:
            self.source = Stream(loader, trusts_state=trusts_state)
        self.is_split = split or self.source.splitter is not None
        self.source.stream = ranks.rank if self.is_split else 0
        self._divider = None if split else getattr(self.source, "divider", None)
        if isinstance(self.source, Indexed):
            self.source.divider = self._divider
        #: How many ranks take their batches from the order that a position counts in.
        self.width = (
            self._divider.num_replicas if self._divider else 1 if self.is_split else ranks.size
        )
        self.is_shared = bool(self._divider) or not self.is_split
        #: Whether any rank has a filler in the step that was dealt last.
        self.is_short = False
        self._lengths = ranks.gather(_length(loader))
        self._may_be_uneven = ranks.size > 1 and (split or len(set(self._lengths)) > 1)
        self._must_agree = not self.is_split and ranks.size > 1
        if self._must_agree and self._may_be_uneven:
            raise DataError(
                f"the ranks' loaders have different lengths, {self._lengths[:16]}, so their "
                f"batches cannot be dealt out. {_IF_SPLIT}"
            )

    def extent(self) -> tuple[int | None, str]:
        """Which samples the data has, as far as that shows without loading any."""
        return self.source.length(), fingerprints.subsets(parts.dataset_of(self.source.loader))

    def layout(self) -> BatchLayout:
        source, ranks, (length, subsets) = self.source, self._ranks, self.extent()
        return BatchLayout(
            type(source).__name__,
            source.seed,
            length,
            source.batch_size,
            source.workers,
            ranks.size,
            self.width,
            self.is_split,
            self.is_shared,
            subsets,
            self._lengths[ranks.rank],
        )

    def check_same_data(self) -> None:
        """On every rank, once the source has its seed. Streams are compared as they are read."""
        if not self._must_agree:
            return
        source, ranks = self.source, self._ranks
        order, content = ranks.all_do(
            lambda: (
                (self.extent(), source.first_indices()),
                fingerprints.content(source.loader),
            )
        )
        first_order, first_content = ranks.on_main(lambda: (order, content))
        is_other = fingerprints.has_other_content(first_content, content, source.loader)
        if ranks.any(is_other or order != first_order):
            raise self._other_data()

    def _other_data(self) -> DataError:
        return DataError(
            "the ranks' loaders give different batches. Dealt out as if they were the same, each "
            f"rank would use only 1 in {self._ranks.size} of its own. {_IF_SPLIT} Otherwise give "
            "all ranks the same seed, split and order."
        )

    def steps(self, accumulate: int) -> int | None:
        """The steps in an epoch, if the loader has a length."""
        if None in self._lengths:
            return None
        longest = max(length or 0 for length in self._lengths)
        return -(-longest // (accumulate * (1 if self.is_split else self._ranks.size)))

    @property
    def will_fall_short(self) -> bool:
        """Whether it is known that an epoch ends with fillers."""
        if None in self._lengths:
            return False
        if self.is_split:
            return len(set(self._lengths)) > 1
        return (self._lengths[0] or 0) % self._ranks.size > 0

    def groups(self, start: Start, sizes: Iterable[int]) -> Iterator[MicroBatches]:
        """This rank's batches for each step from `start`. `sizes` are the steps' `accumulate`."""
        place = (0, 1) if self.is_split else (self._ranks.rank, self._ranks.size)
        if self._divider and start.is_redealt:
            place = self._divider.rank, self._divider.num_replicas
        items, short = self.source.items(start), deque[bool]()
        if self._must_agree and isinstance(self.source, Stream):
            items = self._compared(items)
        seed = derive_seed(self.source.seed, start.epoch, "workers", self._ranks.rank)
        groups = self.source.load(_deal(items, sizes, *place, short), seed)
        if self._may_be_uneven:
            return self._evened(groups, start.epoch)
        return groups if place[1] == 1 else self._noted(groups, short)

    def recall(
        self, start: Start, size: int, rank: int, layout: BatchLayout
    ) -> tuple[MicroBatches, list[Any]] | None:
        """One step's batches and jobs, as that rank had them under `layout`, with no collective."""
        source = self.source
        source.seed, source.stream = layout.seed, rank if layout.is_split else 0
        is_dealt = not layout.is_split or (self._divider is not None and start.is_redealt)
        place = (rank, layout.width) if is_dealt else (0, 1)
        if not (step := next(iter(_deal(source.items(start), [size], *place, deque())), None)):
            return None
        seed = derive_seed(source.seed, start.epoch, "workers", rank)
        return next(source.load([step], seed)), step[0]

    def _compared(self, items: Iterator[Any]) -> Iterator[Any]:
        """Every rank reads all of a stream, so all have the same first batch, or none."""
        first = list(itertools.islice(items, 1))
        mine = fingerprints.sketch([len(first), first])
        if self._ranks.any(fingerprints.differ(self._ranks.on_main(lambda: mine), mine)):
            raise self._other_data()
        yield from first
        yield from items

    def _noted(self, groups: Iterator[MicroBatches], short: deque[bool]) -> Iterator[MicroBatches]:
        for group in groups:
            self.is_short = short.popleft()
            yield group

    def _evened(self, groups: Iterator[MicroBatches], epoch: int) -> Iterator[MicroBatches]:
        """Where ranks may run out at different times, they agree on each step's size."""
        spare: tuple[Any, ...] = ()
        while True:
            group = next(groups, None)
            mine = () if group is None else group[: len(group) - group.fillers]
            most, fewest = self._ranks.combine((len(group or ()), len(mine)), _most_and_fewest)
            if not most:
                return
            if not self.source.can_start:
                spare = mine[:1] or spare
            if len(mine) < most and not spare:
                spare = self._first_batch(epoch)
            self.is_short = fewest < most
            yield MicroBatches(mine + spare * (most - len(mine)), most - len(mine))

    def _first_batch(self, epoch: int) -> tuple[Any, ...]:
        """A filler for a rank that has run out, the same whether or not the run was stopped."""
        with self.source.on_trial() as apart:
            steps = _deal(apart.items(Start(epoch)), [1], 0, 1, deque())
            if group := next(apart.load(steps, derive_seed(apart.seed, epoch, "workers", 0)), None):
                return tuple(group)
        raise DataError(f"rank {self._ranks.rank} has no data at all. Give it some.")


def _most_and_fewest(left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
    return max(left[0], right[0]), min(left[1], right[1])


def _length(loader: Any) -> int | None:
    with suppress(TypeError):
        return len(loader)
    return None


def _check(loader: Any, ranks: Ranks) -> None:
    is_dataset = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    is_iterable = isinstance(loader, Iterable) or is_sequence(loader)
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
