"""Random keys. A key is the int64 pair `[seed, steps taken]`, and stays on the CPU.

Modules draw from torch's global generators, so a step seeds those from its key, and afterwards
puts them back as they were.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from functrain.errors import ConfigError
from functrain.tensors.rng import derive_seed, nth_seed
from functrain.tensors.torch_private import mps_generator_of

_ONE_STEP = torch.tensor([0, 1], dtype=torch.int64, device="cpu")
# Parts other than micro-batches, so that each draws other numbers than the gradient.
UPDATE, NOT_A_STEP = -1, -2

# The seeds of the streams that have the generators now, innermost last. A trace has None, as a
# graph cannot seed. Like the generators, this is the process's: a backward pass may change threads.
_seeds: list[int | None] = []


def new_key(seed: int) -> Tensor:
    return torch.tensor([seed, 0], dtype=torch.int64, device="cpu")


def next_key(key: Tensor) -> Tensor:
    is_usual = key.is_cpu and not in_trace()  # A graph would take the constant for an input.
    return key + (_ONE_STEP if is_usual else torch.arange(2, device=key.device))


def checked_key(key: object) -> Tensor:
    if isinstance(key, Tensor) and key.dtype is torch.int64:
        return key
    if isinstance(key, int) and not isinstance(key, bool) and 0 <= key < 2**63:
        return new_key(key)
    raise ConfigError(f"key must be a carry's key or a seed such as 0, got {key!r:.80}")


def in_stream() -> bool:
    return bool(_seeds)


def in_trace() -> bool:
    return None in _seeds


@contextmanager
def tracing() -> Iterator[None]:
    _seeds.append(None)
    try:
        yield
    finally:
        _seeds.pop()


def accelerators(params: Mapping[str, Tensor]) -> list[torch.device]:
    return sorted({param.device for param in params.values() if not param.is_cpu}, key=str)


class Stream:
    """Inside, draws come from this key, or stack of keys, for one micro-batch of one rank.

    `devices` are those that draw besides the CPU. Within another stream, as in an inner loop, the
    draws depend on that one too, unless this one is `absolute`.
    """

    __slots__ = ("_absolute", "_devices", "_generators", "_key", "_part", "_rank", "_states")

    def __init__(
        self,
        key: Tensor,
        devices: Sequence[torch.device],
        rank: int = 0,
        part: int = 0,
        absolute: bool = False,
    ) -> None:
        self._key, self._devices, self._rank, self._part = key, devices, rank, part
        self._absolute = absolute

    def __enter__(self) -> None:
        seed, self._generators = None, []
        if None not in _seeds:
            outer = () if self._absolute else _seeds[-1:]
            seed = derive_seed(self._key.tolist(), self._rank, self._part, *outer)
            self._generators = [torch.default_generator, *map(_generator, self._devices)]
        self._states = list(map(torch.Generator.get_state, self._generators))
        for index, generator in enumerate(self._generators):
            # A second accelerator must not draw the masks of the first.
            generator.manual_seed(nth_seed(seed or 0, max(index - 1, 0)))
        _seeds.append(seed)

    def __exit__(self, *exception: object) -> None:
        _seeds.pop()
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)


def _generator(device: torch.device) -> torch.Generator:
    backend = torch.get_device_module(device)
    generator: torch.Generator = (
        mps_generator_of(backend)
        if device.type == "mps"
        else backend.default_generators[device.index]
    )
    return generator
