"""Triggers: when something is due. Any callable `(state, event) -> bool` serves as one."""

import math
from collections.abc import Callable
from typing import TypeAlias

from attrs import frozen

from functrain.core import checks
from functrain.core.events import EpochEnded, Evaluated, Event, StepEnded
from functrain.core.state import TrainState
from functrain.errors import ConfigError

Condition: TypeAlias = Callable[[TrainState, Event], bool]

# A trigger fires on no `StepEnded` until the run has reached this step or these seconds.
Due: TypeAlias = tuple[float, float]
NOW: Due = (0, 0)
NEVER: Due = (math.inf, math.inf)

_COUNTED_BY = {
    "steps": StepEnded,
    "seconds": StepEnded,
    "epochs": EpochEnded,
    "evaluations": Evaluated,
}


def check_trigger(trigger: object) -> None:
    checks.function("trigger", trigger, "a trigger such as every(steps=100)")


class Trigger:
    """A condition that combines with others."""

    __slots__ = ()

    def __call__(self, state: TrainState, event: Event) -> bool:
        raise NotImplementedError

    def __or__(self, other: Condition) -> "Trigger":
        check_trigger(other)
        return Either(self, other)

    def __ror__(self, other: Condition) -> "Trigger":
        check_trigger(other)
        return Either(other, self)

    def __bool__(self) -> bool:
        # `a or b` would silently mean `a`.
        raise ConfigError("a trigger has no truth value: join triggers with |, not with `or`")

    def after(
        self,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        seconds: float | None = None,
        evaluations: int | None = None,
    ) -> "Trigger":
        """Fire only once this much training is complete."""
        return After(self, *_amount("after", steps, epochs, seconds, evaluations, minimum=0))

    def until(
        self,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        seconds: float | None = None,
        evaluations: int | None = None,
    ) -> "Trigger":
        """Fire up to and including this point, and never again."""
        return Until(self, *_amount("until", steps, epochs, seconds, evaluations, minimum=0))

    def unless(self, condition: Condition) -> "Trigger":
        """Do not fire where `condition(state, event)` is true."""
        checks.function("condition", condition, "a callable (state, event) -> bool")
        return Unless(self, condition)


@frozen
class Every(Trigger):
    unit: str
    period: float

    def __call__(self, state: TrainState, event: Event) -> bool:
        if self.unit == "seconds" and isinstance(event, StepEnded):
            return self.periods(state.elapsed) > self.periods(state.elapsed - event.seconds)
        is_counted = isinstance(event, _COUNTED_BY[self.unit])
        return is_counted and state.progress(self.unit) % self.period == 0

    def periods(self, seconds: float) -> float:
        # Rounded, so that (a + b) - b falls in the same period as a did.
        return round(seconds / self.period, 7) // 1

    def __repr__(self) -> str:
        return f"every({self.unit}={self.period})"


@frozen
class Either(Trigger):
    first: Condition
    second: Condition

    def __call__(self, state: TrainState, event: Event) -> bool:
        return self.first(state, event) or self.second(state, event)

    def __repr__(self) -> str:
        return f"({self.first!r} | {self.second!r})"


@frozen
class After(Trigger):
    trigger: Condition
    unit: str
    amount: float

    def __call__(self, state: TrainState, event: Event) -> bool:
        return state.progress(self.unit) >= self.amount and self.trigger(state, event)

    def __repr__(self) -> str:
        return f"{self.trigger!r}.after({self.unit}={self.amount})"


@frozen
class Until(Trigger):
    trigger: Condition
    unit: str
    amount: float

    def __call__(self, state: TrainState, event: Event) -> bool:
        progress = state.progress(self.unit)
        if self.unit == "epochs" and state.batch:
            progress += 1  # a step belongs to the epoch under way
        elif self.unit == "evaluations" and not isinstance(event, Evaluated):
            progress += 1  # and to the evaluation that is to come
        return progress <= self.amount and self.trigger(state, event)

    def __repr__(self) -> str:
        return f"{self.trigger!r}.until({self.unit}={self.amount})"


@frozen
class Unless(Trigger):
    trigger: Condition
    condition: Condition

    def __call__(self, state: TrainState, event: Event) -> bool:
        return self.trigger(state, event) and not self.condition(state, event)

    def __repr__(self) -> str:
        name = getattr(self.condition, "__qualname__", None) or repr(self.condition)
        return f"{self.trigger!r}.unless({name})"


def may_fire_on(trigger: Condition, kind: type) -> bool | None:
    """Whether it fires on any event of this class. None for a user's own, which cannot be told."""
    match trigger:
        case Every(unit):
            return issubclass(kind, _COUNTED_BY[unit])
        case Either(first, second):
            both = may_fire_on(first, kind), may_fire_on(second, kind)
            return None if None in both else any(both)
        case After(inner) | Until(inner) | Unless(inner):
            return may_fire_on(inner, kind)
    return None


def due(trigger: Condition, state: TrainState, event: StepEnded) -> Due:
    """When it may next fire on a step of this epoch, the one that has just ended included."""
    match trigger:
        case Every("steps", period):
            return state.step + -state.step % period, math.inf
        case Every("seconds", period):
            # A little early, to allow for the rounding.
            return math.inf, (trigger.periods(state.elapsed - event.seconds) + 1 - 1e-6) * period
        case Every():
            return NEVER
        case Either(first, second):
            steps, seconds = zip(due(first, state, event), due(second, state, event), strict=True)
            return min(steps), min(seconds)
        case After(_, "steps" | "seconds" | "epochs" as unit, at) if state.progress(unit) < at:
            return at if unit == "steps" else math.inf, at if unit == "seconds" else math.inf
        case Until(_, "steps" | "seconds" as unit, at) if state.progress(unit) > at:
            return NEVER
        case After(inner) | Until(inner) | Unless(inner):
            return due(inner, state, event)
    return NOW


def _amount(caller: str, *amounts: float | None, minimum: int) -> tuple[str, float]:
    units = zip(("steps", "epochs", "seconds", "evaluations"), amounts, strict=True)
    given = {unit: amount for unit, amount in units if amount is not None}
    if len(given) != 1:
        raise ConfigError(
            f"{caller}() takes one of steps=, epochs=, seconds= and evaluations=, got {given}"
        )
    ((unit, amount),) = given.items()
    if unit == "seconds":
        return unit, checks.number(unit, amount, above=0)
    return unit, checks.whole(unit, amount, minimum=minimum)


def every(
    *,
    steps: int | None = None,
    epochs: int | None = None,
    seconds: float | None = None,
    evaluations: int | None = None,
) -> Trigger:
    """Fire at each multiple of a period. A period in seconds fires as a step ends.

    >>> trigger = every(steps=100).after(steps=200) | every(epochs=1)
    >>> [trigger(TrainState(step=step), StepEnded()) for step in (100, 200, 250)]
    [False, True, False]
    """
    return Every(*_amount("every", steps, epochs, seconds, evaluations, minimum=1))
