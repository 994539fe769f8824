"""A feed's place in an epoch, in terms that outlive a change of batch size or ranks."""

from collections.abc import Mapping
from typing import Any

from attrs import evolve, frozen

from functrain.core.state import TrainState
from functrain.data.dealing import Dealer
from functrain.data.source import Start, warn_inexact
from functrain.data.streams import Stream


@frozen
class BatchLayout:
    """What a position was counted under. `workers` is 0 where their number changes nothing."""

    kind: str
    seed: int
    length: int | None
    batch_size: int
    workers: int
    ranks: int
    width: int
    is_split: bool
    is_shared: bool

    @classmethod
    def of(cls, dealer: Dealer, ranks: int) -> "BatchLayout":
        source = dealer.source
        workers = source.workers if isinstance(source, Stream) else 0
        sizes = source.length(), source.batch_size, workers, ranks, dealer.width
        return cls(type(source).__name__, source.seed, *sizes, dealer.is_split, dealer.is_shared)


@frozen
class Anchor:
    """After `batch` steps of its epoch the data had come to `start`. Later steps count from it."""

    batch: int
    start: Start
    has_changed: bool = False

    def is_at(self, state: TrainState) -> bool:
        return state.batch == self.batch and state.epoch == self.start.epoch

    def to_plain(self) -> dict[str, Any]:
        start = self.start
        place = {"epoch": start.epoch, "batch": self.batch, "runs": start.runs}
        return place | {"is_redealt": start.is_redealt, "mark": start.mark}

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any], now: BatchLayout, dealer: Dealer) -> "Anchor":
        """The same place under the layout that there is `now`, with a warning if it has none."""
        then = BatchLayout(**saved["layout"])
        start = Start(saved["epoch"], tuple(saved["runs"]), saved["is_redealt"], saved["mark"])
        can_rebatch = dealer.source.can_rebatch and then.batch_size > 0
        # A DistributedSampler's own batches fit only the ranks that they were made for.
        is_divided = (then.is_split and then.is_shared) or (now.is_split and now.is_shared)
        is_moved = is_divided and (then.width, then.is_split) != (now.width, now.is_split)
        if start.batches and (then.batch_size != now.batch_size or is_moved):
            start = evolve(start, is_redealt=True)
        problem = _problem(then, now, start, can_rebatch)
        if start.is_redealt and not can_rebatch:
            # As near as whole batches come without skipping.
            is_known = then.batch_size and now.batch_size
            batches = start.samples // now.batch_size if is_known else start.batches
            start = Start(start.epoch).after(batches, now.batch_size)
        if problem:
            warn_inexact(problem)
        is_rebatched = (then.batch_size, then.workers) != (now.batch_size, now.workers)
        is_resplit = not (then.is_shared and now.is_shared) and then.ranks != now.ranks
        if problem or is_resplit or (is_rebatched and not can_rebatch):
            start = evolve(start, mark=None)  # it could only say the same, or not apply
        return cls(saved["batch"], start, then != now)


def _problem(then: BatchLayout, now: BatchLayout, start: Start, can_rebatch: bool) -> str | None:
    if then.seed != now.seed:
        return f"its seed was {then.seed} and is {now.seed}, so order and augmentation differ."
    is_comparable = (then.ranks, then.is_shared) == (now.ranks, now.is_shared) or (
        then.is_shared and now.is_shared
    )
    change = None
    if not is_comparable:
        change = f"each rank has its own data, and the ranks were {then.ranks} and are {now.ranks}"
    elif then.length != now.length or then.kind != now.kind:
        what = "batches" if now.kind == "Source" else "samples"
        return (
            f"its loader had {then.length} {what} and is now another, with {now.length}, so "
            "samples may be repeated or skipped."
        )
    elif then.workers != now.workers:
        change = f"its stream had {then.workers} workers and has {now.workers}"
    elif start.is_redealt and not can_rebatch:
        change = "its batch size or ranks have changed, and this loader's order depends on them"
    if change and start.batches:
        return (
            f"{change}, so the rest of epoch {start.epoch} may repeat or skip samples. Change "
            "that between epochs, or change accumulate instead."
        )
    return None
