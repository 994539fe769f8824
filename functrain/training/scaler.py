"""The fp16 loss scaler, which travels inside the optimizers' state and so cannot be forgotten."""

from collections.abc import Sequence
from typing import Any

import torch

_KEY, _ATTRIBUTE = "grad_scaler", "_functrain_scaler"


def scaler_of(optimizers: Sequence[Any], device: torch.device) -> torch.amp.GradScaler:
    """The one scaler of these optimizers, which is made on first use.

    Each of them saves it, so a resume does not depend on their order.
    """
    existing = [getattr(each, _ATTRIBUTE) for each in optimizers if hasattr(each, _ATTRIBUTE)]
    scaler: torch.amp.GradScaler = existing[0] if existing else torch.amp.GradScaler(device.type)

    def save(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
        return {**state, _KEY: scaler.state_dict()}

    def load(optimizer: Any, state: dict[str, Any]) -> None:
        if state.get(_KEY):
            scaler.load_state_dict(state[_KEY])

    for optimizer in optimizers:
        if hasattr(optimizer, _ATTRIBUTE):
            continue
        optimizer.register_state_dict_post_hook(save)
        optimizer.register_load_state_dict_pre_hook(load)
        if not existing:  # The step may be built after the runner has loaded the optimizer.
            load(optimizer, getattr(optimizer, "_functrain_extras", {}))
        vars(optimizer)[_ATTRIBUTE] = scaler
    return scaler
