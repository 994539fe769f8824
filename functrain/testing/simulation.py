"""`simulate`: what a policy would do with these scores and losses."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from attrs import frozen

from functrain.checkpoint.retention import Disk
from functrain.core import checks
from functrain.core.anatomy import monitored_names
from functrain.core.declaration import check_evaluations, declaration_of
from functrain.core.effects import Effect, Evaluate, Log, RemoveCheckpoints
from functrain.core.events import EpochEnded, Evaluated, Event, Failed, Measured, RunEnded
from functrain.core.reducer import Policy, chain, check_policy
from functrain.core.serialize import from_json, to_json
from functrain.core.state import Stop, TrainState, step_of
from functrain.core.triggers import every
from functrain.errors import ConfigError
from functrain.policies import evaluate
from functrain.testing.world import MemoryRun, Reduction, asks_for_evaluations

Value: TypeAlias = float | Mapping[str, Any]
Values: TypeAlias = Iterable[Value] | Callable[[TrainState], Value]

_MOST_STEPS = 100_000


@frozen(repr=False)
class Simulation:
    """All that happened in one call of `simulate`.

    `state` is the final state, `history` has an `(event, state, effects)` for every event, and
    `restores` names the checkpoints that were loaded, by a rollback or at the end.
    """

    state: TrainState
    history: list[Reduction]
    restores: list[str]
    _disk: Disk

    @property
    def stopped(self) -> Stop | None:
        """Why the run stopped, or None if the input ran out first."""
        return self.state.stopped

    @property
    def events(self) -> list[Event]:
        """Every event, in the order in which the policy saw it."""
        return [each.event for each in self.history]

    @property
    def states(self) -> list[TrainState]:
        """The state after each of `events`."""
        return [each.state for each in self.history]

    @property
    def effects(self) -> list[Effect]:
        """Every effect that the policy asked for, in order."""
        return [effect for each in self.history for effect in each.effects]

    @property
    def rates(self) -> list[float | None]:
        """The rate that each update was made with, in the first parameter group.

        With several optimizers, each `Measured` among the `events` has all their `rates`.
        """
        return [event.lr for event in self.events if isinstance(event, Measured)]

    @property
    def logs(self) -> dict[str, dict[int, Any]]:
        """Each logged curve, as `{name: {step: value}}`."""
        curves: dict[str, dict[int, Any]] = {}
        for effect in self.effects:
            if isinstance(effect, Log):
                for name, value in effect.values.items():
                    curves.setdefault(name, {})[effect.step] = value
        return curves

    @property
    def checkpoints(self) -> list[str]:
        """The names of the checkpoints that would be on disk, oldest first."""
        return list(self._disk.manifests)

    @property
    def checkpoint_steps(self) -> list[int]:
        """The step of each of `checkpoints`."""
        return list(map(step_of, self._disk.manifests))

    def __repr__(self) -> str:
        return (
            f"Simulation(step={self.state.step}, stopped={self.stopped}, "
            f"checkpoints={self.checkpoints})"
        )


def simulate(
    policy: Policy,
    scores: Values | Mapping[str, Values] | None = None,
    *,
    losses: Values | None = None,
    steps: int | None = None,
    steps_per_epoch: int = 1,
    seconds_per_step: float | Callable[[TrainState], float] = 1.0,
    sync_every: int = 1,
    events: Mapping[int, Event] | None = None,
    resume: Simulation | TrainState | None = None,
    auto_evaluate: bool = True,
) -> Simulation:
    """Run `policy` as a `Runner` would, with these results in place of a model.

    It goes on until the policy stops it. If `steps` or `losses` run out first, or `scores` when
    neither is given, it breaks off like a killed process, with no `RunEnded`. Each of `scores`,
    `losses` and `seconds_per_step` may be a function of the state before that evaluation or step,
    so that the run responds to what the policy does.

    Args:
        policy: The policy to run.
        scores: One for each evaluation: a dict of metrics, or a number for the policy's one
            monitor. For evaluations with names, give a dict with such a list for each.
        losses: One for each step: a number, or a dict, which may hold a `Count`.
        steps: The most steps to take, unless `losses` is a list.
        steps_per_epoch: How many steps come before each `EpochEnded`.
        seconds_per_step: How far each step moves the clock.
        sync_every: The steps between fetching metrics, as for a runner.
        events: A dict of a step and the event to dispatch after it.
        resume: An earlier result, to start again from its newest checkpoint, or a state.
        auto_evaluate: Evaluate after every epoch if the policy has no `policies.evaluate`.

    >>> from functrain import Monitor, policies
    >>> loss = Monitor("val/loss", mode="min")
    >>> policy = chain(policies.keep_top_k(loss, k=2), policies.early_stop(loss, patience=2))
    >>> run = simulate(policy, [0.9, 0.5, 0.6, 0.7, 0.1])
    >>> run.state.step, run.stopped.reason, run.checkpoint_steps
    (4, 'early_stop', [2, 3])
    """
    check_policy("policy", policy)
    epoch_length = checks.whole("steps_per_epoch", steps_per_epoch)
    if checks.whole("sync_every", sync_every) > 1 and epoch_length == 1:
        raise ConfigError(
            f"sync_every={sync_every} would do nothing, since metrics are also fetched as each "
            "epoch ends. Give steps_per_epoch= too."
        )
    pace = seconds_per_step if callable(seconds_per_step) else lambda state: seconds_per_step
    if not callable(seconds_per_step):
        checks.number("seconds_per_step", seconds_per_step, minimum=0)
    answers = _Answers(scores, policy)
    measured = _Supply("losses", (lambda state: 1.0) if losses is None else losses, ["loss"])
    if measured.listed is not None and steps is not None:
        raise ConfigError("give a list of losses or steps=, not both: each loss is one step")
    limit = steps if measured.listed is None else len(measured.listed)
    if limit is not None:
        checks.whole("steps", limit, minimum=0)
    extra = _extra_events(events)
    if (
        checks.flag("auto_evaluate", auto_evaluate)
        and answers.are_left
        and not asks_for_evaluations(policy)
    ):
        policy = chain(policy, evaluate(every(epochs=1)))

    run: MemoryRun = MemoryRun(
        policy,
        lambda request: answers.next(request, run.driver.state),
        *_beginning(resume),
        sync_every,
    )
    driver, taken = run.driver, 0
    driver.start()
    while not (state := driver.state).stopped:
        if state.step in extra:
            driver.dispatch(extra.pop(state.step))
            continue
        if state.batch >= epoch_length:
            driver.dispatch(EpochEnded())
            continue
        if taken == limit or (limit is None and scores is not None and not answers.are_left):
            driver.catch_up()
            break
        if state.skipping:
            run.skip(epoch_length)
            continue
        if limit is None and taken == _MOST_STEPS:
            raise ConfigError(
                f"the policy has not stopped after {_MOST_STEPS:,} steps. Add "
                "policies.stop_after(...) to it, or give simulate steps=."
            )
        run.step(measured.take(state), checks.number("seconds_per_step", pace(state), minimum=0))
        taken += 1
    # An exception leaves the loop without reaching `finish`.
    if driver.state.stopped and not any(isinstance(each.event, Failed) for each in run.history):
        driver.dispatch(RunEnded())
    for message in dict.fromkeys(run.warnings):
        warnings.warn(message, stacklevel=2)
    return Simulation(driver.state, run.history, run.restores, run.disk)


class _Supply:
    """Metrics from a function of the state, or those that are left of a list."""

    def __init__(self, argument: str, values: Any, names: list[str]) -> None:
        self._argument, self._values, self._names = argument, values, names
        self.listed = None if callable(values) else deque(_as_dicts(argument, values, names))

    def __bool__(self) -> bool:
        return self.listed is None or bool(self.listed)

    def take(self, state: TrainState, *, keep: bool = False) -> Mapping[str, Any]:
        if self.listed is None:
            return _as_dicts(self._argument, [self._values(state)], self._names)[0]
        return self.listed[0] if keep else self.listed.popleft()


class _Answers:
    """The scores to come, for each evaluation's name, or under None if they have no names."""

    def __init__(self, scores: Values | Mapping[str, Values] | None, policy: Policy) -> None:
        monitored, asked = monitored_names(policy), declaration_of(policy).evaluations
        if scores is not None and len(asked) == 1 and not isinstance(scores, Mapping):
            scores = {asked[0]: scores}
        self._left: dict[str | None, _Supply] = {}
        if isinstance(scores, Mapping) and scores and all(map(_is_named_list, scores.items())):
            check_evaluations(policy, scores, "scores")
            for name, values in scores.items():
                own = [each for each in monitored if each.startswith(f"{name}/")]
                self._left[name] = _Supply(f"scores[{name!r}]", values, own)
        else:
            check_evaluations(policy, (), "scores")
            self._left[None] = _Supply("scores", [] if scores is None else scores, monitored)

    @property
    def are_left(self) -> bool:
        return any(self._left.values())

    def next(self, request: Evaluate, state: TrainState) -> Mapping[str, Any]:
        found: dict[str, Any] = {}
        for name in self._left if request.name is None or None in self._left else [request.name]:
            if not (left := self._left.get(name)):
                raise ConfigError(
                    f"the policy asked for {f'{name!r}' if name else 'an evaluation'}, and no "
                    "score is left for it. Give simulate more scores: a normal end has an "
                    "evaluation too, if steps followed the last one."
                )
            # A trial ranks nothing, so it uses up nothing.
            found |= Evaluated(left.take(state, keep=request.trial), name=name).metrics
        return found


