"""Lion, Muon, partitions and hyperparameters, against torch.optim and optax."""

import copy

import pytest
import torch
from torch import optim

from functrain import functional as fn
from functrain.errors import ConfigError
from tests.functional.models import (
    KINDS,
    assert_close,
    assert_matches,
    column,
    cross_entropy,
    mean_output,
    problem,
    run,
    scalar_model,
    start,
    train_with_torch,
    weights,
)


def by_shape(name, param):
    return "matrix" if param.ndim == 2 else "rest"


def part(model, label):
    return [param for name, param in model.named_parameters() if by_shape(name, param) == label]


def train_with_several(model, build, batches):
    model = copy.deepcopy(model)
    optimizers = build(model)
    for batch in batches:
        model.zero_grad()
        cross_entropy(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("mlp", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
    ],
)
def test_muon_with_adamw_matches_torchs_for_a_hundred_steps(kind, options):
    model, batches = problem(kind, steps=100)
    optimizer = fn.partition({"matrix": fn.muon(**options), "rest": fn.adamw()}, by_shape)
    step, carry = start(model, optimizer=optimizer)
    for batch in batches:
        carry, _ = step(carry, batch, 0.003, hyper={"matrix/lr": 0.02, "rest/weight_decay": 0.2})
    expected = train_with_several(
        model,
        lambda m: [
            optim.Muon(part(m, "matrix"), 0.02, **options),
            optim.AdamW(part(m, "rest"), 0.003, weight_decay=0.2),
        ],
        batches,
    )
    assert_matches(carry, expected)


class Lion(optim.Optimizer):
    """Algorithm 2 of Chen et al., Symbolic Discovery of Optimization Algorithms."""

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            mean = self.state[param].get("mean", 0)
            direction = (0.9 * mean + 0.1 * param.grad).sign()
            param -= self.param_groups[0]["lr"] * (direction + 0.1 * param)
            self.state[param]["mean"] = 0.99 * mean + 0.01 * param.grad


@pytest.mark.parametrize("members", [None, 2])
def test_lion_matches_the_papers_algorithm_for_a_hundred_steps(members):
    model, batches = problem(steps=100)
    carry = run(*start(model, optimizer=fn.lion(weight_decay=0.1), members=members), batches, 0.01)
    expected = train_with_torch(model, lambda m: Lion(m.parameters(), {}), batches, 0.01)
    assert_matches(fn.unstack(carry)[1] if members else carry, expected)


