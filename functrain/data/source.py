"""Where an epoch's batches come from, in the order that all ranks share."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from functrain.data import parts
from functrain.errors import ResumeWarning
from functrain.tensors.batches import MicroBatches
from functrain.tensors.digests import digest
from functrain.tensors.rng import Seeded, derive_seed, nth_seed

# For each step, this rank's items and how many of them are fillers.
Steps = Iterable[tuple[list[Any], int]]


@frozen
class Start:
    """How far an epoch has come, in `runs` of (batches, their size) over all ranks.

    `is_redealt` says that the rest of it is no longer in the loader's own batches. `mark` is what
    the source noted at the checkpoint, if that was in this epoch.
    """

    epoch: int
    runs: tuple[tuple[int, int], ...] = ()
    is_redealt: bool = False
    mark: Mapping[str, Any] | None = None

    @property
    def batches(self) -> int:
        return sum(count for count, _ in self.runs)

    @property
    def samples(self) -> int:
        return sum(count * size for count, size in self.runs)

    def after(self, count: int, size: int) -> "Start":
        runs = self.runs
        if runs and runs[-1][1] == size:
            runs, count = runs[:-1], count + runs[-1][0]
        return evolve(self, runs=(*runs, (count, size)) if count else runs)


class Source:
    """A list of ready batches, or something like one. Subclasses are for other loaders.

    `stream` varies the augmentation, for a rank that has data of its own. `batch_size` is 0 if it
    is unknown or varies. `can_rebatch` says that the order of samples does not depend on it.
    """

    batch_size, can_rebatch = 0, False

    def __init__(self, loader: Any, seed: int, stream: int) -> None:
        self.loader, self.seed, self.stream = loader, seed, stream

    def items(self, start: Start) -> Iterator[Any]:
        """What `load` makes each batch from, from `start` to the epoch's end."""
        if type(self.loader) in (list, tuple):
            return itertools.islice(self.loader, start.batches, None)
        self.begin(start)
        seed = derive_seed(derive_seed(self.seed, start.epoch), self.stream)
        return ((nth_seed(seed, n), n) for n in range(start.batches, len(self.loader)))

    def load(self, steps: Steps, seed: int) -> Iterator[MicroBatches]:
        if type(self.loader) in (list, tuple):
            return itertools.starmap(MicroBatches, steps)
        seeded = Seeded()

        def load(job: tuple[int, int]) -> Any:
            with seeded(job[0]):
                return self.loader[job[1]]

        return (MicroBatches(map(load, jobs), fillers) for jobs, fillers in steps)

    def begin(self, start: Start) -> None:
        """Tell the loader its epoch, and put its private generators where they were saved."""
        mark = start.mark or {}
        states = mark.get("generators") if mark.get("batches") == start.batches else None
        # A dataset may reseed them in set_epoch, which had or had not been called by then.
        if states and not start.batches:
            parts.put_back(parts.generators_of(self.loader), states)
        parts.set_epoch(self.loader, start.epoch)
        if states and start.batches:
            parts.put_back(parts.generators_of(self.loader), states)

    def mark(self, start: Start) -> dict[str, Any]:
        """What lets a new process go on from `start`, and see whether it does."""
        return {"batches": start.batches, "generators": self.generator_states()}

    def generator_states(self) -> list[Any]:
        """Workers draw from copies, which cannot be reached."""
        has_workers = getattr(self.loader, "num_workers", 0)
        return [] if has_workers else parts.states_of(parts.generators_of(self.loader))

    def rewind(self) -> None:
        """Undo a reading that was only a trial."""

    def length(self) -> int | None:
        """A size that changes if the data does, and not with the batch size."""
        return len(self.loader)

    def sample(self) -> Any:
        """Something that is the same on all ranks only if they have the same data."""
        with parts.restored(parts.generators_of(self.loader)), Seeded()(0):
            return digest(self.loader[0]) if len(self.loader) else None


def is_sequence(loader: Any) -> bool:
    return isinstance(loader, Sequence) or hasattr(loader, "shape")


def warn_inexact(problem: str) -> None:
    warnings.warn(
        f"the feed does not go on as it was saved: {problem}", ResumeWarning, stacklevel=2
    )
