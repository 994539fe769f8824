"""On which device a loaded tensor is made: where it was, unless the program has moved since.

A layout has a tensor's kind of device, and how far its index was from that of the weights. The
index itself would differ between ranks, and between one job and the next.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from functrain.serialization.layout import ObjectLayout, variants

HOST = torch.device("cpu")

# Where each weight is, by its object's name and its key.
Weights = Mapping[tuple[str, str], torch.device]


class Copier(ABC):
    """An object that copies what it loads, and so needs no second copy of that on a device."""

    @abstractmethod
    def _copied_keys(self) -> Collection[str]:
        """The keys of its state dict for which that holds."""


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def home_of(weights: Weights) -> torch.device | None:
    """The first accelerator that has any of the weights."""
    return min(
        filter(is_accelerator, set(weights.values())),
        key=lambda each: each.index or 0,
        default=None,
    )


def describe_device(device: torch.device, home: torch.device | None) -> dict[str, Any]:
    """For a layout. `home` is the weights' accelerator."""
    if not is_accelerator(device):
        return {}
    offset = 0 if home is None else (device.index or 0) - (home.index or 0)
    return {"device": device.type} | ({"device_offset": offset} if offset else {})


class Devices(NamedTuple):
    """By default, everything is made on the host.

    Args:
        home: What stands for the accelerator that the weights were on, of `visible` of its kind.
        was_on_the_host: The checkpoint names no accelerator, so it says nothing about one.
    """

    home: torch.device = HOST
    visible: int = 1
    was_on_the_host: bool = False

    @classmethod
    def of(cls, layouts: Mapping[str, ObjectLayout], weights: Weights) -> "Devices":
        """For a program with these weights. It has moved only if they show that."""
        home, was_on_the_host = home_of(weights), not any(map(_names_a_device, layouts.values()))
        has_moved = any(
            "device" in layouts[name]["tensors"].get(key, ())
            for name, key in weights
            if name in layouts
        )
        if home is None and not (was_on_the_host or has_moved):
            home = torch.accelerator.current_accelerator(check_available=True)
        visible = 1 if home is None else torch.accelerator.device_count()
        return cls(home or HOST, visible, was_on_the_host)

    def for_tensor(self, described: Mapping[str, Any], live: torch.device | None) -> torch.device:
        """`live` is where the object has the tensor that this one is to replace, if it has one."""
        was_on_one = "device" in described
        if live is not None and is_accelerator(live) and (was_on_one or self.was_on_the_host):
            return live
        if not was_on_one or self.home.index is None:
            return self.home if was_on_one else HOST
        index = self.home.index + described.get("device_offset", 0)
        return torch.device(self.home.type, index) if 0 <= index < self.visible else self.home


def _names_a_device(layout: ObjectLayout) -> bool:
    forms = variants(layout).values()
    return any("device" in each for form in forms for each in form["tensors"].values())
