import subprocess
import sys
from pathlib import Path

import pytest

import functrain as ft
from functrain import policies
from functrain.core import CheckpointsRemoved, ScheduleState
from functrain.errors import ConfigError
from functrain.testing import simulate

LOSS = ft.Monitor("loss", mode="min")


def says(word):
    return lambda state, event: (state, [(word, state.step)])


def test_the_counters_follow_the_events():
    state = ft.TrainState()
    step = ft.StepEnded(0.5)
    for event in (step, step, ft.EpochEnded(), ft.Evaluated({}), step, "something else"):
        state, _ = ft.reduce(ft.chain(), state, event)
    assert state == ft.TrainState(step=3, epoch=1, batch=1, evaluations=1, elapsed=1.5)


def test_nested_chains_advance_once_and_join_their_effects_in_order():
    policy = ft.chain(says("a"), ft.chain(says("b"), ft.chain(says("c"))))
    assert ft.reduce(policy, ft.TrainState(), ft.StepEnded())[1] == (("a", 1), ("b", 1), ("c", 1))


def test_a_start_clears_the_stop_and_the_rate_but_keeps_the_scale():
    old = ft.TrainState(schedule=ScheduleState(5, 0.1, 0.5)).stop("finished", "enough")
    state, _ = ft.reduce(ft.chain(), old, ft.RunStarted())
    assert (state.stopped, state.lr, state.schedule.scale) == (None, None, 0.5)


def test_an_interruption_and_a_failure_stop_the_run():
    for event, stop in (
        (ft.Interrupted("SIGTERM"), ft.Stop("interrupted", "interrupted by SIGTERM")),
        (ft.Failed("OSError: full"), ft.Stop("failed", "OSError: full")),
    ):
        state, _ = ft.reduce(ft.chain(), ft.TrainState(), event)
        assert state.stopped == stop and not state.healthy


def test_a_removed_checkpoint_leaves_every_table_but_the_best_score_stays():
    policy = ft.chain(policies.keep_top_k(LOSS, k=2), policies.keep_milestones(ft.every(epochs=1)))
    state, _ = ft.reduce(
        policy, simulate(policy, [1, 2]).state, CheckpointsRemoved(["step-00000001"])
    )
    assert state.checkpoints == {"step-00000002"}
    assert (state.best["loss"].value, state.best_saved("loss").value) == (1, 2)


@pytest.mark.parametrize(
    "result", [None, ft.TrainState(), (ft.TrainState(), ft.Save()), (None, ()), (1, 2, 3)]
)
def test_a_policy_that_returns_no_transition_is_named(result):
    def careless(state, event):
        return result

    with pytest.raises(ConfigError, match=r"the policy careless returned .* for StepEnded"):
        ft.reduce(careless, ft.TrainState(), ft.StepEnded())


def test_an_event_class_in_place_of_an_event_is_refused():
    with pytest.raises(ConfigError, match=r"write StepEnded\(\)"):
        ft.reduce(ft.chain(), ft.TrainState(), ft.StepEnded)


def test_a_list_in_place_of_a_policy_is_refused():
    with pytest.raises(ConfigError, match="each argument of chain"):
        ft.chain([policies.trace()])


@pytest.mark.parametrize(
    "rivals",
    [
        (policies.keep_top_k(LOSS, k=1), policies.keep_top_k(LOSS, k=2)),
        (policies.evaluate(ft.every(steps=1)), policies.evaluate(ft.every(epochs=1))),
        (policies.follow_schedule(abs), policies.follow_schedule(float)),
        (policies.stop_on_nonfinite(), policies.recover(ft.every(steps=5))),
    ],
)
def test_two_policies_with_one_memory_are_refused_even_in_nested_chains(rivals):
    with pytest.raises(ConfigError, match="both manage"):
        ft.chain(rivals[0], ft.chain(rivals[1]))


def test_the_pure_layers_work_without_importing_torch_or_numpy():
    code = """
import sys
import functrain as ft
from functrain import policies, schedules, testing
policy = policies.follow_schedule(schedules.constant(value=0.5))
testing.check_laws(policy, steps=2)
print(testing.simulate(policy, steps=1).rates, {"torch", "numpy"} & set(sys.modules))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root) == b"[0.5] set()\n"


def test_the_public_modules_are_attributes_of_the_package():
    code = "import functrain as ft; ft.policies, ft.schedules, ft.errors, ft.testing, ft.history"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
