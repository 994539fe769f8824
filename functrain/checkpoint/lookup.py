"""What "best", "latest", a step or a name means: exactly that checkpoint, or an error."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from attrs import evolve

from functrain.checkpoint.facts import Facts
from functrain.checkpoint.manifest import Damaged, Manifest
from functrain.core import checks
from functrain.core.effects import Restore
from functrain.core.monitor import Monitor
from functrain.core.reducer import advance
from functrain.core.state import Kind, Score, TrainState, step_of
from functrain.errors import CheckpointError, ConfigError, DamagedCheckpointError

_OR_BY_NAME = "Put it back, or ask for another by its step or name."


def look_up(
    facts: Facts, which: str | int, monitor: Monitor | str | None = None, *, resumable: bool = False
) -> Manifest:
    """With `resumable`, the checkpoint of that step from which training can go on."""
    if isinstance(which, Integral):
        return _at_step(facts, checks.whole("a step", which, minimum=0), resumable)
    if not isinstance(which, str) or not which:
        raise ConfigError(f'which must be "best", "latest", a step or a name, got {which!r:.80}')
    if which == "latest":
        found = _latest(facts, resumable)
    elif which == "best":
        found = best_checkpoint(facts, *best_score(facts, monitor))
    else:
        found = _named(facts, which)
    if resumable and found.kind == "dump":
        raise CheckpointError(f"{found.name} was written as a run failed, and cannot be resumed.")
    if resumable and found.kind == "weights":
        return _at_step(facts, found.state.step, resumable)
    return found


def latest_state(facts: Facts) -> TrainState:
    """The newest checkpoint's, or the run's last if `remove_checkpoints` has deleted that."""
    if facts.tail.removing is not None and facts.tail.final:
        return facts.tail.final
    return _latest(facts).state


def last_steps(facts: Facts, count: int) -> list[int]:
    """The last `count` steps that have a checkpoint of the run's."""
    _latest(facts)
    steps = sorted({each.state.step for each in facts.own()})
    if len(steps) < count:
        raise CheckpointError(
            f"{facts.where} has checkpoints of {checks.counted(len(steps), 'step')}, and "
            f"not of {count}: {steps}. keep_latest(trigger, n={count}) keeps that many."
        )
    for name, problem in facts.unreadable(steps[-count]).items():
        if step_of(name) not in steps:
            raise DamagedCheckpointError(problem)
    return steps[-count:]


def _latest(facts: Facts, resumable: bool = False) -> Manifest:
    found = next(facts.own(), None)
    if resumable:
        found = next((each for each in facts.own() if each.kind == "resumable"), found)
    last = facts.tail.resumable if resumable else facts.tail.latest
    step = found.state.step if found else -1
    for name, problem in facts.unreadable(max(step, 0)).items():
        if step_of(name) > step or name == last:
            raise DamagedCheckpointError(f"{problem}. {_OR_BY_NAME}")
    if found and step >= step_of(last or found.name):
        return found
    if facts.elsewhere:
        raise CheckpointError(
            f"the run keeps its checkpoints in storage={facts.elsewhere!r}. Give that path or URL."
        )
    if last and facts.tail.removing is not None:
        raise CheckpointError(
            f"remove_checkpoints has deleted the run's latest checkpoint, {last}. "
            + _what_is_there(facts.own())
        )
    if last:
        raise CheckpointError(
            f"the run's latest checkpoint is {last}, and {facts.where} no longer has it. "
            f"{_OR_BY_NAME} {_what_is_there(facts.own())}"
        )
    raise CheckpointError(
        f"there is no checkpoint in {facts.where}. Give the folder that the Runner "
        "was given, or its storage= URL if it had one."
    )


def _at_step(facts: Facts, step: int, resumable: bool) -> Manifest:
    """The run's first checkpoint of this step. A second may have a stage's restored weights."""

    def serves(each: Manifest) -> bool:
        is_own = facts.lineage.leads_through(each.bookmarks)
        return is_own and (each.kind == "resumable" or not resumable)

    found = next(filter(serves, reversed(facts.at(step))), None)
    for name, problem in facts.unreadable(step).items():
        if step_of(name) == step and (found is None or name < found.name):
            raise DamagedCheckpointError(problem)
    if found:
        return found
    what = "checkpoint that can be resumed" if resumable else "checkpoint"
    only_weights = " That step has weights only, which load_weights takes." * bool(facts.at(step))
    raise CheckpointError(
        f"{facts.where} has no {what} at step {step}. "
        + _what_is_there(filter(serves, facts.everyones()))
        + only_weights * resumable
    )


