"""Seeded stretches of a run for the law check, and the search for the shortest that fails."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random

from attrs import frozen

from functrain.core.counts import Count
from functrain.core.events import (
    EpochEnded,
    Evaluated,
    Event,
    Failed,
    Interrupted,
    RunEnded,
    StepEnded,
)

# The search is quadratic in the length of its answer, so it ends after playing this many moves.
_MOST_EFFORT = 3000


@frozen
class Move:
    """One turn of the loop: its event, a step's metrics, and the answer to any evaluation."""

    event: Event
    measured: Mapping[str, float | Count]
    scores: Mapping[str, float]


def _curve(random: Random, *, finite: bool) -> Iterator[float]:
    """A curve with a trend, noise and ties, and the odd spike or non-finite value."""
    level, trend = random.uniform(0.2, 0.9), random.choice((0.9, 0.98, 1.0, 1.02))
    while True:
        chance = random.random()
        if chance > 0.25:
            level = round(level * trend * random.uniform(0.95, 1.05), 3)
        if chance > 0.95 and not finite:
            yield random.choice((math.nan, math.inf, -math.inf, 100 * level + 1, 0.0))
        else:
            yield level


def _strides(random: Random, marks: Sequence[float], length: int) -> Iterator[Count]:
    """Counts that pass one of `marks` within `length` steps, by uneven steps and the odd 0."""
    mark = random.choice(marks) if marks else 10 ** random.randint(1, 12)
    usual = math.ceil(mark / random.randint(1, max(length // 2, 1)))
    while True:
        yield Count(random.choice((0, usual, usual, random.randint(1, 3 * usual))))


def script(
    random: Random,
    length: int,
    step_metrics: Sequence[str],
    evaluation_metrics: Sequence[str],
    events: Sequence[Event],
    counts: Mapping[str, Sequence[float]],
) -> list[Move]:
    """A run of `length` steps with other events among them, and one of the ways to end.

    `counts` has, for each unit, the amounts at which the policy is known to act.
    """
    calm_steps, calm_scores = random.random() < 0.6, random.random() < 0.5
    losses = {name: _curve(random, finite=calm_steps) for name in step_metrics}
    scores = {name: _curve(random, finite=calm_scores) for name in evaluation_metrics}
    step = StepEnded(random.choice((0.5, 1.0, 60.0, 3600.0)))
    epoch_length, busy = random.randint(1, 8), random.choice((0.05, 0.2, 0.6))
    strides = {unit: _strides(random, marks, length) for unit, marks in counts.items()}
    moves: list[Move] = []

    def draw(curves: Mapping[str, Iterator[float]]) -> dict[str, float]:
        return {name: next(curve) for name, curve in curves.items()}

    def add(event: Event) -> None:
        measured: dict[str, float | Count] = {}
        if event is step:
            measured = {**draw(losses), **{unit: next(each) for unit, each in strides.items()}}
        moves.append(Move(event, measured, draw(scores)))

    for number in range(1, length + 1):
        add(step)
        if random.random() < busy:
            add(Evaluated(draw(scores)))
        if events and random.random() < 0.3:
            add(random.choice(events))
        if number % epoch_length == 0:
            add(EpochEnded())
    failure = Failed.from_exception(RuntimeError("out of memory"))
    add(random.choice((RunEnded(), RunEnded(), Interrupted("SIGTERM"), failure)))
    return moves


def shortest(moves: list[Move], fails: Callable[[list[Move]], bool]) -> list[Move]:
    """Drop whole kinds of moves, then stretches, then single ones, while it still fails."""
    for kind in dict.fromkeys(type(move.event) for move in moves):
        if fails(fewer := [move for move in moves if type(move.event) is not kind]):
            moves = fewer
    size, effort = max(len(moves) // 2, 1), 0
    while True:
        before, start = len(moves), 0
        while start < len(moves):
            fewer = moves[:start] + moves[start + size :]
            if (effort := effort + len(fewer)) > _MOST_EFFORT:
                return moves
            if fails(fewer):
                moves = fewer
            else:
                start += size
        if size == 1 and len(moves) == before:
            return moves
        size = max(size // 2, 1)
