"""Recurrent layers over a variable number of steps, which a trace cannot write out one by one.

Each layer is one operation that calls torch's kernel. Its backward pass runs that kernel again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout

from functrain.functional.compiler.compiler_private import with_autograd

KERNELS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


def _kernel(kind: str, tensors: Sequence[Tensor], has_bias: bool, both_ways: bool) -> Any:
    """`tensors` are the inputs, the state and the weights. It gives the outputs and the state."""
    inputs, *rest = tensors
    state, weights = (rest[:2], rest[2:]) if kind == "lstm" else (rest[0], rest[1:])
    return getattr(torch, kind)(inputs, state, weights, has_bias, 1, 0.0, True, both_ways, False)


@torch.library.custom_op("functrain::recur", mutates_args=())
def _recur(kind: str, tensors: list[Tensor], has_bias: bool, both_ways: bool) -> list[Tensor]:
    return _own_memory(_kernel(kind, tensors, has_bias, both_ways))


@_recur.register_fake
def _(kind: str, tensors: list[Tensor], has_bias: bool, both_ways: bool) -> list[Tensor]:
    inputs, *state = tensors[: 2 + (kind == "lstm")]
    outputs = inputs.new_empty(*inputs.shape[:2], state[0].shape[2] * (1 + both_ways))
    return [outputs, *(each.new_empty(each.shape) for each in state)]


@torch.library.custom_op("functrain::recur_backward", mutates_args=())
def _recur_backward(
    kind: str, tensors: list[Tensor], has_bias: bool, both_ways: bool, grads: list[Tensor]
) -> list[Tensor]:
    with with_autograd(), torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in tensors]
        slopes = torch.autograd.grad(_kernel(kind, leaves, has_bias, both_ways), leaves, grads)
    return _own_memory(slopes)


@_recur_backward.register_fake
def _(
    kind: str, tensors: list[Tensor], has_bias: bool, both_ways: bool, grads: list[Tensor]
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors]


def _own_memory(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.clone(memory_format=torch.contiguous_format) for each in tensors]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kind: str, has_bias: bool, both_ways: bool, *tensors: Tensor) -> Any:
        context.save_for_backward(*tensors)
        context.options = kind, has_bias, both_ways
        return tuple(_recur(kind, list(tensors), has_bias, both_ways))

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("a second derivative needs a fixed number of steps")
        kind, *options = context.options
        slopes = _recur_backward(kind, list(context.saved_tensors), *options, list(grads))
        return None, None, None, *slopes


def has_variable_steps(inputs: Tensor, *arguments: Any) -> bool:
    is_packed = isinstance(arguments[3], bool)
    return not is_packed and isinstance(inputs.shape[int(arguments[7])], torch.SymInt)


def layers(kind: str, inputs: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Takes what `nn.RNNBase` gives its kernel."""
    hidden, weights, has_bias, count, rate, training, both_ways, batch_first = arguments
    state = [hidden] if isinstance(hidden, Tensor) else hidden
    steps, size, finals = inputs.transpose(0, int(batch_first)), len(weights) // count, []
    for layer in range(count):
        first = [each.chunk(count)[layer] for each in state]
        own = weights[layer * size : (layer + 1) * size]
        steps, *last = _Layer.apply(kind, has_bias, both_ways, steps, *first, *own)  # type: ignore[no-untyped-call]
        finals.append(last)
        if rate and layer < count - 1:
            steps = dropout(steps, rate, training)
    return steps.transpose(0, int(batch_first)), *map(torch.cat, zip(*finals, strict=True))
