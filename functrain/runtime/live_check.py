"""What a resume owes to the attempt before it: the events it would miss, and the same steps."""

from collections.abc import Callable
from pathlib import Path

import torch
from attrs import evolve

from functrain.checkpoint.program import Program
from functrain.checkpoint.resume_plan import ResumePlan
from functrain.core.events import Event, Measured
from functrain.core.state import ScheduleState
from functrain.journal.format import event_name
from functrain.journal.outline import this_machine
from functrain.journal.reader import Backwards
from functrain.journal.repetition import Line, Repetition, rebuilt

# Relative. A GPU sums in no fixed order, and another machine may have other kernels.
_CPU_TOLERANCE, _GPU_TOLERANCE, _MOVED_TOLERANCE = 1e-4, 5e-3, 2e-2


def repetition_of(
    folder: Path, plan: ResumePlan, program: Program, *, has_changed: bool, is_hosted: bool
) -> Repetition:
    """On the main rank. A program that `has_changed`, with consent, may take other steps."""
    then = plan.bookmarks
    if not then.get("journal") or plan.forked:
        return Repetition()
    tolerance = _GPU_TOLERANCE if torch.accelerator.is_available() else _CPU_TOLERANCE
    tolerance = tolerance if then.get("machine") == this_machine() else _MOVED_TOLERANCE
    events = Backwards.in_folder(folder).events_after(then["journal"])
    found = Repetition.of(plan.state.step, events, tolerance)
    if is_hosted:  # whose ledger says whether it evaluates again
        found = evolve(found, owed=tuple(e for e in found.owed if e["event"] != "Evaluated"))
    if has_changed:
        return evolve(found, losses={}, rates={})
    # A schedule may differ in the steps to come, and a plateau's factor moves the rate too.
    is_scheduled = plan.state.schedule != ScheduleState() or any(
        e["rates"] for e in then.get("schedule", ())
    )
    has_new_rates = is_scheduled and then.get("policy") != program.described
    return evolve(found, rates={}) if has_new_rates else found


class LiveCheck:
    """On every rank. `object_to` is told of the first difference, and may raise."""

    def __init__(self, expected: Repetition, object_to: Callable[[str], None]) -> None:
        self._expected, self._object_to = expected, object_to
        self._owed: list[Line] = list(expected.owed)
        self._repeated: list[str] = []
        self.last_step = expected.last_step

    def see(self, event: Event) -> None:
        if type(event) is Measured and (found := self._expected.difference(event)):
            self.last_step = 0
            self._object_to(found)
        elif self._owed and event_name(event) == self._owed[0]["event"]:
            self._repeated.append(self._owed.pop(0)["event"])

    def next_owed(self) -> Event | None:
        """A loop that dispatches an event after its step begins with the next step on a resume."""
        while self._owed:
            if (event := rebuilt(self._owed[0])) is not None:
                return event
            self._object_to(
                f"{self._owed.pop(0)['event']} came after the checkpoint was saved, and cannot be "
                "dispatched again. Make it a dataclass, an attrs record or a named tuple of JSON "
                "values, or dispatch it before runner.step."
            )
        return None

    def has_had(self, event: Event, step: int) -> bool:
        """One that dispatches it before its step does so again, and that must not count twice."""
        if is_known := step == self._expected.step and event_name(event) in self._repeated:
            self._repeated.remove(event_name(event))
        return is_known
