"""Real gloo processes. Each function that a rank runs is followed by its test."""

import signal
import time
import warnings
from math import nan

import attrs
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import functrain as ft
from functrain import policies, schedules
from functrain.checkpoint.catalog import Catalog
from functrain.distributed.channel import Channel
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError, RankError, RunFolderError
from functrain.runtime import sync
from tests import job
from tests.ranks import Processes, run_ranks
from tests.toy import Toy, steps_on_disk

EACH = ft.every(steps=1)
LOW = ft.Monitor("score", mode="min")


def resume_everywhere(root, background):
    unbroken = job.run(root / "unbroken")
    for step in range(1, 13):
        job.run(root / "broken", after_step=job.interrupt_at(step), background=background)
    return unbroken, job.run(root / "broken", background=background, io_ranks=1)


@pytest.mark.parametrize("background", [False, True])
def test_ddp_resumes_exactly_with_each_ranks_own_random_streams(tmp_path, background):
    (first, resumed_first), (second, resumed_second) = run_ranks(
        resume_everywhere, 2, tmp_path, background
    )
    assert (resumed_first, resumed_second) == (first, second)
    assert first["state"] == second["state"]
    assert first["next draws"] != second["next draws"]


def end_an_epoch(folder):
    with Toy(folder, policies.keep_latest(ft.every(epochs=1))).runner as runner:
        runner.finish(runner.dispatch(runner.step(runner.start()), ft.EpochEnded()))


def test_the_number_of_ranks_may_change_between_epochs_without_a_warning(tmp_path):
    run_ranks(end_an_epoch, 2, tmp_path)
    with warnings.catch_warnings(action="error"):
        Toy(tmp_path, policies.keep_latest(EACH)).run(1)
    assert steps_on_disk(tmp_path) == [2]


def disagree_on_scores(folder):
    scores = [[1, 0.5], [1, 2]][dist.get_rank()]
    toy = Toy(folder, policies.evaluate(EACH), policies.early_stop(LOW, patience=1), scores=scores)
    return toy.run(2)


def nan_on_rank_one(folder):
    chain = policies.stop_on_nonfinite(), policies.keep_latest(ft.every(steps=2))
    return Toy(folder, *chain).run(9, losses={3: nan} if dist.get_rank() else None)


def slow_rank_one(folder):
    toy = Toy(folder, policies.stop_after(seconds=0.2), sync_every=2)
    time.sleep(0.2 * dist.get_rank())
    return toy.run(1000, after_step=lambda state: time.sleep(0.01 * dist.get_rank()))


def three_decisions(root):
    return disagree_on_scores(root / "a"), nan_on_rank_one(root / "b"), slow_rank_one(root / "c")


def test_scores_nans_and_clocks_lead_to_one_decision_on_all_ranks(tmp_path):
    first, second = run_ranks(three_decisions, 2, tmp_path)
    assert first == second
    assert [state.stopped.reason for state in first] == ["early_stop", "diverged", "finished"]
    assert steps_on_disk(tmp_path / "b") == [2]


def follow_a_schedule(folder):
    model = DistributedDataParallel(nn.Linear(1, 1))
    optimizer, toy = torch.optim.SGD(model.parameters(), lr=9), Toy(folder)
    policy = ft.chain(
        policies.follow_schedule(schedules.linear(start=1, end=0, steps=4)),
        policies.stop_after(steps=4),
        policies.log_metrics(EACH),
    )
    with ft.Runner(policy, folder, objects={"optimizer": optimizer}, trackers=[toy]) as runner:
        step = ft.train_step(model, lambda model, batch: model(batch).mean(), optimizer)
        ft.fit(runner, ft.Feed([torch.ones(1, 1)] * 16, accumulate=2), step)
    return [value for _, name, value in toy.logged if name == "train/lr"]


def test_a_schedule_counts_updates_and_only_one_rank_logs(tmp_path):
    assert run_ranks(follow_a_schedule, 2, tmp_path) == [[1, 0.75, 0.5, 0.25], []]


def count_collectives(folder):
    calls, seen = [], []
    real = Channel.combine
    Channel.combine = lambda *arguments: calls.append(1) or real(*arguments)
    chain = ft.chain(policies.stop_on_nonfinite(), policies.log_metrics(EACH))
    with ft.Runner(chain, folder, sync_every=5, trackers=[]) as runner:
        state = runner.start()
        for _ in range(10):
            state = runner.step(state, {"loss": torch.tensor(1.0)})
            seen.append(len(calls))
    # The first step also checks the objects, and agrees on whether there are counts.
    return [total - seen[0] for total in seen]


