"""A simulated run responds to what its policy does."""

import pytest

import functrain as ft
from functrain import core, policies
from functrain.testing import simulate


def test_a_controller_can_be_tested_for_convergence():
    def hold_the_loss_at_four(state, event):
        if isinstance(event, ft.RunStarted):
            return core.set_rate(state, 1.0)
        if isinstance(event, ft.Measured):
            return core.set_rate(state, state.lr * (event.metrics["loss"] / 4) ** 0.5)
        return state, ()

    run = simulate(hold_the_loss_at_four, losses=lambda state: 1 / state.lr, steps=40)
    assert run.rates[:2] == [1, 0.5] and run.rates[-1] == pytest.approx(0.25)


def test_a_time_limit_can_be_tested_under_a_slowdown():
    run = simulate(
        policies.stop_after(seconds=20), seconds_per_step=lambda s: 1 if s.step < 10 else 5
    )
    assert run.state.step == 12


@pytest.mark.parametrize("name", [None, "val"])
def test_scores_may_follow_the_state(name):
    policy = ft.chain(
        policies.evaluate(ft.every(steps=2), name=name),
        policies.early_stop(ft.Monitor("val/loss", mode="min"), patience=2),
    )
    run = simulate(policy, lambda state: abs(state.step - 6))
    assert (run.state.best["val/loss"].step, run.state.step) == (6, 10)
