"""The training state: an immutable record of plain values, with no configuration in it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from attrs import field, frozen

from functrain.core import checks
from functrain.core.events import StepEnded
from functrain.core.monitor import Mode, Monitor
from functrain.core.values import EMPTY, FLOAT_TAG, FrozenMap, as_metrics, assoc, freeze, frozen_map
from functrain.errors import ConfigError, StateError

# Of checkpoints. A dump is written as an exception ends the run, and is never resumed or deleted.
Kind = Literal["resumable", "weights", "dump"]

# When policies stop a run at once, the weightiest reason wins, whatever their order.
_WEIGHT = {"diverged": 4, "failed": 3, "interrupted": 2, "finished": 1}
#: The units that every run has, and their fields. Any other unit is the name of a count.
COUNTERS = {"steps": "step", "epochs": "epoch", "evaluations": "evaluations", "seconds": "elapsed"}
# As names of counts, these slips would stay at 0 without a word.
_SLIPS = {"step": "steps", "epoch": "epochs", "evaluation": "evaluations", "elapsed": "seconds"}


def _frozen_tables(tables: Mapping[str, Iterable[Any]]) -> Mapping[str, tuple[Any, ...]]:
    return FrozenMap({name: tuple(rows) for name, rows in tables.items()})


def _frozen_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(names)


def _frozen_slots(slots: Mapping[str, Any]) -> Mapping[str, Any]:
    return FrozenMap({name: freeze(value, f"slot {name!r}") for name, value in slots.items()})


@frozen
class Score:
    """One finite value of a monitor, and where it was reached.

    Args:
        value: What the monitor read.
        step, epoch: Where the run stood.
        metrics: That whole evaluation.
        evaluation: Its number, from 1.
        mode: The monitor's, "min" or "max".
        checkpoint: The name of the checkpoint with its weights, if a policy keeps one.
    """

    value: float
    step: int
    epoch: int
    metrics: Mapping[str, float] = field(converter=as_metrics)
    evaluation: int
    mode: Mode
    checkpoint: str | None = None
    # Its number among those that its monitor has heard in this stage. It is not stored.
    _heard: int | None = field(default=None, eq=False, repr=False, init=False)


@frozen(slots=False)  # made every step, and quicker to build this way
class ScheduleState:
    """Where the rate schedule stands. Plateaus and recoveries lower `scale`.

    `value` is what the schedule gave, before the scale, at the step `position`. `targeted` has the
    values of schedules that drive a single group or optimizer.
    """

    position: int = 0
    value: float | None = None
    scale: float = 1.0
    targeted: Mapping[str, float] = field(default=EMPTY, converter=frozen_map)


@frozen
class Stop:
    """Why a run stopped: a `reason` for programs and a `message` for people."""

    reason: str
    message: str

    @property
    def normal(self) -> bool:
        """False if the run diverged, failed or was interrupted."""
        return self.reason not in ("diverged", "failed", "interrupted")


@frozen(slots=False)
class TrainState:
    """Everything that policies know about a run.

    Args:
        step: The optimizer updates made.
        epoch: The epochs completed.
        batch: The steps made in this epoch.
        evaluations: The evaluations that were scored.
        elapsed: The seconds spent training, across resumes.
        saves: The checkpoints saved at this step.
        best: The best `Score` under each monitor's name.
        top_k: The scores whose checkpoints `keep_top_k` keeps, best first, by monitor.
        held: The names of the other checkpoints to keep, by their owner.
        schedule: Where the rate schedule stands.
        stopped: Why the run stopped, or None while it goes on.
        slots: The policies' memory, by name.
        counts: The total of each `Count` that the steps have reported.
        evaluated: How many evaluations had each name.
        stages: The names of the stages reached so far.
        origin: How far the run had come as the stage began. Only a stage's own policy sees it.
        skipping: How many steps' data a feed is to pass over before the next step.

    >>> state = TrainState().with_slot("patience", {"bad": [1, 2]})
    >>> state.slot("patience")
    {'bad': (1, 2)}
    >>> state.stop("bored", "nothing happened").stopped.reason
    'bored'
    """

    step: int = 0
    epoch: int = 0
    batch: int = 0
    evaluations: int = 0
    elapsed: float = 0.0
    saves: int = 0
    best: Mapping[str, Score] = field(default=EMPTY, converter=frozen_map)
    top_k: Mapping[str, tuple[Score, ...]] = field(default=EMPTY, converter=_frozen_tables)
    held: Mapping[str, tuple[str, ...]] = field(default=EMPTY, converter=_frozen_tables)
    schedule: ScheduleState = ScheduleState()
    stopped: Stop | None = None
    slots: Mapping[str, Any] = field(default=EMPTY, converter=_frozen_slots)
    counts: Mapping[str, int] = field(default=EMPTY, converter=frozen_map)
    evaluated: Mapping[str, int] = field(default=EMPTY, converter=frozen_map)
    stages: tuple[str, ...] = field(default=(), converter=_frozen_names)
    origin: Mapping[str, float] = field(default=EMPTY, converter=frozen_map)
    skipping: int = 0

    @property
    def stage(self) -> str | None:
        """The name of the current stage, or None in a run without stages."""
        return self.stages[-1] if self.stages else None

    @property
    def lr(self) -> float | None:
        """The rate of the next update, or None if no schedule has set one."""
        value = self.schedule.value
        return None if value is None else value * self.schedule.scale

    @property
    def healthy(self) -> bool:
        """True while the run goes on, and after a normal stop."""
        return self.stopped is None or self.stopped.normal

    @property
    def next_checkpoint(self) -> str:
        """The name that a checkpoint gets if a `Save` is requested now."""
        return step_name(self.step) + (f"-{self.saves + 1}" if self.saves else "")

    @property
    def checkpoints(self) -> frozenset[str]:
        """The names of all checkpoints that this state keeps on disk."""
        scores = [*self.best.values(), *(score for table in self.top_k.values() for score in table)]
        ranked = frozenset(score.checkpoint for score in scores if score.checkpoint)
        return ranked.union(*self.held.values())

    def progress(self, unit: str) -> float:
        """How far the run has come in `unit`.

        That is "steps", "epochs", "evaluations", "seconds" or the name of a count. Inside a stage
        it counts from the stage's start. A count is 0 until a step has reported it.
        """
        amount: float = 0
        if unit in self.counts:
            amount = self.counts[unit]
        elif unit in COUNTERS:
            amount = getattr(self, COUNTERS[unit])
        else:
            check_unit("unit", unit)
        return amount - self.origin.get(unit, 0) if self.origin else amount

    def best_saved(self, monitor: Monitor | str) -> Score | None:
        """The best score of `monitor`, or under that name, whose weights are in a checkpoint."""
        name = monitor if isinstance(monitor, str) else monitor.name
        scores = (self.best.get(name), *self.top_k.get(name, ()))
        return next((score for score in scores if score and score.checkpoint), None)

    def slot(self, name: str, default: Any = None) -> Any:
        """What a policy stored under `name`, or else `default`. Lists come back as tuples."""
        return self.slots.get(name, default)

    def with_slot(self, name: str, value: Any) -> "TrainState":
        """This state with `value`, which must be fit for JSON, stored under `name`."""
        frozen_value = freeze(value, f"slot {_key('a slot name', name)!r}")
        return replace(self, slots=assoc(self.slots, name, frozen_value))

    def hold(self, owner: str, names: Iterable[str]) -> "TrainState":
        """Keep exactly the checkpoints in `names` for `owner`. One that nobody keeps is deleted."""
        # A lone string would be read as its letters, and release the checkpoint it names.
        kept = (names,) if isinstance(names, str) else names
        checked = tuple(checks.text("a checkpoint name", name) for name in kept)
        return replace(self, held=assoc(self.held, _key("owner", owner), checked))

    def stop(self, reason: str, message: str) -> "TrainState":
        """Stop the run, with a `reason` for programs and a `message` for people.

        The reason "diverged" also keeps its weights from being saved.
        """
        stop = Stop(checks.text("reason", reason), checks.text("message", message))
        if self.stopped is not None:
            stop = max(stop, self.stopped, key=_precedence)
        return replace(self, stopped=stop)


def as_origin(state: TrainState) -> dict[str, float]:
    """For a stage that begins now."""
    counters = {unit: getattr(state, name) for unit, name in COUNTERS.items()}
    named = {f"evaluations/{name}": count for name, count in state.evaluated.items()}
    return {**named, **state.counts, **counters}


def evaluations_heard(state: TrainState, hears: Callable[[str], bool]) -> int:
    """The evaluations of this stage or run, less those with a name that `hears` refuses."""
    unheard = (name for name in state.evaluated if not hears(name))
    others = sum(state.evaluated[n] - state.origin.get(f"evaluations/{n}", 0) for n in unheard)
    return int(state.progress("evaluations") - others)


def check_unit(what: str, unit: str) -> str:
    if checks.text(what, unit) in _SLIPS:
        raise ConfigError(f"{what} cannot be {unit!r}. The run's own unit is {_SLIPS[unit]!r}.")
    return unit


def _key(what: str, name: str) -> str:
    if checks.text(what, name) == FLOAT_TAG:
        raise StateError(f"{what} cannot be {FLOAT_TAG!r}, which marks NaN in a stored state")
    return name


def _precedence(stop: Stop) -> tuple[int, str, str]:
    return _WEIGHT.get(stop.reason, 0), stop.reason, stop.message


def step_name(step: int) -> str:
    """How the names of all checkpoints at `step` begin."""
    return f"step-{step:08d}"


def step_of(checkpoint: str) -> int:
    """The step in a checkpoint's name."""
    return int(checkpoint.split("-")[1])


def replace(state: TrainState, **changes: Any) -> TrainState:
    """`attrs.evolve` without the converters, for values that are frozen already.

    It runs several times a step, and is about ten times as fast.
    """
    copy = _new(TrainState)
    _set_fields(copy, state.__dict__ | changes)
    return copy


def after_step(state: TrainState, event: StepEnded) -> TrainState:
    copy, fields = _new(TrainState), state.__dict__.copy()
    fields["step"] += 1
    fields["batch"] += 1
    fields["elapsed"] += event.seconds
    fields["saves"] = 0
    if event.counts:
        totals = dict(state.counts)
        for name, amount in event.counts.items():
            totals[name] = totals.get(name, 0) + amount
        # Sorted as in the JSON, so a policy that loops over them sees one order across a resume.
        fields["counts"] = FrozenMap(sorted(totals.items()))
    _set_fields(copy, fields)
    return copy


_new, _set_fields = object.__new__, vars(TrainState)["__dict__"].__set__
