"""Streams tensors out in the safetensors format. The safetensors library reads them back.

The library's own writer refuses tied and strided tensors, copies a whole GPU model to the host at
once, and writes only to a local path, with no chance to checksum the bytes on their way.
"""

import json
from collections.abc import Iterator, Mapping

import torch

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
        if tensor.numel():
            dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
            # as_strided, since a "contiguous" tensor may have any stride in a dimension of 1.
            flat = dense.as_strided((dense.numel(),), (1,))
            data = flat.view(torch.uint8).numpy().data
            yield from (data[start : start + _BLOCK] for start in range(0, len(data), _BLOCK))
