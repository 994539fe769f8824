import collections
import json
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, load_file
from torch import nn

import functrain as ft
from functrain import policies
from functrain.errors import CheckpointError, ConfigError
from functrain.serialization import safetensors, tree
from tests.checkpoint.programs import EACH, Box, resume, save
from tests.job import kept
from tests.toy import Toy


def through_the_format(value):
    skeleton, tensors = tree.split(value, "it")
    stored = load(b"".join(safetensors.blocks(tensors)))
    return tree.join(json.loads(json.dumps(skeleton, allow_nan=False)), stored.__getitem__)


plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.sampled_from(["a", "a.0", "0", "", "__metadata__", "tensor", 0, 1.5, (1, "x"), None])
tensors = st.lists(st.integers(0, 9), max_size=3).map(torch.tensor)
trees = st.recursive(
    plain | tensors,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(trees)
def test_any_tree_of_plain_values_and_tensors_comes_back_the_same(value):
    assert repr(through_the_format(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter({3: 1}),
        collections.OrderedDict(b=1, a=2),
        collections.deque([1, 2], maxlen=5),
        {1},
        np.float32(0.1),
        np.arange(6).reshape(2, 3).T,
        torch.bfloat16,
        torch.device("cpu"),
        torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.arange(6).reshape(2, 3).T,
        torch.arange(6).reshape(1, 6)[:, 2],
        torch.ones(1).expand(3),
        torch.empty(0, 3),
        torch.eye(2).to_sparse(),
        *(
            torch.ones(3).to(dtype)
            for dtype in safetensors.DTYPE_CODES
            if dtype != safetensors.PAIRS
        ),
        torch.arange(3, dtype=torch.uint8).view(safetensors.PAIRS),
    ],
    ids=lambda value: repr(value)[:40],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_awkward_values_keep_their_type_and_content(tmp_path, value):
    restored = Box()
    save(tmp_path, box=Box({"odd": torch.ones(1, dtype=torch.uint8), "value": value}))
    resume(tmp_path, box=restored)
    assert repr(restored.content["value"]) == repr(value)


def test_what_cannot_be_stored_is_refused_by_path_before_training(tmp_path):
    with pytest.raises(CheckpointError, match=r"'box'.*has a function at 'hooks.0'"):
        resume(tmp_path, box=Box({"hooks": [save]}))


def test_nothing_is_pickled_or_unpickled(tmp_path, monkeypatch):
    for module, name in [(pickle, "dumps"), (pickle, "loads"), (torch, "save"), (torch, "load")]:
        monkeypatch.setattr(module, name, None)
    Toy(tmp_path, policies.keep_latest(EACH)).run(1, finish=False)
    assert Toy(tmp_path).run(0).step == 1
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*/*")) == [
        "manifest.json",
        "model.safetensors",
        "optimizer.safetensors",
        "random.streams.safetensors",
    ]


def test_tied_weights_open_with_stock_safetensors_and_stay_tied(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
        model[1].weight = model[0].weight
        return model

    saved, stock, resumed = build(), build(), build()
    save(tmp_path, model=saved)
    stock.load_state_dict(load_file(tmp_path / "checkpoints/step-00000001/model.safetensors"))
    resume(tmp_path, model=resumed)
    assert resumed[0].weight is resumed[1].weight
    assert stock[1].weight.tolist() == resumed[1].weight.tolist() == saved[0].weight.tolist()


def test_files_follow_the_umask(tmp_path):
    earlier = os.umask(0o027)
    try:
        save(tmp_path, model=nn.Linear(1, 1))
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("checkpoints/*/*")} == {0o640}


def test_loaded_tensors_do_not_follow_the_file(tmp_path):
    box = Box()
    save(tmp_path, box=Box(torch.ones(4)))
    resume(tmp_path, box=box)
    with (tmp_path / "checkpoints/step-00000001/box.safetensors").open("r+b") as file:
        file.seek(-16, os.SEEK_END)
        file.write(bytes(16))
    assert box.content.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (nn.Linear(2, 5), r"'1.weight': expected shape \(5, 2\), found \(3, 2\)"),
        (nn.Linear(2, 3, bias=False), "'1.bias' is in the checkpoint only"),
        (nn.Sequential(nn.Linear(2, 3)), "'1.0.weight' is missing"),
    ],
)
@pytest.mark.parametrize("how", [ft.load_weights, None])
def test_a_checkpoint_that_does_not_fit_leaves_the_model_unchanged(tmp_path, last, message, how):
    save(tmp_path, model=nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)))
    model = nn.Sequential(nn.Linear(2, 2), last)
    before = model[0].weight.tolist()
    with pytest.raises(CheckpointError, match=message):
        how(tmp_path, model, "latest") if how else resume(tmp_path, model=model)
    assert model[0].weight.tolist() == before


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: torch.optim.Adam(m.parameters()), "optimizer.class   SGD -> Adam"),
        (lambda m: torch.optim.SGD([m.weight]), r"groups of \[1\] parameters"),
        (
            lambda m: torch.optim.SGD([m.weight, nn.Parameter(torch.ones(1))]),
            "'model.bias' was in group 0, which now has other parameters",
        ),
    ],
)
def test_an_optimizer_that_does_not_fit_leaves_the_model_unchanged(tmp_path, build, message):
    saved, model = nn.Linear(2, 1), nn.Linear(2, 1)
    save(tmp_path, model=saved, optimizer=torch.optim.SGD(saved.parameters()))
    before = model.weight.tolist()
    with pytest.raises(CheckpointError, match=message):
        resume(tmp_path, model=model, optimizer=build(model))
    assert model.weight.tolist() == before


