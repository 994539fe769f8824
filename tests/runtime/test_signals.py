import os
import signal
import time

import pytest
from torch import nn
from torch.utils.data import DataLoader

import functrain as ft
from functrain import policies
from tests import job
from tests.ranks import CONTEXT
from tests.toy import Toy


def signal_at(step, *numbers):
    def after_step(runner, state):
        for number in numbers if state.step == step else ():
            signal.raise_signal(number)

    return after_step


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return job.run(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_finishes_the_step_saves_and_exits_non_zero(tmp_path, unbroken, number):
    earlier = signal.getsignal(number)
    with pytest.raises(SystemExit) as exit:
        job.run(tmp_path, after_step=signal_at(1, number), signals=[number])
    assert (exit.value.code, signal.getsignal(number)) == (128 + number, earlier)
    state = ft.read_state(tmp_path)
    assert (state.step, state.stopped.message) == (2, f"interrupted by {number.name}")
    assert job.run(tmp_path) == unbroken


def test_the_user_may_carry_on_or_run_an_action(tmp_path):
    carried_on = job.run(tmp_path, after_step=signal_at(1, signal.SIGTERM), on_signal="continue")
    seen = []
    job.run(tmp_path, after_step=signal_at(6, signal.SIGTERM), on_signal=seen.append)
    assert (carried_on["state"].step, [state.step for state in seen]) == (2, [6])


def test_a_second_ctrl_c_is_immediate(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        job.run(tmp_path, after_step=signal_at(1, signal.SIGINT, signal.SIGINT))
    assert job.kept(tmp_path) == []


def test_interruptions_at_one_step_never_overwrite_a_checkpoint(tmp_path):
    names = []
    for _ in range(3):
        with Toy(tmp_path, policies.keep_latest(ft.every(steps=9))).runner as runner:
            runner.finish(runner.dispatch(runner.start(), ft.Interrupted()))
        names += job.kept(tmp_path)
    assert [name.removeprefix("step-00000000-interrupted") for name in names] == ["", "-2", ""]


@pytest.mark.parametrize("own_loop", [False, True])
def test_an_evaluation_cut_short_is_not_scored_and_runs_on_resume(tmp_path, own_loop):
    seen = []

    def look(model, batch):
        seen.append(batch.item())
        if len(seen) == 2:
            signal.raise_signal(signal.SIGTERM)
        return {"score": batch}

    def evaluate():
        if not own_loop:
            return ft.mean_metrics(nn.Identity(), DataLoader(range(5)), look)
        for batch in DataLoader(range(5)):
            ft.interruption_point()
            look(None, batch)
        return {"score": 2}

    best = policies.keep_top_k(ft.Monitor("score", mode="max"))
    chain = policies.evaluate(ft.every(steps=2)), policies.keep_latest(ft.every(steps=9)), best
    state = Toy(tmp_path, *chain, evaluate=evaluate, on_signal="continue").run(5)
    assert (seen, state.step, state.evaluations) == ([0, 1], 2, 0)
    score = Toy(tmp_path, *chain, evaluate=evaluate).run(1, finish=False).best["score"]
    assert (score.value, score.step, score.checkpoint) == (2, 2, "step-00000002")


def _train_with_a_feed(folder, ready):
    def after_step(runner, state):
        if state.step == 1:
            ready.set()
            time.sleep(1)

    os.setpgrp()
    job.run(folder, steps=10_000, workers=2, after_step=after_step)


def _train_with_a_plain_loader(folder, ready):
    os.setpgrp()
    with Toy(folder, policies.keep_latest(ft.every(epochs=1))).runner as runner:
        state = runner.start()
        for _ in DataLoader(range(10_000), num_workers=2, multiprocessing_context="fork"):
            if state.step == 3:
                ready.set()
                time.sleep(1)
            if (state := runner.step(state)).stopped:
                break


@pytest.mark.parametrize("train", [_train_with_a_feed, _train_with_a_plain_loader])
def test_sigterm_to_the_whole_job_does_not_kill_the_loader_workers_first(tmp_path, train):
    ready = CONTEXT.Event()
    process = CONTEXT.Process(target=train, args=(tmp_path, ready))
    process.start()
    try:
        assert ready.wait(60)
        os.killpg(process.pid, signal.SIGTERM)
        process.join(60)
    finally:
        process.kill()
    assert process.exitcode == 128 + signal.SIGTERM
    assert ft.read_state(tmp_path).stopped.reason == "interrupted"


def _die_with_a_child(folder, child_id):
    with Toy(folder).runner:
        if (child := os.fork()) == 0:
            time.sleep(30)
            os._exit(0)
        child_id.value = child
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_lock_dies_with_its_owner_though_a_forked_worker_lives_on(tmp_path):
    child_id = CONTEXT.Value("i", 0)
    process = CONTEXT.Process(target=_die_with_a_child, args=(tmp_path, child_id))
    process.start()
    process.join(60)
    try:
        assert Toy(tmp_path).run(1).step == 1
    finally:
        if child_id.value:
            os.kill(child_id.value, signal.SIGKILL)


def test_a_script_that_has_imported_ipykernel_still_exits_with_the_signals_status(tmp_path):
    import ipykernel.kernelapp  # noqa: F401

    with pytest.raises(SystemExit, match="143"):
        job.run(tmp_path, after_step=signal_at(1, signal.SIGTERM))
