from math import nan

import pytest

import functrain as ft
from functrain import every, policies
from functrain.errors import MonitorError
from functrain.testing import simulate

LOSS = ft.Monitor("val/loss", mode="min")
LATEST = policies.keep_latest(every(epochs=1))


def count(run, kind):
    return sum(isinstance(event, kind) for event in run.events)


def evaluated_at(run):
    return [state.step for event, state, _ in run.history if isinstance(event, ft.Evaluated)]


@pytest.mark.parametrize(
    ("losses", "arguments", "stops_at"),
    [
        ([1, 2, 2, 0], {"patience": 2}, 3),
        ([1, 1, 0], {"patience": 1}, 2),
        ([1, 2, 0.5, 2, 2, 0], {"patience": 2}, 5),
        ([nan, nan, 0], {"patience": 2}, 2),
        ([1, float("-inf"), 0], {"patience": 1}, 2),
        ([1, 2, 2, 0.5, 0.4], {"patience": 2, "grace_evaluations": 4}, None),
        ([1, 2, 2, 2, 2, 2], {"patience": 2, "grace_evaluations": 3}, 5),
        ([10, 9.5, 9, 0], {"patience": 2, "min_delta": 1}, 3),
        ([10, 9.4, 8.8, 8.2, 7.6], {"patience": 2, "min_delta": 1}, None),
        ([100, 95, 0], {"patience": 1, "min_delta": 0.1, "relative": True}, 2),
        ([-100, -105, -200], {"patience": 1, "min_delta": 0.1, "relative": True}, 2),
        ([100, 80, 60], {"patience": 1, "min_delta": 0.1, "relative": True}, None),
        ([3, 2, 1], {"target": 2}, 2),
    ],
)
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_early_stop_acts_on_this_evaluation(losses, arguments, stops_at, mode, sign):
    if "target" in arguments:
        arguments = {"target": sign * arguments["target"]}
    policy = policies.early_stop(ft.Monitor("score", mode=mode), **arguments)
    run = simulate(policy, [sign * loss for loss in losses])
    assert (run.state.evaluations if run.stopped else None) == stops_at


def test_min_delta_does_not_affect_the_best_score():
    run = simulate(policies.early_stop(LOSS, patience=2, min_delta=1), [10, 9.5, 9.25])
    assert run.state.best["val/loss"].value == 9.25
    assert run.stopped == ft.Stop("early_stop", "val/loss did not improve in 2 evaluations")


@pytest.mark.parametrize("order", [1, -1])
def test_patience_is_remembered_across_a_restart_in_either_order(order):
    policy = ft.chain(*[policies.early_stop(LOSS, patience=2), LATEST][::order])
    run = simulate(policy, [2, 0], resume=simulate(policy, [1, 2]))
    assert (run.state.evaluations, run.stopped.reason) == (3, "early_stop")


def test_three_epochs_with_a_restart_after_each_make_nine_updates():
    policy, runs = ft.chain(policies.stop_after(epochs=3), LATEST), [None]
    for _ in range(4):
        runs.append(simulate(policy, steps=3, steps_per_epoch=3, resume=runs[-1]))
    assert [count(run, ft.StepEnded) for run in runs[1:]] == [3, 3, 3, 0]
    assert [count(run, ft.EpochEnded) for run in runs[1:]] == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("stopper", "relaxed"),
    [
        (policies.stop_after(steps=3), policies.stop_after(steps=4)),
        (policies.stop_after(epochs=3), policies.stop_after(epochs=4)),
        (policies.stop_after(seconds=3), policies.stop_after(seconds=3.5)),
        (policies.early_stop(LOSS, patience=1), policies.early_stop(LOSS, patience=2)),
        (policies.early_stop(LOSS, target=2), policies.early_stop(LOSS, target=-1, patience=2)),
    ],
)
def test_a_finished_run_stays_finished_until_its_limit_is_raised(stopper, relaxed):
    rest = ft.chain(policies.keep_latest(every(steps=50)), policies.keep_top_k(LOSS))
    done = simulate(ft.chain(stopper, rest), [3, 2, 2, 2])
    again = simulate(ft.chain(stopper, rest), [2, 2], resume=done)
    assert (again.events, again.state) == ([ft.RunStarted(), ft.RunEnded()], done.state)
    assert again.checkpoints == done.checkpoints
    assert simulate(ft.chain(relaxed, rest), [2, 2, 2], resume=done).state.step == 4


def test_the_first_of_several_limits_stops_the_run():
    run = simulate(policies.stop_after(steps=9, epochs=2, seconds=50), steps_per_epoch=3)
    assert (run.state.step, run.stopped) == (6, ft.Stop("finished", "reached 2 epochs"))


@pytest.mark.parametrize(("limit", "steps"), [(7, [3, 6, 7]), (6, [3, 6])])
def test_the_end_is_evaluated_only_if_steps_followed_the_last_evaluation(limit, steps):
    policy = ft.chain(policies.evaluate(every(steps=3)), policies.stop_after(steps=limit))
    assert evaluated_at(simulate(policy, [{}] * 9)) == steps


def test_the_same_weights_are_not_scored_twice_when_a_step_and_an_epoch_end_together():
    policy = policies.evaluate(every(steps=2) | every(epochs=1))
    assert evaluated_at(simulate(policy, [{}] * 9, steps=6, steps_per_epoch=3)) == [2, 3, 4, 6]


def test_check_monitors_finds_a_wrong_name_before_the_first_step():
    policy = ft.chain(policies.check_monitors(), policies.early_stop(LOSS, patience=1))
    with pytest.raises(MonitorError, match="Did you mean 'val_loss'"):
        simulate(policy, [{"val_loss": 1}], steps=0)


def test_check_monitors_ranks_counts_and_logs_nothing():
    policy = ft.chain(
        policies.check_monitors(),
        policies.keep_top_k(LOSS),
        policies.early_stop(LOSS, target=5),
        policies.log_metrics(every(steps=1)),
    )
    run = simulate(policy, [1], steps=0)
    assert (run.state, run.effects) == (ft.TrainState(), [ft.Evaluate(trial=True)])
