"""Notices where a replayed policy would have changed the training that it is replayed over."""

import math
from collections import deque
from collections.abc import Callable, Sequence

from attrs import frozen

from functrain.core.declaration import declaration_of
from functrain.core.description import Description, as_text, describe
from functrain.core.effects import BUILT_IN, Effect, Restore, SetRate, StepObject, Transition
from functrain.core.events import Event, Measured, StepEnded
from functrain.core.reducer import Chain, Policy, members, name_of
from functrain.core.state import TrainState
from functrain.history.readers.journal import JournalRecording
from functrain.history.readers.policies import is_among, recorded_policies
from functrain.history.recording import Recording


@frozen
class Change:
    """From `step` on, the recorded curve does not show what this policy would have given.

    `kind` is "rate", "rollback", or "effect" for any other request that may bear on training.
    `message` says it in words.
    """

    step: float
    kind: str
    message: str


def _watched(policy: Policy, report: Callable[[Effect, TrainState], None]) -> Policy:
    def watcher(state: TrainState, event: Event) -> Transition:
        result = policy(state, event)
        try:
            if result[1] == ():
                return result
            new, requested = result
            effects = tuple(requested)
        except (LookupError, TypeError, ValueError):
            return result  # the chain says what is wrong with it
        for effect in effects:
            report(effect, state)
        return new, effects

    watcher.__name__ = name_of(policy)
    vars(watcher)["declaration"] = declaration_of(policy)
    return watcher


def _is_opaque(description: Description) -> bool:
    """A function is known by its name alone, and its body may have been edited since."""
    text = as_text(description)
    return not text.endswith(")") or "<" in text


def _have_same_members(one: Sequence[Description], other: Sequence[Description]) -> bool:
    pairs = (one, other), (other, one)
    return len(one) == len(other) and all(is_among(each, b) for a, b in pairs for each in a)


class ChangeFinder:
    """Compares the policy's rate with the recorded one, and suspects what cannot be compared.

    `policy` is the given one, with its parts reporting their effects. A part that the recorded run
    had too is not suspected, since the curve shows its work.
    """

    def __init__(self, policy: Policy, recording: Recording) -> None:
        self._recording = recording
        self._is_exact = isinstance(recording, JournalRecording)
        self._found: dict[str, Change] = {}
        self._rate: float | None = None
        self._first_rate: tuple[float, int] | None = None
        self._rates_used: deque[tuple[int, float]] = deque(maxlen=100_000)
        self._has_targeted_rates = self._has_compared = False
        segments = recording.segments if isinstance(recording, JournalRecording) else ()
        recorded = [recorded_policies(each.note) for each in segments]
        own = describe(policy)
        self.policy = Chain(
            tuple(
                part
                if recorded
                and not _is_opaque(one)
                and all(is_among(one, each) for each in recorded)
                else _watched(part, self._suspect)
                for part, one in zip(members(policy), own, strict=True)
            )
        )
        self.looks_like_the_runs = bool(recorded) and _have_same_members(own, recorded[-1])

    def observe(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        if self._rate is not None and not self._has_targeted_rates:
            if type(event) is StepEnded:
                self._rates_used.append((state.step, self._rate))
            elif type(event) is Measured and event.lr is not None:
                self._compare(event.step, event.lr, self._rate)
        for effect in effects:
            if type(effect) is SetRate and effect.setting == "lr":
                self._rate = effect.value
                self._has_targeted_rates |= not _is_main_rate(effect)

    def _compare(self, step: int, recorded: float, next_rate: float) -> None:
        used = self._rates_used
        while used and used[0][0] < step:
            used.popleft()
        if not used or used[0][0] != step:
            return
        self._has_compared = True
        # Other tools round the rate, and some log the next update's.
        rates, tolerance = ((), 1e-6) if self._is_exact else ((next_rate,), 1e-3)
        if not any(math.isclose(x, recorded, rel_tol=tolerance) for x in (used[0][1], *rates)):
            message = f"the rate would have been {used[0][1]:.6g}, and the run used {recorded:.6g}"
            self._add("compared rate", step, "rate", message)

    def _suspect(self, effect: Effect, state: TrainState) -> None:
        if isinstance(effect, SetRate):
            self._suspect_rate(effect, state.step)
        elif isinstance(effect, Restore):
            self._add("rollback", state.step, "rollback", f"it rolls back to {effect.checkpoint}")
        elif isinstance(effect, StepObject):
            self._add(f"step {effect.name}", state.step, "effect", f"it steps {effect.name!r}")
        elif type(effect) not in BUILT_IN:
            name = type(effect).__name__
            self._add(f"own {name}", state.step, "effect", f"it asks for {name}")

    def _suspect_rate(self, effect: SetRate, step: int) -> None:
        if not _is_main_rate(effect):
            message = f"it sets {effect.setting} to {effect.value:.6g}"
            self._add(f"set {effect.setting}", step, "rate", message)
        elif self._first_rate is None:
            self._first_rate = effect.value, step
        elif "main rate" not in self._found and effect.value != self._first_rate[0]:
            message = f"it changes the rate from {self._first_rate[0]:.6g} to {effect.value:.6g}"
            self._add("main rate", step, "rate", message)

    def _add(self, key: str, step: int, kind: str, message: str) -> None:
        if key not in self._found:
            self._found[key] = Change(self._recording.label(step), kind, message)

    def changes(self, *, ends_as_the_run: bool) -> tuple[Change, ...]:
        """The first change of each sort, earliest first."""
        if ends_as_the_run and self.looks_like_the_runs:
            return tuple(each for key, each in self._found.items() if key == "compared rate")
        if self._has_compared and not self._has_targeted_rates:
            self._found.pop("main rate", None)
        elif self._first_rate:
            rate, step = self._first_rate
            self._add("main rate", step, "rate", f"it sets the rate to {rate:.6g}")
        return tuple(sorted(self._found.values(), key=lambda change: change.step))


def _is_main_rate(effect: SetRate) -> bool:
    return effect.setting == "lr" and effect.group is None and effect.optimizer is None
