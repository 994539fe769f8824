"""A DataLoader over a map-style dataset, whose batches can be loaded out of turn."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils import data
from torch.utils.data import BatchSampler, DistributedSampler

from functrain.data import parts
from functrain.data.loading import IndexedLoader, Job
from functrain.data.source import Source, Start, Steps, warn_inexact
from functrain.distributed import progress
from functrain.tensors.batches import MicroBatches
from functrain.tensors.digests import digest
from functrain.tensors.rng import Seeded, derive_seed, nth_seed

# Samplers run under their own streams too. Swapping those for each batch would be slow.
_CHUNK = 256
_FINGERPRINT = 32
_MOST_BATCHES = 10**7
_WITHOUT_MEMORY = (
    BatchSampler,
    DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_kept_workers: WeakKeyDictionary[Any, IndexedLoader] = WeakKeyDictionary()


class Indexed(Source):
    """With `is_repeated`, as in evaluation, a pass leaves no trace in the sampler."""

    def __init__(self, loader: Any, seed: int, stream: int, *, is_repeated: bool = False) -> None:
        super().__init__(loader, seed, stream)
        self._is_repeated = is_repeated
        if is_repeated and loader.persistent_workers:
            if loader not in _kept_workers:
                _kept_workers[loader] = IndexedLoader(loader)
            self._loading = _kept_workers[loader]
        else:
            self._loading = IndexedLoader(loader)
        batcher, splitter = loader.batch_sampler, parts.splitting_sampler(loader)
        is_ordinary = type(batcher) is BatchSampler
        self.batch_size = batcher.batch_size if is_ordinary else 0
        # torch's own takes every nth index of an order that does not depend on the ranks.
        self.divider = splitter if type(splitter) is DistributedSampler else None
        if not is_ordinary or batcher.sampler is not splitter:
            self.divider = None
        self.can_rebatch = is_ordinary
        self._fingerprints: dict[int, list[str]] = {}
        self._at_start: tuple[int, list[Any]] = -1, []

    def items(self, start: Start) -> Iterator[Job]:
        mark, found = start.mark or {}, parts.generators_of(self.loader)
        # The sampler may share a generator with the dataset, and drew from it as the epoch began.
        at_start = mark.get("generators at the start" if start.batches else "generators", ())
        if mark:
            with parts.restored(found):
                self._catch_up(start, lambda: parts.put_back(found, at_start))
        parts.put_back(found, at_start)
        self._at_start = start.epoch, self.generator_states()
        parts.set_epoch(self.loader, start.epoch)
        order = self._copy() or self.loader if self._is_repeated else self.loader
        first, stream = start.batches, self.stream
        if start.is_redealt:
            # The sampler is drawn from in the chunks that it began with, to keep its order.
            batches = self._draw(order, start.epoch, start.runs[0][1])
            rest = itertools.islice(itertools.chain.from_iterable(batches), start.samples, None)
            batches = iter(BatchSampler(rest, self.batch_size, self.loader.batch_sampler.drop_last))
            stream = 0 if self.divider else stream
        else:
            batches = self._draw(order, start.epoch)
            head = list(itertools.islice(batches, _FINGERPRINT))
            if not self.divider:
                self._fingerprints = {start.epoch: self._summary(head)}
            first //= self.divider.num_replicas if self.divider else 1
            batches = itertools.islice(itertools.chain(head, batches), first, None)
        if start.batches and mark.get("batches") == start.batches:
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
            parts.put_back(found, mark["generators"])
        seed = derive_seed(derive_seed(self.seed, start.epoch), stream)
        return zip(map(partial(nth_seed, seed), itertools.count(first)), batches, strict=False)

    def _draw(self, order: Any, epoch: int, size: int | None = None) -> Iterator[Any]:
        """What the sampler yields, which may be endless. With `size`, for all ranks at once."""
        sampler = order.sampler if order.batch_sampler is None else order.batch_sampler
        if size is not None:
            inner = _undivided(sampler.sampler, epoch) if self.divider else sampler.sampler
            sampler = BatchSampler(inner, size, drop_last=False)
        seeded, generators, batches = Seeded(), parts.sampler_generators(order), None
        for chunk in itertools.count():
            seed = derive_seed(derive_seed(self.seed, epoch), "order", chunk)
            # The generator may be shared with another loader, or with the training code.
            with seeded(seed), parts.restored(generators):
                parts.reseed(generators, seed)
                batches = iter(sampler) if batches is None else batches
                drawn = [_own(each) for each in itertools.islice(batches, _CHUNK)]
            progress.tick()
            yield from drawn
            if len(drawn) < _CHUNK:
                return

    def load(self, steps: Steps, seed: int) -> Iterator[MicroBatches]:
        loading = self._loading
        if not loading.has_workers:
            for jobs, fillers in steps:
                yield MicroBatches(map(loading.load_here, jobs), fillers)
            return
        shapes: deque[tuple[int, int]] = deque()  # workers run ahead of the steps

        def all_jobs() -> Iterator[Job]:
            for jobs, fillers in steps:
                shapes.append((len(jobs), fillers))
                yield from jobs

        batches = loading.load_in_workers(all_jobs(), seed)
        for first in batches:
            size, fillers = shapes.popleft()
            yield MicroBatches((first, *itertools.islice(batches, size - 1)), fillers)

    def mark(self, start: Start) -> dict[str, Any]:
        if start.epoch not in self._fingerprints and (trial := self._copy()):
            self._fingerprints[start.epoch] = self._fingerprint(trial, start.epoch)
        at_start = self._at_start[1] if self._at_start[0] == start.epoch else []
        order = self._fingerprints.get(start.epoch)
        return super().mark(start) | {"order": order, "generators at the start": at_start}

    def length(self) -> int | None:
        dataset = self.loader.dataset
        may_vary = parts.outermost_with("set_epoch", dataset)
        return len(dataset) if hasattr(dataset, "__len__") and not may_vary else None

    def sample(self) -> Any:
        order = self._copy()
        indices = next(self._draw(order, 0), None) if order else None
        if indices is None:
            return None
        with parts.restored(found := parts.generators_of(self.loader)):
            parts.reseed(found, 0)
            return digest([indices, self._loading.load_one((0, indices))])

    def _summary(self, head: Sequence[Any]) -> list[str]:
        """An epoch's first indices stand for its order. They are drawn before its first step."""
        units = itertools.chain.from_iterable(head) if self.can_rebatch else head
        return [digest(each)[:6] for each in itertools.islice(units, _FINGERPRINT)]

    def _fingerprint(self, order: Any, epoch: int) -> list[str]:
        parts.tell_epoch(epoch, *parts.samplers(order))
        batches = self._draw(order, epoch, self.batch_size if self.can_rebatch else None)
        return self._summary(list(itertools.islice(batches, _FINGERPRINT)))

    def _copy(self) -> Any:
        """The loader's samplers, to try with no effect on their memory. None if they resist."""
        loader, shared = self.loader, {id(self.loader.dataset): self.loader.dataset}
        samplers = {id(each): each for each in parts.samplers(loader)}
        for each in samplers.values():
            if type(each) in _WITHOUT_MEMORY:  # whose lists of indices and weights may be long
                shared |= {id(v): v for v in vars(each).values() if id(v) not in samplers}
        with suppress(Exception):
            names = ("sampler", "batch_sampler", "generator")
            return SimpleNamespace(**copy.deepcopy({n: getattr(loader, n) for n in names}, shared))
        return None

    def _catch_up(self, start: Start, rewind: Callable[[], None]) -> None:
        """A sampler with memory gives this epoch's order only after all the earlier epochs."""
        saved: Any = (start.mark or {}).get("order")
        epoch = start.epoch

        def agrees(trial: Any) -> bool:
            # Its length may depend on the epoch, which between epochs it had not yet been told.
            parts.tell_epoch(epoch if start.batches else max(0, epoch - 1), self.loader.dataset)
            return _agree(saved, self._fingerprint(trial, epoch))

        pristine = self._copy()
        rewind()
        if saved is None or pristine is None:
            return
        self._fingerprints = {epoch: saved}
        if agrees(self._copy()):
            return
        has_memory = any(type(each) not in _WITHOUT_MEMORY for each in parts.samplers(self.loader))
        if has_memory and epoch:
            self._go_through(pristine, epoch)
            if agrees(pristine):
                self._go_through(self.loader, epoch)
                return
        self._fingerprints = {}
        warn_inexact(
            f"its sampler gives another order for epoch {start.epoch}, so samples may be repeated "
            "or skipped. Build it as before, and have it draw from the global random streams or "
            "from the epoch that set_epoch gives."
        )

    def _go_through(self, order: Any, epochs: int) -> None:
        for epoch in range(epochs):
            parts.tell_epoch(epoch, self.loader.dataset, *parts.samplers(order))
            # One with no length may be endless, and its epochs have then been cut short anyway.
            deque(itertools.islice(self._draw(order, epoch), _MOST_BATCHES), maxlen=0)


def _undivided(sampler: Any, epoch: int) -> Iterable[int]:
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    whole.set_epoch(epoch)
    return list(whole)


def _agree(saved: Sequence[str], found: Sequence[str]) -> bool:
    """One may be the shorter, where a last batch was dropped."""
    return all(one == other for one, other in zip(saved, found, strict=False))


def _own(indices: Any) -> Any:
    return list(indices) if type(indices) is list else indices  # a sampler may reuse its list
