"""What the built-in policies are made of: scores, patience, rates and held checkpoints."""

import math
from typing import TypeVar

from attrs import evolve, field, frozen

from functrain.core import checks
from functrain.core.effects import Save, SetRate, Transition
from functrain.core.events import Evaluated, Event, RunStarted, TrialEvaluated
from functrain.core.monitor import Monitor, check_monitor, read_named
from functrain.core.state import (
    ScheduleState,
    Score,
    TrainState,
    evaluations_heard,
    replace,
    step_name,
)
from functrain.core.values import assoc
from functrain.errors import ConfigError, MonitorError

#: The events that `observe` has to see.
SCORE_EVENTS = (RunStarted, Evaluated, TrialEvaluated)


def observe(monitor: Monitor, state: TrainState, event: Event) -> tuple[TrainState, Score | None]:
    """Keep `state.best` up to date, and return the score if `event` has one for `monitor`.

    It returns the next `state` and that score, or None. Any number of policies may do this for one
    event, in any order. The score may be non-finite. On `RunStarted` and `TrialEvaluated` it checks
    the monitor's mode and name.

    >>> state, score = observe(Monitor("loss", mode="min"), TrainState(), Evaluated({"loss": 2}))
    >>> score.value, state.best["loss"] == score
    (2.0, True)
    """
    if not isinstance(event, SCORE_EVENTS):
        return state, None
    best = state.best.get(monitor.name)
    if best and best.mode != monitor.mode:
        raise MonitorError(
            f"this run ranks {monitor.name!r} with mode={best.mode!r}, but a monitor has "
            f"mode={monitor.mode!r}. Change it back, or start a fresh run."
        )
    if isinstance(event, RunStarted):
        return state, None
    value = read_named(monitor, event.metrics, event.name)
    if value is None or not isinstance(event, Evaluated):
        return state, None
    heard = evaluations_heard(state, monitor._hears if event.name is None else event.name.__eq__)
    place = state.step, state.epoch, event.metrics, state.evaluations
    score = Score(value, *place, monitor.mode)
    object.__setattr__(score, "_heard", heard)
    if math.isfinite(value) and (best is None or monitor.beats(value, best.value)):
        state = replace(state, best=assoc(state.best, monitor.name, score))
    return state, score


def hold_best(
    monitor: Monitor, state: TrainState, score: Score | None, *, weights_only: bool = False
) -> Transition:
    """If `score`, from `observe`, is the best so far, save its checkpoint until a better comes.

    `monitor` and `state` are those that `observe` took and gave. With `weights_only` the checkpoint
    cannot be resumed from. It returns the next state and the effects.
    """
    best = state.best.get(monitor.name)
    if score is None or not math.isfinite(score.value):
        return state, ()
    if best is None or monitor.beats(score.value, best.value):
        raise ConfigError(
            f"this state has not seen the {monitor.name} of step {score.step}. Keep the state "
            "that observe returns, as in `state, score = observe(monitor, state, event)`."
        )
    if best.evaluation != score.evaluation:
        return state, ()
    saved = evolve(score, checkpoint=state.next_checkpoint)
    return replace(state, best=assoc(state.best, monitor.name, saved)), (Save(weights_only),)


def hold_top_k(
    monitor: Monitor,
    state: TrainState,
    score: Score | None,
    *,
    k: int | None,
    weights_only: bool = False,
) -> Transition:
    """If `score` is among the `k` best, enter it in `state.top_k` and save its checkpoint.

    A non-finite score never ranks, and a tie keeps the earlier entry. With no score, it only cuts
    the table down to `k`, which may have changed since a save.

    `monitor` and `state` are those that `observe` took and gave. With `weights_only` the checkpoint
    cannot be resumed from. It returns the next state and the effects.
    """
    table, effects = state.top_k.get(monitor.name, ()), list[Save]()
    if score is not None and math.isfinite(score.value):
        table = tuple(row for row in table if row.evaluation != score.evaluation)  # a rival's
        place = sum(not monitor.beats(score.value, row.value) for row in table)
        if k is None or place < k:
            state, effects = hold_best(monitor, state, score)[0], [Save(weights_only)]
            saved = evolve(score, checkpoint=state.next_checkpoint)
            table = (*table[:place], saved, *table[place:])
    if table:
        state = replace(state, top_k=assoc(state.top_k, monitor.name, table[:k]))
    return state, tuple(effects)


def top_k_table(monitor: Monitor) -> str:
    """What a declaration's `memory` calls the table of `hold_top_k`."""
    return f"keep_top_k/{monitor.name}"


def hold_next(
    state: TrainState, owner: str, *, n: int | None = None, weights_only: bool = False
) -> Transition:
    """Save a checkpoint and add it to those that `owner` holds, keeping the last `n` or all.

    It takes the place of an earlier one of the same step. With `weights_only` it cannot be resumed
    from. This returns the next `state` and the effects.

    >>> state, effects = hold_next(TrainState(step=3), "mine")
    >>> state.held, effects
    ({'mine': ('step-00000003',)}, (Save(weights_only=False),))
    """
    this_step = step_name(state.step) + "-"
    names = [name for name in state.held.get(owner, ()) if not f"{name}-".startswith(this_step)]
    names.append(state.next_checkpoint)
    kept = names if n is None else names[-checks.whole("n", n) :]
    return state.hold(owner, kept), (Save(weights_only),)


