import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import functrain as ft
from functrain import policies
from functrain.cli import main
from functrain.errors import CheckpointError, ConfigError


def build(dtype):
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(dtype)


def train(folder, dtype=torch.float32):
    """The state dict at each of four steps. The last bias never changes."""
    model, seen = build(dtype), {}
    nn.init.normal_(model[1].bias)
    policy = policies.keep_milestones(ft.every(steps=1), weights_only=True)
    with ft.Runner(policy, folder, objects={"model": model}, trackers=[]) as runner:
        state = runner.start()
        for step in range(1, 5):
            nn.init.normal_(model[0].weight)
            model(torch.randn(5, 3, dtype=dtype))
            seen[step] = {key: each.clone() for key, each in model.state_dict().items()}
            state = runner.step(state, {})
        runner.finish(state)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mean_is_taken_in_double_and_rounded_once(tmp_path, dtype):
    seen, model = train(tmp_path, dtype), build(dtype)
    assert ft.load_weights(tmp_path, model, [4, 1, 2]).step == 4
    for key, found in model.state_dict().items():
        mean = torch.stack([seen[step][key].double() for step in (1, 2, 4)]).mean(0).to(dtype)
        assert torch.equal(found, mean if found.is_floating_point() else seen[4][key]), key
    assert ft.load_weights(tmp_path, model, 2).step == 2
    assert torch.equal(model[0].weight, seen[2]["0.weight"])


@pytest.mark.parametrize("option", [["--average-last", "2"], ["--which", "3, 4"]])
def test_the_command_exports_a_mean(tmp_path, option):
    seen, out = train(tmp_path / "run"), tmp_path / "mean.safetensors"
    assert main(["export", str(tmp_path / "run"), str(out), *option]) == 0
    assert torch.equal(load_file(out)["0.weight"], (seen[3]["0.weight"] + seen[4]["0.weight"]) / 2)


def test_steps_that_are_missing_or_repeated_are_refused(tmp_path, capsys):
    train(tmp_path)
    for which, message in [
        ([3, 9], "It has one at: 1, 2, 3, 4"),
        ([2, 2], "each once"),
        ([], "one or more"),
    ]:
        with pytest.raises((CheckpointError, ConfigError), match=message):
            ft.load_weights(tmp_path, build(torch.float32), which)
    assert (
        main(["export", str(tmp_path), str(tmp_path / "a.safetensors"), "--average-last", "5"]) == 2
    )
    assert "checkpoints of 4 steps" in capsys.readouterr().err
