"""Policies that end a run. Each derives its stop again when the run resumes."""

from collections.abc import Mapping
from functools import cached_property

from attrs import field, frozen

from functrain.core import checks
from functrain.core.checks import counted
from functrain.core.counts import reached
from functrain.core.declaration import Declaration
from functrain.core.effects import Transition
from functrain.core.events import EpochEnded, Event, RunStarted, StepEnded
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy
from functrain.core.slots import Slot
from functrain.core.state import TrainState, evaluations_heard
from functrain.core.toolkit import SCORE_EVENTS, Patience, Stall, observe
from functrain.core.triggers import checked_amounts, every
from functrain.core.values import EMPTY, frozen_map
from functrain.errors import ConfigError


@frozen
class StopAfter:
    steps: float | None
    epochs: float | None
    seconds: float | None
    counts: Mapping[str, float] = field(default=EMPTY, converter=frozen_map)

    @cached_property
    def _limits(self) -> dict[str, float]:
        own = {"steps": self.steps, "epochs": self.epochs, "seconds": self.seconds}
        return {unit: limit for unit, limit in (own | {**self.counts}).items() if limit is not None}

    @property
    def declaration(self) -> Declaration:
        ends = [every(steps=1).after(limit, of=unit) for unit, limit in self._limits.items()]
        return Declaration(events=[RunStarted, EpochEnded], triggers=ends, limits=self._limits)

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if isinstance(event, (StepEnded, EpochEnded, RunStarted)):
            for unit, limit in self._limits.items():
                if reached(state, event, unit) >= limit:
                    state = state.stop("finished", f"reached {_in_words(limit, unit)}")
        return state, ()


def _in_words(amount: float, unit: str) -> str:
    if unit == "seconds":
        return f"{amount:g} s of training"
    return counted(int(amount), unit[:-1]) if unit in ("steps", "epochs") else f"{amount:,} {unit}"


def stop_after(
    amount: float | None = None,
    /,
    *,
    of: str | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seconds: float | None = None,
    tokens: float | None = None,
) -> Policy:
    """Stop at the first of these limits, with the reason "finished". They count across resumes.

    A limit is so many `steps`, `epochs` or `seconds`, or an `amount` `of` any `Count`.
    `tokens=n` is short for `n, of="tokens"`.

    >>> import functrain as ft
    >>> ft.reduce(stop_after(steps=1), ft.TrainState(), ft.StepEnded())[0].stopped
    Stop(reason='finished', message='reached 1 step')
    """
    named = {"steps": steps, "epochs": epochs, "seconds": seconds, "tokens": tokens}
    limits = checked_amounts("stop_after", amount, of, named, minimum=1)
    if not limits or "evaluations" in limits:
        raise ConfigError(
            "stop_after needs a limit: steps=, epochs=, seconds=, tokens=, or an amount with "
            "the name of a Count as of="
        )
    return StopAfter(
        limits.pop("steps", None), limits.pop("epochs", None), limits.pop("seconds", None), limits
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
        is_spent = self.patience is not None and bad >= self.patience
        if is_spent and evaluations_heard(state, monitor._hears) > self.progress.grace_evaluations:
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

    A non-finite score is bad. The reason is "early_stop" or "target".

    Args:
        monitor: The score to watch.
        patience: How many bad evaluations in a row stop the run. Give this, `target` or both.
        min_delta: A good evaluation beats the last good one by more than this.
        relative: Take `min_delta` as a fraction of that score.
        grace_evaluations: This many evaluations at the start never count as bad.
        target: A score that is good enough.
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
