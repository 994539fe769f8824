import math

import pytest

import functrain as ft
from functrain import every, policies
from functrain.core import LogStatistics, StepObject, Trace
from functrain.errors import MetricError
from functrain.testing import simulate

PAIRS = policies.log_metrics(every(steps=2))


@pytest.mark.parametrize("sync_every", [1, 3, 50])
def test_each_window_is_averaged_and_the_end_logs_what_is_left(sync_every):
    policy = ft.chain(PAIRS, policies.stop_after(steps=5))
    run = simulate(policy, losses=[1, 3, 5, 7, 9], steps_per_epoch=99, sync_every=sync_every)
    assert run.logs == {"train/loss": {2: 2, 4: 6, 5: 9}}


def test_a_window_can_be_an_epoch():
    policy = policies.log_metrics(every(epochs=1), prefix="")
    assert simulate(policy, losses=[1, 2, 3, 5], steps_per_epoch=2).logs == {"loss": {2: 1.5, 4: 4}}


def test_a_metric_is_averaged_over_the_steps_that_have_it():
    logs = simulate(PAIRS, losses=[{"loss": 1, "extra": 8}, 1, 1, 1]).logs
    assert logs["train/extra"] == {2: 8}


def test_nan_is_logged_for_its_own_window_unless_the_update_was_skipped():
    skipped = {"loss": math.inf, "skipped": 1}
    curve = simulate(PAIRS, losses=[1, math.nan, 3, skipped]).logs["train/loss"]
    assert math.isnan(curve[2]) and curve[4] == 3


def test_an_interruption_does_not_cut_a_window_in_two():
    policy = ft.chain(PAIRS, policies.keep_latest(every(steps=9)))
    first = simulate(policy, losses=[1], events={1: ft.Interrupted()})
    assert (first.logs, simulate(policy, losses=[3], resume=first).logs) == (
        {},
        {"train/loss": {2: 2}},
    )


def test_an_evaluation_is_logged_under_its_own_names_unless_they_clash():
    assert simulate(PAIRS, [{"val": {"loss": 4}}]).logs == {"val/loss": {1: 4}}
    with pytest.raises(MetricError, match="'train/loss' would share a curve"):
        simulate(PAIRS, [{"train/loss": 4}])


def test_statistics_averages_and_own_effects_are_asked_for_on_their_triggers():
    policy = ft.chain(
        policies.log_statistics(every(steps=2), histograms=True),
        policies.average_weights(every(steps=1).after(steps=3), name="ema"),
        policies.request(every(epochs=1), "mine"),
    )
    effects = simulate(policy, steps=3, steps_per_epoch=3).effects
    assert effects == [LogStatistics("model", True), StepObject("ema"), "mine"]


def test_a_conditional_trace_shows_only_the_chosen_events():
    run = simulate(policies.when(every(epochs=2), policies.trace()), steps=3)
    assert run.effects == [Trace("step 2 epoch 2: EpochEnded()")]


def test_a_name_that_has_the_prefix_gets_it_once_unless_two_curves_would_merge():
    losses = [{"train/accuracy": 1, "loss": 2, "train/loss": 3}]
    logs = simulate(policies.log_metrics(ft.every(steps=1)), losses=losses).logs
    assert logs == {"train/accuracy": {1: 1}, "train/loss": {1: 2}, "train/train/loss": {1: 3}}
