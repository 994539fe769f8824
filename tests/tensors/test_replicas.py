import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import functrain as ft
from functrain import policies
from tests.checkpoint.programs import train
from tests.ranks import run_ranks


class Backwards(nn.Sequential):
    """Its gradients come in another order than its parameters suggest."""

    def forward(self, x):
        return self[0](self[2](self[1](x).tanh()))


def build(*, gives_the_wrapper):
    inner = Backwards(nn.Linear(64, 1), nn.Linear(16, 64), nn.Linear(64, 64))
    model = DistributedDataParallel(inner, bucket_cap_mb=0.005)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    step = ft.train_step(model, lambda model, x: model(x).square().mean(), optimizer)
    objects = {"model": model if gives_the_wrapper else inner, "optimizer": optimizer}
    return objects, list(torch.randn(18, 4, 16)), step


def weights_by_plan(folder):
    found = []
    for number, (stops, wraps) in enumerate([([6], True), ([1, 3, 6], True), ([2, 6], False)]):
        for steps in stops:
            objects = train(folder / str(number), lambda w=wraps: build(gives_the_wrapper=w), steps)
        found.append(nn.utils.parameters_to_vector(objects["model"].parameters()).tolist())
    return found


def test_ddp_on_three_ranks_resumes_bit_for_bit(tmp_path):
    for whole, *resumed in run_ranks(weights_by_plan, 3, tmp_path):
        assert resumed == [whole, whole]


def score_with_own_statistics(folder):
    model = nn.BatchNorm1d(1, eps=1e-12)
    model.running_mean.fill_(1 + dist.get_rank())
    batches, scores = [torch.zeros(1, 1)] * 2, []

    def evaluate():
        scores.append(model.eval()(batches[0]).item())
        return {"score": scores[-1]}

    policy = policies.evaluate(ft.every(steps=1))
    with ft.Runner(policy, folder, objects={"model": model}, evaluate=evaluate, trackers=[]) as run:
        run.step(run.start())
    scores += ft.mean_metrics(model, batches, lambda model, x: {"score": model(x)[:, 0]}).values()
    return scores, model.running_mean.item()


def test_all_ranks_score_with_the_buffers_that_are_loaded_later_and_keep_their_own(tmp_path):
    assert run_ranks(score_with_own_statistics, 2, tmp_path) == [([-1, -1], 1), ([-1, -1], 2)]
