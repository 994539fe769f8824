"""What must be true of the objects for a save to be worth making, checked as early as can be."""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functrain.core.serialize import nests_too_deeply
from functrain.distributed.dtensor import local
from functrain.errors import CheckpointError
from functrain.serialization import tree
from functrain.serialization.handlers import handler_for, handlers_for
from functrain.serialization.layout import LARGEST_MANIFEST
from functrain.serialization.objects import Cursor
from functrain.serialization.safetensors import PAIRS
from functrain.tensors.memory import memory_of
from functrain.tensors.subclasses import plain_parts
from functrain.tensors.torch_private import sparse_values

_NAN, _HIGH, _LOW = "nan", "inf", "-inf"


class _Weight(NamedTuple):
    """`role` is "trained", "fixed" for a module's other tensors, or "unknown" outside modules."""

    owner: str
    key: str
    role: str
    tensor: Tensor


class Validation:
    """`own` are the objects that functrain saves, and `hosted` those that a host saves.
    `saves_more` says that a host or an exporter adds files, which may be the weights.

    The run calls each method on every rank, and raises on all if one does. None may make a
    collective.
    """

    def __init__(
        self, own: Mapping[str, Any], hosted: Mapping[str, Any], *, saves_more: bool = False
    ) -> None:
        self._own = own
        weights = [each for each in handlers_for({**hosted, **own}).values() if each.holds_weights]
        # Modules come first, so that what an average shares with one is judged as its own.
        self._weights = sorted(weights, key=lambda each: each.module is None)
        self._has_weights = bool(self._weights or hosted or saves_more)
        self._has_started = False
        # What each tensor held before any training: a mask's infinity, or an observer's.
        self._excused: dict[tuple[str, str], set[str]] = defaultdict(set)

    def check_savable(self) -> None:
        """Before anything is loaded, and after the first step, which may create state."""
        for name, value in self._own.items():
            if hasattr(value, "consolidate_state_dict"):
                raise CheckpointError(
                    f"{name!r} is a ZeRO optimizer ({type(value).__name__}), which has no state "
                    "dict of its own on each rank. Use a plain optimizer under FSDP2's "
                    "fully_shard, which shards its state too."
                )
            if not (handler := handler_for(name, value)).is_lazy():
                state, is_built = handler.read(), not handler.loads_in_place
                _check_limits(name, tree.split(state, repr(name), rebuildable=is_built)[0])
            elif self._has_started:
                raise CheckpointError(
                    f"{name!r} still has lazy parameters after a step, and cannot be saved until "
                    "they have values. Run one batch through all its layers."
                )
        # An observer may be reset to how it was built, and the first batch may build a mask.
        if self._has_started:
            self._excuse({"unknown": {_LOW}})
        else:
            self._excuse({"fixed": {_HIGH}})

    def note_start(self) -> None:
        """The objects are as training will find them, after any resume."""
        self._has_started = True
        anything = {_NAN, _HIGH, _LOW}
        self._excuse({"trained": {_HIGH, _LOW}, "fixed": anything, "unknown": anything})

    def _excuse(self, by_role: Mapping[str, set[str]]) -> None:
        for weight, found in _not_finite(list(self._tensors(by_role))):
            self._excused[weight.owner, weight.key] |= found & by_role[weight.role]

    def ruin(self, step: int) -> str | None:
        """A loss is from before its update, so a NaN gradient can pass every guard unseen."""
        distinct: dict[Any, _Weight] = {}
        for weight in self._tensors():
            distinct.setdefault(memory_of(weight.tensor), weight)
        for weight, found in _not_finite(list(distinct.values())):
            masks = {_LOW} if weight.role == "fixed" else set()  # which may be built at any time
            if found - masks - self._excused[weight.owner, weight.key]:
                return f"{weight.key!r} of {weight.owner!r} held NaN or infinity at step {step}"
        return None

    def check_has_weights(self) -> None:
        """Before the weights alone are saved or restored."""
        if self._has_weights:
            return
        names = [name for name in self._own if name != Cursor.KEY]
        problem = (
            f"a policy keeps or restores the weights, and none of the objects {names} "
            "counts as weights. Pass a Module, or call the object 'model', or give it the "
            "attribute holds_weights = True."
        )
        for name, value in self._own.items():
            tensors = tree.split(handler_for(name, value).read(), repr(name))[1].values()
            if any(tensor.is_floating_point() for tensor in tensors):
                raise CheckpointError(problem)
        # Nothing here could be weights, so the run may want no more than its table of scores.
        self._has_weights = True
        warnings.warn(problem, stacklevel=2)

    def _tensors(
        self, roles: Container[str] = ("trained", "fixed", "unknown")
    ) -> Iterator[_Weight]:
        for handler in self._weights:
            for key, role, tensor in handler.weights():
                if role not in roles or nn.parameter.is_lazy(tensor):
                    continue
                for part in plain_parts(local(tensor)):
                    values = (sparse_values(part) if part.is_sparse else part).detach()
                    if _has_floats(values):
                        yield _Weight(handler.name, key, role, values)


def _check_limits(name: str, skeleton: Any) -> None:
    as_in_a_manifest = {"objects": {name: {"values": skeleton}}}
    if nests_too_deeply(as_in_a_manifest) or len(json.dumps(skeleton)) > LARGEST_MANIFEST:
        raise CheckpointError(
            f"cannot save {name!r}: its state_dict nests too deeply for a manifest, or has over "
            f"{LARGEST_MANIFEST >> 20} MiB of plain values. Flatten it, and keep bulky values "
            "in tensors."
        )


def _has_floats(tensor: Tensor) -> bool:
    if tensor.dtype == PAIRS:  # It has neither NaN nor infinity, and no arithmetic.
        return False
    is_dense = tensor.layout == torch.strided and not tensor.is_meta
    return is_dense and (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0


def _not_finite(weights: list[_Weight]) -> Iterator[tuple[_Weight, set[str]]]:
    """A sum is the quickest look at every value. All are queued before a device is waited for."""
    sums = [_summable(weight.tensor).sum() for weight in weights]
    for weight, total in zip(weights, sums, strict=True):
        if not math.isfinite(total.item()):
            values = _summable(weight.tensor)
            tests = {_NAN: values.isnan, _HIGH: values.isposinf, _LOW: values.isneginf}
            yield weight, {kind for kind, test in tests.items() if test().any()}


def _summable(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.bfloat16() if tensor.itemsize == 1 else tensor
