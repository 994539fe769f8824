"""Policies that watch the training metrics for divergence."""

import math
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from functrain.core import checks
from functrain.core.checks import counted
from functrain.core.declaration import GUARD, SKIPS, Declaration
from functrain.core.effects import Log, Restore, Save, Transition
from functrain.core.events import (
    DIVERGED,
    SKIPPED,
    Diverged,
    Event,
    Measured,
    RunStarted,
    StageStarted,
    StepEnded,
)
from functrain.core.reducer import Policy
from functrain.core.state import TrainState, replace, step_of
from functrain.core.toolkit import scale_rate
from functrain.core.triggers import Condition, check_trigger
from functrain.errors import ConfigError, MonitorError


def _read(event: Measured, name: str) -> float:
    if name not in event.metrics:
        raise MonitorError(
            f"no metric {name!r} in step {event.step}. {checks.alternatives(name, event.metrics)}"
        )
    return event.metrics[name]


def _shared(metrics: Mapping[str, float]) -> list[str]:
    """All but a stack's "loss/0", "loss/1" and so on, so that one member cannot stop the rest."""
    is_stack = DIVERGED in metrics
    return [name for name in metrics if not (is_stack and name.rpartition("/")[2].isdigit())]


@frozen
class StopOnNonfinite:
    names: tuple[str, ...]
    max_skipped: int

    _slot = "stop_on_nonfinite"
    declaration = Declaration(
        events=[RunStarted, Measured], memory=[_slot], manages=[GUARD], late_metrics=True
    )

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if isinstance(event, Measured):
            if not (self.names or self._slot in state.slots or SKIPPED in event.metrics):
                for value in event.metrics.values():
                    if value - value:  # NaN, unless it is finite
                        break
                else:
                    return state, ()
            memory = state.slots.get(self._slot)
            if not isinstance(memory, str) and (found := self._judge(event, memory or 0)) != memory:
                state = state.with_slot(self._slot, found)
        elif not isinstance(event, RunStarted):
            return state, ()
        verdict = state.slots.get(self._slot)
        return state.stop("diverged", verdict) if isinstance(verdict, str) else state, ()

    def _judge(self, event: Measured, skipped: int) -> str | int | None:
        """Why the run has diverged, or else the length of the current run of skipped updates."""
        if event.metrics.get(SKIPPED):
            if skipped < self.max_skipped:
                return skipped + 1
            return f"{counted(skipped + 1, 'update')} in a row skipped, up to step {event.step}"
        for name in self.names or _shared(event.metrics):
            if not math.isfinite(value := _read(event, name)):
                return f"{name} was {value} at step {event.step}"
        return None


def stop_on_nonfinite(*names: str, max_skipped: int = 25) -> Policy:
    """Stop as "diverged" when a training metric in `names`, by default any, is NaN or infinite.

    Those weights are never evaluated or saved. An update that the step skipped did no harm, so
    up to `max_skipped` of them in a row are let through.
    """
    return StopOnNonfinite(
        tuple(checks.text("a metric's name", name) for name in names),
        checks.whole("max_skipped", max_skipped, minimum=0),
    )


_FRESH: Mapping[str, Any] = {
    "mean": 0.0,
    "variance": 0.0,
    "seen": 0,
    "tries": 0,
    "undone_until": 0,
    "gave_up": None,
}


