"""Text, figures, groups, histograms and hyperparameters, through each library's real classes."""

import csv
import json
import math
import os
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from fitlog.fastlog.log_read import LogReader
from lightning.fabric.loggers import CSVLogger as FabricCSVLogger
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import functrain as ft
from functrain import errors, policies
from functrain.integrations import accelerate, lightning
from functrain.integrations.accelerate import TensorBoardTracker
from functrain.integrations.fitlog import Fitlog
from tests.integrations.hosts import join_as_a_launcher_would, rank
from tests.ranks import run_ranks

CONFIG = {"depth": 2, "optimizer": {"name": "sgd"}}
ACCURACY = ft.Monitor("val/accuracy", mode="max")


def everything():
    figure = Figure(figsize=(2, 1), dpi=20)
    figure.subplots().plot([0, 1])
    return {
        "group": {"a": 1, "b": torch.tensor(2.0)},
        "../note": "well-behaved ![x](y)",
        "plot": figure,
        "weights": torch.tensor([1.0, 3.0]),
    }


def log_everything(tracker, folder):
    with ft.Runner(ft.chain(), folder, trackers=[tracker], config=CONFIG) as runner:
        state = runner.step(runner.start())
        runner.log(everything())
        runner.finish(state)


def check_tensorboard(folder):
    assert not [path for path in Path(folder).iterdir() if path.is_dir()]
    events = EventAccumulator(str(folder)).Reload()
    assert [(each.step, each.value) for each in events.Scalars("group/b")] == [(1, 2.0)]
    assert events.Tensors("../note")[0].tensor_proto.string_val == [b"    well-behaved ![x](y)"]
    assert (events.Images("plot")[0].width, events.Images("plot")[0].height) == (40, 20)
    histogram = events.Histograms("weights")[0].histogram_value
    assert (histogram.min, histogram.max, histogram.num) == (1.0, 3.0, 2)
    assert b"optimizer/name" in b"".join(events.PluginTagToContent("hparams").values())


def test_the_tensorboard_tracker_serves_an_accelerator(tmp_path):
    tracker = TensorBoardTracker("first", tmp_path)
    accelerator = Accelerator(cpu=True, log_with=tracker)
    accelerator.init_trackers("project", config=CONFIG)
    accelerator.log(everything(), step=1)
    writer = accelerator.get_tracker("tensorboard", unwrap=True)
    assert isinstance(tracker, GeneralTracker) and isinstance(writer, SummaryWriter)
    writer.add_scalar("raw", 7, 1)
    tracker.log_images({"batch": torch.zeros(2, 3, 4, 4)}, step=1)
    accelerator.end_training()

    check_tensorboard(tmp_path / "first")
    events = EventAccumulator(str(tmp_path / "first")).Reload()
    assert (events.Scalars("raw")[0].value, events.Images("batch")[0].step) == (7, 1)


def test_values_with_no_step_are_kept_and_never_share_a_point(tmp_path):
    tracker = TensorBoardTracker("run", tmp_path)
    for values, step in [({"a": 1}, None), ({"a": 2}, None), ({"a": 3}, 10), ({"b": 4}, None)]:
        tracker.log(values, step)
    tracker.log({"a": 5})
    tracker.finish()
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    points = {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in "ab"}
    assert points == {"a": [(0, 1), (1, 2), (10, 3), (11, 5)], "b": [(10, 4)]}


def test_a_value_that_cannot_be_logged_is_refused_by_name(tmp_path):
    with pytest.raises(errors.MetricError, match="'odd'"):
        TensorBoardTracker("run", tmp_path).log({"odd": object()}, step=1)


def test_accelerates_own_tensorboard_tracker_takes_everything(tmp_path):
    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("project")
    log_everything(accelerate.as_tracker(accelerator), tmp_path / "run")
    check_tensorboard(tmp_path / "project")
    accelerator.end_training()


