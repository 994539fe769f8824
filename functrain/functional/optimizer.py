"""What an optimizer is, and how optimizers chain."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

import optree
from attrs import frozen
from torch import Tensor

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.tensors import Hyper, Rate, Tensors

Init: TypeAlias = Callable[[Tensors], Any]
Update: TypeAlias = Callable[..., tuple[Tensors, Any]]


class Setting(NamedTuple):
    """A number that `hyper` can replace. `bounds` are arguments of `checks.number`."""

    default: float
    bounds: Mapping[str, float]


class Optimizer(ABC):
    """A pair of pure functions. It unpacks as `init, update`, and a plain pair serves as well.

    `init(params)` returns the state: a pytree of tensors, or None.
    `update(grads, state, params, lr)` returns `(updates, state)`, and the step adds the updates
    to the parameters. Tensors come in dicts by name. `grads` lacks the parameters that the loss
    did not use, and `lr` is a float or a 0-d tensor. Any further argument of `update` whose
    default is a float is a hyperparameter, which a step's `hyper` can set.

    >>> def signs(grads, state, params, lr):
    ...     return {name: -lr * grad.sign() for name, grad in grads.items()}, state
    >>> sign_descent = chain((lambda params: None, signs))
    """

    name: ClassVar[str] = "custom"

    def init(self, params: Tensors) -> Any:
        """The first state for `params`, the trainable tensors by name."""
        return None

    @abstractmethod
    def update(self, grads: Tensors, state: Any, params: Tensors, lr: Rate) -> tuple[Tensors, Any]:
        """What to add to `params` for these `grads` at the rate `lr`, and the next `state`."""

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))

    def _functions(self) -> list[Update]:
        """Every `update` in it that a user wrote."""
        return [self.update]

    def _descends(self) -> bool | None:
        """Whether it applies the rate, if that is known."""
        return None

    def _settings(self) -> Mapping[str, Setting]:
        arguments = list(inspect.signature(self._functions()[0]).parameters.values())[4:]
        return {
            each.name: Setting(each.default, {})
            for each in arguments
            if type(each.default) is float
        }

    def _names_in(self, state: Any) -> set[str]:
        """The parameters that this state is for, and perhaps other keys. It may be a wrong one."""
        return {key for path in optree.tree_paths(state) for key in path}

    def _carried_over(self, old: Any, new: Any, names: Collection[str]) -> Any:
        """The fresh state `new`, with all that `old` has for it. `names` are the model's."""
        return _merged(old, new, names)


OptimizerLike: TypeAlias = Optimizer | tuple[Init, Update]


def _merged(old: Any, new: Any, names: Collection[str]) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        if all(key in names for key in old.keys() ^ new.keys()):
            return {
                k: _merged(old[k], each, names) if k in old else each for k, each in new.items()
            }
    elif isinstance(new, Tensor):
        if isinstance(old, Tensor) and old.shape == new.shape:
            return old
    elif isinstance(new, tuple | list) and type(old) is type(new) and len(old) == len(new):
        parts = [_merged(*pair, names) for pair in zip(old, new, strict=True)]
        return getattr(type(new), "_make", type(new))(parts)
    elif old is None and new is None:
        return None
    raise ConfigError(
        "the carry's optimizer state cannot be carried over. It must come from the same optimizer, "
        "which must keep what it has for each parameter in a dict by the parameter's name."
    )


@frozen
class _Pair(Optimizer):
    functions: tuple[Init, Update]

    def init(self, params: Tensors) -> Any:
        return self.functions[0](params)

    def update(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, **hyper: Rate
    ) -> tuple[Tensors, Any]:
        result = self.functions[1](grads, state, params, lr, **hyper)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)):
            raise ConfigError(
                "an optimizer's update must return (updates, state), with the updates in a dict "
                f"by name, got {result!r:.80}"
            )
        return result

    def _functions(self) -> list[Update]:
        return [self.functions[1]]


class Rule(Optimizer):
    """A built-in. Its `update` takes its own state, or a carry's `opt_state`, which holds that."""

    descends: ClassVar[bool] = True

    def update(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, **hyper: Rate
    ) -> tuple[Tensors, Any]:
        if hyper:
            check_known(hyper, self._settings())
        if not (keys := self._state_keys()):
            return self._apply(grads, None, params, lr, hyper)[0], state
        is_named = isinstance(state, dict) and self.name in state
        own = state[self.name] if is_named else state
        if not (isinstance(own, dict) and own.keys() == keys):
            raise ConfigError(
                f"{self.name} needs the state that its init made, or the opt_state of a carry "
                f"that was made with it, got {state!r:.80}"
            )
        updates, own = self._apply(grads, own, params, lr, hyper)
        return updates, state | {self.name: own} if is_named else own

    @abstractmethod
    def _apply(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, hyper: Hyper
    ) -> tuple[Tensors, Any]: ...

    def _state_keys(self) -> set[str]:
        return set()

    def _names_in(self, state: Any) -> set[str]:
        return {path[1] for path in optree.tree_paths(state) if len(path) > 1}

    def _functions(self) -> list[Update]:
        return []

    def _descends(self) -> bool | None:
        return self.descends

    @abstractmethod
    def _settings(self) -> Mapping[str, Setting]: ...


