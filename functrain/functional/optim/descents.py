"""The built-in descents that go element by element: sgd, adam and lion."""

from typing import Any

import torch
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.optim.decay import DecayMask, checked_mask, decays, with_decay
from functrain.functional.optim.pairs import Fraction, NonNegative, Optimizer, built_in, no_state
from functrain.functional.tensors import (
    InPlace,
    Rate,
    Tensors,
    all_fitted,
    each,
    fitted,
    in_float64,
    is_zero,
    named,
    pick,
    zeros,
)
from functrain.tensors.devices import send
from functrain.tensors.torch_private import FOREACH, fused_adam


def _checked_betas(betas: tuple[float, float]) -> dict[str, Any]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ConfigError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}")
    beta1, beta2 = (checks.number("each of betas", beta, minimum=0, below=1) for beta in betas)
    return {"beta1": beta1, "beta2": beta2}


def _decay(weight_decay: float, decay_mask: DecayMask | None) -> dict[str, Any]:
    return {"weight_decay": weight_decay, "decay_mask": checked_mask(decay_mask)}


def _plain_update(
    grads: Tensors,
    state: None,
    params: Tensors,
    lr: Rate,
    weight_decay: NonNegative,
    decay_mask: DecayMask | None,
) -> Any:
    slopes = with_decay(list(grads.values()), weight_decay, decay_mask, params, grads, lr)
    return named(grads, each(lr, "mul", slopes, -lr)), state


def _momentum_init(params: Tensors) -> Any:
    return {"velocity": zeros(params)}


def _momentum_update(
    grads: Tensors,
    state: Any,
    params: Tensors,
    lr: Rate,
    momentum: Fraction,
    nesterov: bool,
    weight_decay: NonNegative,
    decay_mask: DecayMask | None,
) -> Any:
    slopes = with_decay(list(grads.values()), weight_decay, decay_mask, params, grads, lr)
    kept = all_fitted(momentum, slopes)
    velocity = each(lr, "add", each(lr, "mul", pick(state["velocity"], grads), kept), slopes)
    if not nesterov:
        slopes = velocity
    elif isinstance(kept, list):
        slopes = each(lr, "addcmul", slopes, velocity, kept)
    else:
        slopes = each(lr, "add", slopes, velocity, alpha=kept)
    updates = named(grads, each(lr, "mul", slopes, -lr))
    return updates, {"velocity": state["velocity"] | named(grads, velocity)}


def sgd(
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    decay_mask: DecayMask | None = None,
) -> Optimizer:
    """`v = momentum * v + g`, and the update is `-lr * v`, as in `torch.optim.SGD`.

    With `nesterov` the update is `-lr * (g + momentum * v)`. A `momentum` of 0 is plain gradient
    descent. `g` includes `weight_decay` times `p` wherever `decay_mask` says, as in `adamw`.

    >>> init, update = sgd(momentum=0.9, nesterov=True)
    >>> params = {"w": torch.zeros(())}
    >>> update({"w": torch.ones(())}, init(params), params, 0.1)[0]
    {'w': tensor(-0.1900)}
    """
    momentum = checks.number("momentum", momentum, minimum=0, below=1)
    if checks.flag("nesterov", nesterov) and not momentum:
        raise ConfigError("nesterov=True needs a momentum above 0, such as momentum=0.9")
    options = _decay(weight_decay, decay_mask)
    if not momentum:
        return built_in("sgd", no_state, _plain_update, descends=True, **options)
    options = {"momentum": momentum, "nesterov": nesterov, **options}
    return built_in("sgd", _momentum_init, _momentum_update, descends=True, **options)


def _adam_init(params: Tensors) -> Any:
    """Like torch, it counts each parameter's updates, as a branch may lie unused for a while.

    The counts are one vector, in the order of the sorted names.
    """
    counts = torch.zeros(len(params), dtype=torch.int64, device="cpu")
    return {"counts": counts, "mean": zeros(params), "square": zeros(params)}


def _adam_update(
    grads: Tensors,
    state: Any,
    params: Tensors,
    lr: Rate,
    beta1: Fraction,
    beta2: Fraction,
    eps: NonNegative,
    weight_decay: NonNegative,
    decay_mask: DecayMask | None,
) -> Any:
    if not grads:
        return grads, state
    counts = state["counts"]
    if len(grads) == len(state["mean"]):
        counts = counts + 1
    else:
        used = torch.tensor([name in grads for name in sorted(state["mean"])], device="cpu")
        counts = counts + send(used, counts.device)
    like = next(iter(grads.values()))
    numbers = beta1, beta2, eps
    uniform = len({(slope.dtype, slope.device) for slope in grads.values()}) == 1
    if isinstance(lr, float) and uniform and (like.is_cpu or like.is_cuda):
        factors = decays(-lr * weight_decay, decay_mask, params, grads)
        updates, means, squares = _fused_adam(grads, state, params, lr, factors, counts, *numbers)
    else:
        rate = lr if isinstance(lr, Tensor) else like.new_full((), lr)
        factors = decays(weight_decay, decay_mask, params, grads)
        updates, means, squares = _plain_adam(grads, state, params, rate, factors, *numbers)
    moments = {"mean": state["mean"] | means, "square": state["square"] | squares}
    return updates, {"counts": counts, **moments}


