"""Loads chosen batches of a DataLoader, each under random streams seeded for it alone."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from attrs import frozen
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from functrain.data.workers import obey_only_the_parent
from functrain.errors import DataError
from functrain.tensors.random_streams import Seeded, derive_seed, seed_host
from functrain.tensors.torch_private import pin_memory

# Samplers run under their own streams too. Swapping those for each batch would be slow.
_SAMPLER_CHUNK = 256

Job = tuple[int, Any]  # a seed, and the indices of a batch


def is_indexed(loader: Any) -> bool:
    """Whether batches can be loaded out of turn. A subclass with its own `__iter__` is opaque."""
    return _is_plain(loader) and not isinstance(loader.dataset, IterableDataset)


def _is_plain(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def _samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None)
    inner = (getattr(each, "sampler", None) for each in (batch_sampler, sampler))
    found = {id(each): each for each in (batch_sampler, sampler, *inner) if each is not None}
    return list(found.values())


def distributed_sampler(loader: Any) -> Any:
    return next((each for each in _samplers(loader) if isinstance(each, DistributedSampler)), None)


def index_sampler(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def set_epoch(loader: Any, epoch: int) -> None:
    for each in (loader, getattr(loader, "dataset", None), *_samplers(loader)):
        if each is not None and hasattr(each, "set_epoch"):
            each.set_epoch(epoch)


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(each, "generator", None) for each in (loader, *_samplers(loader)))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def _seed_generators(loader: Any, seed: int) -> None:
    for index, generator in enumerate(_generators(loader)):
        generator.manual_seed(derive_seed(seed, "generator", index))


@contextmanager
def generators_restored(loader: Any) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in _generators(loader)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def index_batches(loader: Any, seed: int) -> Iterator[Any]:
    """What the loader's sampler yields, as a function of `seed` alone. It may be endless."""
    seeded = Seeded()
    batches = None
    for chunk in itertools.count():
        chunk_seed = derive_seed(seed, "order", chunk)
        # The generator may be shared with another loader, or be drawn from by the training code.
        with seeded(chunk_seed), generators_restored(loader):
            _seed_generators(loader, chunk_seed)
            batches = iter(index_sampler(loader)) if batches is None else batches
            drawn = [_own(each) for each in itertools.islice(batches, _SAMPLER_CHUNK)]
        yield from drawn
        if len(drawn) < _SAMPLER_CHUNK:
            return


def _own(indices: Any) -> Any:
    return list(indices) if type(indices) is list else indices  # a sampler may reuse its list


def streamed_batches(loader: Any, seed: int, stream: int) -> Iterator[Any]:
    """The batches of a loader that can only be read in order. `stream` varies the augmentation."""
    seeded = Seeded()
    if _is_plain(loader) and loader.num_workers:
        # Anew, as workers that persist would carry their random streams over from earlier epochs.
        setup = _WorkerSetup(loader.dataset, loader.worker_init_fn)
        batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        loader = rebuilt(loader, worker_init_fn=setup, **batching)
    batches = None
    for position in itertools.count():
        batch_seed = derive_seed(seed, stream, position)
        with seeded(batch_seed), generators_restored(loader):
            _seed_generators(loader, batch_seed)
            batches = iter(loader) if batches is None else batches
            try:
                batch = next(batches)
            except StopIteration:
                return
        yield batch


def rebuilt(loader: Any, **options: Any) -> Any:
    """A loader with the same dataset, collate function and workers, reading it in order."""
    shared = {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
    return DataLoader(loader.dataset, **(shared | _worker_options(loader) | options))


def _worker_options(loader: Any) -> dict[str, Any]:
    names = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
    return {name: getattr(loader, name) for name in names}


@frozen
class _Batches:
    """A dataset whose keys are jobs and whose items are whole batches."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool

    def fetch(self, indices: Any) -> Any:
        if not self.batched:
            return self.collate(self.dataset[indices])
        if getattr(self.dataset, "__getitems__", None):
            return self.collate(self.dataset.__getitems__(indices))
        dataset = self.dataset
        return self.collate([dataset[index] for index in indices])

    def __getitem__(self, job: Job) -> Any:
        seed_host(job[0])
        return self.fetch(job[1])


@frozen
class _WorkerSetup:
    dataset: Any
    users_setup: Callable[[int], object] | None

    def __call__(self, worker: int) -> None:
        # Users' code expects to find its own dataset here, not our wrapper.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        obey_only_the_parent()
        if self.users_setup is not None:
            self.users_setup(worker)


def _unchanged(batch: Any) -> Any:
    return batch


class _Jobs:
    """A sampler that can be given new work, so that persistent workers can be kept."""

    jobs: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.jobs)


def _tables(loader: Any) -> TensorDataset | None:
    """Rows of tensors involve no chance, so they need no seeding and can be taken all at once."""
    is_plain = type(loader.dataset) is TensorDataset and loader.collate_fn is default_collate
    if not is_plain or type(loader.batch_sampler) is not BatchSampler:
        return None
    is_dense = all(each.layout == torch.strided for each in loader.dataset.tensors)
    return loader.dataset if is_dense else None


class IndexedLoader:
    """Does jobs with the dataset, collate function and workers of a map-style DataLoader."""

    def __init__(self, loader: Any) -> None:
        self._batches = _Batches(
            loader.dataset, loader.collate_fn, loader.batch_sampler is not None
        )
        self._pin = loader.pin_memory and torch.accelerator.is_available()
        self._jobs = _Jobs()
        self._seeded, self._tables = Seeded(), _tables(loader)
        self.has_workers = loader.num_workers > 0
        if self.has_workers:
            self._workers: DataLoader[Any] = DataLoader(
                self._batches,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._jobs,
                collate_fn=_unchanged,
                worker_init_fn=_WorkerSetup(loader.dataset, loader.worker_init_fn),
                # Workers that persist have a copy of the dataset, which would miss set_epoch.
                persistent_workers=loader.persistent_workers
                and not hasattr(loader.dataset, "set_epoch"),
                generator=torch.Generator(),
                **_worker_options(loader),
            )

    def load_here(self, job: Job) -> Any:
        if self._tables is not None:
            rows = torch.tensor(job[1], dtype=torch.long)
            batch = [table[rows].contiguous() for table in self._tables.tensors]
            return pin_memory(batch) if self._pin else batch
        with self._seeded(job[0]):
            try:
                batch = self._batches.fetch(job[1])
            except StopIteration as error:  # which would pass for the end of the group
                raise DataError("the dataset or collate function raised StopIteration") from error
        return pin_memory(batch) if self._pin else batch

    def load_in_workers(self, jobs: Iterable[Job]) -> Iterator[Any]:
        self._jobs.jobs = jobs
        return iter(self._workers)


def is_sequence(loader: Any) -> bool:
    """Whether this is a list of ready batches, or something like one."""
    if isinstance(loader, DataLoader | IterableDataset):
        return False
    return isinstance(loader, Sequence) or hasattr(loader, "shape")
