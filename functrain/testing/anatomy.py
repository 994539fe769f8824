"""Copies policies and events, and watches calls, for the law check."""

import copy
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from functrain.core.anatomy import contents, parts
from functrain.core.reducer import Policy

_SHARED = (FunctionType, ModuleType, CodeType, type, property, weakref.ref)
_CLOCKS = frozenset(
    [
        f"time.{clock}{unit}"
        for clock in ("time", "monotonic", "perf_counter", "process_time", "clock_gettime")
        for unit in ("", "_ns")
    ]
    + ["time.localtime", "time.gmtime", "datetime.now", "datetime.utcnow", "datetime.today"]
    + ["date.today"]
)


def snapshot(value: Any, depth: int = 8) -> Any:
    """A copy of what `value` holds now, to compare. It needs no `__eq__`, and NaN equals NaN."""
    inside = contents(value) if depth else {}
    if inside is None:
        return value.__code__ if isinstance(value, FunctionType) else repr(value)
    return type(value), {key: snapshot(item, depth - 1) for key, item in inside.items()}


def renewer(policy: Policy) -> Callable[[], Policy]:
    """A source of copies of `policy` as it is now, such as a new process would build.

    Attributes and closures are copied, and globals are shared.
    """
    inside = parts(policy)
    ours = "functrain."
    if all(
        str(getattr(part, "__module__", "")).startswith(ours) for part in filter(callable, inside)
    ):
        return lambda: policy
    functions = [part for part in inside if isinstance(part, FunctionType)]

    def renew() -> Policy:
        # What cannot be copied is checked as it is: the laws still apply, with less to go on.
        with suppress(Exception):
            copied: Policy = _copy_with(functions, policy)
            return copied
        return policy

    return renew


def _copy_with(functions: list[FunctionType], policy: Policy) -> Any:
    """A copy of `policy`, in which these functions and those in their closures are copies too."""
    twins: dict[int, Any] = {}
    fields: list[tuple[Any, str, Any]] = []  # a twin, its attribute, and the original's value
    waiting = list(functions)
    while waiting:
        if id(function := waiting.pop()) in twins:
            continue
        originals = function.__closure__ or ()
        cells = tuple(twins.setdefault(id(cell), CellType()) for cell in originals)
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        twins[id(function)] = twin
        held = [each.cell_contents for each in originals]
        waiting += [each for each in held if isinstance(each, FunctionType)]
        fields += [(cell, "cell_contents", each) for cell, each in zip(cells, held, strict=True)]
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            fields.append((twin, name, getattr(function, name)))
    copied, *values = _deep_copy([policy, *(value for _, _, value in fields)], twins)
    for (owner, name, _), value in zip(fields, values, strict=True):
        setattr(owner, name, value)
    return copied


def _deep_copy(value: Any, twins: dict[int, Any]) -> Any:
    """Through pickle, since from Python 3.14 `deepcopy` lets nothing stand in for a function."""
    aside: list[Any] = []
    memo: dict[int, Any] = {}

    class Writer(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            # A sentinel would stop being itself.
            if isinstance(part, _SHARED) or type(part) is object:
                aside.append(twins.get(id(part), part))
            elif hasattr(type(part), "__deepcopy__"):
                aside.append(copy.deepcopy(part, memo))
            else:
                return None
            return len(aside) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return aside[index]

    Writer(buffer := io.BytesIO()).dump(value)
    buffer.seek(0)
    return Reader(buffer).load()


@contextmanager
def clocks_read() -> Iterator[list[str]]:
    """Collect the names of the clocks that the block reads.

    Comparing results cannot find a deadline that lies an hour ahead, but watching calls can.
    """
    names: list[str] = []

    def watch(frame: FrameType, what: str, called: Any) -> None:
        if what == "c_call" and frame.f_globals.get("__name__") != "logging":
            name = f"time.{called.__name__}" if called.__module__ == "time" else called.__qualname__
            if name in _CLOCKS:
                names.append(name)

    if sys.getprofile() is not None:  # a profiler is at work, and there is room for only one
        yield names
        return
    sys.setprofile(watch)
    try:
        yield names
    finally:
        sys.setprofile(None)
