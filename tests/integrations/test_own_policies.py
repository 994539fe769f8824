"""Three built-ins, written again from public names alone, must act the same everywhere."""

import io
import re

import attrs
import pytest

import functrain as ft
from functrain import core, history, policies
from functrain.errors import MonitorError
from functrain.testing import check_laws, simulate
from functrain.trackers import ProgressBar
from tests.integrations.hosts import LOOPS, SCORE, Job
from tests.integrations.test_one_policy import POLICY, RATES, SCORES, check_outcome, comparable

SCORED = [ft.RunStarted, ft.Evaluated, core.TrialEvaluated]


def early_stop(monitor, patience):
    slot = ft.Slot(f"early_stop/{monitor.name}", core.Stall())

    def policy(state, event):
        state, score = core.observe(monitor, state, event)
        if score:
            state = slot.set(state, core.Patience(monitor).count(slot.get(state), score))
        if (bad := slot.get(state).bad) >= patience:
            state = state.stop("early_stop", f"{monitor.name} did not improve in {bad} evaluations")
        return state, ()

    return ft.declare(policy, ft.Declaration(events=SCORED, memory=[slot.name], monitors=[monitor]))


def keep_top_k(monitor, k):
    def policy(state, event):
        return core.hold_top_k(monitor, *core.observe(monitor, state, event), k=k)

    return ft.declare(policy, ft.Declaration(events=SCORED, monitors=[monitor]))


@attrs.frozen
class Plateau(core.Stall):
    cooldown: int = 0


def reduce_on_plateau(monitor, patience, factor):
    slot = ft.Slot(f"reduce_on_plateau/{monitor.name}", Plateau())

    def policy(state, event):
        state, score = core.observe(monitor, state, event)
        if not score:
            return state, ()
        stall = core.Patience(monitor).count(slot.get(state), score)
        if stall.bad < patience:
            return slot.set(state, stall), ()
        return core.scale_rate(slot.set(state, attrs.evolve(stall, bad=0)), factor)

    return ft.declare(policy, ft.Declaration(events=SCORED, memory=[slot.name], monitors=[monitor]))


def rising_rate(state, event):
    is_due = isinstance(event, ft.RunStarted | ft.StepEnded)
    return core.set_rate(state, (state.step + 1) / 64) if is_due else (state, ())


OWN = ft.chain(
    rising_rate,
    reduce_on_plateau(SCORE, patience=2, factor=0.5),
    policies.evaluate(ft.every(steps=2) | ft.every(epochs=1)),
    keep_top_k(SCORE, k=2),
    policies.keep_latest(ft.every(steps=5) | ft.every(epochs=1)),
    early_stop(SCORE, patience=4),
    policies.stop_on_nonfinite(),
    policies.restore_best(SCORE),
    policies.log_metrics(ft.every(steps=1)),
)


@pytest.mark.parametrize("name", LOOPS)
def test_they_act_the_same_in_the_runner_in_each_host_and_in_replay(name, tmp_path):
    job = Job(SCORES)
    state = LOOPS[name](OWN, tmp_path / "own", job)
    assert job.rates == RATES
    check_outcome(state, job, tmp_path / "own")
    built_in = LOOPS[name](POLICY, tmp_path / "built-in", Job(SCORES))
    assert comparable(state) == comparable(built_in)
    assert history.replay(OWN, tmp_path / "built-in").state == built_in


def test_they_act_the_same_in_a_simulation_and_obey_the_laws():
    own, built_in = (simulate(each, SCORES.values(), steps_per_epoch=3) for each in (OWN, POLICY))
    assert (own.history, own.checkpoints) == (built_in.history, built_in.checkpoints)
    check_laws(OWN, steps=20, runs=6)


def test_they_show_the_same_in_the_progress_bar(tmp_path):
    def halt(state, event):
        return state.stop("finished", "enough") if state.step >= 5 else state, ()

    limit = ft.declare(halt, ft.Declaration(limits={"steps": 5}))
    policy = ft.chain(policies.evaluate(ft.every(steps=2)), early_stop(SCORE, 9), limit)
    stream = io.StringIO()
    trackers = [ProgressBar(stream=stream, line_seconds=0)]
    LOOPS["custom"](policy, tmp_path, Job(SCORES, options={"trackers": trackers}))
    assert re.search(r"^step 5/5 .* best eval_score 0.75 ", stream.getvalue(), re.M)


def test_a_users_rate_is_lowered_by_the_built_ins_and_a_users_monitor_is_checked():
    plateau = policies.reduce_on_plateau(SCORE, patience=1, factor=0.5)
    assert simulate(ft.chain(rising_rate, plateau), [1, 0, 2]).rates == [1 / 64, 2 / 64, 1.5 / 64]
    recover = policies.recover(ft.every(steps=1), rate_factor=0.5)
    run = simulate(ft.chain(rising_rate, recover), losses=[1, float("nan"), 1])
    assert run.rates == [1 / 64, 2 / 64, 1.5 / 64]
    with pytest.raises(MonitorError, match="Did you mean"):
        simulate(ft.chain(policies.check_monitors(), keep_top_k(SCORE, 1)), [{"eval_scor": 1}])


@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_a_wrapped_evaluate_decides_in_a_host_as_a_bare_one_does(name, tmp_path):
    wrapped = policies.when(lambda state, event: True, policies.evaluate(ft.every(steps=4)))
    policy = ft.chain(wrapped, policies.stop_after(steps=8))
    assert LOOPS[name](policy, tmp_path, Job(SCORES)).evaluations == 2