def test_lightnings_tensorboard_logger_takes_everything(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    log_everything(lightning.as_tracker(logger), tmp_path / "run")
    check_tensorboard(logger.log_dir)


NUMBERS = {
    "group/a": 1.0,
    "group/b": 2.0,
    "weights/mean": 2.0,
    "weights/std": 1.0,
    "weights/min": 1.0,
    "weights/max": 3.0,
}
HYPERPARAMETERS = {"depth": 2, "optimizer/name": "sgd"}


class Calls(GeneralTracker):
    """A tracker of the user's, as Accelerate's guide describes one."""

    name, requires_logging_directory, tracker = "calls", False, None

    def __init__(self):
        super().__init__()
        self.calls = []

    def start(self):
        self.calls.append("start")

    def store_init_configuration(self, values):
        self.calls.append(values)

    def log(self, values, step=None):
        self.calls.append((step, values))

    def finish(self):
        self.calls.append("finish")


class CallsWithImages(Calls):
    def log_images(self, values, step=None):
        self.calls.append((step, {name: images[0].size for name, images in values.items()}))


def test_any_accelerate_tracker_is_started_fed_and_finished(tmp_path):
    target = CallsWithImages()
    log_everything(accelerate.as_tracker(target), tmp_path)
    text, image = {"../note": "well-behaved ![x](y)"}, {"plot": (40, 20)}
    assert target.calls == ["start", HYPERPARAMETERS, (1, NUMBERS), (1, text), (1, image), "finish"]


def test_a_figure_that_a_tracker_has_no_place_for_becomes_a_file(tmp_path):
    with pytest.warns(UserWarning, match="Calls has no place for 'plot'"):
        log_everything(accelerate.as_tracker(Calls()), tmp_path)
    assert (tmp_path / "media/plot-00000001.png").read_bytes().startswith(b"\x89PNG")


def test_an_accelerators_trackers_are_left_to_it_and_one_that_fails_spoils_no_other(tmp_path):
    class Broken(CallsWithImages):
        def log(self, values, step=None):
            raise OSError("no route")

    sound = CallsWithImages()
    accelerator = Accelerator(cpu=True, log_with=[Broken(), sound])
    accelerator.init_trackers("project")
    with pytest.warns(UserWarning, match="no route"):
        log_everything(accelerate.as_tracker(accelerator), tmp_path)
    assert sound.calls.count("start") == 1 and "finish" not in sound.calls
    assert (1, NUMBERS) in sound.calls


@pytest.mark.parametrize("kind", [CSVLogger, FabricCSVLogger])
def test_a_csv_logger_gets_the_numbers_and_the_rest_becomes_files(kind, tmp_path):
    logger = kind(tmp_path)
    with pytest.warns(UserWarning, match="CSVLogger has no place"):
        log_everything(lightning.as_tracker(logger), tmp_path / "run")
    (row,) = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert {name: float(value) for name, value in row.items()} == {**NUMBERS, "step": 1}
    media = tmp_path / "run/media"
    assert next(media.glob("___note-*.txt")).read_text() == "well-behaved ![x](y)"
    assert (media / "plot-00000001.png").exists()
    stored = (
        Path(logger.log_dir, "hparams.yaml") if kind is CSVLogger else next(media.glob("config*"))
    )
    assert "depth: 2" in stored.read_text()


def test_a_logger_with_log_text_and_log_image_gets_them(tmp_path):
    calls = []

    class Rich(Logger):
        name, version = "rich", 0

        def log_metrics(self, metrics, step=None):
            calls.append((step, metrics))

        def log_hyperparams(self, params):
            calls.append(params)

        def log_text(self, key, columns=None, data=None, step=None):
            calls.append((step, key, data))

        def log_image(self, key, images, step=None):
            calls.append((step, key, images[0].size))

        def finalize(self, status):
            calls.append(status)

    log_everything(lightning.as_tracker(Rich()), tmp_path)
    text, image = (1, "../note", [["well-behaved ![x](y)"]]), (1, "plot", (40, 20))
    assert calls == [HYPERPARAMETERS, (1, NUMBERS), text, image, "success"]


def test_as_tracker_refuses_what_is_no_tracker():
    with pytest.raises(errors.ConfigError, match="takes a Lightning logger"):
        lightning.as_tracker("wandb")
    with pytest.raises(errors.ConfigError, match="an Accelerator or a GeneralTracker"):
        accelerate.as_tracker("wandb")
    with pytest.raises(errors.ConfigError, match="has no tracker"):
        accelerate.as_tracker(Accelerator(cpu=True))


def fitlog_run(folder, *, crash_at=None, losses=None, **options):
    """Validation peaks at step 4, and the test score at step 6. It stops early, at step 8."""
    scores = {2: (0.5, 0.25), 4: (0.75, 0.5), 6: (0.625, 1.0), 8: (0.5, 0.75)}
    policy = ft.chain(
        policies.evaluate(ft.every(steps=2)),
        policies.early_stop(ACCURACY, patience=2),
        policies.stop_after(steps=100),
        policies.keep_latest(ft.every(steps=3)),
        policies.log_metrics(ft.every(steps=2)),
    )

    def evaluate():
        val, test = scores[state.step + 1]
        return {"val": {"accuracy": val}, "test": {"accuracy": test}}

    trackers = [Fitlog(**options)]
    with ft.Runner(policy, folder, evaluate=evaluate, trackers=trackers, config=CONFIG) as runner:
        state = runner.start()
        while not state.stopped:
            if state.step == crash_at:
                raise MemoryError("no room")
            state = runner.step(state, {"loss": (losses or {}).get(state.step + 1, state.step + 1)})
        runner.finish(state)


def fitlog_table(log_dir):
    """The one row that fitlog's own reader finds, and the folder of that record."""
    reader = LogReader()
    reader.set_log_dir(str(log_dir))
    (row,) = reader.read_logs()
    return row, Path(log_dir, row["id"])


def fitlog_curve(record, kind, name):
    lines = (record / f"{kind}.log").read_text().splitlines()
    rows = [json.loads(line.partition("\t")[2]) for line in lines]
    return [(row["step"], row[kind][name]) for row in rows if name in row[kind]]


def test_fitlog_gets_windowed_losses_progress_and_the_test_score_at_the_best_step(tmp_path):
    fitlog_run(tmp_path / "run", log_dir=tmp_path / "logs")
    row, record = fitlog_table(tmp_path / "logs")
    assert fitlog_curve(record, "loss", "train/loss") == [(2, 1.5), (4, 3.5), (6, 5.5), (8, 7.5)]
    assert row["metric"] == {"val/accuracy": 0.75, "test/accuracy": 0.5, "step": 4, "epoch": 0}
    assert row["hyper"] == HYPERPARAMETERS
    assert json.loads((record / "progress.log").read_text()) == {"total_steps": 100}
    assert (row["meta"]["state"], row["other"]["stop_reason"]) == ("finish", "early_stop")


def test_fitlog_records_an_exception_and_a_resume_continues_the_same_record(tmp_path):
    with pytest.raises(MemoryError):
        fitlog_run(tmp_path, crash_at=5)
    row, record = fitlog_table(tmp_path / "fitlog")
    assert (row["meta"]["state"], row["other"]["stop_message"]) == ("error", "MemoryError: no room")
    fitlog_run(tmp_path)
    row, _ = fitlog_table(tmp_path / "fitlog")
    assert [step for step, _ in fitlog_curve(record, "loss", "train/loss")] == [2, 4, 6, 8]
    assert [step for step, _ in fitlog_curve(record, "metric", "val/accuracy")] == [2, 4, 6, 8]
    assert (row["meta"]["state"], row["metric"]["step"]) == ("finish", 4)


def test_fitlog_keeps_a_score_after_the_end_when_the_run_is_opened_again(tmp_path):
    chain = ft.chain(policies.keep_latest(ft.every(steps=2)), policies.stop_after(steps=2))
    for scores in ({"a": 1, "b": 2}, {}, {"a": 3}):
        with ft.Runner(chain, tmp_path, trackers=[Fitlog()]) as runner:
            ft.fit(runner, ft.Feed([1]), lambda batch: {})
            runner.log(scores)
    record = fitlog_table(tmp_path / "fitlog")[1]
    assert [fitlog_curve(record, "metric", name) for name in "ab"] == [[(2, 3)], [(2, 2)]]


def test_fitlog_can_read_back_an_infinite_loss(tmp_path):
    fitlog_run(tmp_path, losses={2: -math.inf, 4: math.inf})
    curve = fitlog_curve(fitlog_table(tmp_path / "fitlog")[1], "loss", "train/loss")
    assert curve[:2] == [(2, "minus infinity"), (4, math.inf)]


def test_fitlog_says_when_its_monitor_is_not_the_runs(tmp_path):
    with pytest.warns(UserWarning, match="Did you mean 'val/accuracy'"):
        fitlog_run(tmp_path, monitor="val/acc")


def test_fitlog_keeps_text_figures_groups_and_histograms(tmp_path):
    log_everything(Fitlog(), tmp_path)
    _, record = fitlog_table(tmp_path / "fitlog")
    assert {name: fitlog_curve(record, "metric", name)[0][1] for name in NUMBERS} == NUMBERS
    assert "step 1, ../note: well-behaved ![x](y)" in (record / "file.log").read_text()
    assert (record / "plot-00000001.png").read_bytes().startswith(b"\x89PNG")


def log_on_each_rank(folder):
    join_as_a_launcher_would()
    mine = Path(folder, f"rank-{rank()}")
    mine.mkdir()
    os.chdir(mine)
    direct = TensorBoardTracker("direct", mine)
    direct.store_init_configuration(CONFIG)
    direct.log(everything(), step=1)
    direct.finish()
    trackers = {
        "accelerate": accelerate.as_tracker(TensorBoardTracker("accelerate", mine)),
        "lightning": lightning.as_tracker(TensorBoardLogger(mine, "lightning")),
        "fitlog": Fitlog(mine / "fitlog"),
    }
    for name, tracker in trackers.items():
        log_everything(tracker, Path(folder, name))
    return sorted(path.name for path in mine.iterdir())


@pytest.mark.long
def test_only_the_main_rank_writes(tmp_path):
    written = run_ranks(log_on_each_rank, 2, str(tmp_path), timeout=240)
    assert written == [["accelerate", "direct", "fitlog", "lightning"], []]
    check_tensorboard(tmp_path / "rank-0/direct")
    check_tensorboard(tmp_path / "rank-0/accelerate")
