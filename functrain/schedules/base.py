"""The type that all schedules share, and the argument checks that several of them need."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec

from attrs import field, frozen

from functrain.core import checks
from functrain.core.description import Described, Description, call, described
from functrain.errors import ConfigError
from functrain.schedules.formulas import Formula, Ramp

P = ParamSpec("P")


@frozen(repr=False)
class Schedule(Described):
    """A closed form `step -> float`. It prints as the call that built it.

    >>> from functrain.schedules import linear
    >>> schedule = linear(start=1.0, end=0.0, steps=4)
    >>> schedule, schedule(1)
    (linear(start=1.0, end=0.0, steps=4), 0.75)
    """

    _formula: Formula
    _call: Description = field(eq=False)

    def __call__(self, step: int) -> float:
        if not step >= 0:
            raise ConfigError(f"a schedule starts at step 0, and {self} was asked for {step!r}")
        return float(self._formula(step))

    def _built_by(self) -> object:
        return self._call


def recipe(build: Callable[P, Formula]) -> Callable[P, Schedule]:
    """Make a function that returns a formula return a `Schedule` that remembers the call."""

    @wraps(build)
    def named(*args: P.args, **kwargs: P.kwargs) -> Schedule:
        return Schedule(build(*args, **kwargs), described(call(build.__name__, *args, **kwargs)))

    return named


def formula_of(schedule: Callable[[int], float]) -> Formula:
    """What computes `schedule`, which may be a plain function."""
    checks.function("schedule", schedule, "a schedule such as schedules.constant(value=1e-3)")
    return schedule._formula if isinstance(schedule, Schedule) else schedule


def ramp(shape: str, start: float, end: float, steps: float, power: float = 1.0) -> Ramp:
    """A ramp between two values that the user called `start` and `end`."""
    start, end = checks.number("start", start), checks.number("end", end)
    if shape == "geometric" and steps and (start <= 0 or end <= 0):
        raise ConfigError(
            f"a geometric phase multiplies, so both of its ends must be above 0, and this one "
            f"goes from {start!r} to {end!r}. Give it a small positive value, such as 1e-7."
        )
    return Ramp(shape, start, end, steps, power)


def warmup_length(steps: int | None, fraction: float | None, total_steps: int | None) -> int:
    """The warm-up in steps, from `warmup_steps` or else from `warmup_fraction`."""
    total = None if total_steps is None else checks.whole("total_steps", total_steps)
    if (steps is None) == (fraction is None):
        raise ConfigError(
            "give exactly one of warmup_steps= and warmup_fraction=, "
            f"got warmup_steps={steps!r} and warmup_fraction={fraction!r}"
        )
    if fraction is not None:
        share = checks.number("warmup_fraction", fraction, minimum=0, maximum=1)
        if total is None:
            raise ConfigError(f"warmup_fraction={fraction!r} needs total_steps=, the run's length")
        return round(share * total)
    if isinstance(steps, float) and 0 < steps < 1:
        raise ConfigError(
            f"warmup_steps counts updates, got {steps!r}. For a share of the run, "
            f"write warmup_fraction={steps!r}."
        )
    length = checks.whole("warmup_steps", steps, minimum=0)
    if total is not None and length > total:
        raise ConfigError(
            f"warmup_steps={length} is more than total_steps={total}, which includes the warm-up"
        )
    return length


def check_boundaries(boundaries: Iterable[int]) -> tuple[int, ...]:
    if isinstance(boundaries, str) or not isinstance(boundaries, Iterable):
        raise ConfigError(f"boundaries must be a list of steps, as in [100], got {boundaries!r}")
    steps = tuple(checks.whole("each boundary", step, minimum=0) for step in boundaries)
    if list(steps) != sorted(steps):
        raise ConfigError(
            f"boundaries count from the start of the run, so they cannot go down: {list(steps)}"
        )
    return steps
