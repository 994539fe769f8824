"""Muon: momentum, made nearly orthogonal."""

import math
from typing import Any

import torch
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.optim.decay import DecayMask, checked_mask, with_decay
from functrain.functional.optim.pairs import Fraction, NonNegative, Optimizer, Positive, built_in
from functrain.functional.tensors import Rate, Tensors, each, fitted, named, zeros

# Keller Jordan's quintic, which has the steepest slope at 0 that still brings all values near 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315


def _init(params: Tensors) -> Any:
    for name, param in params.items():
        if param.ndim < 2:
            raise ConfigError(
                f"muon is for matrices, and {name!r} has shape {tuple(param.shape)}. Use "
                "partition({'matrix': muon(), 'rest': adamw()}, "
                "lambda name, param: 'matrix' if param.ndim == 2 else 'rest')."
            )
    return {"mean": zeros(params)}


def _update(
    grads: Tensors,
    state: Any,
    params: Tensors,
    lr: Rate,
    momentum: Fraction,
    nesterov: bool,
    eps: Positive,
    ns_steps: int,
    ns_dtype: torch.dtype,
    adjust_lr_fn: str,
    weight_decay: NonNegative,
    decay_mask: DecayMask | None,
) -> Any:
    means, directions = dict(state["mean"]), []
    for name, grad in grads.items():
        kept = fitted(momentum, grad)
        mean = means[name] = means[name].lerp(grad, 1 - kept)
        matrix = (grad.lerp(mean, kept) if nesterov else mean).flatten(1)
        direction = _orthogonal(matrix.to(ns_dtype), eps, ns_steps).to(grad.dtype)
        directions.append(direction.reshape(grad.shape) * _gain(matrix, adjust_lr_fn))
    slopes = with_decay(directions, weight_decay, decay_mask, params, grads, lr)
    return named(grads, each(lr, "mul", slopes, -lr)), {"mean": means}


def _orthogonal(matrix: Tensor, eps: Rate, steps: int) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=fitted(eps, wide))
    for _ in range(steps):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
        wide = torch.addmm(wide, polynomial, wide, beta=_A)
    return wide.T if is_tall else wide


def _gain(matrix: Tensor, adjust_lr_fn: str) -> float:
    rows, columns = matrix.shape
    if adjust_lr_fn == "original":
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
    return built_in(
        "muon",
        _init,
        _update,
        descends=True,
        momentum=momentum,
        nesterov=checks.flag("nesterov", nesterov),
        eps=eps,
        ns_steps=checks.whole("ns_steps", ns_steps),
        ns_dtype=ns_dtype,
        adjust_lr_fn=adjust_lr_fn,
        weight_decay=weight_decay,
        decay_mask=checked_mask(decay_mask),
    )
