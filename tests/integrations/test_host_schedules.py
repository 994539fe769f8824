"""Evaluations that a host makes by itself come after their step's checkpoint, and still count."""

import contextlib
from pathlib import Path

import pytest

import functrain as ft
from functrain import history, policies
from tests.integrations.hosts import HOSTS, SCORE, CrashError, Job, join_as_a_launcher_would
from tests.ranks import run_ranks

POLICY = ft.chain(policies.restore_best(SCORE), policies.keep_latest(ft.every(steps=3)))
SCORES = {3: 0.75, 4: 1.0, 6: 0.5}
SCHEDULES = [
    ("lightning", {}),
    ("lightning", {"val_check_interval": 5, "check_val_every_n_epoch": None}),
    ("transformers", {"eval_strategy": "epoch"}),
    ("transformers", {"eval_strategy": "steps", "eval_steps": 3}),
]


def broken_and_resumed(name, options, folder, accident):
    with contextlib.suppress(CrashError):
        HOSTS[name](POLICY, folder, Job(SCORES, epochs=2, host_options=options, **accident))
    job = Job(SCORES, epochs=2, host_options=options)
    state = HOSTS[name](POLICY, folder, job)
    assert history.replay(POLICY, folder).state == state
    return state.evaluations, state.epoch, state.best[SCORE.name].step, int(job.model.updates)


@pytest.mark.parametrize("accident", [{"crash_after": 4}, {"signal_at": 3}, {"signal_at": 6}])
@pytest.mark.parametrize(("name", "options"), SCHEDULES)
def test_a_resume_loses_neither_that_score_nor_its_checkpoint(name, options, accident, tmp_path):
    assert broken_and_resumed(name, options, tmp_path, accident) == (2, 2, 3, 3)


def resume_each(folder):
    join_as_a_launcher_would()
    return [
        broken_and_resumed(name, options, Path(folder, name), {"signal_at": 3})
        for name, options in SCHEDULES[::2]
    ]


@pytest.mark.long
def test_two_ranks_make_up_for_the_evaluation_together(tmp_path):
    assert run_ranks(resume_each, 2, str(tmp_path), timeout=240) == [[(2, 2, 3, 3)] * 2] * 2


def test_eval_on_start_is_not_scored_so_a_restart_costs_no_patience(tmp_path):
    options = {"eval_strategy": "epoch", "eval_on_start": True}
    assert broken_and_resumed("transformers", options, tmp_path, {"signal_at": 4}) == (2, 2, 3, 3)
