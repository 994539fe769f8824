"""The few closed forms that every schedule is made of. None loops over steps."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, TypeAlias

from attrs import frozen

# Positions are whole steps, except inside a cycle or a one-cycle phase, where they can be floats.
Formula: TypeAlias = Callable[[Any], float]


def _between(start: float, end: float, share: float) -> float:
    """`share` of the way from `start` to `end`, and exactly those at 0 and 1."""
    return end if share == 1 else start + (end - start) * share


@frozen
class Constant:
    value: float

    def __call__(self, step: float) -> float:
        return self.value


@frozen
class Ramp:
    """From `start` at 0 to `end` at `steps`, and `end` from then on."""

    shape: str
    start: float
    end: float
    steps: float
    power: float = 1.0

    def __call__(self, step: float) -> float:
        if step >= self.steps:
            return self.end
        done = step / self.steps
        # Curves that flatten towards `end` are measured from it, which keeps small values precise.
        match self.shape:
            case "linear":
                return _between(self.start, self.end, done)
            case "cosine":
                return _between(self.end, self.start, (1 + math.cos(math.pi * done)) / 2)
            case "polynomial":
                return _between(self.end, self.start, (1 - done) ** self.power)
            case "sqrt":
                return _between(self.start, self.end, math.sqrt(done))
            case _:
                return self.start * math.pow(self.end / self.start, done)


@frozen
class Exponential:
    start: float
    factor: float
    period: int

    def __call__(self, step: float) -> float:
        return self.start * math.pow(self.factor, step / self.period)


@frozen
class InverseSqrt:
    start: float
    timescale: int

    def __call__(self, step: float) -> float:
        return self.start / math.sqrt(1 + step / self.timescale)


@frozen
class Cycles:
    """Repeats `first`, which is `period` long, stretched by `growth` and scaled by `decay`.

    It is 0 once `count` cycles are over.
    """

    first: Formula
    period: int
    growth: float
    decay: float
    count: int | None

    def __call__(self, step: float) -> float:
        cycle, position = divmod(step, self.period) if self.growth == 1 else self._locate(step)
        over = self.count is not None and cycle >= self.count
        return 0.0 if over else self.first(position) * math.pow(self.decay, cycle)

    def _locate(self, step: float) -> tuple[int, float]:
        """The cycle that `step` is in, and its position on the scale of the first cycle."""
        # The inverse of `_begins`. Rounding can put it off by one at a boundary.
        cycle = int(math.log1p(step * (self.growth - 1) / self.period) / math.log(self.growth))
        cycle += self._begins(cycle + 1) <= step
        cycle -= self._begins(cycle) > step
        begins, ends = self._begins(cycle), self._begins(cycle + 1)
        return cycle, (step - begins) * self.period / (ends - begins)

    def _begins(self, cycle: int) -> int:
        """The sum of the earlier periods, to the nearest step."""
        periods = math.expm1(cycle * math.log(self.growth)) / (self.growth - 1)
        return math.floor(self.period * periods + 0.5)


@frozen
class Blend:
    """`at_zero` where `share` is 0, and `at_one` where it is 1."""

    at_zero: float
    at_one: float
    share: Formula

    def __call__(self, step: float) -> float:
        return _between(self.at_zero, self.at_one, self.share(step))


@frozen
class Join:
    """Each phase takes over at its entry of `starts`, and counts its own steps from there."""

    phases: tuple[Formula, ...]
    starts: tuple[float, ...]

    def __call__(self, step: float) -> float:
        index = bisect_right(self.starts, step) - 1
        return self.phases[index](step - self.starts[index])


@frozen
class Product:
    factors: tuple[Formula, ...]

    def __call__(self, step: float) -> float:
        return math.prod([factor(step) for factor in self.factors])


@frozen
class Clamp:
    inner: Formula
    minimum: float
    maximum: float

    def __call__(self, step: float) -> float:
        return min(max(self.inner(step), self.minimum), self.maximum)


@frozen
class Hold:
    inner: Formula
    steps: int

    def __call__(self, step: float) -> float:
        return self.inner(step - step % self.steps)


def in_turn(*ramps: Ramp) -> Formula:
    """These ramps one after another, without those of length zero. One must have a length."""
    phases = [ramp for ramp in ramps if ramp.steps > 0]
    starts = [sum(ramp.steps for ramp in phases[:index]) for index in range(len(phases))]
    return phases[0] if len(phases) == 1 else Join(tuple(phases), tuple(starts))
