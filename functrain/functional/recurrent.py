"""Recurrent layers written out in plain operations, since vmap has no rules for torch's kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear
from torch.overrides import TorchFunctionMode

# The hidden state, and for an LSTM the cell state after it.
State: TypeAlias = tuple[Tensor, ...]
Cell: TypeAlias = Callable[[Tensor, Tensor, State], State]


def _plain(activation: Callable[[Tensor], Tensor], given: Tensor, own: Tensor, _: State) -> State:
    return (activation(given + own),)


def _gru(given: Tensor, own: Tensor, state: State) -> State:
    (reset, keep, new), (own_reset, own_keep, own_new) = given.chunk(3, -1), own.chunk(3, -1)
    new = torch.tanh(new + torch.sigmoid(reset + own_reset) * own_new)
    return (new + torch.sigmoid(keep + own_keep) * (state[0] - new),)


def _lstm(given: Tensor, own: Tensor, state: State) -> State:
    admit, keep, new, show = (given + own).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _as_state(hidden: Any) -> State:
    return (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)


def _one_cell(
    cell: Cell, inputs: Tensor, hidden: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
) -> Any:
    state = _as_state(hidden)
    state = cell(linear(inputs, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return state[0] if len(state) == 1 else state


def _one_direction(
    cell: Cell, inputs: Sequence[Tensor], state: State, weights: Sequence[Any]
) -> tuple[list[Tensor], State]:
    """In a packed sequence a time step has fewer rows than the state. The others wait."""
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    outputs = []
    for rows in inputs:
        active = tuple(each[: len(rows)] for each in state)
        new = cell(linear(rows, w_ih, b_ih), linear(active[0], w_hh, b_hh), active)
        if projection:
            new = (linear(new[0], *projection), *new[1:])
        outputs.append(new[0])
        if len(rows) < len(state[0]):
            new = tuple(torch.cat([a, b[len(rows) :]]) for a, b in zip(new, state, strict=True))
        state = new
    return outputs, state


def _layers(cell: Cell, inputs: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Takes what `nn.RNNBase` gives its kernel, for a padded or a packed sequence."""
    is_packed = isinstance(arguments[3], bool)
    hidden, weights, has_bias, layers, rate, training, both_ways = arguments[is_packed:][:7]
    time = 0 if is_packed else int(arguments[7])
    steps = inputs.split(arguments[0].tolist()) if is_packed else inputs.unbind(time)
    directions, finals = 1 + both_ways, []
    size = len(weights) // (layers * directions)
    for layer in range(layers):
        results = []
        for direction, order in enumerate((1, -1)[:directions]):
            index = layer * directions + direction
            own = list(weights[index * size : (index + 1) * size])
            own = own if has_bias else [*own[:2], None, None, *own[2:]]
            first = tuple(each[index] for each in _as_state(hidden))
            outputs, last = _one_direction(cell, steps[::order], first, own)
            results.append(outputs[::order])
            finals.append(last)
        steps = tuple(torch.cat(parts, -1) for parts in zip(*results, strict=True))
        if rate and layer < layers - 1:
            steps = tuple(dropout(rows, rate, training) for rows in steps)
    output = torch.cat(steps) if is_packed else torch.stack(steps, time)
    return output, *(torch.stack(parts) for parts in zip(*finals, strict=True))


_CELLS: dict[str, Cell] = {
    "rnn_tanh": partial(_plain, torch.tanh),
    "rnn_relu": partial(_plain, torch.relu),
    "gru": _gru,
    "lstm": _lstm,
}
_WRITTEN_OUT = {
    getattr(torch, name + suffix): partial(form, cell)
    for name, cell in _CELLS.items()
    for suffix, form in {"": _layers, "_cell": _one_cell}.items()
}


class PlainRecurrence(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _WRITTEN_OUT.get(function, function)(*args, **(kwargs or {}))
