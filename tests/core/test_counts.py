"""Counts in the pure core: triggers, limits, schedules, logs, the state's JSON and the laws."""

import json
import pickle

import attrs
import numpy as np
import pytest

import functrain as ft
from functrain import Count, every, policies, schedules
from functrain.core import serialize
from functrain.errors import ConfigError, MetricError, StateError
from functrain.journal.format import event_line
from functrain.testing import BrokenLaw, check_laws, simulate

# The totals are 60, 100, 100, 350, 399, 410 and 500.
STEPS = [{"tokens": Count(n), "env": {"steps": Count(2)}} for n in (60, 40, 0, 250, 49, 11, 90)]


@pytest.mark.parametrize(
    ("trigger", "steps"),
    [
        (every(tokens=100), [2, 4, 6, 7]),
        (every(tokens=1), [1, 2, 4, 5, 6, 7]),
        (every(5, of="env/steps"), [3, 5]),
        (every(tokens=400) | every(steps=5), [5, 6]),
        (every(steps=1).after(tokens=400), [6, 7]),
        (every(tokens=100).until(tokens=400), [2, 4, 6]),
        (every(steps=1).until(tokens=100), [1, 2, 3]),
        (every(epochs=1).after(7, of="env/steps").until(tokens=400), [4]),
        (every(steps=2).unless(every(tokens=300)), [2, 6]),
    ],
    ids=repr,
)
def test_a_trigger_fires_once_on_the_first_step_that_reaches_a_multiple(trigger, steps):
    run = simulate(policies.request(trigger, "due"), losses=STEPS, steps_per_epoch=2)
    assert [state.step for _, state, effects in run.history if effects] == steps
    assert eval(repr(trigger)) == pickle.loads(pickle.dumps(trigger))


def test_a_policy_is_not_called_until_its_count_is_due():
    calls = []

    class Spy:
        declaration = ft.Declaration(events=(), triggers=[every(tokens=200)])

        def __call__(self, state, event):
            calls.append(state.step)
            return state, ()

    simulate(Spy(), losses=STEPS)
    assert calls == [4, 6]


def test_a_limit_stops_the_run_and_again_on_resume_until_it_is_raised():
    first = simulate(policies.stop_after(tokens=1e2), losses=STEPS)
    assert (first.state.step, first.stopped.message) == (2, "reached 100 tokens")
    assert simulate(policies.stop_after(tokens=100), losses=STEPS, resume=first.state).rates == []
    raised = policies.stop_after(7, of="env/steps", tokens=1000)
    assert simulate(raised, losses=STEPS, resume=first.state).state.step == 4
    assert ft.declaration_of(raised).limits == {"env/steps": 7, "tokens": 1000}


@pytest.mark.parametrize(
    ("by", "rates"),
    [("tokens", [0, 60, 100, 100]), ("epochs", [0, 0, 1, 1]), ("seconds", [0, 1, 2, 3])],
)
def test_a_schedule_is_given_what_came_before_the_update(by, rates):
    policy = policies.follow_schedule(float, by=by)
    assert simulate(policy, losses=STEPS[:4], steps_per_epoch=2).rates == rates


@pytest.mark.parametrize("sync_every", [1, 5])
def test_the_log_has_each_steps_own_total_however_late_its_metrics_come(sync_every):
    policy = policies.log_metrics(every(steps=2) | every(epochs=1))
    run = simulate(policy, losses=STEPS, steps_per_epoch=7, sync_every=sync_every)
    assert run.logs["counts/tokens"] == {2: 100, 4: 350, 6: 410, 7: 500}


def undeclared(policy):
    return lambda state, event: policy(state, event)


@pytest.mark.parametrize(
    "policy",
    [
        policies.stop_after(5, of="token"),
        policies.follow_schedule(float, by="token"),
        policies.keep_latest(every(5, of="token").after(steps=1000)),
        policies.when(every(5, of="token").after(steps=1000), policies.trace()),
        ft.declare(lambda state, event: (state, ()), ft.Declaration(counts=["token"])),
        undeclared(policies.keep_latest(every(5, of="token"))),
    ],
)
def test_a_unit_that_no_step_reports_fails_at_the_first_step(policy):
    with pytest.raises(MetricError, match=r"It has: env/steps, tokens\. Did you mean 'tokens'"):
        simulate(policy, losses=STEPS[:1])


