"""A loader that can only be read in order. It is read again to a position, and never ahead.

Its `state_dict` may leave out a buffer, so it jumps to that only if the user trusts it. Reading
again needs all that the stream remembered as the epoch opened, and must give the same batches.
"""

import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from typing import Any, Self

from attrs import define
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from functrain.data import fingerprints, memory, parts
from functrain.data.loading import WorkerSetup, is_plain, rebuilt, unchanged
from functrain.data.position import Start
from functrain.data.source import Mismatch, Source, Steps
from functrain.distributed import progress
from functrain.errors import DataError
from functrain.serialization import tree
from functrain.tensors.batches import MicroBatches
from functrain.tensors.digests import digest
from functrain.tensors.rng import Seeded, derive_seed

_LONG_WAY, _LONG_SECONDS = 10_000, 60.0
# How many batches of an iterator are kept, in case they turn out to be those of other data.
_KEPT = 16
_END, _AS_IT_IS = object(), nullcontext()
_ADVICE = (
    "Have it draw from the global random streams, and take its epoch from set_epoch. Or keep its "
    "place in a state_dict, and pass trust_state=True"
)


class Stream(Source):
    def __init__(self, loader: Any, *, trusts_state: bool = False) -> None:
        super().__init__(loader)
        self._is_plain, self.workers = is_plain(loader), getattr(loader, "num_workers", 0)
        self._dataset = dataset = parts.dataset_of(loader)
        self.batch_size = loader.batch_size or 0 if dataset is not loader else 0
        self.can_rebatch = self._is_plain and not self.workers and self.batch_size > 0
        # With workers, a plain loader's dataset is not the one that is read.
        holder = loader if not self._is_plain else None if self.workers else dataset
        self.holder: Any = holder if hasattr(holder, "load_state_dict") else None
        self._trusts_state = trusts_state
        self._once = _Once(loader) if isinstance(loader, Iterator) else None
        self._pristine = self._states()
        # One that is told its epoch needs no memory, and an ended state could end the next.
        remembers = not hasattr(dataset, "set_epoch")
        remembers &= dataset is loader or isinstance(dataset, IterableDataset)
        self._remembers_in_workers = remembers and self._is_plain and loader.persistent_workers
        remembers &= not self.workers
        self._remembers_by_state = remembers and hasattr(dataset, "load_state_dict")
        is_watched = remembers and not self._remembers_by_state
        self._as_built = memory.Attributes(parts.nested(dataset) if is_watched else ())
        self._was_opened = False
        self.forget()

    def forget(self) -> None:
        self._raw: Iterator[Any] = iter(())
        self._epoch, self._given, self._has_ended, self._has_jumped = -1, 0, False, False
        self._sketches: dict[int, Any] = {}
        self._opening: dict[str, Any] = {}
        self._of_workers: dict[int, Any] = {}
        # The first batch of the first epoch, and whether that of a later one has differed.
        self._first: Any = None
        self._varies: bool | None = None
        if self._was_opened:
            self._rewind()

    def _states(self) -> list[tuple[Any, Any]]:
        # Workers move only their own copies, and would take this process's state for theirs.
        roots = None if self.workers else self._dataset, *self.samplers
        found = parts.outermost_with("load_state_dict", *roots)
        states = ((each, _state(each)) for each in found if not isinstance(each, DataLoader))
        return [(each, state) for each, state in states if state]

    def _rewind(self, states: list[tuple[Any, Any]] | None = None) -> None:
        _drop_pending_state(self.loader)
        for part, state in self._pristine if states is None else states:
            part.load_state_dict(_copy(state))

    def items(self, start: Start) -> Iterator[Any]:
        if not self.can_start:
            raise DataError(
                f"this {type(self.loader).__name__} can be read only once, and cannot go to batch "
                f"{start.batches} of epoch {start.epoch}. Pass an iterable that can start again."
            )
        mark = start.mark or (self._opening if self._epoch == start.epoch else {})
        self._first, self._varies = mark.get("first", self._first), mark.get("varies", self._varies)
        self._of_workers = dict(mark.get("workers", self._of_workers))
        self._epoch, self._given, self._sketches = start.epoch, start.batches, {}
        self._has_ended = self._has_jumped = False
        was_opened, self._was_opened, self.doubt = self._was_opened, True, None
        jump = mark.get("jump") if mark.get("batches") == start.batches else None
        if not start.batches:
            self._open_at_the_start(start, mark, was_opened)
        elif jump and self._trusts_state and jump.get("workers", self.workers) == self.workers:
            self._jump(start, mark, jump)
        else:
            self._read_again(start, mark, start.batches, was_opened)
            if jump and mark.get("has jumped") and digest(jump["state"]) != self._state_digest():
                raise Mismatch(
                    f"its stream jumped to a saved state earlier in epoch {start.epoch}, and has "
                    "another when it is read again. Pass trust_state=True as before"
                )
        return self._batches(self._raw)

    def _state_digest(self) -> str:
        return digest(_state(self.holder))

    def _batches(self, raw: Iterator[Any]) -> Iterator[Any]:
        try:
            for batch in raw:
                self._given += 1
                yield batch
            self._has_ended = True
        finally:
            if self._raw is raw:  # it refers to this object, and its workers must end with the feed
                self._raw = iter(())

    def load(self, steps: Steps, seed: int) -> Iterator[MicroBatches]:
        return itertools.starmap(MicroBatches, steps)

    def _read(
        self, first: int, sizes: Iterable[int] | None = None, expected: Mapping[int, Any] = {}
    ) -> Iterator[Any]:
        """The loader's batches, seeded as those from `first` on, and of these `sizes` if given."""
        loader, batches = self._loader_with(sizes), None
        generators = self.sampler_generators if loader is self.loader else []
        epoch_seed = derive_seed(self.seed, self._epoch)
        for position in itertools.count(first):
            seed = derive_seed(epoch_seed, self.stream, position)
            with Seeded(seed), memory.restored(generators) if generators else _AS_IT_IS:
                memory.reseed(generators, seed)
                batches = self._iterate(loader) if batches is None else batches
                if (batch := next(batches, _END)) is _END:
                    return
            if not position & (position - 1):  # few enough to cost nothing
                self._sketches[position] = fingerprints.sketch(batch)
                if position in expected and not _is_like(expected[position], batch):
                    raise Mismatch(
                        f"read again, its stream has another batch at {position} of epoch "
                        f"{self._epoch}. {_ADVICE}"
                    )
            yield batch

    def _loader_with(self, sizes: Iterable[int] | None) -> Any:
        loader, dataset = self.loader, self._dataset
        if sizes is not None:
            return rebuilt(loader, _Rebatched(dataset, sizes, loader.drop_last), batch_size=None)
        if not (self._is_plain and self.workers):
            return loader
        # Anew, as workers that persist would carry their random streams over from earlier epochs.
        setup = WorkerSetup(dataset, loader.worker_init_fn)
        if not self._remembers_in_workers:
            batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            return rebuilt(loader, dataset, worker_init_fn=setup, **batching)
        batches = dataset
        if loader.batch_size is not None:
            batches = _Rebatched(dataset, _Repeated(loader.batch_size), loader.drop_last)
        inside = _Remembering(dataset, batches, loader.collate_fn, dict(self._of_workers))
        return rebuilt(loader, inside, worker_init_fn=setup, batch_size=None, collate_fn=unchanged)

    def _iterate(self, loader: Any) -> Iterator[Any]:
        if not self._remembers_in_workers:
            return iter(self._once or loader)

        def unpacked(messages: Iterator[Any]) -> Iterator[Any]:
            for batches, memories in messages:
                self._of_workers |= memories
                yield from batches

        return unpacked(iter(loader))

    def _memory(self) -> dict[str, Any]:
        """All that it remembers, between two passes."""
        state = _storable(_state(self._dataset)) if self._remembers_by_state else None
        return _attributes(self._as_built) | {"memory": state, "workers": dict(self._of_workers)}

    def _recall(self, mark: Mapping[str, Any]) -> None:
        if mark.get("memory") and self._remembers_by_state:
            self._dataset.load_state_dict(_copy(mark["memory"]))
        self._as_built.put_back(mark.get("moves", ()))

    def _open_at_the_start(self, start: Start, mark: Mapping[str, Any], was_opened: bool) -> None:
        if not was_opened:
            _drop_pending_state(self.loader)
        self._recall(mark)
        self.begin(start)
        self._opening = self._memory() | {"generators at the start": self.generator_states()}
        has_lost = mark.get("is incomplete", False) and not was_opened
        self._raw = self._checking_the_first(self._read(0), has_lost)

    def _checking_the_first(self, batches: Iterator[Any], has_lost: bool) -> Iterator[Any]:
        """Nothing is read ahead between epochs, so only a return to the first one can be seen."""
        has_lost |= any(each["is incomplete"] for each in self._of_workers.values())
        for batch in itertools.islice(batches, 1):
            if self._first is None:
                self._first = self._sketches[0]
            elif self._epoch and not _is_like(self._first, batch):
                self._varies = True
            elif self._epoch and has_lost and self._varies is not False:
                where = "between two passes of a persistent worker" if self.workers else "in a save"
                self.doubt = (
                    f"epoch {self._epoch} begins as the first did, and the stream remembers more "
                    f"than can be kept {where}. Give {type(self._dataset).__name__} a method "
                    "set_epoch(epoch), and derive its order from that"
                )
            elif self._epoch:
                self._varies = bool(self._varies)
            yield batch
        yield from batches

    def _jump(self, start: Start, mark: Mapping[str, Any], jump: Mapping[str, Any]) -> None:
        if self.is_wary:
            self._read_again(start, mark, 1, True)
            self._given, self._once = start.batches, self._once and _Once(self.loader)
        self.set_epoch(start.epoch)
        has_ended = mark.get("read", start.batches) < start.batches
        try:
            # A loader would keep an ended state for its next pass.
            if not has_ended or self.holder is self._dataset:
                self.holder.load_state_dict(_copy(jump["state"]))
        except Exception as error:
            raise Mismatch(f"its stream does not take the saved state: {error!r:.200}") from error
        if jump["generators"]:
            memory.put_back(parts.generators_of(self.loader), jump["generators"])
        self._has_jumped, self._sketches = True, dict(mark["digests"])
        self._given, self._opening = mark.get("read", start.batches), _opening_in(mark)
        self._raw = iter(()) if has_ended else self._read(start.batches)

    def _read_again(
        self, start: Start, mark: Mapping[str, Any], count: int, was_opened: bool
    ) -> None:
        if not was_opened or mark:  # a loader that is in `objects` too has been moved
            self._rewind()
        self._recall(mark)
        self.set_epoch(start.epoch)
        memory.put_back(parts.generators_of(self.loader), mark.get("generators at the start", ()))
        self._opening = self._memory() | {"generators at the start": self.generator_states()}
        sizes = None
        if start.is_redealt:
            past = (size for count, size in start.runs for _ in range(count))
            sizes = itertools.chain(past, itertools.repeat(self.batch_size))
        self._raw = self._read(0, sizes, mark.get("digests", {}))
        with self._keeping(_KEPT if mark else 0):
            self._given = self._pass_over(count)
        # A checkpoint that does not say how many it had read has at least its digests.
        had = mark.get("read", 1 + max(mark.get("digests", ()), default=-1))
        if self._given < min(had, count):
            raise Mismatch(
                f"read again, its stream ends after {self._given} batches of epoch {start.epoch}, "
                f"and it had {had}. {_ADVICE}"
            )

    def _pass_over(self, count: int) -> int:
        read, patience = 0, time.monotonic() + _LONG_SECONDS
        for read, _ in enumerate(itertools.islice(self._raw, count), 1):
            progress.tick()
            if patience and read < count and (count >= _LONG_WAY or time.monotonic() > patience):
                patience = 0
                needs = "" if self.holder is not None else "Give it a state_dict. "
                warnings.warn(
                    f"the stream's first {count:,} batches are being read again. {needs}If that "
                    "state holds all that the stream has buffered, Feed(trust_state=True) jumps.",
                    stacklevel=2,
                )
        return read

    @contextmanager
    def _keeping(self, batches: float) -> Iterator[None]:
        once = self._once or _Once(iter(()))
        before, once.room = once.room, max(once.room, batches)
        try:
            yield
        finally:
            once.room = before

    def mark(self, start: Start) -> dict[str, Any]:
        mark = {"batches": start.batches, "first": self._first, "varies": self._varies}
        if not start.batches:
            if self._epoch == start.epoch:  # it has been opened, and perhaps read
                states = {"generators": self._opening["generators at the start"]}
                return mark | self._opening | states
            return super().mark(start) | mark | (self._memory() if self._was_opened else {})
        if self._epoch != start.epoch:
            return dict(start.mark or mark)
        mark |= self._opening | {"read": min(self._given, start.batches)}
        mark["digests"] = {n: each for n, each in self._sketches.items() if n < start.batches}
        mark["has jumped"] = self._has_jumped
        is_here = self._given == start.batches or (self._has_ended and self._given < start.batches)
        if is_here and self.holder is not None and (state := _storable(_state(self.holder))):
            generators = self.generator_states()
            mark["jump"] = {"state": state, "generators": generators, "workers": self.workers}
        return mark

    @property
    def can_start(self) -> bool:  # type: ignore[override]
        return self._once is None or self._once.can_start

    @contextmanager
    def on_trial(self) -> Iterator[Self]:
        states = self._states()
        with super().on_trial() as trial, self._keeping(float("inf")):
            try:
                trial.forget()
                yield trial
            finally:
                trial._raw = iter(())
                self._rewind(states)

    order_may_vary = True

    def order_of(self, start: Start) -> Any:
        return self._sketches.get(0)

    def is_order(self, noted: Any, start: Start) -> bool:
        return not fingerprints.differ(noted, self._sketches.get(0, noted))

    def length(self) -> int | None:
        if not hasattr(self._dataset, "__len__") or hasattr(self._dataset, "set_epoch"):
            return None
        with suppress(TypeError):
            return len(self._dataset)
        return None


