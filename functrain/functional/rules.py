"""The built-in descents that go element by element: sgd, adam and lion."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.decay import (
    AT_LEAST_0,
    FRACTION,
    DecayMask,
    checked_decay,
    decays,
    with_decay,
)
from functrain.functional.optimizer import Optimizer, Rule, Setting
from functrain.functional.tensors import (
    Hyper,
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
from functrain.tensors.torch_private import FOREACH, fused_adam


def _checked_betas(betas: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ConfigError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}")
    beta1, beta2 = (checks.number("each of betas", beta, **FRACTION) for beta in betas)
    return beta1, beta2


@frozen
class Sgd(Rule):
    name: ClassVar[str] = "sgd"

    momentum: float
    nesterov: bool
    weight_decay: float
    decay_mask: DecayMask | None

    def init(self, params: Tensors) -> Any:
        return {"velocity": zeros(params)} if self.momentum else None

    def _state_keys(self) -> set[str]:
        return {"velocity"} if self.momentum else set()

    def _settings(self) -> Mapping[str, Setting]:
        momentum = {"momentum": Setting(self.momentum, FRACTION)} if self.momentum else {}
        return momentum | {"weight_decay": Setting(self.weight_decay, AT_LEAST_0)}

    def _apply(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper
    ) -> tuple[Tensors, Any]:
        decay = hyper.get("weight_decay", self.weight_decay)
        slopes = with_decay(list(grads.values()), decay, self.decay_mask, params, grads, lr)
        if self.momentum:
            momentum = all_fitted(hyper.get("momentum", self.momentum), slopes)
            velocity = each(lr, "mul", pick(state["velocity"], grads), momentum)
            velocity = each(lr, "add", velocity, slopes)
            state = {"velocity": state["velocity"] | named(grads, velocity)}
            if not self.nesterov:
                slopes = velocity
            elif isinstance(momentum, list):
                slopes = each(lr, "addcmul", slopes, velocity, momentum)
            else:
                slopes = each(lr, "add", slopes, velocity, alpha=momentum)
        return named(grads, each(lr, "mul", slopes, -lr)), state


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
    momentum = checks.number("momentum", momentum, **FRACTION)
    if checks.flag("nesterov", nesterov) and not momentum:
        raise ConfigError("nesterov=True needs a momentum above 0, such as momentum=0.9")
    return Sgd(momentum, nesterov, *checked_decay(weight_decay, decay_mask))


@frozen
class Adam(Rule):
    """Like torch, it counts each parameter's updates, as a branch may lie unused for a while.

    The counts are one vector, in the order of the sorted names, and stay on the CPU so that
    reading them never waits for a device.
    """

    name: ClassVar[str] = "adam"

    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decay_mask: DecayMask | None

    def init(self, params: Tensors) -> Any:
        counts = torch.zeros(len(params), dtype=torch.int64, device="cpu")
        return {"counts": counts, "mean": zeros(params), "square": zeros(params)}

    def _state_keys(self) -> set[str]:
        return {"counts", "mean", "square"}

    def _settings(self) -> Mapping[str, Setting]:
        return {
            "beta1": Setting(self.betas[0], FRACTION),
            "beta2": Setting(self.betas[1], FRACTION),
            "eps": Setting(self.eps, AT_LEAST_0),
            "weight_decay": Setting(self.weight_decay, AT_LEAST_0),
        }

    def _carried_over(self, old: Any, new: Any, names: Collection[str]) -> Any:
        before = dict(zip(sorted(old["mean"]), old["counts"].tolist(), strict=True))
        counts = new["counts"].new_tensor([before.get(name, 0) for name in sorted(new["mean"])])
        return super()._carried_over(old | {"counts": counts}, new, names)

    def _apply(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper
    ) -> tuple[Tensors, Any]:
        if not grads:
            return grads, state
        order = sorted(state["mean"])
        if len(grads) == len(order):
            counts = state["counts"] + 1
        else:
            counts = state["counts"] + torch.tensor([name in grads for name in order], device="cpu")
        own = {"beta1": self.betas[0], "beta2": self.betas[1], "eps": self.eps}
        numbers = {**own, "weight_decay": self.weight_decay, **hyper}
        slopes = list(grads.values())
        like = slopes[0]
        uniform = len({(slope.dtype, slope.device) for slope in slopes}) == 1
        if isinstance(lr, float) and uniform and (like.is_cpu or like.is_cuda):
            return self._fused(grads, state, params, lr, numbers, order, counts)
        rate = lr if isinstance(lr, Tensor) else like.new_full((), lr)
        return self._general(grads, state, params, rate, numbers, order, counts)

    def _general(
        self,
        grads: Tensors,
        state: Any,
        params: Tensors,
        lr: Tensor,
        numbers: Hyper,
        order: list[str],
        counts: Tensor,
    ) -> tuple[Tensors, Any]:
        beta1, beta2 = numbers["beta1"], numbers["beta2"]
        # In float32, 1 - 0.999**t loses two digits. Only those with a gradient are used below.
        exact = in_float64(state["counts"], lr.device) + 1
        first = (1 - fitted(beta1, exact) ** exact).to(lr)
        second = (1 - fitted(beta2, exact) ** exact).sqrt().to(lr)
        # Stacked, or Inductor would compute the powers again inside each parameter's loop.
        factors = torch.stack([-lr * second / first, numbers["eps"] * second], dim=-1)
        by_name = dict(zip(order, factors, strict=True))
        each_decay = decays(numbers["weight_decay"], self.decay_mask, params, grads)
        updates, means, squares = {}, dict(state["mean"]), dict(state["square"])
        for (name, grad), decay in zip(grads.items(), each_decay, strict=True):
            size, floor = by_name[name].to(grad.device)
            mean = means[name] = means[name].lerp(grad, fitted(1 - beta1, grad))
            square = squares[name] = squares[name].lerp(grad * grad, fitted(1 - beta2, grad))
            if torch.is_grad_enabled():
                # The slope of sqrt at 0 is infinite, and would make every hyper-gradient NaN.
                square = square.clamp(min=torch.finfo(square.dtype).tiny)
            update = size * mean / (square.sqrt() + floor)
            updates[name] = update if is_zero(decay) else update - lr * decay * params[name]
        return updates, {"counts": counts, "mean": means, "square": squares}

    def _fused(
        self,
        grads: Tensors,
        state: Any,
        params: Tensors,
        lr: float,
        numbers: Mapping[str, Any],
        order: list[str],
        counts: Tensor,
    ) -> tuple[Tensors, Any]:
        """torch's kernel adds its step to the parameters. Here it adds it to the decay term."""
        # The kernel walks raw memory, so all four lists must have one layout.
        slopes = [grad.contiguous() for grad in grads.values()]
        factors = decays(-lr * numbers["weight_decay"], self.decay_mask, params, grads)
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
            pick(dict(zip(order, steps, strict=True)), grads),
            lr=lr,
            beta1=numbers["beta1"],
            beta2=numbers["beta2"],
            weight_decay=0.0,
            eps=numbers["eps"],
            amsgrad=False,
            maximize=False,
        )
        return named(grads, updates), {
            "counts": counts,
            "mean": state["mean"] | named(grads, means),
            "square": state["square"] | named(grads, squares),
        }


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
    function `decay_mask` of `(name, p)` is true, by default all.

    >>> init, update = adamw(weight_decay=0.5, decay_mask=lambda name, p: p.ndim > 1)
    >>> params = {"weight": torch.ones(1, 1), "bias": torch.ones(1)}
    >>> update(params, init(params), params, 0.1)[0]
    {'weight': tensor([[-0.1500]]), 'bias': tensor([-0.1000])}
    """
    eps = checks.number("eps", eps, minimum=0)
    return Adam(_checked_betas(betas), eps, *checked_decay(weight_decay, decay_mask))


@frozen
class Lion(Rule):
    name: ClassVar[str] = "lion"

    betas: tuple[float, float]
    weight_decay: float
    decay_mask: DecayMask | None

    def init(self, params: Tensors) -> Any:
        return {"mean": zeros(params)}

    def _state_keys(self) -> set[str]:
        return {"mean"}

    def _settings(self) -> Mapping[str, Setting]:
        return {
            "beta1": Setting(self.betas[0], FRACTION),
            "beta2": Setting(self.betas[1], FRACTION),
            "weight_decay": Setting(self.weight_decay, AT_LEAST_0),
        }

    def _apply(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper
    ) -> tuple[Tensors, Any]:
        slopes, old = list(grads.values()), pick(state["mean"], grads)
        mixed, means = (
            each(lr, "lerp", old, slopes, all_fitted(1 - hyper.get(key, beta), slopes))
            for key, beta in zip(("beta1", "beta2"), self.betas, strict=True)
        )
        # torch's sign of NaN is 0, with which a ruined run would stand still and look healthy.
        zero_or_nan = each(lr, "clamp_max", each(lr, "clamp_min", mixed, 0), 0)
        signs = each(lr, "add", each(lr, "sign", mixed), zero_or_nan)
        decay = hyper.get("weight_decay", self.weight_decay)
        signs = with_decay(signs, decay, self.decay_mask, params, grads, lr)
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
    return Lion(_checked_betas(betas), *checked_decay(weight_decay, decay_mask))
