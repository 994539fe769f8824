"""Metrics, counts and states compared over the ranks, in messages that do not grow with them."""

import json
from collections.abc import Mapping

import xxhash

from functrain.core.counts import Count
from functrain.core.serialize import to_plain
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import RankError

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


class Totals:
    """Every rank must call it equally often, and each may have any names, or none.

    The ranks learn each other's names once. From then on a call is one small sum.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names: list[str] = []

    def __call__(self, counts: Mapping[str, Count]) -> dict[str, Count]:
        """`counts` have host integers. The result has those that any rank gave."""
        message = [int(any(name not in self._names for name in counts))]
        for name in self._names:
            value, summed = counts.get(name, (0, False))
            message += [int(name in counts), *((0, value, 1) if summed else (value, 0, 0))]
        has_new_names, *sums = self._ranks.sum(message)
        if has_new_names:
            self._names = sorted(self._ranks.combine({*self._names, *counts}, set.union))
            return self(counts)
        totals = {}
        for index, name in enumerate(self._names):
            givers, shares, copies, copiers = sums[4 * index : 4 * index + 4]
            if givers:
                # A total that several ranks report is there once, however many they are.
                totals[name] = Count(shares + copies // max(copiers, 1), summed=True)
        return totals


def check_same_state(state: TrainState, ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    fields = to_plain(state)
    fields |= {f"slots[{name!r}]": value for name, value in fields.pop("slots").items()}
    texts = {name: json.dumps(value, sort_keys=True) for name, value in fields.items()}
    if ranks.same(xxhash.xxh3_128_digest(json.dumps(texts, sort_keys=True).encode())):
        return
    digests = ranks.gather(
        {name: xxhash.xxh3_64_digest(each.encode()) for name, each in texts.items()}
    )
    for rank, theirs in enumerate(digests):
        for name in dict.fromkeys([*digests[0], *theirs]):
            if theirs.get(name) != digests[0].get(name):
                values = ranks.gather(texts.get(name, "nothing")[:200])
                raise RankError(
                    f"the ranks disagree on state.{name}: rank 0 has {values[0]}, and rank {rank} "
                    f"has {values[rank]}. Every rank must run the same policy on the same events, "
                    "and a policy must not read the rank, a clock or random numbers."
                )
