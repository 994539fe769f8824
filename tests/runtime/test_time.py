"""Deadlines, and the account of a run's time. The clocks move only as each test says."""

import math
import re
import time
from datetime import UTC, datetime, timedelta

import pytest
import torch.distributed as dist

import functrain as ft
from functrain import history, policies
from functrain.cli import main
from functrain.errors import ConfigError
from functrain.runtime import deadline, run, sync, timesheet, world
from tests.job import Crash, kept
from tests.ranks import run_ranks
from tests.toy import Toy

START = 4e9


class Clock:
    def __init__(self):
        self.now = START

    def time(self):
        return self.now

    def passing(self, seconds, result=None):
        def wait(*arguments):
            self.now += seconds
            return result

        return wait


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (deadline, timesheet):
        monkeypatch.setattr(module, "time", clock)
    for module in (run, sync, timesheet, world):
        monkeypatch.setattr(module, "perf_counter", lambda: clock.now - START)
    return clock


def until_the_deadline(folder, clock, *chain, left=1000, step=1, **options):
    toy = Toy(folder, *chain, export=clock.passing(40), deadline=clock.now + left, **options)
    with pytest.raises(SystemExit, match="143"):
        toy.run(9999, after_step=clock.passing(step))
    assert toy.runner.state.stopped.message == "interrupted by the deadline"
    assert ft.read_state(folder).step == toy.runner.state.step
    return clock.now - START


@pytest.mark.parametrize("period", [7, 50, 9999])
@pytest.mark.parametrize(("left", "step"), [(1000, 1), (1000, 30), (60, 1), (100, 1)])
def test_a_run_has_saved_by_its_deadline_and_wastes_little(tmp_path, clock, period, left, step):
    keep = policies.keep_latest(ft.every(steps=period))
    assert (
        left - 70 - 2 * step
        < until_the_deadline(tmp_path, clock, keep, left=left, step=step)
        < left
    )
    assert len(kept(tmp_path)) <= 2


def test_an_evaluation_that_would_not_fit_waits_for_the_resume(tmp_path, clock):
    chain = policies.evaluate(ft.every(steps=100)), policies.keep_latest(ft.every(steps=50))
    evaluate = clock.passing(400, {"score": 1})
    assert until_the_deadline(tmp_path, clock, *chain, evaluate=evaluate) < 1000
    state = Toy(tmp_path, *chain, evaluate=evaluate).run(0)
    assert (state.step, state.evaluations) == (200, 2)
    assert history.replay(ft.chain(*chain), tmp_path).state == state


def test_the_default_is_the_end_of_a_slurm_job_unless_that_is_past(tmp_path, clock, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", f"{START + 20:.0f}")
    options = {"on_signal": "continue", "signals": ()}
    assert Toy(tmp_path / "a", **options).run(99, after_step=clock.passing(1)).step == 14
    assert Toy(tmp_path / "b", deadline=math.inf).run(30, after_step=clock.passing(1)).step == 30
    assert Toy(tmp_path / "c").run(30, after_step=clock.passing(1)).step == 30


def test_a_deadline_may_be_a_datetime_and_not_a_duration(tmp_path, clock):
    toy = Toy(tmp_path, deadline=datetime.fromtimestamp(START + 20, UTC), on_signal="continue")
    assert toy.run(99, after_step=clock.passing(1)).step == 14
    with pytest.raises(ConfigError, match="It is a Unix time"):
        Toy(tmp_path, deadline=3600)
    with pytest.raises(ConfigError, match="is no instant"):
        Toy(tmp_path, deadline=timedelta(hours=1))


def test_an_evaluation_that_can_never_fit_is_refused_and_not_requeued_for_ever(tmp_path, clock):
    chain = policies.evaluate(ft.every(steps=5)), policies.keep_latest(ft.every(steps=50))

    def evaluate():
        for _ in range(2000):
            clock.passing(1)()
            ft.interruption_point()

    until_the_deadline(tmp_path, clock, *chain, evaluate=evaluate)
    with pytest.raises(ConfigError, match="step 5 has taken all of this start's time"):
        until_the_deadline(tmp_path, clock, *chain, evaluate=evaluate)
    state = Toy(tmp_path, *chain, evaluate=lambda: {"score": 1}).run(0)
    assert (state.step, state.evaluations) == (5, 1)


def with_a_slow_save(folder, seconds):
    dist.barrier()
    end = time.time() + 3.5 * seconds
    toy = Toy(
        folder,
        policies.keep_latest(ft.every(steps=10**9)),
        deadline=end,
        export=lambda *_: time.sleep(seconds),
    )
    with pytest.raises(SystemExit, match="143"):
        toy.run(10**9, after_step=lambda state: time.sleep(0.05))
    return end - time.time(), toy.runner.state.step


@pytest.mark.long
def test_two_ranks_whose_save_takes_40_seconds_have_saved_with_no_signal(tmp_path):
    (left, step), (_, other) = run_ranks(with_a_slow_save, 2, tmp_path, 40, timeout=300)
    assert left > 0 and ft.read_state(tmp_path).step == step == other


def test_every_second_is_accounted_for_across_a_crash(tmp_path, clock, capsys):
    def start(steps, crash=None):
        def after_step(state):
            if state.step == crash:
                raise Crash
            clock.now += 2

        chain = policies.evaluate(ft.every(steps=5)), policies.keep_latest(ft.every(steps=5))
        options = {"evaluate": clock.passing(3, {"score": 1}), "export": clock.passing(7)}
        Toy(tmp_path, *chain, **options).run(steps, after_step=after_step)

    with pytest.raises(Crash):
        start(10, crash=8)
    clock.now += 100
    start(5)
    spent = history.read(tmp_path).time
    assert sum(spent.values()) == clock.now - START
    assert (spent.steps, spent.evaluation, spent["repeated"], spent.down) == (18, 6, 6, 100)
    assert history.compare(tmp_path).runs[0].time == spent
    main(["show", str(tmp_path)])
    assert (
        "steps 18 s, evaluation 6 s, saving 21 s, repeated 6 s, down 100 s"
        in capsys.readouterr().out
    )


def test_the_steps_that_a_kill_left_after_the_last_note_count(tmp_path, clock):
    Toy(tmp_path).run(7, after_step=clock.passing(1))
    lines = (journal := tmp_path / "journal.jsonl").read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:-2]))
    assert history.read(tmp_path).time.steps == 6


def test_show_lists_rollbacks_skipped_updates_and_the_largest_spikes(tmp_path, capsys):
    losses = {20: 3.0, 21: 5.0, 40: 90.0}
    guard = policies.recover(ft.every(steps=10), window=30, threshold=50)
    with Toy(tmp_path, guard).runner as runner:
        state = runner.start()
        for step in range(1, 50):
            state = runner.step(state, {"loss": losses.get(step, 1.0), "skipped": step in (3, 4)})
    main(["show", str(tmp_path)])
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Rollbacks at step 40 to step-00000030" in rows
    assert "Skipped updates at step 3, 4" in rows
    assert re.search(
        r"spikes at step 40 \(loss 90, after 1.0\d*\), 20 \(loss 5, after 1\)", str(rows)
    )