def _opening_in(mark: Mapping[str, Any]) -> dict[str, Any]:
    names = "memory", "moves", "workers", "generators at the start"
    return {name: mark[name] for name in names if name in mark}


def _attributes(as_built: memory.Attributes) -> dict[str, Any]:
    """A counter may be about a cache, so it is kept only if nothing else has changed."""
    moves = as_built.moves()
    if not as_built.has_more():
        return {"moves": moves, "is incomplete": False}
    return {"moves": [], "is incomplete": any(moves) or as_built.has_iterator()}


def _is_like(saved: Any, batch: Any) -> bool:
    if isinstance(saved, str):  # as format 2 has it
        return saved == digest(batch)
    return not fingerprints.differ(saved, fingerprints.sketch(batch))


def _state(holder: Any) -> Any:
    with suppress(Exception):
        return _copy(holder.state_dict())
    return None


def _copy(state: Any) -> Any:
    """`deepcopy`, which takes longer over a small state than a loader takes to start."""
    if type(state) is dict:
        return {key: _copy(each) for key, each in state.items()}
    return state if state is None or type(state) in (bool, int, float, str) else deepcopy(state)


def _storable(state: Any) -> Any:
    """The state, or None if no checkpoint could hold it."""
    with suppress(Exception):
        tree.split(state, "the stream")
        return state
    return None


