"""Loads chosen batches of a DataLoader, each under random streams seeded for it alone."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from attrs import define, field, frozen
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from functrain.data import memory, parts
from functrain.data.workers import ExitNotice, obey_only_the_parent
from functrain.errors import DataError
from functrain.tensors.device_streams import seed_in_worker
from functrain.tensors.devices import can_pin_for, send
from functrain.tensors.rng import Seeded, seed_host
from functrain.tensors.torch_private import pin_memory

Job = tuple[int, Any]  # a seed, and the indices of a batch


def is_plain(loader: Any) -> bool:
    """A subclass with its own `__iter__` is opaque."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def rebuilt(loader: Any, dataset: Any, **options: Any) -> Any:
    """A loader with the same collate function and workers, reading `dataset` in order."""
    names = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
    shared = {name: getattr(loader, name) for name in (*names, "collate_fn", "worker_init_fn")}
    return DataLoader(dataset, **(shared | options))


@define
class _Batches:
    """A dataset whose keys are jobs and whose items are whole batches."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    _generators: list[Any] | None = field(default=None, init=False)

    def fetch(self, indices: Any) -> Any:
        dataset = self.dataset
        try:
            if not self.batched:
                return self.collate(dataset[indices])
            if getattr(dataset, "__getitems__", None):
                return self.collate(dataset.__getitems__(indices))
            return self.collate([dataset[index] for index in indices])
        except StopIteration as error:  # which would pass for the end of the epoch
            raise DataError("the dataset or collate function raised StopIteration") from error

    def __getitem__(self, job: Job) -> Any:
        """In a worker. Its copy of a generator would repeat in every worker and every epoch."""
        if self._generators is None:
            self._generators = parts.generators(self.dataset, self.collate)
        seed_host(job[0])
        seed_in_worker(job[0])
        memory.reseed(self._generators, job[0])
        return self.fetch(job[1])


@frozen
class WorkerSetup:
    dataset: Any
    users_setup: Callable[[int], object] | None
    _notice: ExitNotice = field(factory=ExitNotice, init=False, eq=False)

    def __call__(self, worker: int) -> None:
        # Users' code expects to find its own dataset here, not our wrapper.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        obey_only_the_parent(self._notice)
        if self.users_setup is not None:
            self.users_setup(worker)


def unchanged(batch: Any) -> Any:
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
        self._pin = loader.pin_memory and can_pin_for(
            torch.accelerator.current_accelerator(check_available=True)
        )
        self._jobs = _Jobs()
        self._tables = _tables(loader)
        self.has_workers = loader.num_workers > 0
        if self.has_workers:
            self._workers = rebuilt(
                loader,
                self._batches,
                batch_size=None,
                sampler=self._jobs,
                collate_fn=unchanged,
                worker_init_fn=WorkerSetup(loader.dataset, loader.worker_init_fn),
                # Workers that persist have a copy of the dataset, which would miss set_epoch.
                persistent_workers=loader.persistent_workers
                and not parts.outermost_with("set_epoch", loader.dataset),
                generator=torch.Generator(),
            )

    def load_here(self, job: Job) -> Any:
        if self._tables is not None:
            rows, tables = (
                torch.tensor(job[1], dtype=torch.long, device="cpu"),
                self._tables.tensors,
            )
            batch = [t[rows if t.is_cpu else send(rows, t.device)].contiguous() for t in tables]
        else:
            with Seeded(job[0]):
                batch = self._batches.fetch(job[1])
        return pin_memory(batch) if self._pin else batch

    def load_in_workers(self, jobs: Iterable[Job], seed: int) -> Iterator[Any]:
        """`seed` is where the seeds of new workers come from."""
        self._jobs.jobs = jobs
        self._workers.generator.manual_seed(seed)
        try:
            batches: Iterator[Any] = iter(self._workers)
            return batches
        finally:
            self._jobs.jobs = ()  # they refer to the loader, which must be free to go
