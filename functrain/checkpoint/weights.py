"""Getting weights out of a run, without a runner."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from functrain import files
from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.facts import Facts
from functrain.checkpoint.lookup import best_weights, look_up
from functrain.checkpoint.manifest import Manifest
from functrain.core import checks
from functrain.core.monitor import Monitor
from functrain.core.state import TrainState
from functrain.errors import CheckpointError, ConfigError
from functrain.serialization import safetensors
from functrain.serialization.devices import Devices
from functrain.serialization.layout import (
    BASE,
    ObjectLayout,
    entries,
    files_of,
    layout_for,
    saved_keys,
    tensor_keys,
    variants,
)
from functrain.serialization.loading import load_objects
from functrain.serialization.objects import check_objects, devices_of_weights
from functrain.serialization.reshard import (
    Seat,
    has_rivals,
    joined,
    keys_of,
)
from functrain.serialization.stored import CheckpointFiles, MeanFiles
from functrain.serialization.trainable import Trainable
from functrain.storage.base import Location

Source = tuple[Manifest, ObjectLayout]


def load_weights(
    folder: Location,
    model: Any,
    which: str | int | Sequence[str | int] = "best",
    *,
    monitor: Monitor | str | None = None,
    name: str | None = None,
    rank: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> TrainState:
    """Verify a checkpoint's weights, load them into `model`, and return its state.

    `folder` is the run's folder, or its storage with any `storage_options`. `which` is "best",
    "latest", a step or a checkpoint's name. A list of those gives their mean, with the latest one's
    state and counters. `monitor` chooses between several bests, and `name` is the key that the
    weights had in the runner's objects. By default that is "model", but for the best it is what was
    scored, such as an average.

    If they do not fit, `model` is left as it was. A run that saved `ft.trainable(model)` needs the
    whole model here, with the base that it was trained on.

    A pipeline's stages load into the whole model, or each into its own. Where ranks had different
    parameters under one name, each gets its own if there are as many ranks now, and otherwise
    `rank` must say whose to take.
    """
    catalog = Catalog(folder, storage_options)
    model = check_objects({"model": model})["model"]
    sources = _all_verified(catalog, which, monitor, name, rank, model)
    manifest, layout = sources[-1]
    if isinstance(model, nn.Module) and BASE in entries(layout):
        model = Trainable(model, remembers=False)
    name = (
        "model" if layout["weights"] or not name else name
    )  # a companion need not have the saved shapes
    files = _mean_of(catalog, sources)
    files.devices = Devices.of({"model": layout}, devices_of_weights({"model": model}))
    load_objects(files, {name: layout}, {name: model}, Seat())
    return manifest.state


def export_weights(
    folder: Location,
    path: Location,
    which: str | int | Sequence[str | int] = "best",
    *,
    monitor: Monitor | str | None = None,
    name: str | None = None,
    rank: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> TrainState:
    """Write the weights that `load_weights` would load as one safetensors file, joining shards.

    `path` is the file to write. `folder`, `which`, `monitor`, `name`, `rank` and `storage_options`
    choose the weights, as they do there. Of `ft.trainable(model)` it has what was stored, without
    the base, under the model's own keys.
    """
    target = Path(path).expanduser()
    if (target.parent / "manifest.json").exists() and target.parent.name.startswith("step-"):
        raise ConfigError(
            f"{target} is inside a checkpoint, which must not change. Choose another."
        )
    catalog = Catalog(folder, storage_options)
    sources = _all_verified(catalog, which, monitor, name, rank, None)
    manifest, layout = sources[-1]
    with _mean_of(catalog, sources) as mean:
        tensors = {key: stored.new() for key, stored in mean.tensors(layout).items()}
    try:
        with files.replacing(target, writer=f".{os.getpid()}") as file:
            file.writelines(safetensors.blocks(tensors))
    except OSError as error:
        raise CheckpointError(f"cannot write {target}: {error}") from error
    return manifest.state


def _mean_of(catalog: Catalog, sources: Sequence[Source]) -> MeanFiles:
    return MeanFiles(
        [
            (CheckpointFiles(catalog.describe(each.name), catalog.local_copies(each.name)), layout)
            for each, layout in sources
        ]
    )


def _all_verified(
    catalog: Catalog,
    which: Any,
    monitor: Monitor | str | None,
    name: str | None,
    rank: int | None,
    model: Any,
) -> list[Source]:
    """Oldest first, so that the order in which they were given changes no bit."""
    is_list = isinstance(which, Iterable) and not isinstance(which, str)
    wanted = list(which) if is_list else [which]
    return catalog.decide(
        lambda facts: _look_up(catalog, facts, wanted, monitor, name, rank, model)
    )


def _look_up(
    catalog: Catalog,
    facts: Facts,
    wanted: list[Any],
    monitor: Monitor | str | None,
    name: str | None,
    rank: int | None,
    model: Any,
) -> list[Source]:
    manifests = [look_up(facts, each, monitor) for each in wanted]
    if len({each.name for each in manifests}) < max(len(manifests), 1):
        names = [each.name for each in manifests]
        raise ConfigError(f"a mean needs one or more checkpoints, each once, and got {names}")
    if name is None and wanted == ["best"]:
        name = best_weights(facts, monitor)
    manifests.sort(key=lambda each: (each.state.step, each.sequence))
    return [_verified(catalog, each, name or "model", rank, model) for each in manifests]


def _verified(
    catalog: Catalog, manifest: Manifest, name: str, rank: int | None, model: Any
) -> Source:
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
    layout = _chosen(manifest, name, rank, model, catalog.describe(manifest.name))
    if "rest" in layout:
        rest = _chosen(manifest, layout["rest"], rank, model, catalog.describe(manifest.name))
        layout = _laid_over(layout, rest)
    catalog.verify(manifest, files_of(layout))
    return manifest, layout


def _chosen(
    manifest: Manifest, name: str, rank: int | None, model: Any, where: str
) -> ObjectLayout:
    """One rank's weights, those of the stage that `model` is, or all of them joined."""
    layout = manifest.objects[name]
    if rank is not None:
        if checks.whole("rank", rank, minimum=0) >= manifest.ranks:
            raise ConfigError(f"rank must be below {manifest.ranks}, as so many saved {where}")
        own = layout_for(layout, rank)
        return own | {"tensors": {key: own["tensors"][key] for key in tensor_keys(own["values"])}}
    elsewhere: set[str] = set()
    if model is not None and "ranks" in layout:
        stages, keys = [saved_keys(each) for each in variants(layout).values()], set(keys_of(model))
        if keys in stages:
            elsewhere = set().union(*stages) - keys
        is_as_many = dist.is_initialized() and dist.get_world_size() == manifest.ranks
        rank = dist.get_rank() if is_as_many and has_rivals(layout) else None
    return joined(layout, model, rank, elsewhere, where)


def _laid_over(top: ObjectLayout, rest: ObjectLayout) -> dict[str, Any]:
    """An average's layout, with the frozen weights that it left to the model's."""
    below = {key: {"file": rest["file"]} | each for key, each in rest["tensors"].items()}
    values = {"dict": entries(rest) | entries(top)}
    return {**top, "tensors": below | top["tensors"], "values": values}
