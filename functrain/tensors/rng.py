"""The global random streams of torch, NumPy and Python: capturing, shielding and seeding them."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
import xxhash
from numpy.random import mtrand

from functrain.tensors import device_streams
from functrain.tensors.random_private import python_stream, set_python_stream


def capture() -> dict[str, Any]:
    """The state of every stream, as arrays, tensors and plain values."""
    version, words, gaussian = random.getstate()
    streams = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": (version, np.array(words, dtype=np.uint32), gaussian),
    }
    return streams | device_streams.capture()


def restore(streams: Mapping[str, Any], *, same_process: bool = False) -> None:
    torch.set_rng_state(streams["torch"])
    np.random.set_state(streams["numpy"])
    version, words, gaussian = streams["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    device_streams.restore(streams, same_process=same_process)


@contextmanager
def shielded(*, resets_devices: bool = True) -> Iterator[None]:
    """Whatever the block draws or seeds, the streams go on afterwards as if it had not run.

    Setting a device's stream, even to the same state, makes cuDNN's RNNs seed their dropout anew.
    A save needs that, as its resume will do the same. Work that goes by the clock must avoid it.
    """
    streams = capture()
    try:
        yield
    finally:
        then = streams.get("devices")
        if not (resets_devices or then is None) and then.equal(device_streams.capture()["devices"]):
            del streams["devices"]
        restore(streams, same_process=True)


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is the same on every machine for the same numbers and strings."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def draw_seed(generator: torch.Generator = torch.default_generator) -> int:
    """As a DataLoader draws its own. It is small enough for any reader of JSON."""
    drawn = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    return int(drawn.item()) >> 15


def peek_seed() -> int:
    """One that follows from torch's stream, and does not move it."""
    return draw_seed(torch.default_generator.clone_state())


def nth_seed(seed: int, position: int) -> int:
    """A series of seeds that is cheap to compute. The stride changes low and high bits alike."""
    return (seed + position * 0x1E3779B97F4A7C15) & (2**63 - 1)


def seed_host(seed: int) -> None:
    """Seed the three CPU streams, each differently: all are Mersenne Twisters and would agree."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 31)
    random.seed(seed)


def forget_spare_gaussian() -> None:
    """NumPy draws Gaussians in pairs, and caches the second until its generator is set."""
    mtrand.set_bit_generator(mtrand.get_bit_generator())


class Seeded:
    """`with Seeded(n):` gives the block streams of its own. It is cheap enough for each batch.

    NumPy's state is slow to copy, so its generator is swapped instead, with the side effect of
    `forget_spare_gaussian`.
    """

    __slots__ = ("_loans", "_numpy", "_outer", "_seed")
    _idle: ClassVar[list[np.random.MT19937]] = []  # they are slow to make

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __enter__(self) -> None:
        torch_state = torch.default_generator.get_state()
        self._outer = torch_state, mtrand.get_bit_generator(), python_stream()
        self._numpy = self._idle.pop() if self._idle else np.random.MT19937(0)
        mtrand.set_bit_generator(self._numpy)
        seed_host(self._seed)
        self._loans = device_streams.lend(self._seed)

    def __exit__(self, *exception: object) -> None:
        device_streams.take_back(self._loans)
        torch_state, numpy_generator, python_state = self._outer
        torch.default_generator.set_state(torch_state)
        mtrand.set_bit_generator(numpy_generator)
        set_python_stream(python_state)
        self._idle.append(self._numpy)
