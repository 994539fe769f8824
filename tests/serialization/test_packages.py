"""Optimizers and layers from torchao, bitsandbytes and schedulefree."""

import json

import pytest
import schedulefree
import torch
from torch import nn

import functrain as ft
from functrain import policies
from functrain.errors import CheckpointError
from functrain.serialization import tree
from tests.checkpoint.programs import (
    EACH,
    Box,
    assert_resumes_exactly,
    assert_same,
    resume,
    save,
    square,
    train,
    usual,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SCORE = ft.Monitor("score", mode="min")


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_optimizers_resume_exactly(tmp_path, name):
    from torchao import optim

    def build():
        model = nn.Linear(64, 64)
        return usual(model, getattr(optim, name)(model.parameters()), 2, 64)

    with torch.compiler.set_stance("force_eager"):
        objects = assert_resumes_exactly(tmp_path, build)
    moment = objects["optimizer"].state[objects["model"].weight]["exp_avg"]
    assert type(moment).__name__ == name.replace("AdamW", "OptimState")


def test_bitsandbytes_optimizer_resumes_exactly(tmp_path):
    from bitsandbytes import optim

    def build():
        model = nn.Linear(64, 64)
        return usual(model, optim.AdamW8bit(model.parameters()), 2, 64)

    assert_resumes_exactly(tmp_path, build)


def torchao_base():
    from torchao import quantization

    base = nn.Linear(64, 64, bias=False)
    quantization.quantize_(base, quantization.Int8DynamicActivationInt8WeightConfig())
    return base


def bitsandbytes_base():
    from bitsandbytes.nn import Linear4bit

    return Linear4bit(64, 64, quant_type="nf4", bias=False).to("cpu")


@pytest.mark.parametrize("base", [torchao_base, bitsandbytes_base])
@pytest.mark.parametrize("wrap", [lambda model: model, ft.trainable], ids=["whole", "trainable"])
def test_a_head_on_a_quantized_base_resumes_exactly(tmp_path, base, wrap):
    def build():
        model = nn.Sequential(base(), nn.Linear(64, 4))
        objects, *rest = usual(model, torch.optim.SGD(model[1].parameters(), 0.1), 2, 64)
        return objects | {"model": wrap(model), "average": ft.WeightAverage(model)}, *rest

    whole = train(tmp_path / "whole", build, 6, policies.average_weights(EACH))
    for steps in (3, 6):
        resumed = train(tmp_path / "cut", build, steps, policies.average_weights(EACH))
    for name in ("model", "average"):
        assert tree.is_same(resumed[name].state_dict(), whole[name].state_dict())


def test_torchaos_weights_load_into_another_quantized_layer(tmp_path):
    saved, loaded, batch = torchao_base(), torchao_base(), torch.randn(2, 64)
    save(tmp_path, model=saved)
    ft.load_weights(tmp_path, loaded, "latest")
    assert loaded(batch).equal(saved(batch))


def test_a_four_bit_layer_that_cannot_load_its_scales_is_refused_untouched(tmp_path):
    save(tmp_path, model=bitsandbytes_base())
    before = (other := bitsandbytes_base()).weight.data.clone()
    with pytest.raises(CheckpointError, match=r"'weight.absmax' differs"):
        ft.load_weights(tmp_path, other, "latest")
    assert other.weight.data.equal(before)


def test_a_subclass_that_could_not_be_built_again_is_refused_at_the_start(tmp_path):
    with pytest.raises(CheckpointError, match=r"cannot save 'box'.*at 'w.context"):
        resume(tmp_path, box=Box({"w": torchao_base().weight}))


@pytest.mark.parametrize("name", ["this.Tensor", "torch.nn.parameter.Parameter"])
def test_a_file_can_name_only_a_wrapper_class_that_is_loaded(name):
    from torchao.optim.subclass_8bit import OptimState8bit

    skeleton, tensors = tree.split(OptimState8bit.zeros((256,)), "it")
    forged = json.dumps(skeleton).replace("torchao.optim.subclass_8bit.OptimState8bit", name)
    with pytest.raises(CheckpointError, match="cannot be built here"):
        tree.join(json.loads(forged), tensors.__getitem__)


OPTIMIZERS = {
    "adamw": lambda each: schedulefree.AdamWScheduleFree(each, 0.3),
    "sgd": lambda each: schedulefree.SGDScheduleFree(each, 0.1),
    "wrapper": lambda each: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(each, 0.1)),
}


def schedule_free(name, *, ends_in_eval=False):
    model = nn.Linear(8, 8)
    optimizer = OPTIMIZERS[name](model.parameters())

    def step(batch):
        optimizer.train()
        model.zero_grad()
        square(model, batch).backward()
        optimizer.step()
        if ends_in_eval:
            optimizer.eval()

    return {"model": model, "optimizer": optimizer}, list(torch.randn(4, 3, 8)), step


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("ends_in_eval", [False, True])
def test_saving_and_resuming_leave_schedule_free_training_as_it_was(tmp_path, name, ends_in_eval):
    def build():
        return schedule_free(name, ends_in_eval=ends_in_eval)

    torch.manual_seed(0)
    plain, batches, step = build()
    for batch in (batches * 2)[:6]:
        step(batch)
    train(tmp_path, build, 3, period=1, background=True)
    assert_same(train(tmp_path, build, 6, period=1)["model"], plain["model"])
    plain["optimizer"].eval()
    ft.load_weights(tmp_path, loaded := nn.Linear(8, 8), "latest")
    assert_same(loaded, plain["model"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_best_schedule_free_weights_are_those_that_scored(tmp_path, name):
    job, scored = schedule_free(name), []
    model, optimizer = job[0].values()

    def evaluate():
        optimizer.eval()
        scored.append(model.weight.detach().clone())
        optimizer.train()
        return {"score": abs(len(scored) - 3)}

    chain = policies.evaluate(EACH), policies.restore_best(SCORE)
    train(tmp_path, lambda: job, 6, *chain, evaluate=evaluate)
    torch.testing.assert_close(model.weight, scored[2])
    optimizer.eval()
    torch.testing.assert_close(model.weight, scored[2])
