"""A resume checks itself: after a crash, the journal has the steps about to be repeated."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from functrain.core.events import Event, Measured, StepEnded, Told
from functrain.errors import ResumeWarning
from functrain.journal.format import event_name

_LOSS_STEPS = 5
_RATE_TOLERANCE = 1e-6  # a rate may be kept in float32
# The runner brings these about itself, so a resumed loop is not expected to.
_NOT_THE_LOOPS = {
    "Measured",
    "TrialEvaluated",
    "Interrupted",
    "Failed",
    "RunEnded",
    "CheckpointsRemoved",
    "StageEnded",
    "StageStarted",
    "Told",
}
_CAUSES = {
    "rate": (
        "Likely causes: a scheduler that is not in objects, or a schedule or policy that keeps a "
        "counter of its own"
    ),
    "loss": (
        "Likely causes: a model, optimizer or generator that is not in objects, a counter in a "
        "closure, a loader that is not read through Feed, or changed code or data"
    ),
}


class Repetition:
    """Compares a run that resumed at `step` with the `events` that followed it before.

    `tolerance` is relative, for losses, and None if they are not to be compared. `same_rates` is
    false if the schedule may have been changed on purpose.
    """

    def __init__(
        self,
        step: int,
        events: Iterator[Mapping[str, Any]],
        tolerance: float | None,
        *,
        same_rates: bool,
    ) -> None:
        self._step, self._tolerance, self._same_rates = step, tolerance, same_rates
        self._owed: list[str] = []
        for event in events:
            if event["event"] == "StepEnded":
                break
            self._owed.append(event["event"])
        self._earlier = (each for each in events if each["event"] == "Measured")

    def see(self, event: Event) -> bool:
        """Take in the next event, and say whether more are wanted."""
        if type(event) is Measured:
            return event.step <= self._step or self._agrees(event)
        if isinstance(event, StepEnded):
            self._warn_of_lost_events()
        elif event_name(event) in self._owed:
            self._owed.remove(event_name(event))
        return not isinstance(event, Told)  # the steps that follow a command are new ones

    def _warn_of_lost_events(self) -> None:
        lost, self._owed = sorted(set(self._owed) - _NOT_THE_LOOPS), []
        if lost:
            warnings.warn(
                f"{', '.join(lost)} came after the checkpoint of step {self._step} was saved, and "
                "the resumed loop has not dispatched it again, so the policy has missed it. "
                "Dispatch such an event before runner.step, or make it the trigger that saves.",
                ResumeWarning,
                stacklevel=2,
            )

    def _agrees(self, now: Measured) -> bool:
        then = next((each for each in self._earlier if each.get("step") == now.step), None)
        if then is None or self._tolerance is None:
            return False
        if _differ(then.get("lr"), now.lr, _RATE_TOLERANCE):
            if self._same_rates:
                self._warn("rate", "the rate", now.step, then["lr"], now.lr)
            return False
        metrics = then.get("metrics") if now.step <= self._step + _LOSS_STEPS else None
        for name, value in metrics.items() if isinstance(metrics, dict) else ():
            if "loss" in name.lower() and _differ(value, now.metrics.get(name), self._tolerance):
                self._warn("loss", repr(name), now.step, value, now.metrics[name])
                return False
        return True

    def _warn(self, kind: str, what: str, step: int, then: Any, now: Any) -> None:
        warnings.warn(
            f"the resume from step {self._step} is not exact: at step {step} {what} was "
            f"{then:.7g} before the restart, and is {now:.7g} now. {_CAUSES[kind]}. "
            "functrain.check_resume(job) finds the first difference.",
            ResumeWarning,
            stacklevel=2,
        )


def _differ(then: Any, now: float | None, tolerance: float) -> bool:
    if now is None or not isinstance(then, int | float):
        return False  # what was not finite then may well have been the cause of the crash
    return not math.isclose(then, now, rel_tol=tolerance, abs_tol=1e-12)
