"""`plan`: what a run will do, before it is queued."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from attrs import frozen

from functrain.checkpoint.checkpointer import Export
from functrain.checkpoint.retention import Disk
from functrain.core import checks
from functrain.core.anatomy import parts
from functrain.core.counts import Count
from functrain.core.declaration import allows_late_metrics, declaration_of
from functrain.core.effects import Effect, Evaluate
from functrain.core.events import EpochEnded, Event, Measured, RunEnded, StepEnded
from functrain.core.monitor import Monitor
from functrain.core.printing import duration, size
from functrain.core.reducer import Policy, chain, check_policy
from functrain.core.state import Kind, TrainState
from functrain.core.triggers import every
from functrain.errors import ConfigError
from functrain.policies import evaluate
from functrain.serialization.objects import check_objects
from functrain.testing.world import MemoryRun, asks_for_evaluations
from functrain.training.footprint import checkpoint_bytes, exported_bytes

_MOST_STEPS_WITHOUT_A_LIMIT = 1_000_000
_MOST_RATES = 1000
_BARS = "▁▂▃▄▅▆▇█"


@frozen(repr=False)
class Plan:
    """What a run will do if its scores keep improving. It prints as a table.

    Args:
        steps: How many it takes.
        seconds: Their time, without that of evaluations and saves.
        saves: How many checkpoints it writes.
        evaluations: How many it makes.
        peak_checkpoints: The most on disk at once, which is while a new one is written.
        peak_bytes: Their size.
        stalled_bytes: The same if scores stall, so that the best checkpoints are not the latest.
        seconds_at_risk: The most training that a kill can undo.
        rates: The first group's learning rate at up to 1,000 steps, by step.
    """

    steps: int
    seconds: float
    saves: int
    evaluations: int
    peak_checkpoints: int
    peak_bytes: int
    stalled_bytes: int
    seconds_at_risk: float
    rates: Mapping[int, float]

    def __repr__(self) -> str:
        most = checks.counted(self.peak_checkpoints, "checkpoint")
        rows = {
            "Steps": f"{self.steps:,}",
            "Time": duration(self.seconds),
            "Saves": f"{self.saves:,}",
            "Evaluations": f"{self.evaluations:,}",
            "Peak disk": f"{size(self.peak_bytes)} in {most}",
            "If scores stall": size(self.stalled_bytes) * (self.stalled_bytes > self.peak_bytes),
            "Work at risk": duration(self.seconds_at_risk),
            "Learning rate": _sketch(list(self.rates.values())) if self.rates else "",
        }
        return "\n".join(f"{title:<17}{text}" for title, text in rows.items() if text)


def _sketch(rates: Sequence[float]) -> str:
    peak, width = max(rates), min(len(rates), 32)
    picked = (rates[n * (len(rates) - 1) // max(width - 1, 1)] for n in range(width))
    bars = "".join(_BARS[round(each / (peak or 1) * (len(_BARS) - 1))] for each in picked)
    return f"{bars}  {rates[0]:.3g} at first, {peak:.3g} at most, {rates[-1]:.3g} at last"


def plan(
    policy: Policy,
    objects: Mapping[str, Any] | None = None,
    *,
    steps_per_epoch: int | None = None,
    seconds_per_step: float = 1.0,
    counts: Mapping[str, int] | None = None,
    export: Export | None = None,
) -> Plan:
    """Work out the saves, evaluations, disk space, work at risk and rates of a run of `policy`.

    Nothing is trained or changed. Scores are taken to keep improving. What a stream will have
    buffered in its state cannot be foreseen, and comes on top.

    Args:
        policy: The run's, which must have a limit.
        objects: The runner's, for the size of a checkpoint. A module may be on the meta device.
        steps_per_epoch: How many steps an epoch has. By default it never ends.
        seconds_per_step: How long a step takes.
        counts: What each step counts, as in `{"tokens": 4096}`.
        export: The runner's, which is called once on a temporary folder to see its files' size.

    >>> from functrain import policies
    >>> policy = chain(policies.keep_latest(every(steps=300)), policies.stop_after(epochs=2))
    >>> found = plan(policy, steps_per_epoch=500, seconds_per_step=0.5)
    >>> found.steps, found.saves, found.peak_checkpoints, found.seconds_at_risk
    (1000, 4, 2, 150.0)
    """
    check_policy("policy", policy)
    checked = check_objects({} if objects is None else objects)
    epoch = (
        math.inf if steps_per_epoch is None else checks.whole("steps_per_epoch", steps_per_epoch)
    )
    seconds = checks.number("seconds_per_step", seconds_per_step, above=0)
    if not isinstance(counts, Mapping | None):
        raise ConfigError(f"counts must be a dict such as {{'tokens': 4096}}, got {counts!r:.80}")
    amounts = {
        name: checks.whole(f"counts[{name!r}]", each.value if isinstance(each, Count) else each)
        for name, each in (counts or {}).items()
    }
    declared = declaration_of(policy)
    if declared.monitors and not asks_for_evaluations(policy):  # as a host does
        policy = chain(policy, evaluate(every(epochs=1)))
    units = {unit for each in (declared, *declared.stages.values()) for unit in each.limits}
    if units == {"epochs"} and epoch == math.inf:
        raise ConfigError("the policy stops by epochs, so plan needs steps_per_epoch=")

    exported = exported_bytes(export) if export else 0

    @cache
    def bytes_of(kind: Kind, is_later_stage: bool) -> int:
        saved = checkpoint_bytes(checked, kind, all_train=is_later_stage) if checked else 0
        return saved + exported

    run = _Rehearsal(policy, bytes_of)
    run.train(
        StepEnded(seconds, counts=amounts),
        epoch,
        math.inf if units else _MOST_STEPS_WITHOUT_A_LIMIT,
    )
    state = run.driver.state
    at_risk = max(run.longest_unsaved, state.step - run.saved_step) * seconds
    return Plan(
        state.step,
        state.step * seconds,
        run.saves,
        state.evaluations,
        *run.peaks,
        at_risk,
        run.rates,
    )


class _Rehearsal(MemoryRun):
    """It keeps totals and peaks, and no history."""

    def __init__(self, policy: Policy, bytes_of: Callable[[Kind, bool], int]) -> None:
        super().__init__(policy, self._improving, TrainState(), Disk())
        self._policy, self._bytes_of = policy, bytes_of
        self._weights = _weights_that_improve(declaration_of(policy).monitors)
        self.save, self.warn = self._save, lambda message: None
        self.saves = self.saved_step = self.longest_unsaved = 0
        self.peaks, self.rates = (0, 0, 0), dict[int, float]()

    def train(self, event: StepEnded, epoch: float, most: float) -> None:
        driver, stride = self.driver, 1
        # Only a policy that reacts to metrics is shown any, since they would double the time.
        names = ["loss", *(getattr(each, "metric", None) for each in parts(self._policy))]
        is_heard = not allows_late_metrics(declaration_of(self._policy))
        metrics = {name: 1.0 for name in names if isinstance(name, str)}
        state, rate = driver.start(), None
        while not state.stopped:
            if state.batch >= epoch:
                state = driver.dispatch(EpochEnded())
                continue
            if state.skipping:
                self.skip(epoch)
                state = driver.state
                continue
            if state.step >= most:
                raise ConfigError(
                    f"the policy has no limit, and has not stopped after {most:,} steps"
                )
            if (rate := self.rate) is not None and state.step % stride == 0:
                self.rates[state.step + 1] = rate
                if len(self.rates) >= _MOST_RATES:
                    self.rates, stride = dict(list(self.rates.items())[::2]), 2 * stride
            if is_heard:
                self.ready.append(Measured(state.step + 1, metrics, rate))
            state = driver.step(event)
        self.rates |= {} if rate is None else {state.step: rate}
        driver.dispatch(RunEnded())

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        self.restores.clear()

    def _improving(self, request: Evaluate) -> dict[str, float]:
        """They fall by a large share each time, and stay far from any target."""
        level = 10 ** (100 / (1 + self.driver.state.evaluations / 500))
        asked = {f"{request.name}/" * bool(request.name) + "score": 0.0}
        return asked | {name: weight * level for name, weight in self._weights.items()}

    def _save(self, state: TrainState, name: str, kind: Kind) -> None:
        old, index = self.disk.manifests, self.disk.index
        sizes = {
            n: self._bytes_of(each.kind, len(each.state.stages) > 1) for n, each in old.items()
        }
        total = sum(sizes.values()) + self._bytes_of(kind, len(state.stages) > 1)
        twice = 0
        if last := next(reversed(old.values()), None):
            ranked = (last.state.best.values(), *last.state.top_k.values())
            held = {name for names in last.state.held.values() for name in names}
            held |= {index.resumable.name} if index.resumable else set()
            twice = sum(
                sizes.get(n, 0) for n in held & {e.checkpoint for each in ranked for e in each}
            )
        count, most, stalled = self.peaks
        self.peaks = max(count, len(old) + 1), max(most, total), max(stalled, total + twice)
        self.saves += 1
        if kind == "resumable":
            self.longest_unsaved = max(self.longest_unsaved, state.step - self.saved_step)
            self.saved_step = state.step
        self.disk.save(state, name, kind)


def _weights_that_improve(monitors: Sequence[Monitor]) -> dict[str, float]:
    """A factor for each metric, with which every monitor improves as all of them shrink."""
    weights = {
        e.metric: 1.0 if e.mode == "min" else -1.0 for e in monitors if isinstance(e.metric, str)
    }
    for monitor in monitors:
        if isinstance(monitor.metric, str):
            continue
        for sign in (1.0, -1.0):
            tried = _Inventing(weights, sign)
            first = monitor.metric(tried)
            second = monitor.metric({name: weight / 2 for name, weight in tried.items()})
            if first is not None and second is not None and monitor.beats(second, first):
                weights = dict(tried)
                break
        else:
            raise ConfigError(
                f"plan cannot make the monitor {monitor.name!r} improve. Give one with a name."
            )
    return weights


class _Inventing(dict[str, float]):
    """Gives each metric that a function asks for a factor of its own."""

    def __init__(self, known: Mapping[str, float], sign: float) -> None:
        super().__init__(known)
        self._sign = sign

    def __missing__(self, name: str) -> float:
        return self.setdefault(name, self._sign / (len(self) + 2))
