from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from torch import nn, optim

from functrain import functional as fn
from functrain.errors import ConfigError, DataError
from tests.functional.models import (
    KINDS,
    TiedTransformer,
    assert_close,
    assert_equal,
    assert_matches,
    column,
    cross_entropy,
    mean_output,
    problem,
    run,
    scalar_model,
    start,
    train_with_torch,
)


def adamw(model):
    return optim.AdamW(model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_each_member_matches_torch_from_its_own_weights_for_a_hundred_steps(kind):
    models, rates = [problem(kind, seed=seed)[0] for seed in (1, 2)], [0.01, 0.003]
    _, batches = problem(kind, steps=100)
    step, _ = start(models[0], optimizer=fn.adamw(), members=2)
    stack = run(step, fn.stack(fn.init(m, fn.adamw(), seed=0) for m in models), batches, rates)
    for carry, model, lr in zip(fn.unstack(stack), models, rates, strict=True):
        assert_matches(carry, train_with_torch(model, adamw, batches, lr))


@dataclass
class Sample:
    fields: UserDict
    scale: float


def test_members_can_have_batches_of_their_own():
    def loss_fn(model, batch):
        return batch.scale * model(batch.fields["x"]).mean()

    step, stack = start(scalar_model(), loss_fn, members=2, stacked_batches=True)
    batch = Sample(UserDict(x=torch.stack([column(1, 3), column(5, 7)])), scale=0.5)
    assert step(stack, batch, 1.0)[0].params["weight"].flatten().tolist() == [-1, -3]
    with pytest.raises(DataError, match=r"the 2 members, and one has shape \(3, 1\)"):
        step(stack, column(1, 2, 3), 1.0)


@pytest.mark.parametrize("seeds", [(0, 1, 2), (5, 5, 5)])
def test_each_member_has_its_own_dropout_and_the_keys_decide_it(seeds):
    _, (batch, *_) = problem("transformer")
    model = TiedTransformer(dropout=0.5)
    step, _ = start(model, members=3)
    stack = fn.stack(fn.init(model, fn.sgd(), seed=seed) for seed in seeds)
    state = torch.get_rng_state()
    after, first = step(stack, batch, 0.0)
    _, second = step(after, batch, 0.0)
    assert len({*first["loss"].tolist(), *second["loss"].tolist()}) == 6
    assert_equal(step(stack, batch, 0.0), (after, first))
    assert_equal(torch.get_rng_state(), state)


def test_a_member_that_diverges_does_not_touch_the_others():
    model, batches = problem()
    optimizer = fn.chain(fn.clip_by_global_norm(0.1), fn.adamw())
    step, single = start(model, optimizer=optimizer)
    broken = single._replace(params={name: p * torch.nan for name, p in single.params.items()})
    stacked, _ = start(model, optimizer=optimizer, members=2)
    stack = run(stacked, fn.stack([broken, single]), batches, 0.1)
    assert_close(fn.unstack(stack)[1], run(step, single, batches, 0.1))


def test_a_stack_trains_a_transformer_that_is_in_eval_mode():
    model, batches = problem("transformer")
    stack = run(*start(model.eval(), optimizer=fn.adamw(), members=2), batches, 0.01)
    assert_matches(fn.unstack(stack)[0], train_with_torch(model, adamw, batches, 0.01))


def test_a_stack_autocasts_too():
    def loss_fn(model, x):
        return model(x).float().mean()

    step, stack = start(scalar_model(1.0).float(), loss_fn, members=2, precision="bf16")
    # bfloat16 has 8 bits, so it rounds 257 down.
    assert step(stack, torch.tensor([[257.0]]), 1.0)[1]["loss"].tolist() == [256, 256]


def test_unstack_undoes_stack():
    carries = [fn.init(problem("convnet", seed=n)[0], fn.adamw(), seed=n) for n in range(3)]
    assert_equal(fn.unstack(fn.stack(carries)), carries)


def test_call_evaluates_each_member_and_changes_nothing():
    model, batches = problem("convnet")
    stack = run(*start(model, members=2), batches, [0.1, 0.3])
    before = fn.unstack(stack)
    expected = [cross_entropy(fn.to_module(model, each).eval(), batches[0]) for each in before]
    found = fn.call(model, cross_entropy, stack, batches[0], training=False)
    assert_close(found, torch.stack(expected))
    fn.call(model, cross_entropy, stack, batches[0])
    assert_equal(fn.unstack(stack), before)
    assert all(module.training for module in model.modules())


def test_a_module_made_from_a_carry_is_independent_of_both():
    model = nn.BatchNorm1d(1).double()
    model.bias.requires_grad_(False)
    carry = fn.init(model, fn.sgd(), seed=0)
    module = fn.to_module(model, carry)
    module(column(1, 3))
    nn.init.zeros_(module.weight)
    assert_matches(carry, nn.BatchNorm1d(1).double())
    assert_matches(carry, model)
    assert [param.requires_grad for param in module.parameters()] == [True, False]


def _carry(model=None, optimizer=None):
    return fn.init(model or scalar_model(), optimizer or fn.sgd(), seed=0)


def _stacked_step(carry, lr):
    return start(scalar_model(), mean_output, members=2)[0](carry, column(1), lr)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: fn.stack([]), "one or more"),
        (lambda: fn.stack(_carry()), "a list"),
        (lambda: fn.stack([fn.stack([_carry()])]), "a stack already"),
        (lambda: fn.stack([_carry(), _carry(nn.Linear(1, 1))]), "carry 1 .* extra params/bias"),
        (lambda: fn.stack([_carry(optimizer=fn.adam()), _carry()]), "lacks opt_state/adam"),
        (lambda: fn.unstack(_carry()), "single"),
        (lambda: fn.to_module(scalar_model(), fn.stack([_carry()])), "unstack"),
        (lambda: _stacked_step(_carry(), 0.1), "functional.stack"),
        (lambda: _stacked_step(fn.stack([_carry()] * 2), [1, 2, 3]), "each of the 2 members"),
    ],
)
def test_a_wrong_stack_is_refused(action, message):
    with pytest.raises(ConfigError, match=message):
        action()
