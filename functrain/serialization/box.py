"""`Box`: whatever else a loop carries from one step to the next."""

import copy
import sys
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum
from typing import Any, cast

import numpy as np
import optree
import torch

from functrain.core.events import class_name, loaded_classes
from functrain.core.values import record_fields
from functrain.serialization.plain_values import GENERATORS, generator_state, set_generator_state
from functrain.serialization.sharing import find_sharing, with_sharing
from functrain.serialization.tree import like

# It marks a dict that stands for something else, and says for what.
_KIND = "functrain.kind"
_MOST_NAMED = 100

Path = tuple[Any, ...]
# By its id, each value that has been converted and what came of it, so that one stays one.
Done = dict[int, tuple[Any, Any]]


class Box:
    """Holds a `value` for a runner's objects: a prefetched batch, an observation, or JAX's arrays.

    The value is any pytree, and may be replaced at each step. After a resume it has the types that
    it had. Nothing is pickled, so a class must have been imported, and one that is no dict, named
    tuple, dataclass or attrs record must be in the value that the box has at the start.

    >>> box, other = Box({"seen": (1, 2)}), Box()
    >>> other.load_state_dict(box.state_dict())
    >>> other.value
    {'seen': (1, 2)}
    """

    def __init__(self, value: Any = None) -> None:
        # Those of its first containers that have not been replaced, by their places at the start.
        self._value, self._kept = value, dict(enumerate(_editables(value)))

    @property
    def value(self) -> Any:
        """What it holds."""
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value = value
        self._let_go()

    def _let_go(self) -> None:
        if self._kept:
            present = {(path, id(each)) for path, each in _editables(self._value)}
            self._kept = {n: e for n, e in self._kept.items() if (e[0], id(e[1])) in present}

    def state_dict(self) -> dict[str, Any]:
        """The value, as tensors and plain containers."""
        self._let_go()
        return {"value": _packed(self.value, {}), "kept": list(self._kept)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the value of `state`. What the loop had changed in place is filled in place."""
        kept = dict(self._kept[n] for n in state.get("kept", ()) if n in self._kept)
        loaded = _unpacked(state["value"], self.value, {})
        sharing = find_sharing(loaded)
        self.value = with_sharing(_into(kept, (), loaded), sharing, set(map(id, kept.values())))


def _editables(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """What a loop may also hold under a name of its own. A long list's items are only data."""
    if isinstance(value, dict | list | deque | torch.Tensor | np.ndarray):
        yield path, value
    for key, each in _named_parts(value):
        yield from _editables(each, (*path, key))


def _named_parts(value: Any) -> list[tuple[Any, Any]]:
    if not isinstance(value, dict | list | tuple) or len(value) > _MOST_NAMED:
        return []
    return list(value.items() if isinstance(value, dict) else enumerate(value))


def _into(kept: Mapping[Path, Any], path: Path, loaded: Any) -> Any:
    """`loaded`, in those of the box's first containers that the run had never replaced."""
    parts = {key: _into(kept, (*path, key), each) for key, each in _named_parts(loaded)}
    if isinstance(loaded, tuple):
        is_same = all(each is loaded[key] for key, each in parts.items())
        return loaded if is_same else like(loaded, parts.values())
    for key, each in parts.items():
        if each is not loaded[key]:
            loaded[key] = each
    own = kept.get(path, loaded)
    if own is loaded or type(own) is not type(loaded):
        return loaded
    if isinstance(own, dict | list | deque):
        own.clear()
        own.update(loaded) if isinstance(own, dict) else own.extend(loaded)
    elif (own.shape, own.dtype) != (loaded.shape, loaded.dtype):
        return loaded
    elif isinstance(own, np.ndarray):
        if not np.array_equal(own, loaded):  # a constant may be read-only
            own[...] = loaded
    elif not own.equal(loaded.to(own.device)):  # or expanded
        own.detach().copy_(loaded)
    return own


def _packed(value: Any, done: Done) -> Any:
    if type(value) in (int, float, str):
        return value
    if id(value) not in done:
        done[id(value)] = value, _taken_apart(value, done)
    return done[id(value)][1]


def _taken_apart(value: Any, done: Done) -> Any:
    jax = sys.modules.get("jax")
    if type(value) is dict:
        return {key: _packed(each, done) for key, each in value.items()}
    if isinstance(value, list | tuple | deque) and not isinstance(value, torch.Size):
        return like(value, (_packed(each, done) for each in value))
    if isinstance(value, GENERATORS):
        return {
            _KIND: "generator",
            "class": class_name(type(value)),
            "state": generator_state(value),
        } | ({"device": value.device.type} if isinstance(value, torch.Generator) else {})
    if jax and isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            data, method = np.array(jax.random.key_data(value)), str(jax.random.key_impl(value))
            return {_KIND: "key", "data": data, "method": method}
        return {_KIND: "jax", "data": _as_tensor(value), "is_weak": value.weak_type}
    if isinstance(value, np.ndarray) and value.dtype.kind in "US":
        return {_KIND: "texts", "data": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, np.ndarray) and value.dtype.name.startswith(("bfloat", "float8")):
        return {_KIND: "numpy", "data": _as_tensor(value)}
    if isinstance(value, Enum):
        return {_KIND: "member", "class": class_name(type(value)), "name": value.name}
    if (node := _node(value)) is not None:
        return {_KIND: "node", "class": class_name(type(value)), "parts": _packed(node[0], done)}
    return value


def _node(value: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """The parts of any other container, and how to make one like it of other parts."""
    if isinstance(value, MutableMapping):
        return dict(value), lambda parts: _refilled(value, parts)
    trees = [optree, *filter(None, [sys.modules.get("jax.tree_util")])]
    for library in trees if not isinstance(value, torch.Tensor | tuple | type(None)) else ():
        children, form = library.tree_flatten(value, lambda each: each is not value)
        if len(children) != 1 or children[0] is not value:
            return dict(enumerate(children)), lambda parts, f=form: f.unflatten(parts.values())
    if (names := record_fields(type(value))) is not None:
        return {name: getattr(value, name) for name in names.values()}, lambda parts: _record(
            type(value), parts
        )
    return None


def _refilled(mapping: Any, parts: Mapping[Any, Any]) -> Any:
    if isinstance(mapping, dict) and not isinstance(mapping, defaultdict):
        return type(mapping)(parts)  # which may be immutable
    other = copy.copy(mapping)
    other.clear()
    other.update(parts)
    return other


def _record(kind: type, parts: Mapping[str, Any]) -> Any:
    """Without its constructor, which may convert the values again."""
    record: Any = object.__new__(kind)
    for name, each in parts.items():
        object.__setattr__(record, name, each)
    return record


def _as_tensor(array: Any) -> torch.Tensor:
    """NumPy's own types lack bfloat16 and float8, so the bytes go across as they are."""
    data = np.array(array, order="C")
    flat = torch.from_numpy(data.reshape(-1).view(np.uint8)) if data.size else torch.empty(0)
    dtype = getattr(torch, data.dtype.name)
    return (flat.view(dtype) if data.size else flat.to(dtype)).reshape(data.shape)


def _as_array(tensor: torch.Tensor) -> Any:
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))  # which ml_dtypes has registered
    data = (
        tensor.cpu().reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, dtype)
    )
    return data.view(dtype).reshape(tensor.shape)


