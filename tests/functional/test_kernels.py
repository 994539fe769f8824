"""The kernels that a graph gets on the CPU compute what torch's do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from functrain import functional as fn
from functrain.functional.compiler import kernels
from tests.functional.models import assert_close, run, start

GELUS = {
    "torch's": lambda x: F.gelu(x, approximate="tanh"),
    "written out": lambda x: 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize("name", GELUS)
def test_gelu_and_its_slope_are_within_float32s_rounding(name, traced):
    model = nn.Module()
    model.x = nn.Parameter(torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e6, 1e6])]))

    def loss_fn(model, batch):
        values = GELUS[name](model.x)
        return values.sum(), {"values": fn.Aux(values)}

    carry = fn.init(model, fn.sgd(), seed=0)
    _, metrics, grads = fn.value_and_grad(model, loss_fn, compile=True)(carry, ())
    exact = model.x.detach().double().requires_grad_()
    expected = F.gelu(exact, approximate="tanh")
    expected.sum().backward()
    assert "aten.tanh." not in traced[0].code
    assert "aten.gelu" not in traced[0].code
    torch.testing.assert_close(metrics["values"].value, expected.float(), rtol=1e-6, atol=1e-6)
    assert_close(grads["x"], exact.grad.float(), 1e-5)


def test_gelu_hands_on_a_nan(traced):
    step, carry = start(nn.Linear(1, 1), lambda m, x: GELUS["torch's"](m(x)).mean(), compile=True)
    assert step(carry, torch.full((1, 1), torch.nan), 0.1)[1]["loss"].isnan()


@pytest.mark.parametrize("way", ["traced", pytest.param("compiled", marks=pytest.mark.long)])
def test_large_products_through_onednn_give_the_same_steps(way, request, monkeypatch):
    graphs = request.getfixturevalue(way)
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 128), nn.Linear(128, 8))
    batches = [torch.randn(rows, 130)[:, :128] for rows in (128, 160, 7)]
    eager, compiled = (
        run(*start(model, lambda m, x: m(x).sin().mean(), compile=flag), batches, 1.0)
        for flag in (False, True)
    )
    assert_close(compiled, eager, 1e-6)
    assert [each.code.count("functrain.onednn_product") for each in graphs] == [5, 5]
