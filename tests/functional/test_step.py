import copy
import gc
from dataclasses import dataclass

import optree
import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from functrain import functional as fn
from functrain.errors import ConfigError, MetricError
from tests.functional.models import (
    KINDS,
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
    train_with_torch,
)


def adamw(model):
    return optim.AdamW(model.parameters())


@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_changes_nothing_that_it_is_given(kind, members):
    model, batches = problem(kind)
    optimizer = fn.chain(fn.clip_by_global_norm(0.1), fn.adamw(), fn.ema(0.9))
    step, carry = start(model, optimizer=optimizer, members=members)
    carry, _ = step(carry, batches[0], 0.1)
    given = (carry, batches, model.state_dict(), torch.get_rng_state())
    before, params = copy.deepcopy(given), list(model.parameters())
    step(carry, batches[1], 0.1)
    assert_equal((carry, batches, model.state_dict(), torch.get_rng_state()), before)
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), params, strict=True))


def test_the_carry_is_a_pytree_of_tensors_that_share_nothing_with_the_model():
    model = nn.BatchNorm1d(1)
    carry = fn.init(model, fn.sgd(momentum=0.9), seed=3)
    assert len(optree.tree_leaves(carry)) == 2 + 3 + 2 + 1
    assert isinstance(optree.tree_map(torch.clone, carry), fn.Carry)
    nn.init.zeros_(model.weight)
    assert carry.params["weight"].item() == 1


def test_batch_norm_statistics_go_to_the_new_carry_alone():
    step, old = start(nn.BatchNorm1d(1).double(), mean_output)
    new, _ = step(old, column(1, 3), 0.1)
    assert new.buffers["running_mean"].item() == pytest.approx(0.2)
    assert old.buffers["running_mean"].item() == 0


def test_tied_weights_take_the_sum_of_their_gradients_and_stay_tied():
    model = nn.Sequential(scalar_model(2.0), scalar_model())
    model[1].weight = model[0].weight
    reloaded = fn.to_module(model, run(*start(model, mean_output), [column(1)], 0.1))
    assert reloaded[0].weight is reloaded[1].weight
    assert reloaded[1].weight.item() == pytest.approx(1.6)


def test_dropout_follows_the_key_and_not_the_global_generator():
    def loss_fn(model, batch):
        return cross_entropy(model, batch), {"draw": torch.rand(())}

    _, (batch, *_) = problem()
    step, carry = start(mlp(nn.Dropout(0.5)).double(), loss_fn)
    after, first = step(carry, batch, 0.0)
    torch.manual_seed(123)
    state = torch.get_rng_state()
    assert_equal(step(carry, batch, 0.0), (after, first))
    assert_equal(torch.get_rng_state(), state)
    assert step(after, batch, 0.0)[1]["loss"] != first["loss"]
    assert step(carry._replace(key=torch.tensor([1, 0])), batch, 0.0)[1]["draw"] != first["draw"]


def test_a_failing_loss_leaves_the_module_and_the_generator_as_they_were():
    def loss_fn(model, batch):
        model.eval()
        raise KeyError(torch.rand(()))

    model = scalar_model()
    weight, (step, carry), state = model.weight, start(model, loss_fn), torch.get_rng_state()
    with pytest.raises(KeyError):
        step(carry, column(1), 0.1)
    assert model.weight is weight
    assert model.training
    assert_equal(torch.get_rng_state(), state)


def test_frozen_weights_get_no_update_no_decay_and_no_state():
    model, batches = problem()
    model[0].requires_grad_(False)
    step, first = start(model, optimizer=fn.adamw(weight_decay=0.5))
    carry = run(step, first, batches, 0.1)
    assert carry.params["0.weight"] is first.params["0.weight"]
    assert list(carry.opt_state["adam"]["mean"]) == ["2.weight", "2.bias"]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = scalar_model(1.0)
        self.register_buffer("seen", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.last = self.inner(x)
        self.seen = self.seen + self.last.sum()
        return self.last

    def penalty(self):
        return self.last.square().mean()


def test_the_loss_sees_the_real_module_and_what_it_caches_does_not_outlive_the_step():
    model = Counting()
    step, carry = start(model, lambda _, x: model(x).mean() + model.penalty())
    carry, _ = step(carry, column(2), 0.1)
    assert carry.params["inner.weight"].item() == pytest.approx(1 - 0.1 * (2 + 8))
    assert_equal(carry.buffers["seen"], column(2)[0, 0])
    assert not carry.buffers["seen"].requires_grad
    assert not hasattr(model, "last")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 3)

    def forward(self, x):
        return self.lstm(x)[0]


