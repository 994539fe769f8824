"""Which rate each parameter group gets. It is one pure function, `group_values`.

Each group has a *base*, the value that the program gave it. The narrowest schedule that covers a
group drives it. A schedule gives the value of the first group that it drives, and the others keep
their ratio of bases. Where a group has an `lr_scale`, as timm's do, that is its ratio.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from functrain.errors import ConfigError

#: What a schedule is for: an optimizer's name and a group's number, each None for all.
Target = tuple[str | None, int | None]


class Group(NamedTuple):
    optimizer: str
    number: int
    base: float
    scale: float | None = None


def driver_of(group: Group, targets: Mapping[Target, float]) -> Target | None:
    name, number = group.optimizer, group.number
    narrowest_first = (name, number), (None, number), (name, None), (None, None)
    return next((each for each in narrowest_first if each in targets), None)


def group_values(groups: Sequence[Group], targets: Mapping[Target, float]) -> list[float | None]:
    """`targets` has what each schedule gives now. A group that none drives gets None.

    >>> groups = [Group("optimizer", number, base) for number, base in enumerate([0.0, 0.4, 0.1])]
    >>> group_values(groups, {(None, None): 2.0, (None, 0): 7.0})
    [7.0, 2.0, 0.5]
    """
    references: dict[Target, float] = {}
    values: list[float | None] = []
    for group in groups:
        if (target := driver_of(group, targets)) is None:
            values.append(None)
        elif group.scale is not None and target[1] is None:
            values.append(targets[target] * group.scale)
        else:
            ratio = _ratio(group.base, references.setdefault(target, group.base))
            values.append(targets[target] if ratio == 1 else targets[target] * ratio)
    return values


def _ratio(base: float, reference: float) -> float:
    if base == reference:
        return 1.0
    if not reference:
        raise ConfigError(
            f"a parameter group that was built with {base:g} has no ratio to the first, which was "
            "built with 0. Build the optimizer with the peak values, or give each group a schedule "
            "of its own."
        )
    return base / reference


def is_rate(setting: str) -> bool:
    """A holder's parts have rates of their own, such as "matrix/lr"."""
    return setting == "lr" or setting.endswith("/lr")
