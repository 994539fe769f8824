import io
import re

import pytest

import functrain as ft
from functrain import policies
from functrain.trackers import ProgressBar, RunInfo
from tests import job
from tests.toy import Toy


class Terminal(io.StringIO):
    def isatty(self):
        return True


def run(folder, stream, metric="score", **options):
    chain = [
        policies.evaluate(ft.every(steps=2)),
        policies.keep_top_k(ft.Monitor(metric, mode="max")),
        policies.stop_after(steps=4),
    ]
    bar = ProgressBar(stream=stream, line_seconds=0)
    Toy(folder, *chain, scores=[0.75, 0.5], metric=metric, trackers=[bar]).run(4, **options)
    return stream.getvalue()


def test_without_a_terminal_it_prints_plain_lines_and_the_reason_for_the_end(tmp_path):
    output = run(tmp_path, io.StringIO())
    assert "\r" not in output
    assert output.splitlines()[-2:] == [
        "Stopped at step 4: reached 4 steps",
        f"Best score: 0.75 at step 2, in {tmp_path}/checkpoints/step-00000002",
    ]
    assert re.search(r"^step 4/4  lr 1.0e\+00  loss 1  best score 0.75  0:\d\d$", output, re.M)


def test_on_a_terminal_it_draws_a_bar_and_users_names_stay_text(tmp_path):
    output = run(tmp_path, Terminal(), metric="{x}\x1b[2J")
    assert re.search(r"\rstep 4/4 \|[█#]+\|  lr ", output)
    assert "best {x}\\x1b[2J 0.75" in output
    assert "\x1b[2J" not in output


def test_a_failure_is_reported_with_where_the_run_resumes(tmp_path):
    stream = io.StringIO()
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, stream, after_step=lambda state: 1 / (3 - state.step))
    assert "Stopped at step 3: ZeroDivisionError: division by zero" in stream.getvalue()
    assert stream.getvalue().endswith(
        f"Resumes from {tmp_path}/checkpoints/{job.kept(tmp_path)[0]}\n"
    )


@pytest.mark.parametrize("limits", [{"steps": 100}, {"epochs": 10}])
def test_time_left_is_judged_by_the_steps_since_the_resume(tmp_path, monkeypatch, limits):
    stream, clock = io.StringIO(), iter([0, 30, 30])
    monkeypatch.setattr("functrain.trackers.progress.monotonic", clock.__next__)
    bar = ProgressBar(stream=stream)
    bar.start(RunInfo(tmp_path, ft.TrainState(step=50, epoch=5), {}, limits=limits))
    bar.progress(ft.TrainState(step=60, epoch=6), {})
    assert stream.getvalue().endswith("2:00 left\n")


def test_a_limit_in_tokens_gives_the_position_the_pace_and_the_time_left(tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.trackers.progress.monotonic", iter([0, 20, 20]).__next__)
    bar = ProgressBar(stream=(stream := io.StringIO()))
    first = ft.TrainState(step=5, counts={"tokens": 10**6})
    bar.start(RunInfo(tmp_path, first, {}, limits={"tokens": 10**7}))
    bar.progress(ft.TrainState(step=9, counts={"rows": 3, "tokens": 2_500_000}), {})
    assert stream.getvalue().splitlines()[-1] == "step 9  tokens 2.5M/10M (75k/s)  1:40 left"
