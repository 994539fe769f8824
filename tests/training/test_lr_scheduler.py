import copy
import io

import pytest
import torch
from torch.optim import lr_scheduler

import functrain as ft
from functrain import schedules
from functrain.errors import CheckpointError, ConfigError

RISE_AND_FALL = schedules.warmup_linear(peak=1.0, warmup_steps=2, total_steps=6)


def sgd(*rates):
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": rate} for rate in rates]
    return torch.optim.SGD(groups)


def applied(optimizer, scheduler, steps):
    """How far each group's weight moves in each update, under a gradient of 1."""
    moves = []
    for _ in range(steps):
        weights = [group["params"][0] for group in optimizer.param_groups]
        for weight in weights:
            weight.data, weight.grad = torch.zeros(1), torch.ones(1)
        optimizer.step()
        scheduler.step()
        moves.append([-weight.item() for weight in weights])
    return [list(group) for group in zip(*moves, strict=True)]


@pytest.mark.filterwarnings("error")
def test_the_first_update_uses_step_zero_and_other_groups_keep_their_ratio():
    optimizer = sgd(0.5, 0.125)
    scheduler = ft.as_lr_scheduler(lambda step: step + 1, optimizer)
    assert isinstance(scheduler, lr_scheduler.LRScheduler)
    assert applied(optimizer, scheduler, 3) == [[1, 2, 3], [0.25, 0.5, 0.75]]
    assert scheduler.get_last_lr() == [4, 1]


def test_each_group_can_have_its_own_warmup():
    optimizer = sgd(9.0, 9.0)
    steady = schedules.warmup_constant(peak=2.0, warmup_fraction=0.5, total_steps=8)
    scheduler = ft.as_lr_scheduler([RISE_AND_FALL, steady], optimizer)
    assert applied(optimizer, scheduler, 6) == [
        [0, 0.5, 1, 0.75, 0.5, 0.25],
        [0, 0.5, 1, 1.5, 2, 2],
    ]


def test_a_geometric_warmup_does_not_start_at_the_full_rate_or_climb_past_the_end():
    optimizer = sgd(1.0, 2.0)
    schedule = schedules.warmup_cosine(
        peak=1.0, start=1 / 16, end=0.25, warmup="geometric", warmup_steps=2, total_steps=4
    )
    first, second = applied(optimizer, ft.as_lr_scheduler(schedule, optimizer), 8)
    assert first == [0.0625, 0.25, 1, 0.625, 0.25, 0.25, 0.25, 0.25]
    assert second == [0.125, 0.5, 2, 1.25, 0.5, 0.5, 0.5, 0.5]


@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize("taken", [0, 1, 3, 6])
def test_a_resumed_scheduler_goes_on_exactly_whichever_is_built_first(taken, optimizer_first):
    optimizer = sgd(1.0, 0.5)
    scheduler = ft.as_lr_scheduler(RISE_AND_FALL, optimizer)
    applied(optimizer, scheduler, taken)
    file = io.BytesIO()
    torch.save([optimizer.state_dict(), scheduler.state_dict()], file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    optimizer = sgd(1.0, 0.5)
    if optimizer_first:
        optimizer.load_state_dict(saved[0])
    scheduler = ft.as_lr_scheduler(RISE_AND_FALL, optimizer)
    if not optimizer_first:
        optimizer.load_state_dict(saved[0])
    scheduler.load_state_dict(saved[1])

    expected = [0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0][taken:]
    assert scheduler.get_last_lr() == [expected[0], expected[0] / 2]
    assert applied(optimizer, scheduler, 8 - taken) == [expected, [rate / 2 for rate in expected]]


def test_a_changed_schedule_applies_from_the_first_update_after_a_resume():
    optimizer = sgd(1.0)
    old = ft.as_lr_scheduler(RISE_AND_FALL, optimizer)
    applied(optimizer, old, 3)
    saved = old.state_dict()
    new = ft.as_lr_scheduler(lambda step: 10 * step, optimizer)
    new.load_state_dict(saved)
    assert applied(optimizer, new, 2) == [[30, 40]]


@pytest.mark.parametrize("taken", range(7))
def test_it_resumes_as_a_phase_of_a_sequential_lr(taken):
    def build():
        optimizer = sgd(1.0)
        phases = [
            ft.as_lr_scheduler(RISE_AND_FALL, optimizer),
            lr_scheduler.ExponentialLR(optimizer, 0.5),
            ft.as_lr_scheduler(lambda step: 5 + step, optimizer),
        ]
        return optimizer, lr_scheduler.SequentialLR(optimizer, phases, [2, 5])

    old, new = build(), build()
    applied(*old, taken)
    for source, target in zip(old, new, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert applied(*new, 7 - taken) == [[0, 0.5, 1, 0.5, 0.25, 5, 6][taken:]]


def test_a_tensor_rate_is_changed_in_place():
    rate = torch.tensor(1.0)
    optimizer = sgd(rate)
    scheduler = ft.as_lr_scheduler(RISE_AND_FALL, optimizer)
    assert applied(optimizer, scheduler, 2) == [[0, 0.5]]
    scheduler.load_state_dict({"last_epoch": 3})
    assert optimizer.param_groups[0]["lr"] is rate and rate.item() == 0.75


def test_a_group_that_is_added_later_keeps_the_ratio_it_came_with():
    optimizer = sgd(2.0)
    scheduler = ft.as_lr_scheduler(RISE_AND_FALL, optimizer)
    applied(optimizer, scheduler, 1)
    optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)], "lr": 0.5})
    scheduler.step()
    assert scheduler.get_last_lr() == [1, 0.25]


def test_groups_that_all_have_a_rate_of_zero_share_the_value():
    assert ft.as_lr_scheduler(lambda step: 3, sgd(0.0, 0.0)).get_last_lr() == [3, 3]


@pytest.mark.parametrize(
    ("schedule", "optimizer", "message"),
    [
        (sgd(1.0), RISE_AND_FALL, "a schedule and then a torch optimizer"),
        (0.1, sgd(1.0), "schedule must be .* got 0.1"),
        ([RISE_AND_FALL], sgd(1.0, 1.0), "1 schedules for 2 parameter groups"),
        (RISE_AND_FALL, sgd(0.0, 1.0), "has no ratio to the first"),
        (lambda step: -1, sgd(1.0), "the rate at step 0 .* got -1.0"),
    ],
)
def test_bad_arguments_are_refused_at_once(schedule, optimizer, message):
    with pytest.raises(ConfigError, match=message):
        ft.as_lr_scheduler(schedule, optimizer)


def test_a_state_with_no_position_is_refused():
    with pytest.raises(CheckpointError, match="last_epoch"):
        ft.as_lr_scheduler(RISE_AND_FALL, sgd(1.0)).load_state_dict({"state": {}})
