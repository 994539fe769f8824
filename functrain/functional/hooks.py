"""Runs the gradient hooks of a model's parameters, for which a carry's tensors stand in."""

from functools import partial
from typing import Any

import optree
from torch import Tensor
from torch.overrides import TorchFunctionMode

from functrain.errors import ConfigError
from functrain.functional.forward import mapped
from functrain.functional.tensors import Tensors
from functrain.tensors.torch_private import accumulation_hooks_of, gradient_hooks_of


def after_hooks(own: Tensors, params: Tensors, grads: Tensors, stacked: bool) -> Tensors:
    """`own` are the model's parameters, and `params` the carry's."""
    if any(map(accumulation_hooks_of, own.values())):
        name = next(name for name, param in own.items() if accumulation_hooks_of(param))
        raise ConfigError(
            f"the parameter {name!r} has a hook for its .grad, which a pure step never sets. Use "
            "register_hook in place of register_post_accumulate_grad_hook, or a link of a chain."
        )
    if not any(map(gradient_hooks_of, own.values())):
        return grads
    hooked = {name: grad for name, grad in grads.items() if gradient_hooks_of(own[name])}
    run = partial(_run, own)
    changed: Tensors = mapped(run, params, hooked) if stacked else run(params, hooked)
    return grads | changed


def _run(own: Tensors, params: Tensors, grads: Tensors) -> Tensors:
    found, hooked = {}, {name: gradient_hooks_of(own[name]) for name in grads}
    with _StandIns({id(own[name]): param.detach() for name, param in params.items()}):
        for name, hooks in hooked.items():
            grad = grads[name].clone()  # A hook may change it, and two parameters may share one.
            for hook in hooks.values():
                result = hook(grad)
                grad = grad if result is None else result
            if not isinstance(grad, Tensor) or grad.shape != grads[name].shape:
                raise ConfigError(
                    f"a hook of {name!r} must return None or a tensor like its gradient, got "
                    f"{grad!r:.80}"
                )
            found[name] = grad
    return found


class _StandIns(TorchFunctionMode):
    """A hook that reads its parameter gets the carry's value, and not the model's first one."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given: Any = args, kwargs or {}
        args, kwargs = optree.tree_map(lambda leaf: self._stand_ins.get(id(leaf), leaf), given)
        return function(*args, **kwargs)
