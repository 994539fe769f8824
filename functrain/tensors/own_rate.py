"""The rate of a loop that has no torch optimizer, and reads `state.lr` for itself."""

from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from functrain.errors import EffectError


class OwnRate:
    """`value` is the rate that the policy last set, if any.

    A loop that only left its optimizer out of `objects` looks the same at the start, and would
    train at the wrong rate. So torch's optimizers are watched until the first step is over.
    """

    def __init__(self) -> None:
        self.value: float | None = None
        self._hook: Any = None

    def set(self, value: float) -> None:
        if self.value is None:
            self._hook = register_optimizer_step_pre_hook(_refuse)
        self.value = value

    def stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def _refuse(optimizer: object, *arguments: object) -> None:
    raise EffectError(
        f"a policy sets the rate, and objects has no optimizer, so this {type(optimizer).__name__} "
        "would not follow it. Pass objects={..., 'optimizer': optimizer}."
    )
