import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import functrain as ft
from functrain import policies
from tests.checkpoint.programs import assert_same, resume, save
from tests.toy import Toy

EACH = ft.every(steps=1)


def test_a_bf16_model_is_averaged_in_float32():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    average = ft.WeightAverage(model, decay=0.999)
    nn.init.constant_(model.weight, 1)
    average.step()
    nn.init.constant_(model.weight, 2)
    for _ in range(1000):
        average.step()
    assert average.state_dict()["weight"].item() == pytest.approx(1.632, abs=1e-3)


@pytest.mark.parametrize("decay", [None, 0.9])
def test_it_agrees_with_torchs_averaged_model(decay):
    model, swa = nn.Linear(3, 2), torch.optim.swa_utils
    ours = ft.WeightAverage(model, decay=decay)
    theirs = swa.AveragedModel(model, multi_avg_fn=decay and swa.get_ema_multi_avg_fn(decay))
    for _ in range(5):
        model.reset_parameters()
        ours.step()
        theirs.update_parameters(model)
    with ours.applied():
        torch.testing.assert_close(model.state_dict(), theirs.module.state_dict())


def test_live_weights_stand_in_until_averaging_starts_and_it_resumes_and_exports(tmp_path):
    evaluated = []

    def run(steps):
        def evaluate():
            with average.applied():
                evaluated.append(toy.weight)
            return {"score": 0}

        toy = Toy(tmp_path)
        average = ft.WeightAverage(toy.model)
        objects = {"model": toy.model, "average": average}
        policy = ft.chain(
            policies.evaluate(ft.every(steps=5)),
            policies.average_weights(EACH.after(steps=10)),
            policies.keep_latest(EACH),
        )
        toy.runner = ft.Runner(policy, tmp_path, objects=objects, evaluate=evaluate, trackers=[])
        toy.run(steps, finish=False)
        return toy

    toy = [run(steps) for steps in (7, 5, 3)][-1]
    assert (evaluated, toy.weight) == ([5, 10, 12.5], 15)
    ft.load_weights(tmp_path, toy.model, "latest", name="average")
    ft.export_weights(tmp_path, tmp_path / "average.safetensors", "latest", name="average")
    assert toy.weight == load_file(tmp_path / "average.safetensors")["weight"] == 12.5


def test_buffers_are_the_live_ones_and_tied_weights_share_an_average():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    model[1].weight = model[0].weight
    average = ft.WeightAverage(model)
    for value in (1, 3):
        nn.init.constant_(model[0].weight, value)
        model[0].running_mean.fill_(value)
        average.step()
    saved = average.state_dict()
    assert (saved["0.weight"], saved["1.weight"], saved["0.running_mean"]) == (2, 2, 3)
    with pytest.raises(ZeroDivisionError), average.applied():
        _ = 1 / 0
    assert model[0].weight == 3


def half_frozen():
    return nn.Sequential(nn.Linear(1, 1, bias=False).requires_grad_(False), nn.Linear(1, 1))


@pytest.mark.parametrize("with_model", [True, False])
def test_frozen_weights_are_not_copied_and_are_stored_once(tmp_path, with_model):
    average = ft.WeightAverage(model := half_frozen())
    average.step()
    assert average.state_dict()["0.weight"].data_ptr() == model[0].weight.data_ptr()
    nn.init.zeros_(model[1].weight)
    save(tmp_path, average=average, **{"model": model} if with_model else {})
    stored = load_file(tmp_path / "checkpoints/step-00000001/average.safetensors")
    assert ("0.weight" in stored) != with_model
    ft.load_weights(tmp_path, loaded := half_frozen(), "latest", name="average")
    with average.applied():
        assert_same(loaded, model)


@pytest.mark.parametrize("resumes", [False, True])
def test_a_parameter_unfrozen_later_is_averaged_as_if_it_always_had_been(tmp_path, resumes):
    average = ft.WeightAverage(model := half_frozen())
    nn.init.constant_(model[0].weight, 1)
    for _ in range(3):
        average.step()
    if resumes:
        save(tmp_path, model=model, average=average)
        average = ft.WeightAverage(model := half_frozen())
        resume(tmp_path, model=model, average=average)
    model[0].weight.requires_grad_().sum().backward()
    nn.init.constant_(model[0].weight, 5).requires_grad_(False)
    average.step()
    assert average.state_dict()["0.weight"] == (1 + 1 + 1 + 5) / 4


def test_a_stored_average_of_weights_that_are_frozen_goes_on():
    average = ft.WeightAverage(model := half_frozen())
    ones = {key: torch.ones_like(each) for key, each in model.state_dict().items()}
    average.load_state_dict(ones | {"functrain.updates": 1})
    nn.init.constant_(model[0].weight, 3)
    average.step()
    assert average.state_dict()["0.weight"] == 2


def test_weights_that_change_without_gradients_are_averaged(tmp_path):
    alone, mixed = nn.Linear(1, 1).requires_grad_(False), half_frozen()
    objects = {"a": ft.WeightAverage(alone), "b": ft.WeightAverage(mixed)}
    chain = ft.chain(*(policies.average_weights(EACH, name=name) for name in objects))
    with ft.Runner(chain, tmp_path, objects=objects, trackers=[]) as runner:
        state = runner.start()
        for value in (1, 2, 6):
            for weight in (alone.weight, mixed[0].weight):
                nn.init.constant_(weight, value)
            state = runner.step(state)
    assert (objects["a"].state_dict()["weight"], objects["b"].state_dict()["0.weight"]) == (3, 3)


def test_a_replaced_layers_mean_begins_anew_and_a_wrapped_ones_goes_on():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    average = ft.WeightAverage(model)
    for value in (1, 2, 3, 6):
        if value == 3:
            model[0], model[1] = nn.Sequential(model[0]), nn.Linear(1, 1, bias=False)
        for weight in model.parameters():
            nn.init.constant_(weight, value)
        average.step()
        (saved, average) = average.state_dict(), ft.WeightAverage(model) if value == 3 else average
        average.load_state_dict(saved)
    assert (saved["0.0.weight"], saved["1.weight"]) == (3, 4.5)


def test_statistics_fitted_for_the_average_are_its_own_until_its_next_update(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1, momentum=1.0))
        return model, ft.WeightAverage(model)

    (model, average), inputs = build(), torch.tensor([[1.0], [3.0]])
    for weight in (1.0, 3.0):
        nn.init.constant_(model[0].weight, weight)
        model(inputs)
        average.step()
    with average.applied():
        torch.optim.swa_utils.update_bn([inputs], model)
    save(tmp_path, model=model, average=average)
    model, average = build()
    resume(tmp_path, model=model, average=average)
    with average.applied():
        assert model[1].running_mean == 4
    assert model[1].running_mean == 6
    average.step()
    assert average.state_dict()["1.running_mean"] == 6
