import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import functrain as ft
from functrain.errors import CheckpointError
from functrain.serialization import safetensors
from tests.checkpoint.programs import (
    Box,
    assert_resumes_exactly,
    assert_same,
    resume,
    save,
    train,
    usual,
)
from tests.ranks import in_process


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_resumes_exactly(tmp_path):
    from torch.ao import quantization

    def build():
        model = nn.Sequential(nn.Linear(2, 3))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(model, inplace=True)
        return usual(model, torch.optim.SGD(model.parameters(), 0.1), 3, 2)

    assert_resumes_exactly(tmp_path, build)


def test_a_lazy_model_resumes_with_its_optimizer(tmp_path):
    def build():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        return usual(model, torch.optim.Adam(model.parameters(), 0.1), 3, 2)

    assert_resumes_exactly(tmp_path, build)


class Memory(nn.Module):
    """It has no buffer until it has been called or loaded."""

    def __init__(self, seen=None):
        super().__init__()
        self.register_buffer("seen", seen)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = torch.zeros_like(state[prefix + "seen"]) if prefix + "seen" in state else None
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize("seen", [None, torch.zeros(1), torch.zeros(3)], ids=["none", "1", "3"])
@pytest.mark.parametrize(
    "wrap",
    [lambda each: each, lambda each: torch.compile(each, backend="eager"), checkpoint_wrapper],
    ids=["plain", "compiled", "checkpointed"],
)
def test_a_module_may_fill_or_resize_itself(tmp_path, wrap, seen):
    save(tmp_path, model=nn.Sequential(Memory(torch.arange(3.0))))
    resume(tmp_path, model=nn.Sequential(wrap(memory := Memory(seen))))
    assert memory.seen.tolist() == [0, 1, 2]


def test_a_module_that_has_resized_itself_is_put_back_if_something_else_does_not_fit(tmp_path):
    save(tmp_path, model=nn.Sequential(Memory(torch.ones(3)), nn.BatchNorm1d(2)))
    model = nn.Sequential(Memory(torch.tensor([7.0])), nn.BatchNorm1d(4))
    with pytest.raises(CheckpointError, match=r"'1.weight': expected shape \(4,\), found \(2,\)"):
        resume(tmp_path, model=model)
    assert model[0].seen.tolist() == [7]


def test_the_optimizer_trains_a_parameter_that_its_module_has_replaced(tmp_path):
    def build(width):
        def resize(module, state, prefix, *rest):
            module.weight = nn.Parameter(torch.empty_like(state[prefix + "weight"]))

        model = nn.Linear(2, width, bias=False)
        model.register_load_state_dict_pre_hook(resize)
        return usual(model, torch.optim.Adam(model.parameters(), 0.1), 3, 2)

    whole = train(tmp_path / "whole", lambda: build(3), 6)
    train(tmp_path / "cut", lambda: build(3), 3)
    assert_same(train(tmp_path / "cut", lambda: build(1), 6)["model"], whole["model"])


def test_extra_state_may_change_shape_and_hooks_see_the_loaded_weights(tmp_path):
    class Layer(nn.Linear):
        history = torch.zeros(0)

        def get_extra_state(self):
            return self.history

        def set_extra_state(self, state):
            self.history = state

    saved, loaded, seen = Layer(1, 1), Layer(1, 1), []
    saved.history = torch.ones(2)
    loaded.register_load_state_dict_post_hook(lambda layer, _: seen.append(layer.weight.item()))
    save(tmp_path, model=saved)
    resume(tmp_path, model=loaded)
    assert (loaded.history.tolist(), seen[-1]) == ([1, 1], saved.weight.item())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_loads(tmp_path):
    saved, loaded = (
        torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))) for _ in "ab"
    )
    save(tmp_path, model=saved)
    resume(tmp_path, model=loaded)
    assert_same(loaded, saved)


def test_weights_keep_their_memory_strides_and_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "_STAGE", 100)  # two rows at a time
    save(tmp_path, model=(saved := nn.Conv2d(3, 5, 2)))
    model = nn.Conv2d(3, 5, 2).to(torch.float64, memory_format=torch.channels_last)
    before = model.weight.data_ptr(), model.weight.stride()
    ft.load_weights(tmp_path, model, "latest")
    assert (model.weight.data_ptr(), model.weight.stride()) == before
    assert_same(model, saved.double())


def test_other_objects_get_their_strides_and_ties_back(tmp_path):
    images = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    save(tmp_path, box=Box({"a": images, "tied": [images], "equal": images.clone()}))
    resume(tmp_path, box=(box := Box()))
    assert box.content["a"].stride() == (60, 1, 15, 3) and box.content["a"].equal(images)
    assert box.content["a"] is box.content["tied"][0] is not box.content["equal"]


def extra_memory_of_a_resume(folder):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    for size in (1, 1 << 24):  # the first round imports what is needed
        model = nn.ParameterList([torch.ones(size)])
        model[0].grad = torch.ones(size)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        objects = {"model": model, "optimizer": optimizer, "average": ft.WeightAverage(model)}
        optimizer.step()
        objects["average"].step()
        save(folder / str(size), **objects)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        resume(folder / str(size), **objects)
    return (peak() - before) / model[0].nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of memory")
def test_a_load_makes_no_second_copy(tmp_path):
    assert in_process(extra_memory_of_a_resume, tmp_path) < 0.25
