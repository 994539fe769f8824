"""A running average of the weights."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from attrs import frozen
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.carry import Carry
from functrain.functional.decay import FRACTION
from functrain.functional.optimizer import Optimizer, Rule, Setting
from functrain.functional.tensors import Hyper, Rate, Tensors, each, fitted, in_float64, named, pick
from functrain.serialization.scored import note_read


@frozen
class Ema(Rule):
    name: ClassVar[str] = "ema"
    descends: ClassVar[bool] = False

    decay: float
    start_step: int

    def init(self, params: Tensors) -> Any:
        count = torch.zeros((), dtype=torch.int64, device="cpu")
        return {"count": count, "average": {name: p.clone() for name, p in params.items()}}

    def _state_keys(self) -> set[str]:
        return {"count", "average"}

    def _settings(self) -> Mapping[str, Setting]:
        return {"decay": Setting(self.decay, FRACTION)}

    def _apply(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper
    ) -> tuple[Tensors, Any]:
        average, count, decay = state["average"], state["count"], hyper.get("decay", self.decay)
        moved = params | named(grads, each(lr, "add", pick(params, grads), list(grads.values())))
        weight: Rate | list[Tensor]
        if isinstance(lr, float):
            weight = 1.0 if int(count) < self.start_step else 1 - decay
        else:
            steps = in_float64(count, lr.device)
            later = torch.zeros_like(steps) + (1 - fitted(decay, steps))
            exact = later.masked_fill(steps < self.start_step, 1.0)
            weight = [exact.to(each_average) for each_average in average.values()]
        new = each(lr, "lerp", list(average.values()), pick(moved, average), weight)
        return grads, {"count": count + 1, "average": named(average, new)}


def ema(decay: float, *, start_step: int = 0) -> Optimizer:
    """Keep `average = decay * average + (1 - decay) * weights`, which `averaged` reads.

    It ends a chain. `decay` is the share of the old average that each update keeps. For the first
    `start_step` updates the average is the live weights.

    >>> init, update = ema(0.9)
    >>> params = {"w": torch.zeros(())}
    >>> update({"w": torch.ones(())}, init(params), params, 0.1)[1]["average"]
    {'w': tensor(0.1000)}
    """
    return Ema(
        checks.number("decay", decay, **FRACTION),
        checks.whole("start_step", start_step, minimum=0),
    )


def averaged(carry: Carry) -> Carry:
    """The carry with the average that `ema` keeps in place of its parameters, for evaluation.

    `carry` must have been made with an optimizer that ends in `ema`.

    >>> from functrain import functional
    >>> optimizer = functional.chain(functional.sgd(), ema(0.99))
    >>> carry = functional.init(torch.nn.Linear(1, 1), optimizer, seed=0)
    >>> averaged(carry).params["bias"] == carry.params["bias"]
    tensor([True])
    """
    if "ema" not in carry.opt_state:
        raise ConfigError("this carry holds no average. End the optimizer's chain with ema(decay).")
    note_read()
    average = carry.opt_state["ema"]["average"]
    return carry._replace(
        params={name: average.get(name, p).to(p.dtype) for name, p in carry.params.items()}
    )
