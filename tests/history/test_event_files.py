import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

from functrain import history
from functrain.errors import HistoryError
from tests.history.runs import LOSS, full_policy, train

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
CURVE = {step: 1 / 2**step for step in range(1, 7)}


def write(folder, points, tag="loss", **options):
    with SummaryWriter(folder, **options) as writer:
        for step, value in points.items():
            writer.add_scalar(tag, value, step)


def curve(path, name="loss"):
    return dict(zip(*history.read(path).curve(name), strict=True))


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    write(folder, CURVE)
    return next(folder.iterdir()).read_bytes()


def curve_in(content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "events.out.tfevents.1").write_bytes(content)
        return curve(folder)


def test_scalars_are_found_among_text_images_and_histograms(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_text("loss", "words", 1)
        writer.add_histogram("weights", np.random.default_rng(0).normal(size=500), 1)
        writer.add_scalar("loss", 0.5, 1)
        writer.add_text("long", "x" * 2**21, 1)
        writer.add_scalar("loss", 0.1, 2, new_style=True, double_precision=True)
    assert curve(tmp_path) == {1: 0.5, 2: 0.1}


def test_scalars_stored_as_tensors_are_read(tmp_path):
    writer = Writer(str(tmp_path))
    writer.add_scalar("loss", 0.25, 3)
    writer.close()
    assert curve(tmp_path) == {3: 0.25}


def test_the_later_file_wins_whatever_the_files_are_called(tmp_path):
    write(tmp_path, {1: 1, 2: 9, 3: 9, 4: 9})
    next(tmp_path.iterdir()).rename(tmp_path / "z.tfevents")
    write(tmp_path, {2: 2, 3: 3})
    assert curve(tmp_path) == {1: 1, 2: 2, 3: 3}


def test_a_purge_drops_stale_points_of_tags_that_are_not_logged_again(tmp_path):
    write(tmp_path, {1: 1, 5: 9})
    write(tmp_path, {3: 0}, tag="other", purge_step=3)
    assert curve(tmp_path) == {1: 1}


def test_tags_in_several_folders_take_the_folders_name(tmp_path):
    write(tmp_path / "train", {1: 1}, tag="epoch_loss")
    write(tmp_path / "validation", {1: 2}, tag="epoch_loss")
    assert curve(tmp_path, "validation/epoch_loss") == {1: 2}
    with pytest.raises(HistoryError, match="It has: train/epoch_loss, validation/epoch_loss"):
        curve(tmp_path, "epoch_loss")


def test_our_own_tensorboard_folder_gives_the_stop_that_the_run_made(tmp_path):
    assert train(full_policy(), tmp_path, trackers=None).step == 45
    result = history.compare_patience(tmp_path / "tensorboard", LOSS, [3])[3]
    assert (result.stopped_step, result.state.best["val/loss"].step) == (45, 30)


def test_a_torn_or_zeroed_end_loses_only_its_last_record(content):
    assert curve_in(content + bytes(100)) == CURVE
    for lost in range(1, 40):
        assert curve_in(content[:-lost]) == {step: CURVE[step] for step in range(1, 6)}


def test_any_flipped_bit_is_reported(content):
    for place in range(len(content)):
        flipped = content[:place] + bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :]
        with pytest.raises(HistoryError, match=r"the record at byte \d+ is damaged"):
            curve_in(flipped)


@seeded
@given(st.floats(0, 1), st.binary(max_size=60))
def test_arbitrary_bytes_give_true_points_or_our_error(content, place, junk):
    try:
        found = curve_in(content[: int(place * len(content))] + junk)
    except HistoryError:
        return
    assert found.items() <= CURVE.items()
