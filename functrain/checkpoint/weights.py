"""Getting weights out of a run, without a runner."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import evolve
from torch import nn

from functrain.checkpoint import tensor_file
from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.loading import load_objects
from functrain.checkpoint.lookup import find
from functrain.checkpoint.manifest import Manifest, files_of
from functrain.checkpoint.objects import check_objects
from functrain.checkpoint.saved import Files
from functrain.checkpoint.storage import LocalStorage, Location
from functrain.checkpoint.trainable import BASE, Trainable
from functrain.core import checks
from functrain.core.monitor import Monitor
from functrain.core.state import TrainState
from functrain.errors import CheckpointError, ConfigError


def load_weights(
    folder: Location,
    model: Any,
    which: str = "best",
    *,
    monitor: Monitor | str | None = None,
    name: str = "model",
    storage_options: Mapping[str, Any] | None = None,
) -> TrainState:
    """Verify a checkpoint's weights, load them into `model`, and return its state.

    `which` is "best", "latest" or a checkpoint's name. `monitor` chooses between several bests,
    and `name` is the key that the weights had in the runner's objects. If they do not fit,
    `model` is left as it was. A run that saved `ft.trainable(model)` needs the whole model here,
    with the base that it was trained on.
    """
    catalog = Catalog(folder, storage_options)
    check_objects({"model": model})
    manifest, layout = _verified(catalog, which, monitor, name)
    if isinstance(model, nn.Module) and BASE in _entries(layout):
        model = Trainable(model, remembers=False)
    load_objects(catalog, evolve(manifest, objects={"model": layout}), {"model": model})
    return manifest.state


def export_weights(
    folder: Location,
    path: Location,
    which: str = "best",
    *,
    monitor: Monitor | str | None = None,
    name: str = "model",
    storage_options: Mapping[str, Any] | None = None,
) -> TrainState:
    """Write the weights that `load_weights` would load as one safetensors file, joining shards.

    Of `ft.trainable(model)` that is what it stored, without the base, under the model's own keys.
    """
    target = Path(path).expanduser()
    if (target.parent / "manifest.json").exists() and target.parent.name.startswith("step-"):
        raise ConfigError(
            f"{target} is inside a checkpoint, which must not change. Choose another."
        )
    catalog = Catalog(folder, storage_options)
    manifest, layout = _verified(catalog, which, monitor, name)
    with Files(catalog, manifest) as files:
        tensors = {key: stored.new() for key, stored in files.tensors(layout).items()}
    storage, partial = LocalStorage(target.parent), f".{target.name}.{os.getpid()}.partial"
    try:
        try:
            with storage.create(partial) as file:
                file.writelines(tensor_file.blocks(tensors))
            (target.parent / partial).replace(target)
        finally:
            storage.delete(partial)
    except OSError as error:
        raise CheckpointError(f"cannot write {target}: {error}") from error
    return manifest.state


def _verified(
    catalog: Catalog, which: str, monitor: Monitor | str | None, name: str
) -> tuple[Manifest, Mapping[str, Any]]:
    manifest = find(catalog, which, monitor)
    weights = [key for key, layout in manifest.objects.items() if layout["weights"]]
    if "run" in manifest.bookmarks and name not in manifest.objects:
        raise CheckpointError(
            f"{catalog.describe(manifest.name)} has the model in a host framework's own format. "
            f"Load it with that framework, or choose one of the extra objects {weights} with name=."
        )
    if name == "model" and len(weights) == 1:
        name = weights[0]
    if name not in manifest.objects:
        raise CheckpointError(
            f"no weights called {name!r} in {catalog.describe(manifest.name)}. "
            f"{checks.alternatives(name, weights)} Choose by its name in objects."
        )
    layout = manifest.objects[name]
    if "rest" in layout:
        layout = _laid_over(layout, manifest.objects[layout["rest"]])
    catalog.verify(manifest, files_of(layout))
    return manifest, layout


def _entries(layout: Mapping[str, Any]) -> dict[str, Any]:
    """The skeleton of each key in a module's state dict."""
    return layout["values"].get("dict", {}) if isinstance(layout["values"], dict) else {}


def _laid_over(top: Mapping[str, Any], rest: Mapping[str, Any]) -> dict[str, Any]:
    """An average's layout, with the frozen weights that it left to the model's."""
    below = {key: {"file": rest["file"]} | each for key, each in rest["tensors"].items()}
    values = {"dict": _entries(rest) | _entries(top)}
    return {**top, "tensors": below | top["tensors"], "values": values}
