"""How large the checkpoints of these objects will be, once they have trained."""

import json
import math
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from functrain.checkpoint.checkpointer import Export
from functrain.core.state import Kind, TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError
from functrain.serialization import snapshot, tree
from functrain.serialization.objects import Overlay
from functrain.tensors import rng
from functrain.tensors.param_groups import bare

# What a file's header and the manifest say of a tensor besides its name, and of a whole checkpoint.
_TENSOR_BYTES, _MANIFEST_BYTES, _STREAMS_BYTES = 150, 6000, 11000
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23)


def checkpoint_bytes(objects: Mapping[str, Any], kind: Kind, *, all_train: bool) -> int:
    """With `all_train`, each module's parameters that no optimizer trains yet are taken to join."""
    total = _MANIFEST_BYTES + _STREAMS_BYTES * Ranks.of().size * (kind != "weights")
    # A module's size needs no values, so it may be on the meta device.
    unbuilt = {
        n: m
        for n, m in objects.items()
        if isinstance(m, nn.Module) and any(p.is_meta for p in m.parameters())
    }
    tensors = (pair for each in unbuilt.values() for pair in tree.tensors_in(each.state_dict()))
    total += sum(_bytes(key, each.numel(), each.itemsize) for key, each in tensors)
    built = {name: each for name, each in objects.items() if name not in unbuilt}
    for name, part in snapshot.parts_of(built, kind, Ranks()).items():
        total += len(json.dumps([part.details, part.skeleton]))
        for key, each in part.tensors.items():
            is_widened = isinstance(objects[name], Overlay) and each.is_floating_point()
            total += _bytes(key, each.numel(), max(each.itemsize, 4 * is_widened))
    optimizers = [e for e in map(bare, objects.values()) if isinstance(e, torch.optim.Optimizer)]
    known = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    modules = nn.ModuleList(each for each in objects.values() if isinstance(each, nn.Module))
    others = [each for each in modules.parameters() if all_train and id(each) not in known]
    for optimizer in optimizers if kind != "weights" else ():
        for group in optimizer.param_groups:
            coming = [p for p in group["params"] if p.requires_grad or all_train]
            total += sum(_state_bytes(optimizer, group, [*coming, *others]))
            others = []
    for average in (each for each in objects.values() if isinstance(each, Overlay) and all_train):
        frozen = (each for each in average._model.parameters() if not each.requires_grad)
        total += sum(_bytes("", each.numel(), max(each.itemsize, 4)) for each in frozen)
    return total


def exported_bytes(export: Export) -> int:
    with tempfile.TemporaryDirectory() as folder, rng.shielded():
        export(Path(folder), TrainState())
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return sum(_bytes(each.name, each.stat().st_size, 1) for each in files)


def _bytes(key: str, numel: int, itemsize: int) -> int:
    return numel * itemsize + 2 * len(key) + _TENSOR_BYTES


def _state_bytes(optimizer: Any, group: Mapping[str, Any], parameters: list[Any]) -> Iterator[int]:
    """The state that is yet to be made. It is found by a step on a small stand-in of each kind."""
    found: dict[Any, Mapping[str, torch.Tensor]] = {}
    for each in (each for each in parameters if not optimizer.state.get(each)):
        if (kind := (each.ndim, each.dtype)) not in found:
            found[kind] = _state_after_a_step(optimizer, group, *kind)
        sizes = dict(zip(_PRIMES, each.shape, strict=False))
        for key, state in found[kind].items():
            is_alike = state.numel() == math.prod(sizes)
            numel = each.numel() if is_alike else math.prod(sizes.get(n, n) for n in state.shape)
            yield _bytes(key, numel, state.itemsize)


def _state_after_a_step(
    optimizer: Any, group: Mapping[str, Any], ndim: int, dtype: torch.dtype
) -> Mapping[str, torch.Tensor]:
    weight = nn.Parameter(torch.ones(_PRIMES[:ndim], dtype=dtype, device="cpu"))
    weight.grad = torch.ones_like(weight)
    twin = object.__new__(type(optimizer))
    # Without its hooks, and without a scheduler's wrapper, which would step the real one.
    vars(twin).update({k: type(v)() if "hooks" in k else v for k, v in vars(optimizer).items()})
    vars(twin).pop("step", None)
    settings = {k: v.item() if torch.is_tensor(v) and not v.ndim else v for k, v in group.items()}
    settings |= {key: False for key in ("fused", "capturable") if key in group}
    twin.param_groups, twin.state = [{**settings, "params": [weight]}], defaultdict(dict)
    try:
        with rng.shielded(), warnings.catch_warnings(action="ignore"):
            getattr(twin, "train", lambda: None)()  # as a schedule-free one needs
            twin.step()
    except Exception as error:
        raise ConfigError(
            f"cannot tell how much state {type(optimizer).__name__} will have: {error}. Take one "
            "step with it before you plan."
        ) from error
    return tree.split(twin.state[weight], "its state")[1]
