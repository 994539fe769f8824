"""The one mutable thing: a box around a carry, for a `Runner` to save and restore."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optree
import torch
from attrs import define
from torch import Tensor, nn

from functrain.core import checks
from functrain.core.counts import Count, split_counts
from functrain.errors import CheckpointError, ConfigError
from functrain.functional.binding import Binding, Bound
from functrain.functional.carry import Carry, by_path, members_of, mismatch
from functrain.functional.inference import to_module
from functrain.functional.tensors import Tensors
from functrain.tensors.modules import load_plain_state_dict, plain_state_dict


class _NoRate(float):
    """Stands in until a schedule sets the rate, as the runner sets only what is a number."""


class Holder:
    """Keeps the current `carry`. Give `objects` to a `Runner`, and `step` to `fit`.

    The objects are "model", "optimizer" and, with `ema`, "average". A schedule sets the rate, or
    else `lr` does. A stack may have a list of rates: the first follows the schedule, and the
    others keep their ratio to it.

    >>> from functrain import functional
    >>> model, optimizer = nn.Linear(1, 1), functional.sgd()
    >>> step = functional.train_step(model, lambda model, x: model(x).mean(), optimizer)
    >>> holder = Holder(model, functional.init(model, optimizer, seed=0), step, lr=0.1)
    >>> list(holder.step(torch.ones(4, 1)))
    ['loss', 'param_norm']
    >>> holder.carry.key, list(holder.objects["model"].state_dict())
    (tensor([0, 1]), ['weight', 'bias'])
    """

    def __init__(
        self,
        model: nn.Module,
        carry: Carry,
        step: Callable[[Carry, Any, Any], tuple[Carry, Mapping[str, Any]]],
        *,
        lr: float | Sequence[float] | None = None,
    ) -> None:
        checks.function("step", step, "a function from (carry, batch, lr) to (carry, metrics)")
        self._binding, members = Binding(model), members_of(carry)
        self._binding.check_fits(carry.params, carry.buffers, members)
        if isinstance(lr, list | tuple) and (len(lr),) != members:
            raise ConfigError(f"a list of rates needs a stack of as many members, got lr={lr}")
        rates = lr if isinstance(lr, list | tuple) else [lr]
        self._groups = [
            {"lr": _NoRate() if rate is None else checks.number("lr", rate, minimum=0)}
            for rate in rates
        ]
        self.carry = carry
        self._step = step
        self.objects: dict[str, Any] = {
            "model": _Weights(self),
            "optimizer": _OptimizerState(self, self._groups, _rates(self._groups)),
        }
        if "ema" in carry.opt_state:
            self.objects["average"] = _Average(self)

    def step(self, batch: Any) -> dict[str, Any]:
        """Advance the carry. A stack reports each metric's mean, and `loss/0`, `loss/1`, ...

        "param_norm" is added, so that a guard sees weights that a finite loss has just ruined.
        For a `Count`, the first member's takes the place of the mean, as its rate does.
        """
        rates = _rates(self._groups)
        self.carry, metrics = self._step(self.carry, batch, rates if len(rates) > 1 else rates[0])
        params = [self.carry.params[name].detach() for name in self._binding.trainable]
        if not members_of(self.carry):
            return {**metrics, "param_norm": nn.utils.get_total_norm(params)}
        norms = torch.stack([param.reshape(len(param), -1).norm(dim=1) for param in params])
        means, counts = split_counts({**metrics, "param_norm": norms.norm(dim=0)})
        reported = {name: values.mean() for name, values in means.items()}
        for name, (values, summed) in counts.items():
            # A step of the user's may have added one number for the whole stack.
            if getattr(values, "ndim", 0):
                means[name] = [Count(value, summed) for value in values.tolist()]
            reported[name] = means[name][0] if name in means else counts[name]
        return reported | {
            f"{name}/{index}": value
            for name, values in means.items()
            for index, value in enumerate(values)
        }

    def module(self) -> nn.Module:
        """A copy of the model with the current weights, as for `ft.mean_metrics`."""
        return to_module(self._binding.model, self.carry)


@define(eq=False)
class _Weights:
    """Goes through the module, so keys, ties and hooks are those of its own `state_dict`."""

    holder: Holder
    holds_weights = True

    def _params(self) -> Tensors:
        return self.holder.carry.params

    def _take(self, params: Tensors, buffers: Tensors) -> None:
        self.holder.carry = self.holder.carry._replace(params=params, buffers=buffers)

    def state_dict(self) -> dict[str, Any]:
        binding = self.holder._binding
        with Bound(binding) as bound:
            bound.lend(self._params(), self.holder.carry.buffers)
            return plain_state_dict(binding.model)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        _check_fits("weights", saved, self.state_dict())
        binding = self.holder._binding
        params, buffers = _copies(self._params()), _copies(self.holder.carry.buffers)
        with Bound(binding) as bound:
            bound.lend(params, buffers)
            load_plain_state_dict(binding.model, saved)
            self._take(params, bound.buffers(buffers))


class _Average(_Weights):
    """Counts as weights, so that restoring the best brings back the average that scored."""

    def _params(self) -> Tensors:
        carry = self.holder.carry
        return {**carry.params, **carry.opt_state["ema"]["average"]}

    def _take(self, params: Tensors, buffers: Tensors) -> None:
        state = self.holder.carry.opt_state
        ema = state["ema"] | {"average": {name: params[name] for name in state["ema"]["average"]}}
        self.holder.carry = self.holder.carry._replace(opt_state=state | {"ema": ema})


@define(eq=False)
class _OptimizerState:
    """With the key, and any rate that a policy has set. A program with a new `lr` gets that."""

    holder: Holder
    param_groups: list[dict[str, float]]
    built: list[float | None]

    def _tree(self) -> Any:
        return {"state": self.holder.carry.opt_state, "key": self.holder.carry.key}

    def state_dict(self) -> dict[str, Any]:
        leaves = by_path(self._tree()).items()
        state = {path: leaf for path, leaf in leaves if not path.startswith("state/ema/average/")}
        rates = _rates(self.param_groups)
        return state if rates == self.built else {**state, "lr": [self.built, rates]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        _check_fits("optimizer state", saved, self.state_dict())
        built, rates = saved.get("lr", (None, ()))
        if built == self.built:
            for group, rate in zip(self.param_groups, rates, strict=True):
                group["lr"] = _NoRate() if rate is None else rate
        leaves: Any = [
            torch.empty_like(leaf).copy_(saved[path]) if path in saved else leaf
            for path, leaf in by_path(self._tree()).items()
        ]
        tree: Any = optree.tree_structure(self._tree()).unflatten(leaves)
        self.holder.carry = self.holder.carry._replace(opt_state=tree["state"], key=tree["key"])


def _rates(groups: Sequence[Mapping[str, float]]) -> list[float | None]:
    return [None if type(group["lr"]) is _NoRate else group["lr"] for group in groups]


def _copies(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _check_fits(what: str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    found, expected = (
        {key: value for key, value in state.items() if isinstance(value, Tensor)}
        for state in (saved, current)
    )
    if difference := mismatch(found, expected):
        raise CheckpointError(
            f"the saved {what} and this carry differ: {difference}. "
            "Use the model and the optimizer that the run began with."
        )
