import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

from functrain import functional as fn
from functrain.errors import ConfigError
from tests.functional.models import (
    KINDS,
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


def matrices(name, param):
    return param.ndim > 1


def two_groups(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]


def plain_sgd(model):
    return optim.SGD(model.parameters())


# Ours, torch's, and what torch's loop does to the gradients first.
PAIRS = {
    "sgd": (fn.sgd(), plain_sgd, None),
    "momentum": (fn.sgd(momentum=0.9), lambda m: optim.SGD(m.parameters(), momentum=0.9), None),
    "nesterov": (
        fn.sgd(momentum=0.9, nesterov=True, weight_decay=0.1, decay_mask=matrices),
        lambda m: optim.SGD(two_groups(m), momentum=0.9, nesterov=True, weight_decay=0.1),
        None,
    ),
    "adam": (fn.adam(), lambda m: optim.Adam(m.parameters()), None),
    "adamw": (fn.adamw(), lambda m: optim.AdamW(m.parameters()), None),
    "masked adamw": (
        fn.adamw(betas=(0.8, 0.95), eps=1e-6, weight_decay=0.3, decay_mask=matrices),
        lambda m: optim.AdamW(two_groups(m), betas=(0.8, 0.95), eps=1e-6, weight_decay=0.3),
        None,
    ),
    "norm": (
        fn.chain(fn.clip_by_global_norm(0.7), fn.sgd()),
        plain_sgd,
        lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.7),
    ),
    "value": (
        fn.chain(fn.clip_by_value(0.05), fn.sgd()),
        plain_sgd,
        lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.05),
    ),
}


def falling(index):
    return 0.01 * (1 - index / 200)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PAIRS)
def test_a_hundred_steps_match_torch(name, kind):
    ours, theirs, before = PAIRS[name]
    model, batches = problem(kind, steps=100)
    carry = run(*start(model, optimizer=ours), batches, falling)
    assert_matches(carry, train_with_torch(model, theirs, batches, falling, before=before))


@pytest.mark.parametrize("name", PAIRS)
def test_each_member_of_a_stack_matches_torch_at_its_own_rate(name):
    ours, theirs, before = PAIRS[name]
    model, batches = problem(steps=20)
    stack = run(*start(model, optimizer=ours, members=2), batches, [0.01, 0.1])
    for carry, lr in zip(fn.unstack(stack), [0.01, 0.1], strict=True):
        assert_matches(carry, train_with_torch(model, theirs, batches, lr, before=before))


@pytest.mark.parametrize("kind", KINDS)
def test_the_average_matches_torchs_averaged_model(kind):
    model, batches = problem(kind, steps=100)
    average = optim.swa_utils.AveragedModel(
        model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9)
    )
    train_with_torch(model, plain_sgd, batches, 0.05, after=average.update_parameters)
    optimizer = fn.chain(fn.sgd(), fn.ema(0.9, start_step=1))
    carry = run(*start(model, optimizer=optimizer), batches, 0.05)
    assert_matches(fn.averaged(carry), average.module)


def test_the_average_of_a_bfloat16_weight_does_not_stall():
    model = scalar_model(1.0).bfloat16()
    step, carry = start(model, mean_output, fn.chain(fn.sgd(), fn.ema(0.999)))
    carry = carry._replace(params={"weight": 2 * carry.params["weight"]})
    carry = run(step, carry, [column(0).bfloat16()] * 1000, 0.1)
    assert carry.opt_state["ema"]["average"]["weight"].item() == pytest.approx(1.632, abs=1e-3)
    assert fn.averaged(carry).params["weight"].dtype == carry.params["weight"].dtype
    assert carry.params["weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("lr", [1.0, torch.tensor(1.0)])
def test_the_average_is_the_live_weights_until_it_starts(lr):
    optimizer = fn.chain(fn.sgd(), fn.ema(0.75, start_step=10))
    step, carry = start(scalar_model(), mean_output, optimizer)
    seen = []
    for _ in range(11):
        carry, _ = step(carry, column(-1), lr)
        seen.append(fn.averaged(carry).params["weight"].item())
    assert seen == [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 10.25]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(["nesterov", "adamw", "norm"]),
    branches=st.lists(st.integers(0, 2), min_size=1, max_size=8),
    as_tensor=st.booleans(),
)
def test_a_branch_that_a_step_does_not_use_is_left_alone_as_in_torch(name, branches, as_tensor):
    ours, theirs, before = PAIRS[name]
    model = nn.ModuleList(problem(seed=seed)[0] for seed in range(3))
    batches = list(zip(problem(steps=8)[1], branches, strict=False))

    def loss_fn(model, batch):
        return cross_entropy(model[batch[1]], batch[0])

    lr = torch.tensor(0.05, dtype=torch.float64) if as_tensor else 0.05
    carry = run(*start(model, loss_fn, ours), batches, lr)
    assert_matches(carry, train_with_torch(model, theirs, batches, 0.05, loss_fn, before))


