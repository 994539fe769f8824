"""Makes the state's records optree nodes. It stands apart so that the core needs only attrs."""

from typing import Any

import attrs
import optree
import optree.registry

from functrain.core.state import ScheduleState, Score, Stop, TrainState
from functrain.core.values import FrozenMap

# These types are ours alone, so they can be nodes for every caller, with no `namespace=`.
_NAMESPACE: Any = getattr(optree.registry, "__GLOBAL_NAMESPACE", "functrain")


def _register_record(record: Any) -> None:
    names = tuple(attrs.fields_dict(record))

    def unflatten(_: Any, children: Any) -> Any:
        # Not through __init__: a mapped tree may hold leaves that the converters would refuse.
        node = object.__new__(record)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(node, name, child)
        return node

    optree.register_pytree_node(
        record,
        lambda node: ([getattr(node, name) for name in names], None, names),
        unflatten,
        path_entry_type=optree.GetAttrEntry,
        namespace=_NAMESPACE,
    )


def _flatten_map(node: Any) -> Any:
    keys = tuple(sorted(node))
    return [node[key] for key in keys], keys, keys


def _unflatten_map(keys: Any, children: Any) -> Any:
    return FrozenMap(zip(keys, children, strict=True))


def register() -> None:
    for record in (TrainState, Score, ScheduleState, Stop):
        _register_record(record)
    optree.register_pytree_node(
        FrozenMap,
        _flatten_map,
        _unflatten_map,
        path_entry_type=optree.MappingEntry,
        namespace=_NAMESPACE,
    )
