import json
import random
from collections import deque
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import Dataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

import functrain as ft
from functrain import policies
from functrain.distributed.ranks import Ranks
from functrain.serialization import snapshot
from functrain.serialization.loading import restored
from tests.checkpoint.programs import EACH, Box
from tests.ranks import run_ranks

SCORE = ft.Monitor("score", mode="min")
OPTIMIZER = torch.optim.SGD([torch.ones(1)])
SCHEDULER = torch.optim.lr_scheduler.StepLR(OPTIMIZER, 1)


def holding(*bases, **attributes):
    """An object with a float in its state, and these attributes."""
    methods = {"state_dict": lambda self: {"rate": 0.5}, "load_state_dict": lambda *_: None}
    value = type("Holding", bases, methods)()
    vars(value).update(attributes)
    return value


@attrs.define
class SlottedWarmup:
    optimizer: object

    def state_dict(self):
        return {"rate": 0.5}


class Config(dict):
    __getattr__ = dict.__getitem__


class Order:
    def __iter__(self):
        return iter([1, 0])


COMPANIONS = {
    "a tensor": Box({"mean": torch.zeros(1)}),
    "whole numbers in a tensor": Box(torch.zeros(1, dtype=torch.int64)),
    "an array": Box({"mean": np.zeros(1)}),
    "a NumPy scalar": Box(np.float32(1)),
    "a float": Box({"inner": (deque([0.5]),)}),
    "infinity": Box({"lowest": float("inf")}),
    "with a model": holding(model=nn.Sequential(nn.Linear(1, 1))),
    "with a config": holding(config=Config(a=1), configs=[Config()]),
    "with noise and data": holding(mean=0.5, noise=torch.Generator(), data=Dataset()),
    "a dict itself": holding(dict),
}
OTHERS = {
    "a counter": Box({"seen": 3, "float": "tensor", "done": True, "last": None}),
    "opted out": holding(holds_weights=False),
    "an optimizer": OPTIMIZER,
    "a scheduler": SCHEDULER,
    "a warm-up of one's own": holding(opt=OPTIMIZER, rate=0.5),
    "with slots": SlottedWarmup(OPTIMIZER),
    "of several optimizers": holding(all={"a": 1.0, "b": SimpleNamespace(param_groups=[])}),
    "of schedulers": holding(schedulers=[SCHEDULER]),
    "a scaler": torch.amp.GradScaler("cpu"),
    "around a scaler": holding(scaler=torch.amp.GradScaler("cpu")),
    "a feed": ft.Feed([torch.ones(1)]),
    "a sampler": holding(Sampler),
    "any iterable": holding(Order),
    "a dataset": holding(Dataset),
    "a loader": StatefulDataLoader([1, 2], shuffle=True),
    "a generator": holding(random.Random),
    "around generators": holding(seed=1, both=(torch.Generator(), np.random.default_rng(0))),
}


@pytest.mark.parametrize("name", [*COMPANIONS, *OTHERS])
def test_a_companion_has_numbers_and_is_no_machinery_of_training(name):
    objects = {"it": (COMPANIONS | OTHERS)[name]}
    weights, whole = (snapshot.take(objects, k, Ranks()).objects for k in ("weights", "resumable"))
    expected = ["it"] * (name in COMPANIONS)
    assert list(weights) == expected
    assert (whole["it"]["weights"], "companion" in whole["it"]) == (False, name in COMPANIONS)
    whole["it"].pop("companion", None)  # as the first release wrote it
    assert list(restored(objects, whole, weights_only=True)) == expected


def train(folder, objects, change, *chain):
    """Three steps, of which the first scores best."""
    scores = iter([0, 1, 2])
    policy = ft.chain(policies.evaluate(EACH), *chain)
    options = {"trackers": [], "evaluate": lambda: {"score": next(scores)}}
    with ft.Runner(policy, folder, objects=objects, **options) as runner:
        state = runner.start()
        for step in (1, 2, 3):
            change(step)
            state = runner.step(state)
        runner.finish(state)


def filling(**boxes):
    def change(step):
        for box in boxes.values():
            box.content = {"mean": torch.full((step,), float(step)), "scale": step / 2}

    return {"net": nn.Linear(1, 1), **boxes}, change


@pytest.mark.parametrize("chain", [(), (policies.keep_latest(EACH),)], ids=["weights", "whole"])
def test_the_best_is_restored_with_the_normalizer_that_it_was_scored_with(tmp_path, chain):
    normalizer, replay = Box(), Box()
    replay.holds_weights = False
    objects, change = filling(normalizer=normalizer, replay=replay)
    train(tmp_path, objects, change, policies.restore_best(SCORE), *chain)
    assert normalizer.content == {"mean": torch.ones(1), "scale": 0.5}
    assert replay.content["scale"] == 1.5


def test_a_companion_loads_by_name_and_the_weights_still_need_none(tmp_path):
    objects, change = filling(normalizer=Box())
    train(tmp_path, objects, change, policies.keep_top_k(SCORE, weights_only=True))
    ft.load_weights(tmp_path, model := nn.Linear(1, 1))
    assert model.weight.equal(objects["net"].weight)
    ft.load_weights(tmp_path, normalizer := Box(), name="normalizer")
    assert normalizer.content == {"mean": torch.ones(1), "scale": 0.5}
    ft.export_weights(tmp_path, tmp_path / "out.safetensors", name="normalizer")
    assert load_file(tmp_path / "out.safetensors") == {"mean": torch.ones(1)}
    layouts = json.loads((tmp_path / "checkpoints/step-00000001/manifest.json").read_text())
    flags = {n: (each["weights"], each.get("companion")) for n, each in layouts["objects"].items()}
    assert flags == {"net": (True, None), "normalizer": (False, True)}


def test_a_rollback_moves_a_companion_only_if_it_has_tensors():
    objects = {"tensor": Box(torch.ones(1)), "float": Box(0.5), "replay": Box(torch.ones(1))}
    objects["replay"].holds_weights = False
    layouts = snapshot.take(objects, "resumable", Ranks()).objects
    assert list(restored(objects, layouts, weights_only=False)) == ["tensor", "replay"]


def with_numbers_on_the_second_rank(folder):
    box = Box()

    def change(step):
        box.content = step / 2 if torch.distributed.get_rank() else step

    train(folder, {"model": nn.Linear(1, 1), "box": box}, change, policies.restore_best(SCORE))
    return box.content


def test_what_is_a_companion_on_one_rank_is_one_on_all(tmp_path):
    assert run_ranks(with_numbers_on_the_second_rank, 2, tmp_path) == [1, 0.5]
