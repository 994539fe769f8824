"""Finding a run's state and checkpoints without a runner, a lock or torch."""

import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from attrs import evolve

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.survey import Survey, scores_in
from functrain.core import checks
from functrain.core.events import CheckpointsRemoved
from functrain.core.monitor import Monitor
from functrain.core.reducer import advance
from functrain.core.state import Score, TrainState, step_of
from functrain.errors import CheckpointError, ConfigError, DamagedCheckpointError
from functrain.storage.local import Location

_NONE_AT_ALL = "It has none at all. If its runner had storage=, give that path or URL."


def read_state(folder: Location, *, storage_options: Mapping[str, Any] | None = None) -> TrainState:
    """The state in the newest checkpoint of the run in `folder`.

    That may be a storage's URL, for which fsspec is given `storage_options`.
    """
    return find(Catalog(folder, storage_options), "latest", None).state


def at_step(survey: Survey, step: int, *, resumable: bool = False) -> Manifest:
    """The run's first checkpoint of this step. A second may have a stage's restored weights."""

    def serves(each: Manifest) -> bool:
        is_own = survey.lineage.leads_through(each.bookmarks)
        return is_own and (each.kind == "resumable" or not resumable)

    if found := next(filter(serves, reversed(survey.at(step))), None):
        return found
    if damaged := [text for name, text in survey.unreadable.items() if step_of(name) == step]:
        raise DamagedCheckpointError(damaged[0])
    steps = sorted({each.state.step for each in survey.everyones() if serves(each)})
    what = "checkpoint that can be resumed" if resumable else "checkpoint"
    only_weights = " That step has weights only, which load_weights takes." * bool(survey.at(step))
    raise CheckpointError(
        f"{survey.catalog.describe()} has no {what} at step {step}. "
        + (f"It has one at: {', '.join(map(str, steps))}." if steps else _NONE_AT_ALL)
        + only_weights * resumable
    )


def last_steps(catalog: Catalog, count: int) -> list[int]:
    """The last `count` steps that have a checkpoint of the run's."""
    steps = sorted({each.state.step for each in Survey(catalog).own()})
    if len(steps) < count:
        raise CheckpointError(
            f"{catalog.describe()} has checkpoints of {checks.counted(len(steps), 'step')}, and "
            f"not of {count}: {steps}. keep_latest(trigger, n={count}) keeps that many."
        )
    return steps[-count:]


def find(catalog: Catalog, which: str | int, monitor: Monitor | str | None) -> Manifest:
    """The manifest of the "best" or "latest" checkpoint, or of the one with this name or step."""
    if isinstance(which, Integral):
        return at_step(Survey(catalog), checks.whole("a step", which, minimum=0))
    if not isinstance(which, str) or not which:
        raise ConfigError(f'which must be "best", "latest", a step or a name, got {which!r:.80}')
    if which not in ("best", "latest"):
        return _named(catalog, which)
    survey = Survey(catalog)
    latest = next(survey.own(), None)
    if latest is None and survey.unreadable:
        raise DamagedCheckpointError("; ".join(survey.unreadable.values()))
    if latest is None:
        raise CheckpointError(
            f"there is no checkpoint in {catalog.describe()}. Give the folder that the Runner "
            "was given, or its storage= URL if it had one."
        )
    for problem in survey.unreadable.values():
        warnings.warn(f"ignoring a damaged checkpoint: {problem}", stacklevel=3)
    newest = next(survey.everyones())
    if newest.kind == "resumable" and newest.state.step > latest.state.step:
        message = f"ignoring {catalog.describe(newest.name)}, which is not known to be this run's"
        warnings.warn(f"{message}. To have it, ask for it by name.", stacklevel=3)
    if which == "latest":
        return latest
    gone = CheckpointsRemoved(latest.state.checkpoints.difference(survey.names))
    score = _best(advance(latest.state, gone), monitor)
    best = _named(catalog, str(score.checkpoint))
    if score not in scores_in(best.state):
        raise CheckpointError(
            f"{catalog.describe(best.name)} does not have the run's best score, so another "
            "checkpoint was put in its place. Restore it from a copy, or ask for one by name."
        )
    return best


def _named(catalog: Catalog, name: str) -> Manifest:
    if name not in (names := catalog.names()):
        raise CheckpointError(
            f"no checkpoint {name!r} in {catalog.describe()}. {checks.alternatives(name, names)}"
        )
    return evolve(catalog.manifest(name), name=name)  # a copy is read from where it is now


def _best(state: TrainState, monitor: Monitor | str | None) -> Score:
    saved = {name: score for name in state.best if (score := state.best_saved(name))}
    if not saved:
        raise CheckpointError(
            "this run kept no best checkpoint, which takes keep_top_k or restore_best and a "
            "finite score, or it is gone. Ask for which='latest'."
        )
    if monitor is None and len(saved) > 1:
        names = ", ".join(sorted(saved))
        raise ConfigError(f"this run ranks by {names}. Choose with monitor=, or with --monitor.")
    name = monitor.name if isinstance(monitor, Monitor) else monitor or next(iter(saved))
    if name not in saved:
        raise ConfigError(f"this run does not rank by {name!r}. {checks.alternatives(name, saved)}")
    if saved[name] != state.best[name]:
        lost = f"the best {name}, of step {state.best[name].step}, has no checkpoint"
        warnings.warn(f"{lost}: using that of step {saved[name].step}", stacklevel=4)
    return saved[name]
