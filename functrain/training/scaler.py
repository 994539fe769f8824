"""The fp16 loss scaler, which travels inside the optimizer's state and so cannot be forgotten."""

from typing import Any

import torch

_KEY = "grad_scaler"


def scaler_of(optimizer: torch.optim.Optimizer, device: torch.device) -> torch.amp.GradScaler:
    """The optimizer's scaler, which is made and hooked into its state dict on first use."""
    existing: torch.amp.GradScaler | None = getattr(optimizer, "_functrain_scaler", None)
    if existing is not None:
        return existing
    scaler = torch.amp.GradScaler(device.type)

    def save(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
        return {**state, _KEY: scaler.state_dict()}

    def load(optimizer: Any, state: dict[str, Any]) -> None:
        if state.get(_KEY):
            scaler.load_state_dict(state[_KEY])

    optimizer.register_state_dict_post_hook(save)
    optimizer.register_load_state_dict_pre_hook(load)
    # The step may be built after the runner has loaded the optimizer.
    load(optimizer, getattr(optimizer, "_functrain_extras", {}))
    vars(optimizer)["_functrain_scaler"] = scaler
    return scaler
