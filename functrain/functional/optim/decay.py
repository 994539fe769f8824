"""Weight decay, which all the built-in descents have."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from functrain.core import checks
from functrain.functional.tensors import Rate, Tensors, each, fitted, is_zero, pick

DecayMask: TypeAlias = Callable[[str, Tensor], bool]


def checked_mask(mask: DecayMask | None) -> DecayMask | None:
    if mask is not None:
        checks.function("decay_mask", mask, "a function such as lambda name, p: p.ndim > 1")
    return mask


def decays(decay: Rate, mask: DecayMask | None, params: Tensors, names: Tensors) -> list[Any]:
    """The factor for each of the parameters in `names`."""
    return [
        fitted(decay, params[name]) if mask is None or mask(name, params[name]) else 0.0
        for name in names
    ]


def with_decay(
    slopes: Sequence[Tensor],
    decay: Rate,
    mask: DecayMask | None,
    params: Tensors,
    names: Tensors,
    lr: Rate,
) -> Sequence[Tensor]:
    """`slope + decay * param` for each of `names`."""
    if is_zero(decay):
        return slopes
    factors = decays(decay, mask, params, names)
    return each(lr, "add", slopes, each(lr, "mul", pick(params, names), factors))