def test_a_partition_of_lion_and_adamw_matches_optax_for_a_hundred_steps():
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    model, batches = problem(steps=100)
    ours = fn.partition({"matrix": fn.lion(), "rest": fn.adamw(weight_decay=0.1)}, by_shape)
    step, carry = start(model, optimizer=ours)
    theirs = optax.partition(
        {"matrix": optax.lion(0.01), "rest": optax.adamw(0.01, weight_decay=0.1)},
        {name: by_shape(name, param) for name, param in carry.params.items()},
    )

    def loss(p, inputs, labels):
        hidden = jax.numpy.tanh(inputs @ p["0.weight"].T + p["0.bias"])
        logits = hidden @ p["2.weight"].T + p["2.bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def advance(params, state, batch):
        updates, state = theirs.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    with jax.enable_x64():
        params = {name: jax.numpy.array(param.numpy()) for name, param in carry.params.items()}
        state = theirs.init(params)
        for batch in batches:
            params, state = advance(params, state, [each.numpy() for each in batch])
    expected = {name: column(*p.ravel().tolist()).view(p.shape) for name, p in params.items()}
    assert_close(run(step, carry, batches, 0.01).params, expected)


def test_lion_does_not_hide_a_nan_gradient():
    step, carry = start(scalar_model(), mean_output, fn.lion())
    assert step(carry, column(torch.nan), 0.1)[0].params["weight"].isnan()


BUILT = {
    "sgd": (fn.sgd(momentum=0.5, nesterov=True), {"momentum": 0.8, "weight_decay": 0.2}),
    "adamw": (fn.adamw(), {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.2}),
    "lion": (fn.lion(), {"beta1": 0.5, "beta2": 0.7, "weight_decay": 0.2}),
    "muon": (
        fn.partition({"matrix": fn.muon(ns_dtype=torch.float64), "rest": None}, by_shape),
        {"momentum": 0.5, "matrix/eps": 10.0, "weight_decay": 0.2},
    ),
    "links": (
        fn.chain(fn.clip_by_value(9.0), fn.clip_by_global_norm(9.0), fn.sgd(), fn.ema(0.9)),
        {"limit": 0.05, "max_norm": 0.1, "decay": 0.5},
    ),
}
REBUILT = {
    "sgd": fn.sgd(momentum=0.8, nesterov=True, weight_decay=0.2),
    "adamw": fn.adamw(betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2),
    "lion": fn.lion(betas=(0.5, 0.7), weight_decay=0.2),
    "muon": fn.partition(
        {
            "matrix": fn.muon(ns_dtype=torch.float64, momentum=0.5, eps=10.0, weight_decay=0.2),
            "rest": None,
        },
        by_shape,
    ),
    "links": fn.chain(fn.clip_by_value(0.05), fn.clip_by_global_norm(0.1), fn.sgd(), fn.ema(0.5)),
}


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"members": 2}], ids=str)
@pytest.mark.parametrize("name", BUILT)
def test_a_hyperparameter_as_an_input_equals_one_that_was_built_in(name, options, traced):
    model, batches = problem(steps=5)
    optimizer, hyper = BUILT[name]
    step, carry = start(model, optimizer=optimizer, **options)
    for batch in batches:
        carry, _ = step(carry, batch, 0.01, hyper=hyper)
    expected = run(*start(model, optimizer=REBUILT[name]), batches, 0.01)
    assert_close(fn.unstack(carry)[0] if "members" in options else carry, expected)


def test_a_float_argument_of_your_own_update_is_a_hyperparameter():
    def update(grads, state, params, lr, gain=1.0):
        return {name: -lr * gain * grad for name, grad in grads.items()}, state

    step, stack = start(scalar_model(), mean_output, (lambda params: None, update), members=2)
    assert weights(step(stack, column(1), 1.0, hyper={"gain": [2, 3]})[0]) == [-2, -3]


@pytest.mark.parametrize(
    ("hyper", "message"),
    [
        ({"weight_dekay": 0.1}, "Did you mean 'weight_decay'"),
        ({"lr": 0.1}, "an argument of its own"),
        ({"matrix/beta1": 0.1}, "no hyperparameter 'matrix/beta1'"),
        ({"beta1": 1.0}, "below 1, got 1.0"),
        ({"eps": [1.0, 2.0]}, "must be one number"),
        ({"eps": torch.ones((), requires_grad=True)}, "differentiable=True"),
        ([0.1], "must be a dict"),
    ],
)
def test_a_wrong_hyperparameter_is_refused(hyper, message):
    optimizer = fn.partition({"matrix": fn.muon(), "rest": fn.adamw()}, by_shape)
    step, carry = start(scalar_model(), mean_output, optimizer)
    with pytest.raises(ConfigError, match=message):
        step(carry, column(1), 0.1, hyper=hyper)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (fn.muon, "'0.bias' has shape"),
        (lambda: fn.chain(fn.lion(), fn.sgd()), "climb the loss"),
        (lambda: fn.partition({"matrix": fn.sgd()}, by_shape), "label 'rest'"),
        (lambda: fn.partition({"a/b": fn.sgd()}, by_shape), "have a '/'"),
        (lambda: fn.partition([fn.sgd()], by_shape), "a dict of optimizers"),
        (lambda: fn.partition({"a": fn.sgd(), "b": fn.clip_by_value(1)}, by_shape), "'b' never"),
        (lambda: fn.partition({"a": fn.chain(fn.sgd(), fn.ema(0.9))}, by_shape), "has an ema"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        fn.init(problem()[0], build(), seed=0)
