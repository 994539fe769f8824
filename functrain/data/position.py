"""A feed's place in an epoch, and whether it outlives a change of the data or its layout.

It is all pure. `carry_over` decides from what a checkpoint and a new feed say of themselves.
"""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from functrain.core.state import TrainState

_COUNT = itemgetter(0)


class Start(NamedTuple):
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
        return sum(map(_COUNT, self.runs))

    @property
    def samples(self) -> int:
        return sum(count * size for count, size in self.runs)

    def after(self, count: int, size: int) -> "Start":
        if not count:
            return self
        runs = self.runs
        if runs and runs[-1][1] == size:
            runs, count = runs[:-1], count + runs[-1][0]
        return self._replace(runs=(*runs, (count, size)))


class Anchor(NamedTuple):
    """After `batch` steps of its epoch the data had come to `start`. Later steps count from it."""

    batch: int
    start: Start

    def is_at(self, state: TrainState) -> bool:
        return state.batch == self.batch and state.epoch == self.start.epoch

    def to_plain(self) -> dict[str, Any]:
        """Without the mark, which is no JSON."""
        start = self.start
        place = {"epoch": start.epoch, "batch": self.batch, "runs": [*map(list, start.runs)]}
        return place | {"is_redealt": start.is_redealt}

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any]) -> "Anchor":
        runs = tuple(map(tuple, saved["runs"]))
        start = Start(saved["epoch"], runs, saved["is_redealt"], saved.get("mark"))
        return cls(saved["batch"], start)


class BatchLayout(NamedTuple):
    """What a position was counted under. What is None is unknown, and is not compared.

    Args:
        kind: How the loader is read: "Indexed", "Stream", or as a sequence, "Source".
        seed: The feed's.
        length: Its samples, or a sequence's batches.
        batch_size: 0 if it is unknown or varies.
        workers: 0 where their number changes nothing.
        ranks: How many the feed serves.
        width: How many ranks take their batches from the order that a position counts in.
        is_split: Whether each rank's loader gives only that rank's part.
        is_shared: Whether those are parts of one order, which does not depend on the ranks.
        subsets: Stands for the indices of its `Subset`s.
        batches: The loader's length as it was built.
    """

    kind: str
    seed: int
    length: int | None
    batch_size: int
    workers: int
    ranks: int
    width: int
    is_split: bool
    is_shared: bool
    subsets: str | None = None
    batches: int | None = None

    def has_data_like(self, other: "BatchLayout") -> bool:
        """Whether a rank should have the same data under both."""
        if self.is_shared and other.is_shared:
            return True
        return (self.ranks, self.is_shared) == (other.ranks, other.is_shared)

    def gives_batches_like(self, other: "BatchLayout") -> bool:
        its_data = {"length": other.length, "subsets": other.subsets, "batches": other.batches}
        return self._replace(**its_data) == other and not _differ(self.batches, other.batches)  # type: ignore[arg-type]


def carry_over(
    then: BatchLayout, now: BatchLayout, start: Start, *, can_rebatch: bool, may_vary: bool = False
) -> tuple[Start, list[str]]:
    """The same place under the layout that there is `now`, or else the reasons why it has none.

    `can_rebatch` says that the order of samples does not depend on the batch size, and `may_vary`
    that the program gives each epoch other data.
    """
    problems = []
    if then.seed != now.seed:
        problems.append(f"the feed's seed: {then.seed} -> {now.seed}")
    if then.has_data_like(now) and (start.batches or not may_vary):
        if _differ(then.length, now.length):
            unit = "batches" if then.kind == "Source" else "samples"
            problems.append(f"it had {then.length} {unit}, and has {now.length}")
        elif _differ(then.subsets, now.subsets):
            problems.append("a Subset has other indices, as after a random_split with no seed")

    can_rebatch = can_rebatch and then.batch_size > 0
    if start.batches:
        # A DistributedSampler's own batches fit only the ranks that they were made for.
        is_divided = (then.is_split and then.is_shared) or (now.is_split and now.is_shared)
        is_moved = is_divided and (then.width, then.is_split) != (now.width, now.is_split)
        if then.batch_size != now.batch_size or is_moved:
            start = start._replace(is_redealt=True)
        if change := _change_of_order(then, now, start.is_redealt and not can_rebatch):
            problems.append(f"{change}, in the middle of epoch {start.epoch}")
    elif start.mark and not (then.kind == now.kind and then.has_data_like(now)):
        start = start._replace(mark={})  # it is another loader's, or another rank's
    elif start.mark and not can_rebatch and not then.gives_batches_like(now):
        start = start._replace(mark={**start.mark, "order": None})
    return start, problems


def _change_of_order(then: BatchLayout, now: BatchLayout, is_rebatched: bool) -> str | None:
    if not then.has_data_like(now):
        return f"each rank has its own data, and the ranks were {then.ranks} and are {now.ranks}"
    if then.kind != now.kind:
        return "the loader is of another kind"
    if max(1, then.workers) != max(1, now.workers):
        return f"its stream had {then.workers} workers and has {now.workers}"
    if is_rebatched:
        return "the batch size or the ranks have changed, and this loader's order depends on them"
    return None


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other
