"""Triggers: when something is due. Any callable `(state, event) -> bool` serves as one."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from attrs import frozen

from functrain.core import checks
from functrain.core.counts import reached
from functrain.core.description import Described, call
from functrain.core.events import EpochEnded, Evaluated, Event, StepEnded
from functrain.core.state import COUNTERS, TrainState, check_unit
from functrain.errors import ConfigError

Condition: TypeAlias = Callable[[TrainState, Event], bool]

# A trigger fires on no `StepEnded` until the run has reached one of these amounts, by unit.
Due: TypeAlias = Mapping[str, float]
NOW: Due = {"steps": 0}
NEVER: Due = {}

_COUNTED_BY = {"epochs": EpochEnded, "evaluations": Evaluated}


def counted_by(unit: str) -> type:
    """The class of the events that move this unit on."""
    return _COUNTED_BY.get(unit, StepEnded)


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
        amount: float | None = None,
        /,
        *,
        of: str | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        seconds: float | None = None,
        evaluations: int | None = None,
        tokens: float | None = None,
    ) -> "Trigger":
        """Fire only once this much training is complete.

        Give `steps`, `epochs`, `seconds`, `evaluations`, `tokens`, or an `amount` `of` any count.
        """
        given = steps, epochs, seconds, evaluations, tokens
        return After(self, *_one_amount("after", amount, of, given, minimum=0))

    def until(
        self,
        amount: float | None = None,
        /,
        *,
        of: str | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        seconds: float | None = None,
        evaluations: int | None = None,
        tokens: float | None = None,
    ) -> "Trigger":
        """Fire up to and including this point, and never again.

        Give `steps`, `epochs`, `seconds`, `evaluations`, `tokens`, or an `amount` `of` any count.
        The step that takes a count past the point is included.
        """
        given = steps, epochs, seconds, evaluations, tokens
        return Until(self, *_one_amount("until", amount, of, given, minimum=0))

    def unless(self, condition: Condition) -> "Trigger":
        """Do not fire where `condition`, a function of the state and the event, is true."""
        checks.function("condition", condition, "a callable (state, event) -> bool")
        return Unless(self, condition)


@frozen(repr=False)
class Every(Trigger, Described):
    unit: str
    period: float

    def __call__(self, state: TrainState, event: Event) -> bool:
        if not isinstance(event, counted_by(self.unit)):
            return False
        if self.unit == "seconds" and isinstance(event, StepEnded):
            now = state.progress("seconds")
            return self.periods(now) > self.periods(now - event.seconds)
        return reached(state, event, self.unit) % self.period < _stride(event, self.unit)

    def periods(self, seconds: float) -> float:
        # Rounded, so that (a + b) - b falls in the same period as a did.
        return round(seconds / self.period, 7) // 1

    def _built_by(self) -> object:
        return _call_with_amount("every", self.unit, self.period)


@frozen(repr=False)
class Either(Trigger, Described):
    first: Condition
    second: Condition

    def __call__(self, state: TrainState, event: Event) -> bool:
        return self.first(state, event) or self.second(state, event)

    def _built_by(self) -> object:
        return call("|", self.first, self.second)


@frozen(repr=False)
class After(Trigger, Described):
    trigger: Condition
    unit: str
    amount: float

    def __call__(self, state: TrainState, event: Event) -> bool:
        return reached(state, event, self.unit) >= self.amount and self.trigger(state, event)

    def _built_by(self) -> object:
        return _call_with_amount(".after", self.unit, self.amount, self.trigger)


@frozen(repr=False)
class Until(Trigger, Described):
    trigger: Condition
    unit: str
    amount: float

    def __call__(self, state: TrainState, event: Event) -> bool:
        return not self.is_over(state, event) and self.trigger(state, event)

    def is_over(self, state: TrainState, event: Event) -> bool:
        progress = reached(state, event, self.unit)
        if self.unit == "epochs" and state.batch:
            progress += 1  # a step belongs to the epoch under way
        elif self.unit == "evaluations" and not isinstance(event, Evaluated):
            progress += 1  # and to the evaluation that is to come
        elif self.unit not in COUNTERS and (stride := _stride(event, self.unit)):
            progress -= stride - 1  # and to the first of the things that it counted
        return progress > self.amount

    def _built_by(self) -> object:
        return _call_with_amount(".until", self.unit, self.amount, self.trigger)


@frozen(repr=False)
class Unless(Trigger, Described):
    trigger: Condition
    condition: Condition

    def __call__(self, state: TrainState, event: Event) -> bool:
        return self.trigger(state, event) and not self.condition(state, event)

    def _built_by(self) -> object:
        return call(".unless", self.trigger, self.condition)


def may_fire_on(trigger: Condition, kind: type) -> bool | None:
    """Whether it fires on any event of this class. None for a user's own, which cannot be told."""
    match trigger:
        case Every(unit):
            return issubclass(kind, counted_by(unit))
        case Either(first, second):
            both = may_fire_on(first, kind), may_fire_on(second, kind)
            return None if None in both else any(both)
        case After(inner) | Until(inner) | Unless(inner):
            return may_fire_on(inner, kind)
    return None


