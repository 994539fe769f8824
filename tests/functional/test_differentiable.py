import pytest
import torch

from functrain import MicroBatches
from functrain import functional as fn
from functrain.errors import ConfigError
from tests.functional.models import (
    KINDS,
    assert_close,
    column,
    cross_entropy,
    problem,
    run,
    scalar_model,
    start,
)


def half_square(model, x):
    return model(x).square().mean() / 2


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def test_gradients_reach_the_first_weights_the_rate_and_the_batch():
    # Two steps give w * (1 - lr * x**2)**2.
    step, carry = start(scalar_model(), half_square, differentiable=True)
    w, lr, x = leaf([[3.0]]), leaf(0.1), leaf([[2.0]])
    final = run(step, carry._replace(params={"weight": w}), [x, x], lr).params["weight"]
    slopes = [slope.item() for slope in torch.autograd.grad(final, [w, lr, x])]
    assert slopes == pytest.approx([0.36, -14.4, -1.44])


@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_for_the_rate_matches_finite_differences(kind, members):
    model, (*batches, held_out) = problem(kind, steps=4)
    batches[0] = MicroBatches(batches[:2])
    optimizer = fn.chain(fn.clip_by_global_norm(0.5), fn.adamw(eps=1e-4), fn.ema(0.5))

    def held_out_loss(lr, **options):
        carry = run(*start(model, optimizer=optimizer, members=members, **options), batches, lr)
        return fn.call(model, cross_entropy, fn.averaged(carry), held_out).sum()

    lr = leaf(0.01)
    (slope,) = torch.autograd.grad(held_out_loss(lr, differentiable=True), lr)
    expected = (held_out_loss(0.01 + 1e-7) - held_out_loss(0.01 - 1e-7)) / 2e-7
    assert_close(slope, expected, 1e-6)


@pytest.mark.parametrize("members", [None, 2])
def test_a_zero_gradient_does_not_make_adams_derivative_nan(members):
    step, carry = start(scalar_model(3.0), half_square, fn.adam(), members, differentiable=True)
    weight = carry.params["weight"].requires_grad_()
    final = run(step, carry, [column(0)] * 2, 0.1).params["weight"]
    assert_close(torch.autograd.grad(final.sum(), weight)[0], torch.ones_like(weight))


def test_parameters_that_start_as_one_tensor_still_get_their_own_gradients():
    model = torch.nn.Linear(1, 1).double()
    step, carry = start(model, lambda model, x: model(x).mean(), differentiable=True)
    shared = leaf([1.0])
    params = {"weight": shared[None], "bias": shared}
    carry, _ = step(carry._replace(params=params), column(5), 1.0)
    assert [param.item() for param in carry.params.values()] == [-4, 0]


def test_a_loss_can_take_steps_of_its_own_on_the_same_model():
    model = scalar_model(3.0)
    inner, blank = start(model, half_square, differentiable=True)

    def after_one_step(model, x):
        adapted, _ = inner(blank._replace(params=dict(model.named_parameters())), x, 0.5)
        return fn.call(model, half_square, adapted, x)

    # The outer loss is (w / 2)**2 / 2, and its slope w / 4.
    outer, carry = start(model, after_one_step)
    carry, metrics = outer(carry, column(1), 1.0)
    assert (metrics["loss"].item(), carry.params["weight"].item()) == (1.125, 2.25)
    assert fn.call(model, after_one_step, carry, column(1)).item() == 1.125**2 / 2


def test_an_ordinary_step_refuses_to_cut_a_gradient_silently():
    model = scalar_model()
    step, carry = start(model, half_square)
    with pytest.raises(ConfigError, match="'weight' requires a gradient"):
        step(carry._replace(params=dict(model.named_parameters())), column(1), 0.1)
