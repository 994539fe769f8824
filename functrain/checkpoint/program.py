"""What a checkpoint records of the program that made it, and how today's differs from that.

Values are compared, and what a checkpoint did not record is not.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from attrs import field, frozen

from functrain.checkpoint.schedule_record import Schedules, Span, length, points
from functrain.core.config import config_changes
from functrain.core.declaration import declaration_of
from functrain.core.description import Description, describe
from functrain.core.events import RunStarted
from functrain.core.printing import printable
from functrain.core.rates import Group, Target, group_values, is_rate
from functrain.core.reducer import Policy, chain, reduce
from functrain.core.state import TrainState
from functrain.core.toolkit import parse_target
from functrain.core.values import EMPTY
from functrain.errors import ConfigError

#: For each object and each of its parameter groups: {"built": settings, "live": those that differ}.
#: An object without groups has one, called "". A group is "late" if it was added in mid-run,
#: and "used" if it has been in a run of this process, and so may have its live values.
Settings = Mapping[str, Mapping[str, Mapping[str, Any]]]

_MOST_SHOWN, _WIDEST = 20, 60
_TOLERANCE = 1e-9  # two machines may round a cosine differently


class Change(NamedTuple):
    """`name` is what `accept=` takes, and `text` says what has changed."""

    name: str
    text: str


@frozen
class Consent:
    """Which changes and set-ups the user has accepted."""

    patterns: tuple[str, ...] = ()

    def allows(self, name: str) -> bool:
        return any(name == each or fnmatchcase(name, each) for each in self.patterns)


@frozen
class Program:
    """A program as it starts.

    Args:
        policy: What decides.
        objects: The names of the objects that it saves.
        config: As JSON values.
        first_state: Where it begins if the folder has no run.
        seed: torch's, if the program has set one.
        settings: Those of its objects, or None if they cannot be seen.
        hosted: The names of the objects that its host saves.
        overruled: Those of the host's schedulers, if a schedule of the policy's replaces them.
        data: Why the data cannot go on as it was saved, if it cannot.
        own_to_ranks: What would become of each object that cannot follow a change of ranks.
    """

    policy: Policy = field(factory=chain)
    objects: Collection[str] = ()
    config: Mapping[str, Any] = EMPTY
    seed: int | None = None
    settings: Settings | None = None
    hosted: Collection[str] = ()
    overruled: Collection[str] = ()
    data: Sequence[str] = ()
    own_to_ranks: Mapping[str, str] = EMPTY
    first_state: TrainState = field(factory=TrainState)

    @cached_property
    def described(self) -> list[Description]:
        return describe(self.policy)


def changes_since(
    then: Mapping[str, Any], objects: Collection[str] | None, state: TrainState, now: Program
) -> list[Change]:
    """`then` are a checkpoint's bookmarks, and `objects` the names of those that it has."""
    changes = []
    old = then.get("config")
    if old and now.config and isinstance(old, Mapping):  # a script with no config makes no claim
        differences = config_changes(old, now.config).items()
        changes += [Change(f"config.{key}", _arrow(*pair)) for key, pair in differences]
    # A host may have put back the stream that the run had at the save.
    if now.seed is not None and (seeds := then.get("seeds")) and now.seed not in seeds:
        changes.append(Change("seed", _arrow(seeds[0], now.seed)))
    for before, after in ((objects, now.objects), (then.get("hosted"), now.hosted)):
        if before is not None:
            changes += [Change(f"objects.{e}", "is gone") for e in before if e not in after]
            changes += [Change(f"objects.{e}", "is new") for e in after if e not in before]
    declared, step = declaration_of(now.policy), state.step
    if step and declared.stages and not state.stages:
        first = next(iter(declared.stages))
        changes.append(
            Change("stages", f"the run had none, so {first!r} would begin at step {step}")
        )
    for name in (each for each in declared.counts if step and each not in state.counts):
        if _is_in_use(name, now.policy, state):
            changes.append(Change(f"counts.{name}", f"was not counted, so it is 0 at step {step}"))
    if schedule := _schedule_change(then, state, now):
        changes.append(Change("schedule", schedule))
    if now.settings is not None:
        targets = _targets(now, state)
        moot = now.overruled if (None, None) in targets.get("lr", ()) else ()
        settings = {name: each for name, each in now.settings.items() if name not in moot}
        changes += _setting_changes(then.get("settings", {}), settings, targets)
    changes += [Change(f"objects.{name}", text) for name, text in now.own_to_ranks.items()]
    return changes + [Change("data", reason) for reason in now.data]


