"""What a piece of Python code may read, from its bytecode.

Whatever is not recognized counts as the loosest use, so another Python's bytecode costs only time.
"""

import dis
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# Their own variables are taken to be constant.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "functrain", "optree", "attr", "sympy"}
INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")

_ATTRIBUTE, _CALL = ("LOAD_ATTR", "LOAD_METHOD"), ("CALL", "PRECALL")
_FILLERS = "PUSH_NULL", "EXTENDED_ARG", "NOP"
_STORES = "STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_SUBSCR"
_CHANGING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_CHANGING_METHODS |= {"pop", "popleft", "remove", "rotate", "setattr"}


class Reads(NamedTuple):
    """What one function's code may read.

    Attributes:
        names: Its attributes, variables and constants, any of which may be a key.
        variables: The globals that it reads.
        imports: The modules that it imports.
        loose: The names whose value it does more with than look up a constant key.
        opened: The names whose value it reads by computed attributes, or None for "any".
        may_write: Whether it may change something that outlasts it.
    """

    names: frozenset[object]
    variables: tuple[str, ...]
    imports: tuple[str, ...]
    loose: frozenset[object]
    opened: frozenset[str | None]
    may_write: bool


def is_library(module_name: object) -> bool:
    name = str(module_name)
    return name.partition(".")[0] in _LIBRARIES or name.startswith("namedtuple_")


def is_installed(code: CodeType, variables: Mapping[str, Any]) -> bool:
    """Code that was generated, as a dataclass's is, goes by the file of its module."""
    is_generated = code.co_filename.startswith("<")
    file = variables.get("__file__") if is_generated else code.co_filename
    return str(file).startswith(INSTALLED) or code.co_filename.startswith("<attrs")


@lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    ops = [op for op in dis.get_instructions(code) if op.opname not in _FILLERS]
    loose: set[object] = set()
    opened: set[str | None] = set()
    for index, op in enumerate(ops):
        if op.opname.startswith("LOAD_") or op.opname == "IMPORT_FROM":
            rest = ops[index + 1 : index + 12]
            is_key = _is_constant(op) and _is_subscript(rest[0])
            if not _looks_up_a_constant(rest[is_key:]):
                loose.update(_members(op.argval))
            if op.argval in ("getattr", "hasattr", "vars"):
                opened.update(_computed_base(rest))
            elif op.argval in ("__dict__", "__getattribute__") and op.opname in _ATTRIBUTE:
                opened.add(_base(ops[index - 1]) or next(iter(code.co_varnames), None))
    constants = [each for value in code.co_consts for each in _members(value)]
    may_write = any(op.opname in _STORES for op in ops)
    return Reads(
        frozenset([*code.co_names, *code.co_freevars, *constants]),
        tuple(dict.fromkeys(op.argval for op in ops if op.opname == "LOAD_GLOBAL")),
        tuple(op.argval for op in ops if op.opname == "IMPORT_NAME"),
        frozenset(loose),
        frozenset(opened),
        may_write or not _CHANGING_METHODS.isdisjoint(code.co_names),
    )


def _members(constant: object) -> Sequence[object]:
    return [constant, *constant] if isinstance(constant, tuple | frozenset) else [constant]


def _is_constant(op: dis.Instruction) -> bool:
    return op.opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def _is_subscript(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_SUBSCR" or (op.opname, op.argrepr) == ("BINARY_OP", "[]")


def _looks_up_a_constant(ops: Sequence[dis.Instruction]) -> bool:
    """As `["key"]` and `.get("key", 0)` do."""
    if len(ops) > 1 and _is_constant(ops[0]) and _is_subscript(ops[1]):
        return True
    if not ops or ops[0].opname not in _ATTRIBUTE or ops[0].argval != "get":
        return False
    return next((op.opname for op in ops[1:] if not _is_constant(op)), None) in _CALL


def _base(op: dis.Instruction) -> str | None:
    is_named = op.opname.startswith("LOAD_") and not _is_constant(op)
    return str(_members(op.argval)[-1]) if is_named else None


def _computed_base(ops: Sequence[dis.Instruction]) -> list[str | None]:
    """From the arguments of `getattr`: nothing for `a.b, "name"`, and "b" for `a.b, name`."""
    end = next((i for i, op in enumerate(ops) if i and op.opname not in _ATTRIBUTE), 0)
    if not end or _base(ops[0]) is None:
        return [None]
    if isinstance(ops[0].argval, tuple):  # two variables in one instruction
        return list(ops[0].argval)
    after = ops[end + 1 :]
    if any(_is_subscript(op) for op in after[:1]):
        return [None]
    if after and after[0].opname.startswith("LOAD_") and after[0].opname not in _ATTRIBUTE:
        after = after[1:]  # a default
    is_last = bool(after) and after[0].opname in _CALL
    return [] if _is_constant(ops[end]) and is_last else [_base(ops[end - 1])]
