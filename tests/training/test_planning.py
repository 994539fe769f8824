import itertools
import tracemalloc

import pytest
import torch
from torch import nn

import functrain as ft
from functrain import policies, schedules
from functrain.errors import ConfigError
from tests.disk_use import peak_disk

SCORE = ft.Monitor("score", mode="max")
EVALUATE = policies.evaluate(ft.every(steps=4))
CHAINS = {
    "latest": [policies.keep_latest(ft.every(steps=3), n=2)],
    "best": [EVALUATE, policies.keep_top_k(SCORE, k=2), policies.keep_latest(ft.every(steps=4))],
    "weights": [
        EVALUATE,
        policies.keep_top_k(SCORE, k=3, weights_only=True),
        policies.keep_latest(ft.every(steps=9)),
    ],
    "milestones": [
        policies.keep_milestones(ft.every(epochs=1)),
        policies.recover(ft.every(steps=2)),
    ],
}
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "SGD": torch.optim.SGD,
    "momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "Adafactor": torch.optim.Adafactor,
}


def build(optimizer="AdamW", device="cpu"):
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300), nn.Linear(300, 1)).to(device)
    model[0].requires_grad_(False)
    return {"model": model, "optimizer": OPTIMIZERS[optimizer](model.parameters())}


def really(folder, policy, objects, scores):
    step = ft.train_step(objects["model"], lambda model, x: model(x).mean(), objects["optimizer"])
    options = {"objects": objects, "evaluate": lambda: {"score": next(scores)}, "trackers": []}
    with peak_disk() as peaks, ft.Runner(policy, folder, **options) as runner:
        state = ft.fit(
            runner, ft.Feed([torch.zeros(1, 300)] * 5), lambda x: step(x) | {"loss": 1.0}
        )
    return state, peaks


@pytest.mark.parametrize(
    ("chain", "optimizer"),
    [*itertools.product(CHAINS, ["AdamW"]), *itertools.product(["latest"], list(OPTIMIZERS)[1:])],
)
def test_a_plan_is_what_the_run_then_does(tmp_path, chain, optimizer):
    policy, objects = ft.chain(*CHAINS[chain], policies.stop_after(steps=22)), build(optimizer)
    plan = ft.plan(policy, objects, steps_per_epoch=5)
    assert not objects["optimizer"].state
    state, peaks = really(tmp_path, policy, objects, itertools.count())
    assert (plan.steps, plan.evaluations) == (state.step, state.evaluations)
    assert (plan.saves, plan.peak_checkpoints) == (len(peaks), max(count for count, _ in peaks))
    assert 1 <= plan.peak_bytes / max(size for _, size in peaks) <= 1.05


@pytest.mark.parametrize("chain", ["best", "weights"])
def test_a_run_whose_scores_stall_stays_within_the_plans_other_figure(tmp_path, chain):
    policy = ft.chain(*CHAINS[chain], policies.stop_after(steps=40))
    plan = ft.plan(policy, build(device="meta"), steps_per_epoch=5)
    _, peaks = really(tmp_path, policy, build(), iter([1, 2, 3] + [0] * 9))
    assert 1 <= plan.stalled_bytes / max(size for _, size in peaks) <= 1.3


def test_it_prints_as_a_table():
    rate = schedules.warmup_cosine(peak=3e-4, warmup_steps=100, total_steps=1000)
    policy = ft.chain(
        policies.follow_schedule(rate),
        policies.keep_latest(ft.every(seconds=600)),
        policies.stop_after(tokens=4_096_000),
    )
    plan = ft.plan(policy, build(), seconds_per_step=9, counts={"tokens": 4096})
    assert plan.rates[101] == 3e-4
    assert str(plan).splitlines()[:6] == [
        "Steps            1,000",
        "Time             2.5 h",
        "Saves            16",
        "Evaluations      0",
        "Peak disk        2.9 MB in 2 checkpoints",
        "Work at risk     10.1 min",
    ]


def gap(metrics):
    return metrics["val/loss"] - metrics["fit/loss"]


@pytest.mark.parametrize(
    "monitor", [SCORE, ft.Monitor(gap, mode="min"), ft.Monitor(gap, mode="max")]
)
def test_no_patience_runs_out(monitor):
    policy = ft.chain(policies.early_stop(monitor, patience=1), policies.stop_after(epochs=3000))
    assert ft.plan(policy, steps_per_epoch=1).steps == 3000


def test_its_memory_does_not_grow_with_the_steps():
    def peak(steps):
        chain = policies.follow_schedule(float), policies.keep_latest(ft.every(steps=500))
        tracemalloc.start()
        ft.plan(ft.chain(*chain, policies.stop_after(steps=steps)))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(20_000) < 1.5 * peak(2000)


def test_a_plan_that_could_not_end_is_refused():
    with pytest.raises(ConfigError, match="needs steps_per_epoch="):
        ft.plan(policies.stop_after(epochs=3))
    with pytest.raises(ft.FunctrainError, match="tokens"):
        ft.plan(policies.stop_after(tokens=3))
