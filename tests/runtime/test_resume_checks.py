"""A resume that is not exact is found out: live against the journal, and in `check_resume`."""

import itertools
import shutil
import warnings

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

import functrain as ft
from functrain import policies, schedules
from functrain.errors import ConfigError, InexactResume, ResumeWarning
from functrain.trackers import TensorBoard
from tests import job
from tests.ranks import run_ranks
from tests.stored import runs
from tests.toy import Toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LATEST = policies.keep_latest(ft.every(steps=5))


def train(folder, mistake=None, *extra, crash=None, steps=12, **options):
    if mistake != "no seed":
        torch.manual_seed(0)
    loader = DataLoader(torch.randn(28, 3), 4, shuffle=True)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if objects.pop(mistake, None):
        options = {"accept": ["unsaved"], **options}
    counter, generator = itertools.count(), torch.Generator().manual_seed(1)

    def loss_fn(model, batch):
        noise = torch.randn(4, 3, generator=generator if mistake == "generator" else None)
        weight = 1 + (next(counter) if mistake == "counter" else runner.state.step) / 10
        return weight * (model(batch + noise) - 1).square().mean()

    step, feed = ft.train_step(model, loss_fn, optimizer), ft.Feed(loader)
    batches = itertools.cycle(loader.dataset.split(4))
    policy = ft.chain(LATEST, policies.stop_after(steps=steps), *extra)

    with ft.Runner(policy, folder, objects=objects, trackers=[], **options) as runner:
        state = runner.start()
        while not state.stopped and state.step != crash:
            if (batch := feed.at(state)) is None:
                state = runner.dispatch(state, ft.EpochEnded())
                continue
            metrics = step(next(batches) if mistake == "loader" else batch)
            scheduler.step()
            state = runner.step(state, metrics)
        if not state.stopped:
            step(loader.dataset[:4])  # and the crash comes in the middle of a step
            return
        runner.finish(state)


# For each mistake, what the live check says after a crash at step 9, and what `check_resume` says.
MISTAKES = {
    "scheduler": (
        "at step 8 the rate was 0.001 before.* is 0.01 now",
        "step 4.*\n  the rate is 0.1",
    ),
    "optimizer": (None, "step 2.*\n  the tensor '0.weight' of 'model'"),
    "counter": ("at step 6 'loss' was", "step 2.*from step 1:\n  the metric 'loss'"),
    "generator": ("at step 6 'loss' was", "step 2.*\n  the metric 'loss'"),
    "loader": ("at step 6 'loss' was", "step 2.*\n  the metric 'loss'"),
    "no seed": (None, "refused when it is started again.*\n  data   its samples are others"),
}


@pytest.mark.parametrize("mistake", [each for each in MISTAKES if MISTAKES[each][0]])
def test_the_live_check_refuses_until_it_is_accepted(tmp_path, mistake):
    train(tmp_path, mistake, crash=9)
    for _ in range(2):
        with pytest.raises(InexactResume, match=MISTAKES[mistake][0]):
            train(tmp_path, mistake)
    assert job.kept(tmp_path) == ["step-00000005"]
    train(tmp_path, mistake, accept=["inexact", "unsaved"])
    assert job.kept(tmp_path) == ["step-00000012"]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_check_resume_names_the_first_difference(mistake):
    with pytest.raises(InexactResume, match=MISTAKES[mistake][1]):
        ft.check_resume(lambda folder: train(folder, mistake))


@pytest.mark.parametrize("sync_every", [1, 4])
def test_both_are_quiet_on_a_job_with_no_mistake(tmp_path, sync_every):
    train(tmp_path, crash=9, sync_every=sync_every)
    train(tmp_path, sync_every=sync_every)
    before = torch.get_rng_state()
    ft.check_resume(lambda folder: train(folder, sync_every=sync_every), stops=range(1, 12))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_raised_limit_excuses_nothing_and_a_changed_schedule_or_config_does(tmp_path):
    train(tmp_path / "limit", "scheduler", crash=9)
    with pytest.raises(InexactResume, match="the rate was"):
        train(tmp_path / "limit", "scheduler", steps=20)

    for value, crash in ((0.5, 9), (0.25, None)):
        decay = policies.follow_schedule(schedules.constant(value=value), setting="beta1")
        train(tmp_path / "schedule", None, decay, crash=crash, accept=["schedule"])

    train(tmp_path / "config", "counter", crash=9, config={"data": "old"})
    with pytest.warns(ResumeWarning, match=r"config.data   'old' -> 'new'") as caught:
        train(tmp_path / "config", "counter", config={"data": "new"}, on_change="warn")
    assert len(caught) == 1