@frozen
class Chain(Optimizer):
    """Its state has each link's under that link's name, so a stateless link can come and go."""

    links: tuple[tuple[str, Optimizer], ...]

    def init(self, params: Tensors) -> dict[str, Any]:
        states = {name: link.init(params) for name, link in self.links}
        return {name: state for name, state in states.items() if state is not None}

    def update(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate, **hyper: Rate
    ) -> tuple[Tensors, Any]:
        if hyper:
            check_known(hyper, self._settings())
        states = {}
        for name, link in self.links:
            own = share_of(name, hyper, self._by_link[name]) if hyper else hyper
            grads, new = link.update(grads, state.get(name), params, lr, **own)
            if new is not None:
                states[name] = new
        return grads, states

    @cached_property
    def _by_link(self) -> dict[str, Mapping[str, Setting]]:
        return {name: link._settings() for name, link in self.links}

    @cached_property
    def _all_settings(self) -> Mapping[str, Setting]:
        """A link's name is needed only to tell it from another that has the same setting."""
        keys = [key for settings in self._by_link.values() for key in settings]
        return joined(self._by_link, [key for key in keys if keys.count(key) > 1])

    def _settings(self) -> Mapping[str, Setting]:
        return self._all_settings

    def _functions(self) -> list[Update]:
        return [function for _, link in self.links for function in link._functions()]

    def _descends(self) -> bool | None:
        kinds = [link._descends() for _, link in self.links]
        return any(kinds) or (None if None in kinds else False)

    def _names_in(self, state: Any) -> set[str]:
        return names_in_parts(dict(self.links), state)

    def _carried_over(self, old: Any, new: Any, names: Collection[str]) -> Any:
        return parts_carried_over(dict(self.links), old, new, names)


def names_in_parts(parts: Mapping[str, Optimizer], state: Any) -> set[str]:
    present = parts.keys() & state if isinstance(state, dict) else ()
    return {name for key in present for name in parts[key]._names_in(state[key])}


def parts_carried_over(
    parts: Mapping[str, Optimizer], old: Any, new: Any, names: Collection[str]
) -> dict[str, Any]:
    if old.keys() != new.keys():
        raise ConfigError(
            f"the carry has the state of {sorted(old)}, and this optimizer that of "
            f"{sorted(new)}. Use the optimizer that the carry was made with."
        )
    return {name: parts[name]._carried_over(old[name], new[name], names) for name in new}


def joined(
    parts: Mapping[str, Mapping[str, Setting]], apart: Collection[str]
) -> dict[str, Setting]:
    """Each key reaches all parts that have it. For those `apart`, "part/key" reaches one."""
    settings: dict[str, Setting] = {}
    for name, own in parts.items():
        for key, setting in own.items():
            first = settings.get(key, setting)
            settings[key] = Setting(first.default, {**setting.bounds, **first.bounds})
            if key in apart:
                settings[f"{name}/{key}"] = setting
    return settings


def share_of(name: str, hyper: Hyper, settings: Collection[str]) -> dict[str, Rate]:
    """What the part `name` gets of `hyper`. A key that names the part overrides a general one."""
    prefix = name + "/"
    general = {key: value for key, value in hyper.items() if key in settings}
    own = {key.removeprefix(prefix): hyper[key] for key in hyper if key.startswith(prefix)}
    return general | {key: value for key, value in own.items() if key in settings}


def check_known(keys: Collection[str], settings: Collection[str]) -> None:
    for key in keys:
        if key not in settings:
            hints = {
                "lr": " The rate is an argument of its own.",
                "momentum": " sgd has one only if it was built with a momentum above 0.",
            }
            raise ConfigError(
                f"the optimizer has no hyperparameter {key!r}. "
                f"{checks.alternatives(str(key), settings)}{hints.get(key, '')}"
            )


def chain(*optimizers: OptimizerLike) -> Optimizer:
    """Hand each optimizer's updates to the next as its gradients. Chains nest.

    `optimizers` are built-in ones or `(init, update)` pairs, in the order in which they apply.

    >>> from functrain import functional
    >>> import torch
    >>> init, update = chain(functional.clip_by_value(1.0), functional.sgd())
    >>> params = {"w": torch.zeros(2)}
    >>> update({"w": torch.tensor([0.5, 9.0])}, init(params), params, 0.1)
    ({'w': tensor([-0.0500, -0.1000])}, {})
    """
    links = [link for optimizer in optimizers for link in links_of(optimizer)]
    if not links:
        raise ConfigError("chain needs at least one optimizer, such as functional.adamw()")
    kinds = [link.name for link in links]
    if "ema" in kinds and set(kinds[kinds.index("ema") :]) != {"ema"}:
        raise ConfigError(f"ema averages the updated weights, so it must end the chain: {kinds}")
    if len(steppers := [link.name for link in links if link._descends()]) > 1:
        raise ConfigError(
            f"this chain has {' and '.join(steppers)}, and the second would take the first one's "
            "updates for gradients and climb the loss. Keep one of them, or give each its own "
            "parameters with functional.partition."
        )
    repeats = [kinds[:index].count(kind) for index, kind in enumerate(kinds)]
    names = [f"{kind}_{n + 1}" if n else kind for kind, n in zip(kinds, repeats, strict=True)]
    return Chain(tuple(zip(names, links, strict=True)))


def complete(optimizer: OptimizerLike) -> Optimizer:
    """`optimizer` as a chain, if some link of it can turn gradients into a descent."""
    if all(link._descends() is False for link in links_of(optimizer)):
        raise ConfigError(
            f"{optimizer!r} never applies the rate. Chain it with sgd(), adam() or adamw()."
        )
    return chain(optimizer)


def links_of(optimizer: object) -> list[Optimizer]:
    if isinstance(optimizer, Chain):
        return [link for _, link in optimizer.links]
    if isinstance(optimizer, Optimizer):
        return [optimizer]
    if isinstance(optimizer, tuple) and len(optimizer) == 2 and all(map(callable, optimizer)):
        return [_Pair(optimizer)]
    hint = " A torch.optim optimizer goes with ft.train_step." * hasattr(optimizer, "param_groups")
    raise ConfigError(
        "an optimizer must be an (init, update) pair such as functional.adamw(), "
        f"got a {type(optimizer).__name__}.{hint}"
    )
