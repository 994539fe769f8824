import math

import pytest
import torch
from torch import nn

import functrain as ft
from functrain import functional, history, policies
from functrain.core.serialize import DEEPEST
from functrain.errors import CheckpointError
from tests.checkpoint.programs import EACH, Box, resume, train
from tests.job import kept

SCORE = ft.Monitor("score", mode="min")


def run(folder, objects, change, *chain, **options):
    """Three steps with a save after each. `change` happens in the third."""

    def step(number):
        if number == 3:
            change()

    job = objects, [torch.tensor(number) for number in (1, 2, 3)], step
    train(folder, lambda: job, 3, *chain, period=1, **options)
    return history.replay(ft.chain(), folder).state.stopped


def assert_diverged(stopped, message):
    assert stopped.reason == "diverged" and message in stopped.message


@pytest.mark.parametrize("wrap", [lambda model: model, ft.trainable], ids=["whole", "trainable"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("weight", math.inf),
        ("weight", -math.inf),
        ("bias", math.nan),
        ("running_mean", math.nan),
        ("running_var", math.inf),
    ],
)
def test_a_weight_or_buffer_that_has_gone_bad_is_not_saved(tmp_path, wrap, key, value):
    model = nn.BatchNorm1d(2)
    model.bias.requires_grad_(False)
    stopped = run(
        tmp_path, {"model": wrap(model)}, lambda: getattr(model, key).data[0].fill_(value)
    )
    assert_diverged(stopped, f"'{key}' of 'model' held NaN or infinity at step 3")
    assert kept(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e5m2, torch.complex64])
def test_nan_is_seen_in_any_dtype_and_a_large_sum_is_not_taken_for_it(tmp_path, dtype):
    box = Box({"weight": torch.full((4,), 40000.0).to(dtype)})
    stopped = run(
        tmp_path, {"model": box}, lambda: box.content["weight"].copy_(torch.tensor(math.nan))
    )
    assert_diverged(stopped, "at step 3")


def test_a_holders_nan_weights_are_not_saved(tmp_path):
    model, optimizer = nn.Linear(2, 1), functional.sgd()
    step = functional.train_step(model, lambda model, x: model(x).square().mean(), optimizer)
    holder = functional.Holder(model, functional.init(model, optimizer, seed=0), step, lr=0.1)
    stopped = run(tmp_path, holder.objects, lambda: holder.step(torch.full((1, 2), math.nan)))
    assert_diverged(stopped, "'weight' of 'model' held NaN")
    assert kept(tmp_path) == ["step-00000002"]


def test_an_average_that_met_nan_is_not_saved_though_the_model_is_well_again(tmp_path):
    average = ft.WeightAverage(model := nn.Linear(1, 1))

    def spoil():
        for value in (math.nan, 1):
            nn.init.constant_(model.bias, value)
            average.step()

    stopped = run(
        tmp_path, {"model": model, "average": average}, spoil, policies.average_weights(EACH)
    )
    assert_diverged(stopped, "'bias' of 'average' held NaN")


def test_masks_observers_and_caches_may_be_infinite(tmp_path):
    def build():
        model = nn.Module()
        model.logits = nn.Parameter(torch.tensor([0, -math.inf]))
        model.register_buffer("lowest", torch.tensor(math.inf))
        model.register_buffer("mask", torch.zeros(1))
        model.register_buffer("cache", torch.zeros(1), persistent=False)

        def step(number):
            model.lowest.fill_(math.inf if number == 3 else 1)  # an observer that is reset
            model.mask.fill_(-math.inf if number > 2 else 0)
            model.cache.fill_(math.nan)

        objects = {"model": model, "average": ft.WeightAverage(model)}
        return objects, [torch.tensor(number) for number in range(4)], step

    for steps in (2, 4):
        objects = train(tmp_path, build, steps, policies.average_weights(EACH), period=1)
    assert ft.read_state(tmp_path).step == 4
    assert objects["average"].state_dict()["logits"].tolist() == [0, -math.inf]


def keep_the_best(folder, objects, period=1000, **options):
    chain = policies.evaluate(EACH), policies.restore_best(SCORE)
    job = objects, [torch.ones(1)], lambda batch: {}
    train(folder, lambda: job, 2, *chain, period=period, evaluate=lambda: {"score": 1}, **options)


@pytest.mark.parametrize("period", [1000, 1], ids=["saving", "restoring"])
def test_keeping_the_best_needs_an_object_that_counts_as_weights(tmp_path, period):
    with pytest.raises(CheckpointError, match=r"none of the objects \['adapter'\] counts as"):
        keep_the_best(tmp_path, {"adapter": Box({"weight": torch.ones(1)})}, period)
    assert period == 1 or kept(tmp_path) == []


@pytest.mark.filterwarnings("error")
def test_exported_files_may_be_the_weights_and_a_run_without_tensors_is_only_warned(tmp_path):
    adapter = Box({"weight": torch.ones(1)})
    keep_the_best(tmp_path / "a", {"adapter": adapter}, export=lambda to, _: (to / "w").touch())
    with pytest.warns(UserWarning, match="counts as weights") as caught:
        keep_the_best(tmp_path / "b", {})
    assert len(caught) == 1


def test_a_state_too_deep_for_a_manifest_is_refused_at_the_start(tmp_path):
    state = {}
    for _ in range(DEEPEST // 2):
        state = {"inner": state}
    with pytest.raises(CheckpointError, match="cannot save 'box': its state_dict nests too deeply"):
        resume(tmp_path, box=Box(state))


def test_a_layer_that_is_still_lazy_after_a_step_is_refused_if_the_run_may_save(tmp_path):
    def step(policy, folder):
        objects = {"model": nn.LazyLinear(1)}
        with ft.Runner(policy, tmp_path / folder, objects=objects, trackers=[]) as runner:
            return runner.step(runner.start()).step

    assert step(policies.stop_after(steps=3), "never saves") == 1
    for name, policy in {"saves": policies.keep_latest(EACH), "may": lambda s, e: (s, ())}.items():
        with pytest.raises(ft.FunctrainError, match="still has lazy parameters"):
            step(policy, name)
