"""Links that limit the gradients before a descent gets them."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from attrs import frozen

from functrain.core import checks
from functrain.functional.optimizer import Optimizer, Rule, Setting
from functrain.functional.tensors import Hyper, Rate, Tensors, all_fitted, each, named


@frozen
class ClipByGlobalNorm(Rule):
    name: ClassVar[str] = "clip_by_global_norm"
    descends: ClassVar[bool] = False

    max_norm: float

    def _settings(self) -> Mapping[str, Setting]:
        return {"max_norm": Setting(self.max_norm, {"above": 0})}

    def _apply(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper
    ) -> tuple[Tensors, Any]:
        if not grads:
            return grads, None
        slopes = list(grads.values())
        norm = torch.linalg.vector_norm(torch.stack(list(each(lr, "norm", slopes))))
        scale = (hyper.get("max_norm", self.max_norm) / (norm + 1e-6)).clamp(max=1.0)
        return named(grads, each(lr, "mul", slopes, scale)), None


def clip_by_global_norm(max_norm: float) -> Optimizer:
    """Scale all gradients by `min(1, max_norm / (norm + 1e-6))`, as `clip_grad_norm_` does.

    `max_norm` is the most that the norm of all gradients together may be.

    >>> grads = {"a": torch.tensor(3.0), "b": torch.tensor(4.0)}
    >>> clip_by_global_norm(1.0).update(grads, None, grads, 0.1)[0]
    {'a': tensor(0.6000), 'b': tensor(0.8000)}
    """
    return ClipByGlobalNorm(checks.number("max_norm", max_norm, above=0))


@frozen
class ClipByValue(Rule):
    name: ClassVar[str] = "clip_by_value"
    descends: ClassVar[bool] = False

    limit: float

    def _settings(self) -> Mapping[str, Setting]:
        return {"limit": Setting(self.limit, {"above": 0})}

    def _apply(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper
    ) -> tuple[Tensors, Any]:
        slopes, limit = list(grads.values()), hyper.get("limit", self.limit)
        raised = each(lr, "clamp_min", slopes, all_fitted(-limit, slopes))
        return named(grads, each(lr, "clamp_max", raised, all_fitted(limit, slopes))), None


def clip_by_value(limit: float) -> Optimizer:
    """Clamp every element of the gradients to within `limit` of 0, as `clip_grad_value_` does.

    >>> grads = {"w": torch.tensor([-3.0, 0.5])}
    >>> clip_by_value(1.0).update(grads, None, grads, 0.1)[0]
    {'w': tensor([-1.0000,  0.5000])}
    """
    return ClipByValue(checks.number("limit", limit, above=0))
