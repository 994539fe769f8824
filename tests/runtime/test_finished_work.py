"""Finished work is saved when something fails, and ruined work ends the run."""

import math

import attrs
import pytest
import torch
import torch.distributed as dist
from torch import nn

import functrain as ft
from functrain import history, policies
from functrain.errors import MonitorError
from tests.job import kept
from tests.ranks import run_ranks
from tests.toy import Toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RARELY = policies.keep_latest(ft.every(steps=100))
THIRD = ft.every(steps=3)
SCORE = ft.Monitor("score", mode="min")


@attrs.frozen
class Upload:
    pass


def fail(*arguments):
    raise OSError("no network")


def test_a_failed_evaluation_is_made_up_for_on_the_resume(tmp_path):
    chain = RARELY, policies.evaluate(THIRD), policies.keep_top_k(SCORE)
    with pytest.raises(OSError, match="no network"):
        Toy(tmp_path, *chain, evaluate=fail).run(5)
    toy = Toy(tmp_path, *chain, scores=[1, 2])
    state = toy.run(1)
    assert (toy.weight, state.best["score"].step) == (4, 3)
    assert history.replay(ft.chain(*chain), tmp_path).state == state


@pytest.mark.parametrize(
    ("monitor", "metric", "value"), [("score", "score", 7), ("scroe", "scroe", 1)]
)
def test_a_misspelling_may_be_put_right_on_either_side(tmp_path, monitor, metric, value):
    def chain(name):
        return RARELY, policies.evaluate(THIRD), policies.keep_top_k(ft.Monitor(name, mode="min"))

    with pytest.raises(MonitorError):
        Toy(tmp_path, *chain("scroe"), scores=[7]).run(5)
    best = Toy(tmp_path, *chain(monitor), scores=[1], metric=metric).run(0).best[monitor]
    assert (best.step, best.value) == (3, value)


def test_a_failed_handler_is_called_again_with_the_same_random_stream(tmp_path):
    def start(folder, steps, then=lambda: None):
        torch.manual_seed(0)
        handlers = {
            Upload: lambda effect, state: (
                calls.append((state.step, torch.rand(()).item())),
                then(),
            )
        }
        Toy(tmp_path / folder, RARELY, policies.request(THIRD, Upload()), handlers=handlers).run(
            steps
        )

    calls = []
    start("whole", 6)
    with pytest.raises(OSError, match="no network"):
        start("cut", 6, fail)
    start("cut", 3)
    assert calls[3:] == calls[:2]


def test_a_failed_stage_is_entered_again(tmp_path):
    stages, entered = policies.stages({name: policies.stop_after(steps=2) for name in "ab"}), []
    with pytest.raises(OSError, match="no network"):
        Toy(
            tmp_path,
            RARELY,
            stages,
            handlers={ft.EnterStage: lambda e, _: e.name == "b" and fail()},
        ).run(9)
    toy = Toy(
        tmp_path, RARELY, stages, handlers={ft.EnterStage: lambda e, _: entered.append(e.name)}
    )
    assert (toy.run(2).stopped.reason, toy.weight, entered) == ("finished", 4, ["a", "b"])


@pytest.mark.parametrize("culprit", ["evaluate", "handler"])
def test_weights_that_a_failure_left_changed_are_not_saved(tmp_path, culprit):
    def spoil(*arguments):
        nn.init.constant_(toy.model.weight, 99)
        fail()

    asks = policies.evaluate(THIRD) if culprit == "evaluate" else policies.request(THIRD, Upload())
    toy = Toy(tmp_path, RARELY, asks, evaluate=spoil, handlers={Upload: spoil})
    with pytest.raises(OSError, match="no network"):
        toy.run(5)
    assert kept(tmp_path) == []


def test_an_evaluation_that_fails_under_an_average_saves_the_live_weights(tmp_path):
    def evaluate():
        with average.applied():
            fail()

    model = nn.Linear(1, 1, bias=False)
    objects = {"model": model, "average": (average := ft.WeightAverage(model))}
    chain = RARELY, policies.average_weights(ft.every(steps=1)), policies.evaluate(THIRD)
    runner = ft.Runner(ft.chain(*chain), tmp_path, objects=objects, evaluate=evaluate, trackers=[])
    with pytest.raises(OSError, match="no network"), runner:
        ft.fit(
            runner,
            ft.Feed([1]),
            lambda _: nn.init.constant_(model.weight, runner.state.step) is None or None,
        )
    ft.load_weights(tmp_path, loaded := nn.Linear(1, 1, bias=False), "latest")
    assert loaded.weight.item() == 2


@pytest.mark.parametrize(("updates", "saved"), [(0, ["step-00000001-interrupted"]), (1, [])])
def test_leaving_the_block_saves_unless_an_update_was_not_reported(tmp_path, updates, saved):
    toy = Toy(tmp_path, RARELY)
    with toy.runner as runner:
        runner.step(runner.start())
        for _ in range(updates):
            toy.update()
    assert kept(tmp_path) == saved


def fail_on_ranks(folder):
    with pytest.raises(OSError, match="no network"):
        Toy(folder, RARELY, policies.evaluate(THIRD), evaluate=fail).run(5)
    dist.barrier()
    return kept(folder)


def test_ranks_that_all_fail_save_together(tmp_path):
    assert run_ranks(fail_on_ranks, 2, tmp_path) == [["step-00000003-interrupted"]] * 2


def ruined_at(step, folder, *chain, shows=True):
    toy = Toy(folder, *chain)

    def ruin(state):
        if state.step == step - 1:
            nn.init.constant_(toy.model.weight, math.nan)

    return toy, toy.run(9, losses=dict.fromkeys(range(step, 9 * shows), math.nan), after_step=ruin)


@pytest.mark.parametrize(("shows", "step"), [(True, 4), (False, 9)])
def test_ruined_weights_end_a_run_with_no_guard_and_that_replays(tmp_path, shows, step):
    _, state = ruined_at(4, tmp_path, shows=shows)
    assert (state.stopped.reason, state.step) == ("diverged", step)
    assert history.replay(ft.chain(), tmp_path).state == state


def test_recover_rolls_back_weights_that_are_found_ruined_at_a_save(tmp_path):
    toy, state = ruined_at(6, tmp_path, guard := policies.recover(THIRD), shows=False)
    assert (state.stopped, toy.weight) == (None, 6)
    assert history.replay(guard, tmp_path).state == state


@pytest.mark.parametrize(("pause", "stopped"), [(None, 100), (60, None)])
def test_updates_that_are_all_skipped_end_a_run_with_no_guard(tmp_path, pause, stopped):
    with Toy(tmp_path).runner as runner:
        state = runner.start()
        while not state.stopped and state.step < 150:
            state = runner.step(state, {"loss": math.nan, "skipped": float(state.step != pause)})
    assert (state.stopped and state.step) == stopped
