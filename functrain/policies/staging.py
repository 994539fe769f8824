"""Stages: runs inside the run.

A stage's policy is shown a *view* of the state, with its own slots, held checkpoints, stop and
origin in place of the run's. When it stops normally, `EndStage` has the driver dispatch the two
events of a boundary, which the old stage gets as `RunEnded` and the new one as `RunStarted`.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from math import inf
from typing import Any

from attrs import astuple, define, evolve, frozen

from functrain.core import checks
from functrain.core.anatomy import monitors_in
from functrain.core.declaration import Declaration, declaration_of, joined
from functrain.core.description import Described, call
from functrain.core.effects import (
    Effect,
    EndStage,
    EnterStage,
    RemoveCheckpoints,
    RestoreBest,
    Save,
    Transition,
)
from functrain.core.events import (
    EpochEnded,
    Evaluated,
    Event,
    Forked,
    RunEnded,
    RunStarted,
    StageEnded,
    StageStarted,
)
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, apply, check_policy, members
from functrain.core.state import ScheduleState, Stop, TrainState, as_origin, replace
from functrain.core.toolkit import hold_best, observe, top_k_table, with_schedule
from functrain.core.values import EMPTY, FrozenMap, assoc
from functrain.errors import ConfigError, MonitorError

_ORIGIN, _SLOTS = "stages/origin", "stages/slots"
# The stop of a stage that another is to follow.
_STOP = "stages/stop"
# The rate's scale as those outside made it, and as it was when the stage last changed it.
_SCALES = "stages/scales"
# Whether the epoch under way began before the stage did.
_MID_EPOCH = "stages/mid_epoch"
_JOB = "stages"
_NEW = TrainState()
_NO_REMOVING = (
    "remove_checkpoints cannot be inside a stage, as it would delete those of the whole run. Put "
    "it beside stages(...) in the chain."
)


@frozen
class Stages(Described):
    names: tuple[str, ...]
    policies: tuple[Policy, ...]

    @cached_property
    def declaration(self) -> Declaration:
        stages = dict(zip(self.names, map(declaration_of, self.policies), strict=True))
        inner = joined([*stages.values()])
        jobs = (job for policy in self.policies for job in _jobs_for_the_run(policy))
        is_always = all(stage.evaluates for stage in stages.values())
        return Declaration(
            memory=[_ORIGIN, _SLOTS, _STOP, _SCALES, _MID_EPOCH],
            manages=dict.fromkeys([_JOB, *jobs]),
            monitors=inner.monitors,
            counts=inner.counts,
            evaluates=None if inner.evaluates and not is_always else inner.evaluates,
            evaluations=inner.evaluations,
            late_metrics=inner.late_metrics,
            stages=stages,
        )

    @cached_property
    def _rankings(self) -> list["_Ranking"]:
        """Each monitor once, however many stages have it."""
        found: dict[tuple[str, str], _Ranking] = {}
        for number, policy in enumerate(self.policies, 1):
            for member in members(policy):
                kept, declared = _bests_kept_by(member), declaration_of(member).monitors
                for monitor in monitors_in(member):
                    ranking = found.setdefault(
                        (monitor.name, monitor.mode), _Ranking(monitor, number)
                    )
                    if monitor in declared:
                        ranking.declared_in = min(ranking.declared_in, number)
                    if monitor.name in kept:
                        ranking.kept_in = min(ranking.kept_in, number)
        return [*found.values()]

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if not state.stages:
            return self._enter_next(state, event)
        if isinstance(event, RunStarted):
            self._check_order(state.stages)
            state, effects = self._show(state, event)
            return state, (*map(EnterStage, state.stages), *effects)
        if isinstance(event, Forked):
            state = state.with_slot(_STOP, None)  # its policy may give this stage longer
        if isinstance(event, StageEnded):
            return self._show(state, RunEnded())
        if isinstance(event, StageStarted):
            state, rates = with_schedule(state, self._schedule_outside(state))
            state, (entry, *effects) = self._enter_next(state, RunStarted())
            return state, (entry, *rates, *effects, Save())
        if isinstance(event, EpochEnded) and state.slot(_MID_EPOCH):
            # Or a stage of one epoch could be over after a single step.
            origin = {**state.slot(_ORIGIN), "epochs": state.epoch}
            return state.with_slot(_ORIGIN, origin).with_slot(_MID_EPOCH, False), ()
        if isinstance(event, Evaluated):
            state, saves = self._keep_earlier_bests(state, event)
            state, effects = self._show(state, event)
            return state, (*saves, *effects)
        return self._show(state, event)

    def _keep_earlier_bests(self, state: TrainState, event: Evaluated) -> Transition:
        """`state.best` is the run's, so it must not stand still once a monitor's stage is over."""
        effects: list[Effect] = []
        current = len(state.stages)
        for ranking in takewhile(lambda each: each.found_in < current, self._rankings):
            monitor = ranking.monitor
            if ranking.declared_in >= current and monitor.name not in state.best:
                continue  # a policy may have a monitor and never rank by it
            if isinstance(monitor.metric, str) and monitor.metric not in event.metrics:
                continue  # a later stage may be scored otherwise
            # It may have no checkpoint yet, or a fork may lack it.
            is_saved = ranking.kept_in < current or state.best_saved(monitor) is not None
            with suppress(MonitorError):
                state, score = observe(monitor, state, event)
                if is_saved:
                    state, saves = hold_best(monitor, state, score, weights_only=True)
                    effects += saves
        return state, effects

    def _check_order(self, reached: tuple[str, ...]) -> None:
        if self.names[: len(reached)] != reached:
            raise ConfigError(
                f"this run has been through the stages {list(reached)}, and the policy has "
                f"{list(self.names)}. Keep their names and their order, and add new ones after "
                "them. To train anew, pass fresh=True or choose another folder."
            )

    def _enter_next(self, state: TrainState, event: Event) -> Transition:
        name, scale = self.names[len(state.stages)], state.schedule.scale
        state = replace(state, stages=(*state.stages, name))
        anew: dict[str, Any] = {
            _ORIGIN: as_origin(state),
            _SLOTS: {},
            _STOP: None,
            _SCALES: (scale, scale),
        }
        anew[_MID_EPOCH] = state.batch > 0
        state, effects = self._show(evolve(state, slots={**state.slots, **anew}), event)
        return state, (EnterStage(name), *effects)

    def _view(self, state: TrainState, event: Event) -> TrainState:
        stopped, own = state.stopped, state.slots[_STOP]
        if state.healthy and len(state.stages) < len(self.names):
            stopped = Stop(*own) if own else stopped if isinstance(event, RunEnded) else None
        prefix = f"{state.stage}/"
        held = {k.removeprefix(prefix): v for k, v in state.held.items() if k.startswith(prefix)}
        slots, origin = state.slots[_SLOTS], state.slots[_ORIGIN]
        return replace(state, slots=slots, origin=origin, held=FrozenMap(held), stopped=stopped)

    def _apply(self, view: TrainState, event: Event) -> Transition:
        return apply([self.policies[len(view.stages) - 1]], view, event)

    def _show(self, state: TrainState, event: Event) -> Transition:
        """Apply the current stage's policy."""
        view = self._view(state, event)
        after, effects = self._apply(view, event)
        if effects and _has(effects, RemoveCheckpoints):
            raise ConfigError(_NO_REMOVING)
        before, state = state, state if after is view else _merged(state, view, after)
        if (stop := after.stopped) and stop != view.stopped:
            if stop.normal and len(state.stages) < len(self.names):
                state = state.with_slot(_STOP, astuple(stop))
            else:
                state = state.stop(stop.reason, f"{stop.message}, in the stage {state.stage!r}")
        is_news = isinstance(event, RunStarted) or not before.slots[_STOP]
        is_over = state.slots[_STOP] and len(state.stages) < len(self.names)
        if is_over and is_news and not isinstance(event, RunEnded):
            # Policies are pure, so it can be asked now what it will do at its end.
            _, last = self._apply(self._view(state, RunEnded()), RunEnded())
            return state, (*effects, EndStage(restores=_has(last, RestoreBest)))
        return state, effects

    def _schedule_outside(self, state: TrainState) -> ScheduleState:
        """The schedule without the rates that the stage set, or its share of the scale."""
        # Whatever sets a rate sets it on a start too, which shows which are the stage's.
        blank = replace(self._view(state, RunStarted()), schedule=ScheduleState())
        own = self._apply(blank, RunStarted())[0].schedule
        old = state.schedule
        targeted = {key: each for key, each in old.targeted.items() if key not in own.targeted}
        value = old.value if own.value is None else None
        position = 0 if value is None and not targeted else old.position
        return ScheduleState(position, value, _scale_outside(state), targeted)

    def _built_by(self) -> object:
        pairs = zip(self.names, self.policies, strict=True)
        return call("stages", *(call("=", name, members(policy)) for name, policy in pairs))


