"""The built-in optimizers. Each matches its counterpart in torch."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from attrs import frozen
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.carry import Carry
from functrain.functional.optimizer import Optimizer
from functrain.functional.tensors import Rate, Tensors, each, in_float64, named, pick
from functrain.tensors.torch_private import FOREACH, fused_adam

DecayMask: TypeAlias = Callable[[str, Tensor], bool]


def _zeros(params: Tensors) -> Tensors:
    return {name: torch.zeros_like(param) for name, param in params.items()}


def _decays(decay: float, mask: DecayMask | None, params: Tensors, names: Tensors) -> list[float]:
    return [decay if mask is None or mask(name, params[name]) else 0.0 for name in names]


def _checked_mask(mask: DecayMask | None) -> DecayMask | None:
    if mask is not None:
        checks.function("decay_mask", mask, "a function such as lambda name, p: p.ndim > 1")
    return mask


@frozen
class Sgd(Optimizer):
    name: ClassVar[str] = "sgd"

    momentum: float
    nesterov: bool
    weight_decay: float
    decay_mask: DecayMask | None

    def init(self, params: Tensors) -> Any:
        return {"velocity": _zeros(params)} if self.momentum else None

    def update(self, grads: Tensors, state: Any, params: Tensors, lr: Rate) -> tuple[Tensors, Any]:
        slopes: Sequence[Tensor] = list(grads.values())
        if self.weight_decay:
            decays = _decays(self.weight_decay, self.decay_mask, params, grads)
            slopes = each(lr, "add", slopes, each(lr, "mul", pick(params, grads), decays))
        if self.momentum:
            velocity = each(lr, "mul", pick(state["velocity"], grads), self.momentum)
            velocity = each(lr, "add", velocity, slopes)
            state = {"velocity": state["velocity"] | named(grads, velocity)}
            if self.nesterov:
                slopes = each(lr, "add", slopes, velocity, alpha=self.momentum)
            else:
                slopes = velocity
        return named(grads, each(lr, "mul", slopes, -lr)), state


def sgd(
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    decay_mask: DecayMask | None = None,
) -> Optimizer:
    """`v = momentum * v + g`, and the update is `-lr * v`, or `-lr * (g + momentum * v)`.

    `g` includes `weight_decay * p` for the parameters where `decay_mask(name, p)` is true.

    >>> init, update = sgd(momentum=0.9, nesterov=True)
    >>> params = {"w": torch.zeros(())}
    >>> update({"w": torch.ones(())}, init(params), params, 0.1)[0]
    {'w': tensor(-0.1900)}
    """
    momentum = checks.number("momentum", momentum, minimum=0, below=1)
    if checks.flag("nesterov", nesterov) and not momentum:
        raise ConfigError("nesterov=True needs a momentum above 0, such as momentum=0.9")
    weight_decay = checks.number("weight_decay", weight_decay, minimum=0)
    return Sgd(momentum, nesterov, weight_decay, _checked_mask(decay_mask))


@frozen
class Adam(Optimizer):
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
        return {"counts": counts, "mean": _zeros(params), "square": _zeros(params)}

    def update(self, grads: Tensors, state: Any, params: Tensors, lr: Rate) -> tuple[Tensors, Any]:
        if not grads:
            return grads, state
        order = sorted(state["mean"])
        if len(grads) == len(order):
            counts = state["counts"] + 1
        else:
            counts = state["counts"] + torch.tensor([name in grads for name in order], device="cpu")
        slopes = list(grads.values())
        like = slopes[0]
        uniform = len({(slope.dtype, slope.device) for slope in slopes}) == 1
        if isinstance(lr, float) and uniform and (like.is_cpu or like.is_cuda):
            return self._fused(grads, state, params, lr, order, counts)
        rate = lr if isinstance(lr, Tensor) else like.new_full((), lr)
        return self._general(grads, state, params, rate, order, counts)

    def _general(
        self,
        grads: Tensors,
        state: Any,
        params: Tensors,
        lr: Tensor,
        order: list[str],
        counts: Tensor,
    ) -> tuple[Tensors, Any]:
        beta1, beta2 = self.betas
        # In float32, 1 - 0.999**t loses two digits. Only those with a gradient are used below.
        exact = in_float64(state["counts"], lr.device) + 1
        first, second = (1 - beta1**exact).to(lr), (1 - beta2**exact).sqrt().to(lr)
        # Stacked, or Inductor would compute the powers again inside each parameter's loop.
        factors = torch.stack([-lr * second / first, self.eps * second], dim=-1)
        by_name = dict(zip(order, factors, strict=True))
        decays = _decays(self.weight_decay, self.decay_mask, params, grads)
        updates, means, squares = {}, dict(state["mean"]), dict(state["square"])
        for (name, grad), decay in zip(grads.items(), decays, strict=True):
            size, floor = by_name[name].to(grad.device)
            mean = means[name] = means[name].lerp(grad, 1 - beta1)
            square = squares[name] = squares[name].lerp(grad * grad, 1 - beta2)
            if torch.is_grad_enabled():
                # The slope of sqrt at 0 is infinite, and would make every hyper-gradient NaN.
                square = square.clamp(min=torch.finfo(square.dtype).tiny)
            update = size * mean / (square.sqrt() + floor)
            updates[name] = update - lr * decay * params[name] if decay else update
        return updates, {"counts": counts, "mean": means, "square": squares}

    def _fused(
        self,
        grads: Tensors,
        state: Any,
        params: Tensors,
        lr: float,
        order: list[str],
        counts: Tensor,
    ) -> tuple[Tensors, Any]:
        """torch's kernel adds its step to the parameters. Here it adds it to the decay term."""
        # The kernel walks raw memory, so all four lists must have one layout.
        slopes = [grad.contiguous() for grad in grads.values()]
        decays = _decays(-lr * self.weight_decay, self.decay_mask, params, grads)
        updates = FOREACH["mul"]([params[name].contiguous() for name in grads], decays)
        means, squares = (
            [moments[name].clone(memory_format=torch.contiguous_format) for name in grads]
            for moments in (state["mean"], state["square"])
        )
        steps = counts.to(slopes[0].device, torch.float32, non_blocking=True).unbind()
        fused_adam(
            updates,
            slopes,
            means,
            squares,
            [],
            pick(dict(zip(order, steps, strict=True)), grads),
            lr=lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
        )
        return named(grads, updates), {
            "counts": counts,
            "mean": state["mean"] | named(grads, means),
            "square": state["square"] | named(grads, squares),
        }