@frozen
class Stall:
    """The `reference`, which is the last score that improved, and the `bad` evaluations since."""

    reference: float | None = None
    bad: int = 0


S = TypeVar("S", bound=Stall)


@frozen
class Patience:
    """Counts the evaluations in a row that did not improve.

    `monitor` is the score. `min_delta`, `relative` and `grace_evaluations` say what counts as bad,
    as in `early_stop`.

    >>> monitor = Monitor("loss", mode="min")
    >>> _, score = observe(monitor, TrainState(evaluations=2), Evaluated({"loss": 0.95}))
    >>> Patience(monitor, min_delta=0.1).count(Stall(reference=1.0), score)
    Stall(reference=1.0, bad=1)
    """

    monitor: Monitor = field(validator=lambda self, field, value: check_monitor(value))
    min_delta: float = field(default=0.0, kw_only=True)
    relative: bool = field(default=False, kw_only=True)
    grace_evaluations: int = field(default=0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        # As plain numbers, which a description can hold.
        margin = checks.number("min_delta", self.min_delta, minimum=0)
        grace = checks.whole("grace_evaluations", self.grace_evaluations, minimum=0)
        object.__setattr__(self, "min_delta", margin)
        object.__setattr__(self, "grace_evaluations", grace)
        checks.flag("relative", self.relative)

    def count(self, stall: S, score: Score) -> S:
        """`stall` after one more `score`, from `observe`. Keep it in a `Slot`."""
        reference = stall.reference
        margin = self.min_delta * abs(reference or 0) if self.relative else self.min_delta
        improves = reference is None or self.monitor.beats(score.value, reference, margin)
        if improves and math.isfinite(score.value):
            return evolve(stall, reference=score.value, bad=0)
        is_early = (score._heard or score.evaluation) <= self.grace_evaluations
        return evolve(stall, bad=0 if is_early else stall.bad + 1)


def set_rate(
    state: TrainState,
    value: float,
    *,
    group: int | None = None,
    optimizer: str | None = None,
    setting: str = "lr",
) -> Transition:
    """Set the rate to `value` times the run's scale, so that `scale_rate` can lower it.

    `RunStarted` clears it, so set it on that event too. `group` and `optimizer` narrow it, and
    `setting` may name the rate of a holder's part. It returns the next `state` and the effects.

    >>> state, _ = set_rate(TrainState(), 0.5)
    >>> scale_rate(state, 0.1)[1]
    (SetRate(value=0.05, setting='lr', group=None, optimizer=None),)
    """
    if type(value) is not float or not 0 <= value < math.inf:
        value = checks.number(f"the rate at step {state.step}", value, minimum=0)
    old = state.schedule
    if group is None and optimizer is None and setting == "lr":
        new = ScheduleState(state.step, value, old.scale, old.targeted)
    else:
        targeted = assoc(old.targeted, rate_target(group, optimizer, setting), value)
        new = ScheduleState(state.step, old.value, old.scale, targeted)
    return replace(state, schedule=new), (SetRate(value * old.scale, setting, group, optimizer),)


def scale_rate(state: TrainState, factor: float, *, floor: float = 0.0) -> Transition:
    """Multiply every rate that `set_rate` sets by `factor`, for the rest of the run.

    It does not take the current rate below `floor`, though a schedule may later. It returns the
    next `state` and the effects.
    """
    old = state.schedule
    if old.value is None and not old.targeted:
        raise ConfigError(
            "a policy such as reduce_on_plateau or recover(rate_factor=...) scales a scheduled "
            "rate, and no schedule has set one. Add follow_schedule(schedules.constant(value=...)) "
            "to the chain, or use functrain.core.set_rate in a policy of your own."
        )
    value = max(old.targeted.values()) if old.value is None else old.value
    lowest = min(old.scale, floor / value) if value else old.scale if floor else 0.0
    scale = max(old.scale * checks.number("factor", factor, minimum=0), lowest)
    return with_schedule(state, evolve(old, scale=scale))


def with_schedule(state: TrainState, schedule: ScheduleState) -> Transition:
    """Put `schedule` into the state, and set every rate in it."""
    scale = schedule.scale
    rates = [] if schedule.value is None else [SetRate(schedule.value * scale)]
    for target, value in sorted(schedule.targeted.items()):
        rates.append(SetRate(value * scale, *parse_target(target)))
    return replace(state, schedule=schedule), tuple(rates)


def rate_target(group: int | None, optimizer: str | None, setting: str = "lr") -> str:
    """How a state names what a schedule drives."""
    part = "" if setting == "lr" else f"{setting}@"
    return f"{part}{optimizer or ''}:{'' if group is None else group}"


def parse_target(target: str) -> tuple[str, int | None, str | None]:
    setting, _, place = target.rpartition("@")
    optimizer, _, group = place.rpartition(":")
    return setting or "lr", int(group) if group else None, optimizer or None
