"""A compiled step follows the Python values that it reads, or is refused."""

import array as arrays
import contextvars
import datetime
import itertools
import logging
import multiprocessing
import os
import random
import time
from collections import UserDict, deque
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from functrain import functional as fn
from functrain.errors import ConfigError
from functrain.functional.compiler import graphs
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

    wide, packed, shared = (
        np.ones(20_000),
        arrays.array("d", [1.0]),
        multiprocessing.RawValue("d", 1),
    )
    context, wrapped = contextvars.ContextVar("scale", default=1.0), UserDict(a=1.0)
    passed, listed = {"scale": 1.0, "gain1": 1.0}, [SimpleNamespace(gain1=1.0)]
    normal = torch.distributions.Normal(torch.tensor(1.0), 1.0)

    def looks_up(table, key):
        return table[key]

    def imports():
        from tests.functional import tokens

        return getattr(tokens, "SCALE", 1.0)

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
        "long array": (times(lambda: float(wide[7])), lambda: wide.fill(3)),
        "array.array": (times(lambda: packed[0]), lambda: packed.__setitem__(0, 3.0)),
        "shared memory": (times(lambda: shared.value), lambda: setattr(shared, "value", 3.0)),
        "context variable": (times(lambda: context.get()), lambda: context.set(3.0)),
        "mapping": (times(lambda: sum(wrapped.values())), lambda: wrapped.update(a=3.0)),
        "a tensor's array": (times(lambda: float(tensor.numpy())), lambda: tensor.fill_(3)),
        "a dict that is passed on": (
            times(lambda: passed["scale"] * looks_up(passed, f"gain{len(weights)}")),
            lambda: passed.update(gain1=3.0),
        ),
        "computed attribute of a member": (
            times(lambda: sum(getattr(each, f"gain{len(weights)}") for each in listed)),
            lambda: setattr(listed[0], "gain1", 3.0),
        ),
        "vars": (times(lambda: sum(vars(fields).values())), lambda: setattr(fields, "more", 2.0)),
        "asdict": (
            times(lambda: sum(asdict(slotted).values())),
            lambda: setattr(slotted, "scale", 3.0),
        ),
        "class attribute": (
            times(lambda: defaulted.scale),
            lambda: monkeypatch.setattr(WithDefault, "scale", 3.0),
        ),
        "an object of torch's": (
            times(lambda: normal.mean),
            lambda: setattr(normal, "loc", torch.tensor(3.0)),
        ),
        "import": (
            times(imports),
            lambda: monkeypatch.setattr("tests.functional.tokens.SCALE", 3.0, raising=False),
        ),
        "environment": (
            times(lambda: float(os.getenv("FUNCTRAIN_TEST_GAIN", "1"))),
            lambda: monkeypatch.setenv("FUNCTRAIN_TEST_GAIN", "3"),
        ),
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


@pytest.fixture
def traces(monkeypatch, traced):
    seen, real = [], graphs.Trace
    monkeypatch.setattr(graphs, "Trace", lambda *given: seen.append(given) or real(*given))
    return seen


def test_other_keys_of_a_dict_that_the_loss_reads_cause_no_trace(traces):
    settings = {"scale": 1.0}
    step, carry = start(scalar_model(), lambda m, x: settings["scale"] * m(x).mean(), compile=True)
    for index in range(3):
        settings.update({"step": index, f"note {index}": index})
        step(carry, column(1), 0.1)
    assert len(traces) == 1


def test_a_setting_that_the_loss_does_not_read_causes_no_trace(traces):
    settings = SimpleNamespace(scale=1.0, step=0)
    step, carry = start(scalar_model(), lambda m, x: settings.scale * m(x).mean(), compile=True)
    for settings.step in range(3):
        settings.scale = float("1")
        step(carry, column(1), 0.1)
    assert len(traces) == 1


def test_a_value_that_matters_only_after_it_has_changed_for_nothing_is_still_followed(traced):
    settings = {"name": 1, "epoch1": 0}

    def loss_fn(model, x):
        return (1 + 2 * (settings[f"epoch{settings['name']}"] > 2)) * model(x).mean()

    step, carry = start(scalar_model(1.0), loss_fn, compile=True)
    losses = [step(carry, column(1), 0.1)[1]["loss"].item() for settings["epoch1"] in range(5)]
    assert (losses, len(traced)) == ([1, 1, 1, 3, 3], 2)


def test_a_value_that_keeps_changing_is_named_and_can_be_declared_constant(traces):
    notes = {"step": 0}

    def loss_fn(model, x):
        return len(notes) * model(x).mean()

    def train(**options):
        step, carry = start(scalar_model(), loss_fn, compile=True, **options)
        for notes["step"] in range(8):
            step(carry, column(1), 0.1)

    with pytest.warns(RuntimeWarning, match=r"constant=\['notes'\]"):
        train()
    train(constant=["notes"])
    assert len(traces) == 8 + 1


