import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import functrain as ft
from functrain import policies
from functrain.errors import CheckpointError, ConfigError
from tests.checkpoint.programs import (
    EACH,
    assert_resumes_exactly,
    assert_same,
    resume,
    save,
    train,
    usual,
)
from tests.ranks import run_ranks

SCORE = ft.Monitor("score", mode="min")
HEAD = {"2.weight", "2.bias"}
BUFFERS = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}


def network(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
    model[:2].requires_grad_(False)
    return model


def build(wrap=lambda model: model, stored=ft.trainable, unfreezes=False):
    """If it `unfreezes`, the first layer trains on the third batch of each epoch, and no other."""
    model = network()
    wrapped = wrap(model)
    objects, batches, step = usual(wrapped, torch.optim.SGD(model.parameters(), 0.1, 0.9), 3, 2)

    def thawing(batch):
        model[0].requires_grad_(unfreezes and batch.equal(batches[2]))
        metrics = step(batch)
        model[0].requires_grad_(False)
        return metrics

    objects |= {"model": stored(wrapped), "average": ft.WeightAverage(model, decay=0.5)}
    return objects, batches, thawing


def whole(**options):
    return build(stored=lambda model: model, **options)


def keys(folder, step, name="model"):
    return set(load_file(folder / f"checkpoints/step-{step:08}/{name}.safetensors"))


AVERAGE = policies.average_weights(EACH)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: torch.compile(m, backend="eager")])
def test_it_resumes_exactly_from_what_trains_and_the_buffers(tmp_path, wrap):
    with torch.compiler.set_stance("force_eager"):
        assert_resumes_exactly(tmp_path, lambda: build(wrap), AVERAGE)
    assert keys(tmp_path / "cut", 6) == keys(tmp_path / "cut", 6, "average") == HEAD | BUFFERS


def test_load_weights_takes_the_whole_model_and_export_gives_what_was_stored(tmp_path):
    objects = train(tmp_path, build, 3, AVERAGE)
    ft.load_weights(tmp_path, model := network(), "latest")
    assert_same(model, objects["model"])
    ft.load_weights(tmp_path, model, "latest", name="average")
    with objects["average"].applied() as averaged:
        assert_same(model, averaged)
    ft.export_weights(tmp_path, tmp_path / "head.safetensors", "latest")
    assert set(load_file(tmp_path / "head.safetensors")) == HEAD | BUFFERS


@pytest.mark.parametrize("name", ["model", "average", None])
def test_another_base_is_an_error_that_changes_nothing(tmp_path, name):
    train(tmp_path, build, 1, AVERAGE)
    other = network(seed=1)
    with pytest.raises(CheckpointError, match=r"another base, with another '0.weight'"):
        if name:
            ft.load_weights(tmp_path, other, "latest", name=name)
        else:
            resume(tmp_path, **build()[0] | {"model": ft.trainable(other)})
    assert_same(other, network(seed=1))


def test_a_run_can_change_to_it_and_is_told_when_it_changes_back(tmp_path):
    train(tmp_path / "cut", whole, 3, AVERAGE)
    resumed = train(tmp_path / "cut", build, 6, AVERAGE)
    assert_same(resumed["model"], train(tmp_path / "whole", whole, 6, AVERAGE)["model"])
    with pytest.raises(CheckpointError, match=r"pass ft.trainable\(model\)"):
        train(tmp_path / "cut", whole, 9)


def test_a_layer_that_trained_between_two_saves_is_stored_from_then_on(tmp_path):
    assert_resumes_exactly(tmp_path, lambda: build(unfreezes=True), AVERAGE)
    assert keys(tmp_path / "cut", 6) & {"0.weight", "1.weight"} == {"0.weight"}


