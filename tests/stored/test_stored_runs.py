"""Runs that earlier releases wrote. They are never regenerated."""

import json
import shutil

import pytest
from torch.utils.data import DataLoader

import functrain as ft
from functrain import history
from functrain.checkpoint import manifest
from functrain.core import serialize
from functrain.journal import format as journal
from tests import job
from tests.stored import feeds, runs

STORED = sorted(path for path in runs.HERE.glob("format-*/*") if path.name != "fed")


def test_the_current_formats_have_a_stored_run():
    assert (manifest.FORMAT, serialize.FORMAT, journal.FORMAT) == (3, 2, 3)
    assert [f"{path.parent.name}/{path.name}" for path in STORED] == [
        "format-1/plain",
        "format-1/sharded",
        "format-2/plain",
        "format-2/sharded",
        "format-3/plain",
        "format-3/sharded",
    ]


@pytest.fixture(params=STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def is_sharded(folder):
    return any(folder.glob("checkpoints/*/model.rank-1*"))


def weight(folder, which, name="model"):
    model = runs.build()
    ft.load_weights(folder, model, which, name=name)
    return model.weight.flatten().tolist()


def test_a_stored_run_opens_and_replays(folder):
    state = ft.read_state(folder)
    assert (state.step, state.stopped.reason, state.best["val/loss"].step) == (5, "interrupted", 2)
    # With a gradient of 1 and momentum 0.5, the updates are 1, 1.5, 1.75, 1.875 and so on.
    assert weight(folder, "best") == [-2.5] * 2
    assert weight(folder, "latest") == [-8.0625] * 2
    assert weight(folder, "latest", "average") == [(-2.5 - 6.125) / 2] * 2
    assert history.replay(runs.POLICY, folder).state == state


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stored_run_resumes_with_its_momentum_patience_streams_and_log_window(folder):
    # The loop has no feed, so only its author knows that other ranks skip nothing.
    state, draw = runs.train(folder, accept=["data"] * is_sharded(folder))
    assert (state.step, state.stopped.reason, state.lr) == (8, "early_stop", 0.5)
    assert weight(folder, "latest") == [-8.0625 - 1.96875 - (1.984375 + 1.9921875) / 2] * 2
    assert draw == 933  # seed 0 gives 44, 239, 933, and the model's two weights took a draw each
    assert job.curves(folder)["train/loss"][:2] == [
        (3, pytest.approx(-2 * (0 + 1 + 2.5) / 3)),
        (6, pytest.approx(-2 * (4.25 + 6.125 + 8.0625) / 3)),
    ]
    assert history.replay(runs.POLICY, folder).state == state


def test_feeds_give_the_order_and_augmentation_of_the_first_release():
    found = {name: feeds.two_epochs(each) for name, each in feeds.feeds().items()}
    assert found == json.loads(feeds.STORED.read_text())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("number", [2, 3])
def test_a_stored_feed_goes_on_with_its_next_row_and_its_count(tmp_path, number):
    folder = shutil.copytree(runs.HERE / f"format-{number}/fed", tmp_path / "run")
    state, rows = runs.read_rows(folder, 3, 12)
    assert (state.step, state.counts) == (5, {"tokens": 12})
    assert rows == runs.read_rows(tmp_path / "whole", 2, 12, seed=0)[1][6:]


def test_a_stored_journal_tells_each_steps_batch(tmp_path):
    folder = shutil.copytree(runs.HERE / "format-3/fed", tmp_path / "run")
    loader = DataLoader(range(12), 2, shuffle=True)
    found = [row for step in (1, 2, 3) for row in ft.batch_at(folder, loader, step).indices]
    assert found == runs.read_rows(tmp_path / "whole", 2, 6, seed=0)[1]
