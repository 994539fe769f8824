import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import functrain as ft
from functrain import policies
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
