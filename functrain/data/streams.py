"""A loader that can only be read in order. It jumps to a position where that proves exact."""

import itertools
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from copy import deepcopy
from typing import Any

import torch
from attrs import define, frozen
from torch.utils.data import DataLoader, IterableDataset

from functrain.data import parts
from functrain.data.loading import WorkerSetup, is_plain, rebuilt
from functrain.data.source import Source, Start, Steps, warn_inexact
from functrain.distributed import progress
from functrain.errors import DataError
from functrain.serialization import tree
from functrain.tensors.batches import MicroBatches
from functrain.tensors.digests import digest
from functrain.tensors.rng import Seeded, derive_seed

_LONG_WAY = 10_000
_END, _AS_IT_IS = object(), nullcontext()
_OTHER_BATCHES = (
    "read again, its stream's {}, so samples may be repeated or skipped. Build it as before, with "
    "as many workers, and have it take its epoch from set_epoch or keep it in a state_dict."
)


@frozen
class _Ahead:
    """A batch read early, or what was raised in its place, and the stream's state before it."""

    batch: Any
    error: BaseException | None
    digest: str
    before: Mapping[str, Any]


class Stream(Source):
    def __init__(self, loader: Any, seed: int, stream: int) -> None:
        super().__init__(loader, seed, stream)
        self._is_plain, self.workers = is_plain(loader), getattr(loader, "num_workers", 0)
        self._dataset: Any = loader.dataset if isinstance(loader, DataLoader) else loader
        self.batch_size = loader.batch_size or 0 if isinstance(loader, DataLoader) else 0
        self.can_rebatch = self._is_plain and not self.workers and self.batch_size > 0
        # With workers, a plain loader's dataset is not the one that is read.
        holder = loader if not self._is_plain else None if self.workers else self._dataset
        self._holder = holder if hasattr(holder, "load_state_dict") else None
        self._pristine = [
            (each, state) for each in self._stateful_parts() if (state := _state(each))
        ]
        self._raw: Iterator[Any] = iter(())
        self._ahead: deque[_Ahead] = deque()
        self._epoch, self._given, self._was_opened = -1, 0, False
        self._digests: dict[int, str] = {}
        self._generators_at_start: list[Any] = []
        # The first batch of the first epoch, and whether that of a later one has differed.
        self._first: str | None = None
        self._varies: bool | None = None
        self._has_memory = torch.zeros((), dtype=torch.bool)

    def _stateful_parts(self) -> list[Any]:
        # Workers move only their own copies, and would take this process's state for theirs.
        dataset = None if self.workers else self._dataset
        found = parts.outermost_with("load_state_dict", dataset, *parts.samplers(self.loader))
        return [each for each in found if not isinstance(each, DataLoader)]

    def items(self, start: Start) -> Iterator[Any]:
        if self._was_opened and isinstance(self.loader, Iterator):
            raise DataError(
                f"this {type(self.loader).__name__} can be read only once, and cannot go to batch "
                f"{start.batches} of epoch {start.epoch}. Pass an iterable that can start again."
            )
        self._warn_of_lost_memory()
        mark = start.mark or {}
        self._first, self._varies = mark.get("first", self._first), mark.get("varies", self._varies)
        is_marked = mark.get("batches") == start.batches
        self._epoch, self._given, self._digests = start.epoch, start.batches, {}
        self._ahead.clear()
        if not start.batches:
            self._open_at_the_start(start, mark)
        elif not (is_marked and mark.get("jump") and self._jump(start, mark)):
            self._read_again(start, mark)
        self._was_opened = True
        return self._batches(self._raw)

    def _batches(self, raw: Iterator[Any]) -> Iterator[Any]:
        try:
            while self._ahead or (batch := next(raw, _END)) is not _END:
                if self._ahead:
                    ahead = self._ahead.popleft()
                    if ahead.error is not None:
                        raise ahead.error
                    if (batch := ahead.batch) is _END:
                        return
                self._given += 1
                yield batch
        finally:
            if self._raw is raw:  # it refers to this object, and its workers must end with the feed
                self._raw = iter(())

    def load(self, steps: Steps, seed: int) -> Iterator[MicroBatches]:
        return itertools.starmap(MicroBatches, steps)

    def _read(self, first: int, sizes: Iterable[int] | None = None) -> Iterator[Any]:
        """The loader's batches, seeded as those from `first` on, and of these `sizes` if given."""
        loader, seeded, batches = self._loader_with(sizes), Seeded(), None
        generators, epoch_seed = (
            parts.sampler_generators(loader),
            derive_seed(self.seed, self._epoch),
        )
        for position in itertools.count(first):
            seed = derive_seed(epoch_seed, self.stream, position)
            with seeded(seed), parts.restored(generators) if generators else _AS_IT_IS:
                parts.reseed(generators, seed)
                batches = iter(loader) if batches is None else batches
                if (batch := next(batches, _END)) is _END:
                    return
            if not position & (position - 1):  # few enough to cost nothing
                self._digests[position] = digest(batch)
            yield batch

    def _loader_with(self, sizes: Iterable[int] | None) -> Any:
        loader, dataset = self.loader, self._dataset
        if sizes is not None:
            return rebuilt(loader, _Rebatched(dataset, sizes, loader.drop_last), batch_size=None)
        if not (self._is_plain and self.workers):
            return loader
        # Anew, as workers that persist would carry their random streams over from earlier epochs.
        setup = WorkerSetup(dataset, loader.worker_init_fn)
        if loader.persistent_workers and not parts.outermost_with("set_epoch", dataset):
            dataset = _Watched(dataset, self._has_memory.share_memory_())
        batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        return rebuilt(loader, dataset, worker_init_fn=setup, **batching)

    def _warn_of_lost_memory(self) -> None:
        if self._has_memory:
            self._has_memory = torch.zeros((), dtype=torch.bool)
            warnings.warn(
                f"{type(self._dataset).__name__} changes as it is read, and Feed starts a stream's "
                "workers anew for each epoch, so its epochs may all be the same. Give it a method "
                "set_epoch(epoch), and derive its order from that.",
                stacklevel=2,
            )

    def _open_at_the_start(self, start: Start, mark: Mapping[str, Any]) -> None:
        if not self._was_opened:
            _drop_pending_state(self.loader)
        if mark.get("memory"):
            self._dataset.load_state_dict(mark["memory"])
        counters = parts.counters(self._dataset)
        self.begin(start)
        self._generators_at_start = self.generator_states()
        self._raw = self._checking_the_first(self._read(0), mark, counters)

    def _checking_the_first(
        self, batches: Iterator[Any], mark: Mapping[str, Any], counters: Mapping[str, int]
    ) -> Iterator[Any]:
        """Nothing is read ahead between epochs, so only a return to the first one can be seen."""
        for batch in itertools.islice(batches, 1):
            is_as_first = self._digests[0] == self._first
            may_vary = self._varies or (self._varies is None and counters != mark.get("counters"))
            if mark and self._epoch and is_as_first and may_vary:
                warn_inexact(_OTHER_BATCHES.format(f"epoch {self._epoch} begins as the first did"))
            if self._first is None:
                self._first = self._digests[0]
            elif self._epoch:
                self._varies = self._varies or not is_as_first
            yield batch
        yield from batches

    def _jump(self, start: Start, mark: Mapping[str, Any]) -> bool:
        """A state may leave out a shuffle buffer, so the batches that follow must vouch for it."""
        jump = mark["jump"]
        if self._holder is None:
            return False

        def open_with(sizes: Iterable[int] | None) -> None:
            parts.set_epoch(self.loader, start.epoch)
            self._holder.load_state_dict(deepcopy(jump["state"]))  # type: ignore[union-attr]
            parts.put_back(parts.generators_of(self.loader), jump["generators"])
            self._ahead.clear()
            self._raw = self._read(start.batches, sizes)

        is_resized = self.can_rebatch and jump["size"] != self.batch_size
        with suppress(Exception):  # the state may be that of another stream
            open_with(itertools.repeat(jump["size"]) if is_resized else None)
            self._peek(len(jump["next"]), jump)
            if [each.digest for each in self._ahead] == jump["next"]:
                if is_resized:
                    open_with(None)
                self._digests |= mark["digests"]
                self._generators_at_start = mark["generators at the start"]
                return True
        self._ahead.clear()
        if start.batches >= _LONG_WAY:
            warnings.warn(
                f"the stream's state_dict does not bring it back to the same batch, so its first "
                f"{start.batches:,} batches are read again. A shuffle buffer has that effect.",
                stacklevel=2,
            )
        return False

    def _read_again(self, start: Start, mark: Mapping[str, Any]) -> None:
        # A jump that failed, or a loader that is in `objects` too, has moved it.
        if not self._was_opened or mark:
            self.rewind()
        parts.set_epoch(self.loader, start.epoch)
        parts.put_back(parts.generators_of(self.loader), mark.get("generators at the start", ()))
        self._generators_at_start = self.generator_states()
        sizes = None
        if start.is_redealt:
            past = (size for count, size in start.runs for _ in range(count))
            sizes = itertools.chain(past, itertools.repeat(self.batch_size))
        self._digests, self._raw = {}, self._read(0, sizes)
        for _ in itertools.islice(self._raw, start.batches):
            progress.tick()
        if any(self._digests.get(n) != saved for n, saved in mark.get("digests", {}).items()):
            warn_inexact(_OTHER_BATCHES.format(f"epoch {start.epoch} has other batches"))

    def rewind(self) -> None:
        _drop_pending_state(self.loader)
        for part, state in self._pristine:
            part.load_state_dict(deepcopy(state))

    def _peek(self, count: int, before: Mapping[str, Any] | None = None) -> None:
        while len(self._ahead) < count:
            if before is None:
                before = {"state": _state(self._holder), "generators": self.generator_states()}
            try:
                batch, error = next(self._raw, _END), None
            except Exception as raised:  # in its turn, and not in the place of a save
                batch, error = _END, raised
            # With the generators, as a loader may have skipped to its place by drawing again.
            found = "error" if error else digest([batch is _END, batch, self.generator_states()])
            self._ahead.append(_Ahead(batch, error, found, before))
            before = None

    def mark(self, start: Start) -> dict[str, Any]:
        mark: dict[str, Any] = {"batches": start.batches}
        mark |= {"first": self._first, "varies": self._varies}
        if not start.batches:
            # One that is told its epoch needs no memory, and an ended state could end the next.
            counts = self._holder is self._dataset and not hasattr(self._dataset, "set_epoch")
            memory = _state(self._dataset) if counts and self._was_opened else None
            counters = parts.counters(self._dataset)
            return super().mark(start) | mark | {"memory": memory, "counters": counters}
        if self._epoch != start.epoch:
            return dict(start.mark or mark)
        mark["generators at the start"] = self._generators_at_start
        mark["digests"] = {n: each for n, each in self._digests.items() if n < start.batches}
        # Any other stream is never read ahead, as it may be made by the model as it now is.
        if self._holder is not None and self._given == start.batches:
            self._peek(max(1, self.workers))
            before, following = self._ahead[0].before, [each.digest for each in self._ahead]
            if before["state"] is not None and "error" not in following:
                mark["jump"] = {**before, "next": following, "size": self.batch_size}
        return mark

    @property
    def beginning(self) -> str | None:
        """Stands for this epoch's first batch."""
        return self._digests.get(0)

    def length(self) -> int | None:
        with suppress(TypeError):
            return len(self._dataset)
        return None

    def sample(self) -> Any:
        return None  # reading one would move it. `beginning` is compared after the first step


