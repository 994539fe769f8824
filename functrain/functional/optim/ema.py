"""A running average of the weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functrain.core import checks
from functrain.functional.optim.pairs import Fraction, Optimizer, built_in
from functrain.functional.tensors import Rate, Tensors, each, fitted, in_float64, named, pick

EMA = "ema"


def _init(params: Tensors) -> Any:
    count = torch.zeros((), dtype=torch.int64, device="cpu")
    return {"count": count, "average": {name: p.clone() for name, p in params.items()}}


def _update(
    updates: Tensors, state: Any, params: Tensors, lr: Rate, decay: Fraction, start_step: int
) -> Any:
    count = state["count"]
    old = {name: average for name, average in state["average"].items() if name in params}
    sums = each(lr, "add", pick(params, updates), list(updates.values()))
    moved = params | named(updates, sums)
    weight: Rate | list[Tensor]
    if isinstance(lr, float) and count.is_cpu:
        weight = 1.0 if int(count) < start_step else 1 - decay
    else:
        steps = in_float64(count, (lr if isinstance(lr, Tensor) else count).device)
        later = torch.zeros_like(steps) + (1 - fitted(decay, steps))
        exact = later.masked_fill(steps < start_step, 1.0)
        weight = [exact.to(average) for average in old.values()]
    new = each(lr, "lerp", list(old.values()), pick(moved, old), weight)
    return updates, {"count": count + 1, "average": state["average"] | named(old, new)}


def ema(decay: float, *, start_step: int = 0) -> Optimizer:
    """Keep `average = decay * average + (1 - decay) * weights`, which `averaged` reads.

    It ends a chain. `decay` is the share of the old average that each update keeps. For the first
    `start_step` updates the average is the live weights. The average of a parameter that is frozen
    later goes on towards its last value.

    >>> init, update = ema(0.9)
    >>> params = {"w": torch.zeros(())}
    >>> update({"w": torch.ones(())}, init(params), params, 0.1)[1]["average"]
    {'w': tensor(0.1000)}
    """
    start_step = checks.whole("start_step", start_step, minimum=0)
    return built_in(EMA, _init, _update, descends=False, decay=decay, start_step=start_step)


def averages_in(opt_state: dict[str, Any]) -> dict[str, Tensors]:
    """Each average of a chain's state, under its link's name."""
    links = (name for name in opt_state if name.rstrip("_0123456789") == EMA)
    return {name: opt_state[name]["average"] for name in links}


def with_averages(opt_state: dict[str, Any], change: Callable[[str, Tensors], Tensors]) -> Any:
    """That state, with `change(link, average)` in place of each average."""
    averages = averages_in(opt_state).items()
    return opt_state | {n: opt_state[n] | {"average": change(n, each)} for n, each in averages}