@pytest.mark.parametrize(
    "build",
    [
        Recurrent,
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
        lambda: nn.Sequential(nn.Linear(6, 6), *[nn.BatchNorm1d(6, momentum=None)] * 2),
    ],
    ids=["lstm", "weight norm", "spectral norm", "a layer used twice"],
)
def test_modules_that_derive_or_share_their_tensors_match_torch(build):
    _, batches = problem(steps=5)
    model = build().double()
    carry = run(*start(model, optimizer=fn.adamw()), batches, 0.01)
    assert_matches(carry, train_with_torch(model, adamw, batches, 0.01), 1e-8)


@dataclass
class Sample:
    inputs: dict
    labels: torch.Tensor


def test_a_batch_reaches_the_loss_as_it_is():
    model, batches = problem()
    wrapped = [Sample({"x": [x], "note": object()}, y) for x, y in batches]
    step, carry = start(model, lambda model, b: cross_entropy(model, (b.inputs["x"][0], b.labels)))
    assert_equal(run(step, carry, wrapped, 0.1), run(*start(model), batches, 0.1))


def test_metrics_come_back_flat_detached_and_as_floats():
    def loss_fn(model, x):
        loss = model(x).mean()
        return loss, {"parts": {"twice": 2 * loss}, "n": len(x), "big": loss > 1}

    step, carry = start(scalar_model(3.0), loss_fn)
    with torch.no_grad():
        _, metrics = step(carry, column(1, 1), 0.1)
    assert {name: value.item() for name, value in metrics.items()} == {
        "loss": 3,
        "parts/twice": 6,
        "n": 2,
        "big": 1,
    }
    assert all(value.is_floating_point() and not value.requires_grad for value in metrics.values())


def test_bfloat16_autocasts_the_forward_pass_as_an_ordinary_loop_does():
    model, batches = problem()
    model, batches = model.float(), [(x.float(), y) for x, y in batches]

    def autocast_loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(model, batch)

    expected = train_with_torch(
        model, lambda m: optim.SGD(m.parameters()), batches, 0.1, autocast_loss
    )
    assert_matches(run(*start(model, precision="bf16"), batches, 0.1), expected, 1e-6)
    with pytest.raises(AssertionError):
        assert_matches(run(*start(model), batches, 0.1), expected, 1e-6)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.first, self.last = mlp(nn.Dropout(0.5)).double(), nn.Linear(3, 3).double()

    def forward(self, x):
        if self.reentrant is None:
            return self.last(self.first(x))
        x = x.clone().requires_grad_() if self.reentrant else x
        return self.last(checkpoint(self.first, x, use_reentrant=self.reentrant))


def test_activation_checkpointing_changes_no_result_even_with_dropout():
    _, batches = problem()
    model = Checkpointed(reentrant=False)
    checkpointed = run(*start(model), batches, 0.1)
    model.reentrant = None
    assert_close(checkpointed, run(*start(model), batches, 0.1))


@pytest.mark.parametrize(
    ("reentrant", "options", "message"),
    [
        (True, {}, "use_reentrant=False"),
        (False, {"members": 2}, "checkpointing.*cannot be combined"),
        (True, {"compile": True}, "use_reentrant=False"),
    ],
)
def test_checkpointing_that_would_give_wrong_gradients_is_refused(reentrant, options, message):
    step, carry = start(Checkpointed(reentrant), **options)
    with pytest.raises(ConfigError, match=message):
        step(carry, problem()[1][0], 0.1)


def test_no_tensor_outlives_its_step():
    def live_tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    model, batches = problem("convnet")
    step, carry = start(model, optimizer=fn.chain(fn.adamw(), fn.ema(0.9)))
    carry = run(step, carry, batches, 0.01)
    gc.collect()
    gc.disable()  # A cycle would hold a whole carry until the next collection.
    try:
        before = live_tensors()
        carry = run(step, carry, batches * 30, 0.01)
        assert live_tensors() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("lr", "message"),
    [
        (None, "follow_schedule"),
        (-0.1, "at least 0, got -0.1"),
        (float("nan"), "got nan"),
        ("0.1", "got '0.1'"),
        ([0.1, 0.2], r"one number, got shape \(2,\)"),
        (torch.tensor(0.1, requires_grad=True), "differentiable=True"),
    ],
)
def test_a_wrong_rate_is_refused(lr, message):
    step, carry = start(scalar_model(), mean_output)
    with pytest.raises(ConfigError, match=message):
        step(carry, column(1), lr)


