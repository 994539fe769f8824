"""A small real run for the tests of replay and of the command. As a script, it can be killed."""

import os
import signal
import sys

import torch

import functrain as ft
from functrain import policies, schedules

LOSS = ft.Monitor("val/loss", mode="min")
# One score for each five steps.
SCORES = [0.9, 0.7, 0.5, 0.6, 0.65, 0.4, 0.45, 0.5, 0.55, 0.6, 0.6, 0.6]


def full_policy(*more, patience=3, steps=60):
    return ft.chain(
        policies.follow_schedule(schedules.linear(start=0.1, end=0.01, steps=60)),
        policies.evaluate(ft.every(steps=5)),
        policies.keep_top_k(LOSS, k=2),
        policies.keep_latest(ft.every(steps=4), n=2),
        policies.early_stop(LOSS, patience=patience),
        policies.reduce_on_plateau(LOSS, patience=2, factor=0.5),
        policies.recover(ft.every(steps=6), window=3),
        policies.stop_after(steps=steps),
        policies.restore_best(LOSS),
        policies.log_metrics(ft.every(steps=3)),
        *more,
    )


def train(policy, folder, *, spikes=(), after_step=None, on_evaluate=None, **options):
    """Train until the policy stops. The one weight counts the steps, and an epoch has seven."""
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = 0

    def evaluate():
        if on_evaluate:
            on_evaluate(step)
        return {"val": {"loss": SCORES[max(0, step - 1) // 5]}}

    # The loop goes by state.batch, and so finds its own place in an epoch.
    options = {"trackers": [], "on_signal": "continue", "accept": ["data"], **options}
    objects = {"model": model, "optimizer": optimizer}
    with ft.Runner(policy, folder, objects=objects, evaluate=evaluate, **options) as runner:
        # An evaluation that is owed runs inside start().
        step = ft.read_state(folder).step if _has_checkpoint(folder) else 0
        state = runner.start()
        step = state.step
        while not state.stopped:
            if state.batch == 7:
                state = runner.dispatch(state, ft.EpochEnded())
                continue
            step = state.step + 1
            model.weight.data.fill_(step)
            state = runner.step(state, {"loss": float("nan") if step in spikes else 1 / step})
            if after_step:
                state = after_step(runner, state) or state
        return runner.finish(state)


def _has_checkpoint(folder):
    try:
        ft.read_state(folder)
    except ft.FunctrainError:
        return False
    return True


if __name__ == "__main__":
    folder, last = sys.argv[1], int(sys.argv[2])

    def die(runner, state):
        if state.step == last:
            os.kill(os.getpid(), signal.SIGKILL)

    train(full_policy(), folder, spikes={14, 33}, after_step=die)
