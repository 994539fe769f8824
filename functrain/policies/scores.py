"""What the policies that watch a monitor have in common."""

import math
from typing import Any

from attrs import evolve, frozen

from functrain.core import checks
from functrain.core.events import Evaluated, Event, Measured, RunStarted, StepEnded, TrialEvaluated
from functrain.core.monitor import Monitor, check_monitor
from functrain.core.state import Score, TrainState, replace
from functrain.core.values import assoc
from functrain.errors import MonitorError

EVERY_STEP = (StepEnded, Measured)


def observe(monitor: Monitor, state: TrainState, event: Event) -> tuple[TrainState, Score | None]:
    """Keep `state.best` up to date, and return the score if `event` has one for `monitor`.

    Any number of policies may do this for one event, in any order. The score may be non-finite.
    """
    if not isinstance(event, (Evaluated, TrialEvaluated, RunStarted)):
        return state, None
    best = state.best.get(monitor.name)
    if best and best.mode != monitor.mode:
        raise MonitorError(
            f"this run ranks {monitor.name!r} with mode={best.mode!r}, but a monitor has "
            f"mode={monitor.mode!r}. Change it back, or start a fresh run."
        )
    value = None if isinstance(event, RunStarted) else monitor.read(event.metrics)
    if value is None or not isinstance(event, Evaluated):
        return state, None
    score = Score(value, state.step, state.epoch, event.metrics, state.evaluations, monitor.mode)
    if math.isfinite(value) and (best is None or monitor.beats(value, best.value)):
        state = replace(state, best=assoc(state.best, monitor.name, score))
    return state, score


def is_best(monitor: Monitor, state: TrainState, score: Score) -> bool:
    best = state.best.get(monitor.name)
    return best is not None and best.evaluation == score.evaluation


def with_checkpoint(monitor: Monitor, state: TrainState, score: Score) -> tuple[TrainState, Score]:
    """Tie `score`, and `state.best` if that is this score, to the checkpoint about to be saved."""
    score = evolve(score, checkpoint=state.next_checkpoint)
    if is_best(monitor, state, score):
        state = replace(state, best=assoc(state.best, monitor.name, score))
    return state, score


@frozen
class Patience:
    """Counts the evaluations in a row that did not improve."""

    monitor: Monitor
    min_delta: float
    relative: bool
    grace_evaluations: int

    def count(self, memory: Any, score: Score) -> dict[str, Any]:
        """The next memory: the last score that counted as an improvement, and `bad` since."""
        reference, bad = (memory["reference"], memory["bad"]) if memory else (None, 0)
        if math.isfinite(score.value) and self._improves(score.value, reference):
            return {"reference": score.value, "bad": 0}
        in_grace = score.evaluation <= self.grace_evaluations
        return {"reference": reference, "bad": 0 if in_grace else bad + 1}

    def _improves(self, value: float, reference: float | None) -> bool:
        if reference is None:
            return True
        margin = self.min_delta * abs(reference) if self.relative else self.min_delta
        return self.monitor.beats(value, reference, margin)


def patience_for(
    monitor: Monitor, min_delta: float, relative: bool, grace_evaluations: int
) -> Patience:
    check_monitor(monitor)
    return Patience(
        monitor,
        checks.number("min_delta", min_delta, minimum=0),
        checks.flag("relative", relative),
        checks.whole("grace_evaluations", grace_evaluations, minimum=0),
    )
