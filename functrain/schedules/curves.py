"""Schedules with a single curve: ramps of a given length, and decays that never end."""

import math
from collections.abc import Sequence

from functrain.core import checks
from functrain.schedules.base import check_boundaries, ramp, recipe
from functrain.schedules.formulas import Constant, Exponential, Formula, Hold, Join


def _length(steps: int) -> int:
    return checks.whole("steps", steps, minimum=0)


@recipe
def constant(*, value: float) -> Formula:
    """Always `value`.

    >>> constant(value=0.1)(10**12)
    0.1
    """
    return Constant(checks.number("value", value))


@recipe
def linear(*, start: float, end: float, steps: int) -> Formula:
    """`start + (end - start) * t`, where `t = min(step / steps, 1)`.

    Args:
        start: The value at step 0.
        end: The value at step `steps`, and from then on.
        steps: How long it takes to get there.

    >>> list(map(linear(start=1.0, end=0.0, steps=4), range(6)))
    [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    return ramp("linear", start, end, _length(steps))


@recipe
def cosine(*, start: float, end: float, steps: int) -> Formula:
    """`end + (start - end) * (1 + cos(pi * t)) / 2`, where `t = min(step / steps, 1)`.

    Args:
        start: The value at step 0.
        end: The value at step `steps`, and from then on.
        steps: How long it takes to get there.

    >>> list(map(cosine(start=1.0, end=0.0, steps=2), range(4)))
    [1.0, 0.5, 0.0, 0.0]
    """
    return ramp("cosine", start, end, _length(steps))


@recipe
def geometric(*, start: float, end: float, steps: int) -> Formula:
    """`start * (end / start) ** t`, where `t = min(step / steps, 1)`. Both ends are above 0.

    Args:
        start: The value at step 0.
        end: The value at step `steps`, and from then on.
        steps: How long it takes to get there.

    >>> list(map(geometric(start=1.0, end=16.0, steps=4), range(6)))
    [1.0, 2.0, 4.0, 8.0, 16.0, 16.0]
    """
    return ramp("geometric", start, end, _length(steps))


@recipe
def polynomial(*, start: float, end: float, steps: int, power: float) -> Formula:
    """`end + (start - end) * (1 - t) ** power`, where `t = min(step / steps, 1)`.

    Args:
        start: The value at step 0.
        end: The value at step `steps`, and from then on.
        steps: How long it takes to get there.
        power: 1 is a straight line, and above that it moves fastest at first.

    >>> list(map(polynomial(start=1.0, end=0.0, steps=2, power=2), range(4)))
    [1.0, 0.25, 0.0, 0.0]
    """
    return ramp("polynomial", start, end, _length(steps), checks.number("power", power, above=0))


def _decay(start: float, factor: float, period_steps: int, staircase: bool) -> Formula:
    smooth = Exponential(
        checks.number("start", start),
        checks.number("factor", factor, above=0, maximum=1),
        checks.whole("period_steps", period_steps),
    )
    return Hold(smooth, smooth.period) if checks.flag("staircase", staircase) else smooth


@recipe
def exponential(
    *, start: float, factor: float, period_steps: int = 1, staircase: bool = False
) -> Formula:
    """`start * factor ** (step / period_steps)`. A `staircase` rounds the exponent down.

    Args:
        start: The value at step 0.
        factor: What each period multiplies the value by, at most 1. To grow, use `geometric`.
        period_steps: The length of a period.
        staircase: Change only at the end of each period, and not a little at every step.

    >>> list(map(exponential(start=1.0, factor=0.25, period_steps=2), range(4)))
    [1.0, 0.5, 0.25, 0.125]
    """
    return _decay(start, factor, period_steps, staircase)


@recipe
def step_decay(*, start: float, factor: float, period_steps: int) -> Formula:
    """Multiply by `factor` once every `period_steps`: the staircase form of `exponential`.

    Args:
        start: The value at step 0.
        factor: What each period multiplies the value by, at most 1.
        period_steps: The length of a period.

    >>> list(map(step_decay(start=1.0, factor=0.5, period_steps=2), range(5)))
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    return _decay(start, factor, period_steps, staircase=True)


@recipe
def multi_step(*, start: float, factor: float, boundaries: Sequence[int]) -> Formula:
    """Multiply by `factor` at each of the steps in `boundaries`.

    Args:
        start: The value until the first boundary.
        factor: What each boundary multiplies the value by.
        boundaries: The steps at which it changes, counted from 0 and in rising order.

    >>> list(map(multi_step(start=1.0, factor=0.5, boundaries=[1, 3]), range(5)))
    [1.0, 0.5, 0.5, 0.25, 0.25]
    """
    first, cut = checks.number("start", start), checks.number("factor", factor, above=0)
    starts = (0, *check_boundaries(boundaries))
    return Join(tuple(Constant(first * math.pow(cut, n)) for n in range(len(starts))), starts)
