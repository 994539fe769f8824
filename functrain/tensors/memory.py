"""Where a tensor's values lie in memory, and their bytes."""

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two dense tensors that are views of the same values."""
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """`torch.equal`, which has no kernel for 4-bit floats."""
    if one.dtype == other.dtype == torch.float4_e2m1fn_x2:
        return one.view(torch.uint8).equal(other.view(torch.uint8))
    return one.equal(other)


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether the host's memory has this dense tensor's values just as a file would."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The tensor's own memory if it is flat, and otherwise a copy's."""
    if not (size := tensor.nbytes):
        return memoryview(b"")
    if not is_flat(tensor):
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return _view(_address_of(tensor), size, tensor)


def stretches_of(tensors: Iterable[torch.Tensor]) -> Iterator[memoryview]:
    """The bytes of each in turn. Those that follow each other in memory come as one stretch."""
    start, end, owners = 0, 0, list[torch.Tensor]()
    for tensor in filter(torch.Tensor.numel, tensors):
        address = _address_of(tensor) if is_flat(tensor) else None
        if owners and address != end:
            yield _view(start, end - start, owners)
            owners = []
        if address is None:
            yield bytes_of(tensor)
        else:
            start, end = start if owners else address, address + tensor.nbytes
            owners.append(tensor)
    if owners:
        yield _view(start, end - start, owners)


def _address_of(tensor: torch.Tensor) -> int:
    if (address := tensor.data_ptr()) == tensor.storage_offset() * tensor.itemsize:
        raise RuntimeError(f"the memory of a tensor of shape {tuple(tensor.shape)} has been freed")
    return address


def _view(address: int, size: int, owner: object) -> memoryview:
    # Not numpy(), after which a tensor could never be resized again, as observers' are.
    array = (ctypes.c_ubyte * size).from_address(address)
    vars(array)["owner"] = owner
    return memoryview(array).cast("B")
