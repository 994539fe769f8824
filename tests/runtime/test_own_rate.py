"""A loop with no torch optimizer, such as JAX's, reads its rate from the state."""

import numpy as np
import pytest
import torch

import functrain as ft
from functrain import errors, history, policies

HALVING = policies.follow_schedule(lambda step: 0.5**step)


class Parameters:
    def __init__(self):
        self.weight = np.zeros(1)

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, saved):
        self.weight = saved["weight"]


def descend(folder, steps):
    """The gradient is 1, and the score never improves."""
    policy = ft.chain(
        HALVING,
        policies.evaluate(ft.every(steps=1)),
        policies.reduce_on_plateau(ft.Monitor("loss", mode="min"), patience=2, factor=0.25),
        policies.keep_latest(ft.every(steps=1)),
        policies.stop_after(steps=steps),
    )
    model = Parameters()
    options = {"objects": {"model": model}, "evaluate": lambda: {"loss": 1.0}, "trackers": []}
    with ft.Runner(policy, folder, **options) as runner:
        state = runner.start()
        while not state.stopped:
            model.weight = model.weight - state.lr
            state = runner.step(state, {"loss": 1.0})
        runner.finish(state)
    return model.weight.item()


def test_a_loop_follows_a_schedule_and_a_plateau_through_the_state_across_a_resume(tmp_path):
    assert descend(tmp_path, 2) == -(1 + 1 / 2)
    assert descend(tmp_path, 4) == -(1 + 1 / 2 + 1 / 4 + 1 / 32)
    measured = [each for each in history.read(tmp_path).events() if isinstance(each, ft.Measured)]
    assert [each.lr for each in measured] == [1, 1 / 2, 1 / 4, 1 / 32]


def test_an_optimizer_that_was_left_out_is_refused_at_the_first_step(tmp_path):
    weight = torch.zeros(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], lr=3)
    with (
        pytest.raises(errors.EffectError, match=r"no optimizer, so this SGD would not follow"),
        ft.Runner(HALVING, tmp_path, trackers=[]) as runner,
    ):
        state = runner.start()
        optimizer.step()
        runner.step(state)
    optimizer.step()
    assert weight.item() == -6
