"""Sums counts over ranks, on the host."""

from collections.abc import Mapping

from functrain.core.counts import Count
from functrain.distributed.ranks import Ranks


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
