"""Triggers: when something is due. Any callable `(state, event) -> bool` serves as one."""

from collections.abc import Callable
from typing import TypeAlias

from attrs import frozen

from functrain.core import checks
from functrain.core.events import EpochEnded, Event, StepEnded
from functrain.core.state import TrainState
from functrain.errors import ConfigError

Condition: TypeAlias = Callable[[TrainState, Event], bool]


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
        self, *, steps: int | None = None, epochs: int | None = None, seconds: float | None = None
    ) -> "Trigger":
        """Fire only once this much training is complete."""
        return After(self, *_amount("after", steps, epochs, seconds, minimum=0))

    def until(
        self, *, steps: int | None = None, epochs: int | None = None, seconds: float | None = None
    ) -> "Trigger":
        """Fire up to and including this point, and never again."""
        return Until(self, *_amount("until", steps, epochs, seconds, minimum=0))


@frozen
class Every(Trigger):
    unit: str
    period: float

    def __call__(self, state: TrainState, event: Event) -> bool:
        if isinstance(event, StepEnded):
            if self.unit == "steps":
                return state.step % self.period == 0
            if self.unit == "seconds":
                return self._periods(state.elapsed) > self._periods(state.elapsed - event.seconds)
            return False
        is_epoch = self.unit == "epochs" and isinstance(event, EpochEnded)
        return is_epoch and state.epoch % self.period == 0

    def _periods(self, seconds: float) -> float:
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
        return _progress(state, self.unit) >= self.amount and self.trigger(state, event)

    def __repr__(self) -> str:
        return f"{self.trigger!r}.after({self.unit}={self.amount})"


@frozen
class Until(Trigger):
    trigger: Condition
    unit: str
    amount: float

    def __call__(self, state: TrainState, event: Event) -> bool:
        progress = _progress(state, self.unit)
        if self.unit == "epochs" and state.batch:
            progress += 1  # a step belongs to the epoch under way
        return progress <= self.amount and self.trigger(state, event)

    def __repr__(self) -> str:
        return f"{self.trigger!r}.until({self.unit}={self.amount})"


def _progress(state: TrainState, unit: str) -> float:
    return state.step if unit == "steps" else state.epoch if unit == "epochs" else state.elapsed


def _amount(
    caller: str, steps: int | None, epochs: int | None, seconds: float | None, *, minimum: int
) -> tuple[str, float]:
    amounts = {"steps": steps, "epochs": epochs, "seconds": seconds}
    given = {unit: amount for unit, amount in amounts.items() if amount is not None}
    if len(given) != 1:
        raise ConfigError(f"{caller}() takes one of steps=, epochs= and seconds=, got {given}")
    ((unit, amount),) = given.items()
    if unit == "seconds":
        return unit, checks.number(unit, amount, above=0)
    return unit, checks.whole(unit, amount, minimum=minimum)


def every(
    *, steps: int | None = None, epochs: int | None = None, seconds: float | None = None
) -> Trigger:
    """Fire at each multiple of a period. A period in seconds fires as a step ends.

    >>> trigger = every(steps=100).after(steps=200) | every(epochs=1)
    >>> [trigger(TrainState(step=step), StepEnded()) for step in (100, 200, 250)]
    [False, True, False]
    """
    return Every(*_amount("every", steps, epochs, seconds, minimum=1))
