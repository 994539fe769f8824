"""Optimizers made of others: one after another, side by side, or only for finite gradients."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

import optree
from attrs import evolve, frozen
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.optim.ema import EMA
from functrain.functional.optim.names import by_name, shaped_like
from functrain.functional.optim.pairs import (
    Optimizer,
    OptimizerLike,
    Pair,
    Setting,
    check_known,
    own_state,
    with_own_state,
)
from functrain.functional.tensors import Hyper, Rate, Tensors, global_norm, if_else
from functrain.tensors.devices import send

_RATE = Setting(0.0, {"minimum": 0})


@frozen
class Chain(Optimizer):
    """Its state has each link's under that link's name, so a stateless link can come and go."""

    links: tuple[tuple[str, "Pair | Partition"], ...]
    skips_nonfinite: bool

    @cached_property
    def settings(self) -> Mapping[str, Setting]:
        """A link's name is needed only to tell it from another that has the same setting."""
        keys = [key for _, link in self.links for key in link.settings]
        return _joined(self.links, [key for key in keys if keys.count(key) > 1])

    @property
    def descends(self) -> bool | None:
        kinds = [link.descends for _, link in self.links]
        return any(kinds) or (None if None in kinds else False)

    def init(self, params: Any) -> dict[str, Any]:
        states = {name: link.init(params) for name, link in self.links}
        state = {name: state for name, state in states.items() if state is not None}
        return _with_counters_beside(params, state) if self.skips_nonfinite else state

    def update(self, grads: Any, state: Any, params: Any, lr: Rate, **hyper: Rate) -> Any:
        check_known(hyper, self.settings)
        return self.advance(grads, state, params, lr, hyper, {})

    def advance(
        self, grads: Any, state: Any, params: Any, lr: Rate, hyper: Hyper, frozen: Tensors
    ) -> tuple[Any, Any]:
        """`frozen` are the weights that have an average, and no longer train."""
        if self.skips_nonfinite:
            state = _with_counters_beside(params, state)
            lr = float(lr) if isinstance(lr, float) else lr  # with no leave to overwrite the state
        updates, states = grads, {}
        for name, link in self.links:
            own = _share_of(name, hyper, link.settings) if hyper else hyper
            weights = params | frozen if frozen and link.name == EMA else params
            updates, new = link.update(updates, state.get(name), weights, lr, **own)
            if new is not None:
                states[name] = new
        if not self.skips_nonfinite or not (slopes := by_name(grads)):
            return updates, states
        is_finite = are_finite(slopes, lr)
        # Adding the negative zero changes no bit of any number.
        updates = _map(lambda update: if_else(is_finite, update, -0.0), updates)
        return updates, _map(lambda new, old: if_else(is_finite, new, old), states, state)


