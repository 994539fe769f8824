import copy
import random
from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import attrs
import numpy as np
import pytest
import torch
from torch import nn

import functrain as ft
from functrain import policies
from functrain.errors import CheckpointError
from tests.checkpoint.programs import resume, save, train


class Moments(NamedTuple):
    mean: object
    count: int


@dataclass
class Transition:
    reward: float
    after: object


@attrs.frozen
class Doubled:
    value: int = attrs.field(converter=lambda each: 2 * each)


class Encoding(UserDict):
    pass


class Phase(Enum):
    WARM, HOT = 1, 2


def again(folder, value, start=None):
    save(folder, box=ft.Box(value))
    resume(folder, box=(box := ft.Box(start)))
    return box.value


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, (2.5, None)], 3: {"x"}},
        Moments(torch.ones(2, dtype=torch.bfloat16), 3),
        deque([Transition(1.0, Moments(np.arange(3), 1))], maxlen=5),
        Doubled(2),
        Encoding(ids=torch.arange(3)),
        OrderedDict(b=Phase.HOT, a=np.float32(2)),
        np.array(["cat", "horse"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_into_an_empty_box_with_its_types(tmp_path, value):
    assert repr(again(tmp_path, value)) == repr(value)


def test_a_class_that_cannot_be_built_needs_a_value_of_its_form(tmp_path):
    seen = defaultdict(list, a=[1])
    with pytest.raises(CheckpointError, match="defaultdict, which cannot be built here"):
        again(tmp_path / "a", seen)
    found = again(tmp_path / "b", seen, defaultdict(list, b=[]))
    assert (found, found["new"]) == ({"a": [1], "new": []}, [])


def test_a_registered_pytree_takes_its_form_from_the_live_one(tmp_path):
    state = ft.TrainState(step=3, epoch=1)
    assert again(tmp_path, state, ft.TrainState()) == state


def test_what_is_no_pytree_is_refused_at_the_start(tmp_path):
    with pytest.raises(CheckpointError, match=r"has a function at 'value\.f'"):
        resume(tmp_path, box=ft.Box({"f": again}))


def test_jaxs_arrays_and_optaxs_state_come_back_as_they_were(tmp_path):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    weights = {"w": jax.numpy.arange(6, dtype="bfloat16").reshape(2, 3), "empty": jax.numpy.ones(0)}
    rule = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adamw)(0.1))
    value = weights, rule.update(weights, rule.init(weights), weights)[1], jax.numpy.asarray(0.5)
    found, key, half = again(tmp_path, (value, jax.random.key(3), np.asarray(weights["w"])))
    assert jax.tree.structure(found) == jax.tree.structure(value)
    assert all(isinstance(each, jax.Array) for each in jax.tree.leaves(found))
    assert repr(found) == repr(value) and key == jax.random.key(3)
    assert repr(half) == repr(np.asarray(weights["w"]))


GENERATORS = {
    "torch": (
        lambda: torch.Generator().manual_seed(1),
        lambda g: torch.rand((), generator=g).item(),
    ),
    "numpy": (lambda: np.random.default_rng(1), lambda g: g.normal()),
    "philox": (lambda: np.random.Generator(np.random.Philox(1)), lambda g: g.normal()),
    "legacy": (lambda: np.random.RandomState(1), lambda g: g.normal()),
    "python": (lambda: random.Random(1), lambda g: g.gauss()),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_goes_on_by_itself_or_in_a_box(tmp_path, name):
    make, draw = GENERATORS[name]
    draw(first := make())
    save(tmp_path / "a", rng=first)
    resume(tmp_path / "a", rng=(second := make()))
    assert draw(again(tmp_path / "b", first)) == draw(second) == draw(first)


@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_temperature_and_a_tensor_resume_exactly(tmp_path, make):
    def build():
        temperature, total = make(torch.ones(())), torch.zeros(2)
        optimizer = torch.optim.Adam([temperature], 0.1)

        def step(batch):
            optimizer.zero_grad()
            temperature.square().backward()
            optimizer.step()
            total.add_(temperature.detach())

        return {"temperature": temperature, "optimizer": optimizer, "total": total}, [0], step

    whole = train(tmp_path / "whole", build, 6)
    train(tmp_path / "cut", build, 3)
    resumed = train(tmp_path / "cut", build, 6)
    assert resumed["total"].equal(whole["total"]) and resumed["temperature"] == whole["temperature"]
    ft.load_weights(tmp_path / "cut", loaded := torch.zeros(2), "latest", name="total")
    assert loaded.equal(whole["total"])


def test_a_rollback_leaves_a_generator_where_it_is(tmp_path):
    generator, drawn = random.Random(0), []
    back = policies.request(ft.every(steps=3).until(steps=3), ft.Restore("step-00000002"))
    job = (
        {"model": nn.Linear(1, 1), "rng": generator},
        [0],
        lambda _: drawn.append(generator.random()),
    )
    train(tmp_path, lambda: job, 5, back, period=2)
    assert len(set(drawn)) == 5


def test_what_a_loop_changes_in_place_under_its_own_names_comes_back_there():
    def build():
        replay, table, start = deque(maxlen=3), np.zeros(2), torch.zeros(1)
        carry = {"n": 0, "parts": (replay, table), "obs": start}
        return ft.Box(carry), carry, replay, table, start

    box, carry, replay, table, start = build()
    carry["n"], carry["obs"], table[1] = 5, start + 7, 2
    replay.extend("abcd")
    saved = copy.deepcopy(box.state_dict())
    box, carry, replay, table, start = build()
    box.load_state_dict(saved)
    assert box.value is carry and carry["parts"][0] is replay
    assert (carry["n"], list(replay), table.tolist()) == (5, ["b", "c", "d"], [0, 2])
    assert (carry["obs"].item(), start.item()) == (7, 0)  # which the loop had replaced
    assert box.state_dict()["kept"] == saved["kept"]
