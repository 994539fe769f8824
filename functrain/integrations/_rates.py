"""Watches optimizers whose rates a host's scheduler may move too."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from functrain.core.effects import Effect, EnterStage, SetRate, StepObject
from functrain.errors import EffectError
from functrain.integrations._skips import SkipWatch
from functrain.tensors.param_groups import is_optimizer


class RateWatch:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._named = {name: each for name, each in objects.items() if is_optimizer(each)}
        self._optimizers = list(self._named.values())
        self._hooks: list[Any] = []
        self._applied: dict[str, Any] = {}
        self._as_set: list[Any] | None = None

    @property
    def stepped(self) -> bool:
        """Whether any optimizer has stepped since `take_applied`."""
        return bool(self._applied)

    def watch(self, scaler: Any) -> None:
        self.skips = SkipWatch(self._optimizers, scaler)
        for name, wrapped in self._named.items():
            # A wrapper, or an object that only looks like an optimizer, has nowhere to keep a hook.
            with suppress(AttributeError):
                optimizer = getattr(wrapped, "optimizer", wrapped)
                hook = partial(self._before_update, name)
                self._hooks.append(optimizer.register_step_pre_hook(hook))

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_update(self, name: str, optimizer: Any, *arguments: object) -> None:
        self.skips.before_update(optimizer)
        rate = optimizer.param_groups[0].get("lr")
        self._applied[name] = rate.clone() if torch.is_tensor(rate) else rate

    def take_applied(self) -> Any:
        """The rate at the update, or a dict of several. A host's scheduler has moved on by now."""
        applied, self._applied = self._applied, {}
        if len(self._named) < 2:
            return next(iter(applied.values()), None)
        return {
            name: each.param_groups[0].get("lr") for name, each in self._named.items()
        } | applied

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _rates(self) -> list[Any]:
        # A tensor may be on a device, and looking at it would make the host wait.
        return [None if torch.is_tensor(g.get("lr")) else g.get("lr") for g in self._groups()]

    def note(self, effect: Effect) -> None:
        """Remember the rates as the policy left them, once it has set one."""
        sets_rate = isinstance(effect, SetRate) and effect.setting == "lr"
        if sets_rate or (self._as_set is not None and isinstance(effect, StepObject)):
            self._as_set = self._rates()
        elif isinstance(effect, EnterStage):  # which may leave the rate to the host
            self._as_set = None

    def keep_the_policys(self, *, overrule: bool) -> None:
        """Undo what a host's scheduler did to the rates that the policy set, or else refuse it."""
        rows = zip(self._groups(), self._as_set or (), self._rates(), strict=False)
        for group, ours, found in rows:
            if overrule and ours is not None:
                group["lr"] = ours
            elif found != ours:
                raise EffectError(
                    f"the policy set the learning rate to {ours}, and something else changed it to "
                    f"{found}. Remove the host's scheduler, or follow_schedule."
                )
