"""What a run's schedules gave, at a bounded number of points, so that a resume can compare them.

Policies are pure, so they can be asked. A *span* is a stage, or a whole run without stages. At each
of its points the policy is started in a state that has only the counters of that point, and the
rates that it sets are noted. Today's policy is asked the same, and must answer the same.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from functrain.core.effects import SetRate
from functrain.core.events import Event, RunStarted, StageStarted
from functrain.core.foresight import starters
from functrain.core.reducer import Policy, reduce
from functrain.core.state import COUNTERS, TrainState, replace
from functrain.core.toolkit import rate_target
from functrain.core.values import FrozenMap

Counters = Mapping[str, float]
#: {"stage": a name or None, "from": counters, "to": counters, "rates": {target: values}}
Span = Mapping[str, Any]

_EVEN_POINTS = 12
_FARTHEST = 1 << 40


def counters_of(state: TrainState) -> dict[str, float]:
    """An epoch that has begun counts, since its rate has been used."""
    own = {unit: getattr(state, name) for unit, name in COUNTERS.items()}
    return {**state.counts, **own, "begun": state.epoch + (state.batch > 0)}


def points(steps: int) -> list[int]:
    """Dense at the start, where a warm-up is, and even from there to the last step."""
    early = (4**power for power in range(6))
    even = (steps * part // _EVEN_POINTS for part in range(_EVEN_POINTS))
    return sorted(each for each in {*early, *even, steps - 1} if 0 <= each < steps)


def _at(state: TrainState, first: Counters, last: Counters, step: int) -> TrainState:
    """`step` steps into a span. Its other units are taken to have grown evenly."""
    share = step / max(last["steps"] - first["steps"], 1)
    ends = {**last, "epochs": last["begun"]}
    now = {
        unit: first.get(unit, 0) + (end - first.get(unit, 0)) * share for unit, end in ends.items()
    }
    counts = {unit: int(now[unit]) for unit in sorted(now) if unit not in (*COUNTERS, "begun")}
    return replace(
        state,
        step=int(first["steps"]) + step,
        epoch=int(now["epochs"]),
        evaluations=int(now["evaluations"]),
        elapsed=now["seconds"],
        counts=FrozenMap(counts),
    )


class Schedules:
    """Asks `policy` about spans, which must be given in their order from the first."""

    def __init__(self, policy: Policy) -> None:
        self._policy = starters(policy)
        self._entered: list[TrainState] = []

    def _ask(self, state: TrainState, event: Event) -> tuple[TrainState, dict[str, float]]:
        with suppress(Exception):  # as a schedule may that is a list, past its end
            state, effects = reduce(self._policy, state, event)
            rates = (each for each in effects if isinstance(each, SetRate))
            return state, {rate_target(e.group, e.optimizer, e.setting): e.value for e in rates}
        return state, {}

    def _start_of(self, spans: Sequence[Span], number: int) -> TrainState:
        while (reached := len(self._entered)) <= number:
            span, goes_on = spans[reached], reached > 0 and spans[reached - 1]["stage"] is not None
            state = _at(
                self._entered[-1] if goes_on else TrainState(), span["from"], span["from"], 0
            )
            self._entered.append(self._ask(state, StageStarted() if goes_on else RunStarted())[0])
        return self._entered[number]

    def rates_at(self, spans: Sequence[Span], number: int, step: int) -> dict[str, float]:
        """By target, `step` steps into that span."""
        span = spans[number]
        state = _at(self._start_of(spans, number), span["from"], span["to"], step)
        return self._ask(state, RunStarted())[1]

    def rates_now(self, state: TrainState) -> dict[str, float]:
        return self._ask(state, RunStarted())[1]

    def rates_in(self, spans: Sequence[Span], number: int) -> dict[str, list[float | None]]:
        found = [self.rates_at(spans, number, step) for step in points(length(spans[number]))]
        return {key: [e.get(key) for e in found] for each in found for key in each}

    def ahead(self, spans: Sequence[Span], most: float = _FARTHEST) -> Iterator[dict[str, float]]:
        """Points of the last span that are still to come, before its step `most`."""
        done, distance = length(spans[-1]), 0
        while done + distance < most:
            yield self.rates_at(spans, len(spans) - 1, done + distance)
            distance = max(distance + 1, math.ceil(distance * 1.5))


def length(span: Span) -> int:
    return int(span["to"]["steps"] - span["from"]["steps"])


class ScheduleRecord:
    """Keeps a run's spans up to date. `earlier` are those of the checkpoint that it resumes."""

    def __init__(self, policy: Policy, earlier: Sequence[Span] | None, state: TrainState) -> None:
        self._schedules, now = Schedules(policy), counters_of(state)
        if not earlier:  # a new run, or one that did not note where its stages began
            stages = state.stages or (None,)
            first = now if state.stages else counters_of(TrainState())
            earlier = [{"stage": stage, "from": first, "to": now} for stage in stages]
        self._spans: list[Span] = [
            {k: each[k] for k in ("stage", "from", "to")} for each in earlier
        ]

    def enter(self, state: TrainState) -> None:
        """The stage of `state` begins now."""
        now = counters_of(state)
        if state.stage != (last := self._spans[-1])["stage"]:
            self._spans[-1] = {"stage": last["stage"], "from": last["from"], "to": now}
            self._spans.append({"stage": state.stage, "from": now, "to": now})

    def spans(self, state: TrainState) -> list[Span]:
        spans = self._spans
        spans[-1] = {
            "stage": spans[-1]["stage"],
            "from": spans[-1]["from"],
            "to": counters_of(state),
        }
        for number, span in enumerate(spans):
            if "rates" not in span or number == len(spans) - 1:
                spans[number] = {**span, "rates": self._schedules.rates_in(spans, number)}
        return list(spans)
