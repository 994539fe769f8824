"""The 4-bit values and the scales of microscaling formats, on which torch has no arithmetic."""

import pytest
import safetensors.torch
import torch
from torch import nn

import functrain as ft
from functrain import policies
from functrain.errors import CheckpointError


def quantized(dtype, first):
    model = nn.Linear(1, 1)
    data = torch.arange(first, first + 6, dtype=torch.uint8).view(2, 3)
    model.register_buffer("packed", data.view(dtype).T)
    return model


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2])
def test_they_are_saved_as_safetensors_reads_them_and_have_no_mean(tmp_path, dtype):
    model, other = quantized(dtype, 0), quantized(dtype, 100)
    policy = policies.keep_latest(ft.every(steps=1), n=2)
    with ft.Runner(policy, tmp_path, objects={"model": model}, trackers=[]) as runner:
        state = runner.step(runner.start())
        model.packed.view(torch.uint8).add_(1)
        runner.finish(runner.step(state))
    ft.load_weights(tmp_path, other, "latest")
    (file,) = tmp_path.glob("**/*00000002*/model.safetensors")
    for found in (other.packed, safetensors.torch.load_file(file)["packed"]):
        assert (found.dtype, found.view(torch.uint8).tolist()) == (dtype, [[1, 4], [2, 5], [3, 6]])
    with pytest.raises(CheckpointError, match="'packed' is quantized and differs"):
        ft.load_weights(tmp_path, other, ["step-00000001", "latest"])


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2])
def test_an_average_of_the_other_weights_can_be_applied_beside_them(dtype):
    model = quantized(dtype, 0)
    with ft.WeightAverage(model, decay=0.5).applied():
        model.packed.view(torch.uint8).add_(1)
    assert model.packed.view(torch.uint8).tolist() == [[0, 3], [1, 4], [2, 5]]
