"""Saves and restores Python's global random stream by copying its memory.

`random.getstate()` builds 625 integers, which was most of what a feed added to a small batch.
CPython keeps the stream as plain words behind the object's header, with no pointer among them.
`tests/tensors/test_random_private.py` fails if that changes.
"""

import ctypes
import random
from typing import Any

_STREAM: Any = random.random.__self__  # type: ignore[attr-defined]
_HEADER, _BYTES = object.__basicsize__, 4 * 625  # the position, and 624 words

if random.Random.__mro__[1].__basicsize__ - _HEADER not in (_BYTES, _BYTES + 4):  # with padding
    raise ImportError("this Python lays out random.Random anew. Update random_private.py")
_words = memoryview((ctypes.c_char * _BYTES).from_address(id(_STREAM) + _HEADER)).cast("B")


def python_stream() -> tuple[bytes, float | None]:
    """For this process only."""
    return _words.tobytes(), _STREAM.gauss_next


def set_python_stream(state: tuple[bytes, float | None]) -> None:
    _words[:], _STREAM.gauss_next = state