def test_a_count_that_stands_still_after_a_resume_is_refused():
    resumed = ft.TrainState(step=3, counts={"tokens": 5})
    with pytest.raises(
        ft.errors.MetricError, match="'tokens', which has stood still for the 1000 steps"
    ):
        simulate(policies.stop_after(tokens=9), steps=1000, steps_per_epoch=999, resume=resumed)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("every(100)", "with its unit"),
        ("every(of='frames')", "with its unit"),
        ("every(1, of='tokens', tokens=2)", "each amount once"),
        ("every(1, of='frames', steps=2)", "takes one of"),
        ("every(tokens=0.5)", "got 0.5"),
        ("every(1, of='step')", "own unit is 'steps'"),
        ("policies.stop_after(0, of='frames')", "frames must be an integer of at least 1"),
        ("policies.follow_schedule(float, by=None)", "by must be a non-empty string"),
    ],
)
def test_a_bad_unit_or_amount_fails_when_it_is_built(code, message):
    with pytest.raises(ConfigError, match=message):
        eval(code)


@pytest.mark.parametrize("value", [-1, 0.5, float("nan"), "3", np.ones(2), None])
def test_a_count_is_one_whole_number(value):
    with pytest.raises(MetricError, match="the Count 'n' must be one whole number"):
        simulate(ft.chain(), losses=[{"n": Count(value)}])


def test_a_count_cannot_take_the_name_of_a_runs_own_unit():
    with pytest.raises(MetricError, match="counts steps itself"):
        simulate(ft.chain(), losses=[{"steps": Count(1)}])


def test_an_evaluation_cannot_hold_a_count():
    with pytest.raises(MetricError, match="only a step's metrics may hold"):
        ft.Evaluated({"n": Count(1)})


def test_what_uses_no_count_is_written_as_journals_have_it():
    assert event_line(ft.StepEnded(0.5)) == '{"event":"StepEnded","seconds":0.5}'


def test_a_state_of_format_1_has_no_counts_and_a_bad_count_is_refused():
    plain = json.loads(ft.to_json(ft.TrainState(step=3)))
    with pytest.raises(StateError, match="the count 'n'"):
        ft.from_json(json.dumps(plain | {"counts": {"n": 1.5}}))
    del plain["counts"]
    assert ft.from_json(json.dumps(plain | {"format": 1})) == ft.TrainState(step=3)


def test_a_field_that_the_format_does_not_require_is_written_only_if_it_is_used(monkeypatch):
    monkeypatch.setitem(serialize._REQUIRED, 2, serialize._REQUIRED[2] - {"held"})
    plain, holding = ft.TrainState(), ft.TrainState().hold("mine", "step-00000001")
    assert ["held" in ft.to_json(state) for state in (plain, holding)] == [False, True]
    assert [ft.from_json(ft.to_json(state)) for state in (plain, holding)] == [plain, holding]


def test_the_built_in_policies_obey_the_laws_when_they_go_by_counts():
    policy = ft.chain(
        policies.follow_schedule(schedules.linear(start=1, end=0, steps=10**9), by="tokens"),
        policies.log_metrics(every(tokens=10**8).until(50, of="frames")),
        policies.keep_latest(every(7, of="frames")),
        policies.stop_after(tokens=10**9),
    )
    check_laws(policy, steps=20, runs=6)


def test_the_law_check_reaches_a_large_count_and_supplies_those_it_is_told_of():
    @attrs.frozen
    class Forgetful:
        trigger: object

        def __call__(self, state, event):
            return state.stop("done", "enough") if self.trigger(state, event) else state, ()

    with pytest.raises(BrokenLaw, match="resumes exactly"):
        check_laws(Forgetful(every(tokens=10**14)), steps=20)
    hidden = undeclared(policies.stop_after(tokens=50))
    with pytest.raises(MetricError, match="Name a missing count in counts="):
        check_laws(hidden)
    check_laws(hidden, counts=["tokens"], steps=5, runs=2)
