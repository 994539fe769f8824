"""Metrics on their way to a mean over the ranks, in a form whose size does not depend on them."""

from collections.abc import Mapping

from functrain.distributed.ranks import Ranks

# For each name: the sum, how many ranks have it, and their value if they all have the same.
Sums = dict[str, tuple[float, int, float | None]]


def as_sums(metrics: Mapping[str, float]) -> Sums:
    return {name: (value, 1, value) for name, value in metrics.items()}


def add_sums(left: Sums, right: Sums) -> Sums:
    sums = left | right
    for name in left.keys() & right.keys():
        (total, count, agreed), (their_total, their_count, theirs) = left[name], right[name]
        sums[name] = total + their_total, count + their_count, agreed if agreed == theirs else None
    return sums


def as_means(sums: Sums) -> dict[str, float]:
    """Each metric's mean over the ranks that have it. Equal values come through unrounded."""
    return {
        name: total / count if agreed is None else agreed
        for name, (total, count, agreed) in sums.items()
    }


def mean_over_ranks(metrics: Mapping[str, float], ranks: Ranks) -> dict[str, float]:
    means: dict[str, float] = ranks.combine(as_sums(metrics), add_sums, as_means)
    return means