def _unpacked(saved: Any, live: Any, done: Done) -> Any:
    if not isinstance(saved, dict | list | deque):
        return _put_together(saved, live, done)
    if id(saved) not in done:
        done[id(saved)] = saved, _put_together(saved, live, done)
    return done[id(saved)][1]


def _put_together(saved: Any, live: Any, done: Done) -> Any:
    if type(saved) is dict and _KIND in saved:
        return _rebuilt(saved, live, done)
    if type(saved) is dict:
        peers = live if isinstance(live, Mapping) else {}
        return {key: _unpacked(each, peers.get(key), done) for key, each in saved.items()}
    if isinstance(saved, list | tuple | deque) and not isinstance(saved, torch.Size):
        peers = dict(enumerate(live)) if isinstance(live, list | tuple | deque) else {}
        return like(saved, (_unpacked(each, peers.get(n), done) for n, each in enumerate(saved)))
    if (
        isinstance(saved, torch.Tensor)
        and isinstance(live, torch.Tensor)
        and live.requires_grad
        and live.is_leaf
        and live.shape == saved.shape
    ):
        live.detach().copy_(saved)  # an optimizer may have it
        return live
    return saved


def _rebuilt(saved: Mapping[str, Any], live: Any, done: Done) -> Any:
    kind, jax = saved[_KIND], sys.modules.get("jax")
    if kind == "texts":
        return np.array(saved["data"], dtype=saved["dtype"])
    if kind == "numpy":
        return _as_array(saved["data"])
    if kind in ("jax", "key"):
        if jax is None:
            raise ValueError("it has JAX's arrays. Import jax before the run starts")
        return _jax_array(jax, saved, live)
    if not _is_called(type(live), saved["class"]):
        live = _blank(saved)
    if kind == "member":
        return type(live)[saved["name"]]
    if kind == "generator":
        set_generator_state(live, saved["state"])
        return live
    peers, rebuild = _node(live) or ({}, dict)
    return rebuild(_unpacked(saved["parts"], peers, done))


def _is_called(kind: type, name: str) -> bool:
    """A script's classes are in `__main__` when it runs, and elsewhere when it is imported."""
    module = name.removesuffix(f".{kind.__qualname__}")
    is_a_scripts = not {module, kind.__module__}.isdisjoint(("__main__", "__mp_main__"))
    return module == kind.__module__ or (module != name and is_a_scripts)


def _jax_array(jax: Any, saved: Mapping[str, Any], live: Any) -> Any:
    if saved[_KIND] == "key":
        array = jax.random.wrap_key_data(saved["data"], impl=saved["method"])
    else:
        data = _as_array(saved["data"])
        array = jax.numpy.asarray(data.item() if saved["is_weak"] and not data.ndim else data)
        if array.dtype != data.dtype:
            raise ValueError(f"it has an array of {data.dtype}. Turn on jax_enable_x64, as it was")
    is_placed = isinstance(live, jax.Array) and live.committed and live.shape == array.shape
    return jax.device_put(array, live.sharding) if is_placed else array


def _blank(saved: Mapping[str, Any]) -> Any:
    """A stand-in for the value that the box lacks, of a class that the program has loaded."""
    kind: Any = next(loaded_classes(object, saved["class"]), object)
    parts = saved.get("parts", {})
    with suppress(AttributeError, TypeError):
        if issubclass(kind, Enum):
            return kind[saved["name"]]
        if kind is torch.Generator:
            return kind(saved.get("device", "cpu"))
        if kind is np.random.Generator:
            methods: Any = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
            return kind(methods[saved["state"]["bit_generator"]]())
        if issubclass(kind, (*GENERATORS, dict, UserDict)) and not issubclass(kind, defaultdict):
            return cast(Any, kind)()
        if (names := record_fields(kind)) is not None and set(names.values()) == set(parts):
            return _record(kind, dict.fromkeys(parts))
    raise ValueError(
        f"it has a {saved['class']}, which cannot be built here. Give the box a value of that "
        "form before the run starts"
    )
