"""What a policy may say about itself, so that nothing has to know its class."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from attrs import Factory, field, frozen

from functrain.core import checks
from functrain.core.effects import BUILT_IN
from functrain.core.events import Evaluated, Event, Measured
from functrain.core.monitor import Monitor, check_monitor
from functrain.core.state import COUNTERS, TrainState, check_unit
from functrain.core.triggers import Condition, amounts_in, check_trigger, earliest, may_fire_on
from functrain.core.values import EMPTY, frozen_map
from functrain.errors import ConfigError, MonitorError


def _listed(items: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise ConfigError(f"a Declaration takes lists, as in [{items!r:.80}]")
    return tuple(items)


def _listed_or_all(kinds: Iterable[type] | None) -> tuple[type, ...] | None:
    return None if kinds is None else _listed(kinds)


@frozen(kw_only=True)
class Declaration:
    """What a policy says about itself, as its attribute `declaration` or through `declare`.

    Args:
        events: The event classes that it needs. By default, all events.
        triggers: It also needs any event on which one of these fires. A run does not call it for
            other events, so it must ignore those.
        memory: The names of its slots and of the checkpoint tables that it holds. Two policies may
            share one only if they take turns.
        manages: What no other policy may do beside it. A chain refuses two that manage one thing,
            unless one is inside `when`. By default, its `memory`.
        monitors: What it reads from evaluations. `simulate` and replay supply those metrics.
        limits: Where it stops the run, by unit, as in `{"steps": 100}`. The bar counts to these.
        counts: The names of the counts that it reads. Those in `triggers` and `limits` are added.
            A run whose first step lacks one fails, and `check_laws` supplies them.
        evaluates: True if it decides when the run is evaluated, so that a host's own schedule
            gives way. None if it may ask for evaluations besides those.
        evaluations: The names of the evaluations that it asks for. A runner without one of them
            fails at the start.
        late_metrics: True if it does the same whether `Measured` comes at once or some steps
            later. Metrics are fetched every step unless all policies that hear them say so.
        stages: What the policy of each stage inside it declares, by the stage's name.
        parts: What each of its members declares, if it is a chain.
    """

    events: tuple[type, ...] | None = field(default=None, converter=_listed_or_all)
    triggers: tuple[Condition, ...] = field(default=(), converter=_listed)
    memory: tuple[str, ...] = field(default=(), converter=_listed)
    manages: tuple[str, ...] = field(
        default=Factory(lambda self: self.memory, takes_self=True), converter=_listed
    )
    monitors: tuple[Monitor, ...] = field(default=(), converter=_listed)
    limits: Mapping[str, float] = field(default=EMPTY, converter=frozen_map)
    counts: tuple[str, ...] = field(default=(), converter=_listed)
    evaluates: bool | None = False
    evaluations: tuple[str, ...] = field(default=(), converter=_listed)
    late_metrics: bool = False
    stages: Mapping[str, "Declaration"] = field(default=EMPTY, converter=frozen_map)
    parts: tuple["Declaration", ...] = field(default=(), converter=_listed, eq=False)

    def __attrs_post_init__(self) -> None:
        for kind in self.events or ():
            if not isinstance(kind, type) or kind in BUILT_IN:
                raise ConfigError(f"events must be classes of events, not {kind!r:.80}")
        for trigger in self.triggers:
            check_trigger(trigger)
        for name in (*self.memory, *self.manages, *self.evaluations):
            checks.text("a name in memory, manages or evaluations", name)
        for monitor in self.monitors:
            check_monitor(monitor)
        is_deaf = self.events is not None and not issubclass(Evaluated, self.events)
        if self.monitors and is_deaf and not self.triggers:
            raise ConfigError("a policy with monitors needs Evaluated among its events")
        for unit, limit in self.limits.items():
            check_unit("a unit in limits", unit)
            checks.number(f"the limit in {unit}", limit, above=0)
        units = [check_unit("a name in counts", name) for name in self.counts]
        units += [*self.limits, *(unit for each in self.triggers for unit, _ in amounts_in(each))]
        object.__setattr__(self, "counts", tuple(sorted({*units} - COUNTERS.keys())))
        checks.one_of("evaluates", self.evaluates, (True, False, None))
        checks.flag("late_metrics", self.late_metrics)
        for inner in (*self.stages.values(), *self.parts):
            if not isinstance(inner, Declaration):
                raise ConfigError(f"stages and parts must hold Declarations, not {inner!r:.80}")

    def needs(self, state: TrainState, event: Event) -> bool:
        """Whether the policy has to see `event`, given the `state` with its counters moved."""
        if self.events is None or isinstance(event, self.events):
            return True
        return any(trigger(state, event) for trigger in self.triggers)


#: How what a policy `manages` begins if it has a feed pass over data.
SKIPS = "skip_batches/"
#: What a policy `manages` if it decides what follows a divergence.
GUARD = "what happens on divergence"
_UNDECLARED = Declaration(evaluates=None)


def declaration_of(policy: object) -> Declaration:
    """What `policy` declares. One that declares nothing needs every event, and may evaluate."""
    # Statically, as a wrapper that forwards attributes may do more than the policy inside it.
    has_one = inspect.getattr_static(policy, "declaration", None) is not None
    found = getattr(policy, "declaration", None) if has_one else None
    return found if isinstance(found, Declaration) else _UNDECLARED


def is_declared(policy: object) -> bool:
    """Only such a policy is asked what it would do, as another may not be pure."""
    return declaration_of(policy) is not _UNDECLARED


def allows_late_metrics(declared: Declaration) -> bool:
    hears = declared.events is None or issubclass(Measured, declared.events)
    # A trigger of the user's own may fire on them.
    hears = hears or any(may_fire_on(each, Measured) is None for each in declared.triggers)
    return declared.late_metrics or not hears


def joined(parts: Sequence[Declaration]) -> Declaration:
    """The declaration of a policy that applies all of these."""
    needs_all = any(part.events is None for part in parts)
    verdicts = {part.evaluates for part in parts}
    return Declaration(
        events=None if needs_all else [kind for part in parts for kind in part.events or ()],
        triggers=[trigger for part in parts for trigger in part.triggers],
        memory=[name for part in parts for name in part.memory],
        manages=[name for part in parts for name in part.manages],
        monitors=[monitor for part in parts for monitor in part.monitors],
        limits=earliest(*(part.limits for part in parts)),
        counts=[name for part in parts for name in part.counts],
        evaluates=True if True in verdicts else None if None in verdicts else False,
        evaluations=sorted({name for part in parts for name in part.evaluations}),
        late_metrics=all(map(allows_late_metrics, parts)),
        stages={name: stage for part in parts for name, stage in part.stages.items()},
        parts=[each for part in parts for each in part.parts or [part]],
    )


def check_evaluations(policy: object, names: Collection[str], argument: str) -> None:
    """`names` are those of the evaluations that `argument` offers, if it has several."""
    declared = declaration_of(policy)
    for name in declared.evaluations:
        if name not in names:
            raise ConfigError(
                f"a policy asks for the evaluation {name!r}, and {argument} has none by that name. "
                f"{checks.alternatives(name, names)} Give a dict with {name!r} among its keys."
            )
    for monitor in declared.monitors if names else ():
        if not any(map(monitor._hears, names)):
            raise MonitorError(
                f"no evaluation can have the metric {monitor.name!r}, since each one's metrics "
                f"are under its name. Begin it with one of {[f'{name}/' for name in names]}."
            )