@frozen
class Recover:
    """Holds a checkpoint known to be good, then up to two newer ones that are not yet proven.

    A step's loss is computed before its update, so only a later step can vouch for a checkpoint.
    """

    trigger: Condition
    metric: str
    threshold: float
    window: int
    max_tries: int
    rate_factor: float

    _slot = "recover"

    @property
    def declaration(self) -> Declaration:
        events, triggers = (RunStarted, StageStarted, Measured, Diverged), [self.trigger]
        return Declaration(events=events, triggers=triggers, memory=[self._slot], manages=[GUARD])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        memory = state.slots.get(self._slot, _FRESH)
        held = state.held.get(self._slot, ())
        if memory["gave_up"]:
            is_heard = isinstance(event, RunStarted | Measured)
            return state.stop("diverged", memory["gave_up"]) if is_heard else state, ()
        if isinstance(event, Diverged):
            return self._roll_back(replace(state, stopped=None), memory, event.message)
        if isinstance(event, StageStarted):
            # The model may have changed its shape, and the loss its level.
            state = state.with_slot(self._slot, _FRESH)
            return state.hold(self._slot, state.next_checkpoint), (Save(),)
        if (isinstance(event, RunStarted) and not held) or self.trigger(state, event):
            # The steps that vouch for the last checkpoint may be measured only after this event.
            waiting = [name for name in held[1:] if step_of(name) < state.step][-1:]
            return state.hold(self._slot, [*held[:1], *waiting, state.next_checkpoint]), (Save(),)
        if not isinstance(event, Measured) or event.step <= memory["undone_until"]:
            return state, ()
        if fault := self._fault(event, memory):
            return self._roll_back(state, memory, fault)
        if event.metrics.get(SKIPPED):
            return state, ()
        memory = self._learn(memory, _read(event, self.metric))
        if proven := sum(step_of(name) < event.step for name in held[1:]):
            state, memory = state.hold(self._slot, held[proven:]), {**memory, "tries": 0}
        return state.with_slot(self._slot, memory), ()

    def _fault(self, event: Measured, memory: Mapping[str, Any]) -> str | None:
        value = _read(event, self.metric)
        # An overflow that the fp16 scaler skipped shows in the gradients alone, and did no harm.
        norm = 0.0 if event.metrics.get(SKIPPED) else event.metrics.get("grad_norm", 0.0)
        if not math.isfinite(norm) and math.isfinite(value):
            return f"grad_norm was {norm} at step {event.step}"
        # The floor keeps a flat curve from turning every ripple into a spike.
        spread = max(math.sqrt(memory["variance"]), 0.01 * abs(memory["mean"]))
        limit = memory["mean"] + self.threshold * spread
        if not math.isfinite(value) or (memory["seen"] >= self.window and value > limit):
            return f"{self.metric} was {value:.4g} at step {event.step}"
        return None

    def _learn(self, memory: Mapping[str, Any], value: float) -> Mapping[str, Any]:
        """Exponential mean and variance, which are the plain ones until the window is full."""
        seen = min(memory["seen"] + 1, self.window)
        deviation = value - memory["mean"]
        variance = (1 - 1 / seen) * (memory["variance"] + deviation * deviation / seen)
        mean = memory["mean"] + deviation / seen
        return {**memory, "seen": seen, "mean": mean, "variance": variance}

    def _roll_back(self, state: TrainState, memory: Mapping[str, Any], fault: str) -> Transition:
        good = state.held.get(self._slot, ())[:1]
        if memory["tries"] >= self.max_tries or good in ((), (state.next_checkpoint,)):
            message = f"{fault}, after {counted(memory['tries'], 'rollback')} in a row"
            state = state.with_slot(self._slot, {**memory, "gave_up": message})
            return state.stop("diverged", message), ()
        memory = {**memory, "tries": memory["tries"] + 1, "undone_until": state.step}
        state = state.with_slot(self._slot, memory).hold(self._slot, good)
        note = Log(state.step, {"recover": f"{fault}: rolled back to {good[0]}"})
        if self.rate_factor == 1:
            return state, (Restore(good[0]), note)
        state, rates = scale_rate(state, self.rate_factor)
        return state, (Restore(good[0]), note, *rates)


def recover(
    trigger: Condition,
    *,
    metric: str = "loss",
    threshold: float = 10.0,
    window: int = 50,
    max_tries: int = 3,
    rate_factor: float = 1.0,
) -> Policy:
    """On a spike or a NaN, load the last good checkpoint and go on with the data that follows.

    Use it instead of `stop_on_nonfinite`. It starts anew with each stage, so it never rolls back
    into an earlier one.

    Args:
        trigger: When to save a checkpoint to go back to. It also saves at the start.
        metric: The training metric that is watched for spikes.
        threshold: A spike is this many standard deviations above the running mean.
        window: About how many steps that mean covers. There are no spikes until that many were
            seen.
        max_tries: After this many rollbacks with no new good checkpoint between them, the next
            fault stops the run as "diverged".
        rate_factor: What each rollback multiplies the rate by.
    """
    check_trigger(trigger)
    return Recover(
        trigger,
        checks.text("metric", metric),
        checks.number("threshold", threshold, above=0),
        checks.whole("window", window, minimum=2),
        checks.whole("max_tries", max_tries),
        checks.number("rate_factor", rate_factor, above=0, maximum=1),
    )


@frozen
class SkipBatches:
    after: int
    steps: int

    @property
    def _slot(self) -> str:
        return f"{SKIPS}{self.after}"

    @property
    def declaration(self) -> Declaration:
        # No trigger, since a stage would count that from its own start.
        return Declaration(events=[RunStarted, StepEnded], memory=[self._slot])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if state.step < self.after or not isinstance(event, RunStarted | StepEnded):
            return state, ()
        done = state.slot(self._slot, 0)
        if state.step == self.after and done < self.steps:
            state = replace(state, skipping=state.skipping + self.steps - done)
            return state.with_slot(self._slot, self.steps), ()
        if done < self.steps and isinstance(event, RunStarted):
            raise ConfigError(
                f"skip_batches(after={self.after}) comes too late, as the run is at step "
                f"{state.step}. Go back with functrain.rewind(..., to={self.after}) first."
            )
        return state, ()


def skip_batches(*, after: int, steps: int = 1) -> Policy:
    """Once the run is at the step `after`, pass over the data of the next `steps` steps.

    The steps themselves are taken, with the data that follows. It needs a `Feed`, which loads what
    it passes over. `after` counts from the run's start, also inside a stage.

    >>> from functrain import testing
    >>> testing.simulate(skip_batches(after=1, steps=3), steps=2, steps_per_epoch=9).state.batch
    5
    """
    return SkipBatches(checks.whole("after", after, minimum=0), checks.whole("steps", steps))
