"""Small operations on tensors by name."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from functrain.tensors.devices import send, widest_float
from functrain.tensors.torch_private import FOREACH
from functrain.tensors.weighing import leading

T = TypeVar("T")

Tensors: TypeAlias = dict[str, Tensor]

# A step hands its optimizer a float only when it is eager, unstacked and not differentiable.
# Rules take that as leave to use in-place and foreach operations on their own temporaries.
Rate: TypeAlias = float | Tensor
# The numbers that replace an optimizer's own. They are tensors wherever the rate is one.
Hyper: TypeAlias = Mapping[str, Rate]

_HALF = (torch.float16, torch.bfloat16)


class InPlace(float):
    """A rate that also gives leave to overwrite the optimizer's state, which was donated."""


def widened(tensors: Tensors) -> Tensors:
    """Half precision becomes float32, in which slow averages and small updates survive."""
    return {name: t.float() if t.dtype in _HALF else t for name, t in tensors.items()}


def in_float64(counter: Tensor, device: torch.device) -> Tensor:
    """A counter of the carry's on `device`, without waiting, or on the host if that lacks float64.

    Send nothing that a graph has computed: Inductor may reuse its memory while the copy is queued.
    """
    has_float64 = widest_float(device) is torch.float64
    return (send(counter, device) if has_float64 else counter.cpu()).double()


def pick(values: dict[str, T], names: Tensors) -> list[T]:
    return [values[name] for name in names]


def named(names: Tensors, values: Sequence[Tensor]) -> Tensors:
    return dict(zip(names, values, strict=True))


def each(lr: Rate, operation: str, *arguments: Any, **options: Any) -> Sequence[Tensor]:
    """Apply `torch.<operation>` along lists of tensors. Other arguments are shared.

    One foreach call is fastest, but vmap has no rules for those.
    """
    if not arguments[0]:
        return []
    if isinstance(lr, float):
        results: Sequence[Tensor] = FOREACH[operation](*arguments, **options)
        return results
    size = len(arguments[0])
    columns = [item if isinstance(item, list | tuple) else [item] * size for item in arguments]
    rows = zip(*columns, strict=True)
    return [
        getattr(torch, operation)(first, *_beside(first, rest), **options) for first, *rest in rows
    ]


def _beside(tensor: Tensor, others: Sequence[Any]) -> list[Any]:
    """A model may be on several devices, and its rate is on one."""
    return [send(each, tensor.device) if isinstance(each, Tensor) else each for each in others]


def zeros(params: Tensors) -> Tensors:
    return {name: torch.zeros_like(param) for name, param in params.items()}


def fitted(number: Rate, like: Tensor) -> Any:
    """A hyperparameter that leaves the dtype and the device of what it scales as they are."""
    return number if isinstance(number, int | float) else number.to(like)


def all_fitted(number: Rate, likes: Sequence[Tensor]) -> Any:
    """The same, as an argument of `each`."""
    return [number.to(like) for like in likes] if isinstance(number, Tensor) else number


def is_zero(number: Rate) -> bool:
    """Whether a term can be left out. A tensor's value may be another in the next step."""
    return not isinstance(number, Tensor) and not number


def global_norm(tensors: Sequence[Tensor], lr: Rate) -> Tensor:
    norms, device = each(lr, "norm", tensors), tensors[0].device
    joined = torch.stack([own if own.device == device else send(own, device) for own in norms])
    norm: Tensor = torch.linalg.vector_norm(joined)
    return norm


def if_else(condition: Tensor, new: Tensor, old: Tensor | float) -> Tensor:
    """`torch.where` for one condition, or one for each member."""
    return new if new is old else torch.where(leading(condition, new), new, old)