def _with_counters_beside(params: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Whether a counter moves is decided on the device, so it cannot stay on the host."""
    first = next(iter(by_name(params).values()), None)
    if first is not None and not first.is_cpu:
        state = _map(lambda t: t if t.is_floating_point() else send(t, first.device), state)
    return state


def are_finite(grads: Tensors, lr: Rate) -> Tensor:
    """By their squared norm, as a gradient whose square overflows would ruin Adam's moments too."""
    return global_norm(list(grads.values()), lr).square().isfinite()


def _map(function: Callable[..., Tensor], *trees: Any) -> Any:
    return optree.tree_map(function, *trees)


@frozen
class Partition(Optimizer):
    """Its state has each part's under that part's name. `idle` are the parts that have none."""

    name: ClassVar[str] = "partition"

    parts: tuple[tuple[str, Chain], ...]
    idle: tuple[str, ...]
    label: Callable[[str, Tensor], str]

    @cached_property
    def settings(self) -> Mapping[str, Setting]:
        keys = {key for _, part in self.parts for key in part.settings}
        return _joined(self.parts, keys) | {f"{name}/lr": _RATE for name, _ in self.parts}

    @property
    def descends(self) -> bool | None:
        kinds = [part.descends for _, part in self.parts]
        return any(kinds) or (False if False in kinds else None)

    def _divide(self, params: Any) -> dict[str, Tensors]:
        shares: dict[str, Tensors] = {name: {} for name in (*dict(self.parts), *self.idle)}
        for name, param in by_name(params).items():
            label = self.label(name, param)
            if not isinstance(label, str) or label not in shares:
                raise ConfigError(
                    f"the parameter {name!r} has the label {label!r:.80}, which the partition "
                    f"lacks. {checks.alternatives(str(label), shares)}"
                )
            shares[label][name] = param
        return shares

    def init(self, params: Any) -> Any:
        shares = self._divide(params)
        return {name: part.init(shares[name]) for name, part in self.parts}

    def update(self, grads: Any, state: Any, params: Any, lr: Rate, **hyper: Rate) -> Any:
        check_known(hyper, self.settings)
        old = own_state(self.name, state, {name for name, _ in self.parts})
        slopes, shares, states = by_name(grads), self._divide(params), dict(old)
        updates: Tensors = {}
        for name, part in self.parts:
            if own := {key: grad for key, grad in slopes.items() if key in shares[name]}:
                numbers = _share_of(name, hyper, part.settings)
                rate = hyper.get(f"{name}/lr", lr)
                own, states[name] = part.update(own, old[name], shares[name], rate, **numbers)
                updates |= own
        return shaped_like(grads, slopes, updates), with_own_state(self.name, state, old, states)


def _joined(parts: Iterable[tuple[str, Any]], apart: Collection[str]) -> dict[str, Setting]:
    """Each key reaches all parts that have it. For those `apart`, "part/key" reaches one."""
    settings: dict[str, Setting] = {}
    for name, part in parts:
        for key, setting in part.settings.items():
            first = settings.get(key, setting)
            settings[key] = Setting(first.default, {**setting.bounds, **first.bounds})
            if key in apart:
                settings[f"{name}/{key}"] = setting
    return settings


def _share_of(name: str, hyper: Hyper, settings: Collection[str]) -> dict[str, Rate]:
    """What the part `name` gets of `hyper`. A key that names the part overrides a general one."""
    prefix = name + "/"
    general = {key: value for key, value in hyper.items() if key in settings}
    own = {key.removeprefix(prefix): hyper[key] for key in hyper if key.startswith(prefix)}
    return general | {key: value for key, value in own.items() if key in settings}


def pairs_in(optimizer: Chain) -> Iterator[Pair]:
    for _, link in optimizer.links:
        if isinstance(link, Pair):
            yield link
        else:
            yield from (pair for _, part in link.parts for pair in pairs_in(part))


def functions_in(optimizer: Chain) -> Iterator[object]:
    """All that a user may have written, and that an update runs."""
    for _, link in optimizer.links:
        if isinstance(link, Pair):
            yield from filter(callable, (link.functions[1], *link.options.values()))
        else:
            yield link.label
            yield from (each for _, part in link.parts for each in functions_in(part))


def as_chain(*optimizers: object) -> Chain:
    links = [link for optimizer in optimizers for link in _links_of(optimizer)]
    if not links:
        raise ConfigError("chain needs at least one optimizer, such as functional.adamw()")
    kinds = [link.name for link in links]
    if EMA in kinds and set(kinds[kinds.index(EMA) :]) != {EMA}:
        raise ConfigError(f"ema averages the updated weights, so it must end the chain: {kinds}")
    if len(steppers := [link.name for link in links if link.descends]) > 1:
        raise ConfigError(
            f"this chain has {' and '.join(steppers)}, and the second would take the first one's "
            "updates for gradients and climb the loss. Keep one of them, or give each its own "
            "parameters with functional.partition."
        )
    repeats = [kinds[:index].count(kind) for index, kind in enumerate(kinds)]
    names = [f"{kind}_{n + 1}" if n else kind for kind, n in zip(kinds, repeats, strict=True)]
    skips = any(isinstance(each, Chain) and each.skips_nonfinite for each in optimizers)
    return Chain(tuple(zip(names, links, strict=True)), skips)


def complete(optimizer: OptimizerLike) -> Chain:
    """`optimizer` as a chain, if some link of it can turn gradients into a descent."""
    whole = as_chain(optimizer)
    if whole.descends is False:
        raise ConfigError(
            f"{optimizer!r} never applies the rate. Chain it with sgd(), adam() or adamw()."
        )
    return whole


def _links_of(optimizer: object) -> list[Pair | Partition]:
    if isinstance(optimizer, Chain):
        return [link for _, link in optimizer.links]
    if isinstance(optimizer, Pair | Partition):
        return [optimizer]
    if isinstance(optimizer, Optimizer):
        return [Pair((optimizer.init, optimizer.update), getattr(optimizer, "name", "custom"))]
    if isinstance(optimizer, tuple) and len(optimizer) == 2 and all(map(callable, optimizer)):
        return [Pair(optimizer)]
    hint = " A torch.optim optimizer goes with ft.train_step." * hasattr(optimizer, "param_groups")
    raise ConfigError(
        "an optimizer must be an (init, update) pair such as functional.adamw(), "
        f"got a {type(optimizer).__name__}.{hint}"
    )


def chain(*optimizers: OptimizerLike) -> Optimizer:
    """Hand each optimizer's updates to the next as its gradients. Chains nest.

    `optimizers` are built-in ones or `(init, update)` pairs, in the order in which they apply.

    >>> import torch
    >>> from functrain import functional
    >>> init, update = chain(functional.clip_by_value(1.0), functional.sgd())
    >>> params = {"w": torch.zeros(2)}
    >>> update({"w": torch.tensor([0.5, 9.0])}, init(params), params, 0.1)
    ({'w': tensor([-0.0500, -0.1000])}, {})
    """
    return as_chain(*optimizers)


def skip_nonfinite(optimizer: OptimizerLike) -> Optimizer:
    """Leave the weights and the state alone if the gradients' squared norm is NaN or infinite.

    It never waits for the device, and has the state of `optimizer`, so a run under way can take it
    up. A chain that holds it skips as a whole. `train_step` also keeps the old buffers, and reports
    the metric "skipped".

    >>> import torch
    >>> from functrain import functional
    >>> init, update = skip_nonfinite(functional.adam())
    >>> params = {"w": torch.zeros(2)}
    >>> updates, state = update({"w": torch.tensor([1, torch.nan])}, init(params), params, 0.1)
    >>> params["w"] + updates["w"], state["adam"]["counts"]
    (tensor([0., 0.]), tensor([0]))
    """
    return evolve(as_chain(optimizer), skips_nonfinite=True)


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
    parts = {name: as_chain(each) for name, each in optimizers.items() if each is not None}
    for name, part in parts.items():
        if any(link.name == EMA for _, link in part.links):
            raise ConfigError(
                f"the part {name!r} has an ema, which would miss the other parts' weights. "
                "Write chain(partition(...), ema(decay))."
            )
    kinds = {part.descends: name for name, part in parts.items()}
    if True in kinds and False in kinds:
        raise ConfigError(
            f"the part {kinds[False]!r} never applies the rate, and {kinds[True]!r} does. "
            "Chain it with sgd(), adam() or adamw()."
        )
    idle = tuple(name for name in optimizers if name not in parts)
    return Partition(tuple(parts.items()), idle, label)
