from math import inf, nan

import pytest

import functrain as ft
from functrain import every, policies, schedules
from functrain.errors import MonitorError
from functrain.testing import simulate

OVERFLOW = {"loss": 1.0, "grad_norm": inf, "skipped": 1}


def rolled_back_to(run):
    return [int(name.split("-")[1]) for name in run.restores]


@pytest.mark.parametrize("sync_every", [1, 4, 50])
@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_a_nonfinite_loss_is_seen_before_a_save_however_late_metrics_arrive(value, sync_every):
    policy = ft.chain(policies.stop_on_nonfinite(), policies.keep_latest(every(steps=2)))
    run = simulate(policy, losses=[1, 1, value, 1, 1, 1], steps_per_epoch=99, sync_every=sync_every)
    assert run.stopped == ft.Stop("diverged", f"loss was {value} at step 3")
    assert run.checkpoint_steps == [2]


def test_a_nan_on_the_last_step_outweighs_finishing():
    policy = ft.chain(policies.stop_on_nonfinite(), policies.stop_after(steps=2))
    assert (
        simulate(policy, losses=[1, nan], steps_per_epoch=99, sync_every=9).stopped.reason
        == "diverged"
    )


def test_only_the_named_metrics_are_watched_and_they_must_exist():
    losses = [{"loss": 1, "ratio": nan}]
    assert simulate(policies.stop_on_nonfinite("loss"), losses=losses).stopped is None
    assert simulate(policies.stop_on_nonfinite(), losses=losses).stopped.reason == "diverged"
    with pytest.raises(MonitorError, match="Did you mean 'loss'"):
        simulate(policies.stop_on_nonfinite("los"), losses=losses)


def test_skipped_updates_are_let_through_until_too_many_come_in_a_row():
    losses = [OVERFLOW, OVERFLOW, 1, OVERFLOW, OVERFLOW, OVERFLOW, 1]
    run = simulate(policies.stop_on_nonfinite(max_skipped=2), losses=losses)
    assert run.stopped.message == "3 updates in a row skipped, up to step 6"


@pytest.mark.parametrize("fault", [nan, inf, 50, {"loss": 1, "grad_norm": nan}], ids=repr)
def test_a_fault_rolls_back_while_the_counters_go_on(fault):
    policy = policies.recover(every(steps=4), window=5)
    run = simulate(policy, losses=[1.0, 1.1] * 5 + [fault, 1.0])
    assert (rolled_back_to(run), run.state.step, run.stopped) == ([8], 12, None)
    assert run.logs["recover"][11].endswith("at step 11: rolled back to step-00000008")


def test_a_checkpoint_is_trusted_only_once_a_later_step_was_sound():
    run = simulate(policies.recover(every(steps=4)), losses=[1] * 8 + [nan])
    assert rolled_back_to(run) == [4]


@pytest.mark.parametrize(
    ("period", "sync_every", "good"), [(1, 1, 39), (1, 7, 39), (10, 10, 30), (10, 50, 30)]
)
def test_the_good_checkpoint_moves_on_when_metrics_arrive_only_at_saves(period, sync_every, good):
    policy = policies.recover(every(steps=period))
    run = simulate(policy, losses=[1] * 40 + [nan], steps_per_epoch=99, sync_every=sync_every)
    assert rolled_back_to(run) == [good]
    assert len(run.checkpoints) <= 3


def test_steps_that_a_rollback_undid_do_not_cause_another():
    run = simulate(
        policies.recover(every(steps=50)),
        losses=[1, nan, nan, nan, 1],
        steps_per_epoch=99,
        sync_every=4,
    )
    assert (rolled_back_to(run), run.stopped) == ([0], None)


def test_noise_a_drop_an_early_spike_and_a_skipped_overflow_are_no_faults():
    losses = [1, 9, 1] + [1.0, 1.2, 0.9] * 20 + [0.01, OVERFLOW, 1.3]
    assert simulate(policies.recover(every(steps=4), window=10), losses=losses).restores == []


def test_each_rollback_lowers_the_rate_and_too_many_in_a_row_give_up():
    policy = ft.chain(
        policies.follow_schedule(schedules.constant(value=1.0)),
        policies.recover(every(steps=50), max_tries=2, rate_factor=0.5),
    )
    run = simulate(policy, losses=[1, nan, 1, nan, nan, 1])
    assert run.rates == [1, 1, 0.5, 0.5, 0.25]
    assert run.stopped == ft.Stop("diverged", "loss was nan at step 5, after 2 rollbacks in a row")


def test_a_new_good_checkpoint_gives_the_tries_back():
    run = simulate(policies.recover(every(steps=2), max_tries=1), losses=[1, 1, 1, 1, 1, nan] * 3)
    assert (rolled_back_to(run), run.stopped) == ([4, 10, 16], None)
