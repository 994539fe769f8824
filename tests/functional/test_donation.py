import copy

import pytest
import torch
from torch import nn

from functrain import MicroBatches
from functrain import functional as fn
from functrain.errors import ConfigError
from functrain.functional.optim import ema
from tests.functional.models import (
    assert_close,
    assert_equal,
    column,
    mean_output,
    problem,
    run,
    scalar_model,
    start,
    weights,
)

OPTIMIZER = fn.chain(fn.clip_by_global_norm(0.5), fn.adamw(), fn.ema(0.9))


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"members": 2}], ids=str)
def test_donating_changes_no_result_and_leaves_the_module_alone(options, traced):
    model, batches = problem("convnet", steps=6)
    batches[3] = MicroBatches(batches[:2])
    before = copy.deepcopy(model.state_dict())
    kept, donated = (
        run(*start(model, optimizer=OPTIMIZER, donate=flag, **options), batches, 0.01)
        for flag in (False, True)
    )
    assert_equal(donated, kept)
    assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_new_carry_has_the_old_ones_memory_and_the_old_one_is_refused(compile):
    model, batches = problem()
    step, carry = start(model, optimizer=fn.adamw(), donate=True, compile=compile)
    old, _ = step(carry, batches[0], 0.01)

    def places(carry):
        moments = carry.opt_state["adam"]["mean"]
        return [each.data_ptr() for each in (*carry.params.values(), *moments.values())]

    before = places(old)
    new = run(step, old, batches[1:], 0.01)
    assert places(new) == before
    assert_close(new, run(*start(model, optimizer=fn.adamw()), batches, 0.01))
    for use in (
        lambda: step(old, batches[0], 0.01),
        lambda: fn.to_module(model, old),
        lambda: old.params["0.bias"] + 1,
    ):
        with pytest.raises(ConfigError, match="donate=True"):
            use()


@pytest.mark.parametrize("compile", [False, True])
def test_tensors_that_share_memory_with_others_are_never_overwritten(compile, traced):
    model = nn.Sequential(scalar_model(1.0), scalar_model(1.0), scalar_model(1.0))
    model[2].requires_grad_(False)

    def loss_fn(model, x):
        return model(x).mean(), {"weight": model[0].weight[0, 0]}

    step, first = start(model, loss_fn, donate=True, compile=compile)
    shared = model[0].weight.detach()
    carry = first._replace(params=first.params | {"0.weight": shared, "1.weight": shared})
    carry, metrics = step(carry, column(1), 0.25)
    carry, later = step(carry, column(1), 1.0)
    assert [param.item() for param in carry.params.values()] == [0, 0, 1]
    assert (metrics["weight"], later["weight"]) == (1, 0.75)
    assert model[0].weight.item() == first.params["2.weight"].item() == 1


@pytest.mark.parametrize("compile", [False, True])
def test_an_optimizer_may_keep_the_weights_that_it_was_given(compile, traced):
    def update(grads, last, params, lr):
        return {name: last[name] - params[name] - lr * grads[name] for name in grads}, params

    optimizer = (dict, update)
    kept, donated = (
        run(
            *start(scalar_model(), mean_output, optimizer, donate=flag, compile=compile),
            [column(1)] * 3,
            1.0,
        )
        for flag in (False, True)
    )
    assert weights(donated) == weights(kept) == [-2]


@pytest.mark.parametrize("compile", [False, True])
def test_a_weight_that_is_unfrozen_is_not_overwritten_in_the_model(compile, traced):
    model = nn.Sequential(scalar_model(1.0).requires_grad_(False), scalar_model(1.0))
    step, carry = start(model, mean_output, donate=True, compile=compile)
    carry = run(step, carry, [column(1)] * 2, 0.0)
    model.requires_grad_(True)
    carry = run(step, carry, [column(1)], 0.5)
    assert (carry.params["0.weight"].item(), model[0].weight.item()) == (0.5, 1)


def test_a_carry_survives_a_step_that_fails():
    step, carry = start(scalar_model(), mean_output, donate=True)
    carry, _ = step(carry, column(1), 1.0)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        step(carry, torch.ones(1, 2).double(), 1.0)
    assert weights(step(carry, column(1), 1.0)[0]) == [-2]


def test_a_carry_that_a_failed_step_has_half_updated_is_refused(monkeypatch):
    step, carry = start(scalar_model(), mean_output, fn.chain(fn.adam(), fn.ema(0.9)), donate=True)
    monkeypatch.setattr(ema, "each", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        step(carry, column(1), 1.0)
    with pytest.raises(ConfigError, match="donate=True"):
        weights(carry)


def test_a_differentiable_step_cannot_donate():
    with pytest.raises(ConfigError, match="donate=False"):
        start(scalar_model(), donate=True, differentiable=True)
