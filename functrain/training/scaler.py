"""The fp16 loss scaler, which travels inside the optimizers' state and so cannot be forgotten."""

from collections.abc import Sequence
from typing import Any

import torch

from functrain.training.gradients import Gradients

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


def left_to_unscale(
    scaler: torch.amp.GradScaler, parameters: list[torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    """With the scale on an accelerator, unscale the host's gradients, and return the others.

    The scaler would read its copy of the scale on the host before that has arrived. It still has
    to hear of an overflow, so one more gradient stands for the host's.
    """
    if device.type == "cpu" or not (strays := [each for each in parameters if each.is_cpu]):
        return parameters
    factor = 1 / scaler.get_scale()
    for gradient in (each.grad for each in strays if each.grad is not None):
        gradient.mul_(factor)
    witness = torch.zeros((), dtype=torch.float32, device=device)
    witness.grad = Gradients(strays).norm().to(witness)
    return [*(each for each in parameters if not each.is_cpu), witness]
