"""Counts: metrics that are summed, and so measure a run's progress in a unit of the user's."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from functrain.core import checks
from functrain.core.events import Event, StepEnded
from functrain.core.state import COUNTERS, TrainState, check_unit
from functrain.core.values import FrozenMap, flatten
from functrain.errors import MetricError

# A count that the run has had may be reported rarely, as once for each rollout.
_SILENT_STEPS = 1000


# A tuple, since torch.compile cannot build a frozen record.
class Count(NamedTuple):
    """A metric that is summed over micro-batches, ranks and steps, into `state.counts`.

    Args:
        value: How many this rank has just had: a whole number, 0 or more. Reading a tensor that
            is on a GPU waits for the device.
        summed: True if `value` is the total of all data-parallel ranks already.

    >>> from functrain import policies, testing
    >>> steps = [{"loss": 0.5, "tokens": Count(400)}] * 9
    >>> state = testing.simulate(policies.stop_after(tokens=1000), losses=steps).state
    >>> state.step, state.counts
    (3, {'tokens': 1200})
    """

    value: Any
    summed: bool = False


def split_counts(metrics: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Count]]:
    """The metrics that are averaged and those that are summed, both under flat names."""
    means = flatten(metrics)
    names = [name for name, value in means.items() if isinstance(value, Count)]
    return means, {name: means.pop(name) for name in names}


def add_up(parts: Iterable[Mapping[str, Count]]) -> dict[str, Count]:
    """The sums of these counts, as host integers."""
    sums: dict[str, Count] = {}
    for counts in parts:
        for name, (value, summed) in counts.items():
            before = sums.get(name, _NOTHING)
            sums[name] = Count(before.value + whole_count(name, value), before.summed or summed)
    return sums


def as_nothing(counts: Mapping[str, Count]) -> dict[str, Count]:
    """What a filler reports: the same names, and nothing counted."""
    return dict.fromkeys(counts, _NOTHING)


def amounts(counts: Mapping[str, Count]) -> Mapping[str, int]:
    """A step's counts as `StepEnded` carries them."""
    return FrozenMap({name: whole_count(name, counts[name].value) for name in sorted(counts)})


_NOTHING = Count(0)


def whole_count(name: str, value: Any) -> int:
    if check_unit("a count's name", name) in COUNTERS:
        raise MetricError(f"the run counts {name} itself. Give your Count another name.")
    if type(value) is int and value >= 0:
        return value
    plain = value.item() if getattr(value, "shape", None) == () else value
    is_whole = isinstance(plain, Integral) or (isinstance(plain, float) and plain.is_integer())
    if not is_whole or int(plain) < 0:
        raise MetricError(
            f"the Count {name!r} must be one whole number, 0 or more, got {value!r:.80}. "
            "Reduce a tensor first, for example with .sum()."
        )
    return int(plain)


def reached(state: TrainState, event: Event, unit: str) -> float:
    """`state.progress(unit)`, for a policy that must not wait for a count that never comes."""
    if unit not in COUNTERS and unit not in state.counts and isinstance(event, StepEnded):
        raise _not_reported(unit, state.counts)
    return state.progress(unit)


def _not_reported(unit: str, present: Iterable[str]) -> MetricError:
    return MetricError(
        f"a policy goes by {unit!r}, and the run has no such count. "
        f"{checks.alternatives(unit, present)} Put {{{unit!r}: functrain.Count(n)}} among the "
        "step's metrics, from the first step on, with Count(0) if there are none yet."
    )


def still_awaited(
    units: Iterable[str], state: TrainState, event: StepEnded, steps: int
) -> list[str]:
    """Which of `units` are not in this step either, which follows `steps` others since a start."""
    missing = [unit for unit in units if unit not in event.counts]
    for unit in missing:
        if unit not in state.counts:
            raise _not_reported(unit, {*state.counts, *event.counts})
        if steps + 1 >= _SILENT_STEPS:
            raise MetricError(
                f"a policy goes by {unit!r}, which has stood still for the {_SILENT_STEPS} steps "
                f"since the run resumed. Put {{{unit!r}: functrain.Count(n)}} among the metrics, "
                "with Count(0) if there are none."
            )
    return missing