def test_a_rate_of_dropout_and_a_decay_mask_are_followed(traced):
    model, decaying = nn.Sequential(scalar_model(1.0), nn.Dropout(1.0)), []
    optimizer = fn.sgd(weight_decay=1.0, decay_mask=lambda name, _: name in decaying)
    step, carry = start(model, mean_output, optimizer, compile=True)

    def weight():
        return step(carry, column(1), 0.25)[0].params["0.weight"].item()

    found = [weight()]
    model[1].p = 0.0
    found.append(weight())
    decaying.append("0.weight")
    assert [*found, weight()] == [1, 0.75, 0.5]


HUGE, GENERATOR, TICKS = [1.0] * 20_000, np.random.default_rng(0), itertools.count()
WIDE, TABLE = np.ones(2**18), pd.DataFrame({"gain": [1.0]})


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda: HUGE[7], "HUGE"),
        (lambda: float(WIDE[7]), "WIDE"),
        (lambda: random.random(), "random"),
        (lambda: random.choice([1.0, 1.0]), "random"),
        (lambda: np.random.rand(), "numpy.random"),
        (lambda: np.random.default_rng().random(), "random"),
        (lambda: GENERATOR.random(), "GENERATOR"),
        (lambda: time.time(), "time"),
        (lambda: datetime.datetime.now().second, "time"),
        (lambda: len(Path(__file__).read_text()), "open"),
        (lambda: next(TICKS), "TICKS"),
        (lambda: float(TABLE["gain"].iloc[0]), "TABLE"),
    ],
)
def test_what_cannot_be_followed_is_refused_unless_it_is_declared_constant(read, name, traced):
    def losses(**options):
        model = scalar_model(1.0)
        step, carry = start(model, lambda m, x: read() * m(x).mean(), compile=True, **options)
        return [step(carry, column(1), 0.1)[1]["loss"].item() for _ in range(2)]

    with pytest.raises(ConfigError, match=rf"constant=\['{name}"):
        losses()
    assert not traced
    assert len(set(losses(constant=[name]))) == 1


def _side_effects():
    calls, seen, state = 0, [], {"first": True, "last": torch.zeros(())}

    def counts(loss):
        nonlocal calls
        calls += 1
        return loss * (calls < 1000)

    def logs(loss):
        seen.append(loss.detach())
        return loss

    def begins(loss):
        is_first, state["first"] = state["first"], False
        return loss * (1 + is_first)

    def remembers(loss):
        last, state["last"] = state["last"], loss.detach()
        return loss + last

    return {"calls": counts, "seen": logs, "a Python variable": begins, "later steps": remembers}


@pytest.mark.parametrize("name", _side_effects())
def test_a_step_that_leaves_something_for_the_next_is_refused(name, traced):
    effect = _side_effects()[name]
    step, carry = start(scalar_model(), lambda m, x: effect(m(x).mean()), compile=True)
    with pytest.raises(ConfigError, match=f"leaves something in .*{name}"):
        step(carry, column(1), 0.1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_features_that_a_hook_hands_to_the_loss_are_no_state(traces):
    model, features = nn.Sequential(scalar_model(2.0), scalar_model(1.0)), {}
    model[0].register_forward_hook(lambda module, x, y: features.update(hidden=y))
    step, carry = start(model, lambda m, x: (m(x) + features["hidden"]).mean(), compile=True)
    for batch in [column(1), column(1, 1)] * 9:
        assert step(carry, batch, 0.1)[1]["loss"] == 4
        model(batch)
    assert len(traces) == 4


def test_what_lies_beside_the_values_that_a_loss_reads_is_not_refused(traced):
    class Trainer:
        def __init__(self):
            self.data, self.loader, self.chance, self.gain = HUGE, TICKS, GENERATOR, 2.0

        def loss(self, model, x):
            logging.getLogger(__name__).warning("a log line reads the clock")
            return self.gain * model(x).mean()

    step, carry = start(scalar_model(1.0), Trainer().loss, compile=True)
    assert step(carry, column(1), 0.1)[1]["loss"] == 2


def test_an_object_of_another_package_that_advances_itself_is_refused(traced):
    sgd = torch.optim.SGD([torch.zeros(1)], 1.0)
    annealer = torch.optim.lr_scheduler.StepLR(sgd, 1000)
    sgd.step()
    step, carry = start(scalar_model(), lambda m, x: annealer.step() or m(x).mean(), compile=True)
    with pytest.raises(ConfigError, match=r"leaves something in .*annealer\.last_epoch"):
        step(carry, column(1), 0.1)


def test_constant_must_be_a_list_of_names():
    with pytest.raises(ConfigError, match="a list of names"):
        start(scalar_model(), compile=True, constant=[HUGE])