@define
class _Ranking:
    """A monitor, and the numbers of the first stages that have it, declare it and save its best."""

    monitor: Monitor
    found_in: int
    declared_in: float = inf
    kept_in: float = inf


def _has(effects: Iterable[Effect], kind: type) -> bool:
    return any(isinstance(effect, kind) for effect in effects)


def _answer(member: Policy, event: Event) -> Transition:
    """What it would do in a new run. It is asked only about an event that it has declared."""
    if isinstance(event, declaration_of(member).events or ()):
        with suppress(Exception):  # it may rely on all that a real run would have had by then
            return apply([member], _NEW, event)
    return _NEW, ()


def _bests_kept_by(member: Policy) -> set[str]:
    """The names of the monitors whose best weights it saves."""
    declared = declaration_of(member)
    if not declared.monitors:
        return set()
    scored, _ = _answer(member, Evaluated({each.name: 0.0 for each in declared.monitors}))
    return {
        *(name for name, score in scored.best.items() if score.checkpoint),
        *(each.name for each in declared.monitors if top_k_table(each) in declared.memory),
        *(each.monitor for each in _answer(member, RunEnded())[1] if isinstance(each, RestoreBest)),
    }


def _jobs_for_the_run(policy: Policy) -> Iterator[str]:
    """A stage's memory and its end are its own, but the tables of best scores are the run's."""
    for member in members(policy):
        declared = declaration_of(member)
        own = {*declared.memory} - {*map(top_k_table, declared.monitors)}
        jobs = [job for job in declared.manages if job not in own]
        if jobs and not _has(_answer(member, RunEnded())[1], RestoreBest):
            yield from jobs


