"""Schedules made of other schedules. A plain function `step -> float` serves as a part too."""

import math
from collections.abc import Callable, Sequence

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.schedules.base import check_boundaries, formula_of, recipe
from functrain.schedules.formulas import Clamp, Formula, Hold, Join, Product


@recipe
def join(*schedules: Callable[[int], float], boundaries: Sequence[int]) -> Formula:
    """Change to the next schedule at each of `boundaries`. Each one starts from its own step 0.

    Args:
        schedules: The phases, in order. Each is a schedule or a plain function of the step.
        boundaries: The step at which each phase after the first begins, in rising order.

    >>> from functrain.schedules import constant, linear
    >>> both = join(constant(value=2.0), linear(start=1.0, end=0.0, steps=2), boundaries=[2])
    >>> list(map(both, range(5)))
    [2.0, 2.0, 1.0, 0.5, 0.0]
    """
    phases, starts = tuple(map(formula_of, schedules)), (0, *check_boundaries(boundaries))
    if len(phases) != len(starts):
        raise ConfigError(
            "join needs one boundary between each schedule and the next, "
            f"got {len(phases)} schedules and boundaries={list(starts[1:])}"
        )
    return Join(phases, starts)


@recipe
def product(*schedules: Callable[[int], float]) -> Formula:
    """The product of `schedules` at each step. A plain function of the step serves as one too.

    >>> from functrain.schedules import constant, linear
    >>> list(map(product(constant(value=4.0), linear(start=1.0, end=0.0, steps=2)), range(3)))
    [4.0, 2.0, 0.0]
    """
    if not schedules:
        raise ConfigError("product needs at least one schedule")
    return Product(tuple(map(formula_of, schedules)))


@recipe
def clamp(
    schedule: Callable[[int], float], *, minimum: float | None = None, maximum: float | None = None
) -> Formula:
    """`schedule`, kept from going below `minimum` or above `maximum`. Give either or both.

    >>> list(map(clamp(lambda step: 0.5**step, minimum=0.2), range(5)))
    [1.0, 0.5, 0.25, 0.2, 0.2]
    """
    if minimum is None and maximum is None:
        raise ConfigError("clamp needs minimum=, maximum= or both")
    low = -math.inf if minimum is None else checks.number("minimum", minimum)
    high = math.inf if maximum is None else checks.number("maximum", maximum)
    if low > high:
        raise ConfigError(f"minimum={minimum!r} is above maximum={maximum!r}")
    return Clamp(formula_of(schedule), low, high)


@recipe
def hold(schedule: Callable[[int], float], *, steps: int) -> Formula:
    """Read `schedule` once every `steps`, such as the steps of an epoch, and hold that value.

    >>> from functrain.schedules import linear
    >>> list(map(hold(linear(start=1.0, end=0.0, steps=4), steps=2), range(5)))
    [1.0, 1.0, 0.5, 0.5, 0.0]
    """
    return Hold(formula_of(schedule), checks.whole("steps", steps))
