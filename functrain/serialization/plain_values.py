"""Gives `state_dict` and `load_state_dict` to tensors and random generators, which lack them."""

import random
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from functrain.serialization.devices import Copier
from functrain.tensors.torch_private import parameters_of

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def adapted(value: Any) -> Any:
    """Anything else is returned as it is."""
    if isinstance(value, torch.Tensor) and (value.requires_grad or isinstance(value, nn.Parameter)):
        module = nn.Module()  # so that it counts as weights, and its optimizer knows it by name
        parameters_of(module)["value"] = value
        return module
    if isinstance(value, torch.Tensor):
        return _Tensor(value)
    return _Generator(value) if isinstance(value, GENERATORS) else value


class _Tensor(Copier):
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def _copied_keys(self) -> Collection[str]:
        return ("value",)

    def state_dict(self) -> dict[str, Any]:
        return {"value": self._tensor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (shape := state["value"].shape) != self._tensor.shape:
            raise ValueError(
                f"it has the shape {tuple(self._tensor.shape)}, and was saved with {tuple(shape)}. "
                "Put a tensor that is replaced or resized into a Box"
            )
        self._tensor.copy_(state["value"])


class _Generator:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {"state": generator_state(self._generator)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        set_generator_state(self._generator, state["state"])


def generator_state(generator: Any) -> Any:
    """It has no tensor or array, so that a rollback leaves it alone, as it does the global ones."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    return _listed(
        generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    )


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(each) for key, each in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