def adam(*, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> Optimizer:
    """The update is `-lr * m / (sqrt(v) + eps)`, for the unbiased running means of g and g².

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
    """Adam's update, less `lr * weight_decay * p` wherever `decay_mask(name, p)` is true.

    >>> init, update = adamw(weight_decay=0.5, decay_mask=lambda name, p: p.ndim > 1)
    >>> params = {"weight": torch.ones(1, 1), "bias": torch.ones(1)}
    >>> update(params, init(params), params, 0.1)[0]
    {'weight': tensor([[-0.1500]]), 'bias': tensor([-0.1000])}
    """
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ConfigError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}")
    beta1, beta2 = (checks.number("each of betas", beta, minimum=0, below=1) for beta in betas)
    return Adam(
        (beta1, beta2),
        checks.number("eps", eps, minimum=0),
        checks.number("weight_decay", weight_decay, minimum=0),
        _checked_mask(decay_mask),
    )


@frozen
class ClipByGlobalNorm(Optimizer):
    name: ClassVar[str] = "clip_by_global_norm"

    max_norm: float

    def update(self, grads: Tensors, state: Any, params: Tensors, lr: Rate) -> tuple[Tensors, Any]:
        if not grads:
            return grads, None
        slopes = list(grads.values())
        norm = torch.linalg.vector_norm(torch.stack(list(each(lr, "norm", slopes))))
        scale = (self.max_norm / (norm + 1e-6)).clamp(max=1.0)
        return named(grads, each(lr, "mul", slopes, scale)), None


def clip_by_global_norm(max_norm: float) -> Optimizer:
    """Scale all gradients by `min(1, max_norm / (norm + 1e-6))`, as `clip_grad_norm_` does.

    >>> grads = {"a": torch.tensor(3.0), "b": torch.tensor(4.0)}
    >>> clip_by_global_norm(1.0).update(grads, None, grads, 0.1)[0]
    {'a': tensor(0.6000), 'b': tensor(0.8000)}
    """
    return ClipByGlobalNorm(checks.number("max_norm", max_norm, above=0))


@frozen
class ClipByValue(Optimizer):
    name: ClassVar[str] = "clip_by_value"

    limit: float

    def update(self, grads: Tensors, state: Any, params: Tensors, lr: Rate) -> tuple[Tensors, Any]:
        raised = each(lr, "clamp_min", list(grads.values()), -self.limit)
        return named(grads, each(lr, "clamp_max", raised, self.limit)), None


def clip_by_value(limit: float) -> Optimizer:
    """Clamp every element of the gradients to `[-limit, limit]`.

    >>> grads = {"w": torch.tensor([-3.0, 0.5])}
    >>> clip_by_value(1.0).update(grads, None, grads, 0.1)[0]
    {'w': tensor([-1.0000,  0.5000])}
    """
    return ClipByValue(checks.number("limit", limit, above=0))


@frozen
class Ema(Optimizer):
    name: ClassVar[str] = "ema"

    decay: float
    start_step: int

    def init(self, params: Tensors) -> Any:
        count = torch.zeros((), dtype=torch.int64, device="cpu")
        return {"count": count, "average": {name: p.clone() for name, p in params.items()}}

    def update(self, grads: Tensors, state: Any, params: Tensors, lr: Rate) -> tuple[Tensors, Any]:
        average, count = state["average"], state["count"]
        moved = params | named(grads, each(lr, "add", pick(params, grads), list(grads.values())))
        weight: float | list[Tensor]
        if isinstance(lr, float):
            weight = 1.0 if int(count) < self.start_step else 1 - self.decay
        else:
            steps = in_float64(count, lr.device)
            exact = torch.full_like(steps, 1 - self.decay).masked_fill(steps < self.start_step, 1.0)
            weight = [exact.to(each_average) for each_average in average.values()]
        new = each(lr, "lerp", list(average.values()), pick(moved, average), weight)
        return grads, {"count": count + 1, "average": named(average, new)}


def ema(decay: float, *, start_step: int = 0) -> Optimizer:
    """Keep `average = decay * average + (1 - decay) * weights`, which `averaged` reads.

    It ends a chain. For the first `start_step` updates the average is the live weights.

    >>> init, update = ema(0.9)
    >>> params = {"w": torch.zeros(())}
    >>> update({"w": torch.ones(())}, init(params), params, 0.1)[1]["average"]
    {'w': tensor(0.1000)}
    """
    return Ema(
        checks.number("decay", decay, minimum=0, below=1),
        checks.whole("start_step", start_step, minimum=0),
    )


def averaged(carry: Carry) -> Carry:
    """The carry with the average that `ema` keeps in place of its parameters, for evaluation.

    >>> from functrain import functional
    >>> carry = functional.init(torch.nn.Linear(1, 1), functional.chain(sgd(), ema(0.99)), seed=0)
    >>> averaged(carry).params["bias"] == carry.params["bias"]
    tensor([True])
    """
    if "ema" not in carry.opt_state:
        raise ConfigError("this carry holds no average. End the optimizer's chain with ema(decay).")
    average = carry.opt_state["ema"]["average"]
    return carry._replace(
        params={name: average.get(name, p).to(p.dtype) for name, p in carry.params.items()}
    )
