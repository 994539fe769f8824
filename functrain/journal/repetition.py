"""A resume checks itself: after a crash, the journal has the steps about to be repeated."""

import ast
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any, cast

from attrs import field, frozen

from functrain.core.events import Event, Measured, loaded_classes
from functrain.core.serialize import decode
from functrain.core.slots import typed
from functrain.core.values import freeze
from functrain.journal.format import BUILT_IN_EVENTS, built_in_event

Line = Mapping[str, Any]

_MOST_RATES = 1000
_RATE_TOLERANCE = 1e-6  # a rate may be kept in float32
# After these the loop, or the runner, goes on by itself as it did the first time.
_TURNS = {
    "StepEnded",
    "EpochEnded",
    "Told",
    "StageEnded",
    "RunEnded",
    "Failed",
    "Diverged",
    "BatchesSkipped",
}
_CAUSES = {
    "rate": "a scheduler that is not in objects, or a schedule that keeps a counter of its own",
    "loss": (
        "a model, optimizer or generator that is not in objects, a counter in a closure, a loader "
        "that is not read through Feed, or changed code or data"
    ),
}


@frozen
class Repetition:
    """What followed the checkpoint of `step` the first time.

    Args:
        owed: The loop's own events that came before the next step, as the journal has them.
        losses: The next step's. Later ones would differ by rounding that an update has magnified.
        rates: By step.
        tolerance: For the losses, and relative.
    """

    step: int = 0
    owed: tuple[Line, ...] = ()
    losses: Mapping[str, float] = field(factory=dict)
    rates: Mapping[int, float] = field(factory=dict)
    tolerance: float = 0.0

    @classmethod
    def of(cls, step: int, events: Iterable[Line], tolerance: float) -> "Repetition":
        # The steps that follow a command are new ones.
        lines = list(
            islice(takewhile(lambda each: each["event"] != "Told", events), 4 * _MOST_RATES)
        )
        first = takewhile(lambda each: each["event"] not in _TURNS, lines)
        owed = (e for e in first if e["event"] == "Evaluated" or e["event"] not in BUILT_IN_EVENTS)
        measured = {e.get("step"): e for e in lines if e["event"] == "Measured"}
        metrics = measured.get(step + 1, {}).get("metrics")
        named = metrics.items() if isinstance(metrics, dict) else ()
        # What was not finite then may well have been the cause of the crash.
        losses = {name: v for name, v in named if "loss" in name.lower() and type(v) is float}
        rates = {
            n: e["lr"] for n, e in measured.items() if type(n) is int and type(e.get("lr")) is float
        }
        return cls(step, tuple(owed), losses, rates, tolerance)

    @property
    def last_step(self) -> int:
        return max([self.step + 1 if self.losses else 0, *self.rates])

    def difference(self, now: Measured) -> str | None:
        if _differ(then := self.rates.get(now.step), now.lr, _RATE_TOLERANCE):
            return _told("rate", "the rate", now.step, then, now.lr)
        for name, value in self.losses.items() if now.step == self.step + 1 else ():
            if _differ(value, now.metrics.get(name), self.tolerance):
                return _told("loss", repr(name), now.step, value, now.metrics[name])
        return None


def _told(kind: str, what: str, step: int, then: Any, now: Any) -> str:
    return (
        f"at step {step} {what} was {then:.7g} before the restart, and is {now:.7g} now. Likely "
        f"causes: {_CAUSES[kind]}. functrain.check_resume(job) finds the first difference."
    )


def _differ(then: float | None, now: float | None, tolerance: float) -> bool:
    if then is None or now is None:
        return False
    return not math.isclose(then, now, rel_tol=tolerance, abs_tol=1e-9)


def rebuilt(line: Line) -> Event | None:
    """The event of a line, if it can be made of classes that the program has. None is imported."""
    fields = dict(decode(dict(line)))
    name = fields.pop("event")
    with suppress(AttributeError, KeyError, SyntaxError, TypeError, ValueError):
        if name in BUILT_IN_EVENTS:
            return built_in_event(name, fields)
        if name.startswith("builtins."):
            return cast(Event, ast.literal_eval(fields["repr"]))
        kind, *_ = loaded_classes(object, name)
        return cast(Event, typed(freeze(fields["fields"], name), kind))
    return None