def _is_named_list(item: tuple[object, object]) -> bool:
    return (
        isinstance(item[0], str) and "/" not in item[0] and (_is_list(item[1]) or callable(item[1]))
    )


def _is_list(values: object) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, Mapping | str)


def _as_dicts(argument: str, values: Any, names: list[str]) -> list[Mapping[str, Any]]:
    if not _is_list(values):
        raise ConfigError(
            f"{argument} must be a list of numbers or of dicts, or a function of the state, "
            f"got {values!r:.80}"
        )
    items = list(values)
    if len(names) != 1 and not all(isinstance(item, Mapping) for item in items):
        found = f"watches {', '.join(names)}" if names else "has no Monitor with a metric's name"
        raise ConfigError(
            f"{argument} can be plain numbers only if the policy watches one metric, and this one "
            f"{found}. Give a dict for each evaluation, as in [{{'val/loss': 0.5}}]."
        )
    return [item if isinstance(item, Mapping) else {names[0]: item} for item in items]


def _extra_events(events: Mapping[int, Event] | None) -> dict[int, Event]:
    if not isinstance(events, Mapping | None):
        raise ConfigError(
            f"events must map steps to events, as in {{3: Interrupted()}}, got {events!r:.80}"
        )
    return {checks.whole("a step in events", n, minimum=0): e for n, e in (events or {}).items()}


def _beginning(resume: Simulation | TrainState | None) -> tuple[TrainState, Disk]:
    if resume is None:
        return TrainState(), Disk()
    if isinstance(resume, TrainState):
        return resume, Disk.holding(resume, "resumable")
    if not isinstance(resume, Simulation):
        raise ConfigError(f"resume must be a Simulation or a TrainState, got {resume!r:.80}")
    if any(isinstance(effect, RemoveCheckpoints) for effect in resume.effects):
        raise ConfigError("the earlier simulation removed its checkpoints, so it cannot go on")
    if (newest := resume._disk.index.resumable) is None:
        raise ConfigError(
            "the earlier simulation left no checkpoint to resume from. Add "
            "policies.keep_latest(...) to its policy, or pass resume=earlier.state."
        )
    return from_json(to_json(newest.state)), resume._disk.restarted()
