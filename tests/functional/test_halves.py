"""`value_and_grad` and `apply_gradients`, and what users build from them."""

import copy

import pytest
import torch
from torch import nn, optim

from functrain import MicroBatches
from functrain import functional as fn
from functrain.errors import ConfigError
from tests.functional.models import (
    assert_close,
    assert_equal,
    assert_matches,
    column,
    cross_entropy,
    mean_output,
    mlp,
    problem,
    run,
    scalar_model,
    start,
    weights,
)


def add_noise(grads, state, params, lr, deviation=0.01):
    return {name: grad + deviation * torch.randn_like(grad) for name, grad in grads.items()}, state


NOISE = (lambda params: None, add_noise)


@pytest.mark.parametrize("links", [(), (NOISE,)], ids=["plain", "noisy"])
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("members", [None, 2])
def test_a_step_built_from_the_two_halves_equals_train_step(members, compile, links, traced):
    _, batches = problem(steps=100 if not (members or links) else 4)
    batches[2] = MicroBatches(batches[:2])
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5)).double()
    optimizer = fn.chain(fn.clip_by_global_norm(0.5), *links, fn.adamw(), fn.ema(0.9))
    step, whole = start(model, optimizer=optimizer, members=members, compile=compile)
    gradient = fn.value_and_grad(model, cross_entropy, stacked=bool(members), compile=compile)
    carry, options = whole, {"hyper": {"weight_decay": 0.3}}
    for batch in batches:
        whole, expected = step(whole, batch, 0.01, **options)
        carry, metrics, grads = gradient(carry, batch)
        carry = fn.apply_gradients(optimizer, carry, grads, 0.01, compile=compile, **options)
        assert_equal(metrics, expected)
    assert_equal(carry, whole)
    assert len(traced) <= 5


def test_the_gradient_is_autograds_and_leaves_the_weights_alone():
    model, batches = problem("convnet")
    first = fn.init(model, fn.adam(), seed=0)
    carry, metrics, grads = fn.value_and_grad(model, cross_entropy)(first, batches[0])
    loss = cross_entropy(model, batches[0])
    loss.backward()
    assert_close(grads, {name: param.grad for name, param in model.named_parameters()})
    assert_close(metrics["loss"], loss)
    assert_matches(carry, model)
    assert carry.opt_state is first.opt_state
    assert carry.key.tolist() == [0, 1]


def test_a_parameter_without_a_gradient_is_left_alone_even_if_called_as_a_moment_is():
    model, optimizer = nn.Linear(1, 1).double(), fn.adamw()
    model.mean = nn.Parameter(torch.ones(1), requires_grad=False)
    first = fn.init(model, optimizer, seed=0)
    carry = fn.apply_gradients(optimizer, first, {"weight": column(1)}, 0.1)
    assert carry.params["bias"] is first.params["bias"]
    assert carry.opt_state["adam"]["counts"].tolist() == [0, 1]


def test_gradients_flow_through_an_update():
    carry, lr = fn.init(scalar_model(), fn.sgd(), seed=0), torch.tensor(0.5, requires_grad=True)
    fn.apply_gradients(fn.sgd(), carry, {"weight": column(3)}, lr).params["weight"].backward()
    assert lr.grad == -3


@pytest.mark.parametrize(
    ("optimizer", "grads", "message"),
    [
        (fn.sgd(), [column(1)], "a dict of tensors"),
        (fn.sgd(), {"wieght": column(1)}, "Did you mean 'weight'"),
        (fn.sgd(), {"weight": column(1, 2)}, r"shape \(1, 1\), got shape \(2, 1\)"),
        (fn.adam(), {"weight": column(1)}, "lacks adam/counts"),
        (fn.clip_by_value(1.0), {"weight": column(1)}, "never applies the rate"),
    ],
)
def test_a_wrong_update_is_refused(optimizer, grads, message):
    with pytest.raises(ConfigError, match=message):
        fn.apply_gradients(optimizer, fn.init(scalar_model(), fn.sgd(), seed=0), grads, 0.1)


@pytest.mark.parametrize("optimizer", [fn.adam(), fn.sgd(), fn.sgd(momentum=0.9), fn.lion()])
def test_a_bare_optimizer_takes_a_carrys_state_as_a_chain_does(optimizer):
    carry = fn.init(scalar_model(), optimizer, seed=0)
    arguments = {"weight": column(2)}, carry.opt_state, carry.params, 0.1
    assert_equal(optimizer.update(*arguments), fn.chain(optimizer).update(*arguments))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("members", [None, 2])
