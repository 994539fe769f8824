"""A DataLoader over a map-style dataset, whose batches can be loaded out of turn."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Self
from weakref import WeakKeyDictionary

from torch.utils import data
from torch.utils.data import BatchSampler, DistributedSampler

from functrain.data import memory, parts
from functrain.data.loading import IndexedLoader, Job
from functrain.data.position import Start
from functrain.data.source import Mismatch, Source, Steps
from functrain.distributed import progress
from functrain.tensors.batches import MicroBatches
from functrain.tensors.digests import digest
from functrain.tensors.rng import Seeded, derive_seed, nth_seed

# Samplers run under their own streams too. Swapping those for each batch would be slow.
_CHUNK = 256
_FINGERPRINT, _NOTED = 32, 8
_MOST_BATCHES = 10**7
_WITHOUT_MEMORY = (
    BatchSampler,
    DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_OTHER_ORDER = (
    "its sampler gives another order for epoch {}. Have it draw from the global random streams, "
    "from a generator of its own, or from the epoch that set_epoch gives"
)
_kept_workers: WeakKeyDictionary[Any, IndexedLoader] = WeakKeyDictionary()


class Indexed(Source):
    """With `is_repeated`, as in evaluation, a pass leaves no trace in the sampler."""

    def __init__(self, loader: Any, *, is_repeated: bool = False) -> None:
        super().__init__(loader)
        self._is_repeated = is_repeated
        if is_repeated and loader.persistent_workers:
            if loader not in _kept_workers:
                _kept_workers[loader] = IndexedLoader(loader)
            self._loading = _kept_workers[loader]
        else:
            self._loading = IndexedLoader(loader)
        batcher, splitter = loader.batch_sampler, self.splitter
        is_ordinary = type(batcher) is BatchSampler
        self.batch_size = batcher.batch_size if is_ordinary else 0
        # torch's own takes every nth index of an order that does not depend on the ranks.
        self.divider = splitter if type(splitter) is DistributedSampler else None
        if not is_ordinary or batcher.sampler is not splitter:
            self.divider = None
        self.can_rebatch = is_ordinary
        self._remembering = _with_memory(loader)
        self.order_may_vary = bool(self._remembering)
        self._as_built = memory.Attributes(self._remembering)
        self._since: int | None = None  # the first epoch that the samplers drew
        self.forget()

    def forget(self) -> None:
        #: For the epoch under way or to come: its first indices, and the samplers' memory before.
        self._fingerprints: dict[int, tuple[list[str], dict[str, Any]]] = {}
        self._at_start: tuple[int, list[Any]] = -1, []

    def items(self, start: Start) -> Iterator[Job]:
        mark, found = start.mark or {}, parts.generators_of(self.loader)
        # The sampler may share a generator with the dataset, and drew from it as the epoch began.
        at_start = mark.get("generators at the start" if start.batches else "generators", ())
        if start.mark is not None:
            with memory.restored(found):
                self._catch_up(start, lambda: memory.put_back(found, at_start))
            self._since = mark.get("since", 0)
        memory.put_back(found, at_start)
        self._at_start = start.epoch, self.generator_states()
        order = self._copy() or self.loader if self._is_repeated else self.loader
        parts.tell_epoch(start.epoch, order, self.loader.dataset, *parts.samplers(order))
        remembered = self._recall(order, mark.get("samplers", {}))
        self._since = start.epoch if self._since is None else self._since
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
                self._fingerprints = {start.epoch: (self._summary(head), remembered)}
                # A sampler that cannot be copied has not been tried yet.
                if not self._agree(mark.get("order"), self._fingerprints[start.epoch][0]):
                    raise Mismatch(_OTHER_ORDER.format(start.epoch))
            first //= self.divider.num_replicas if self.divider else 1
            batches = itertools.islice(itertools.chain(head, batches), first, None)
        if start.batches and mark.get("batches") == start.batches:
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
            memory.put_back(found, mark["generators"])
        seed = derive_seed(derive_seed(self.seed, start.epoch), stream)
        return zip(map(partial(nth_seed, seed), itertools.count(first)), batches, strict=False)

    def _draw(self, order: Any, epoch: int, size: int | None = None) -> Iterator[Any]:
        """What the sampler yields, which may be endless. With `size`, for all ranks at once."""
        sampler = order.sampler if order.batch_sampler is None else order.batch_sampler
        if size is not None:
            inner = _undivided(sampler.sampler, epoch) if self.divider else sampler.sampler
            sampler = BatchSampler(inner, size, drop_last=False)
        generators, batches = _reseeded(order), None
        for chunk in itertools.count():
            seed = derive_seed(derive_seed(self.seed, epoch), "order", chunk)
            # The generator may be shared with another loader, or with the training code.
            with Seeded(seed), memory.restored(generators):
                memory.reseed(generators, seed)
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
            self._fingerprints[start.epoch] = self._fingerprint(trial, start.epoch, {})
        order, remembered = self._fingerprints.get(start.epoch, (None, {}))
        at_start = self._at_start[1] * (self._at_start[0] == start.epoch)
        # The epoch's first batch may have been read, and not trained on.
        unread = {"generators": at_start} if at_start and not start.batches else {}
        return (
            super().mark(start)
            | unread
            | {
                "order": order,
                "samplers": remembered,
                "since": start.epoch if self._since is None else self._since,
                "generators at the start": at_start,
            }
        )

    @contextmanager
    def on_trial(self) -> Iterator[Self]:
        with super().on_trial() as trial, memory.restored(self._own_generators(self.loader)):
            trial._is_repeated, trial._loading = True, IndexedLoader(self.loader)
            trial.forget()
            yield trial

    def length(self) -> int | None:
        dataset = self.loader.dataset
        may_vary = parts.outermost_with("set_epoch", dataset)
        return len(dataset) if hasattr(dataset, "__len__") and not may_vary else None

    def order_of(self, start: Start) -> Any:
        mark = self.mark(start)
        return mark["order"] and {"first": mark["order"][:_NOTED], "since": mark["since"]}

    def is_order(self, noted: Any, start: Start) -> bool:
        found = (self.order_of(start) or noted)["first"]
        return all(one == other for one, other in zip(noted["first"], found, strict=False))

    def first_indices(self) -> str | None:
        order = self._copy()
        return order and digest(next(self._draw(order, 0), None))

    def _own_generators(self, order: Any) -> list[Any]:
        """The samplers', but for the dataset's and those that are reseeded for each draw."""
        if not self._remembering:
            return []
        others = [*parts.generators_of(self.loader), *_reseeded(order)]
        return [each for each in parts.generators(*_with_memory(order)) if each not in others]

    def _summary(self, head: Sequence[Any]) -> list[str]:
        """An epoch's first indices stand for its order. They are drawn before its first step."""
        units = itertools.chain.from_iterable(head) if self.can_rebatch else head
        return [digest(each)[:6] for each in itertools.islice(units, _FINGERPRINT)]

    def _agree(self, saved: Sequence[str] | None, found: Sequence[str]) -> bool:
        if saved is None:
            return True
        # One may be the shorter, where a last batch was dropped.
        if len(saved) != len(found) and not (
            self.can_rebatch and self.loader.batch_sampler.drop_last
        ):
            return False
        return all(one == other for one, other in zip(saved, found, strict=False))

    def _fingerprint(
        self, order: Any, epoch: int, remembered: Mapping[str, Any]
    ) -> tuple[list[str], dict[str, Any]]:
        """Of a copy."""
        with memory.restored(self._own_generators(self.loader)):  # a global is not copied
            parts.tell_epoch(epoch, *parts.samplers(order))
            remembered = self._recall(order, remembered)
            batches = self._draw(order, epoch, self.batch_size if self.can_rebatch else None)
            return self._summary(list(itertools.islice(batches, _FINGERPRINT))), remembered

    def _recall(self, order: Any, remembered: Mapping[str, Any]) -> dict[str, Any]:
        """Give the samplers what they remembered before an epoch, and return all that they do."""
        samplers, generators = _with_memory(order), self._own_generators(order)
        self._as_built.put_back(remembered.get("moves", ()), samplers)
        memory.put_back(generators, remembered.get("generators", ()))
        return {"moves": self._as_built.moves(samplers), "generators": memory.states_of(generators)}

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
        """A sampler with memory may give this epoch's order only after all the earlier epochs.

        The ways to get there are tried on copies, the cheapest first. What was saved of its memory
        is put back in any case, since a loop or `objects` may have had a part in that.
        """
        mark, epoch = start.mark or {}, start.epoch
        saved, remembered = mark.get("order"), mark.get("samplers", {})
        since = mark.get("since", 0)
        if (pristine := self._copy()) is None:
            return
        rewind()

        def agrees(trial: Any, *, by_itself: bool = False) -> bool:
            # Its length may depend on the epoch, which between epochs it had not yet been told.
            parts.tell_epoch(epoch if start.batches else max(0, epoch - 1), self.loader.dataset)
            order, its = self._fingerprint(
                trial, epoch, remembered | ({"moves": ()} if by_itself else {})
            )
            is_behind = (
                by_itself and any(moves := remembered.get("moves", ())) and its["moves"] != moves
            )
            return self._agree(saved, order) and not is_behind

        def go_through(order: Any) -> Any:
            for earlier in range(since, epoch):
                parts.tell_epoch(earlier, self.loader.dataset, *parts.samplers(order))
                # One with no length may be endless, and its epochs have then been cut short anyway.
                deque(itertools.islice(self._draw(order, earlier), _MOST_BATCHES), maxlen=0)
            return order

        if saved is not None:
            self._fingerprints = {epoch: (saved, remembered)}
            if agrees(self._copy(), by_itself=True):
                return
        with memory.restored(self._own_generators(self.loader)):  # a global is not copied
            is_caught_up = bool(self._remembering) and agrees(go_through(pristine))
        if is_caught_up:
            go_through(self.loader)
        elif not agrees(self._copy()):
            raise Mismatch(_OTHER_ORDER.format(epoch))


def _reseeded(order: Any) -> list[Any]:
    return parts.sampler_generators(order, parts.samplers(order))


def _with_memory(order: Any) -> list[Any]:
    """The samplers that may have one."""
    found = parts.samplers(order)
    return [e for e in found if type(e) not in _WITHOUT_MEMORY and not isinstance(e, list | range)]


def _undivided(sampler: Any, epoch: int) -> Iterable[int]:
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    whole.set_epoch(epoch)
    return list(whole)


def _own(indices: Any) -> Any:
    return list(indices) if type(indices) is list else indices  # a sampler may reuse its list
