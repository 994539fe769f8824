"""A compiled step follows the Python values that it reads, or says that it cannot."""

import itertools
import os
import random
import time
import warnings
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from functrain import functional as fn
from tests.functional.models import column, mean_output, scalar_model, start

SCALE = 1.0


def scaled_by_global(model, x):
    return SCALE * model(x).mean()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale, self.config = scalar_model(1.0), 1.0, SimpleNamespace(gain=1.0)

    def forward(self, x):
        return self.scale * self._gained(x) * (1 if self.training else 3)

    def _gained(self, x):
        return self.config.gain * self.inner(x)

    def loss(self, x):
        return self.config.gain * self.inner(x).mean()


class Objective:
    def __init__(self):
        self.scale = 1.0

    def __call__(self, model, x):
        return self.scale * model(x).mean()


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class WithDefault:
    scale = 1.0


def _changes(model, monkeypatch):
    """Losses, each with a way to triple it."""
    scale, settings, objective = 1.0, {"scale": 1.0}, Objective()
    tensor, weights = torch.ones(()), [1.0]

    slotted, defaulted, terms, extras = Slotted(), WithDefault(), {"only": 1.0}, {}
    recent, long, flags = deque([1.0]), [1.0] * 100, set()

    longer, table, array = [1.0] * 1000, dict.fromkeys(range(100), 1.0), np.ones(3)
    layers, nested = {"name": "a", "layer1": {"gain": 1.0}}, [[[[[[[[[[[[1.0]]]]]]]]]]]]
    optional, fields = {"name": "a"}, SimpleNamespace(gain1=1.0)

    def keyword_only(model, x, *, given=settings):
        return given["scale"] * model(x).mean()

    def times(read):
        return lambda m, x: read() * m(x).mean()

    def triple_variables():
        nonlocal scale, tensor
        scale, tensor = 3.0, torch.tensor(3.0)

    def triple_gain():
        model.config.gain = 3.0

    return {
        "closure": (lambda m, x: scale * m(x).mean(), triple_variables),
        "new tensor": (lambda m, x: tensor * m(x).mean(), triple_variables),
        "global": (scaled_by_global, lambda: monkeypatch.setitem(globals(), "SCALE", 3.0)),
        "dict": (lambda m, x: settings["scale"] * m(x).mean(), lambda: settings.update(scale=3.0)),
        "list": (lambda m, x: weights[0] * m(x).mean(), lambda: weights.insert(0, 3.0)),
        "partial": (
            partial(lambda m, x, given: given["scale"] * m(x).mean(), given=settings),
            lambda: settings.update(scale=3.0),
        ),
        "callable": (objective, lambda: setattr(objective, "scale", 3.0)),
        "attribute": (mean_output, lambda: setattr(model, "scale", 3.0)),
        "config in a helper method": (mean_output, triple_gain),
        "config in another method": (lambda m, x: m.loss(x), triple_gain),
        "slots": (times(lambda: slotted.scale), lambda: setattr(slotted, "scale", 3.0)),
        "new attribute": (times(lambda: defaulted.scale), lambda: setattr(defaulted, "scale", 3.0)),
        "new key": (times(lambda: extras.get("scale", 1)), lambda: extras.update(scale=3.0)),
        "whole dict": (times(lambda: sum(terms.values())), lambda: terms.update(only=3.0)),
        "keyword default": (keyword_only, lambda: settings.update(scale=3.0)),
        "deque": (times(lambda: recent[-1]), lambda: recent.append(3.0)),
        "long list": (times(lambda: long[-1]), lambda: long.append(3.0)),
        "inside a long list": (times(lambda: longer[500]), lambda: longer.__setitem__(500, 3.0)),
        "long dict": (times(lambda: table[len(table) - 1]), lambda: table.update({99: 3.0})),
        "array": (times(lambda: float(array[1])), lambda: array.fill(3)),
        "deep": (
            times(lambda: nested[0][0][0][0][0][0][0][0][0][0][0][0]),
            lambda: nested[0][0][0][0][0][0][0][0][0][0][0].insert(0, 3.0),
        ),
        "computed key": (
            times(lambda: layers[f"layer{len(layers['name'])}"]["gain"]),
            lambda: layers["layer1"].update(gain=3.0),
        ),
        "new computed key": (
            times(lambda: optional.get(optional["name"] + "1", 1)),
            lambda: optional.update(a1=3.0),
        ),
        "computed attribute": (
            times(lambda: getattr(fields, f"gain{len(weights)}")),
            lambda: setattr(fields, "gain1", 3.0),
        ),
        "set": (times(lambda: 3 if "more" in flags else 1), lambda: flags.add("more")),
        "item": (times(lambda: tensor.item()), lambda: tensor.fill_(3)),
        "float": (times(lambda: float(tensor)), lambda: tensor.fill_(3)),
        "mode": (mean_output, model.eval),
        "hook": (mean_output, lambda: model.register_forward_hook(lambda m, x, y: 3 * y)),
    }


