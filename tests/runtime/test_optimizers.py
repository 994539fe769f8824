import pytest
import torch
from torch import nn

import functrain as ft
from functrain import policies

EACH = ft.every(steps=1)


def optimizer(*rates, kind=torch.optim.SGD):
    return kind([{"params": [nn.Parameter(torch.zeros(1))], "lr": rate} for rate in rates])


def rates_of(*optimizers):
    return [float(group["lr"]) for each in optimizers for group in each.param_groups]


def run(folder, objects, *chain, steps=1, **options):
    with ft.Runner(ft.chain(*chain), folder, objects=objects, trackers=[], **options) as runner:
        state = runner.start()
        for _ in range(steps):
            state = runner.step(state)


def test_groups_and_optimizers_keep_their_ratio_through_a_rate_of_zero(tmp_path):
    first, second = optimizer(0.4, 0.1), optimizer(0.8)
    run(
        tmp_path,
        {"a": first, "b": second},
        policies.follow_schedule(lambda step: min(step, 2)),
        steps=2,
    )
    assert rates_of(first, second) == [2, 0.5, 4]


def test_ratios_come_from_the_program_and_never_from_the_checkpoint(tmp_path):
    save = policies.keep_latest(EACH)
    run(tmp_path, {"optimizer": optimizer(1, 2)}, save, policies.follow_schedule(lambda step: 0))
    changed = optimizer(1, 3)
    run(
        tmp_path, {"optimizer": changed}, save, policies.follow_schedule(lambda step: 5), accept="*"
    )
    assert rates_of(changed) == [5, 15]


@pytest.mark.parametrize("order", [1, -1])
def test_a_narrower_schedule_overrides_a_wider_one_in_any_order(tmp_path, order):
    first, second = optimizer(1, 1), optimizer(1, 2)
    chain = [
        policies.follow_schedule(lambda step: 3),
        policies.follow_schedule(lambda step: 5, optimizer="b"),
        policies.follow_schedule(lambda step: 7, optimizer="a", group=1),
    ]
    run(tmp_path, {"a": first, "b": second}, *chain[::order])
    assert rates_of(first, second) == [3, 7, 5, 10]


def test_other_settings_can_be_scheduled(tmp_path):
    adam = optimizer(1, 1, kind=torch.optim.AdamW)
    adam.param_groups[1]["weight_decay"] = 0.0
    chain = [
        policies.follow_schedule(lambda step: 0.5, setting="beta1"),
        policies.follow_schedule(lambda step: 0.25, setting="weight_decay"),
    ]
    run(tmp_path, {"optimizer": adam}, *chain)
    settings = [(group["betas"], group["weight_decay"]) for group in adam.param_groups]
    assert settings == [((0.5, 0.999), 0.25), ((0.5, 0.999), 0.0)]


def test_a_tensor_rate_is_set_in_place_also_after_a_resume(tmp_path):
    for expected in (1, 2):
        rate = torch.tensor(0.1)
        adam = torch.optim.Adam([nn.Parameter(torch.zeros(1))], lr=rate)
        run(
            tmp_path,
            {"optimizer": adam},
            policies.follow_schedule(float),
            policies.keep_latest(EACH),
        )
        assert adam.param_groups[0]["lr"] is rate
        assert rate == expected


@pytest.mark.parametrize(
    ("rates", "target", "message"),
    [
        ((1,), {"setting": "momentun"}, "Did you mean 'momentum'"),
        ((1,), {"optimizer": "optim"}, "Did you mean 'optimizer'"),
        ((1,), {"group": 1}, "group 1, which does not exist"),
        ((0, 1), {}, "has no ratio"),
    ],
)
def test_a_schedule_with_nothing_to_drive_says_so(tmp_path, rates, target, message):
    with pytest.raises(ft.FunctrainError, match=message):
        run(tmp_path, {"optimizer": optimizer(*rates)}, policies.follow_schedule(float, **target))


@pytest.mark.parametrize(
    "build",
    [
        lambda sgd: torch.optim.lr_scheduler.MultiStepLR(sgd, [2, 4]),
        lambda sgd: torch.optim.lr_scheduler.OneCycleLR(sgd, 1.0, total_steps=9),
        lambda sgd: torch.optim.lr_scheduler.SequentialLR(
            sgd,
            [
                torch.optim.lr_scheduler.LinearLR(sgd),
                torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5),
            ],
            [2],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_torch_scheduler_is_driven_and_resumed(tmp_path, build):
    reference = optimizer(1.0)
    scheduler = build(reference)
    for _ in range(6):
        scheduler.step()
    for _ in range(2):
        sgd = optimizer(1.0)
        objects = {"optimizer": sgd, "scheduler": build(sgd)}
        run(tmp_path, objects, policies.step_scheduler(EACH), policies.keep_latest(EACH), steps=3)
    assert rates_of(sgd) == rates_of(reference)


def test_torchs_plateau_scheduler_gets_the_monitored_score(tmp_path):
    sgd = optimizer(1.0)
    objects = {
        "optimizer": sgd,
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, patience=0),
    }
    policy = policies.step_scheduler(ft.Monitor("loss", mode="min"))
    with ft.Runner(policy, tmp_path, objects=objects, trackers=[]) as runner:
        state = runner.start()
        for loss in (2, 1, 3):
            state = runner.dispatch(state, ft.Evaluated({"loss": loss}))
    assert rates_of(sgd) == [0.1]


def test_a_changed_setting_is_refused_and_wins_once_it_is_accepted(tmp_path):
    run(tmp_path, {"optimizer": optimizer(0.1)}, policies.keep_latest(EACH))
    with pytest.raises(ft.errors.ProgramChanged, match=r"optimizer.lr   0.1 -> 0.5"):
        run(tmp_path, {"optimizer": optimizer(0.5)})
    run(tmp_path, {"optimizer": (changed := optimizer(0.5))}, accept=["optimizer.lr"])
    assert rates_of(changed) == [0.5]


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("options", [{}, {"group": 1}, {"setting": "momentum"}])
def test_a_setting_whose_schedule_is_dropped_goes_back_to_the_programs(tmp_path, options, rate):
    schedule = policies.follow_schedule(lambda step: 0.75, **options)
    run(tmp_path, {"optimizer": optimizer(0.1, 0.1)}, schedule, policies.keep_latest(EACH))
    with pytest.raises(ft.errors.ProgramChanged, match=r"schedule +is dropped: it gave .* = 0.75"):
        run(tmp_path, {"optimizer": optimizer(rate, rate)})
    run(
        tmp_path,
        {"optimizer": (built := optimizer(rate, rate))},
        accept=["schedule", "optimizer.lr"],
    )
    assert [(group["lr"], group["momentum"]) for group in built.param_groups] == [(rate, 0)] * 2


@pytest.mark.filterwarnings("error")
def test_rates_that_are_still_looked_after_bring_no_warning(tmp_path):
    schedule = policies.follow_schedule(lambda step: step + 2, optimizer="scheduled")
    policy = ft.chain(schedule, policies.keep_latest(EACH))
    for _ in range(2):
        objects = {name: optimizer(1.0) for name in ("scheduled", "by_torch", "by_hand")}
        objects["scheduler"] = torch.optim.lr_scheduler.ConstantLR(objects["by_torch"], 0.5)
        with ft.Runner(policy, tmp_path, objects=objects, trackers=[]) as runner:
            state = runner.start()
            objects["by_hand"].param_groups[0]["lr"] /= 2
            runner.step(state)
    assert rates_of(*list(objects.values())[:3]) == [4, 0.5, 0.25]
