"""Equivalents of other libraries' callbacks, from docs/recipes.md, that no other test covers."""

import math
import runpy
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from attrs import frozen
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import functrain as ft
from functrain import policies, schedules
from tests.integrations.hosts import join_as_a_launcher_would
from tests.ranks import run_ranks
from tests.toy import Toy, steps_on_disk

SCORE = ft.Monitor("score", mode="max")


def watcher(name, seen):
    def watch(state, event):
        seen.append((name, type(event).__name__))
        return state, ()

    return watch


def one_weight():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=1.0)


def test_hooks_come_in_order_can_be_disabled_and_can_edit_batch_loss_and_gradients(tmp_path):
    seen, (model, optimizer) = [], one_weight()
    policy = ft.chain(
        watcher("first", seen),
        policies.when(lambda state, event: False, watcher("disabled", seen)),
        watcher("second", seen),
        policies.evaluate(ft.every(epochs=1)),
        policies.stop_after(epochs=1),
    )
    step = ft.train_step(
        model,
        lambda model, batch: 3 * model(batch).mean(),
        optimizer,
        on_gradients=lambda model: model.weight.grad.mul_(5),
    )
    with ft.Runner(policy, tmp_path, evaluate=lambda: {"score": 1}, trackers=[]) as runner:
        ft.fit(runner, ft.Feed([torch.ones(1, 1)]), lambda batch: step(2 * batch))
    events = ["RunStarted", "StepEnded", "Measured", "EpochEnded", "Evaluated", "RunEnded"]
    assert seen == [(name, event) for event in events for name in ("first", "second")]
    assert model.weight.item() == 1 - 2 * 3 * 5


@frozen
class Notify:
    pass


def test_a_handler_that_raises_hides_the_event_from_no_policy(tmp_path):
    seen = []
    policy = policies.request(ft.every(steps=1), Notify()), watcher("later", seen)
    with pytest.raises(ZeroDivisionError):
        Toy(tmp_path, *policy, handlers={Notify: lambda effect, state: 1 / 0}).run(1)
    assert [event for _, event in seen] == ["RunStarted", "StepEnded", "Failed"]


def test_several_named_sets_have_their_own_metrics_and_a_tie_is_no_improvement(tmp_path):
    model, tests = nn.Identity(), iter([[0.0, 1.0], [1.0, 1.0]])

    def evaluate():
        val, test = [torch.tensor([1.0, 3.0])], [torch.tensor(next(tests))]
        return {
            "val": ft.mean_metrics(model, val, lambda model, x: {"loss": x}),
            "test": ft.mean_metrics(model, test, lambda model, x: {"top": {"one": x}}),
        }

    ranking = policies.keep_top_k(ft.Monitor("val/loss", mode="min"))
    state = Toy(tmp_path, policies.evaluate(ft.every(steps=1)), ranking, evaluate=evaluate).run(2)
    best = state.best["val/loss"]
    assert (best.step, best.metrics) == (1, {"val/loss": 2.0, "test/top/one": 0.5})


def test_a_warmup_of_one_is_one_step_and_a_fraction_is_asked_for_by_name():
    def rates(recipe, **warmup):
        schedule = recipe(peak=1.0, total_steps=4, **warmup)
        return [schedule(step) for step in range(5)]

    assert rates(schedules.warmup_constant, warmup_steps=1) == [0, 1, 1, 1, 1]
    assert rates(schedules.warmup_constant, warmup_fraction=0.5) == [0, 0.5, 1, 1, 1]
    assert rates(schedules.warmup_linear, warmup_fraction=0.5) == [0, 0.5, 1, 0.5, 0]


def test_the_finders_suggestion_is_applied_and_no_file_is_touched(tmp_path):
    (tmp_path / "tmp").write_text("mine")
    model, optimizer = one_weight()
    step = ft.train_step(model, lambda model, x: (model(x) - 5).square().mean(), optimizer)
    feed, objects = ft.Feed([torch.ones(1, 1)]), {"model": model, "optimizer": optimizer}
    rate = ft.find_lr(feed, step, objects).suggestion
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

    schedule = policies.follow_schedule(schedules.constant(value=rate))
    policy = ft.chain(schedule, policies.stop_after(steps=1))
    with ft.Runner(policy, tmp_path / "run", objects=objects, trackers=[]) as runner:
        ft.fit(runner, feed, step)
    assert model.weight.item() == pytest.approx(1 + 8 * rate)


def test_every_finite_score_can_be_kept(tmp_path):
    policy = policies.evaluate(ft.every(steps=1)), policies.keep_top_k(SCORE, k=None)
    Toy(tmp_path, *policy, scores=[0.5, math.nan, 0.25, 0.75]).run(4)
    assert steps_on_disk(tmp_path) == [1, 3, 4]


def accuracy_and_loss():
    """Five samples in batches of two, so that neither batches nor ranks come out even."""
    join_as_a_launcher_would()
    logits = torch.tensor([[2.0, 0.0]] * 5)
    loader = DataLoader(list(zip(logits, torch.tensor([0, 0, 1, 0, 1]), strict=True)), batch_size=2)

    def per_sample(model, batch):
        output, labels = model(batch[0]).float(), batch[1]
        loss = nn.functional.cross_entropy(output, labels, reduction="none")
        return {"accuracy": output.argmax(1) == labels, "loss": loss}

    def network():
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Dropout(1.0))
        nn.init.eye_(model[0].weight)
        return model

    return [
        ft.mean_metrics(nn.parallel.DistributedDataParallel(network()), loader, per_sample),
        ft.mean_metrics(fully_shard(network()), loader, per_sample),
        ft.mean_metrics(Accelerator(cpu=True).prepare(network()), loader, per_sample),
        ft.mean_metrics(network(), loader, per_sample, precision="bf16"),
    ]


@pytest.mark.long
def test_accuracy_and_loss_are_exact_under_ddp_fsdp_accelerate_and_half_precision():
    expected = {"accuracy": 3 / 5, "loss": math.log(1 + math.exp(-2)) + 2 * 2 / 5}
    for results in run_ranks(accuracy_and_loss, 2):
        assert results == [pytest.approx(expected)] * 4


def test_the_digits_example_turns_uint8_images_into_floats_from_zero_to_one():
    normalise = runpy.run_path(str(Path(__file__).parents[2] / "examples/digits.py"))["normalise"]
    images, labels = normalise((torch.tensor([0, 51, 255], dtype=torch.uint8), "labels"))
    assert (images.dtype, labels) == (torch.float32, "labels")
    assert images.tolist() == pytest.approx([0, 0.2, 1])