@pytest.mark.parametrize("name", _changes(Scaled(), None))
def test_a_python_value_that_changes_is_never_left_stale(name, traced, monkeypatch):
    model = Scaled()
    loss_fn, triple = _changes(model, monkeypatch)[name]
    step, carry = start(model, loss_fn, compile=True)
    losses = [step(carry, column(2), 0.1)[1]["loss"].item() for _ in range(2)]
    triple()
    losses += [step(carry, column(2), 0.1)[1]["loss"].item() for _ in range(2)]
    assert losses == [2, 2, 6, 6]
    assert len(traced) == 2


@pytest.mark.parametrize("as_class", [False, True])
def test_a_value_that_your_own_optimizer_reads_is_never_left_stale(as_class, traced):
    class Descent(fn.Optimizer):
        gain = 1.0

        def update(self, grads, state, params, lr):
            return {name: -lr * self.gain * grad for name, grad in grads.items()}, state

    descent = Descent()
    optimizer = descent if as_class else tuple(descent)
    step, carry = start(scalar_model(1.0), mean_output, optimizer=optimizer, compile=True)
    weights = []
    for descent.gain in (1.0, 1.0, 3.0):
        weights.append(step(carry, column(1), 1.0)[0].params["weight"].item())
    assert (weights, len(traced)) == ([0, 0, -2], 2)


def test_other_keys_of_a_dict_that_the_loss_reads_cause_no_compilation(traced):
    settings = {"scale": 1.0}
    step, carry = start(scalar_model(), lambda m, x: settings["scale"] * m(x).mean(), compile=True)
    for index in range(3):
        settings.update({"step": index, f"note {index}": index})
        step(carry, column(1), 0.1)
    assert len(traced) == 1


def test_a_setting_that_the_loss_does_not_read_causes_no_compilation(traced):
    settings = SimpleNamespace(scale=1.0, step=0)
    step, carry = start(scalar_model(), lambda m, x: settings.scale * m(x).mean(), compile=True)
    for settings.step in range(3):
        settings.scale = float("1")
        step(carry, column(1), 0.1)
    assert len(traced) == 1


def test_a_value_beside_one_that_is_read_is_traced_for_only_once(traced):
    settings, traces = SimpleNamespace(scale=1.0, step=0), itertools.count()

    def loss_fn(model, x):
        traces.__next__()
        return settings.scale * model(x).mean()

    step, carry = start(scalar_model(), loss_fn, compile=True)
    for settings.step in range(5):
        step(carry, column(1), 0.1)
    assert (next(traces), len(traced)) == (2, 1)


HUGE, GENERATOR, TICKS = [1.0] * 20_000, np.random.default_rng(0), itertools.count()


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: HUGE[7], "over 10,000 entries"),
        (lambda: random.random(), "random numbers from Python or NumPy"),
        (lambda: np.random.rand(), "random numbers from Python or NumPy"),
        (lambda: GENERATOR.random(), "a generator"),
        (lambda: time.time(), "a clock"),
        (lambda: float(os.environ.get("GAIN", "1")), "the environment"),
        (lambda: next(TICKS), "an iterator"),
    ],
)
def test_what_cannot_be_followed_draws_one_warning(read, cause, traced):
    step, carry = start(scalar_model(), lambda m, x: read() * m(x).mean(), compile=True)
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        for batch in (column(1), column(1), column(1, 2)):
            step(carry, batch, 0.1)
    (warning,) = [each for each in caught if each.category is RuntimeWarning]
    assert cause in str(warning.message)
