"""Copies policies and events, and watches calls, for the law check."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

from functrain.core.anatomy import contents, parts
from functrain.core.reducer import Policy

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
            memo: dict[int, Any] = {}
            for function in functions:
                _copy_function(function, memo)
            return copy.deepcopy(policy, memo)
        return policy

    return renew


def _copy_function(function: FunctionType, memo: dict[int, Any]) -> None:
    """Put a copy of `function` in `memo`. On its own, `deepcopy` would share it."""
    if id(function) in memo:
        return
    originals = function.__closure__ or ()
    cells = tuple(memo.setdefault(id(cell), CellType()) for cell in originals)
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    memo[id(function)] = twin
    for cell, original in zip(cells, originals, strict=True):
        held = original.cell_contents
        if isinstance(held, FunctionType):
            _copy_function(held, memo)
        # A module cannot be copied, and a sentinel would stop being itself.
        is_shared = isinstance(held, ModuleType) or type(held) is object
        cell.cell_contents = held if is_shared else copy.deepcopy(held, memo)
    for name in ("__defaults__", "__kwdefaults__", "__dict__"):
        setattr(twin, name, copy.deepcopy(getattr(function, name), memo))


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