def test_unfreezing_keeps_the_moments_of_the_others_as_a_new_group_does(members, compile, traced):
    model, batches = problem(steps=10)
    model[0].requires_grad_(False)
    theirs = copy.deepcopy(model)
    adamw = optim.AdamW(theirs[2].parameters(), 0.01)
    for index, batch in enumerate(batches):
        if index == 5:
            adamw.add_param_group({"params": theirs[0].requires_grad_().parameters()})
        adamw.zero_grad()
        cross_entropy(theirs, batch).backward()
        adamw.step()
    optimizer = fn.partition({"a": fn.adamw(), "b": fn.adamw()}, lambda name, p: "ab"[p.ndim - 1])
    step, carry = start(model, optimizer=optimizer, members=members, compile=compile)
    carry = run(step, carry, batches[:5], 0.01)
    model.requires_grad_(True)
    with pytest.raises(ConfigError, match=r"functional\.reinit"):
        step(carry, batches[5], 0.01)
    carry = run(step, fn.reinit(model, optimizer, carry), batches[5:], 0.01)
    assert_matches(fn.unstack(carry)[1] if members else carry, theirs)


def test_freezing_and_unfreezing_in_turns_compiles_each_once(traced):
    model = nn.Sequential(scalar_model(1.0), scalar_model(1.0))
    step, carry = start(model, mean_output, compile=True)
    for frozen in (0, 1, 0, 1):
        model.requires_grad_(True)[frozen].requires_grad_(False)
        after, _ = step(carry, column(1), 1.0)
        assert [param.item() for param in after.params.values()] == [1 - frozen, frozen]
    assert len(traced) == 2


def test_the_state_of_another_optimizer_is_not_carried_over():
    with pytest.raises(ConfigError, match=r"state of \['adam'\]"):
        fn.reinit(scalar_model(), fn.lion(), fn.init(scalar_model(), fn.adam(), seed=0))


def noise(model, x):
    return model(x).mean() + torch.rand((), dtype=x.dtype)


@pytest.mark.parametrize("compile", [False, True])
def test_a_call_inside_a_step_draws_new_noise_each_time_and_the_step_stays_pure(compile, traced):
    generator = scalar_model()
    fixed = fn.init(generator, fn.sgd(), seed=0)

    def critic_loss(critic, x):
        fakes = {name: fn.call(generator, noise, fixed, x) for name in "ab"}
        return critic(x).mean(), fakes

    step, first = start(scalar_model(), critic_loss, compile=compile)
    _, metrics = fn.scan(step)(first, column(1).expand(5, 1, 1), 0.1)
    assert len({*metrics["a"].tolist(), *metrics["b"].tolist()}) == 10
    assert step(first, column(1), 0.1)[1]["a"] == metrics["a"][0]


def test_an_inner_step_from_one_carry_draws_other_noise_in_each_outer_step():
    inner, blank = start(scalar_model(), noise)
    step, carry = start(scalar_model(), lambda m, x: m(x).mean() + inner(blank, x, 0.0)[1]["loss"])
    assert (
        len(set(fn.scan(step)(carry, torch.zeros(3, 1, 1).double(), 0.0)[1]["loss"].tolist())) == 3
    )


def test_a_key_decides_a_calls_noise_wherever_it_is_made(traced):
    model = scalar_model()
    carry = fn.init(model, fn.sgd(), seed=7)

    def draw(key):
        return fn.call(model, noise, carry, column(1), key=key)

    assert draw(None) == draw(carry.key) == draw(7) != draw(8)
    step, _ = start(model, lambda m, x: m(x).mean() + draw(8))
    assert step(carry, column(1), 0.1)[1]["loss"] == draw(8)
    with pytest.raises(ConfigError, match="cannot have a key"):
        start(model, lambda m, x: m(x).mean() + draw(8), compile=True)[0](carry, column(1), 0.1)
    with pytest.raises(ConfigError, match="a carry's key or a seed"):
        draw(0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_module_with_an_old_style_norm_is_copied_with_its_new_weight(wrap):
    _, batches = problem()
    model = wrap(nn.Linear(6, 3).double())
    carry = run(*start(model), batches, 0.1)
    module, inputs = fn.to_module(model, carry).eval(), batches[0][0]
    expected = fn.call(model, lambda m, x: m(x), carry, inputs, training=False)
    assert_close(nn.functional.linear(inputs, module.weight, module.bias), expected)
    assert_close(module(inputs), expected)


def test_hyperparameters_differ_by_step_and_by_member_without_compiling_again(traced):
    step, stack = start(scalar_model(1.0), mean_output, members=2, compile=True)
    found = [
        weights(step(stack, column(0), 0.5, hyper={"weight_decay": decay})[0])
        for decay in (0.5, [0.0, 1.0], torch.tensor([2.0, 4.0]))
    ]
    assert (found, len(traced)) == ([[0.75, 0.75], [1, 0.5], [0, -1]], 1)
