"""What is shared within a state: one container under two names, or a buffer and a slice of it.

A file has each on its own, so that after a load a write to one would no longer reach the other.
A path has the position in each container on the way to a value.
"""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from functrain.serialization.devices import HOST
from functrain.serialization.tree import like

Path = tuple[int, ...]
#: "same" has pairs of a path and an earlier one. "views" has groups of `[path, offset, strides]`.
Sharing = Mapping[str, list[Any]]

_CONTAINERS = (dict, list, deque, tuple)
_EDITABLE = (dict, list, deque, set, torch.Tensor, np.ndarray)


class _Extent(NamedTuple):
    """Where an array lies, in bytes. With a negative stride, its first value is not at `low`."""

    device: str
    low: int
    high: int
    first: int
    strides: list[int]


def find_sharing(state: Any) -> Sharing:
    firsts: dict[int, tuple[Path, Any]] = {}
    same: list[Any] = []

    def visit(value: Any, path: Path) -> None:
        if isinstance(value, _EDITABLE):
            if id(value) in firsts:
                same.append([[*path], [*firsts[id(value)][0]]])
                return
            firsts[id(value)] = path, value
        for position, (_, each) in enumerate(_items(value)):
            if isinstance(each, (tuple, *_EDITABLE)):
                visit(each, (*path, position))

    visit(state, ())
    found = {"same": same, "views": [*_overlapping(firsts.values())]}
    return {name: each for name, each in found.items() if each}


def with_sharing(state: Any, sharing: Sharing, fixed: Collection[int] = ()) -> Any:
    """It edits `state`'s containers. Values with the `fixed` ids stay, and others join them."""
    if not sharing:
        return state
    values, new = dict(_walk(state, ())), dict[Path, Any]()
    twins: dict[Path, list[Path]] = {}
    for path, first in sharing.get("same", ()):
        twins.setdefault(tuple(first), []).append(tuple(path))
    for first, others in twins.items():
        if staying := [each for each in (first, *others) if id(values[each]) in fixed]:
            new[first] = values[first] = values[staying[0]]
    for group in sharing.get("views", ()):
        members = [(values[tuple(path)], offset, strides) for path, offset, strides in group]
        new |= zip((tuple(each[0]) for each in group), _as_views(members, fixed), strict=True)
    firsts = {path: first for first, others in twins.items() for path in others}

    def rebuilt(value: Any, path: Path) -> Any:
        if path in firsts:
            return value if id(value) in fixed else new[firsts[path]]
        value = new.get(path, value)
        parts = [(key, old, rebuilt(old, (*path, n))) for n, (key, old) in enumerate(_items(value))]
        changed = [(key, each) for key, old, each in parts if each is not old]
        if changed and isinstance(value, tuple):
            value, changed = like(value, (each for _, _, each in parts)), []
        for key, each in changed:
            value[key] = each
        if path in twins:
            new[path] = value
        return value

    return rebuilt(state, ())


def _items(value: Any) -> Any:
    if not isinstance(value, _CONTAINERS):
        return ()
    return value.items() if isinstance(value, dict) else enumerate(value)


def _walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, _EDITABLE):
        yield path, value
    for position, (_, each) in enumerate(_items(value)):
        yield from _walk(each, (*path, position))


def _extent(value: Any) -> _Extent | None:
    if type(value) is np.ndarray and value.size and value.dtype.isnative:
        device, first, strides = "cpu", value.ctypes.data, [*value.strides]
    elif type(value) in (torch.Tensor, torch.nn.Parameter) and _is_plain(value):
        device, first = str(value.device), value.data_ptr()
        strides = [each * value.itemsize for each in value.stride()]
    else:
        return None
    low, high = _bounds(value, strides)
    return _Extent(device, first + low, first + high, first, strides)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_dense and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())


def _bounds(array: Any, strides: list[int]) -> tuple[int, int]:
    """How far its bytes reach on either side of its first value."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    return sum(min(e, 0) for e in reaches), sum(max(e, 0) for e in reaches) + array.itemsize


def _overlapping(values: Collection[tuple[Path, Any]]) -> Iterator[list[Any]]:
    found = [(extent, path, each) for path, each in values if (extent := _extent(each))]
    groups: list[list[tuple[_Extent, Path, Any]]] = []
    end = ("", 0)
    for member in sorted(found, key=lambda each: each[:2]):
        if (member[0].device, member[0].low) >= end:
            groups.append([])
        groups[-1].append(member)
        end = max(end, (member[0].device, member[0].high))
    for group in (each for each in groups if len(each) > 1):
        forms = {(str(extent), each.dtype, each.shape) for extent, _, each in group}
        # A layout has the ties between tensors that are alike in every way.
        if len(forms) > 1 or isinstance(group[0][2], np.ndarray):
            low = group[0][0].low - group[0][0].low % max(each.itemsize for _, _, each in group)
            yield [[[*path], extent.first - low, extent.strides] for extent, path, _ in group]


def _as_views(members: list[tuple[Any, int, list[int]]], fixed: Collection[int]) -> list[Any]:
    """Arrays with these values, offsets and strides in one block of memory."""
    arrays = [each for each, _, _ in members]
    devices = {each.device if isinstance(each, torch.Tensor) else HOST for each in arrays}
    size = max(offset + _bounds(each, strides)[1] for each, offset, strides in members)
    if len(devices) > 1:
        raise ValueError("some of its tensors shared memory, and are now on different devices")
    if staying := [member for member in members if id(member[0]) in fixed]:
        wholes = (
            each
            for each, offset, strides in staying
            if (offset, each.nbytes) == (0, size)
            if (extent := _extent(each)) and extent.strides == strides
        )
        if len(staying) == len(members) or (whole := next(wholes, None)) is None:
            return arrays
        block = torch.as_tensor(whole).detach().as_strided([size // whole.itemsize], [1])
    else:
        block = torch.empty(size, dtype=torch.uint8, device=devices.pop())
    memory = block.view(torch.uint8)
    return [each[0] if id(each[0]) in fixed else _view(memory, *each) for each in members]


def _view(memory: torch.Tensor, array: Any, offset: int, strides: list[int]) -> Any:
    if isinstance(array, np.ndarray):
        other = np.ndarray(array.shape, array.dtype, memory.numpy(), offset, strides)
        other[...] = array
        return other
    typed = memory[offset : offset + _bounds(array, strides)[1]].view(array.dtype)
    view = typed.as_strided(array.shape, [each // array.itemsize for each in strides])
    once = tuple(slice(None if stride else 1) for stride in strides)  # or torch refuses to write
    view[once].copy_(array[once])
    return view