def test_a_renamed_model_is_refused(tmp_path):
    save(tmp_path, model=(model := nn.Linear(1, 1)))
    with pytest.raises(CheckpointError, match=r"objects.model +is gone\n +objects.net +is new"):
        resume(tmp_path, net=model)


def test_a_lazy_model_takes_its_shapes_from_the_checkpoint(tmp_path):
    saved, lazy = nn.Linear(3, 1), nn.LazyLinear(1)
    save(tmp_path, model=saved)
    resume(tmp_path, model=lazy)
    assert lazy.weight.tolist() == saved.weight.tolist()


def test_exported_files_are_part_of_the_commit(tmp_path):
    def export(folder, state):
        if state.step == 3:
            raise ValueError("no exporter")
        (folder / "onnx").mkdir()
        (folder / "onnx/step.txt").write_text(str(state.step))

    with pytest.raises(ValueError, match="no exporter"):
        Toy(tmp_path, policies.keep_latest(EACH), export=export).run(3)
    assert kept(tmp_path) == ["step-00000002"]
    folder = tmp_path / "checkpoints/step-00000002"
    assert (folder / "export/onnx/step.txt").read_text() == "2"
    assert "export/onnx/step.txt" in json.loads((folder / "manifest.json").read_text())["files"]


def test_weights_are_found_by_monitor_or_name_and_exported(tmp_path):
    low, high = ft.Monitor("a", mode="min"), ft.Monitor("b", mode="max")
    scores = iter([{"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 2, "b": 0}])
    chain = policies.keep_top_k(low), policies.keep_top_k(high), policies.keep_latest(EACH)
    toy = Toy(tmp_path, policies.evaluate(EACH), *chain, evaluate=scores.__next__)
    toy.run(3, finish=False)
    choices = [{"monitor": low}, {"monitor": "b"}, {"which": "latest"}, {"which": "step-00000001"}]
    loaded = [(ft.load_weights(tmp_path, toy.model, **each).step, toy.weight) for each in choices]
    assert loaded == [(1, 1), (2, 2), (3, 3), (1, 1)]
    ft.export_weights(tmp_path, tmp_path / "out/best.safetensors", monitor="b")
    assert load_file(tmp_path / "out/best.safetensors") == {"weight": torch.tensor([[2.0]])}
    with pytest.raises(ConfigError, match="ranks by a, b"):
        ft.load_weights(tmp_path, toy.model)
    with pytest.raises(CheckpointError, match="Did you mean 'step-00000002'"):
        ft.load_weights(tmp_path, toy.model, "step-2")
    with pytest.raises(CheckpointError, match="there is no checkpoint"):
        ft.read_state(tmp_path / "nowhere")
