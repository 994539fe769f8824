"""Keeps account of a live run's time, from clocks that it reads anyway."""

import time
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

from attrs import evolve

from functrain.checkpoint.resume_plan import ResumePlan
from functrain.journal.reader import Backwards
from functrain.journal.times import Times, after_restart, last_known, parsed

_NOTE_SECONDS = 10.0


class Timesheet:
    """`waited` gives the seconds for which the run's feeds have kept the loop waiting.

    A note of the totals is due at `next_note`. A reader adds the steps that follow it.
    """

    def __init__(self, waited: Callable[[], float]) -> None:
        self._waited, self._before = waited, Times()
        self._begin()

    def _begin(self) -> None:
        self._started, self._waited_before = perf_counter(), self._waited()
        self.aside = {"evaluation": 0.0, "saving": 0.0}
        self.next_note = self._started + _NOTE_SECONDS

    def resume(self, folder: Path, plan: ResumePlan) -> None:
        saved = parsed(plan.bookmarks.get("spent")) or Times()
        last, then = (None, 0.0) if plan.forked else last_known(Backwards.in_folder(folder))
        self._before = after_restart(saved, last, time.time() - then) if last else saved
        self._begin()

    def end_loading(self) -> None:
        self._before = evolve(self._before, down=self._before.down + perf_counter() - self._started)
        self._begin()

    def add(self, name: str, seconds: float) -> None:
        self.aside[name] += seconds
        self.next_note = 0.0

    def totals(self) -> dict[str, float]:
        own = {**self.aside, "data": self._waited() - self._waited_before}
        own["steps"] = max(0.0, perf_counter() - self._started - sum(own.values()))
        times = evolve(self._before, **{name: self._before[name] + own[name] for name in own})
        return {name: round(seconds, 3) for name, seconds in times.items()}

    def note(self) -> dict[str, Any]:
        self.next_note = perf_counter() + _NOTE_SECONDS
        return {"spent": self.totals(), "at": round(time.time(), 3)}
