"""Several optimizers in one step, and what a step owes to CUDA graphs and other devices."""

from math import nan
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import functrain as ft
from functrain import policies
from functrain.errors import ConfigError
from functrain.tensors import devices
from functrain.training import accumulation


def two_optimizers():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    return model, [torch.optim.Muon([model.weight], 0.1), torch.optim.AdamW([model.bias], 0.1)]


def squares(model, batch):
    return model(batch).float().square().mean()


def test_a_list_of_optimizers_shares_one_norm_one_clip_and_one_skip():
    (ours, optimizers), (theirs, by_hand) = two_optimizers(), two_optimizers()
    step = ft.train_step(ours, squares, optimizers, clip_norm=0.1, skip_nonfinite=True)
    for batch in torch.randn(3, 4, 3):
        theirs.zero_grad()
        squares(theirs, batch).backward()
        assert step(batch)["grad_norm"] == nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        for optimizer in by_hand:
            optimizer.step()
    ours.bias.register_hook(lambda gradient: gradient * nan)
    assert step(batch)["skipped"] == 1
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_list_of_optimizers_resumes_exactly_in_fp16_whatever_its_order(tmp_path):
    def train(folder, steps, order=1):
        model, optimizers = two_optimizers()
        objects = {"model": model, "muon": optimizers[0], "adamw": optimizers[1]}
        policy = ft.chain(policies.keep_latest(ft.every(steps=1)), policies.stop_after(steps=steps))
        with ft.Runner(policy, folder, objects=objects, trackers=[]) as runner:
            state, skips = runner.start(), 0
            step = ft.train_step(model, squares, optimizers[::order], precision="fp16")
            while not state.stopped:
                metrics = step(torch.full((1, 3), 4.0))
                state, skips = runner.step(state, metrics), skips + metrics["skipped"]
        return skips, model.weight.tolist(), model.bias.tolist()

    skips, *weights = train(tmp_path / "whole", 10)
    assert 2 < skips < 9
    train(tmp_path / "broken", 2)
    assert train(tmp_path / "broken", 10, order=-1) == (skips - 2, *weights)


def test_optimizers_that_cannot_make_one_update_are_refused_by_name():
    model, (muon, adamw) = two_optimizers()
    with pytest.raises(ConfigError, match="LBFGS needs a closure"):
        ft.train_step(model, squares, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(ConfigError, match="empty list"):
        ft.train_step(model, squares, [])
    step = ft.train_step(model, squares, [muon, adamw])
    adamw.add_param_group({"params": [model.weight]})
    twice = r"'weight' is in optimizer 0 \(Muon\) and in optimizer 1 \(AdamW\)"
    with pytest.raises(ConfigError, match=twice):
        step(torch.ones(1, 3))
    with pytest.raises(ConfigError, match=twice):
        ft.train_step(model, squares, [muon, adamw])


def test_a_filler_passes_through_a_compiled_model_with_a_detached_output():
    used, unused = heads = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    forward = torch.compile(lambda x: (used(x), unused(x).detach()), backend="aot_eager")
    optimizer = torch.optim.SGD(heads.parameters(), 0.1)
    step = ft.train_step(heads, lambda _, x: forward(x)[0].mean(), optimizer)
    step(ft.MicroBatches([torch.ones(2, 2)] * 2, fillers=1))
    assert (used.weight.grad.tolist(), unused.weight.grad) == ([[1, 1]], None)


def test_nothing_that_a_step_keeps_is_in_the_memory_of_a_replayed_graph():
    # Like a CUDA graph, this gives the same memory each time. Meta stands in for the device.
    loss, gradient = torch.zeros((), device="meta"), torch.zeros(1, 1, device="meta")

    class Replay(torch.autograd.Function):
        forward = staticmethod(lambda context, weight: loss.detach())
        backward = staticmethod(lambda context, _: gradient.detach())

    model = nn.Linear(1, 1, device="meta")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = ft.train_step(model, lambda model, _: Replay.apply(model.weight), optimizer)
    assert step(torch.ones(1))["loss"].untyped_storage() is not loss.untyped_storage()
    assert model.weight.grad.untyped_storage() is gradient.untyped_storage()
    step(ft.MicroBatches([torch.ones(1)] * 2))
    assert model.weight.grad.untyped_storage() is not gradient.untyped_storage()
    assert model.bias.grad is None


def test_a_gradient_is_copied_once_whichever_micro_batch_brings_it():
    early, late = parameters = [nn.Parameter(torch.ones(1)) for _ in range(2)]
    early.grad = replayed = torch.tensor([3.0])
    assert [each is late for each in accumulation.copy_new_gradients(parameters)] == [True]
    replayed.zero_()
    assert (early.grad, late.grad) == (3, None)


@pytest.mark.parametrize(("kind", "bits"), [("cuda", 64), ("mps", 32), ("xpu", 32)])
def test_float64_is_not_asked_of_a_device_that_lacks_it(monkeypatch, kind, bits):
    lacking = SimpleNamespace(has_fp64=False)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: lacking)
    assert torch.finfo(devices.widest_float(torch.device(kind))).bits == bits
