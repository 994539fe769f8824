import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import pytest
import torch
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import functrain as ft
from functrain import policies
from tests import job
from tests.toy import Toy


def crash_and_resume(folder):
    """Logs 1 to 5 with a checkpoint at 3, crashes, and logs 4 to 6.

    Only 5 had logged "rare", which is undone, and only 3 "late", which is not.
    """
    chain = policies.keep_latest(ft.every(steps=3)), policies.log_metrics(ft.every(steps=1))

    def crash(state):
        if state.step == 3:
            toy.runner.log({"late": 1})
        if state.step == 5:
            toy.runner.log({"rare": 1})
            raise job.Crash

    toy = Toy(folder, *chain, trackers=None, config={"depth": 2})
    with pytest.raises(job.Crash):
        toy.run(9, after_step=crash)
    Toy(folder, *chain, trackers=None, config={"depth": 2}, accept="inexact").run(
        3, losses={4: 2.0, 5: 2.0, 6: 2.0}
    )


@contextmanager
def server(folder, fast):
    options = ["--logdir", folder, "--host", "127.0.0.1", "--port", "0", "--load_fast", fast]
    command = [sys.executable, "-m", "tensorboard.main", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in process.stderr)
            url = next(filter(None, found))[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            yield lambda path: json.load(opener.open(url + path, timeout=30))
        finally:
            process.kill()  # it can hang while it handles SIGTERM


@pytest.mark.parametrize("fast", ["true", "false"], ids=["rust", "python"])
def test_the_real_server_shows_each_point_once_after_a_crash(tmp_path, fast):
    crash_and_resume(tmp_path)
    with server(tmp_path / "tensorboard", fast) as get:
        points = []
        for _ in range(300):
            if "train/loss" in (tags := get("data/plugin/scalars/tags")).get(".", ()):
                points = get("data/plugin/scalars/scalars?run=.&tag=train%2Floss")
                if points[-1][1] == 6:
                    break
            time.sleep(0.1)
        assert [point[1:] for point in points] == [[1, 1], [2, 1], [3, 1], [4, 2], [5, 2], [6, 2]]
        assert {run: sorted(each) for run, each in tags.items()} == {
            ".": ["late", "throughput/steps_per_second", "train/loss", "train/lr"]
        }
        assert "depth" in json.dumps(get("data/plugin/hparams/experiment?request=%7B%7D"))


def test_starting_over_hides_the_old_curves_without_deleting_them(tmp_path):
    log = policies.log_metrics(ft.every(steps=1))
    Toy(tmp_path, log, trackers=None).run(3)
    with pytest.warns(UserWarning, match="starts at step 0"):
        Toy(tmp_path, log, trackers=None).run(1)
    assert job.curves(tmp_path)["train/loss"] == [(1, 1)]
    assert (tmp_path / "tensorboard/undone.000001.functrain").stat().st_size > 0


def test_groups_text_figures_and_histograms_land_in_the_one_run(tmp_path):
    hostile = "```\n![x](http://127.0.0.1/x.png)\r<b>bold</b>"
    with ft.Runner(ft.chain(), tmp_path, config={"note": hostile}) as runner:
        runner.step(runner.start())
        figure = Figure(figsize=(2, 1), dpi=50)
        runner.log({"group": {"a": 1, "b": True}, "note": hostile, "figure": figure})
        runner.log({"spread": torch.arange(4), "flat": torch.ones(3)})
    assert [path.is_file() for path in (tmp_path / "tensorboard").iterdir()] == [True]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert sorted(events.Tags()["scalars"]) == ["group/a", "group/b"]
    image, histogram = events.Images("figure")[0], events.Histograms("spread")[0].histogram_value
    assert (image.step, image.width, image.height) == (1, 100, 50)
    assert (histogram.num, histogram.sum, histogram.max) == (4, 6, 3)
    assert events.Histograms("flat")[0].histogram_value.bucket == [3]
    for tag in ("note", "run/config"):
        html = markdown_to_safe_html(events.Tensors(tag)[0].tensor_proto.string_val[0])
        assert "![x]" in html and "<img" not in html and "<b>" not in html


def test_opening_a_finished_run_erases_nothing_and_a_new_score_replaces_the_old(tmp_path):
    chain = ft.chain(policies.keep_latest(ft.every(steps=2)), policies.stop_after(steps=2))
    for scores in ({"a": 1, "b": 2}, {}, {"c": 3}, {"a": 4}, {}):
        with ft.Runner(chain, tmp_path) as runner:
            ft.fit(runner, ft.Feed([1]), lambda batch: {})
            runner.log(scores)
    assert job.curves(tmp_path) == {"a": [(2, 4)], "b": [(2, 2)], "c": [(2, 3)]}


@pytest.mark.parametrize("logs_first", [False, True])
def test_what_the_loop_logs_around_an_interruption_is_there_once(tmp_path, logs_first):
    chain = ft.chain(policies.keep_latest(ft.every(steps=9)), policies.stop_after(steps=4))
    for start in (1, 2):
        with ft.Runner(chain, tmp_path, on_signal="continue") as runner:
            state = runner.start()
            while not state.stopped:
                if state.step == 1:
                    signal.raise_signal(signal.SIGTERM)
                state = runner.step(state) if not logs_first else state
                runner.log({"memory": start})
                state = runner.step(state) if logs_first else state
            runner.finish(state)
    steps = [0, 1, 2, 3] if logs_first else [1, 2, 3, 4]
    assert job.curves(tmp_path)["memory"] == list(zip(steps, [1, 1, 2, 2], strict=True))


def test_text_that_is_not_utf_8_stops_nothing(tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    with ft.Runner(ft.chain(), tmp_path, config={"file": odd, odd: 1}) as runner:
        runner.step(runner.start())
        runner.log({odd: 1, "text": odd})
    assert job.curves(tmp_path) == {"caf\\udce9": [(1, 1)]}
