"""Deals an epoch's batches into steps, so that every rank takes the same number of them.

A step takes the next `accumulate * ranks` batches, dealt round like cards. Two ranks therefore
see the batches that one process sees with twice the accumulation. Where the last round falls
short, a rank repeats a batch as a filler, because DDP and FSDP need everyone in every pass.
"""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from functrain.data import parts
from functrain.data.indexed import Indexed
from functrain.data.loading import is_plain
from functrain.data.source import Source, Start, Steps, is_sequence
from functrain.data.streams import Stream
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, DataError
from functrain.tensors.batches import MicroBatches
from functrain.tensors.rng import derive_seed

_IF_SPLIT = "If each rank has its own part of the data, pass sharded=True."


def _deal(items: Iterator[Any], sizes: Iterable[int], rank: int, ranks: int) -> Steps:
    for size in sizes:
        if not (everyone := list(itertools.islice(items, size * ranks))):
            return
        if ranks == 1:
            yield everyone, 0
            continue
        mine = everyone[rank::ranks]
        fillers = -(-len(everyone) // ranks) - len(mine)
        yield mine + everyone[:fillers], fillers


class Dealer:
    """`split` says that each rank's loader has only its own part of the data already.

    `is_repeated` is for evaluation, where every pass is the same. Every rank must make one.
    """

    def __init__(
        self, loader: Any, seed: int, ranks: Ranks, *, split: bool, is_repeated: bool = False
    ) -> None:
        _check(loader, ranks)
        self._ranks = ranks
        self.is_split = split or parts.splitting_sampler(loader) is not None
        stream = ranks.rank if self.is_split else 0
        self.source: Source
        if is_plain(loader) and not isinstance(loader.dataset, IterableDataset):
            self.source = Indexed(loader, seed, stream, is_repeated=is_repeated)
        elif is_sequence(loader) and not isinstance(loader, DataLoader | IterableDataset):
            self.source = Source(loader, seed, stream)
        else:
            self.source = Stream(loader, seed, stream)
        self._divider = None if split else getattr(self.source, "divider", None)
        if isinstance(self.source, Indexed):
            self.source.divider = self._divider
        #: How many ranks take their batches from the order that a position counts in.
        self.width = (
            self._divider.num_replicas if self._divider else 1 if self.is_split else ranks.size
        )
        self.is_shared = bool(self._divider) or not self.is_split
        self._lengths = ranks.gather(_length(loader))
        self._may_be_uneven = ranks.size > 1 and (split or len(set(self._lengths)) > 1)
        if not self.is_split and ranks.size > 1:
            if self._may_be_uneven:
                raise DataError(
                    f"the ranks' loaders have different lengths, {self._lengths[:16]}, so their "
                    f"batches cannot be dealt out. {_IF_SPLIT}"
                )
            if len(set(ranks.on_each(self.source.sample))) > 1:
                self._warn_of_other_data()

    def _warn_of_other_data(self) -> None:
        warnings.warn(
            "the ranks' loaders give different batches, and they are dealt out as if they were "
            f"the same, so each rank uses only 1 in {self._ranks.size} of its own. {_IF_SPLIT}",
            stacklevel=4,
        )

    def compare_streams(self) -> None:
        """On every rank, once a batch has been read."""
        if self.is_split or not isinstance(self.source, Stream):
            return
        if not self._ranks.same(self.source.beginning):
            self._warn_of_other_data()
            self._may_be_uneven = True

    def steps(self, accumulate: int) -> int | None:
        """The steps in an epoch, if the loader has a length."""
        if None in self._lengths:
            return None
        longest = max(length or 0 for length in self._lengths)
        return -(-longest // (accumulate * (1 if self.is_split else self._ranks.size)))

    def groups(self, start: Start, sizes: Iterable[int]) -> Iterator[MicroBatches]:
        """This rank's batches for each step from `start`. `sizes` are the steps' `accumulate`."""
        groups = self._groups(start, sizes)
        return groups if self._ranks.size == 1 else self._evened(groups, start.epoch)

    def _evened(self, groups: Iterator[MicroBatches], epoch: int) -> Iterator[MicroBatches]:
        """Where ranks may run out at different times, they agree on each step's size."""
        spare: tuple[Any, ...] = ()
        while not self._may_be_uneven:
            if (group := next(groups, None)) is None:
                return
            spare = group[:1] if isinstance(self.source, Stream) else ()
            yield group
        while True:
            group = next(groups, None)
            mine = () if group is None else group[: len(group) - group.fillers]
            most = self._ranks.max(0 if group is None else len(group))
            if not most:
                return
            if len(mine) < most and not spare:
                spare = self._first_batch(epoch)
            yield MicroBatches(mine + spare * (most - len(mine)), most - len(mine))

    def _groups(self, start: Start, sizes: Iterable[int]) -> Iterator[MicroBatches]:
        place = (0, 1) if self.is_split else (self._ranks.rank, self._ranks.size)
        if self._divider and start.is_redealt:
            place = self._divider.rank, self._divider.num_replicas
        steps = _deal(self.source.items(start), sizes, *place)
        seed = derive_seed(self.source.seed, start.epoch, "workers", self._ranks.rank)
        return self.source.load(steps, seed)

    def _first_batch(self, epoch: int) -> tuple[Any, ...]:
        """A filler for a rank that has run out, the same whether or not the run was stopped."""
        loader = self.source.loader
        apart = Dealer(loader, self.source.seed, Ranks(), split=True, is_repeated=True)
        apart.source.stream = self.source.stream
        with parts.restored(parts.generators_of(loader)):
            if group := next(apart.groups(Start(epoch), [1]), None):
                return tuple(group)
        raise DataError(f"rank {self._ranks.rank} has no data at all. Give it some.")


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
