"""Notes the Python code that runs during a trace, and its calls to clocks, files and chance."""

import datetime
import gc
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from functrain.functional.compiler.code import INSTALLED, is_installed, is_library, reads_of

# What these do, and all that they call, is no part of a step's result.
_BESIDE: tuple[str, ...] = "importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings"
_BESIDE += "inspect", "sympy", "torch.fx.experimental.sym"
# These call the user's code, and read nothing of the user's that is not watched anyway.
_MACHINERY = "functrain.", "torch._", "torch.fx", "torch.utils._", "torch.nn.modules.module"
_FILE_CALLS = {"open", "stat", "lstat", "access", "listdir", "scandir", "read", "input"}
_ENVIRONMENT: Any = type(os.environ)


class Execution:
    """`package` is the user's own, even if it is installed.

    Attributes:
        codes: Each piece of code that ran, and its globals.
        makers: Those that returned what may be a tensor.
        writers: The ids of the objects whose methods may have changed them.
        opened: The classes whose attributes were read by computed names.
        environment: The variables that were read, or None for all.
        outside: What was called that gives another answer every time, under a name for it.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self.codes: dict[CodeType, dict[str, Any]] = {}
        self.makers: set[CodeType] = set()
        self.writers: set[int] = set()
        self.opened: set[type] = set()
        self.environment: set[str | None] = set()
        self.outside: dict[str, str] = {}
        self._beside: FrameType | None = None

    def is_own(self, code: CodeType, variables: dict[str, Any]) -> bool:
        module = str(variables.get("__name__"))
        is_package = module.partition(".")[0] == self._package
        return not is_library(module) and (is_package or not is_installed(code, variables))

    def is_own_module(self, name: str) -> bool:
        file = str(getattr(sys.modules.get(name), "__file__", None))
        return name.partition(".")[0] == self._package or not file.startswith(INSTALLED)

    @contextmanager
    def recording(self) -> Iterator[None]:
        before: Any = sys.getprofile()
        collects = gc.isenabled()
        gc.disable()  # A collection runs code of all kinds, which would count as the step's.
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)
            if hasattr(before, "enable"):  # cProfile's, which only it can put back
                before.enable()
            if collects:
                gc.enable()

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._beside is not None:
            if frame is self._beside and event == "return":
                self._beside = None
            return
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if event == "call" and module.startswith(_BESIDE) and is_library(module):
            self._beside = frame
            return
        if module.startswith(_MACHINERY):
            return
        if event == "c_call":
            self._note_call(frame, argument)
        elif event in ("call", "return"):
            self.codes[code] = frame.f_globals
            if isinstance(argument, Tensor | tuple | list | dict):
                self.makers.add(code)
            if reads_of(code).may_write and "self" in code.co_varnames[:1]:
                self.writers.add(id(frame.f_locals.get("self")))
            if opened := reads_of(code).opened:
                variables = frame.f_locals
                self.opened.update(type(variables[name]) for name in opened if name in variables)
            is_environment = module == "os" and type(frame.f_locals.get("self")) is _ENVIRONMENT
            if is_environment and self._caller(frame) is not None:
                self.environment.add(frame.f_locals.get("key"))

    def _note_call(self, frame: FrameType, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        module = getattr(function, "__module__", None)
        is_date = isinstance(owner, type) and issubclass(owner, datetime.date)
        if (isinstance(owner, random.Random) and not name.endswith("state")) or name == "urandom":
            label, what = "random", "Python's random numbers"
        elif (module == "time" and name != "sleep") or (
            is_date and name.endswith(("now", "today"))
        ):
            label, what = "time", "a clock"
        elif name in _FILE_CALLS and module in ("io", "_io", os.name, "builtins"):
            label, what = "open", "a file"
        else:
            return
        caller = self._caller(frame)
        # An installed package reads clocks and files for its own ends.
        if caller and (label == "random" or self.is_own(caller.f_code, caller.f_globals)):
            self.outside[label] = f"{what}, in {caller.f_code.co_qualname}"

    def _caller(self, frame: FrameType | None) -> FrameType | None:
        """On whose behalf the standard library or NumPy runs, unless that is torch."""
        while frame is not None and is_library(module := frame.f_globals.get("__name__")):
            if str(module).startswith(("torch", "functrain")):
                return None
            frame = frame.f_back
        return frame


@contextmanager
def unrecorded() -> Iterator[None]:
    """For torch's handling of one operation, which is many calls and none of the user's."""
    recorder = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(recorder)