def test_a_window_costs_one_collective_at_its_end_and_none_inside(tmp_path):
    assert run_ranks(count_collectives, 2, tmp_path) == [[0, 0, 0, 0, 1, 1, 1, 1, 1, 2]] * 2


def signal_rank_one(root):
    batches = []

    def look(model, batch):
        batches.append(batch)
        if dist.get_rank() == 1 and len(batches) == 3:
            signal.raise_signal(signal.SIGTERM)
        return {"score": batch}

    def evaluate():
        return ft.mean_metrics(nn.Identity(), DataLoader(range(10_000)), look)

    def after_step(state):
        if dist.get_rank() == 1 and state.step == 1:
            signal.raise_signal(signal.SIGTERM)

    chain = policies.evaluate(ft.every(steps=7)), policies.keep_latest(ft.every(steps=99))
    with pytest.raises(SystemExit) as during_evaluation:
        Toy(root / "evaluating", *chain, evaluate=evaluate).run(50)
    with pytest.raises(SystemExit) as during_training:
        Toy(root / "training", *chain, sync_every=4).run(50, after_step=after_step)
    return during_evaluation.value.code, during_training.value.code, len(batches)


def test_a_signal_to_one_rank_saves_one_step_on_all_and_scores_no_part(tmp_path):
    assert run_ranks(signal_rank_one, 2, tmp_path) == [(143, 143, 3)] * 2
    state = ft.read_state(tmp_path / "evaluating")
    assert (state.step, state.evaluations, ft.read_state(tmp_path / "training").step) == (7, 0, 4)


@attrs.frozen
class Upload:
    pass


def shared_failures(root):
    def peeks_at_the_rank(state, event):
        return state.with_slot("mine", dist.get_rank()), ()

    with pytest.raises(RankError, match=r"state.slots\['mine'\]: rank 0 has 0, and rank 1 has 1"):
        Toy(root / "a", peeks_at_the_rank, policies.keep_latest(EACH)).run(1)

    handlers = {Upload: ft.on_main_rank(lambda effect, state: 1 / 0)}
    with pytest.raises((ZeroDivisionError, RankError), match="division by zero"):
        Toy(root / "b", policies.request(EACH, Upload()), handlers=handlers).run(1)

    with Toy(root / "c").runner, pytest.raises(RunFolderError, match="in use"):
        Toy(root / "c").run(1)

    publish = Catalog.publish
    Catalog.publish = lambda self, new, way: (
        publish(self, new, way) if new.state.step < 4 else 1 / 0
    )
    for background in (False, True):
        toy = Toy(
            root / str(background), policies.keep_latest(ft.every(steps=2)), background=background
        )
        with pytest.raises(CheckpointError, match=r"step-00000004.*division by zero"):
            toy.run(100)


def test_a_failure_of_shared_work_raises_on_every_rank(tmp_path):
    run_ranks(shared_failures, 2, tmp_path)
    assert [steps_on_disk(tmp_path / name) for name in ("a", "False", "True")] == [[], [2], [2]]


def fail_on_rank_one(folder):
    def after_step(state):
        if dist.get_rank() == 1 and state.step == 3:
            Channel.combine = dist.all_reduce = dist.barrier = None  # any use would be noticed
            raise KeyError("only here")

    Toy(folder, policies.save_on_error(KeyError)).run(10**9, after_step=after_step)


def test_an_exception_on_one_rank_ends_all_without_a_collective(tmp_path):
    with pytest.raises(AssertionError) as failures:
        Processes(fail_on_rank_one, 2, tmp_path).results(timeout=45)  # gloo would wait for 60 s
    assert "hung" not in str(failures.value)
    assert str(failures.value).strip().endswith("KeyError: 'only here'")
    assert job.kept(tmp_path) == ["step-00000003-failed-rank-1"]


def use_a_subgroup(root):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    chain = policies.evaluate(EACH), policies.keep_top_k(LOW)
    toy = Toy(root, *chain, scores=[dist.get_rank()], group=group, background=True)
    return toy.run(1).best["score"].value, toy.runner.is_main


def test_a_process_group_can_be_passed_in(tmp_path):
    assert run_ranks(use_a_subgroup, 3, tmp_path) == [None, (1.5, True), (1.5, False)]


