"""Finding a run's state and checkpoints without a runner, a lock or torch."""

import warnings
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.storage import Location
from functrain.checkpoint.survey import Survey, scores_in
from functrain.core import checks
from functrain.core.events import CheckpointsRemoved
from functrain.core.monitor import Monitor
from functrain.core.reducer import advance
from functrain.core.state import Score, TrainState
from functrain.errors import CheckpointError, ConfigError, DamagedCheckpointError


def read_state(folder: Location, *, storage_options: Mapping[str, Any] | None = None) -> TrainState:
    """The state in the newest checkpoint of the run at this path or URL."""
    return find(Catalog(folder, storage_options), "latest", None).state


def find(catalog: Catalog, which: str, monitor: Monitor | str | None) -> Manifest:
    """The manifest of the "best" or "latest" checkpoint, or of the one with this name."""
    checks.text("which", which)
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
        raise ConfigError(f"this run ranks by {', '.join(sorted(saved))}. Choose with monitor=.")
    name = monitor.name if isinstance(monitor, Monitor) else monitor or next(iter(saved))
    if name not in saved:
        raise ConfigError(f"this run does not rank by {name!r}. {checks.alternatives(name, saved)}")
    if saved[name] != state.best[name]:
        lost = f"the best {name}, of step {state.best[name].step}, has no checkpoint"
        warnings.warn(f"{lost}: using that of step {saved[name].step}", stacklevel=4)
    return saved[name]
