"""Schedules that go up and down."""

from typing import Literal

from functrain.core import checks
from functrain.schedules.base import ramp, recipe
from functrain.schedules.formulas import (
    Blend,
    Constant,
    Cycles,
    Exponential,
    Formula,
    Product,
    Ramp,
    in_turn,
)


def _shrinking(name: str, factor: float) -> float:
    return checks.number(name, factor, above=0, maximum=1)


@recipe
def cosine_restarts(
    *,
    peak: float,
    period_steps: int,
    end: float = 0.0,
    period_growth: float = 1.0,
    peak_decay: float = 1.0,
    cycles: int | None = None,
) -> Formula:
    """Fall from `peak` towards `end` along half a cosine, and start over.

    Args:
        peak: The value at the start of the first cycle.
        period_steps: The length of the first cycle.
        end: The value that each cycle falls towards.
        period_growth: Each cycle is this many times as long as the last, to the nearest step.
        peak_decay: Each cycle's height above `end` is this many times the last one's.
        cycles: After this many it holds `end`. By default it goes on for ever.

    >>> list(map(cosine_restarts(peak=1.0, period_steps=2, peak_decay=0.5, cycles=2), range(6)))
    [1.0, 0.5, 0.5, 0.25, 0.0, 0.0]
    """
    period = checks.whole("period_steps", period_steps)
    heights = Cycles(
        Ramp("cosine", 1.0, 0.0, period),
        period,
        checks.number("period_growth", period_growth, minimum=1),
        _shrinking("peak_decay", peak_decay),
        None if cycles is None else checks.whole("cycles", cycles),
    )
    return Blend(checks.number("end", end), checks.number("peak", peak), heights)


@recipe
def cyclic(
    *,
    start: float,
    peak: float,
    up_steps: int,
    down_steps: int | None = None,
    peak_decay: float = 1.0,
    decay_per_step: float = 1.0,
) -> Formula:
    """Triangles from `start` to `peak` and back, for ever.

    Args:
        start: The value at the foot of each triangle.
        peak: The value at the top of the first.
        up_steps: The length of each rise.
        down_steps: The length of each fall. By default it is `up_steps`.
        peak_decay: What each cycle multiplies the height above `start` by.
        decay_per_step: What each step multiplies that height by.

    >>> list(map(cyclic(start=1.0, peak=3.0, up_steps=2, peak_decay=0.5), range(8)))
    [1.0, 2.0, 3.0, 2.0, 1.0, 1.5, 2.0, 1.5]
    """
    up = checks.whole("up_steps", up_steps)
    down = up if down_steps is None else checks.whole("down_steps", down_steps, minimum=0)
    triangle = in_turn(Ramp("linear", 0.0, 1.0, up), Ramp("linear", 1.0, 0.0, down))
    triangles = Cycles(triangle, up + down, 1.0, _shrinking("peak_decay", peak_decay), None)
    fading = Exponential(1.0, _shrinking("decay_per_step", decay_per_step), 1)
    heights = Product((triangles, fading))
    return Blend(checks.number("start", start), checks.number("peak", peak), heights)


@recipe
def one_cycle(
    *,
    peak: float,
    total_steps: int,
    warmup_fraction: float = 0.3,
    start: float | None = None,
    end: float | None = None,
    shape: Literal["cosine", "linear"] = "cosine",
    three_phase: bool = False,
) -> Formula:
    """Rise from `start` to `peak`, then fall to `end`, exactly as torch's `OneCycleLR` does.

    Unlike in other schedules, the last update of a phase has that phase's final value: `end` comes
    at `total_steps - 1`.

    Args:
        peak: The highest value.
        total_steps: The length of the whole cycle.
        warmup_fraction: The share of it that is spent rising.
        start: The first value. By default it is `peak / 25`.
        end: The last value. By default it is `start / 10_000`.
        shape: Whether each phase is a "cosine" or "linear".
        three_phase: Return to `start` as fast as it rose, and only then fall to `end`.

    >>> rate = one_cycle(peak=3.0, start=1.0, end=0.0, total_steps=6, warmup_fraction=0.5)
    >>> [round(rate(step), 2) for step in range(7)]
    [1.0, 2.0, 3.0, 2.25, 0.75, 0.0, 0.0]
    """
    checks.one_of("shape", shape, ("cosine", "linear"))
    widest = 0.5 if checks.flag("three_phase", three_phase) else 1
    share = checks.number("warmup_fraction", warmup_fraction, minimum=0, maximum=widest)
    total, top = checks.whole("total_steps", total_steps), checks.number("peak", peak)
    first = top / 25 if start is None else checks.number("start", start)
    last = first / 10_000 if end is None else checks.number("end", end)
    if total == 1:
        return Constant(top)
    up = max(share * total - 1, 0)
    rise = ramp(shape, first, top, up)
    if three_phase and up:
        back = ramp(shape, top, first, up)
        return in_turn(rise, back, ramp(shape, first, last, total - 1 - 2 * up))
    return in_turn(rise, ramp(shape, top, last, total - 1 - up))
