import copy

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

import functrain as ft
from functrain import functional as fn
from functrain.errors import ConfigError, DataError
from functrain.functional.compiler import loops
from tests.functional.models import (
    assert_equal,
    column,
    mean_output,
    mlp,
    problem,
    scalar_model,
    start,
    weights,
)


def looped(step, carry, batches, rates, decays):
    losses = []
    for batch, lr, decay in zip(batches, rates, decays, strict=True):
        carry, metrics = step(carry, batch, lr, hyper={"weight_decay": decay})
        losses.append(metrics["loss"])
    return carry, {"loss": torch.stack(losses)}


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("members", [None, 2])
def test_a_scan_equals_a_loop(members, compile, dropout, traced):
    _, batches = problem(steps=5)
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(dropout)).double()
    step, carry = start(model, optimizer=fn.adamw(), members=members, compile=compile)
    rates = [0.01 * index for index in range(5)]
    decays = torch.rand(5, *[members] * bool(members)).double()
    found = fn.scan(step)(carry, default_collate(batches), rates, hyper={"weight_decay": decays})
    assert_equal(found, looped(step, carry, batches, rates, decays))


def test_micro_batches_counts_and_skipped_steps_are_as_in_a_loop():
    def loss_fn(model, x):
        return model(x).mean(), {"rows": ft.Count(len(x))}

    step, carry = start(scalar_model(), loss_fn, count=lambda x: x.sum())
    part = column(1, 0, 3)[:, None]
    carry, metrics = fn.scan(step)(carry, ft.MicroBatches([part, part]), 1.0)
    assert weights(carry) == [-4]
    assert metrics["rows"].value.tolist() == [2, 2, 2]
    assert metrics["skipped"].tolist() == [0, 1, 0]


def test_a_step_of_your_own_can_be_scanned():
    step, carry = start(scalar_model(), mean_output)
    twice = fn.scan(lambda carry, batch, lr: step(step(carry, batch, lr)[0], batch, lr))
    assert weights(twice(carry, column(1, 2)[:, None], torch.tensor([1.0, 10.0]))[0]) == [-42]


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("batches", "rates", "error", "message"),
    [
        (column(1, 2)[:, None], [0.1], ConfigError, "each of the 2 steps"),
        (column(1, 2)[:, None], [0.1, -1.0], ConfigError, "at least 0"),
        (column(1, 2)[:, None], None, ConfigError, "lr is None"),
        ((column(1, 2), column(1)), 0.1, DataError, "the number of steps"),
        (column(), 0.1, DataError, "1 or more"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(batches, rates, error, message, compile, traced):
    step, carry = start(scalar_model(), mean_output, compile=compile)
    with pytest.raises(error, match=message):
        fn.scan(step)(carry, batches, rates)


@pytest.fixture
def short_loops(monkeypatch):
    monkeypatch.setattr(loops, "_WIDTHS", (2,))
    monkeypatch.setattr(loops, "_CAPACITY", 4)


def is_looping(step):
    (loop,) = step._whole._loops.values()
    return loop._is_of_use


def test_one_compiled_loop_serves_any_length_and_equals_single_steps(compiled, short_loops):
    teacher = scalar_model(1.0)
    model = nn.Sequential(scalar_model(0.7).requires_grad_(False), scalar_model(0.3))

    def loss_fn(model, x):
        return (model(x) - teacher(x)).square().mean(), {"rows": ft.Count(len(x))}

    step, carry = start(model, loss_fn, fn.adamw(), compile=True)
    for length in (4, 11, 2, 1, 100):
        nn.init.constant_(teacher.weight, length)
        batches, rates, decays = torch.rand(length, 3, 1).double(), *torch.rand(2, length).tolist()
        before = copy.deepcopy(carry)
        new, metrics = fn.scan(step)(carry, batches, rates, hyper={"weight_decay": decays})
        assert metrics.pop("rows").value.tolist() == [3] * length
        assert_equal((new, metrics), looped(step, carry, batches, rates, decays))
        assert_equal(carry, before)
        carry = new
    assert (len(compiled), is_looping(step)) == (2, True)


def test_a_compiled_loop_takes_a_stack_and_follows_python_values(traced, short_loops):
    settings = {"gain": 1.0}
    step, stack = start(
        scalar_model(), lambda m, x: settings["gain"] * m(x).mean(), members=2, compile=True
    )
    batches, rates = column(1, 2, 3)[:, None], [[1.0, 10.0], 1.0, torch.tensor([0.0, 1.0])]
    assert weights(fn.scan(step)(stack, batches, rates)[0]) == [-3, -15]
    assert is_looping(step)
    settings["gain"] = 2.0
    assert weights(fn.scan(step)(stack, batches, torch.ones(3))[0]) == [-12, -12]


def test_a_loop_that_would_round_differently_is_not_used(traced, short_loops, monkeypatch):
    def skewed(module, inputs, is_small):
        return lambda *tensors: [
            each + (each.is_floating_point() and 1e-15) for each in module(*tensors)
        ]

    monkeypatch.setattr(loops, "compiled", skewed)
    step, carry = start(scalar_model(), mean_output, compile=True)
    assert weights(fn.scan(step)(carry, column(1, 2)[:, None], 1.0)[0]) == [-3]
    assert not is_looping(step)
