"""Random keys. A key is the int64 pair `[seed, steps taken]`, and stays on the CPU.

Modules draw from torch's global generators, so a step seeds those from its key, and afterwards
puts them back as they were.
"""

import torch
from torch import Tensor

from functrain.tensors.random_streams import derive_seed
from functrain.tensors.torch_private import mps_generator_of

_ONE_STEP = torch.tensor([0, 1], dtype=torch.int64, device="cpu")


def new_key(seed: int) -> Tensor:
    return torch.tensor([seed, 0], dtype=torch.int64, device="cpu")


def next_key(key: Tensor) -> Tensor:
    return key + (_ONE_STEP if key.is_cpu else _ONE_STEP.to(key.device))


class Stream:
    """Inside, draws come from this key, or stack of keys, for one micro-batch of one rank.

    `like` is a tensor on the device that draws.
    """

    __slots__ = ("_generators", "_key", "_like", "_part", "_rank", "_states")

    def __init__(self, key: Tensor, like: Tensor, rank: int = 0, part: int = 0) -> None:
        self._key, self._like, self._rank, self._part = key, like, rank, part

    def __enter__(self) -> None:
        seed = derive_seed(self._key.tolist(), self._rank, self._part)
        self._generators = [torch.default_generator]
        if not self._like.is_cpu:
            self._generators.append(_generator(self._like.device))
        self._states = list(map(torch.Generator.get_state, self._generators))
        for generator in self._generators:
            generator.manual_seed(seed)

    def __exit__(self, *exception: object) -> None:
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
