import numpy as np
import pytest

import functrain as ft
from functrain import every, policies
from functrain.errors import CheckpointError, ConfigError, MetricError
from functrain.testing import simulate, simulation

LOSS = ft.Monitor("val/loss", mode="min")
TOP = policies.keep_top_k(LOSS)


def test_events_come_in_the_order_of_a_real_loop():
    policy = ft.chain(TOP, policies.stop_after(epochs=1))
    run = simulate(policy, [0.5], losses=[3, 2, 1], steps_per_epoch=2, seconds_per_step=4)
    assert run.events == [
        ft.RunStarted(),
        ft.StepEnded(4),
        ft.Measured(1, {"loss": 3}),
        ft.StepEnded(4),
        ft.Measured(2, {"loss": 2}),
        ft.EpochEnded(),
        ft.Evaluated({"val/loss": 0.5}),
        ft.RunEnded(),
    ]
    assert [state.step for state in run.states] == [0, 1, 1, 2, 2, 2, 2, 2]
    assert run.effects == [ft.Evaluate(), ft.Save()]
    assert "step=2" in repr(run) and "['step-00000002']" in repr(run)


def test_metrics_wait_for_a_sync_or_for_any_other_kind_of_event():
    run = simulate(ft.chain(), steps=3, steps_per_epoch=3, sync_every=2)
    assert "".join(type(event).__name__[0] for event in run.events) == "RSSMMSME"


def test_input_that_runs_out_breaks_the_run_off_without_an_end():
    run = simulate(ft.chain(TOP, policies.evaluate(every(steps=10))), np.array([2.0, 1.0]))
    assert (run.state.step, run.stopped) == (20, None) and ft.RunEnded() not in run.events


def test_a_policy_that_asks_for_its_own_evaluations_gets_no_others():
    def at_three(state, event):
        return state, [ft.Evaluate()] if every(steps=3)(state, event) else []

    assert simulate(at_three, [{"a": 1}], auto_evaluate=False).state.step == 3
    assert simulate(policies.request(every(steps=3), ft.Evaluate()), [{"a": 1}]).state.step == 3


def test_own_events_are_dispatched_after_their_step():
    run = simulate(ft.chain(), steps=2, steps_per_epoch=9, events={0: "first", 2: "last"})
    assert (run.events[1], run.events[-1]) == ("first", "last")


def test_a_failure_is_the_last_event_and_an_interruption_is_followed_by_the_end():
    assert simulate(ft.chain(), events={1: ft.Failed("x")}).events[-1] == ft.Failed("x")
    assert simulate(ft.chain(), events={1: ft.Interrupted()}).events[-1] == ft.RunEnded()


def test_a_resume_goes_back_to_the_newest_checkpoint_and_leaves_the_earlier_result_alone():
    policy = policies.keep_latest(every(steps=3))
    killed = simulate(policy, steps=5)
    assert simulate(policy, steps=3, resume=killed).checkpoint_steps == [6]
    assert simulate(policy, steps=3, resume=killed.state).state.step == 8
    assert killed.checkpoint_steps == [3]


def test_a_resume_from_a_state_has_the_checkpoints_that_it_names():
    policy = policies.keep_top_k(LOSS, k=2)
    assert simulate(policy, [9], resume=simulate(policy, [1, 5, 2]).state).checkpoint_steps == [
        1,
        3,
    ]


def test_the_rate_is_that_of_the_narrowest_schedule_for_the_first_group():
    wide, first, second = (
        policies.follow_schedule(lambda step, rate=rate: rate, group=group)
        for rate, group in ((1, None), (2, 0), (3, 1))
    )
    assert simulate(ft.chain(first, wide, second), steps=1).rates == [2]
    assert simulate(ft.chain(wide, second), steps=1).rates == [1]
    assert simulate(ft.chain(), steps=1).rates == [None]


def test_restoring_a_checkpoint_that_was_not_kept_is_an_error():
    forgetful = policies.request(every(steps=3), ft.Restore("step-00000001"))
    with pytest.raises(CheckpointError, match=r"'step-00000001'.*\['step-00000002'\]"):
        simulate(ft.chain(forgetful, policies.keep_latest(every(steps=1))), steps=3)


def test_a_run_that_never_stops_is_an_error(monkeypatch):
    monkeypatch.setattr(simulation, "_MOST_STEPS", 50)
    with pytest.raises(ConfigError, match="has not stopped after 50 steps"):
        simulate(ft.chain())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("simulate([TOP], [1])", "policy must be"),
        (
            "simulate(TOP, 0.5)",
            "a list of numbers or of dicts, or a function of the state, got 0.5",
        ),
        ("simulate(TOP, {'val/loss': [1]})", "a list of numbers or of dicts"),
        ("simulate(ft.chain(), [1])", "has no Monitor"),
        ("simulate(ft.chain(TOP, policies.keep_top_k(OTHER)), [1])", "watches b, val/loss"),
        ("simulate(TOP, [1], steps=2)", "no score is left"),
        ("simulate(TOP, losses=[1], steps=1)", "not both"),
        ("simulate(TOP, steps=1, events=[ft.Interrupted()])", "must map steps to events"),
        ("simulate(TOP, steps=1, steps_per_epoch=0)", "steps_per_epoch .* got 0"),
        ("simulate(TOP, steps=1, sync_every=5)", "would do nothing"),
        ("simulate(TOP, [1], resume='runs/a')", "got 'runs/a'"),
        ("simulate(TOP, [1], resume=simulate(TOP, steps=1))", "no checkpoint to resume from"),
    ],
)
def test_bad_input_is_refused_with_the_fix(call, message):
    with pytest.raises(ConfigError, match=message):
        eval(call, {**globals(), "OTHER": ft.Monitor("b", mode="max")})


def test_a_score_that_is_no_number_is_refused_by_name():
    with pytest.raises(MetricError, match="'val/loss' must be a number"):
        simulate(TOP, ["0.5"])
