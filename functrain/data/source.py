"""Where an epoch's batches come from, in the order that all ranks share."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from functrain.data import fingerprints, memory, parts
from functrain.data.position import Start
from functrain.errors import DataError
from functrain.tensors.batches import MicroBatches
from functrain.tensors.rng import Seeded, derive_seed, nth_seed

# For each step, this rank's items and how many of them are fillers.
Steps = Iterable[tuple[list[Any], int]]


class Mismatch(DataError):
    """A loader does not give again what it gave before a checkpoint."""


class Source:
    """A list of ready batches, or something like one. Subclasses are for other loaders.

    Its dealer sets the `seed`, and `stream`, which varies the augmentation for a rank that has data
    of its own. `batch_size` is 0 if it is unknown or varies. `can_rebatch` says that the order of
    samples does not depend on it.
    """

    batch_size, workers, can_rebatch = 0, 0, False
    #: Whether it can be read from its start once more.
    can_start = True
    #: Whether even a trusted state may be that of other data, so that the first batch must agree.
    is_wary = False
    #: Whether an epoch's order may depend on more than the seed and the epoch's number.
    order_may_vary = False
    #: Why the epoch that has just begun is not the one that an unbroken run would have.
    doubt: str | None = None

    def __init__(self, loader: Any) -> None:
        self.loader, self.stream, self.seed = loader, 0, 0
        self.samplers = parts.samplers(loader)
        self.sampler_generators = parts.sampler_generators(loader, self.samplers)
        self.splitter = parts.splitting_sampler(self.samplers)
        self.is_list = type(loader) in (list, tuple)

    def items(self, start: Start) -> Iterator[Any]:
        """What `load` makes each batch from, from `start` to the epoch's end, or a `Mismatch`."""
        if self.is_list:
            for index, saved in (start.mark or {}).get("coming", ()):
                if index < len(self.loader) and fingerprints.differ(saved, self._sketch(index)):
                    raise Mismatch(f"the list has another batch at {index}")
            return itertools.islice(self.loader, start.batches, None)
        self.begin(start)
        seed = derive_seed(derive_seed(self.seed, start.epoch), self.stream)
        return ((nth_seed(seed, n), n) for n in range(start.batches, len(self.loader)))

    def load(self, steps: Steps, seed: int) -> Iterator[MicroBatches]:
        if self.is_list:
            return itertools.starmap(MicroBatches, steps)

        def load(job: tuple[int, int]) -> Any:
            with Seeded(job[0]):
                return self.loader[job[1]]

        return (MicroBatches(map(load, jobs), fillers) for jobs, fillers in steps)

    def begin(self, start: Start) -> None:
        """Tell the loader its epoch, and put its private generators where they were saved."""
        mark = start.mark or {}
        states = mark.get("generators") if mark.get("batches") == start.batches else None
        # A dataset may reseed them in set_epoch, which had or had not been called by then.
        if states and not start.batches:
            memory.put_back(parts.generators_of(self.loader), states)
        self.set_epoch(start.epoch)
        if states and start.batches:
            memory.put_back(parts.generators_of(self.loader), states)

    def set_epoch(self, epoch: int) -> None:
        parts.tell_epoch(epoch, self.loader, getattr(self.loader, "dataset", None), *self.samplers)

    def mark(self, start: Start) -> dict[str, Any]:
        """What lets a new process go on from `start`, and see whether it does."""
        mark = {"batches": start.batches, "generators": self.generator_states()}
        if self.is_list and 0 < start.batches < len(self.loader):  # a loop may shuffle its list
            mark["coming"] = [(n, self._sketch(n)) for n in (start.batches, len(self.loader) - 1)]
        return mark

    def _sketch(self, index: int) -> list[Any]:
        return fingerprints.sketch(self.loader[index])

    def shuffles_by_the_seed(self) -> bool:
        """Whether the order is the feed's own, so that the bare loader would not have had it."""
        seed = self.seed
        try:
            orders = set()
            for self.seed in range(4):
                orders.add(self.first_indices())
            return len(orders) > 1
        finally:
            self.seed = seed

    def generator_states(self) -> list[Any]:
        """Workers draw from copies, which cannot be reached."""
        has_workers = getattr(self.loader, "num_workers", 0)
        return [] if has_workers else memory.states_of(parts.generators_of(self.loader))

    def forget(self) -> None:
        """What is read next follows from nothing that was read before."""

    @contextmanager
    def on_trial(self) -> Iterator[Self]:
        """A source of the same batches, which leaves the loader as it was."""
        roots = self.loader, parts.dataset_of(self.loader), *self.samplers
        before = memory.Attributes(parts.nested(*roots))
        try:
            with memory.restored(parts.generators_of(self.loader)):
                yield copy.copy(self)
        finally:
            before.reset()

    def length(self) -> int | None:
        """A size that changes if the data does, and not with the batch size."""
        return len(self.loader)

    def order_of(self, start: Start) -> Any:
        """JSON that stands for the order of the epoch that is being read, or None."""
        return None

    def is_order(self, noted: Any, start: Start) -> bool:
        """Whether that is what `order_of` gave in another process."""
        return True

    def first_indices(self) -> str | None:
        """Stands for the order in which it gives its samples, where that can be asked."""
        return None


def is_sequence(loader: Any) -> bool:
    return isinstance(loader, Sequence) or hasattr(loader, "shape")
