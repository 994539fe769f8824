import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import functrain as ft
from functrain import chain, every, history
from functrain import policies as p
from functrain.errors import ConfigError
from functrain.tensors import torch_private
from tests.ranks import run_ranks
from tests.toy import Toy

RATE = p.follow_schedule(lambda step: 0.1 / (step + 1))
PARTS = {name: chain(RATE, p.stop_after(steps=3)) for name in ("head", "full")}
POLICY = chain(p.stages(PARTS), p.keep_latest(every(steps=2)))


def unfreezing(folder, wrap=lambda model: model, *, freeze_first=False):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.2), nn.Linear(2, 2))
    plain[0].requires_grad_(not freeze_first)
    model = wrap(plain)
    plain[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(plain[2].parameters())

    def enter(effect, state):
        if effect.name == "full":
            nn.init.normal_(torch.empty(2))  # a resume repeats this draw, and must undo it
            plain[0].requires_grad_(True)
            optimizer.add_param_group({"params": plain[0].parameters()})

    data = torch.utils.data.DataLoader(torch.randn(16, 2), 2, shuffle=True)
    step = ft.train_step(model, lambda model, batch: model(batch).square().mean(), optimizer)
    objects = {"model": model, "optimizer": optimizer}
    with ft.Runner(
        POLICY, folder, objects=objects, handlers={ft.EnterStage: enter}, trackers=[]
    ) as runner:
        state = ft.fit(runner, ft.Feed(data, seed=0), step)
    return state, [group["lr"] for group in optimizer.param_groups]


def test_an_added_group_follows_the_new_schedule_and_replay_agrees(tmp_path):
    state, rates = unfreezing(tmp_path)
    assert rates == [0.025, 0.025]
    assert history.replay(POLICY, tmp_path).state == state


def test_stages_that_are_dropped_or_renamed_are_refused_before_anything_loads(tmp_path):
    Toy(tmp_path, POLICY, evaluate=None).run(4, finish=False)
    for policy in (RATE, p.stages({"top": RATE, "full": RATE})):
        again = Toy(tmp_path, policy, evaluate=None)
        with pytest.raises(ConfigError, match="has been through the stages"):
            again.run(1)
        assert again.weight == 0


def on_two_ranks(folder):
    def ddp(model):
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    for wrap in (ddp, fully_shard):
        ft.check_resume(lambda folder, wrap=wrap: unfreezing(folder, wrap), stops=[2, 3, 4])
    half = nn.Linear(2, 2)
    half.bias.requires_grad_(False)
    assert torch_private.averaged_by(ddp(half)) == 1
    with pytest.raises(ConfigError, match="Wrap the model before you freeze"):
        unfreezing(folder, ddp, freeze_first=True)
    return dist.get_rank()


def test_unfreezing_resumes_exactly_on_ranks_and_is_refused_where_ddp_would_not_average(tmp_path):
    assert run_ranks(on_two_ranks, 2, tmp_path) == [0, 1]


def test_a_handler_can_use_the_runner_on_a_resume_too_and_logs_once(tmp_path):
    entered = []

    def enter(effect, state):
        entered.append((effect.name, runner.state.stage))
        runner.log({effect.name: 1})

    for until in (4, 6):
        with ft.Runner(
            POLICY,
            tmp_path,
            objects={"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())},
            handlers={ft.EnterStage: enter},
            trackers=[ft.trackers.TensorBoard()],
        ) as runner:
            state = runner.start()
            while state.step < until:
                state = runner.step(state)
    assert entered == [("head", "head"), ("full", "full")] * 2
    logged = history.read(tmp_path / "tensorboard")
    assert [list(logged.curve(name)[0]) for name in PARTS] == [[0], [3]]
