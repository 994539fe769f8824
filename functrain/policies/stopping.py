"""Policies that end a run. Each derives its stop again when the run resumes."""

from functools import cached_property

from attrs import asdict, frozen

from functrain.core import checks
from functrain.core.checks import counted
from functrain.core.declaration import Declaration
from functrain.core.events import EpochEnded, Event, RunStarted, StepEnded
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, Transition
from functrain.core.slots import Slot
from functrain.core.state import TrainState
from functrain.core.toolkit import SCORE_EVENTS, Patience, Stall, observe
from functrain.core.triggers import every
from functrain.errors import ConfigError


@frozen
class StopAfter:
    steps: int | None
    epochs: int | None
    seconds: float | None

    @property
    def declaration(self) -> Declaration:
        limits = {unit: limit for unit, limit in asdict(self).items() if limit is not None}
        reached = [every(steps=1).after(**{unit: limit}) for unit, limit in limits.items()]
        return Declaration(events=[RunStarted, EpochEnded], triggers=reached, limits=limits)

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if isinstance(event, (StepEnded, EpochEnded, RunStarted)):
            if self.steps is not None and state.step >= self.steps:
                state = state.stop("finished", f"reached {counted(self.steps, 'step')}")
            if self.epochs is not None and state.epoch >= self.epochs:
                state = state.stop("finished", f"reached {counted(self.epochs, 'epoch')}")
            if self.seconds is not None and state.elapsed >= self.seconds:
                state = state.stop("finished", f"reached {self.seconds:g} s of training")
        return state, ()


def stop_after(
    *, steps: int | None = None, epochs: int | None = None, seconds: float | None = None
) -> Policy:
    """Stop at the first of these limits, with the reason "finished". They count across resumes.

    >>> import functrain as ft
    >>> ft.reduce(stop_after(steps=1), ft.TrainState(), ft.StepEnded())[0].stopped
    Stop(reason='finished', message='reached 1 step')
    """
    if steps is None and epochs is None and seconds is None:
        raise ConfigError("stop_after needs a limit: steps=, epochs= or seconds=")
    return StopAfter(
        None if steps is None else checks.whole("steps", steps),
        None if epochs is None else checks.whole("epochs", epochs),
        None if seconds is None else checks.number("seconds", seconds, above=0),
    )


@frozen
class EarlyStop:
    progress: Patience
    patience: int | None
    target: float | None

    @cached_property
    def _slot(self) -> Slot[Stall]:
        return Slot(f"early_stop/{self.progress.monitor.name}", Stall())

    @property
    def declaration(self) -> Declaration:
        monitors = [self.progress.monitor]
        return Declaration(events=SCORE_EVENTS, memory=[self._slot.name], monitors=monitors)

    def __call__(self, state: TrainState, event: Event) -> Transition:
        state, score = observe(self.progress.monitor, state, event)
        if score:
            state = self._slot.set(state, self.progress.count(self._slot.get(state), score))
        return self._judge(state) if score or isinstance(event, RunStarted) else state, ()

    def _judge(self, state: TrainState) -> TrainState:
        monitor = self.progress.monitor
        best = state.best.get(monitor.name)
        if best and self.target is not None and not monitor.beats(self.target, best.value):
            return state.stop("target", f"{monitor.name} reached the target of {self.target:g}")
        bad = self._slot.get(state).bad
        past_grace = state.evaluations > self.progress.grace_evaluations
        if self.patience is not None and bad >= self.patience and past_grace:
            message = f"{monitor.name} did not improve in {counted(bad, 'evaluation')}"
            return state.stop("early_stop", message)
        return state


def early_stop(
    monitor: Monitor,
    *,
    patience: int | None = None,
    min_delta: float = 0.0,
    relative: bool = False,
    grace_evaluations: int = 0,
    target: float | None = None,
) -> Policy:
    """Stop on the `patience`-th bad evaluation in a row, or once a score reaches `target`.

    A good evaluation beats the last good one by more than `min_delta`, which is a fraction of
    that score if `relative`. A non-finite score is bad. The first `grace_evaluations` never count
    as bad. The reason is "early_stop" or "target".
    """
    if patience is None and target is None:
        raise ConfigError("early_stop needs patience=, target= or both")
    return EarlyStop(
        Patience(
            monitor, min_delta=min_delta, relative=relative, grace_evaluations=grace_evaluations
        ),
        None if patience is None else checks.whole("patience", patience),
        None if target is None else checks.number("target", target),
    )
