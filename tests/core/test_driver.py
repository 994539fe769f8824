import math
from collections import deque

import pytest

import functrain as ft
from functrain import every, policies
from functrain.core.driver import Driver
from functrain.errors import EffectError

LOSS = ft.Monitor("val", mode="min")
EACH = every(steps=1)


class Diary:
    """A world with one step's loss waiting, which notes what is done to it."""

    def __init__(self, loss=1.0, answer=None):
        self.waiting = [ft.Measured(1, {"loss": loss})]
        self.answer = answer or ft.Evaluated({"val": 0.5})
        self.done, self.saved = [], None
        self.ready, self.interruption, self.warnings = deque(), None, []
        self.warn = self.warnings.append

    def record(self, event, state, effects):
        self.done.append(type(event).__name__)

    def perform(self, effect, state):
        self.done.append(effect)

    def fetch(self):
        self.ready += self.waiting
        self.waiting = []

    def evaluate(self, request, state):
        return self.answer

    def diverged(self, state):
        return None

    def absorbs(self, error, cause, state):
        return False

    def can_restore(self, effect):
        return True

    def restore_best(self, monitor, state):
        self.done.append(ft.Restore(state.best[monitor].checkpoint, weights_only=True))

    def save(self, state, name, kind):
        self.done.append((name, kind))
        self.saved = state

    def remove(self, keep):
        self.done.append(set(keep))


def settle(policy, state, event, world):
    driver = Driver(policy, state, world)
    driver.settle(event)
    return driver.state


def step(world, *members):
    return settle(ft.chain(*members), ft.TrainState(), ft.StepEnded(), world)


def test_metrics_come_first_then_the_evaluation_then_one_save_of_the_settled_state():
    world = Diary()
    top = policies.keep_top_k(LOSS, weights_only=True)
    state = step(world, policies.keep_latest(EACH), top, policies.evaluate(EACH))
    assert world.done == ["StepEnded", "Measured", "Evaluated", ("step-00000001", "resumable")]
    assert world.saved == state and state.top_k["val"][0].checkpoint == "step-00000001"


def test_a_step_that_asks_for_nothing_does_not_wait_for_its_metrics():
    world = Diary()
    step(world, policies.stop_on_nonfinite())
    assert world.done == ["StepEnded"]


def test_diverged_weights_are_not_evaluated_saved_or_named():
    world = Diary(loss=math.nan)
    members = policies.keep_latest(EACH), policies.evaluate(EACH), policies.stop_on_nonfinite()
    state = step(world, *members)
    assert world.done == ["StepEnded", "Measured"]
    assert (state.stopped.reason, state.checkpoints) == ("diverged", set())


def test_an_evaluation_that_was_cut_short_is_not_scored_and_is_asked_for_again():
    world = Diary(answer=ft.Interrupted("SIGTERM"))
    policy = ft.chain(policies.evaluate(EACH), policies.keep_latest(every(steps=9)))
    assert step(world, policy).evaluations == 0
    assert world.done[-1] == ("step-00000001-interrupted", "resumable")
    assert settle(policy, world.saved, ft.RunStarted(), Diary()).evaluations == 1


def test_the_end_evaluates_saves_restores_and_then_removes():
    world = Diary()
    policy = ft.chain(
        policies.remove_checkpoints(),
        policies.restore_best(LOSS),
        policies.evaluate(every(steps=9)),
    )
    settle(policy, ft.TrainState(step=1), ft.RunEnded(), world)
    assert world.done[2:] == [
        "Evaluated",
        ("step-00000001", "weights"),
        ft.Restore("step-00000001", weights_only=True),
        {"step-00000001"},
        "CheckpointsRemoved",
    ]


def test_holding_a_checkpoint_without_saving_it_is_an_error():
    with pytest.raises(EffectError, match="holds the checkpoint 'step-00000001'"):
        step(Diary(), lambda state, event: (state.hold("mine", [state.next_checkpoint]), ()))
