"""Finds the updates that an fp16 scaler skipped, which the hosts miss or do not say."""

from collections.abc import Sequence
from typing import Any

import torch


class SkipWatch:
    """A fused optimizer is called even for an update that it is to skip, with a flag on the device.

    Reading that makes nobody wait. For any other optimizer the scaler has waited already, and a
    skip is a fall in its scale.
    """

    def __init__(self, optimizers: Sequence[Any], scaler: Any) -> None:
        self._is_fused = all(each.param_groups[0].get("fused") for each in optimizers)
        is_needed = scaler is not None and scaler.is_enabled() and not self._is_fused
        self._scaler = scaler if is_needed else None
        self._scale = scaler.get_scale() if is_needed else None
        self._flags: list[torch.Tensor] = []

    def before_update(self, optimizer: Any) -> None:
        if self._is_fused and (flag := getattr(optimizer, "found_inf", None)) is not None:
            self._flags.append(flag)

    def scale_has_fallen(self) -> bool:
        return self._scaler is not None and bool(self._scaler.get_scale() < self._scale)

    def take(self) -> torch.Tensor | float | None:
        """1 if an update was skipped since the last call, or else 0. None without a scaler."""
        if self._scaler is not None:
            before, self._scale = self._scale, self._scaler.get_scale()
            return float(self._scale < before)
        flags, self._flags = self._flags, []
        return torch.stack(flags).any().float() if flags else None