def take_turns():
    def work():
        started = time.time()
        time.sleep(0.05)
        return started, time.time(), bytes(100_000 * dist.get_rank())

    return Ranks.of().on_each(work, at_once=1)


def test_ranks_can_take_turns_and_exchange_large_values():
    (first, second), seen_by_second = run_ranks(take_turns, 2)
    assert first[1] <= second[0]
    assert ([first, second], len(second[2])) == (seen_by_second, 100_000)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.child = nn.Linear(1, 1), nn.BatchNorm1d(1)


def save_wrapped(folder):
    parent = Parent()
    parent.child = torch.compile(parent.child)
    objects = {"model": DistributedDataParallel(parent)}
    Toy(folder, policies.keep_latest(EACH), objects=objects).run(1, finish=False)
    return Toy(folder, objects=objects).run(0).step


def test_a_wrapped_model_loads_strictly_into_the_plain_one(tmp_path):
    assert run_ranks(save_wrapped, 2, tmp_path) == [1, 1]
    weights = load_file(tmp_path / "checkpoints/step-00000001/model.safetensors")
    assert str(Parent().load_state_dict(weights, strict=True)) == "<All keys matched successfully>"


class Cursor(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)


def resume_own_state(folder):
    def objects(value):
        rank = dist.get_rank()
        model, stage = nn.BatchNorm1d(1), nn.Linear(1 + rank, 1)
        model.running_mean.fill_(value)
        nn.init.constant_(stage.weight, value)
        return {
            "model": model,
            "stage": stage,
            "cursor": Cursor(at=value, seen=torch.tensor(value)),
        }

    Toy(folder, policies.keep_latest(EACH), objects=objects(100 + dist.get_rank())).run(1)
    Toy(folder, objects=(resumed := objects(0))).run(0)
    model, stage, cursor = resumed.values()
    return model.running_mean.item(), stage.weight.tolist(), cursor["at"], cursor["seen"].item()


def test_what_differs_between_ranks_resumes_as_each_ranks_own(tmp_path):
    expected = [(100, [[100]], 100, 100), (101, [[101, 101]], 101, 101)]
    assert run_ranks(resume_own_state, 2, tmp_path) == expected
    others, alone = ["objects.model", "objects.stage"], Cursor()
    with pytest.raises(ft.errors.ProgramChanged, match=r"objects.cursor +differed between 2 ranks"):
        Toy(tmp_path, objects={"cursor": alone}, accept=others).run(0)
    assert alone == {}
    Toy(tmp_path, objects={"cursor": alone}, accept=[*others, "objects.cursor"]).run(0)
    assert alone["at"] == 100


def resume_on_more_ranks(root):
    Toy(root / "alike", objects={"cursor": (alike := Cursor(at=0))}).run(0)
    with pytest.raises(ft.errors.ProgramChanged, match="is built differently on 2 ranks"):
        Toy(root / "own", objects={"cursor": Cursor(at=dist.get_rank())}).run(0)
    return alike["at"]


def test_what_each_rank_builds_for_itself_does_not_get_one_processs_state(tmp_path):
    for name in ("alike", "own"):
        Toy(tmp_path / name, policies.keep_latest(EACH), objects={"cursor": Cursor(at=7)}).run(1)
    assert run_ranks(resume_on_more_ranks, 2, tmp_path) == [7, 7]


def save_to_own_folders(root):
    from torch.distributed.fsdp import fully_shard

    def run(**options):
        objects = {"model": fully_shard(nn.Linear(2, 2))}
        Toy(
            root / str(dist.get_rank()), policies.keep_latest(EACH), objects=objects, **options
        ).run(1)

    with pytest.raises(ft.errors.ConfigError, match="not all ranks see"):
        run()
    with pytest.raises(CheckpointError, match="shared file"):
        run(accept="*")


def test_shards_that_the_main_rank_cannot_see_are_not_published(tmp_path):
    run_ranks(save_to_own_folders, 2, tmp_path)
    assert job.kept(tmp_path / "0") == []


def signal_during_slow_steps(folder):
    def after_step(state):
        time.sleep(0.02)
        if dist.get_rank() == 1 and state.step == 2:
            signal.raise_signal(signal.SIGTERM)

    sync._SIGNAL_SECONDS = 1e-4
    return Toy(folder, on_signal="continue").run(50, after_step=after_step).step


def test_slow_steps_do_not_wait_for_the_window_to_heed_a_signal(tmp_path):
    assert run_ranks(signal_during_slow_steps, 2, tmp_path) == [3, 3]
