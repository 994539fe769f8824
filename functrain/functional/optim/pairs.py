"""What an optimizer is: an `init` and an `update`, whether a user wrote them or functrain."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
from attrs import field, frozen

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.functional.optim.names import by_name, shaped_like
from functrain.functional.tensors import Rate, Tensors

Init: TypeAlias = Callable[[Any], Any]
Update: TypeAlias = Callable[..., tuple[Any, Any]]


class Bounds(dict[str, float]):
    """Arguments of `checks.number`. In an annotation, they limit a hyperparameter."""


Fraction: TypeAlias = Annotated[Rate, Bounds(minimum=0, below=1)]
NonNegative: TypeAlias = Annotated[Rate, Bounds(minimum=0)]
Positive: TypeAlias = Annotated[Rate, Bounds(above=0)]


class Setting(NamedTuple):
    """A number that `hyper` can replace."""

    default: float
    bounds: Mapping[str, float]


class Optimizer(ABC):
    """A pair of pure functions. It unpacks as `init, update`, and a plain pair serves as well.

    `init(params)` returns the state: a pytree of tensors, or None.
    `update(grads, state, params, lr)` returns `(updates, state)`, and the step adds the updates
    to the parameters. A step gives tensors in dicts by name, and the built-in optimizers take any
    pytree. `grads` lacks the parameters that the loss did not use, and `lr` is a float or a 0-d
    tensor. Any further argument of `update` whose default is a float is a hyperparameter, which a
    step's `hyper` can set.

    >>> from functrain import functional
    >>> def signs(grads, state, params, lr):
    ...     return {name: -lr * grad.sign() for name, grad in grads.items()}, state
    >>> sign_descent = functional.chain((lambda params: None, signs))
    """

    def init(self, params: Any) -> Any:
        """The first state for `params`, the trainable tensors."""
        return None

    @abstractmethod
    def update(self, grads: Any, state: Any, params: Any, lr: Rate) -> tuple[Any, Any]:
        """What to add to `params` for these `grads` at the rate `lr`, and the next `state`."""

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))


OptimizerLike: TypeAlias = Optimizer | tuple[Init, Update]


@frozen
class Pair(Optimizer):
    """`name` is its key in a chain's state, and `options` are further arguments of its update.

    `descends` says whether it applies the rate, which is not known of a user's.
    """

    functions: tuple[Init, Update]
    name: str = "custom"
    options: Mapping[str, Any] = field(factory=dict, hash=False)
    descends: bool | None = None

    @cached_property
    def settings(self) -> Mapping[str, Setting]:
        arguments = list(inspect.signature(self.functions[1]).parameters.values())[4:]
        return {
            each.name: Setting(default, _bounds(each))
            for each in arguments
            if type(default := self.options.get(each.name, each.default)) is float
        }

    def init(self, params: Any) -> Any:
        return self.functions[0](params)

    def update(self, grads: Any, state: Any, params: Any, lr: Rate, **hyper: Rate) -> Any:
        result = self.functions[1](grads, state, params, lr, **{**self.options, **hyper})
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not is_pair or (isinstance(grads, dict) and not isinstance(result[0], dict)):
            raise ConfigError(
                "an optimizer's update must return (updates, state), with the updates in a dict "
                f"by name, got {result!r:.80}"
            )
        return result


@frozen(repr=False)
class BuiltIn(Pair):
    """A pair that is written for dicts by name, and takes any pytree."""

    @cached_property
    def _state_keys(self) -> set[str]:
        return set(self.init({}) or ())

    def init(self, params: Any) -> Any:
        return super().init(by_name(params))

    def update(self, grads: Any, state: Any, params: Any, lr: Rate, **hyper: Rate) -> Any:
        if hyper:
            check_known(hyper, self.settings)
        slopes, weights = by_name(grads), by_name(params)
        rate = _rate_for(lr, slopes, weights)
        own = own_state(self.name, state, self._state_keys)
        updates, new = super().update(slopes, own, weights, rate, **hyper)
        return shaped_like(grads, slopes, updates), with_own_state(self.name, state, own, new)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.options.items())})"


def built_in(name: str, init: Init, update: Update, *, descends: bool, **options: Any) -> Optimizer:
    """The pair with these further arguments of `update`, each within its annotation's bounds."""
    arguments = inspect.signature(update).parameters
    for key, value in options.items():
        if bounds := _bounds(arguments[key]):
            options[key] = checks.number(key, value, **bounds)
    return BuiltIn((init, update), name, options, descends)


def no_state(params: Tensors) -> None:
    return None


def _bounds(argument: inspect.Parameter) -> Mapping[str, float]:
    notes = getattr(argument.annotation, "__metadata__", ())
    return next((each for each in notes if isinstance(each, Bounds)), Bounds())


def _rate_for(lr: Rate, grads: Tensors, params: Tensors) -> Rate:
    """A float gives leave to use kernels that have no derivative."""
    if isinstance(lr, torch.Tensor) or not (grads and torch.is_grad_enabled()):
        return lr
    if any(each.requires_grad for each in (*grads.values(), *params.values())):
        return next(iter(grads.values())).new_full((), lr)
    return lr


def own_state(name: str, state: Any, keys: set[str]) -> Any:
    """A bare built-in takes its own state, or a carry's `opt_state`, which holds that."""
    if not keys:
        return None
    own = state.get(name, state) if isinstance(state, dict) else state
    if not (isinstance(own, dict) and own.keys() == keys):
        raise ConfigError(
            f"{name} needs the state that its init made, or the opt_state of a carry that was "
            f"made with it, got {state!r:.80}"
        )
    return own


def with_own_state(name: str, state: Any, old: Any, new: Any) -> Any:
    """`state`, with `new` in the place where `own_state` found `old`."""
    if old is None:
        return state
    return new if old is state else state | {name: new}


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
