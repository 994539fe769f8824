import random
from math import nan

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import functrain as ft
from functrain.errors import ConfigError
from tests import job


def setup():
    torch.manual_seed(0), job.np.random.seed(0), random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 0.02}]
    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
    feed = ft.Feed(DataLoader(job.Noisy(256), batch_size=32, shuffle=True))
    step = ft.train_step(model, job.loss_fn, optimizer)
    step(feed.at(ft.TrainState()))
    return feed, step, {"model": model, "optimizer": optimizer}


def carry_on(feed, step, objects):
    gradients = [each.grad.tolist() for each in objects["model"].parameters()]
    losses = [step(feed.at(ft.TrainState(batch=at)))["loss"].item() for at in (1, 2, 3)]
    return gradients, losses, [repr(each.state_dict()) for each in objects.values()]


@pytest.mark.parametrize("fails", [False, True])
def test_training_after_a_sweep_equals_training_without_one(fails, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = carry_on(*setup())
    feed, step, objects = setup()

    def failing(batch):
        step(batch)
        objects["model"].eval()
        raise KeyboardInterrupt

    if fails:
        with pytest.raises(KeyboardInterrupt):
            ft.find_lr(feed, failing, objects, start=0.1)
    else:
        ft.find_lr(feed, step, objects)
    assert carry_on(feed, step, objects) == expected
    assert list(tmp_path.iterdir()) == []


def test_the_sweep_is_geometric_stops_on_divergence_and_suggests_a_rate_that_trains(tmp_path):
    sweep = ft.find_lr(*setup(), start=1e-6, end=100, steps=81)
    assert sweep.rates[:21:10] == pytest.approx([1e-6, 1e-5, 1e-4])
    assert sweep.diverged and len(sweep.rates) < 81
    feed, step, objects = setup()
    for group, ratio in zip(objects["optimizer"].param_groups, (1, 2), strict=True):
        group["lr"] = sweep.suggestion * ratio
    losses = [step(feed.at(ft.TrainState(epoch=epoch)))["loss"] for epoch in range(100)]
    assert sum(losses[-10:]) < sum(losses[:10]) / 2
    assert sweep.plot(tmp_path / "sweep.png").axes[0].get_xscale() == "log"
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_smoothing_is_corrected_for_its_start():
    assert ft.RateSweep([1, 2], [3, 6], smoothing=0.5).smoothed == (3, 5)


@pytest.mark.parametrize("losses", [[1] * 20, range(20), [nan] * 20, [3, 2, 1]])
def test_a_loss_that_never_clearly_fell_gives_no_suggestion(losses):
    assert ft.RateSweep(range(1, len(losses) + 1), losses, smoothing=0).suggestion is None


def test_a_negative_loss_that_falls_has_not_diverged():
    assert not ft.RateSweep([1, 2, 3], [-1, -5, -9]).diverged


def test_it_refuses_to_change_what_it_could_not_put_back():
    feed, step, objects = setup()
    with pytest.raises(ConfigError, match="model and the optimizer"):
        ft.find_lr(feed, step, {"optimizer": objects["optimizer"]})
