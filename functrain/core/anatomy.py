"""Looks inside policies that declare nothing, which can be objects of any kind."""

from collections.abc import Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from functrain.core.declaration import declaration_of
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, members


def contents(value: Any) -> dict[Any, Any] | None:
    """What a container or an object holds, or None if it cannot be opened."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, type | ModuleType | FunctionType | str | int | float | None):
        return None
    slots = {
        name: getattr(value, name, None)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType)
    }
    if hasattr(value, "__dict__") or hasattr(value, "__slots__"):
        return slots | getattr(value, "__dict__", {})
    return None


def parts(value: Any) -> list[Any]:
    """`value` and everything that it holds, each once."""
    found, unseen = {}, [value]
    while unseen:
        part = unseen.pop()
        if id(part) not in found:
            found[id(part)] = part
            unseen += (contents(part) or {}).values()
    return list(found.values())


def monitors_in(member: Policy) -> list[Monitor]:
    """Those that a member of a chain declares, and any inside it if it declares no events."""
    declared = declaration_of(member)
    found = [*declared.monitors, *(parts(member) if declared.events is None else ())]
    return [each for each in found if isinstance(each, Monitor)]


def monitored_names(policy: Policy) -> list[str]:
    """The metrics that `policy` declares, and those of any monitor inside an undeclared part."""
    metrics = (each.metric for member in members(policy) for each in monitors_in(member))
    return sorted({metric for metric in metrics if isinstance(metric, str)})
