"""Argument checks that name the argument and show the value."""

import difflib
import itertools
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

from functrain.errors import ConfigError, FormatVersionError


def whole(name: str, value: object, *, minimum: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def number(
    name: str,
    value: object,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
) -> float:
    """Return `value` as a float, if it is finite and within the bounds given."""
    if isinstance(value, Real) and not isinstance(value, bool):
        found = float(value)
        if (
            math.isfinite(found)
            and (minimum is None or found >= minimum)
            and (maximum is None or found <= maximum)
            and (above is None or found > above)
            and (below is None or found < below)
        ):
            return found
    bounds = {"at least": minimum, "above": above, "at most": maximum, "below": below}
    limits = "".join(f", {word} {bound:g}" for word, bound in bounds.items() if bound is not None)
    raise ConfigError(f"{name} must be a finite number{limits}, got {value!r}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, got {value!r}")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ConfigError(f"{name} must be a non-empty string, got {value!r}")
    return value


def one_of(name: str, value: object, choices: Iterable[object]) -> None:
    choices = tuple(choices)
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def function(name: str, value: object, example: str) -> None:
    if not callable(value):
        hint = '. If Hydra built it, give instantiate _convert_="all".'
        hint = hint if isinstance(value, Mapping) else ""
        raise ConfigError(f"{name} must be {example}, got {value!r}{hint}")


def readable_format(what: str, found: int, newest: int) -> None:
    """Refuse a format version that this release does not know."""
    if found > newest:
        raise FormatVersionError(
            f"{what} has format version {found}, and this functrain reads up to version "
            f"{newest}. Upgrade functrain to open it."
        )


def alternatives(wanted: str, present: Iterable[str]) -> str:
    """The end of a 'not found' message: the names that exist, and the nearest of them."""
    names = sorted(present)
    if not names:
        return "It has none."
    listing = ", ".join(name if name.isprintable() else repr(name) for name in names)
    nearest = difflib.get_close_matches(wanted, names, n=1, cutoff=0.5)
    return f"It has: {listing}." + (f" Did you mean {nearest[0]!r}?" if nearest else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def unused(name: str, taken: Iterable[str]) -> str:
    """`name`, with a number after it if that is needed to make it new."""
    existing = set(taken)
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in existing)
