import pytest
import torch
from torch import nn, optim
from torch.nn.utils.rnn import pack_padded_sequence

from functrain import functional as fn
from tests.functional.models import assert_matches, run, start, train_with_torch


def of_sequence(model, x):
    output, last = model(x)
    return output.sin().mean() + sum(each.square().mean() for each in last)


def of_packed(model, x):
    output, last = model(pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False))
    return output.data.sin().mean() + sum(each[..., 0, :].square().mean() for each in last)


def of_cell(model, x):
    return sum(each.sin().mean() for each in model(x[1], model(x[0])))


CASES = {
    "rnn": (lambda: nn.RNN(2, 3), of_sequence),
    "relu": (lambda: nn.RNN(2, 3, nonlinearity="relu", bias=False), of_sequence),
    "gru": (lambda: nn.GRU(2, 3, 2, batch_first=True, bidirectional=True), of_sequence),
    "lstm": (lambda: nn.LSTM(2, 3, 2, proj_size=2), of_sequence),
    "unbatched": (lambda: nn.GRU(2, 3), lambda model, x: of_sequence(model, x[0])),
    "packed": (lambda: nn.LSTM(2, 3, bidirectional=True), of_packed),
    "rnn cell": (lambda: nn.RNNCell(2, 3), of_cell),
    "gru cell": (lambda: nn.GRUCell(2, 3), of_cell),
    "lstm cell": (lambda: nn.LSTMCell(2, 3, bias=False), of_cell),
}


@pytest.mark.parametrize(("name", "compile"), [*((name, False) for name in CASES), ("gru", True)])
def test_each_member_of_a_recurrent_stack_matches_torch(name, compile, traced):
    build, loss_fn = CASES[name]
    torch.manual_seed(0)
    model, batches = build().double(), torch.randn(3, 4, 3, 2).double()
    stack = run(*start(model, loss_fn, members=2, compile=compile), batches, [0.1, 0.5])
    for carry, lr in zip(fn.unstack(stack), [0.1, 0.5], strict=True):
        expected = train_with_torch(
            model, lambda m: optim.SGD(m.parameters()), batches, lr, loss_fn
        )
        assert_matches(carry, expected)
    assert fn.call(model, loss_fn, stack, batches[0])[1].item() == pytest.approx(
        loss_fn(expected, batches[0]).item()
    )