def _what_is_there(manifests: Iterable[Manifest]) -> str:
    if steps := sorted({each.state.step for each in manifests}):
        return f"It has one at: {', '.join(map(str, steps))}."
    return "It has none at all. If its runner had storage=, give that path or URL."


def _named(facts: Facts, name: str) -> Manifest:
    if (found := facts.checkpoints.get(name)) is None:
        present = (each for each in facts.checkpoints if each != name)
        raise CheckpointError(
            f"no checkpoint {name!r} in {facts.where}. {checks.alternatives(name, present)}"
        )
    if isinstance(found, Damaged):
        raise DamagedCheckpointError(found.problem)
    return evolve(found, name=name)  # a copy is read from where it is now


def ranking_state(facts: Facts) -> TrainState:
    """The state that says what the run's bests are, and which checkpoints it keeps."""
    try:
        latest = _latest(facts)
    except CheckpointError:
        newest = next(facts.own(), None)
        if newest and facts.tail.final:
            return facts.tail.final
        if newest is None or facts.tail.removing is None:
            raise
        latest = newest
    if facts.tail.removing is not None and facts.tail.final:
        return facts.tail.final
    forked = facts.forked(latest.bookmarks, latest.state)
    return advance(latest.state, forked) if forked else latest.state


def best_score(facts: Facts, monitor: Monitor | str | None) -> tuple[str, Score]:
    """The monitor's name, and its best."""
    state = ranking_state(facts)
    ranked = [name for name in state.best if state.best_saved(name)]
    if not ranked:
        raise CheckpointError(
            "this run kept no best checkpoint, which takes keep_top_k or restore_best and a "
            "finite score. Ask for which='latest'."
        )
    if monitor is None and len(ranked) > 1:
        names = ", ".join(sorted(ranked))
        raise ConfigError(f"this run ranks by {names}. Choose with monitor=, or with --monitor.")
    name = monitor.name if isinstance(monitor, Monitor) else monitor or ranked[0]
    if name not in ranked:
        raise ConfigError(
            f"this run does not rank by {name!r}. {checks.alternatives(name, ranked)}"
        )
    return name, state.best[name]


def best_checkpoint(facts: Facts, monitor: str, score: Score) -> Manifest:
    """The one that has this score, and never the next best."""
    what = f"the best {monitor}, of step {score.step},"
    if score.checkpoint is None:
        raise CheckpointError(f"{what} has no checkpoint. Ask for another by its step or name.")
    if facts.checkpoints.get(score.checkpoint) is None:
        raise CheckpointError(
            f"{what} is in {score.checkpoint}, and {facts.where} no longer has it. {_OR_BY_NAME}"
        )
    found = _named(facts, score.checkpoint)
    if found.state.best.get(monitor) != score and score not in found.state.top_k.get(monitor, ()):
        raise CheckpointError(
            f"{facts.where}/{found.name} does not have the run's best score, so another "
            "checkpoint was put in its place. Restore it from a copy, or ask for one by name."
        )
    return found


def best_weights(facts: Facts, monitor: Monitor | str | None) -> str:
    """The name of the object that has the best score, or "" for the usual one."""
    name, score = best_score(facts, monitor)
    found = best_checkpoint(facts, name, score)
    if (scored := scored_weights(found, name)) is None:
        weights = [key for key, layout in found.objects.items() if layout["weights"]]
        raise ConfigError(
            f"{found.name} has the weights {weights}, and which of them had the best {name} cannot "
            "be told. Choose with name=, or with --name."
        )
    return scored


def scored_weights(manifest: Manifest, monitor: str) -> str | None:
    """The object whose weights gave the monitor its score, or None if that cannot be told.

    It is "" where the run has no copy or average of its model to mistake it for.
    """
    scored = manifest.bookmarks.get("scored")
    if scored is None:
        has_average = any(_is_average(each) for each in manifest.objects.values())
        return None if has_average else ""
    # A monitor that is a function may have read any of the metrics.
    names = {scored[monitor]} if monitor in scored else set(scored.values())
    return names.pop() if len(names) == 1 else None if names else ""


def _is_average(layout: Mapping[str, Any]) -> bool:
    """For a checkpoint that does not say what was scored."""
    values = layout["values"] if isinstance(layout["values"], dict) else {}
    return bool(dict(values.get("dict") or values.get("ordered") or {}).get("functrain.updates"))


def check_restorable(effect: Restore, kind: Kind, where: str) -> None:
    if kind == "weights" and not effect.weights_only:
        raise CheckpointError(
            f"{where} has weights only, so the optimizer cannot be rolled back to it. "
            "Use Restore(..., weights_only=True)."
        )
