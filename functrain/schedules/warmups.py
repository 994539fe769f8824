"""Schedules that begin with a warm-up.

Each rises from `start` at step 0 to `peak` at step `warmup_steps`. `warmup_fraction` gives that
length as a share of `total_steps` instead. `total_steps` always includes the warm-up.
"""

from collections.abc import Callable
from typing import Literal

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.schedules.base import formula_of, ramp, recipe, warmup_length
from functrain.schedules.formulas import Constant, Formula, InverseSqrt, Join, Ramp, in_turn

Warmup = Literal["linear", "geometric", "cosine"]
Decay = Literal["linear", "cosine", "geometric", "sqrt"]


def _rise(warmup: Warmup, start: float, peak: float, steps: int) -> Ramp:
    checks.one_of("warmup", warmup, ("linear", "geometric", "cosine"))
    return ramp(warmup, start, checks.number("peak", peak), steps)


def _rise_then(rest: Formula, warmup: Warmup, start: float, steps: int) -> Formula:
    rise = _rise(warmup, start, float(rest(0)), steps)
    return Join((rise, rest), (0, steps)) if steps else rest


@recipe
def warmup_linear(
    *,
    peak: float,
    warmup_steps: int | None = None,
    warmup_fraction: float | None = None,
    total_steps: int,
    start: float = 0.0,
    end: float = 0.0,
    warmup: Warmup = "linear",
) -> Formula:
    """Warm up to `peak`, then fall in a straight line to `end` at `total_steps`.

    Args:
        peak: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up.
        warmup_fraction: That length as a share of `total_steps`. Give this or `warmup_steps`.
        total_steps: The length of the whole schedule, with the warm-up.
        start: The value at step 0.
        end: The value at `total_steps`, and from then on.
        warmup: The shape of the rise: "linear", "cosine", or "geometric" from a `start` above 0.

    >>> list(map(warmup_linear(peak=1.0, warmup_steps=2, total_steps=6), range(8)))
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    total = checks.whole("total_steps", total_steps)
    rise = _rise(warmup, start, peak, warmup_length(warmup_steps, warmup_fraction, total))
    return in_turn(rise, ramp("linear", peak, end, total - rise.steps))


@recipe
def warmup_cosine(
    *,
    peak: float,
    warmup_steps: int | None = None,
    warmup_fraction: float | None = None,
    total_steps: int,
    start: float = 0.0,
    end: float = 0.0,
    warmup: Warmup = "linear",
) -> Formula:
    """Warm up to `peak`, then fall along half a cosine to `end` at `total_steps`.

    Args:
        peak: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up.
        warmup_fraction: That length as a share of `total_steps`. Give this or `warmup_steps`.
        total_steps: The length of the whole schedule, with the warm-up.
        start: The value at step 0.
        end: The value at `total_steps`, and from then on.
        warmup: The shape of the rise: "linear", "cosine", or "geometric" from a `start` above 0.

    >>> list(map(warmup_cosine(peak=1.0, warmup_steps=2, total_steps=4), range(6)))
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    total = checks.whole("total_steps", total_steps)
    rise = _rise(warmup, start, peak, warmup_length(warmup_steps, warmup_fraction, total))
    return in_turn(rise, ramp("cosine", peak, end, total - rise.steps))


@recipe
def warmup_constant(
    *,
    peak: float,
    warmup_steps: int | None = None,
    warmup_fraction: float | None = None,
    total_steps: int | None = None,
    start: float = 0.0,
    warmup: Warmup = "linear",
) -> Formula:
    """Warm up to `peak` and stay there. Only `warmup_fraction` needs `total_steps`.

    Args:
        peak: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up.
        warmup_fraction: That length as a share of `total_steps`. Give this or `warmup_steps`.
        total_steps: The length of the run.
        start: The value at step 0.
        warmup: The shape of the rise: "linear", "cosine", or "geometric" from a `start` above 0.

    >>> list(map(warmup_constant(peak=1.0, warmup_fraction=0.2, total_steps=10), range(4)))
    [0.0, 0.5, 1.0, 1.0]
    """
    steps = warmup_length(warmup_steps, warmup_fraction, total_steps)
    return _rise_then(Constant(checks.number("peak", peak)), warmup, start, steps)


