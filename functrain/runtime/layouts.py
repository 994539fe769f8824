"""What a run must know when its ranks hold parts of one model, and so work on the same batches."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from functrain.checkpoint.program import Change
from functrain.data.feed import Feed
from functrain.distributed.ranks import Ranks
from functrain.serialization.objects import module_of
from functrain.tensors.parallelism import SHARE_BATCHES, Division


class Layout(NamedTuple):
    """`data` are the ranks with batches of their own, if that is not all of the run's.

    Where ranks hold parts of one model, a feed may deal its batches among `most` of them.
    """

    data: Ranks | None = None
    is_pipeline: bool = False
    most: float = math.inf

    def objections(self, feeds: Sequence[Feed]) -> list[Change]:
        text = f"ranks with parts of one model would be dealt different batches. {SHARE_BATCHES}"
        return [Change("data_group", text)] * any(e._dealer.width > self.most for e in feeds)


def find_layout(
    objects: Mapping[str, Any], feeds: Sequence[Feed], ranks: Ranks, *, has_stages: bool
) -> Layout:
    """On every rank. `has_stages` says that the ranks' models have different keys."""
    if ranks.size == 1:
        return Layout()
    division = Division(nn.ModuleList(m for m in map(module_of, objects.values()) if m is not None))
    copies = division.data_ranks()
    # Stages with the same names look like replicas that are averaged now and then.
    may_have_stages = "torch.distributed.pipelining" in sys.modules and copies.size < ranks.size
    widest = max((feed._ranks for feed in feeds), key=lambda each: each.size, default=ranks)
    is_narrow = division.data is not None or widest.size < ranks.size
    is_pipeline = has_stages or (may_have_stages and is_narrow)
    if not (is_pipeline or division.peers):
        return Layout(widest if widest.size < ranks.size else None)
    parts = math.prod(each.size for each in division.peers) * (2 if is_pipeline else 1)
    most = ranks.size // parts if division.data is None else copies.size
    return Layout(widest if widest.size < ranks.size else copies, is_pipeline, most)