def test_check_resume_tells_a_job_that_never_repeats_from_one_that_resumes_badly():
    def unrepeatable(folder):
        torch.seed()
        train(folder, "no seed")

    with pytest.raises(InexactResume, match="differ at step 1, before either was resumed"):
        ft.check_resume(unrepeatable)


def test_check_resume_refuses_a_job_that_it_cannot_check(tmp_path):
    with pytest.raises(InexactResume, match="does not resume at all"), pytest.warns(UserWarning):
        ft.check_resume(lambda folder: Toy(folder).run(3))
    with pytest.raises(ConfigError, match="not in the folder that check_resume gave it"):
        ft.check_resume(lambda folder: train(tmp_path))
    with pytest.raises(ConfigError, match="a storage= of its own"):
        ft.check_resume(lambda folder: train(folder, storage=tmp_path / "real"))
    assert not list(tmp_path.iterdir())
    with pytest.raises(ConfigError, match="two steps or more"):
        ft.check_resume(lambda folder: None)
    with pytest.raises(ConfigError, match=r"from 1 to 11, got \[3, 12\]"):
        ft.check_resume(train, stops=[3, 12])


def test_check_resume_follows_a_job_with_two_runs():
    def job_with(mistake):
        return lambda folder: (train(folder / "head", steps=4), train(folder / "all", mistake))

    ft.check_resume(job_with(None))
    with pytest.raises(InexactResume, match="step 5 of all"):
        ft.check_resume(job_with("counter"))


def check_on_ranks():
    ft.check_resume(job.run, stops=[4])
    mistake = "generator" if torch.distributed.get_rank() else None
    with pytest.raises(InexactResume, match="the metric 'loss'"):
        ft.check_resume(lambda folder: train(folder, mistake), stops=[4])


def test_check_resume_gives_every_rank_the_verdict():
    run_ranks(check_on_ranks, 2)


class Opaque:
    pass


def test_only_stable_values_of_a_config_are_compared(tmp_path):
    def run(names, **others):
        config = {"act": Opaque(), "f": lambda: 0, "names": names, "nan": float("nan"), **others}
        return Toy(tmp_path, LATEST, config=config, on_change="error").run(1)

    assert list({0, 8}) != list({8, 0})
    run({0, 8}, lr=1, deep={"width": 2})
    run({8, 0}, lr=1.0, deep={"width": 2})
    told = r"config.lr +1.0 -> absent\n  config.deep.width   2 -> 3"
    journal = (tmp_path / "journal.jsonl").read_text()
    with pytest.raises(ConfigError, match=told):
        run({0, 8}, deep={"width": 3})
    assert (tmp_path / "journal.jsonl").read_text() == journal
    assert Toy(tmp_path, LATEST, on_change="error").run(1).step == 3


def test_the_config_of_format_1_is_found_in_its_journal(tmp_path):
    folder = shutil.copytree(runs.HERE / "format-1/plain", tmp_path / "run")
    journal = folder / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"config":{}', '"config":{"seed":0}'))
    with warnings.catch_warnings(), pytest.raises(ConfigError, match=r"config.seed +0 -> 1"):
        warnings.simplefilter("ignore")
        Toy(folder, objects={}, config={"seed": 1}, on_change="error").run(0)


@pytest.mark.parametrize("has_highest_step", [True, False])
def test_a_resume_keeps_curves_that_are_drawn_over_another_axis(
    tmp_path, monkeypatch, has_highest_step
):
    def returns(state, event):
        logs = [ft.Log(state.step * 128, {"return": 1.0})]
        return state, logs if isinstance(event, ft.StepEnded) else []

    if not has_highest_step:
        flush = TensorBoard.flush
        monkeypatch.setattr(TensorBoard, "flush", lambda self: flush(self) | {"step": None})
    for steps in (7, 3):
        Toy(tmp_path, returns, LATEST, trackers=[TensorBoard()]).run(steps, finish=False)
    points = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("return")
    assert [point.step for point in points] == [128 * step for step in range(1, 9)]
