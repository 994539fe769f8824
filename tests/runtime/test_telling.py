import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import functrain as ft
from functrain import chain, history
from functrain import policies as p
from functrain.errors import CommandError, ConfigError, RunFolderError
from functrain.journal.commands import Mailbox
from functrain.runtime import sync
from functrain.testing import simulate
from tests.ranks import Processes
from tests.toy import Toy, steps_on_disk

RATE = p.follow_schedule(lambda _: 1.0)


@pytest.fixture(autouse=True)
def listen_at_every_step(monkeypatch):
    monkeypatch.setattr(sync, "_LOOK_SECONDS", 0.0)


def telling(folder, commands):
    """Each is left after the step with its number, and so is found at the next."""

    def after_step(state):
        if state.step in commands:
            assert ft.tell(folder, *commands[state.step], wait=0) is None

    return after_step


def answers(folder):
    return [json.loads(each.read_text()) for each in sorted(folder.glob("commands/answers/*"))]


def test_commands_need_nothing_in_the_chain_and_replay_and_simulate_agree(tmp_path):
    commands = {1: ["save"], 3: ["scale-rate", 0.5], 5: ["evaluate"], 7: ["finish"]}
    toy = Toy(tmp_path, RATE, scores=[1.0])
    state = toy.run(20, after_step=telling(tmp_path, commands))
    assert (state.step, state.evaluations, toy.weight) == (8, 1, 4 + 4 * 0.5)
    assert answers(tmp_path) == [{"step": step} for step in (2, 4, 6, 8)]
    assert steps_on_disk(tmp_path) == [2, 8]
    assert history.replay(RATE, tmp_path).state == state
    events = {step + 1: ft.Told(*each) for step, each in commands.items()}
    simulated = simulate(RATE, [{"score": 1.0}], steps=20, events=events, auto_evaluate=False)
    assert (simulated.rates, simulated.state.held) == ([1.0] * 4 + [0.5] * 4, state.held)


def test_a_paused_run_goes_on_and_a_finished_one_does_not_but_its_fork_does(tmp_path):
    run = tmp_path / "run"

    def go(folder, commands):
        return Toy(folder, RATE, evaluate=None).run(5, after_step=telling(folder, commands))

    assert go(run, {1: ["pause"]}).stopped.reason == "interrupted"
    assert go(run, {3: ["finish"]}).step == 4
    assert go(run, {}).step == 4
    with pytest.raises(CommandError, match="ended at step 4"):
        ft.tell(run, "save")
    assert go(ft.fork(run, tmp_path / "fork"), {}).step == 9


def test_what_the_run_cannot_do_is_refused_and_it_goes_on(tmp_path):
    def after_step(state):
        telling(tmp_path, {1: ["scale-rate", 2], 2: ["evaluate"]})(state)
        if state.step == 3:
            junk = [
                b"\xff{",
                b"[1]",
                b'{"command": "rm"}',
                b'{"command": "scale-rate", "value": 1e999}',
                b" " * 9999,
            ]
            for number, content in enumerate(junk):
                (tmp_path / f"commands/9{number}.json").write_bytes(content)

    assert Toy(tmp_path, evaluate=None).run(6, after_step=after_step).step == 6
    refusals = [each["refused"] for each in answers(tmp_path)]
    assert len(refusals) == 7 and "no schedule sets" in refusals[0] and "evaluate=" in refusals[1]


@pytest.mark.parametrize(
    "command", [["stop"], ["save", 1], ["scale-rate"], ["scale-rate", 0], ["scale-rate", "os"]]
)
def test_a_bad_command_never_reaches_the_folder(tmp_path, command):
    with pytest.raises(ConfigError):
        ft.tell(tmp_path, *command)
    with pytest.raises(RunFolderError, match="no run has started"):
        ft.tell(tmp_path, "save")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("place", ["before the commit", "before the answer"])
def test_a_command_takes_effect_once_wherever_a_crash_falls(tmp_path, monkeypatch, place):
    def crash(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises((MemoryError, ft.FunctrainError)):
        options = {"export": crash} if place == "before the commit" else {}
        patch.setattr(Mailbox, "answer", crash)
        Toy(tmp_path, RATE, evaluate=None, **options).run(
            5, after_step=telling(tmp_path, {1: ["scale-rate", 0.5]})
        )
    with pytest.warns() if options else nullcontext():
        assert Toy(tmp_path, RATE, evaluate=None).run(5).lr == 0.5
    assert len(answers(tmp_path)) == 1 and not list(tmp_path.glob("commands/*.json"))


ENDLESS = chain(p.follow_schedule(lambda _: 0.01), p.stop_on_nonfinite())


def endless(folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    step = ft.train_step(model, lambda model, batch: model(batch).square().mean(), optimizer)
    objects = {"model": model, "optimizer": optimizer}
    with ft.Runner(ENDLESS, folder, objects=objects, trackers=[], background=True) as runner:
        state = runner.start()
        while not state.stopped:
            state = runner.step(state, step(torch.randn(4, 2)))
        return runner.finish(state), optimizer.param_groups[0]["lr"]


def test_two_ranks_save_halve_and_finish_once_each_across_a_kill(tmp_path):
    job = Processes(endless, 2, tmp_path)
    try:
        deadline = time.monotonic() + 120
        while not (tmp_path / ".outline.json").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        saved = ft.tell(tmp_path, "save", wait=120)
        assert history.compare(tmp_path).runs[0].status == "running"
        halved = ft.tell(tmp_path, "scale-rate", 0.5, wait=120)
    finally:
        job.kill()
    assert history.compare(tmp_path).runs[0].status == "killed"
    with ThreadPoolExecutor() as pool:
        finished = pool.submit(ft.tell, tmp_path, "finish", wait=120)
        (state, rate), other = Processes(endless, 2, tmp_path).results()
    assert (state, rate) == other and rate == 0.005
    assert saved < halved < finished.result() == state.step
    told = [each for each in history.read(tmp_path).events() if isinstance(each, ft.Told)]
    assert told == [ft.Told("save"), ft.Told("scale-rate", 0.5), ft.Told("finish")]
    assert steps_on_disk(tmp_path) == [saved, state.step]
    assert history.replay(ENDLESS, tmp_path).state == state


@pytest.mark.parametrize(("keep_best", "left"), [(True, [2, 5]), (False, [2])])
def test_a_told_save_outlasts_the_removal_of_checkpoints(tmp_path, keep_best, left):
    kept = p.keep_latest(ft.every(steps=1), n=3), p.remove_checkpoints(keep_best=keep_best)
    Toy(tmp_path, *kept, evaluate=None).run(5, after_step=telling(tmp_path, {1: ["save"]}))
    assert steps_on_disk(tmp_path) == left
