"""An average that is used, or frozen, while the weights train."""

import pytest
import torch
from torch import nn

from functrain import functional as fn
from functrain.errors import ConfigError
from tests.functional.models import assert_equal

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


def test_freezing_says_that_an_average_is_lost_and_a_double_gradient_is_refused():
    model = nn.Linear(2, 2)
    carry = fn.init(model, OPTIMIZER, seed=0)
    with pytest.raises(ConfigError, match="is float64"):
        fn.apply_gradients(OPTIMIZER, carry, {"bias": torch.ones(2).double()}, 0.1)
    carry = fn.apply_gradients(OPTIMIZER, carry, {"bias": torch.ones(2)}, 0.1)
    model.bias.requires_grad_(False)
    with pytest.warns(match=r"live values of \['bias'\]"):
        fn.reinit(model, OPTIMIZER, carry)