def test_adam_matches_torch_when_weights_are_not_contiguous():
    model, batches = problem("convnet", steps=5)
    model.to(memory_format=torch.channels_last)
    model[4].weight = nn.Parameter(model[4].weight.detach().T.contiguous().T)
    ours, theirs, _ = PAIRS["adamw"]
    carry = run(*start(model, optimizer=ours), batches, 0.01)
    assert_matches(carry, train_with_torch(model, theirs, batches, 0.01))
    assert carry.params["0.weight"].stride() == model[0].weight.stride()


@pytest.mark.parametrize("members", [None, 2])
def test_parameters_of_mixed_dtypes_keep_them(members):
    model = nn.ModuleList([scalar_model().float(), scalar_model(), scalar_model().bfloat16()])

    def loss_fn(model, batch):
        return sum(layer.weight.sum().double() for layer in model)

    optimizer = fn.chain(fn.clip_by_global_norm(1.0), fn.adam(), fn.ema(0.5))
    step, first = start(model, loss_fn, optimizer, members)
    carry = run(step, first, [column(1)] * 2, 0.25)
    expected = {name: torch.full_like(param, -0.5) for name, param in first.params.items()}
    assert_close(carry.params, expected, 1e-6)


@pytest.mark.parametrize("members", [None, 2])
def test_an_optimizer_of_ones_own_chains_with_the_others(members):
    def init(params):
        return {name: torch.zeros_like(param) for name, param in params.items()}

    def update(grads, sums, params, lr):
        sums = sums | {name: sums[name] + grad**2 for name, grad in grads.items()}
        return {name: -lr * g / (sums[name].sqrt() + 1e-10) for name, g in grads.items()}, sums

    model, batches = problem(steps=10)
    optimizer = fn.chain(fn.clip_by_value(0.05), (init, update))
    carry = run(*start(model, optimizer=optimizer, members=members), batches, 0.1)
    expected = train_with_torch(
        model, lambda m: optim.Adagrad(m.parameters()), batches, 0.1, before=PAIRS["value"][2]
    )
    assert_matches(fn.unstack(carry)[1] if members else carry, expected)


def test_chains_nest_print_compare_and_pickle():
    nested = fn.chain(fn.chain(fn.clip_by_value(1), fn.adamw()), fn.ema(0.9))
    assert nested == fn.chain(fn.clip_by_value(1), fn.adamw(), fn.ema(0.9))
    assert pickle.loads(pickle.dumps(nested)) == nested
    assert "ema(decay=0.9, start_step=0)" in repr(nested)


def test_clipping_can_be_added_to_a_run_under_way():
    model, batches = problem()
    step, carry = start(model, optimizer=fn.adamw())
    carry, _ = step(carry, batches[0], 0.1)
    clipped, _ = start(model, optimizer=fn.chain(fn.clip_by_value(1e9), fn.adamw()))
    assert_equal(clipped(carry, batches[1], 0.1), step(carry, batches[1], 0.1))


def test_two_averages_keep_their_own_state():
    optimizer = fn.chain(fn.sgd(), fn.ema(0.5), fn.ema(0.75))
    carry = run(*start(scalar_model(), mean_output, optimizer), [column(-1)], 1.0)
    averages = {name: state["average"]["weight"].item() for name, state in carry.opt_state.items()}
    assert averages == {"ema": 0.5, "ema_2": 0.25}


def _init_with(optimizer):
    return fn.init(scalar_model(), optimizer, seed=0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fn.sgd(nesterov=True), "needs a momentum"),
        (lambda: fn.sgd(momentum=1), "momentum must be .* below 1, got 1"),
        (lambda: fn.adam(betas=0.9), "betas must be a pair"),
        (lambda: fn.adam(betas=(0.9, 1.0)), "each of betas"),
        (lambda: fn.adamw(weight_decay=-1), "weight_decay"),
        (lambda: fn.adamw(decay_mask={"weight": True}), "decay_mask must be a function"),
        (lambda: fn.clip_by_global_norm(0), "max_norm"),
        (lambda: fn.clip_by_value(float("nan")), "limit"),
        (lambda: fn.ema(1.0), "decay"),
        (fn.chain, "at least one"),
        (lambda: fn.chain(fn.ema(0.9), fn.sgd()), "must end the chain"),
        (lambda: fn.chain(fn.adam(), fn.sgd()), "adam and sgd"),
        (lambda: fn.chain(fn.adam), "got a function"),
        (lambda: _init_with(plain_sgd(scalar_model())), "goes with ft.train_step"),
        (lambda: _init_with(fn.clip_by_value(1)), "never applies the rate"),
        (lambda: _init_with((lambda params: {"n": 0}, print)), "custom/n is 0"),
        (lambda: fn.averaged(_init_with(fn.sgd())), "holds no average"),
    ],
)
def test_a_wrong_optimizer_is_refused_with_the_reason(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_an_update_that_forgets_its_state_is_refused():
    step, carry = start(scalar_model(), mean_output, (lambda p: None, lambda grads, *_: grads))
    with pytest.raises(ConfigError, match=r"must return \(updates, state\)"):
        step(carry, column(1), 0.1)
