import dataclasses
import datetime
import logging
import pickle
import random
import sys
import threading
import time

import attrs
import pytest

import functrain as ft
from functrain import every, policies
from functrain.core import ScheduleState
from functrain.errors import ConfigError
from functrain.testing import BrokenLaw, check_laws


def breach(policy, **arguments):
    with pytest.raises(BrokenLaw) as caught:
        check_laws(policy, **arguments)
    return caught.value


def kinds(broken):
    return [type(event).__name__ for event in broken.events]


def on(kind, react):
    """A policy that gives the state to `react` at each event of this kind."""
    return lambda state, event: (react(state) if isinstance(event, kind) else state, ())


class CountsInAnAttribute:
    def __init__(self):
        self.epochs = 0

    def __call__(self, state, event):
        self.epochs += isinstance(event, ft.EpochEnded)
        return state, [ft.Save()] if self.epochs == 2 and isinstance(event, ft.EpochEnded) else []


def counts_in_a_closure():
    evaluations = 0

    def policy(state, event):
        nonlocal evaluations
        evaluations += isinstance(event, ft.Evaluated)
        return state.stop("tired", "enough") if evaluations > 2 else state, ()

    return policy


def test_a_hidden_counter_in_an_attribute_is_caught_and_left_untouched():
    policy = CountsInAnAttribute()
    broken = breach(policy)
    assert (broken.law, kinds(broken)) == ("deterministic", ["RunStarted", "EpochEnded"])
    assert policy.epochs == 0


def test_a_hidden_counter_in_a_closure_is_caught_inside_a_chain():
    broken = breach(ft.chain(policies.stop_after(steps=50), counts_in_a_closure()))
    assert broken.law in ("deterministic", "resumes exactly")
    assert kinds(broken) in (
        ["RunStarted", "Evaluated", last] for last in ("RunEnded", "Evaluated")
    )


def test_a_hidden_counter_in_a_global_is_caught():
    scope = {"ft": ft, "seen": []}
    source = """
def policy(state, event):
    seen.append(event)
    return state, ["warn"] if len(seen) > 30 else []
"""
    exec(source, scope)
    assert breach(scope["policy"]).law in ("deterministic", "resumes exactly")


def test_a_best_score_kept_outside_the_state_is_caught():
    def policy(state, event, memory={"best": float("inf")}):  # noqa: B006
        if isinstance(event, ft.Evaluated):
            memory["best"] = min(memory["best"], event.metrics["val/loss"])
            return state, [ft.Log(state.step, {"best": memory["best"]})]
        return state, ()

    assert kinds(breach(policy)).count("Evaluated") == 2


@pytest.mark.parametrize(
    ("clock", "name"),
    [
        (time.time, "time.time"),
        (time.monotonic_ns, "time.monotonic_ns"),
        (lambda: datetime.datetime.now().timestamp(), "datetime.now"),
    ],
)
def test_a_clock_is_caught_even_when_its_deadline_is_far_away(clock, name):
    deadline = 2 * clock() + 1e12
    broken = breach(on(ft.StepEnded, lambda s: s.stop("late", "late") if clock() > deadline else s))
    assert (broken.law, kinds(broken)) == ("deterministic", ["RunStarted", "StepEnded"])
    assert f"reads the clock, with {name}()" in str(broken)
    assert sys.getprofile() is None


def test_chance_is_caught():
    broken = breach(on(ft.EpochEnded, lambda state: state.with_slot("luck", random.random())))
    assert (broken.law, kinds(broken)) == ("deterministic", ["RunStarted", "EpochEnded"])


def test_a_value_that_is_not_json_is_shown_with_the_shortest_sequence():
    broken = breach(on(ft.StepEnded, lambda s: s.with_slot("seen", {1}) if s.step == 2 else s))
    assert broken.law == "survives JSON" and "slot 'seen' is a set" in broken.finding
    assert kinds(broken) == ["RunStarted", "StepEnded", "Measured", "StepEnded"]
    assert "\n  1. RunStarted()\n  2. StepEnded(" in str(broken)
    assert str(pickle.loads(pickle.dumps(broken))) == str(broken)


@pytest.mark.parametrize(
    "change", [{"elapsed": 1j}, {"step": 0.5}, {"schedule": ScheduleState(value=(1,))}], ids=repr
)
def test_a_value_that_goes_round_the_slots_is_caught_too(change):
    broken = breach(on(ft.EpochEnded, lambda state: attrs.evolve(state, **change)))
    assert (broken.law, kinds(broken)) == ("survives JSON", ["RunStarted", "EpochEnded"])


@dataclasses.dataclass
class Inbox:
    letters: list


@pytest.mark.parametrize(
    "change",
    [
        lambda state, event: event.letters.clear(),
        lambda state, event: setattr(state, "step", 5),
        lambda state, event: state.slots.update(a=1),
        lambda state, event: vars(state).update(step=5),
    ],
)
def test_changing_an_input_is_caught(change):
    def policy(state, event):
        if isinstance(event, Inbox):
            change(state, event)
        return state, ()

    broken = breach(policy, events=[Inbox(["a"])])
    assert (broken.law, kinds(broken)) == ("changes no input", ["RunStarted", "Inbox"])


def test_memory_that_a_start_resets_does_not_resume_exactly():
    policy = ft.chain(
        on(ft.RunStarted, lambda state: state.with_slot("epochs", 0)),
        on(ft.EpochEnded, lambda state: state.with_slot("epochs", state.slot("epochs") + 1)),
    )
    broken = breach(policy)
    assert kinds(broken) == ["RunStarted", "EpochEnded", "RunStarted"]
    assert broken.finding == "before and after a restart it has slot 'epochs' = 1 and then 0"


def test_a_stop_that_a_restart_would_forget_does_not_resume_exactly():
    broken = breach(on(ft.StepEnded, lambda s: s.stop("done", "done") if s.step >= 100 else s))
    assert broken.law == "resumes exactly" and "state.stopped" in broken.finding
    assert kinds(broken) == ["RunStarted", *["StepEnded", "Measured"] * 100, "RunStarted"]
    assert "... 172 more" in str(broken)


def test_a_lawful_policy_may_log_seed_its_own_chance_and_use_effects_without_equality(caplog):
    class Notify:
        def __init__(self, value):
            self.value = value

    lock = threading.Lock()

    def policy(state, event):
        with lock:
            logging.getLogger(__name__).warning("step %d", state.step)
        return state, [Notify(random.Random(state.step).random()), Notify(float("nan"))]

    check_laws(policy, steps=4, runs=3)
    assert "step 4" in caplog.messages


def test_an_exception_of_the_policy_comes_with_the_events_and_a_hint():
    def policy(state, event):
        return state, [event.metrics["bleu"]] if isinstance(event, ft.Evaluated) else []

    with pytest.raises(KeyError, match=r"(?s)1\. RunStarted.*evaluation_metrics="):
        check_laws(policy)
    check_laws(policy, evaluation_metrics=["bleu"], steps=10)


def test_the_metrics_that_monitors_name_are_generated():
    saved = []
    top = policies.keep_top_k(ft.Monitor("bleu", mode="max"))
    spy = type(
        "Spy", (), {"__call__": lambda self, state, event: (saved.extend(state.best) or state, ())}
    )
    check_laws(ft.chain(policies.evaluate(every(steps=1)), top, spy()), steps=2)
    assert set(saved) == {"bleu"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"runs": 0}, "runs .* got 0"), ({"step_metrics": "loss"}, r"such as \['loss'\]")],
)
def test_a_check_that_would_test_nothing_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        check_laws(policies.trace(), **arguments)