def _state(holder: Any) -> Any:
    """A copy of its state, or None if it has none that a checkpoint could hold."""
    with suppress(Exception):
        tree.split(state := deepcopy(holder.state_dict()), "the stream")
        return state
    return None


def _drop_pending_state(loader: Any) -> None:
    """torchdata's loader keeps a loaded state, or an iterator made to save, for its next pass."""
    if hasattr(loader, "next_iter_state"):
        loader.load_state_dict({})
        loader.next_iter_state = None


@define(eq=False)
class _Rebatched(IterableDataset[list[Any]]):
    dataset: Iterable[Any]
    sizes: Iterable[int]
    drop_last: bool

    def __iter__(self) -> Iterator[list[Any]]:
        samples = iter(self.dataset)
        for size in self.sizes:
            batch = list(itertools.islice(samples, size))
            if len(batch) < (size if self.drop_last else 1):
                return
            yield batch


@define(eq=False)
class _Watched(IterableDataset[Any]):
    """Sets a shared flag if a pass changes the worker's copy of the dataset."""

    dataset: Iterable[Any]
    has_changed: torch.Tensor

    def __iter__(self) -> Iterator[Any]:
        def memory() -> Any:
            states = parts.states_of(parts.generators(self.dataset))
            return parts.counters(self.dataset), digest(states)

        before = memory()
        yield from self.dataset
        self.has_changed |= memory() != before
