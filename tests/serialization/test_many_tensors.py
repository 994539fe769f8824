"""What is shared or reused for speed must never show in a checkpoint."""

import random

import pytest
import torch
from safetensors.torch import load
from torch import nn

import functrain as ft
from functrain import policies
from functrain.distributed.ranks import Ranks
from functrain.serialization import safetensors, snapshot
from functrain.serialization.buffers import Buffers
from functrain.tensors.modules import plain_state_dict
from tests.checkpoint.programs import EACH, Box, resume


def test_each_save_has_the_shapes_dtypes_strides_keys_and_ties_of_its_own_step(tmp_path):
    a = torch.arange(6.0).reshape(2, 3)
    contents = [
        {"a": a, "b": a + 1},
        {"a": a + 2, "b": a + 3},
        {"a": a.reshape(3, 2), "b": a + 1},
        {"a": a.int(), "b": a + 1},
        {"a": a.T.contiguous().T, "b": a + 1},
        {"b": a, "a": a + 1},
        {"a": a, "c": a + 1},
        {"a": a, "c": a},
        {"a": a, "c": a[0], "d": torch.ones(0)},
        {"a": torch.rand(100_000), "c": a.double()},
        {"a": a, "b": a + 1},
    ]
    box, policy = Box(), policies.keep_milestones(EACH)
    objects = {"model": nn.Identity(), "box": box}
    with ft.Runner(policy, tmp_path, objects=objects, trackers=[], background=True) as runner:
        state = runner.start()
        for box.content in contents:
            state = runner.step(state)

    def outline(tensors):
        return [(key, each.stride(), each is tensors["a"]) for key, each in tensors.items()]

    for step, expected in enumerate(contents, start=1):
        ft.load_weights(tmp_path, loaded := Box(), step, name="box")
        torch.testing.assert_close(loaded.content, expected, rtol=0, atol=0)
        assert outline(loaded.content) == outline(expected)


def test_optimizer_state_that_appears_between_background_saves_is_saved(tmp_path):
    def build():
        model = nn.Linear(1, 1)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.5)}

    objects, policy = build(), policies.keep_latest(EACH)
    with ft.Runner(policy, tmp_path, objects=objects, trackers=[], background=True) as runner:
        state = runner.step(runner.start())
        for parameter in objects["model"].parameters():
            parameter.grad = torch.ones_like(parameter)
            objects["optimizer"].step()
            state = runner.step(state)
    resume(tmp_path, **(resumed := build()))
    moments = [each["momentum_buffer"].item() for each in resumed["optimizer"].state.values()]
    assert moments == [1.5, 1]


@pytest.mark.parametrize("seed", range(5))
def test_neighbours_in_memory_and_small_tensors_are_written_each_as_itself(seed):
    chance, memory, start, tensors = random.Random(seed), torch.rand(3_000_000), 0, {}
    for number in range(60):
        start += chance.choice([0, 0, 0, 1, -start // 2 + 1 if start > 2 else 0])
        tensor = memory[start : (start := start + chance.choice([0, 2, 40_000, 70_000]))]
        forms = tensor, tensor, tensor, tensor.view(2, len(tensor) // 2).T, tensor.half()
        tensors[str(number)] = chance.choice(forms)
    stored = load(b"".join(safetensors.blocks(tensors)))
    torch.testing.assert_close(stored, tensors, rtol=0, atol=0)


def test_a_background_save_writes_a_thousand_tensors_in_a_few_blocks_and_copies_none_again():
    objects = {"model": nn.ParameterList(torch.rand(1024) for _ in range(1000))}
    taken = Buffers().copy(snapshot.take(objects, "weights", Ranks()))
    _, *blocks = filter(len, safetensors.blocks(taken.files["model.safetensors"]))
    assert [type(each) for each in blocks] == [memoryview] * 4


def test_a_child_that_is_called_as_a_wrappers_keeps_its_name():
    layer = nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)})
    inner = nn.ModuleDict({"module": nn.DataParallel(layer), "submodule": layer})
    model = torch.compile(nn.DataParallel(inner), backend="eager")
    assert list(plain_state_dict(model)) == ["module.module.weight", "submodule.module.weight"]
