import math
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain import history, policies, schedules
from functrain.errors import ConfigError, HistoryError

LOSS = ft.Monitor("val_loss", mode="min")


@pytest.fixture
def log(tmp_path):
    def write(*lines):
        (tmp_path / "log.csv").write_text("\n".join(lines) + "\n")
        return tmp_path / "log.csv"

    return write


def by_hand(scores, patience, min_delta, k):
    """Early stopping as a plain loop: the step of the stop, and the k best steps by then."""
    reference, bad, stop = math.inf, 0, None
    for step, score in enumerate(scores, 1):
        reference, bad = (score, 0) if score < reference - min_delta else (reference, bad + 1)
        if bad == patience:
            stop = step
            break
    ranked = sorted((score, step) for step, score in enumerate(scores[:stop], 1) if score == score)
    return stop, [step for _, step in ranked[:k]]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    scores=st.lists(
        st.sampled_from([0.0, 0.25, 0.5, 0.75, 1.0, math.nan]), min_size=1, max_size=12
    ),
    patiences=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    min_delta=st.sampled_from([0, 0.25]),
    k=st.integers(1, 3),
)
def test_replay_and_the_patience_table_agree_with_a_plain_loop(scores, patiences, min_delta, k):
    with tempfile.TemporaryDirectory() as folder:
        rows = (f"{step},{score}\n" for step, score in enumerate(scores, 1))
        Path(folder, "log.csv").write_text("step,val_loss\n" + "".join(rows))
        recording = history.read(folder)
    table = history.compare_patience(recording, LOSS, patiences, min_delta=min_delta, top_k=k)
    for patience in patiences:
        stopper = policies.early_stop(LOSS, patience=patience, min_delta=min_delta)
        alone = history.replay(ft.chain(stopper, policies.keep_top_k(LOSS, k=k)), recording)
        stop, top = by_hand(scores, patience, min_delta, k)
        for result in (table[patience], alone):
            assert result.stopped_step == stop
            assert [score.step for score in result.state.top_k.get("val_loss", ())] == top
            assert result.checkpoints == tuple(f"step-{step:08d}" for step in sorted(top))


def test_a_tie_keeps_the_earlier_step_when_higher_is_better(log):
    path = log("step,accuracy", "1,.5", "2,.7", "3,.5", "4,.7", "5,inf")
    result = history.compare_patience(path, ft.Monitor("accuracy", mode="max"), [None], top_k=3)
    assert [score.step for score in result[None].state.top_k["accuracy"]] == [2, 4, 1]


def test_a_table_becomes_the_events_that_a_run_would_have_had(log):
    path = log("epoch,step,loss,lr,val_loss", "0,1,3,0.1,", "0,2,,,0.5", "1,3,2,0.1,")
    assert list(history.read(path).events()) == [
        ft.RunStarted(),
        ft.StepEnded(),
        ft.Measured(1, {"loss": 3, "lr": 0.1}, 0.1),
        ft.StepEnded(),
        ft.EpochEnded(),
        ft.Evaluated({"val_loss": 0.5}),
        ft.StepEnded(),
        ft.Measured(3, {"loss": 2, "lr": 0.1}, 0.1),
        ft.EpochEnded(),
        ft.RunEnded(),
    ]


@pytest.mark.parametrize("epochs", [(0, 0, 1, 1, 2), (1, 1, 2, 2, 3), (0.5, 1, 1.5, 2, 2.5)])
def test_epochs_end_at_the_same_steps_however_they_are_numbered(log, epochs):
    path = log("step,epoch,loss", *(f"{10 * n},{epoch},1" for n, epoch in enumerate(epochs, 1)))
    assert history.replay(policies.stop_after(epochs=2), path).stopped_step == 40


def test_fractional_epochs_are_reported_as_the_file_numbers_them(log):
    path = log("epoch,val_loss", "0.1,2", "0.2,1", "0.3,3", "0.4,4")
    result = history.replay(policies.early_stop(LOSS, patience=1), path)
    assert (result.stopped_step, result.steps_saved) == (0.3, 0.1)


