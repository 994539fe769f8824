"""Reading a verified checkpoint's tensors, and putting them into objects."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open

from functrain.checkpoint import objects as stateful
from functrain.checkpoint import tree
from functrain.checkpoint.catalog import FOLDER, Catalog, cannot_read
from functrain.checkpoint.manifest import Manifest, layout_for
from functrain.checkpoint.tensor_file import DTYPES
from functrain.distributed.sharding import is_sharded
from functrain.errors import CheckpointError


def load_objects(
    catalog: Catalog, manifest: Manifest, objects: Mapping[str, Any], rank: int = 0
) -> None:
    """Load these objects. None is touched until all are known to fit."""
    where = catalog.describe(manifest.name)
    # Models are checked first, for the clearest message, and loaded last, in case another fails.
    names = sorted(objects, key=lambda name: not stateful.is_model(name, objects[name]))
    for name in names:
        layout = layout_for(manifest.objects[name], rank)
        stateful.check_fit(name, objects[name], layout, _outline(layout), where)
    for name in reversed(names):
        layout = layout_for(manifest.objects[name], rank)
        saved = read_state_dict(catalog, manifest, layout, _sharded_peers(objects[name]))
        try:
            stateful.write(objects[name], saved)
        except Exception as error:
            raise CheckpointError(f"{name!r} refused its state from {where}: {error}") from error


def _outline(layout: Mapping[str, Any]) -> Any:
    """The state dict with placeholders for its tensors."""
    return tree.join(layout["values"], lambda key: _empty(layout["tensors"][key], "meta"))


def _empty(described: Mapping[str, Any], device: str) -> torch.Tensor:
    return torch.empty(described["shape"], dtype=DTYPES[described["dtype"]], device=device)


def _sharded_peers(value: Any) -> dict[str, torch.Tensor]:
    """Live sharded tensors, under the path at or below which saved ones are sharded alike."""
    if stateful.is_optimizer(value):
        # A fresh optimizer has no state, so each entry follows its parameter.
        parameters = (each for group in stateful.parameters_of(value) for each in group)
        return {f"state.{index}": each for index, each in enumerate(parameters) if is_sharded(each)}
    return dict(_walk_sharded(stateful.read(value), ""))


def _walk_sharded(value: Any, path: str) -> list[tuple[str, torch.Tensor]]:
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        inner = (_walk_sharded(item, tree.child_path(path, key)) for key, item in value.items())
        return [found for each in inner for found in each]
    return [(path, value)] if is_sharded(value) else []


def read_state_dict(
    catalog: Catalog,
    manifest: Manifest,
    layout: Mapping[str, Any],
    peers: Mapping[str, torch.Tensor] | None = None,
) -> Any:
    """One object's state dict: on the CPU, or sharded like its peer where a tensor has one."""
    tensors = read_tensors(catalog, manifest, layout, peers or {})
    return tree.join(layout["values"], tensors.__getitem__)


def read_tensors(
    catalog: Catalog,
    manifest: Manifest,
    layout: Mapping[str, Any],
    peers: Mapping[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    chunks: dict[str, list[Any]] = {}
    with ExitStack() as stack:
        opened: dict[str, Any] = {}

        def read(file: str, key: str) -> Any:
            if file not in opened:
                copy = catalog.storage.local_copy(f"{FOLDER}/{manifest.name}/{file}")
                try:
                    opened[file] = stack.enter_context(safe_open(stack.enter_context(copy), "pt"))
                except OSError as error:
                    raise cannot_read(f"{catalog.describe(manifest.name)}/{file}", error) from error
            return opened[file].get_tensor(key)

        for key, described in layout["tensors"].items():
            shape, dtype = described["shape"], DTYPES[described["dtype"]]
            file = described.get("file", layout["file"])
            peer = peers.get(key, peers.get(key.rpartition(".")[0]))
            if peer is not None and list(peer.shape) == shape:
                tensors[key] = torch.empty_like(peer, dtype=dtype, requires_grad=False)
                entire = {"file": file, "key": key, "offset": [0] * len(shape)}
                chunks[key] = described.get("chunks", [entire | {"shape": shape}])
            elif "chunks" in described:
                tensors[key], chunks[key] = _empty(described, "cpu"), described["chunks"]
            else:
                # Cloned: the file is mapped, and an optimizer keeps the tensors it is given.
                tensors[key] = read(file, key).clone()
        if chunks:
            from functrain.checkpoint import sharded

            sharded.fill({key: tensors[key] for key in chunks}, chunks, read)
    return tensors
