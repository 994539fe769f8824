import pickle

import pytest

import functrain as ft
from functrain import every, policies
from functrain.errors import ConfigError
from functrain.testing import simulate


def fired(trigger, seconds=1.0):
    """The steps at which `trigger` fires in 12 steps, of 4 an epoch."""
    policy = policies.request(trigger, "due")
    run = simulate(policy, steps=12, steps_per_epoch=4, seconds_per_step=seconds)
    return [state.step for _, state, effects in run.history if effects]


@pytest.mark.parametrize(
    ("trigger", "steps"),
    [
        (every(steps=5), [5, 10]),
        (every(epochs=1), [4, 8, 12]),
        (every(epochs=2), [8]),
        (every(seconds=2.5), [3, 5, 8, 10]),
        (every(steps=5) | every(epochs=2), [5, 8, 10]),
        (every(steps=3).after(steps=6), [6, 9, 12]),
        (every(steps=2).after(epochs=2), [10, 12]),
        (every(epochs=1).after(epochs=2), [8, 12]),
        (every(steps=3).after(seconds=7), [9, 12]),
        (every(steps=3).until(steps=6), [3, 6]),
        (every(steps=2).until(epochs=1), [2, 4]),
        (every(epochs=1).until(epochs=2), [4, 8]),
        (every(steps=1).after(steps=3).until(seconds=5), [3, 4, 5]),
    ],
    ids=repr,
)
def test_a_trigger_fires_at_these_steps_and_prints_as_its_code(trigger, steps):
    assert fired(trigger) == steps
    assert eval(repr(trigger)) == trigger == pickle.loads(pickle.dumps(trigger))


def test_a_period_in_seconds_fires_once_despite_rounding_or_a_long_step():
    assert fired(every(seconds=0.3), seconds=0.1) == [3, 6, 9, 12]
    assert fired(every(seconds=1), seconds=10) == list(range(1, 13))


def test_a_plain_function_joins_from_either_side():
    def at_start(state, event):
        return isinstance(event, ft.RunStarted)

    assert fired(at_start | every(steps=7)) == fired(every(steps=7) | at_start) == [0, 7]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("every()", "takes one of"),
        ("every(steps=1, epochs=1)", "takes one of"),
        ("every(steps=0)", "at least 1, got 0"),
        ("every(epochs=0.5)", "got 0.5"),
        ("every(steps=True)", "got True"),
        ("every(seconds=float('inf'))", "got inf"),
        ("every(steps=1).after(steps=-1)", "got -1"),
        ("every(steps=1) | 5", "got 5"),
        ("every(steps=1) or every(epochs=1)", "not with `or`"),
    ],
)
def test_a_bad_trigger_fails_when_it_is_built(code, message):
    with pytest.raises(ConfigError, match=message):
        eval(code)
