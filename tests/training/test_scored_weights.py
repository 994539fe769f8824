"""The best is the weights that were scored, or a question."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import functrain as ft
from functrain import functional, policies
from functrain.errors import ConfigError

EACH = ft.every(steps=1)
LIVE, AVERAGE = 3.0, 2.0  # after the weights 1, 2 and 3


def measured(model):
    return ft.mean_metrics(model, [torch.ones(1, 1)], lambda m, x: {"w": m(x)[:, 0], "one": x[0]})


def averaged(average, look):
    with average.applied() as model:
        return look(model)


def by_hand(model):
    return model.weight.item()


def train(folder, evaluate, *members, monitor="w", named=False):
    model = nn.Linear(1, 1, bias=False)
    average = ft.WeightAverage(model)
    policy = ft.chain(
        policies.average_weights(EACH),
        policies.evaluate(EACH),
        policies.keep_top_k(best := ft.Monitor(monitor, mode="max")),
        *(each(best) for each in members),
    )
    scorers = {name: lambda f=f: f(model, average) for name, f in evaluate.items()} if named else 0
    options = {"evaluate": scorers or (lambda: evaluate(model, average)), "trackers": []}
    with ft.Runner(policy, folder, objects={"model": model, "average": average}, **options) as run:
        state = run.start()
        for value in (1.0, 2.0, 3.0):
            nn.init.constant_(model.weight, value)
            state = run.step(state)
        run.finish(state)
    return model


def best(folder, **options):
    ft.load_weights(folder, model := nn.Linear(1, 1, bias=False), **options)
    return model.weight.item()


def both(model, average):
    return {"live": measured(model), "ema": averaged(average, measured)}


@pytest.mark.parametrize(
    ("evaluate", "monitor", "expected"),
    [
        (lambda model, average: measured(model), "w", LIVE),
        (lambda model, average: {"w": by_hand(model), "other": 0}, "w", LIVE),
        (lambda model, average: averaged(average, measured), "w", AVERAGE),
        (lambda model, average: {"w": averaged(average, by_hand)}, "w", AVERAGE),
        (both, "live/w", LIVE),
        (both, "ema/w", AVERAGE),
    ],
)
def test_the_best_is_what_was_scored(tmp_path, evaluate, monitor, expected):
    restored = train(tmp_path, evaluate, policies.restore_best, monitor=monitor)
    assert (best(tmp_path), restored.weight.item()) == (expected, expected)
    assert (best(tmp_path, name="model"), best(tmp_path, which="latest")) == (LIVE, LIVE)


@pytest.mark.parametrize(("monitor", "expected"), [("live/w", LIVE), ("ema/w", AVERAGE)])
def test_each_named_evaluation_has_its_own_weights(tmp_path, monitor, expected):
    evaluate = {
        "live": lambda model, average: {"w": by_hand(model)},
        "ema": lambda model, average: {"w": averaged(average, by_hand)},
    }
    train(tmp_path, evaluate, monitor=monitor, named=True)
    assert best(tmp_path) == expected


def test_where_it_cannot_be_told_a_name_is_asked_for_and_both_are_restored(tmp_path):
    def evaluate(model, average):
        return {"w": averaged(average, by_hand), "live": by_hand(model)}

    assert train(tmp_path, evaluate, policies.restore_best).weight.item() == LIVE
    with pytest.raises(ConfigError, match="Choose with name="):
        best(tmp_path)
    assert best(tmp_path, name="average") == AVERAGE


def run_once(folder, objects, evaluate, step=lambda batch: {}):
    keep = policies.keep_top_k(ft.Monitor("w", mode="min"))
    policy = ft.chain(policies.evaluate(ft.every(steps=2)), keep, policies.stop_after(steps=2))
    with ft.Runner(policy, folder, objects=objects, evaluate=evaluate, trackers=[]) as runner:
        return ft.fit(runner, ft.Feed([torch.ones(1, 1)]), step).best["w"].value


def test_a_copy_of_the_model_that_was_scored_is_the_best(tmp_path):
    objects = {name: nn.Linear(1, 1, bias=False) for name in ("model", "ema")}
    assert run_once(tmp_path, objects, lambda: measured(objects["ema"])) == best(tmp_path)


def test_torchs_own_average_is_not_passed_over(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    run_once(tmp_path, {"model": model, "swa": AveragedModel(model)}, lambda: {"w": 1.0})
    with pytest.raises(ConfigError, match="Choose with name="):
        best(tmp_path)


@pytest.mark.parametrize("look", [functional.averaged, lambda carry: carry])
def test_a_holders_best_is_what_was_scored(tmp_path, look):
    model = nn.Linear(1, 1, bias=False)
    optimizer = functional.chain(functional.sgd(), functional.ema(0.5))
    step = functional.train_step(model, lambda model, x: model(x).mean(), optimizer)
    holder = functional.Holder(model, functional.init(model, optimizer, seed=0), step, lr=1.0)

    def evaluate():
        return {"w": look(holder.carry).params["weight"].item()}

    assert run_once(tmp_path, holder.objects, evaluate, holder.step) == best(tmp_path)
