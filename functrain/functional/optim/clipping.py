"""Links that limit the gradients before a descent gets them."""

from typing import Any

from functrain.functional.optim.pairs import Optimizer, Positive, built_in, no_state
from functrain.functional.tensors import Rate, Tensors, all_fitted, each, global_norm, named


def _by_norm(grads: Tensors, state: None, params: Tensors, lr: Rate, max_norm: Positive) -> Any:
    if not grads:
        return grads, state
    slopes = list(grads.values())
    scale = (max_norm / (global_norm(slopes, lr) + 1e-6)).clamp(max=1.0)
    is_spread = len({slope.device for slope in slopes}) > 1
    factors = all_fitted(scale, slopes) if is_spread else scale
    return named(grads, each(lr, "mul", slopes, factors)), state


def clip_by_global_norm(max_norm: float) -> Optimizer:
    """Scale all gradients by `min(1, max_norm / (norm + 1e-6))`, as `clip_grad_norm_` does.

    `max_norm` is the most that the norm of all gradients together may be.

    >>> import torch
    >>> grads = {"a": torch.tensor(3.0), "b": torch.tensor(4.0)}
    >>> clip_by_global_norm(1.0).update(grads, None, grads, 0.1)[0]
    {'a': tensor(0.6000), 'b': tensor(0.8000)}
    """
    return built_in("clip_by_global_norm", no_state, _by_norm, descends=False, max_norm=max_norm)


def _by_value(grads: Tensors, state: None, params: Tensors, lr: Rate, limit: Positive) -> Any:
    slopes = list(grads.values())
    raised = each(lr, "clamp_min", slopes, all_fitted(-limit, slopes))
    return named(grads, each(lr, "clamp_max", raised, all_fitted(limit, slopes))), state


def clip_by_value(limit: float) -> Optimizer:
    """Clamp every element of the gradients to within `limit` of 0, as `clip_grad_value_` does.

    >>> import torch
    >>> grads = {"w": torch.tensor([-3.0, 0.5])}
    >>> clip_by_value(1.0).update(grads, None, grads, 0.1)[0]
    {'w': tensor([-1.0000,  0.5000])}
    """
    return built_in("clip_by_value", no_state, _by_value, descends=False, limit=limit)