def _plain_adam(
    grads: Tensors,
    state: Any,
    params: Tensors,
    lr: Tensor,
    each_decay: list[Any],
    beta1: Rate,
    beta2: Rate,
    eps: Rate,
) -> tuple[Tensors, Tensors, Tensors]:
    # In float32, 1 - 0.999**t loses two digits. Only those with a gradient are used below.
    exact = in_float64(state["counts"], lr.device) + 1
    first = (1 - fitted(beta1, exact) ** exact).to(lr)
    second = (1 - fitted(beta2, exact) ** exact).sqrt().to(lr)
    # Stacked, or Inductor would compute the powers again inside each parameter's loop.
    factors = torch.stack([-lr * second / first, eps * second], dim=-1)
    by_name = dict(zip(sorted(state["mean"]), factors, strict=True))
    updates, means, squares = {}, {}, {}
    for (name, grad), decay in zip(grads.items(), each_decay, strict=True):
        (size, floor), rate = by_name[name].to(grad.device), lr.to(grad.device)
        mean = means[name] = state["mean"][name].lerp(grad, fitted(1 - beta1, grad))
        square = squares[name] = state["square"][name].lerp(grad * grad, fitted(1 - beta2, grad))
        if torch.is_grad_enabled():
            # The slope of sqrt at 0 is infinite, and would make every hyper-gradient NaN.
            square = square.clamp(min=torch.finfo(square.dtype).tiny)
        update = size * mean / (square.sqrt() + floor)
        updates[name] = update if is_zero(decay) else update - rate * decay * params[name]
    return updates, means, squares


def _fused_adam(
    grads: Tensors,
    state: Any,
    params: Tensors,
    lr: float,
    factors: list[Any],
    counts: Tensor,
    beta1: Any,
    beta2: Any,
    eps: Any,
) -> tuple[Tensors, Tensors, Tensors]:
    """torch's kernel adds its step to the parameters. Here it adds it to the decay term."""
    # The kernel walks raw memory, so all four lists must have one layout.
    slopes = [grad.contiguous() for grad in grads.values()]
    updates = FOREACH["mul"]([params[name].contiguous() for name in grads], factors)
    own: Any = Tensor.contiguous if type(lr) is InPlace else Tensor.clone
    means, squares = (
        [own(moments[name], memory_format=torch.contiguous_format) for name in grads]
        for moments in (state["mean"], state["square"])
    )
    if type(lr) is InPlace:
        torch.autograd.graph.increment_version(means)  # The kernel does not say so itself.
    steps = counts.to(slopes[0].device, torch.float32, non_blocking=True).unbind()
    fused_adam(
        updates,
        slopes,
        means,
        squares,
        [],
        pick(dict(zip(sorted(state["mean"]), steps, strict=True)), grads),
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=0.0,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )
    return named(grads, updates), named(grads, means), named(grads, squares)


def adam(*, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> Optimizer:
    """The update is `-lr * m / (sqrt(v) + eps)`, as in `torch.optim.Adam`.

    `m` and `v` are the unbiased running means of g and g², which decay by the two `betas`. `eps`
    keeps the divisor above 0.

    >>> init, update = adam()
    >>> params = {"w": torch.zeros(())}
    >>> update({"w": torch.tensor(7.0)}, init(params), params, 0.1)[0]
    {'w': tensor(-0.1000)}
    """
    return adamw(betas=betas, eps=eps, weight_decay=0.0)


def adamw(
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    decay_mask: DecayMask | None = None,
) -> Optimizer:
    """Adam's update, less `lr * weight_decay * p`, as in `torch.optim.AdamW`.

    `betas` and `eps` are as in `adam`. `weight_decay` applies to the parameters for which the
    function `decay_mask` of `(name, p)` is true, by default all. Its default is torch's, which is
    100 times that of `optax.adamw`.

    >>> init, update = adamw(weight_decay=0.5, decay_mask=lambda name, p: p.ndim > 1)
    >>> params = {"weight": torch.ones(1, 1), "bias": torch.ones(1)}
    >>> update(params, init(params), params, 0.1)[0]
    {'weight': tensor([[-0.1500]]), 'bias': tensor([-0.1000])}
    """
    options = {**_checked_betas(betas), "eps": eps, **_decay(weight_decay, decay_mask)}
    return built_in("adam", _adam_init, _adam_update, descends=True, **options)


def _lion_init(params: Tensors) -> Any:
    return {"mean": zeros(params)}


def _lion_update(
    grads: Tensors,
    state: Any,
    params: Tensors,
    lr: Rate,
    beta1: Fraction,
    beta2: Fraction,
    weight_decay: NonNegative,
    decay_mask: DecayMask | None,
) -> Any:
    slopes, old = list(grads.values()), pick(state["mean"], grads)
    mixed, means = (
        each(lr, "lerp", old, slopes, all_fitted(1 - beta, slopes)) for beta in (beta1, beta2)
    )
    # torch's sign of NaN is 0, with which a ruined run would stand still and look healthy.
    zero_or_nan = each(lr, "clamp_max", each(lr, "clamp_min", mixed, 0), 0)
    signs = each(lr, "add", each(lr, "sign", mixed), zero_or_nan)
    signs = with_decay(signs, weight_decay, decay_mask, params, grads, lr)
    updates = named(grads, each(lr, "mul", signs, -lr))
    return updates, {"mean": state["mean"] | named(grads, means)}


def lion(
    *,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 1e-3,
    decay_mask: DecayMask | None = None,
) -> Optimizer:
    """The update is `-lr * (sign(b1 * m + (1 - b1) * g) + weight_decay * p)`, as in `optax.lion`.

    `betas` is `(b1, b2)`, and after the update `m = b2 * m + (1 - b2) * g`. `weight_decay` and
    `decay_mask` are as in `adamw`.

    >>> init, update = lion()
    >>> params = {"w": torch.zeros(2)}
    >>> update({"w": torch.tensor([7.0, -0.1])}, init(params), params, 0.1)[0]
    {'w': tensor([-0.1000,  0.1000])}
    """
    options = _checked_betas(betas) | _decay(weight_decay, decay_mask)
    return built_in("lion", _lion_init, _lion_update, descends=True, **options)
