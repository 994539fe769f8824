"""Policies that report."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen

from functrain.core import checks
from functrain.core.declaration import Declaration
from functrain.core.effects import Log, LogStatistics, Trace, Transition
from functrain.core.events import SKIPPED, Evaluated, Event, Measured, RunEnded, StepEnded
from functrain.core.reducer import Policy
from functrain.core.state import TrainState, replace
from functrain.core.triggers import Condition, check_trigger
from functrain.core.values import EMPTY, NAN, FrozenMap, assoc, fill, freeze
from functrain.errors import ConfigError, MetricError
from functrain.policies.combinators import request

# Bounds the state when steps end and are never measured.
_MOST_STEPS_DUE = 1024


@frozen
class LogMetrics:
    """Remembers the steps due for logging, each metric's (sum, count), and the last rate.

    In a run with counts, a second slot has their totals at each step that is due.
    """

    trigger: Condition
    prefix: str

    _memory = "log_metrics"
    _totals = "log_metrics/counts"

    @property
    def declaration(self) -> Declaration:
        events = (Measured, Evaluated, RunEnded)
        memory = [self._memory, self._totals]
        return Declaration(events=events, triggers=[self.trigger], memory=memory, late_metrics=True)

    def __call__(self, state: TrainState, event: Event) -> Transition:
        due, sums, rate = state.slots.get(self._memory) or ((), EMPTY, None)
        if isinstance(event, Measured):
            metrics, sums = event.metrics, FrozenMap(sums)
            # What a skipped update measured is infinite, or the mean of nothing.
            for name in (SKIPPED,) if metrics.get(SKIPPED) else metrics:
                total, count = sums.get(name, (0.0, 0))
                total += metrics[name]
                fill(sums, name, (total if total == total else NAN, count + 1))
            rate = _all_rates(event) if event.rates else event.lr
            if event.step not in due:
                slots = FrozenMap(state.slots)  # as `_remember` does, with fewer calls a step
                fill(slots, self._memory, (due, sums, rate))
                return replace(state, slots=slots), ()
            later = tuple(step for step in due if step > event.step)
            return self._emit(state, event.step, later, sums, rate)
        if isinstance(event, Evaluated):
            self._refuse_shared_names(event, sums)
            scores = Log(state.step, event.metrics)
            if not (self.trigger(state, event) and any(count for _, count in sums.values())):
                return state, (scores,)
            state, means = self._emit(state, state.step, due, sums, rate)
            return state, (scores, *means)
        if self.trigger(state, event) or (isinstance(event, RunEnded) and _is_final(state)):
            if isinstance(event, StepEnded):
                # This step's metrics are still to come.
                due = (*due, state.step)[-_MOST_STEPS_DUE:]
                return self._remember(self._note_totals(state, due), due, sums, rate), ()
            return self._emit(state, state.step, due, sums, rate)
        return state, ()

    def _remember(self, state: TrainState, *memory: Any) -> TrainState:
        return replace(state, slots=assoc(state.slots, self._memory, memory))

    def _note_totals(self, state: TrainState, due: Any) -> TrainState:
        """By the time that a step's metrics come, the counts may have moved on."""
        if not state.counts:
            return state
        known = {**state.slot(self._totals, EMPTY), str(state.step): state.counts}
        return state.with_slot(self._totals, {n: known[n] for n in map(str, due) if n in known})

    def _emit(
        self, state: TrainState, step: int, due: Any, sums: Mapping[str, Any], rate: Any
    ) -> Transition:
        means = {name: total / count for name, (total, count) in sorted(sums.items()) if count}
        for name, value in rate.items() if isinstance(rate, Mapping) else [("lr", rate)]:
            if value is not None:
                means.setdefault(name, value)
        state = self._remember(state, due, FrozenMap(dict.fromkeys(sums, (0.0, 0))), None)
        values = {self._tag(name, sums): mean for name, mean in means.items()}
        totals = (
            state.counts if step == state.step else state.slot(self._totals, EMPTY).get(str(step))
        )
        if totals and (values or not sums):  # otherwise no step was taken since the last log
            values |= {f"counts/{name}": total for name, total in totals.items()}
        return self._note_totals(state, due), (Log(step, values),) if values else ()

    def _tag(self, name: str, names: Mapping[str, Any]) -> str:
        """A name that has the prefix already keeps it once, unless that would merge two curves."""
        rest = name.removeprefix(self.prefix)
        return name if rest != name and rest not in (*names, "lr") else self.prefix + name

    def _refuse_shared_names(self, event: Evaluated, sums: Mapping[str, Any]) -> None:
        for name in sums:
            if (tag := self._tag(name, sums)) in event.metrics:
                raise MetricError(
                    f"the evaluation metric {tag!r} would share a curve with the "
                    f"training metric {name!r}. Rename it, or give log_metrics another prefix=."
                )


def _all_rates(event: Measured) -> Any:
    named = {f"lr/{name}": each for name, each in event.rates.items()}
    return freeze({"lr": event.lr, **named}, "the rates")


def _is_final(state: TrainState) -> bool:
    # An interrupted run goes on later, and its curve must be that of an unbroken run.
    return state.stopped is None or state.stopped.reason != "interrupted"


def log_metrics(trigger: Condition, *, prefix: str = "train/") -> Policy:
    """On `trigger`, log the mean of each training metric since the last log, and the applied rate.

    Those names get `prefix`, and skipped updates count only towards "skipped". Each `Count` is
    logged as its total, as in "counts/tokens". Every evaluation is logged too, under its own names.
    With several optimizers each one's rate is logged as well, as in "train/lr/critic".
    """
    check_trigger(trigger)
    if not isinstance(prefix, str):
        raise ConfigError(f"prefix must be a string, got {prefix!r}")
    return LogMetrics(trigger, prefix)


def log_statistics(trigger: Condition, *, histograms: bool = False, name: str = "model") -> Policy:
    """On `trigger`, log the mean, deviation, norm and extremes of each parameter and gradient.

    With `histograms` it logs those too. It reads the object called `name`, with one transfer. The
    gradients must still be there, so a step of your own should clear them before the backward pass
    rather than after the update.
    """
    effect = LogStatistics(checks.text("name", name), checks.flag("histograms", histograms))
    return request(trigger, effect)


@frozen
class TraceEvents:
    declaration = Declaration(late_metrics=True)

    def __call__(self, state: TrainState, event: Event) -> Transition:
        return state, (Trace(f"step {state.step} epoch {state.epoch}: {event!r}"),)


def trace() -> Policy:
    """Print every event on every rank. Wrap it in `when` to see fewer."""
    return TraceEvents()
