"""Streams tensors out in the safetensors format, and back into the tensors that are to have them.

The library's own writer refuses tied and strided tensors, copies a whole GPU model to the host at
once, and writes only to a local path, with no chance to checksum the bytes on their way. Its reader
makes a new tensor for each, which doubles the memory that a load needs.
"""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from functrain.distributed import progress
from functrain.errors import CheckpointError
from functrain.tensors.memory import bytes_of

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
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
RESERVED_KEY = "__metadata__"

# Small enough to be still in the cache when it is written, after being hashed.
_BLOCK = 1 << 20
# What is read at once for a tensor that cannot take the bytes as they are.
_STAGE = 1 << 22
_STRETCH = 1 << 26  # the most that is read without a sign of progress


def blocks(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """The bytes of the file, in order. At most one tensor is copied at a time."""
    # Widest first, so that each tensor is aligned for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header: dict[str, object] = {RESERVED_KEY: {"format": "pt"}}
    offset = 0
    for key, tensor in ordered:
        span = [offset, offset + tensor.numel() * tensor.element_size()]
        header[key] = {
            "dtype": DTYPE_CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": span,
        }
        offset = span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text

    for _, tensor in ordered:
        data = bytes_of(tensor)
        yield from (data[start : start + _BLOCK] for start in range(0, len(data), _BLOCK))


class Reader:
    """One open file. `where` names it in errors."""

    def __init__(self, stream: io.FileIO, where: str) -> None:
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
        except (KeyError, TypeError, IndexError):
            raise CheckpointError(f"{self._where} has no tensor {key!r}") from None
        if corner is None and shape != list(target.shape):
            raise CheckpointError(f"{key!r} in {self._where} is not of its manifest's shape")
        if target.numel():
            self._fill(start, shape, dtype, target, corner or [0] * len(shape))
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
        is_plain = target.is_cpu and not (target.is_conj() or target.is_neg())
        has_whole_rows = list(target.shape[1:]) == shape[1:]
        if is_plain and has_whole_rows and target.dtype == dtype and target.is_contiguous():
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
