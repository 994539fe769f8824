"""Finding a run's state and checkpoints without a runner, a lock or torch."""

import warnings
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.storage import Location
from functrain.core import checks
from functrain.core.monitor import Monitor
from functrain.core.state import TrainState
from functrain.errors import CheckpointError, ConfigError, DamagedCheckpointError


def read_state(folder: Location, *, storage_options: Mapping[str, Any] | None = None) -> TrainState:
    """The state in the newest checkpoint of the run at this path or URL."""
    return find(Catalog(folder, storage_options), "latest", None).state


def find(catalog: Catalog, which: str, monitor: Monitor | str | None) -> Manifest:
    """The manifest of the "best" or "latest" checkpoint, or of the one with this name."""
    checks.text("which", which)
    if which not in ("best", "latest"):
        return _named(catalog, which)
    listing = catalog.scan()
    usable = [manifest for manifest in listing.manifests if manifest.kind != "dump"]
    if not usable and listing.unreadable:
        raise DamagedCheckpointError("; ".join(listing.unreadable.values()))
    if not usable:
        raise CheckpointError(
            f"there is no checkpoint in {catalog.describe()}. Give the folder that the Runner "
            "was given, or its storage= URL if it had one."
        )
    for problem in listing.unreadable.values():
        warnings.warn(f"ignoring a damaged checkpoint: {problem}", stacklevel=3)
    return usable[-1] if which == "latest" else _named(catalog, _best(usable[-1].state, monitor))


def _named(catalog: Catalog, name: str) -> Manifest:
    if name not in (names := catalog.names()):
        raise CheckpointError(
            f"no checkpoint {name!r} in {catalog.describe()}. {checks.alternatives(name, names)}"
        )
    return evolve(catalog.manifest(name), name=name)  # a copy is read from where it is now


def _best(state: TrainState, monitor: Monitor | str | None) -> str:
    saved = {name: score for name in state.best if (score := state.best_saved(name))}
    if not saved:
        raise CheckpointError(
            "this run kept no best checkpoint, which takes keep_top_k or restore_best and a "
            "finite score. Ask for which='latest'."
        )
    if monitor is None and len(saved) > 1:
        raise ConfigError(f"this run ranks by {', '.join(sorted(saved))}. Choose with monitor=.")
    name = monitor.name if isinstance(monitor, Monitor) else monitor or next(iter(saved))
    if name not in saved:
        raise ConfigError(f"this run does not rank by {name!r}. {checks.alternatives(name, saved)}")
    if saved[name] != state.best[name]:
        lost = f"the best {name}, of step {state.best[name].step}, has no checkpoint"
        warnings.warn(f"{lost}: using that of step {saved[name].step}", stacklevel=4)
    return str(saved[name].checkpoint)