@pytest.mark.parametrize(
    ("loss_fn", "error", "message"),
    [
        (lambda m, x: m(x), ConfigError, r"0-d tensor.*shape \(2, 1\)"),
        (lambda m, x: {"loss": m(x).mean()}, ConfigError, "0-d tensor"),
        (lambda m, x: m(x).mean().detach(), ConfigError, "does not depend"),
        (lambda m, x: (m(x).mean(), m(x)), MetricError, "must be a dict"),
        (lambda m, x: (m(x).mean(), {"each": m(x)}), MetricError, "'each' must be one number"),
        (lambda m, x: (m(x).mean(), {"kind": "text"}), MetricError, "'kind' must be one number"),
        (lambda m, x: m(x).mean() + m.weight.detach().mul_(2).sum(), ConfigError, "in place"),
    ],
)
def test_a_wrong_loss_is_refused(loss_fn, error, message):
    step, carry = start(scalar_model(), loss_fn)
    with pytest.raises(error, match=message):
        step(carry, column(1, 2), 0.1)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear, {}, "must be a torch.nn.Module"),
        (nn.ReLU(), {}, "no parameter"),
        (nn.Sequential(nn.LazyLinear(2)), {}, "submodule '0' .* is lazy"),
        (nn.Embedding(2, 2, max_norm=1), {}, "max_norm"),
        (nn.Embedding(2, 2, sparse=True), {}, "sparse=False"),
        (nn.Linear(1, 1, dtype=torch.cfloat), {}, "complex"),
        (nn.DataParallel(scalar_model()), {}, "plain module"),
        (scalar_model(), {"precision": "fp16"}, "loss scaling"),
        (scalar_model(), {"precision": "half"}, "precision must be one of"),
        (scalar_model(), {"count": 4}, "count must be a function"),
        (scalar_model(), {"stacked_batches": True}, "needs stacked=True"),
        (scalar_model(), {"compile": True, "differentiable": True}, "compile=False"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(model, options, message):
    with pytest.raises(ConfigError, match=message):
        start(model, **options)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: fn.init(nn.Linear(1, 1), fn.adam(), seed=0), r"extra \['bias'\]"),
        (lambda: fn.init(nn.Linear(2, 1, bias=False), fn.adam(), seed=0), r"shape \(1, 2\)"),
        (lambda: fn.init(scalar_model(), fn.sgd(momentum=0.5), seed=0), "lacks adam/counts"),
        (lambda: fn.stack([fn.init(scalar_model(), fn.adam(), seed=0)]), "stacked=True"),
        (lambda: (fn.init(scalar_model(), fn.adam(), seed=0), {}), "expected a Carry"),
    ],
)
def test_a_carry_made_for_something_else_is_refused(other, message, warm):
    step, carry = start(scalar_model(), mean_output, fn.adam())
    if warm:
        step(carry, column(1), 0.1)
    with pytest.raises(ConfigError, match=message):
        step(other(), column(1), 0.1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.add_module("2", nn.Linear(8, 3)),
        lambda model: setattr(model[0], "gain", nn.Parameter(torch.ones(8))),
    ],
)
def test_a_model_that_changed_under_its_step_is_refused(change):
    model, batches = problem()
    step, carry = start(model)
    change(model)
    with pytest.raises(ConfigError, match="since this step was built"):
        step(carry, batches[0], 0.1)


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"compile": True}, {"members": 2}])
def test_a_step_on_a_gpu_matches_torch_and_leaves_its_generator_alone(options):
    model, batches = problem("convnet", steps=10)
    model, batches = model.cuda(), [(x.cuda(), y.cuda()) for x, y in batches]
    state = torch.cuda.get_rng_state()
    carry = run(*start(model, optimizer=fn.adamw(), **options), batches, 0.01)
    assert_equal(torch.cuda.get_rng_state(), state)
    carry = fn.unstack(carry)[1] if "members" in options else carry
    assert_matches(carry, train_with_torch(model, adamw, batches, 0.01))


@pytest.mark.cuda
@pytest.mark.parametrize("members", [None, 2])
def test_a_model_that_is_partly_on_a_gpu_trains_as_on_the_cpu(members):
    def loss_fn(model, x):
        return model[2](model[:2](x).to(model[2].weight.device)).square().mean()

    model, batches = problem()
    optimizer = fn.skip_nonfinite(fn.chain(fn.clip_by_global_norm(0.1), fn.adamw(), fn.ema(0.5)))
    inputs = [x for x, _ in batches]
    expected = run(*start(model, loss_fn, optimizer, members), inputs, 0.1)
    model[2].cuda()
    found = run(*start(model, loss_fn, optimizer, members), inputs, 0.1)
    assert_close(optree.tree_map(torch.Tensor.cpu, found), expected)