def _drop_pending_state(loader: Any) -> None:
    """torchdata's loader keeps a loaded state, or an iterator made to save, for its next pass."""
    if hasattr(loader, "next_iter_state"):
        loader.load_state_dict({})
        loader.next_iter_state = None


class _Once:
    """An iterator. It can start again for as long as it has had `room` to keep all that it gave."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator, self._kept = iterator, list[Any]()
        self.room: float = 0
        self.can_start = True

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(itertools.chain(self._kept[:], self._iterator)):
            if number >= self.room:
                self._kept, self.can_start = [], False
            elif self.can_start and number == len(self._kept):
                self._kept.append(batch)
            yield batch


@define
class _Repeated:
    """`itertools.repeat`, which Python 3.14 cannot pickle for a worker."""

    size: int

    def __iter__(self) -> Iterator[int]:
        return itertools.repeat(self.size)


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
class _Remembering(IterableDataset[Any]):
    """In a new worker, it gives the dataset the memory that a persistent one would have kept.

    Each item has a batch or none, and the worker's memory after its first batch and at its end.
    """

    dataset: Any
    batches: Iterable[Any]
    collate: Callable[[Any], Any]
    memories: Mapping[int, Any]

    def __iter__(self) -> Iterator[Any]:
        worker: int = get_worker_info().id  # type: ignore[union-attr]
        as_built = memory.Attributes(parts.nested(self.dataset))
        generators = parts.generators(self.dataset)
        if earlier := self.memories.get(worker):
            as_built.put_back(earlier["moves"])
            memory.put_back(generators, earlier["generators"])

        def remembered() -> dict[int, Any]:
            return {worker: _attributes(as_built) | {"generators": memory.states_of(generators)}}

        for number, batch in enumerate(self.batches):
            yield [self.collate(batch)], {} if number else remembered()
        yield [], remembered()
