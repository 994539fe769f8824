"""`check_laws`: what a policy must obey for runs to resume exactly and for ranks to agree."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from random import Random
from typing import Any

import attrs

from functrain.checkpoint.retention import Disk
from functrain.core import checks
from functrain.core.anatomy import monitored_names, parts
from functrain.core.declaration import declaration_of
from functrain.core.description import shown
from functrain.core.effects import Transition
from functrain.core.events import (
    CheckpointsRemoved,
    Event,
    Failed,
    RunEnded,
    RunStarted,
    StepEnded,
)
from functrain.core.reducer import Chain, Policy, check_policy, members
from functrain.core.serialize import from_json, to_json
from functrain.core.state import COUNTERS, TrainState
from functrain.core.triggers import amounts_in
from functrain.errors import (
    CheckpointError,
    ConfigError,
    FunctrainError,
    MetricError,
    MonitorError,
    StateError,
)
from functrain.testing.anatomy import clocks_read, renewer, snapshot
from functrain.testing.scripts import Move, script, shortest
from functrain.testing.world import MemoryRun

_ADVICE = {
    "deterministic": "Keep memory in state.with_slot(...), and take the time from state.elapsed.",
    "changes no input": "Build a new value instead, as with state.with_slot(name, {**old, ...}).",
    "survives JSON": "Keep only None, bool, int, float, str, and lists and dicts of those.",
    "declares what it needs": "Add the event's class, or a trigger, to its Declaration.",
    "resumes exactly": (
        "Keep all memory in the state, and leave it alone on RunStarted. That event clears the "
        "stop and the rates, those of single groups too, so derive them all again."
    ),
}
_SHOWN_AT_EACH_END = 15


class BrokenLaw(FunctrainError, AssertionError):
    """A policy broke the law named `law`, at the last of `events`. `finding` says how."""

    def __init__(self, law: str, finding: str, events: Sequence[Event]) -> None:
        super().__init__(law, finding, events)
        self.law, self.finding, self.events = law, finding, list(events)

    def __str__(self) -> str:
        return (
            f"the policy breaks the law {self.law!r}: {self.finding}\n"
            f"Shortest sequence found:\n{_listing(self.events)}\n{_ADVICE[self.law]}"
        )


def check_laws(
    policy: Policy,
    *,
    evaluation_metrics: Iterable[str] = ("val/loss", "val/accuracy"),
    step_metrics: Iterable[str] = ("loss", "grad_norm"),
    counts: Iterable[str] = (),
    events: Iterable[Event] = (),
    steps: int = 120,
    runs: int = 12,
    seed: int = 0,
) -> None:
    """Raise `BrokenLaw`, with the shortest sequence of events found, if `policy` breaks a law.

    A policy is deterministic, changes no input, keeps a state that survives JSON, gives the
    unbroken result when it is resumed at any event, and ignores what it declares no need for. The
    runs are random, so a branch that they never reach is not checked.

    Args:
        policy: The policy to check.
        evaluation_metrics: The names in each evaluation. Those of its monitors are added.
        step_metrics: The names in each step's metrics.
        counts: The counts that each step reports. Those that it declares are added.
        events: Events of your own, to mix in among the usual ones.
        steps: The length of the longest run, which should be more than the policy's longest period.
        runs: How many runs to generate.
        seed: Another seed gives other runs.

    >>> from functrain import every, policies
    >>> check_laws(policies.keep_latest(every(steps=3)), steps=10)
    >>> check_laws(lambda state, event: (state.with_slot("seen", {state.step}), ()))
    Traceback (most recent call last):
    functrain.testing.laws.BrokenLaw: the policy breaks the law 'survives JSON': ...
    """
    check_policy("policy", policy)
    scored = sorted({*_names("evaluation_metrics", evaluation_metrics), *monitored_names(policy)})
    measured, own_events = _names("step_metrics", step_metrics), list(events)
    longest, count = checks.whole("steps", steps), checks.whole("runs", runs)
    random, renew = Random(checks.whole("seed", seed, minimum=0)), renewer(policy)
    marks = _marks(policy, _names("counts", counts))
    for number in range(1, count + 1):
        # Short runs come first, and the last two have the full length.
        length = round(longest ** min(number / max(count - 1, 1), 1))
        moves = script(random, length, measured, scored, own_events, marks)
        if broken := _first_breach(renew, moves):
            raise _shrink(renew, moves, broken)


def _names(argument: str, names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise ConfigError(f"{argument} must be a list of names, such as [{names!r}]")
    return [checks.text(f"each of {argument}", name) for name in names]


def _marks(policy: Policy, names: list[str]) -> dict[str, list[float]]:
    """For each count, the periods and limits in it, which a run has to reach to try them."""
    declared = declaration_of(policy)
    found = [*declared.limits.items()]
    for part in [*declared.triggers, *parts(policy)]:
        found += amounts_in(part)
    units = sorted({*names, *declared.counts, *(unit for unit, _ in found)} - COUNTERS.keys())
    return {unit: sorted({at for each, at in found if each == unit and at}) for unit in units}


def _shrink(renew: Callable[[], Policy], moves: list[Move], broken: BrokenLaw) -> BrokenLaw:
    # Each finding is kept as it is made: one that rests on chance or a global may not come again.
    found = [broken]

    def fails(fewer: list[Move]) -> bool:
        with suppress(Exception):  # a different fault, which must not hide this one
            if (again := _first_breach(renew, fewer)) and again.law == broken.law:
                found.append(again)
                return True
        return False

    # The last move stays, since it has the ending, and scores for an evaluation at the start.
    shortest(moves[:-1], lambda fewer: fails([*fewer, moves[-1]]))
    return min(found, key=lambda each: len(each.events))


def _first_breach(renew: Callable[[], Policy], moves: list[Move]) -> BrokenLaw | None:
    trial = _Trial(renew, moves[-1].scores)
    try:
        trial.play(moves)
    except BrokenLaw as broken:
        return broken.with_traceback(None)
    except Exception as error:
        error.add_note(f"check_laws had dispatched:\n{_listing(trial.events)}")
        if isinstance(error, KeyError | MonitorError):
            error.add_note("Name a missing metric in evaluation_metrics= or step_metrics=.")
        elif isinstance(error, MetricError):
            error.add_note("Name a missing count in counts=.")
        raise
    return None


class _Trial:
    """Plays one script. It stands between the driver and the policy, and so sees every call."""

    def __init__(self, renew: Callable[[], Policy], scores: Mapping[str, float]) -> None:
        self.renew = renew
        self.policy = Chain(members(renew()))
        self.events: list[Event] = []
        self.calls: list[tuple[TrainState, Event, Transition]] = []
        self.scores = scores

    def play(self, moves: list[Move]) -> None:
        run = MemoryRun(self._checked, lambda request: self.scores, TrainState(), Disk())
        run.driver.start()
        self._restart(run)
        for move in moves:
            if run.driver.state.stopped or isinstance(move.event, RunEnded):
                break
            self.scores = move.scores
            if isinstance(move.event, StepEnded):
                run.step(move.measured, move.event.seconds)
            else:
                run.driver.dispatch(deepcopy(move.event))
            self._restart(run)
        if not isinstance(self.events[-1], Failed):
            with suppress(CheckpointError):  # a script may have no best to restore
                run.driver.dispatch(RunEnded())
            self._restart(run)
        self._repeat_all()

    def _checked(self, state: TrainState, event: Event) -> Transition:
        self.events.append(event)
        text, facts = to_json(state), snapshot(event)
        with clocks_read() as clocks:
            result = self._apply(self.policy, state, event)
        if snapshot(event) != facts:
            raise self._broken("changes no input", "it changed the event")
        if self._json(state) != text:
            raise self._broken("changes no input", "it changed the state that it was given")
        if clocks:
            # Twice, since the collector can run other code in the middle of any one call.
            with clocks_read() as clocks:
                self._apply(self.policy, state, event)
            if clocks:
                raise self._broken("deterministic", f"it reads the clock, with {clocks[0]}()")
        if found := _difference(result, self._apply(self.policy, state, event)):
            raise self._broken("deterministic", f"two calls with the same input gave {found}")
        if found := _difference((result[0], ()), (self._reloaded(result[0]), ())):
            raise self._broken("survives JSON", f"before and after JSON it has {found}")
        resumed = self._apply(Chain((self.renew(),)), from_json(text), event)
        if found := _difference(result, resumed):
            finding = f"the running policy and a new one with the reloaded state gave {found}"
            raise self._broken("resumes exactly", finding)
        for member in self.policy.policies:
            is_needed = declaration_of(member).needs(state, event)
            if not is_needed and (found := _difference((state, ()), member(state, event))):
                finding = f"{shown(member)} acts on an event that it does not declare: {found}"
                raise self._broken("declares what it needs", finding)
        self.calls.append((state, event, result))
        return result

    def _restart(self, run: MemoryRun) -> None:
        """A new process must settle on this same state. With the other laws, the rest follows."""
        if not run.driver.state.healthy or isinstance(self.events[-1], CheckpointsRemoved):
            return
        resumed = MemoryRun(
            self.renew(), run.score, self._reloaded(run.driver.state), run.disk.restarted()
        )
        resumed.driver.start()
        # The step at which a rate was last set may move, if the rate is the same.
        before, after = run.driver.state, resumed.driver.state
        schedule = attrs.evolve(after.schedule, position=before.schedule.position)
        if found := _difference((before, ()), (attrs.evolve(after, schedule=schedule), ())):
            self.events.append(RunStarted())
            raise self._broken("resumes exactly", f"before and after a restart it has {found}")

    def _repeat_all(self) -> None:
        """Hidden memory that agreed with itself at the time shows when old input comes again."""
        for number, (state, event, result) in enumerate(self.calls, 1):
            if found := _difference(result, self._apply(self.policy, state, event)):
                finding = f"event {number}, given again after the last one, gave {found}"
                raise self._broken("deterministic", finding)

    def _apply(self, policy: Policy, state: TrainState, event: Event) -> Transition:
        try:
            return policy(state, event)
        except StateError as error:
            raise self._broken("survives JSON", str(error)) from error
        except (attrs.exceptions.FrozenError, TypeError) as error:
            if isinstance(error, TypeError) and "mapping is immutable" not in str(error):
                raise
            raise self._broken("changes no input", "it tried to change a frozen value") from error

    def _json(self, state: TrainState) -> str:
        try:
            return to_json(state)
        except (TypeError, ValueError) as error:
            raise self._broken("survives JSON", f"to_json refused its state: {error}") from error

    def _reloaded(self, state: TrainState) -> TrainState:
        try:
            return from_json(self._json(state))
        except StateError as error:
            raise self._broken("survives JSON", str(error)) from error

    def _broken(self, law: str, finding: str) -> BrokenLaw:
        return BrokenLaw(law, finding, self.events)


def _difference(first: Transition, second: Transition) -> str | None:
    """Where two results differ, in words."""
    if first == second:
        return None
    pairs: dict[str, tuple[Any, Any]] = {
        f"slot {name!r}": (first[0].slot(name), second[0].slot(name))
        for name in sorted({*first[0].slots, *second[0].slots})
    }
    for name in attrs.fields_dict(TrainState):
        pairs[f"state.{name}"] = getattr(first[0], name), getattr(second[0], name)
    pairs["the effects"] = list(first[1]), list(second[1])
    for name, (one, other) in pairs.items():
        if one != other and snapshot(one) != snapshot(other):
            return f"{name} = {one!r:.200} and then {other!r:.200}"
    return None


def _listing(events: Sequence[Event]) -> str:
    lines = [f"  {number}. {event!r}" for number, event in enumerate(events, 1)]
    if (hidden := len(lines) - 2 * _SHOWN_AT_EACH_END) > 1:
        lines[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = [f"  ... {hidden} more"]
    return "\n".join(lines)
