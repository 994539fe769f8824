"""One optimizer for some parameters, and another for the rest."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar

from attrs import frozen
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.optimizer import (
    Optimizer,
    OptimizerLike,
    Rule,
    Setting,
    Update,
    chain,
    joined,
    links_of,
    names_in_parts,
    parts_carried_over,
    share_of,
)
from functrain.functional.tensors import Hyper, Rate, Tensors

_RATE = Setting(0.0, {"minimum": 0})


@frozen
class Partition(Rule):
    """Its state has each part's under that part's name."""

    name: ClassVar[str] = "partition"

    parts: tuple[tuple[str, Optimizer | None], ...]
    label: Callable[[str, Tensor], str]

    @cached_property
    def _active(self) -> dict[str, Optimizer]:
        return {name: part for name, part in self.parts if part is not None}

    def _divide(self, params: Tensors) -> dict[str, Tensors]:
        shares: dict[str, Tensors] = {name: {} for name, _ in self.parts}
        for name, param in params.items():
            label = self.label(name, param)
            if not isinstance(label, str) or label not in shares:
                raise ConfigError(
                    f"the parameter {name!r} has the label {label!r:.80}, which the partition "
                    f"lacks. {checks.alternatives(str(label), shares)}"
                )
            shares[label][name] = param
        return shares

    def init(self, params: Tensors) -> Any:
        shares = self._divide(params)
        return {name: part.init(shares[name]) for name, part in self._active.items()}

    def _apply(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper
    ) -> tuple[Tensors, Any]:
        shares, states = self._divide(params), dict(state)
        updates: Tensors = {}
        for name, part in self._active.items():
            if own := {key: grad for key, grad in grads.items() if key in shares[name]}:
                numbers = share_of(name, hyper, part._settings()) if hyper else {}
                rate = hyper.get(f"{name}/lr", lr)
                own, states[name] = part.update(own, state[name], shares[name], rate, **numbers)
                updates |= own
        return updates, states

    def _state_keys(self) -> set[str]:
        return set(self._active)

    @cached_property
    def _all_settings(self) -> Mapping[str, Setting]:
        by_part = {name: part._settings() for name, part in self._active.items()}
        keys = {key for settings in by_part.values() for key in settings}
        return joined(by_part, keys) | {f"{name}/lr": _RATE for name in by_part}

    def _settings(self) -> Mapping[str, Setting]:
        return self._all_settings

    def _functions(self) -> list[Update]:
        return [function for part in self._active.values() for function in part._functions()]

    def _descends(self) -> bool | None:
        kinds = [part._descends() for part in self._active.values()]
        return any(kinds) or (False if False in kinds else None)

    def _names_in(self, state: Any) -> set[str]:
        return names_in_parts(self._active, state)

    def _carried_over(self, old: Any, new: Any, names: Collection[str]) -> Any:
        return parts_carried_over(self._active, old, new, names)


def partition(
    optimizers: Mapping[str, OptimizerLike | None], label: Callable[[str, Tensor], str]
) -> Optimizer:
    """Give each parameter to one of several optimizers, as `optax.partition` does.

    `optimizers` maps the name of each part to its optimizer, or to None for a part that is left
    alone. The function `label` of `(name, param)` returns the name of a parameter's part, and must
    go by the name and the shape only. In a step's `hyper`, "part/weight_decay" or "part/lr" reaches
    one part.

    >>> import torch
    >>> from functrain import functional
    >>> parts = {"matrix": functional.lion(), "rest": functional.sgd()}
    >>> init, update = partition(parts, lambda name, p: "matrix" if p.ndim == 2 else "rest")
    >>> params = {"weight": torch.zeros(1, 1), "bias": torch.zeros(1)}
    >>> update({name: p + 5 for name, p in params.items()}, init(params), params, 0.1)[0]
    {'weight': tensor([[-0.1000]]), 'bias': tensor([-0.5000])}
    """
    if not isinstance(optimizers, Mapping) or all(each is None for each in optimizers.values()):
        raise ConfigError(
            "partition needs a dict of optimizers such as {'rest': functional.adamw()}, "
            f"got {optimizers!r:.80}"
        )
    checks.function("label", label, "a function from (name, param) to the name of a part")
    for name in optimizers:
        if "/" in checks.text("a part's name", name) or name == Partition.name:
            raise ConfigError(f"a part cannot be called 'partition' or have a '/', got {name!r}")
    parts = {name: None if each is None else chain(each) for name, each in optimizers.items()}
    kinds = {}
    for name, part in parts.items():
        if part is not None:
            if any(link.name == "ema" for link in links_of(part)):
                raise ConfigError(
                    f"the part {name!r} has an ema, which would miss the other parts' weights. "
                    "Write chain(partition(...), ema(decay))."
                )
            kinds[part._descends()] = name
    if True in kinds and False in kinds:
        raise ConfigError(
            f"the part {kinds[False]!r} never applies the rate, and {kinds[True]!r} does. "
            "Chain it with sgd(), adam() or adamw()."
        )
    return Partition(tuple(parts.items()), label)
