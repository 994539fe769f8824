"""Batches of varying shape share a graph, and a resume gives each the graph that it had."""

import pytest
import torch
from torch import nn

import functrain as ft
from functrain import functional as fn
from functrain.functional.compiler.shapes import Plan, plan_for
from tests.functional.models import assert_close, start


@pytest.mark.parametrize(
    ("history", "variables"),
    [
        ([((4, 9),)], ()),
        ([((4, 9),), ((3, 9),)], ((0, 0),)),
        ([((4, 9), (4,), (7,)), ((4, 5), (4,), (7,))], ((0, 0), (0, 1), (1, 0))),
        ([((4, 9),), ((4, 1),)], ((0, 0),)),
        ([((1, 9),), ((1, 5),)], ((0, 1),)),
        ([((), (4, 9, 2)), ((), (4, 5, 2)), ((), (4, 5, 3))], ((1, 0), (1, 1), (1, 2))),
    ],
)
def test_the_sizes_that_have_changed_and_the_rows_are_variables(history, variables):
    assert plan_for(history) == Plan(history[-1], variables)


def assert_as_eager(model, loss_fn, batches, **options):
    (eager, carry), (compiled, _) = (
        start(model, loss_fn, compile=c, **options) for c in (False, True)
    )
    for batch in batches:
        expected = eager(carry, batch, 0.1)
        assert_close(compiled(carry, batch, 0.1), expected)
        carry = expected[0]


def sequences(*shapes):
    return [torch.randn(*shape, 20, dtype=torch.float64)[..., :2] for shape in shapes]


def test_ten_lengths_and_a_smaller_last_batch_need_two_graphs(traced):
    def loss_fn(model, x):
        rows, length, _ = x.shape
        loss = (model(x).cumsum(1).square() * torch.arange(length)[:, None]).mean() / length
        return loss, {"length": length, "tokens": ft.Count(rows * length), "x": fn.Aux(x)}

    batches = sequences(*((4, length) for length in range(4, 14)), (3, 5), (4, 4))
    assert_as_eager(nn.Linear(2, 2).double(), loss_fn, batches)
    assert len(traced) == 2


@pytest.mark.parametrize(
    ("scale", "graphs"),
    [
        (lambda x: 1 + (x.shape[1] > 6), 3),
        (lambda x: sum(range(x.shape[1])), 4),
        (lambda x: {4: 1, 5: 2, 6: 3, 7: 4}[x.shape[1]], 4),
    ],
    ids=["a branch", "a loop", "a key"],
)
def test_code_that_depends_on_a_size_gets_the_graphs_that_it_needs(scale, graphs, traced):
    batches = sequences(*((2, length) for length in [4, 5, 6, 7] * 2))
    assert_as_eager(nn.Linear(2, 2).double(), lambda m, x: scale(x) * m(x).mean(), batches)
    assert len(traced) == graphs


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(2, 3, 2, proj_size=2, bidirectional=True),
        lambda: nn.GRU(2, 3, bias=False, batch_first=True),
    ],
    ids=["lstm", "gru"],
)
def test_a_recurrent_layer_takes_any_number_of_steps_in_one_graph(build, traced):
    def loss_fn(model, x):
        outputs, last = model(x)
        return outputs.sin().mean() + last[-1].square().mean()

    assert_as_eager(build().double(), loss_fn, sequences((1, 1), (3, 4), (5, 6), (7, 2)))
    assert len(traced) == 2


def test_a_stack_takes_varying_lengths_too(traced):
    batches = sequences((2, 3), (2, 4), (2, 5), (2, 4))
    assert_as_eager(nn.Linear(2, 2).double(), lambda m, x: m(x).sin().mean(), batches, members=2)
    assert len(traced) <= 3
