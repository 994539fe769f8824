"""Turns the counts that come out of a pure step's stages into its `Count` metrics."""

from collections.abc import Sequence

import torch

from functrain.core.counts import Count, add_up, as_nothing
from functrain.distributed.reductions import Totals
from functrain.functional.gradient import Counted


def total_counts(
    batches: Sequence[Counted], fillers: int, members: tuple[int, ...], totals: Totals | None
) -> dict[str, Count]:
    """The sums over micro-batches and ranks. A stack has a tensor, with each member's own."""
    if not members:
        return _total(batches, fillers, totals)
    on_host = [{key: values.cpu() for key, values in batch.items()} for batch in batches]
    by_member = [
        _total([{key: each[index] for key, each in b.items()} for b in on_host], fillers, totals)
        for index in range(members[0])
    ]
    return {
        name: Count(torch.tensor([own[name].value for own in by_member], device="cpu"), summed)
        for name, (_, summed) in by_member[0].items()
    }


def _total(batches: Sequence[Counted], fillers: int, totals: Totals | None) -> dict[str, Count]:
    parts = [{name: Count(n, summed) for (name, summed), n in each.items()} for each in batches]
    real = len(parts) - fillers
    sums = add_up([*parts[:real], *map(as_nothing, parts[real:])])
    return sums if totals is None else totals(sums)