def amounts_in(trigger: Condition) -> Iterator[tuple[str, float]]:
    """Each unit that it reads, with the period or the point. A user's own shows none."""
    match trigger:
        case Every(unit, period):
            yield unit, period
        case After(inner, unit, amount) | Until(inner, unit, amount):
            yield unit, amount
            yield from amounts_in(inner)
        case Either(first, second) | Unless(first, second):
            yield from amounts_in(first)
            yield from amounts_in(second)


def due(trigger: Condition, state: TrainState, event: StepEnded) -> Due:
    """When it may next fire on a step of this epoch, the one that has just ended included."""
    match trigger:
        case Every("epochs" | "evaluations"):
            return NEVER
        case Every("seconds", period):
            # A little early, to allow for the rounding.
            return {"seconds": (trigger.periods(state.elapsed - event.seconds) + 1 - 1e-6) * period}
        case Every(unit, period):
            return {unit: ((state.progress(unit) - _stride(event, unit)) // period + 1) * period}
        case Either(first, second):
            return earliest(due(first, state, event), due(second, state, event))
        case After(_, unit, at) if unit != "evaluations" and state.progress(unit) < at:
            return NEVER if unit == "epochs" else {unit: at}
        case Until(_, unit) if counted_by(unit) is StepEnded and trigger.is_over(state, event):
            return NEVER
        case After(inner) | Until(inner) | Unless(inner):
            return due(inner, state, event)
    return NOW


def earliest(*dues: Due) -> dict[str, float]:
    """For each unit, the least amount that any of these has."""
    least: dict[str, float] = {}
    for unit, amount in (item for each in dues for item in each.items()):
        least[unit] = min(amount, least.get(unit, amount))
    return least


def _stride(event: Event, unit: str) -> int:
    """How far an event that moves a whole-numbered unit has moved it."""
    if unit in COUNTERS:
        return 1
    return event.counts.get(unit, 0) if isinstance(event, StepEnded) else 0


_KEYWORDS = ("steps", "epochs", "seconds", "evaluations", "tokens")


def _call_with_amount(name: str, unit: str, amount: float, *owner: Condition) -> object:
    if unit in _KEYWORDS:
        return call(name, *owner, **{unit: amount})
    return call(name, *owner, amount, of=unit)


def checked_amounts(
    caller: str,
    amount: float | None,
    of: str | None,
    by_keyword: Mapping[str, float | None],
    *,
    minimum: int,
) -> dict[str, float]:
    """The amounts that a call gave, by unit, whether as `steps=5` or as `5, of="steps"`."""
    given = {unit: each for unit, each in by_keyword.items() if each is not None}
    if (amount is None) != (of is None) or of in given:
        raise ConfigError(
            f"{caller}() takes each amount once, with its unit, as in {caller}(steps=100) or "
            f"{caller}(100, of='env_steps'). It got {amount!r} with of={of!r}."
        )
    if amount is not None and of is not None:
        given[check_unit("of", of)] = amount
    for unit, each in given.items():
        if unit == "seconds":
            given[unit] = checks.number(unit, each, above=0)
        else:
            # Counts are large enough to be written as 1e9.
            is_round = unit not in COUNTERS and isinstance(each, float) and each.is_integer()
            given[unit] = checks.whole(unit, int(each) if is_round else each, minimum=minimum)
    return given


def _one_amount(
    caller: str,
    amount: float | None,
    of: str | None,
    by_keyword: tuple[float | None, ...],
    *,
    minimum: int,
) -> tuple[str, float]:
    named = dict(zip(_KEYWORDS, by_keyword, strict=True))
    given = checked_amounts(caller, amount, of, named, minimum=minimum)
    if len(given) != 1:
        raise ConfigError(
            f"{caller}() takes one of steps=, epochs=, seconds=, evaluations=, tokens= and an "
            f"amount with of=, got {given}"
        )
    return given.popitem()


def every(
    amount: float | None = None,
    /,
    *,
    of: str | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seconds: float | None = None,
    evaluations: int | None = None,
    tokens: float | None = None,
) -> Trigger:
    """Fire at each multiple of a period: so many `steps`, `epochs`, `seconds` or `evaluations`.

    The period may also be an `amount` `of` any `Count`, and `tokens=n` is short for
    `n, of="tokens"`. Counts and seconds fire once, on the first step that reaches a multiple.

    >>> trigger = every(steps=100).after(steps=200) | every(epochs=1)
    >>> [trigger(TrainState(step=step), StepEnded()) for step in (100, 200, 250)]
    [False, True, False]
    """
    given = steps, epochs, seconds, evaluations, tokens
    return Every(*_one_amount("every", amount, of, given, minimum=1))
