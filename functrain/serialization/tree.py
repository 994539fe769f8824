"""Splits a state dict into flat tensors and a JSON skeleton, and joins them again. No pickle.

In a skeleton, None, numbers, strings and lists stand for themselves. Anything else is an object
with a single key that names its type, such as `{"tensor": "state.0.exp_avg"}`.
"""

import base64
import math
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from functrain.core.events import class_name, loaded_classes
from functrain.distributed.dtensor import is_sharded, local, why_not_a_block
from functrain.errors import CheckpointError
from functrain.serialization.safetensors import DTYPE_CODES, PAIRS, RESERVED_KEY
from functrain.tensors import subclasses
from functrain.tensors.memory import are_equal
from functrain.tensors.torch_private import sparse_indices, sparse_values

_COLLECTIONS: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict}
_AS_THEY_ARE = frozenset({type(None), bool, int, str})


def split(
    value: Any, owner: str, *, rebuildable: bool = False
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The skeleton, and the tensors under their dotted paths. `owner` is named in errors.

    `rebuildable` refuses a tensor subclass that could be loaded only into a live one of its kind.
    """
    splitter = _Splitter(owner, rebuildable)
    return splitter.encode(value, ""), splitter.tensors


class _Splitter:
    def __init__(self, owner: str, rebuildable: bool) -> None:
        self._owner, self._rebuildable = owner, rebuildable
        self.tensors: dict[str, torch.Tensor] = {}

    def encode(self, value: Any, path: str) -> Any:
        if type(value) in _AS_THEY_ARE:
            return value
        if type(value) is dict:
            return self._mapping(value, path, "items")
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value, path)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"float": repr(float(value))}
        if isinstance(value, Mapping):
            tags = (tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind))
            return self._mapping(value, path, next(tags, "items"))
        if isinstance(value, list):
            return self._items(value, path)
        if isinstance(value, deque):
            return {"deque": [self._items(value, path), value.maxlen]}
        if is_named(value):
            return {"named": [class_name(type(value)), [*value._fields], self._items(value, path)]}
        for tag, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {tag: self._items(value, path)}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        raise self._refusal(path, f"a {type(value).__name__}")

    def _items(self, items: Any, path: str) -> list[Any]:
        return [self.encode(item, child_path(path, index)) for index, item in enumerate(items)]

    def _mapping(self, mapping: Mapping[Any, Any], path: str, tag: str) -> Any:
        if tag == "items" and all(type(key) is str for key in mapping):
            return {
                "dict": {key: self.encode(v, child_path(path, key)) for key, v in mapping.items()}
            }
        pairs = mapping.items()
        return {
            tag: [[self.encode(k, path), self.encode(v, child_path(path, k))] for k, v in pairs]
        }

    def _array(self, array: Any, path: str) -> Any:
        if array.dtype.kind not in "biufc":
            raise self._refusal(path, f"a NumPy value of dtype {array.dtype}")
        native = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
        tag = "array" if isinstance(array, np.ndarray) else "scalar"
        return {tag: self._tensor(torch.from_numpy(native), path)}

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if type(tensor) is not torch.Tensor:
            self._check_subclass(tensor, path)
            if subclasses.is_wrapper(tensor):
                return self._wrapper(tensor, path)
        tensor = tensor.detach()
        if tensor.is_sparse:
            parts = {"indices": sparse_indices(tensor), "values": sparse_values(tensor)}
            details = {"size": list(tensor.shape), "is_coalesced": tensor.is_coalesced()}
            return {"sparse": self.encode(parts | details, path)}
        if tensor.dtype == torch.complex128:
            return {"complex": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        has_code = tensor.dtype in DTYPE_CODES and (tensor.dtype != PAIRS or tensor.ndim)
        if not has_code or tensor.layout != torch.strided or tensor.is_meta:
            found = f"a {tensor.dtype} tensor with layout {tensor.layout} on {tensor.device}"
            raise self._refusal(path, found)
        key = path
        while key in self.tensors or key in ("", RESERVED_KEY):
            key += "+"
        self.tensors[key] = tensor
        return {"tensor": key}

    def _check_subclass(self, tensor: torch.Tensor, path: str) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError(
                f"{self._owner} has the lazy parameter {path!r}, which has no values yet. "
                "Run one batch through the model before starting the runner."
            )
        if is_sharded(tensor) and subclasses.is_wrapper(inner := local(tensor.detach())):
            raise self._refusal(path, f"a sharded {type(inner).__name__}")
        if is_sharded(tensor) and (found := why_not_a_block(tensor)):
            raise self._refusal(path, found)

    def _wrapper(self, tensor: torch.Tensor, path: str) -> Any:
        if not hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided:
            raise self._refusal(path, f"a {type(tensor).__name__}, which cannot be taken apart,")
        parts, context = subclasses.take_apart(tensor)
        body = {"class": subclasses.class_name(type(tensor)), "dtype": tensor.dtype}
        body |= {"shape": list(tensor.shape), "stride": list(tensor.stride())}
        encoded = self.encode(body, path)["dict"] | {"parts": self.encode(parts, path)}
        with suppress(*(() if self._rebuildable else (CheckpointError,))):
            encoded["context"] = self.encode(context, child_path(path, "context"))
        return {"wrapper": {"dict": encoded}}

    def _refusal(self, path: str, found: str) -> CheckpointError:
        return CheckpointError(
            f"cannot save {self._owner}: its state_dict has {found} at {path!r}. Nothing is "
            "pickled, so it may hold only tensors, arrays, numbers, strings and plain containers."
        )


def is_named(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def like(sequence: Any, items: Iterable[Any]) -> Any:
    """A list, deque or tuple of the same kind, with these items."""
    if isinstance(sequence, deque):
        return deque(items, sequence.maxlen)
    if is_named(sequence):
        return tuple.__new__(type(sequence), items)
    return list(items) if isinstance(sequence, list) else tuple(items)


def _named(body: list[Any]) -> Any:
    """If the program has not loaded its class, a look-alike has the same fields."""
    name, fields, items = body
    kinds = (
        each
        for each in loaded_classes(tuple, name)
        if getattr(each, "_fields", None) == tuple(fields)
    )
    kind = next(kinds, None) or namedtuple("Record", fields, rename=True)
    return tuple.__new__(kind, items)


def child_path(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a state, which may hold anything else besides."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple | deque):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, child_path(path, key))


def is_same(one: Any, other: Any) -> bool:
    """Whether two states are equal."""
    if one is other:
        return True
    try:
        (ours, mine), (theirs, yours) = split(one, "it"), split(other, "it")
    except CheckpointError:
        return False
    return ours == theirs and all(are_equal(mine[key].cpu(), yours[key].cpu()) for key in mine)


def join(
    skeleton: Any,
    tensor: Callable[[str], torch.Tensor],
    defer: Callable[[str, Any], Any] | None = None,
) -> Any:
    """The value that was split, with `tensor(key)` for each tensor.

    `defer(tag, body)` makes a stand-in for each tensor that lies in dicts, lists and tuples alone.
    """
    if isinstance(skeleton, list):
        return [join(item, tensor, defer) for item in skeleton]
    if not isinstance(skeleton, dict):
        return skeleton
    ((tag, body),) = skeleton.items()
    if defer and tag in ("tensor", "wrapper"):
        return defer(tag, body)
    if tag == "tensor":
        return tensor(body)
    if tag == "dict":
        return {key: join(item, tensor, defer) for key, item in body.items()}
    if tag not in _BUILDERS:
        raise CheckpointError(f"this checkpoint has a value of the unknown type {tag!r}")
    is_plain = tag in ("items", "ordered", "tuple", "named")
    return _BUILDERS[tag](join(body, tensor, defer if is_plain else None))


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"this checkpoint names the unknown dtype {name!r}")
    return dtype


def _sparse(parts: Mapping[str, Any]) -> torch.Tensor:
    return torch.sparse_coo_tensor(**parts, check_invariants=True)


def wrapper(body: Mapping[str, Any]) -> torch.Tensor:
    """A tensor subclass from its parts. The file chooses only among classes that are loaded."""
    if "context" not in body or (kind := subclasses.loaded_class(body["class"])) is None:
        raise CheckpointError(
            f"this checkpoint has a {body['class']}, which cannot be built here. Import its "
            "package, and build the object as it was when saved"
        )
    shape, stride = torch.Size(body["shape"]), tuple(body["stride"])
    tensor: torch.Tensor = kind.__tensor_unflatten__(body["parts"], body["context"], shape, stride)
    return tensor


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "items": dict,
    "named": _named,
    "ordered": OrderedDict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "deque": lambda body: deque(*body),
    "float": float,
    "bytes": base64.b64decode,
    "dtype": _dtype,
    "device": torch.device,
    "array": lambda tensor: tensor.numpy(),
    "scalar": lambda tensor: tensor.numpy()[()],
    "complex": torch.view_as_complex,
    "sparse": _sparse,
    "wrapper": wrapper,
}