@pytest.mark.parametrize("restarts", [False, True])
def test_the_best_weights_from_before_a_layer_was_unfrozen_are_restored(tmp_path, restarts):
    def start(steps, *chain):
        options = {"evaluate": lambda: {"score": 1}}
        chain = AVERAGE, policies.evaluate(EACH), policies.keep_top_k(SCORE), *chain
        return train(tmp_path / "run", lambda: build(unfreezes=True), steps, *chain, **options)

    if restarts:
        start(4)
    restored = start(6, policies.restore_best(SCORE))
    assert_same(restored["model"], train(tmp_path / "one", build, 1, AVERAGE)["model"])


def test_recover_rolls_it_back_as_it_does_the_whole_model(tmp_path):
    def spoiled(build):
        objects, batches, step = build(unfreezes=True)
        return objects, [*batches[:3], batches[3] * torch.nan, batches[0]], step

    chain = AVERAGE, policies.recover(ft.every(steps=2))
    ours = train(tmp_path / "ours", lambda: spoiled(build), 5, *chain)["model"]
    assert_same(ours, train(tmp_path / "whole", lambda: spoiled(whole), 5, *chain)["model"])
    assert ours.model[0].weight.equal(network()[0].weight)


def test_a_frozen_weight_changed_by_hand_is_stored_and_cannot_be_undone(tmp_path):
    model = network()
    save(tmp_path / "before", model=(stored := ft.trainable(model)))
    model[0].bias.data += 1
    save(tmp_path / "after", model=stored)
    assert keys(tmp_path / "after", 1) == HEAD | BUFFERS | {"0.bias"}
    with pytest.raises(CheckpointError, match=r"'0.bias', which has since changed without"):
        resume(tmp_path / "before", model=stored)


def test_statistics_are_of_what_trains_and_find_lr_leaves_no_trace(tmp_path):
    class Names(set):
        def log(self, values, step):
            self.update(name.split("/")[1] for name in values if name.startswith("parameters/"))

    (objects, batches, step), names = build(unfreezes=True), Names()
    ft.find_lr(ft.Feed(batches), step, objects, start=0.01, end=0.1, steps=4)
    assert_same(objects["model"], network())
    with ft.Runner(
        policies.log_statistics(EACH), tmp_path, objects=objects, trackers=[names], accept="average"
    ) as run:
        run.step(run.start())
    assert names == HEAD


def test_a_model_without_values_is_refused():
    with pytest.raises(ConfigError, match="'weight' has no values yet"):
        ft.trainable(nn.Linear(1, 1, device="meta"))


def on_two_ranks(root):
    from torch.distributed.fsdp import fully_shard

    for name, wrap in [("ddp", nn.parallel.DistributedDataParallel), ("fsdp", fully_shard)]:
        for folder, steps in [("whole", 6), ("cut", 3), ("cut", 6)]:
            train(root / name / folder, lambda wrap=wrap: build(wrap), steps, AVERAGE, io_ranks=1)
    train(root / "unsharded", lambda: build(fully_shard), 6, AVERAGE)

    model = fully_shard(network())
    stored = ft.trainable(model)
    if dist.get_rank() == 1:
        model[0].bias.to_local().fill_(7)
    save(root / "one-shard", model=stored)


def test_it_works_under_ddp_and_fsdp_and_its_fingerprint_ignores_sharding(tmp_path):
    train(tmp_path / "unsharded", build, 3, AVERAGE)
    run_ranks(on_two_ranks, 2, tmp_path)
    for name in ("ddp", "fsdp"):
        for key in ("model", "average"):
            models = network(), network()
            for model, folder in zip(models, ("whole", "cut"), strict=True):
                ft.load_weights(tmp_path / name / folder, model, "latest", name=key)
            assert_same(*models)
            assert not models[0][2].weight.equal(network()[2].weight)
    assert ft.read_state(tmp_path / "unsharded").step == 6
    ft.load_weights(tmp_path / "one-shard", model := network(), "latest")
    assert model[0].bias.tolist() == [*network()[0].bias.tolist()[:3], 7, 7]