@recipe
def warmup_stable_decay(
    *,
    peak: float,
    warmup_steps: int | None = None,
    warmup_fraction: float | None = None,
    decay_steps: int,
    total_steps: int,
    start: float = 0.0,
    end: float = 0.0,
    warmup: Warmup = "linear",
    decay: Decay = "linear",
) -> Formula:
    """Warm up, stay at `peak`, and fall to `end` over the last `decay_steps` of `total_steps`.

    The "sqrt" decay is `1 - sqrt(t)`, which falls fastest at first.

    Args:
        peak: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up.
        warmup_fraction: That length as a share of `total_steps`. Give this or `warmup_steps`.
        decay_steps: The length of the fall.
        total_steps: The length of the whole schedule, with the warm-up.
        start: The value at step 0.
        end: The value at `total_steps`, and from then on.
        warmup: The shape of the rise: "linear", "cosine", or "geometric" from a `start` above 0.
        decay: The shape of the fall: as for `warmup`, or "sqrt".

    >>> wsd = warmup_stable_decay(peak=1.0, warmup_steps=2, decay_steps=2, total_steps=6)
    >>> list(map(wsd, range(7)))
    [0.0, 0.5, 1.0, 1.0, 1.0, 0.5, 0.0]
    """
    total = checks.whole("total_steps", total_steps)
    rise = _rise(warmup, start, peak, warmup_length(warmup_steps, warmup_fraction, total))
    checks.one_of("decay", decay, ("linear", "cosine", "geometric", "sqrt"))
    fall = ramp(decay, peak, end, checks.whole("decay_steps", decay_steps, minimum=0))
    stable = total - rise.steps - fall.steps
    if stable < 0:
        raise ConfigError(
            f"a warm-up of {rise.steps} steps and decay_steps={fall.steps} do not fit in "
            f"total_steps={total}, which includes both"
        )
    return in_turn(rise, ramp("linear", peak, peak, stable), fall)


@recipe
def inverse_sqrt(
    *,
    peak: float,
    warmup_steps: int,
    timescale_steps: int | None = None,
    start: float = 0.0,
    warmup: Warmup = "linear",
) -> Formula:
    """Warm up, then `peak / sqrt(1 + (step - warmup_steps) / timescale_steps)`, with no end.

    The timescale defaults to the warm-up, which gives `peak * sqrt(warmup_steps / step)`.

    Args:
        peak: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up.
        timescale_steps: The larger it is, the slower the fall.
        start: The value at step 0.
        warmup: The shape of the rise: "linear", "cosine", or "geometric" from a `start` above 0.

    >>> list(map(inverse_sqrt(peak=1.0, warmup_steps=4), (2, 4, 16, 64)))
    [0.5, 1.0, 0.5, 0.25]
    """
    steps = checks.whole("warmup_steps", warmup_steps, minimum=0)
    if timescale_steps is None and not steps:
        raise ConfigError("with warmup_steps=0, inverse_sqrt needs timescale_steps=")
    timescale = checks.whole(
        "timescale_steps", steps if timescale_steps is None else timescale_steps
    )
    return _rise_then(InverseSqrt(checks.number("peak", peak), timescale), warmup, start, steps)


@recipe
def with_warmup(
    schedule: Callable[[int], float],
    *,
    warmup_steps: int | None = None,
    warmup_fraction: float | None = None,
    total_steps: int | None = None,
    start: float = 0.0,
    warmup: Warmup = "linear",
) -> Formula:
    """Warm up to `schedule(0)`, then follow all of `schedule`, delayed by the warm-up.

    Only `warmup_fraction` needs `total_steps`. `schedule` is not shortened to fit it.

    Args:
        schedule: What follows the warm-up. A plain function of the step serves too.
        warmup_steps: The length of the warm-up.
        warmup_fraction: That length as a share of `total_steps`. Give this or `warmup_steps`.
        total_steps: The length of the run.
        start: The value at step 0.
        warmup: The shape of the rise: "linear", "cosine", or "geometric" from a `start` above 0.

    >>> list(map(with_warmup(lambda step: 0.5**step, warmup_steps=2), range(5)))
    [0.0, 0.5, 1.0, 0.5, 0.25]
    """
    steps = warmup_length(warmup_steps, warmup_fraction, total_steps)
    return _rise_then(formula_of(schedule), warmup, start, steps)
