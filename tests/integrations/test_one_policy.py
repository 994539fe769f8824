"""One policy object, one script of scores, and five loops that must agree."""

from pathlib import Path

import pytest
from attrs import evolve

import functrain as ft
from functrain import policies
from tests.integrations.hosts import (
    HOSTS,
    LOOPS,
    SCORE,
    CrashError,
    Job,
    join_as_a_launcher_would,
    long_unless,
    on_disk,
)
from tests.ranks import run_ranks

POLICY = ft.chain(
    policies.follow_schedule(lambda step: (step + 1) / 64),
    policies.reduce_on_plateau(SCORE, patience=2, factor=0.5),
    policies.evaluate(ft.every(steps=2) | ft.every(epochs=1)),
    policies.keep_top_k(SCORE, k=2),
    policies.keep_latest(ft.every(steps=5) | ft.every(epochs=1)),
    policies.early_stop(SCORE, patience=4),
    policies.stop_on_nonfinite(),
    policies.restore_best(SCORE),
    policies.log_metrics(ft.every(steps=1)),
)
SCORES = {2: 0.25, 3: 0.125, 4: 0.75, 6: 0.5, 8: 0.625, 9: 0.625, 10: 0.375, 12: 1.0}

# Worked by hand. The evaluations at 6 and 8 are the first two bad ones in a row, and halve the
# rate. The tie at 9 keeps step 8 in the table. The fourth bad one, at 10, stops the run.
RATES = [n / 64 for n in (1, 2, 3, 4, 5, 6, 7, 8, 4.5, 5)]
TABLE = [(0.75, 4, 1, "step-00000004"), (0.625, 8, 2, "step-00000008")]
STOP = ft.Stop("early_stop", "eval_score did not improve in 4 evaluations")


def check_outcome(state, job, folder):
    table = [(row.value, row.step, row.epoch, row.checkpoint) for row in state.top_k[SCORE.name]]
    assert table == TABLE
    assert state.stopped == STOP
    assert (state.step, state.epoch, state.batch, state.evaluations) == (10, 3, 1, 7)
    assert int(job.model.updates) == 4
    assert on_disk(folder) == ["step-00000004", "step-00000008", "step-00000010-2"]
    assert ft.read_state(folder) == state


def comparable(state):
    """Without the clock, and the metrics that a host adds to an evaluation."""

    def bare(score):
        return evolve(score, metrics={SCORE.name: score.metrics[SCORE.name]})

    best = {name: bare(score) for name, score in state.best.items()}
    top_k = {name: map(bare, table) for name, table in state.top_k.items()}
    return evolve(state, elapsed=0.0, best=best, top_k=top_k)


def test_all_five_loops_give_the_same_rates_table_and_stop(tmp_path):
    states = {}
    for name, loop in LOOPS.items():
        job = Job(SCORES)
        state = loop(POLICY, tmp_path / name, job)
        assert job.rates == RATES, name
        assert job.evaluated == [2, 3, 4, 6, 8, 9, 10], name
        assert job.recorder.curve("train/lr") == list(enumerate(RATES, 1)), name
        assert job.recorder.curve("train/loss") == [(n, n) for n in range(1, 11)], name
        check_outcome(state, job, tmp_path / name)
        states[name] = comparable(state)
    assert states == dict.fromkeys(LOOPS, states["custom"])


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("step", [long_unless(n in (3, 5, 8), n) for n in range(1, 10)])
def test_they_agree_after_a_signal_at_any_step(name, step, tmp_path):
    first, second = Job(SCORES, signal_at=step), Job(SCORES)
    assert LOOPS[name](POLICY, tmp_path, first).stopped.reason == "interrupted"
    state = LOOPS[name](POLICY, tmp_path, second)
    assert (first.rates, second.rates) == (RATES[:step], RATES[step:])
    check_outcome(state, second, tmp_path)


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize(
    ("step", "saved"), [(3, 3), (7, 6), *(long_unless(False, n, n) for n in (2, 5, 8, 9))]
)
def test_they_agree_after_a_crash(name, step, saved, tmp_path):
    with pytest.raises(CrashError):
        LOOPS[name](POLICY, tmp_path, Job(SCORES, crash_after=step))
    second = Job(SCORES)
    state = LOOPS[name](POLICY, tmp_path, second)
    assert second.rates == RATES[saved:]
    check_outcome(state, second, tmp_path)


@pytest.mark.parametrize(
    ("name", "limits"),
    [*((name, {}) for name in HOSTS), ("lightning", {"max_epochs": -1, "max_steps": 50})],
)
@pytest.mark.long
def test_they_agree_when_restarted_after_every_single_step(name, limits, tmp_path):
    rates = []
    for _ in RATES:
        job = Job(SCORES, signal_at=1, host_options=limits)
        HOSTS[name](POLICY, tmp_path, job)
        rates += job.rates
    last = Job(SCORES, host_options=limits)
    state = HOSTS[name](POLICY, tmp_path, last)
    assert (rates, last.rates) == (RATES, [])
    assert (state.stopped, state.epoch, int(last.model.updates)) == (STOP, 3, 4)
    assert [(row.value, row.step) for row in state.top_k[SCORE.name]] == [(0.75, 4), (0.625, 8)]


def on_each_rank(folder):
    """All five loops, unbroken and then with a signal to one rank and a resume."""
    join_as_a_launcher_would()
    outcomes = {}
    for name, loop in LOOPS.items():
        whole, first, second = (
            Job(SCORES),
            Job(SCORES, signal_at=5, options={"sync_every": 1}),
            Job(SCORES),
        )
        unbroken = loop(POLICY, Path(folder, name), whole)
        check_outcome(unbroken, whole, Path(folder, name))
        loop(POLICY, Path(folder, f"{name}-resumed"), first)
        resumed = loop(POLICY, Path(folder, f"{name}-resumed"), second)
        check_outcome(resumed, second, Path(folder, f"{name}-resumed"))
        outcomes[name] = {
            "rates": (whole.rates, first.rates, second.rates),
            "states": (comparable(unbroken), comparable(resumed)),
            "logged": whole.recorder.curve("train/lr"),
        }
    return outcomes


def test_they_agree_on_two_ranks_that_see_different_scores(tmp_path):
    main, other = run_ranks(on_each_rank, 2, str(tmp_path), timeout=240)
    expected = main["custom"]["states"][0]
    for name in LOOPS:
        for outcome in (main[name], other[name]):
            assert outcome["rates"] == (RATES, RATES[:5], RATES[5:]), name
            assert outcome["states"] == (expected, expected), name
        assert (main[name]["logged"], other[name]["logged"]) == (list(enumerate(RATES, 1)), [])