def test_steps_with_no_record_still_reach_the_policy(log):
    path = log("step,val_loss", "100,1", "200,2")
    result = history.replay(policies.keep_milestones(ft.every(steps=75)), path)
    assert result.checkpoints == ("step-00000075", "step-00000150")


def test_huge_step_numbers_are_jumped_over_and_that_is_said(log):
    path = log("step,epoch,val_loss", "1e12,0,1", "2e12,1e15,2", "3e12,2e15,0")
    result = history.replay(policies.early_stop(LOSS, patience=1), path)
    assert result.stopped_step == 2 * 10**12
    assert "jumps from one record to the next" in result.notes[0]


def test_a_stop_on_a_step_limit_still_gets_that_steps_evaluation(log):
    policy = ft.chain(
        policies.stop_after(steps=2),
        policies.evaluate(ft.every(epochs=1)),
        policies.keep_top_k(LOSS),
    )
    state = history.replay(policy, log("epoch,val_loss", "1,3", "2,2", "3,1")).state
    assert (state.step, state.best["val_loss"].value) == (2, 2)


def test_the_policys_monitor_marks_the_evaluations_under_any_spelling(log):
    path = log("Step,Perplexity,Test Loss", "1,5,", "2,4,", "3,,1")
    state = history.replay(policies.keep_top_k(ft.Monitor("perplexity", mode="min")), path).state
    assert (state.evaluations, state.best["perplexity"].step) == (2, 2)


def test_a_function_sees_evaluations_by_their_names_or_by_the_monitor_given(log):
    path = log("step,bleu,val_loss,interval", "1,5,,1", "2,4,1,1", "3,,,1")
    assert history.replay(ft.chain(), path).state.evaluations == 1
    assert history.replay(ft.chain(), path, monitor="bleu").state.evaluations == 2


def test_a_plateau_cut_is_reported_where_the_log_has_no_rate(log):
    policy = ft.chain(
        policies.follow_schedule(schedules.constant(value=0.1)),
        policies.reduce_on_plateau(LOSS, patience=1, factor=0.5),
    )
    changes = history.replay(policy, log("step,val_loss", "5,1", "10,2", "15,1")).changes
    assert changes == (history.Change(10, "rate", "it changes the rate from 0.1 to 0.05"),)


def test_a_rate_is_reported_only_if_it_is_not_the_logged_one(log):
    path = log("step,learning_rate,loss", "5,0.1,1", "10,0.1,1")
    same, other = (policies.follow_schedule(schedules.constant(value=x)) for x in (0.1, 0.2))
    assert history.replay(same, path).changes == ()
    assert [change.step for change in history.replay(other, path).changes] == [5]


class Unfreeze:
    pass


def test_other_requests_that_bear_on_training_are_reported(log):
    policy = ft.chain(
        policies.follow_schedule(schedules.constant(value=0.9), setting="momentum"),
        policies.step_scheduler(ft.every(steps=2)),
        policies.request(ft.every(steps=3), Unfreeze()),
        policies.restore_best(LOSS),
    )
    changes = history.replay(policy, log("step,val_loss", "9,1")).changes
    assert [(change.step, change.message) for change in changes] == [
        (0, "it sets momentum to 0.9"),
        (2, "it steps 'scheduler'"),
        (3, "it asks for Unfreeze"),
    ]


def test_a_policy_that_returns_no_transition_is_named(log):
    def forgetful(state, event):
        return state

    with pytest.raises(ConfigError, match="the policy forgetful returned"):
        history.replay(forgetful, log("step,val_loss", "9,1"))


def test_a_path_that_holds_no_single_log_is_refused(tmp_path):
    with pytest.raises(HistoryError, match="No such file"):
        history.read(tmp_path / "absent.csv")
    with pytest.raises(HistoryError, match=r"has no journal\.jsonl"):
        history.read(tmp_path)
    os.mkfifo(tmp_path / "a.csv")
    with pytest.raises(HistoryError, match="not a regular file"):
        history.read(tmp_path / "a.csv")
    (tmp_path / "b.csv").touch()
    with pytest.raises(HistoryError, match=r"2 logs, such as a\.csv, b\.csv"):
        history.read(tmp_path)
