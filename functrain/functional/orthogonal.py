"""Muon: momentum, made nearly orthogonal."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.decay import AT_LEAST_0, FRACTION, DecayMask, checked_decay, with_decay
from functrain.functional.optimizer import Optimizer, Rule, Setting
from functrain.functional.tensors import Hyper, Rate, Tensors, each, fitted, named, zeros

# Keller Jordan's quintic, which has the steepest slope at 0 that still brings all values near 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315


@frozen
class Muon(Rule):
    name: ClassVar[str] = "muon"

    momentum: float
    nesterov: bool
    eps: float
    ns_steps: int
    ns_dtype: torch.dtype
    adjust_lr_fn: str
    weight_decay: float
    decay_mask: DecayMask | None

    def init(self, params: Tensors) -> Any:
        for name, param in params.items():
            if param.ndim < 2:
                raise ConfigError(
                    f"muon is for matrices, and {name!r} has shape {tuple(param.shape)}. Use "
                    "partition({'matrix': muon(), 'rest': adamw()}, "
                    "lambda name, param: 'matrix' if param.ndim == 2 else 'rest')."
                )
        return {"mean": zeros(params)}

    def _state_keys(self) -> set[str]:
        return {"mean"}

    def _settings(self) -> Mapping[str, Setting]:
        return {
            "momentum": Setting(self.momentum, FRACTION),
            "eps": Setting(self.eps, {"above": 0}),
            "weight_decay": Setting(self.weight_decay, AT_LEAST_0),
        }

    def _apply(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper
    ) -> tuple[Tensors, Any]:
        means, directions = dict(state["mean"]), []
        for name, grad in grads.items():
            momentum = fitted(hyper.get("momentum", self.momentum), grad)
            mean = means[name] = means[name].lerp(grad, 1 - momentum)
            matrix = (grad.lerp(mean, momentum) if self.nesterov else mean).flatten(1)
            direction = self._orthogonal(matrix.to(self.ns_dtype), hyper.get("eps", self.eps))
            directions.append(direction.to(grad.dtype).reshape(grad.shape) * self._gain(matrix))
        decay = hyper.get("weight_decay", self.weight_decay)
        slopes = with_decay(directions, decay, self.decay_mask, params, grads, lr)
        return named(grads, each(lr, "mul", slopes, -lr)), {"mean": means}

    def _orthogonal(self, matrix: Tensor, eps: Rate) -> Tensor:
        is_tall = matrix.shape[0] > matrix.shape[1]
        wide = matrix.T if is_tall else matrix
        wide = wide / wide.norm().clamp(min=fitted(eps, wide))
        for _ in range(self.ns_steps):
            gram = wide @ wide.T
            polynomial = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
            wide = torch.addmm(wide, polynomial, wide, beta=_A)
        return wide.T if is_tall else wide

    def _gain(self, matrix: Tensor) -> float:
        rows, columns = matrix.shape
        if self.adjust_lr_fn == "original":
            return math.sqrt(max(1, rows / columns))
        return 0.2 * math.sqrt(max(rows, columns))


def muon(
    *,
    momentum: float = 0.95,
    nesterov: bool = True,
    weight_decay: float = 0.1,
    decay_mask: DecayMask | None = None,
    eps: float = 1e-7,
    ns_steps: int = 5,
    ns_dtype: torch.dtype = torch.bfloat16,
    adjust_lr_fn: str = "original",
) -> Optimizer:
    """The update is `-lr * (gain * orthogonal(m) + weight_decay * p)`, as in `torch.optim.Muon`.

    It is for matrices, so use it inside `partition`. A convolution's kernel counts as a matrix
    with a row for each output channel.

    `m` is the running mean of the gradient, which decays by `momentum`. With `nesterov` it is mixed
    with the gradient once more. It is divided by its norm, or by `eps` if that is more, and
    `ns_steps` Newton-Schulz iterations in `ns_dtype` make it nearly orthogonal. The gain is
    `sqrt(max(1, rows / columns))`, unless `adjust_lr_fn` is "match_rms_adamw", with which AdamW's
    rates carry over. `weight_decay` and `decay_mask` are as in `adamw`.

    >>> init, update = muon(ns_dtype=torch.float32)
    >>> params = {"w": torch.zeros(2, 2)}
    >>> update({"w": torch.tensor([[30.0, 0], [0, 1]])}, init(params), params, 1.0)[0]["w"].diag()
    tensor([-0.69..., -1.12...])
    """
    checks.one_of("adjust_lr_fn", adjust_lr_fn, ["original", "match_rms_adamw"])
    if not (isinstance(ns_dtype, torch.dtype) and ns_dtype.is_floating_point):
        raise ConfigError(f"ns_dtype must be a dtype such as torch.float32, got {ns_dtype!r}")
    return Muon(
        checks.number("momentum", momentum, **FRACTION),
        checks.flag("nesterov", nesterov),
        checks.number("eps", eps, above=0),
        checks.whole("ns_steps", ns_steps),
        ns_dtype,
        adjust_lr_fn,
        *checked_decay(weight_decay, decay_mask),
    )