def _is_in_use(count: str, policy: Policy, state: TrainState) -> bool:
    """A stage that is still to come counts from its own start."""
    declared = declaration_of(policy)
    outside = [each for each in declared.parts or [declared] if not each.stages]
    current = [each for name, each in declared.stages.items() if name == state.stage]
    return any(count in each.counts for each in (*outside, *current))


def _arrow(then: Any, now: Any) -> str:
    """Of long values, the first part that differs.

    >>> _arrow(["x" * 60, {"epochs": 4}], ["x" * 60, {"epochs": 6}])
    '1.epochs: 4 -> 6'
    """
    old, new = repr(then), repr(now)
    if max(len(old), len(new)) <= _WIDEST:
        return f"{old} -> {new}"
    if type(then) is type(now) and isinstance(then, list | dict):
        parts = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (then, now))
        for key, pair in config_changes(
            *({str(k): v for k, v in e.items()} for e in parts)
        ).items():
            return f"{key}: {_arrow(*pair)}"
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))))
    start = max(0, shared - _WIDEST // 2)
    return " -> ".join("..." * bool(start) + each[start : start + _WIDEST] for each in (old, new))


def _are_close(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return all(map(_are_close, one, other))
    if isinstance(one, dict) and isinstance(other, dict):  # a function, at some steps
        return all(_are_close(one[key], other[key]) for key in one.keys() & other.keys())
    if isinstance(one, float | int) and isinstance(other, float | int):
        return math.isclose(one, other, rel_tol=_TOLERANCE)
    return bool(one == other)


def _schedule_change(then: Mapping[str, Any], state: TrainState, now: Program) -> str | None:
    spans: Sequence[Span] = then.get("schedule", ())
    schedules = Schedules(now.policy)
    for number, span in enumerate(spans):
        rates = schedules.rates_in(spans, number)
        for key in {**span["rates"], **rates}:
            steps = points(length(span))
            unset = [None] * len(steps)
            old, new = span["rates"].get(key, unset), rates.get(key, unset)
            for step, before, after in zip(steps, old, new, strict=True):
                if before is None and after is not None:
                    before = _constant(then.get("settings", {}), key)
                if not _are_close(before, after):
                    return _contradiction(key, int(span["from"]["steps"]) + step + 1, before, after)
    had_rates = state.schedule.value is not None or state.schedule.targeted
    if had_rates and not any(span["rates"] for span in spans):  # a policy that was never asked
        rates_now = reduce(now.policy, state, RunStarted())[0].schedule
        if rates_now.value is None and not rates_now.targeted:
            return "is dropped"
    if state.stopped and state.stopped.normal and spans and _is_spent(schedules, spans, state, now):
        return f"gives the rate 0 for every step after {state.step}"
    return None


def _constant(settings: Settings, key: str) -> Any:
    """What a group had that no schedule drove, if it had that all along."""
    setting, number, optimizer = parse_target(key)
    named = (groups for name, groups in settings.items() if optimizer in (None, name))
    for groups in (list(each.values()) for each in named if "" not in each):
        if (number or 0) < len(groups):
            group = groups[number or 0]
            return None if setting in group.get("live", ()) else group["built"].get(setting)
    return None


def _contradiction(key: str, step: int, before: float | None, after: float | None) -> str:
    setting, group, optimizer = parse_target(key)
    what = (
        setting
        + f" of group {group}" * (group is not None)
        + f" of {optimizer!r}" * bool(optimizer)
    )
    if after is None:
        return f"is dropped: it gave {what} = {before:.6g} at step {step}"
    old = "no schedule" if before is None else f"{before:.6g}"
    return f"{what} at step {step}: {old} -> {after:.6g}"


def _is_spent(schedules: Schedules, spans: Sequence[Span], state: TrainState, now: Program) -> bool:
    """For a run that had ended: whether it goes on, and only at rate 0."""
    for rates in schedules.ahead(spans):
        values = [value for key, value in rates.items() if is_rate(parse_target(key)[0])]
        if not values or any(values):
            return False
    after = reduce(now.policy, state, RunStarted())[0]
    stages = list(declaration_of(now.policy).stages)
    return after.stopped is None and stages[-1:] == list(state.stages[-1:])


def _targets(now: Program, state: TrainState) -> dict[str, dict[Target, float]]:
    """What today's schedules drive, by setting."""
    return _by_setting(Schedules(now.policy).rates_now(state), state)


def targets_in(then: Mapping[str, Any], state: TrainState) -> dict[str, dict[Target, float]]:
    """What the schedules drove when a checkpoint with these bookmarks was saved."""
    return _by_setting(then["schedule"][-1]["rates"] if then.get("schedule") else (), state)


def _by_setting(keys: Iterable[str], state: TrainState) -> dict[str, dict[Target, float]]:
    found: dict[str, dict[Target, float]] = {}
    for key in [*keys, *state.schedule.targeted, *[":"] * (state.schedule.value is not None)]:
        setting, group, optimizer = parse_target(key)
        found.setdefault(setting, {})[optimizer, group] = 1.0
    return found


def _setting_changes(
    then: Settings, now: Settings, targets: Mapping[str, Mapping[Target, float]]
) -> Iterator[Change]:
    shared = [
        (name, number, old, group)
        for name, groups in now.items()
        for number, (key, group) in enumerate(groups.items())
        if (old := counterpart(then.get(name, {}), key, number))
    ]
    for name in (each for each in now if each in then):
        built = [key for key, group in then[name].items() if not group.get("late")]
        if not len(built) <= len(now[name]) <= len(then[name]):
            yield Change(f"{name}.param_groups", _arrow(len(built), len(now[name])))
    for setting in dict.fromkeys(key for *_, group in shared for key in group["built"]):
        rows = [row for row in shared if setting in row[2]["built"] and setting in row[3]["built"]]
        ratios = [_ratios(rows, side, setting, targets.get(setting, {})) for side in (2, 3)]
        said = set()
        for (name, number, old, new), before, after in zip(rows, *ratios, strict=True):
            was, value = old["built"][setting], new["built"][setting]
            left = old.get("live", {}).get(setting, was) if new.get("used") else was
            is_same = _are_close(value, was) or _are_close(value, left)
            if after is not None:
                is_same = _are_close(before, after)
            if not is_same and name not in said:
                said.add(name)
                where = f"group {number}: " * (len(now[name]) > 1)
                if after is not None and before is not None:
                    where, was, value = f"{where}its ratio to the schedule, ", before, after
                text = where + _arrow(was, value)
                if setting == "class":
                    text = f"{was} -> {value}, whose state would begin anew"
                yield Change(f"{name}.{setting}", text)


def counterpart(groups: Mapping[str, Any], key: str, number: int) -> Mapping[str, Any] | None:
    """A group is known by one of its parameters, or else by its number."""
    return groups.get(key) or groups.get(f"#{number}")


def _ratios(
    rows: Sequence[Any], side: int, setting: str, targets: Mapping[Target, float]
) -> list[float | None]:
    """Each group's value where its schedule gives 1. A schedule overrides all else of its base."""
    with suppress(ConfigError, TypeError, ValueError):
        groups = [
            Group(
                row[0],
                row[1],
                float(built[setting]),
                built.get("lr_scale") if setting == "lr" else None,
            )
            for row in rows
            for built in [row[side]["built"]]
        ]
        return group_values(groups, targets)
    return [None] * len(rows)


def explain(changes: Sequence[Change], heading: str) -> str:
    width = max(len(each.name) for each in changes[:_MOST_SHOWN])
    lines = [f"  {name:<{width}}   {text}" for name, text in changes[:_MOST_SHOWN]]
    more = [f"  and {len(changes) - _MOST_SHOWN} more"] * (len(changes) > _MOST_SHOWN)
    return "\n".join(map(printable, [heading, *lines, *more]))


def accepting(changes: Sequence[Change], call: str) -> str:
    """The option that lets these through, to be pasted."""
    names = list(dict.fromkeys(each.name for each in changes))
    if len(names) > _MOST_SHOWN:
        names = list(dict.fromkeys(re.sub(r"\..*", ".*", each) for each in names))
    return f"{call}(..., accept={json.dumps(names)})"
