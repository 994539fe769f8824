"""What an optimizer is, and how optimizers chain."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeAlias

from attrs import frozen

from functrain.errors import ConfigError
from functrain.functional.tensors import Rate, Tensors

Init: TypeAlias = Callable[[Tensors], Any]
Update: TypeAlias = Callable[[Tensors, Any, Tensors, Rate], tuple[Tensors, Any]]


class Optimizer(ABC):
    """A pair of pure functions. It unpacks as `init, update`, and a plain pair serves as well.

    `init(params)` returns the state: a pytree of tensors, or None.
    `update(grads, state, params, lr)` returns `(updates, state)`, and the step adds the updates
    to the parameters. Tensors come in dicts by name. `grads` lacks the parameters that the loss
    did not use, and `lr` is a float or a 0-d tensor.

    >>> def signs(grads, state, params, lr):
    ...     return {name: -lr * grad.sign() for name, grad in grads.items()}, state
    >>> sign_descent = chain((lambda params: None, signs))
    """

    name: ClassVar[str] = "custom"

    def init(self, params: Tensors) -> Any:
        return None

    @abstractmethod
    def update(
        self, grads: Tensors, state: Any, params: Tensors, lr: Rate
    ) -> tuple[Tensors, Any]: ...

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))


OptimizerLike: TypeAlias = Optimizer | tuple[Init, Update]


@frozen
class _Pair(Optimizer):
    functions: tuple[Init, Update]

    def init(self, params: Tensors) -> Any:
        return self.functions[0](params)

    def update(self, grads: Tensors, state: Any, params: Tensors, lr: Rate) -> tuple[Tensors, Any]:
        result = self.functions[1](grads, state, params, lr)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)):
            raise ConfigError(
                "an optimizer's update must return (updates, state), with the updates in a dict "
                f"by name, got {result!r:.80}"
            )
        return result


@frozen
class Chain(Optimizer):
    """Its state has each link's under that link's name, so a stateless link can come and go."""

    links: tuple[tuple[str, Optimizer], ...]

    def init(self, params: Tensors) -> dict[str, Any]:
        states = {name: link.init(params) for name, link in self.links}
        return {name: state for name, state in states.items() if state is not None}

    def update(self, grads: Tensors, state: Any, params: Tensors, lr: Rate) -> tuple[Tensors, Any]:
        states = {}
        for name, link in self.links:
            grads, new = link.update(grads, state.get(name), params, lr)
            if new is not None:
                states[name] = new
        return grads, states


def chain(*optimizers: OptimizerLike) -> Optimizer:
    """Hand each optimizer's updates to the next as its gradients. Chains nest.

    >>> from functrain import functional
    >>> import torch
    >>> init, update = chain(functional.clip_by_value(1.0), functional.sgd())
    >>> params = {"w": torch.zeros(2)}
    >>> update({"w": torch.tensor([0.5, 9.0])}, init(params), params, 0.1)
    ({'w': tensor([-0.0500, -0.1000])}, {})
    """
    links = [link for optimizer in optimizers for link in _links(optimizer)]
    if not links:
        raise ConfigError("chain needs at least one optimizer, such as functional.adamw()")
    kinds = [link.name for link in links]
    if "ema" in kinds and set(kinds[kinds.index("ema") :]) != {"ema"}:
        raise ConfigError(f"ema averages the updated weights, so it must end the chain: {kinds}")
    if len(steppers := [kind for kind in kinds if kind in ("sgd", "adam")]) > 1:
        raise ConfigError(
            f"this chain has {' and '.join(steppers)}, and the second would take the first one's "
            "updates for gradients and climb the loss. Keep one of them."
        )
    repeats = [kinds[:index].count(kind) for index, kind in enumerate(kinds)]
    names = [f"{kind}_{n + 1}" if n else kind for kind, n in zip(kinds, repeats, strict=True)]
    return Chain(tuple(zip(names, links, strict=True)))


def complete(optimizer: OptimizerLike) -> Optimizer:
    """`optimizer` as a chain, if some link of it can turn gradients into a descent."""
    links = _links(optimizer)
    if all(link.name in ("clip_by_global_norm", "clip_by_value", "ema") for link in links):
        raise ConfigError(
            f"{optimizer!r} never applies the rate. Chain it with sgd(), adam() or adamw()."
        )
    return chain(*links)


def functions_of(optimizer: Optimizer) -> list[Update]:
    """Each link's `update`, as the user wrote it."""
    links = _links(optimizer)
    return [link.functions[1] if isinstance(link, _Pair) else link.update for link in links]


def _links(optimizer: object) -> list[Optimizer]:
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
