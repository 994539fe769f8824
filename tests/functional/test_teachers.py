"""An average that is used, or frozen, while the weights train."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.optim import swa_utils

from functrain import functional as fn
from functrain.errors import ConfigError
from tests.functional.models import assert_equal, assert_matches, cross_entropy, problem, start

OPTIMIZER = fn.chain(fn.adam(), fn.ema(0.9))


def test_a_donated_carrys_own_average_can_be_in_the_batch():
    model, inputs = nn.Linear(2, 2), torch.randn(3, 2)

    def loss_fn(student, batch):
        target = fn.call(model, lambda teacher, x: teacher(x), batch[0], batch[1] + 1)
        return (student(batch[1]) - target).square().mean()

    def train(donate):
        step = fn.train_step(model, loss_fn, OPTIMIZER, donate=donate)
        carry = fn.init(model, OPTIMIZER, seed=0)
        for _ in range(3):
            carry, _ = step(carry, (fn.averaged(carry), inputs), 0.1)
        return carry

    assert_equal(train(donate=True), train(donate=False))


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"members": 2}], ids=str)
def test_a_frozen_weights_average_goes_on_as_an_averaged_models_does(options, traced):
    model, batches = problem(steps=9)
    theirs = copy.deepcopy(model)
    adam = optim.Adam(theirs.parameters(), 0.1)
    average = swa_utils.AveragedModel(theirs, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    average.update_parameters(theirs)
    step, carry = start(model, optimizer=OPTIMIZER, **options)
    for index, batch in enumerate(batches):
        if index == 3:
            for each in (model, theirs):
                each[0].requires_grad_(False)
            before, carry = fn.averaged(carry), fn.reinit(model, OPTIMIZER, carry)
            assert_equal(fn.averaged(carry).params, before.params)
        adam.zero_grad()
        cross_entropy(theirs, batch).backward()
        adam.step()
        average.update_parameters(theirs)
        carry, _ = step(carry, batch, 0.1)
    assert_matches(
        fn.averaged(fn.unstack(carry)[1] if "members" in options else carry), average.module
    )


def test_an_update_by_itself_keeps_a_frozen_weights_average_and_unfreezing_does_too():
    model, optimizer = nn.Linear(1, 1), fn.chain(fn.sgd(momentum=0.5), fn.ema(0.5))
    nn.init.zeros_(model.bias)
    carry = fn.init(model, optimizer, seed=0)
    carry = fn.apply_gradients(optimizer, carry, {"bias": torch.ones(1)}, 8.0)
    model.bias.requires_grad_(False)
    carry = fn.reinit(model, optimizer, carry)
    carry = fn.apply_gradients(optimizer, carry, {"weight": torch.ones(1, 1)}, 1.0)
    carry = fn.reinit(model.requires_grad_(True), optimizer, carry)
    assert fn.averaged(carry).params["bias"].item() == -6


def test_a_double_gradient_for_a_single_weight_is_refused():
    carry = fn.init(nn.Linear(2, 2), OPTIMIZER, seed=0)
    with pytest.raises(ConfigError, match="is float64"):
        fn.apply_gradients(OPTIMIZER, carry, {"bias": torch.ones(2).double()}, 0.1)
