"""Streams tensors out in the safetensors format, and back into the tensors that are to have them.

The library's own writer refuses tied and strided tensors, copies a whole GPU model to the host at
once, and writes only to a local path, with no chance to checksum the bytes on their way. Its reader
makes a new tensor for each, which doubles the memory that a load needs.
"""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from functrain.distributed import progress
from functrain.errors import CheckpointError
from functrain.tensors.memory import bytes_of, is_flat, stretches_of

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
# torch counts these in pairs, and a file one by one.
PAIRS = torch.float4_e2m1fn_x2
RESERVED_KEY = "__metadata__"

# Small enough to be still in the cache when it is written, after being hashed.
_BLOCK = 1 << 20
# Tensors under this size share a block, as a copy costs less than a write of their own.
SMALL = 1 << 18
# What is read at once for a tensor that cannot take the bytes as they are.
_STAGE = 1 << 22
_STRETCH = 1 << 26  # the most that is read without a sign of progress


def blocks(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """The bytes of the file, in order. At most one tensor and a block are copied at a time."""
    keys = in_file_order(tensors)
    yield _header(tensors, keys)
    small: list[memoryview] = []
    size = 0
    for data in stretches_of(map(tensors.__getitem__, keys)):
        if small and (len(data) >= SMALL or size >= _BLOCK):
            yield b"".join(small)
            small, size = [], 0
        if len(data) >= SMALL:
            yield from (data[start : start + _BLOCK] for start in range(0, len(data), _BLOCK))
        else:
            small.append(data)
            size += len(data)
    yield b"".join(small)


def in_file_order(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Widest first, so that each tensor is aligned for readers that map the file."""
    return sorted(tensors, key=lambda key: -tensors[key].itemsize)


def _header(tensors: Mapping[str, torch.Tensor], keys: Sequence[str]) -> bytes:
    header: dict[str, object] = {RESERVED_KEY: {"format": "pt"}}
    end = 0
    for key in keys:
        tensor = tensors[key]
        start, end = end, end + tensor.nbytes
        code, shape = DTYPE_CODES[tensor.dtype], tensor.shape
        if tensor.dtype == PAIRS:
            shape = torch.Size([*shape[:-1], shape[-1] * 2])
        header[key] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"), check_circular=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class Reader:
    """One open file. `where` names it in errors."""

    def __init__(self, stream: Any, where: str) -> None:
        self._stream, self._where = stream, where
        size = int.from_bytes(stream.read(8), "little")
        self._start, end = 8 + size, stream.seek(0, io.SEEK_END)
        stream.seek(8)
        try:
            self._header = json.loads(stream.read(min(size, end)))
        except (ValueError, RecursionError):
            raise CheckpointError(f"{where} is not a safetensors file") from None

    def fill(self, key: str, target: torch.Tensor, corner: Sequence[int] | None = None) -> None:
        """Copy a stored tensor into `target`, or the part of it that begins at `corner`."""
        try:
            entry = self._header[key]
            shape, dtype = entry["shape"], DTYPES[entry["dtype"]]
            start = self._start + entry["data_offsets"][0]
            shape = [*shape[:-1], shape[-1] // 2] if dtype == PAIRS else shape
        except (KeyError, TypeError, IndexError):
            raise CheckpointError(f"{self._where} has no tensor {key!r}") from None
        if corner is None and shape != list(target.shape):
            raise CheckpointError(f"{key!r} in {self._where} is not of its manifest's shape")
        if corner is None and target.dtype == dtype and is_flat(target):
            self._read(start, target)
        elif target.numel():
            self._fill(start, shape, dtype, target.detach(), corner or [0] * len(shape))
        torch.autograd.graph.increment_version(target)

    def _fill(
        self,
        start: int,
        shape: list[int],
        dtype: torch.dtype,
        target: torch.Tensor,
        corner: Sequence[int],
    ) -> None:
        row = math.prod(shape[1:]) * dtype.itemsize
        start += corner[0] * row if shape else 0
        has_whole_rows = list(target.shape[1:]) == shape[1:]
        if has_whole_rows and target.dtype == dtype and is_flat(target):
            self._read(start, target)
            return
        target, rows = torch.atleast_1d(target), max(1, _STAGE // row)
        spans = zip(corner[1:], target.shape[1:], strict=True)
        columns = [slice(first, first + length) for first, length in spans]
        stage = torch.empty(min(rows, len(target)), *shape[1:], dtype=dtype, device="cpu")
        for first in range(0, len(target), rows):
            piece = target[first : first + rows]
            self._read(start + first * row, stage[: len(piece)])
            piece.copy_(stage[(slice(len(piece)), *columns)])

    def _read(self, start: int, tensor: torch.Tensor) -> None:
        left = bytes_of(tensor)
        self._stream.seek(start)
        while left:
            if not (count := self._stream.readinto(left[:_STRETCH])):
                raise CheckpointError(f"{self._where} ends before its tensors do")
            left = left[count:]
            progress.tick()
