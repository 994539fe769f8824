import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

import functrain as ft
from functrain import functional as fn
from functrain.errors import ConfigError, DataError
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


def test_a_scan_takes_a_stack_and_follows_python_values(traced):
    settings = {"gain": 1.0}
    step, stack = start(
        scalar_model(), lambda m, x: settings["gain"] * m(x).mean(), members=2, compile=True
    )
    batches, rates = column(1, 2, 3)[:, None], [[1.0, 10.0], 1.0, torch.tensor([0.0, 1.0])]
    assert weights(fn.scan(step)(stack, batches, rates)[0]) == [-3, -15]
    settings["gain"] = 2.0
    assert weights(fn.scan(step)(stack, batches, torch.ones(3))[0]) == [-12, -12]
    assert len(traced) == 2