def _merged(state: TrainState, view: TrainState, after: TrainState) -> TrainState:
    """The run's state, with the changes that a stage made to its view."""
    slots: Any = assoc(state.slots, _SLOTS, after.slots)
    if after.schedule.scale != view.schedule.scale:
        slots = assoc(slots, _SCALES, (_scale_outside(state), after.schedule.scale))
    held = state.held
    if after.held is not view.held:
        prefix = f"{state.stage}/"
        others = {key: each for key, each in held.items() if not key.startswith(prefix)}
        held = FrozenMap(others | {prefix + key: each for key, each in after.held.items()})
    return replace(after, slots=slots, origin=EMPTY, held=held, stopped=state.stopped)


def _scale_outside(state: TrainState) -> float:
    outside, left = state.slots[_SCALES]
    return float(outside * (state.schedule.scale / left) if left else outside)


def stages(policies: Mapping[str, Policy]) -> Policy:
    """Run these policies one after another, each as if it had a run of its own.

    `policies` has each stage's name and policy, in order. A stage ends when its policy stops
    normally, and the last one ends the run. Inside it, schedules, limits and triggers count from
    its start. Each begins with `EnterStage`, for which the runner may have a handler.

    >>> from functrain import testing
    >>> from functrain.policies import follow_schedule, stop_after
    >>> from functrain import chain
    >>> warm_up = chain(follow_schedule(lambda step: step + 1), stop_after(steps=2))
    >>> run = testing.simulate(stages({"head": warm_up, "full": warm_up}))
    >>> run.rates, run.state.stage
    ([1.0, 2.0, 1.0, 2.0], 'full')
    """
    if not isinstance(policies, Mapping) or not policies:
        raise ConfigError(f"stages takes a dict of names and policies, got {policies!r:.80}")
    for name, policy in policies.items():
        if "/" in checks.text("a stage's name", name):
            raise ConfigError(f"a stage's name cannot have a slash, got {name!r}")
        check_policy(f"the stage {name!r}", policy)
        if any(_has(_answer(each, RunEnded())[1], RemoveCheckpoints) for each in members(policy)):
            raise ConfigError(_NO_REMOVING)
        if declaration_of(policy).stages:
            raise ConfigError(f"the stage {name!r} has stages of its own. List them all in one.")
    return Stages(tuple(policies), tuple(policies.values()))
