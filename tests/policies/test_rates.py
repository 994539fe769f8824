import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain import every, policies, schedules
from functrain.core import StepObject
from functrain.errors import ConfigError
from functrain.testing import simulate

LOSS = ft.Monitor("val/loss", mode="min")
ONE = policies.follow_schedule(schedules.constant(value=1.0))


def plateau(**arguments):
    return policies.reduce_on_plateau(LOSS, **{"patience": 1, "factor": 0.5} | arguments)


def test_the_first_update_uses_step_zero_and_the_log_says_so():
    policy = ft.chain(
        policies.follow_schedule(lambda t: t + 1), policies.log_metrics(every(steps=1))
    )
    run = simulate(policy, steps=2)
    assert (run.rates, run.logs["train/lr"], run.state.lr) == ([1, 2], {1: 1, 2: 2}, 3)


@pytest.mark.parametrize("sync_every", [1, 3])
def test_a_linear_fall_over_four_updates(sync_every):
    policy = policies.follow_schedule(schedules.linear(start=1, end=0, steps=4))
    assert simulate(policy, steps=4, steps_per_epoch=99, sync_every=sync_every).rates == [
        1,
        0.75,
        0.5,
        0.25,
    ]


def test_a_new_schedule_applies_at_once_on_resume_and_keeps_the_scale():
    rest = ft.chain(plateau(), policies.keep_latest(every(epochs=1)))
    first = simulate(ft.chain(ONE, rest), [1, 2])
    policy = ft.chain(policies.follow_schedule(lambda step: 10 * step), rest)
    assert simulate(policy, [0], resume=first).rates == [10]


def test_a_plateau_scales_every_rate_but_no_other_setting():
    policy = ft.chain(
        ONE,
        policies.follow_schedule(lambda step: 4.0, group=1, optimizer="a:b"),
        policies.follow_schedule(lambda step: 0.9, setting="momentum"),
        plateau(),
    )
    run = simulate(policy, [1, 2, 0])
    halved = (ft.SetRate(0.5), ft.SetRate(2.0, "lr", 1, "a:b"))
    cuts = [effects for event, _, effects in run.history if isinstance(event, ft.Evaluated)]
    assert cuts == [(), halved, ()]
    steps = [effects for event, _, effects in run.history if isinstance(event, ft.StepEnded)]
    assert steps[-1] == (*halved, ft.SetRate(0.9, "momentum"))


def test_a_plateau_during_a_warmup_is_not_undone_by_the_next_step():
    warmup = policies.follow_schedule(schedules.warmup_constant(peak=8, warmup_steps=4))
    assert simulate(ft.chain(warmup, plateau()), [5, 5, 4, 3, 2, 1]).rates == [0, 2, 2, 3, 4, 4]


def test_a_floor_above_the_scheduled_rate_never_raises_it():
    assert simulate(ft.chain(ONE, plateau(floor=2)), [1, 1, 1]).rates == [1, 1, 1]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=25),
    st.integers(1, 3),
    st.integers(0, 3),
    st.sampled_from([0, 0.1]),
    st.sampled_from([0, 0.21, 1.5]),
    st.booleans(),
)
def test_a_plateau_matches_torch_with_one_more_patience(
    losses, patience, cooldown, floor, delta, relative
):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    mode = "rel" if relative else "abs"
    peer = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, "min", 0.5, patience - 1, delta / 2, mode, cooldown, floor, eps=0
    )
    expected = []
    for loss in losses:
        expected.append(optimizer.param_groups[0]["lr"])
        peer.step(loss)
    ours = plateau(
        patience=patience, cooldown=cooldown, floor=floor, min_delta=delta / 2, relative=relative
    )
    assert simulate(ft.chain(ONE, ours), losses).rates == expected


def test_a_plateau_without_a_schedule_says_what_to_add():
    with pytest.raises(ConfigError, match="Add follow_schedule"):
        simulate(plateau(patience=9), [1])


@pytest.mark.parametrize("value", [-1.0, float("nan"), float("inf")])
def test_a_rate_that_is_negative_or_not_finite_is_refused_with_its_step(value):
    with pytest.raises(ConfigError, match=f"gives lr = {value} at step 2"):
        simulate(policies.follow_schedule(lambda step: value if step == 2 else 1), steps=3)


def test_a_torch_scheduler_is_stepped_on_a_trigger_or_with_each_score():
    policy = ft.chain(
        policies.step_scheduler(every(steps=2)), policies.step_scheduler(LOSS, name="plateau")
    )
    asked = [effect for effect in simulate(policy, [3, 4]).effects if effect != ft.Evaluate()]
    assert asked == [StepObject("plateau", 3), StepObject("scheduler"), StepObject("plateau", 4)]
