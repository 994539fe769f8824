"""Plain immutable values: what slots and metrics are made of."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NoReturn, TypeVar

import attrs

from functrain.errors import MetricError, StateError

V = TypeVar("V")

# Containers compare their items by identity first, so sharing one NaN keeps equal states equal.
NAN = math.nan
FLOAT_TAG = "$float"
# How deep a config, a policy or a dict of metrics may nest. One that contains itself ends here too.
MOST_LEVELS = 100


class FrozenMap(dict[str, V]):
    """A dict that cannot be changed, and so can be hashed and shared."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is immutable: build a new one, as in {**old, key: value}")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (dict(self),)


EMPTY: FrozenMap[Any] = FrozenMap()


def frozen_map(mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    return mapping if type(mapping) is FrozenMap else FrozenMap(mapping)


def _unpickle(items: dict[str, Any]) -> FrozenMap[Any]:
    return FrozenMap({key: share_nan(value) for key, value in items.items()})


def share_nan(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(share_nan, value))
    return NAN if isinstance(value, float) and value != value else value


#: Sets a key of a `FrozenMap` that is still being built.
fill = dict.__setitem__


def assoc(mapping: Mapping[str, V], key: str, value: V) -> FrozenMap[V]:
    """A copy of `mapping` with one key set."""
    copy = FrozenMap(mapping)
    fill(copy, key, value)
    return copy


def freeze(value: Any, path: str) -> Any:
    """Return `value` as JSON would give it back, with tuples for lists and frozen mappings."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if value == value else NAN
    if isinstance(value, list | tuple):
        return tuple(freeze(item, f"{path}[{index}]") for index, item in enumerate(value))
    if isinstance(value, Mapping):
        for key in value:
            if type(key) is not str or key == FLOAT_TAG:
                raise StateError(
                    f"{path} has the key {key!r}. Use strings other than {FLOAT_TAG!r} as keys."
                )
        # Sorted as in the JSON, so a policy that loops over it sees one order across a resume.
        return FrozenMap({key: freeze(value[key], f"{path}[{key!r}]") for key in sorted(value)})
    raise StateError(
        f"{path} is a {type(value).__name__}, which is not a JSON value: {value!r:.80}. "
        "Use None, bool, int, float, str, or lists and dicts of those. A Slot takes records."
    )


def record_fields(kind: object) -> dict[str, str] | None:
    """For an attrs class, a dataclass or a named tuple, each argument's attribute. Else None."""
    if not isinstance(kind, type):
        return None
    if attrs.has(kind):
        return {each.alias: each.name for each in attrs.fields(kind)}
    if dataclasses.is_dataclass(kind):
        return {each.name: each.name for each in dataclasses.fields(kind)}
    names = getattr(kind, "_fields", None) if issubclass(kind, tuple) else None
    return None if names is None else dict(zip(names, names, strict=True))


def is_scalar(value: object) -> bool:
    """Whether strict JSON holds it as it is, and it holds nothing else."""
    is_finite = type(value) is float and math.isfinite(value)
    return value is None or type(value) in (bool, int, str) or is_finite


def flatten(metrics: Mapping[str, Any], prefix: str = "", level: int = 0) -> dict[str, Any]:
    """Join nested names with slashes: `{"val": {"loss": 1}}` becomes `{"val/loss": 1}`."""
    if not isinstance(metrics, Mapping):
        raise MetricError(
            f"metrics must be a dict of names to numbers, such as {{'loss': loss}}, "
            f"got {metrics!r:.80}"
        )
    if level > MOST_LEVELS:
        raise MetricError(
            f"the metrics contain themselves, or nest deeper than {MOST_LEVELS} levels, under "
            f"{prefix[:40]!r}. Give a dict of names to numbers."
        )
    flat: dict[str, Any] = {}
    for key, value in metrics.items():
        if not isinstance(key, str) or not key or key == FLOAT_TAG:
            raise MetricError(f"a metric's name must be a non-empty string, got {key!r}")
        name = prefix + key
        found = (
            flatten(value, name + "/", level + 1) if isinstance(value, Mapping) else {name: value}
        )
        if repeated := flat.keys() & found.keys():
            raise MetricError(f"two metrics are called {min(repeated)!r}. Rename one of them.")
        flat.update(found)
    return flat


def as_float(name: str, value: Any) -> float:
    """A Python number, or an array or tensor of one element, as a float."""
    shape = getattr(value, "shape", None)
    if shape is not None and math.prod(shape) != 1:
        raise MetricError(
            f"metric {name!r} has shape {tuple(shape)}, and a metric is one number. "
            "Reduce it first, for example with .mean()."
        )
    plain = value if shape is None else value.item()
    if not isinstance(plain, Real):
        if hasattr(plain, "summed"):
            raise MetricError(
                f"{name!r} is a Count, which only a step's metrics may hold. Here, give its .value."
            )
        raise MetricError(
            f"metric {name!r} must be a number, got the {type(value).__name__} {value!r:.80}"
        )
    return share_nan(float(plain))  # type: ignore[no-any-return]


def as_metrics(metrics: Mapping[str, Any]) -> Mapping[str, float]:
    """Return possibly nested metrics as an immutable, flat mapping of names to floats."""
    if type(metrics) is dict or type(metrics) is FrozenMap:
        # This runs every step, and most steps have only numbers and 0-d tensors.
        plain: FrozenMap[float] = FrozenMap()
        for name, value in metrics.items():
            if type(value) is not float and getattr(value, "ndim", 1) == 0:
                value = value.item()
            if type(value) is not float or value != value:
                break
            if type(name) is not str or not name or name == FLOAT_TAG:
                break
            fill(plain, name, value)
        else:
            return plain
    return FrozenMap({name: as_float(name, value) for name, value in flatten(metrics).items()})
