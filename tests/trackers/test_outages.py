"""MLflow's real server while it is down, slow or hung, and W&B's helper killed or stopped."""

import os
import random
import signal
import subprocess
import sys
import time
import uuid
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from mlflow import MlflowClient

import functrain as ft
from functrain import errors, policies
from functrain.trackers import MLflow, WandB, _service  # noqa: F401 (for the code of a `Job`)
from tests import servers
from tests.ranks import in_process
from tests.toy import Toy
from tests.trackers.services import WandBFiles, line, mlflow_curve

CHAIN = policies.log_metrics(ft.every(steps=1)), policies.keep_latest(ft.every(steps=100))
LOSSES = {step: step for step in range(1000)}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with servers.mlflow(tmp_path_factory.mktemp("mlflow")) as valve:
        yield valve


@pytest.fixture
def server(running):
    running.experiment = uuid.uuid4().hex
    yield running
    mend(running)


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")


def mend(server):
    server.refuses, server.delay = lambda *_: False, 0
    server.is_open.set()


OUTAGES = {
    "down": lambda server: setattr(server, "refuses", lambda *_: True),
    "slow": lambda server: setattr(server, "delay", 8),
    "hung": lambda server: server.is_open.clear(),
}


def tracker_for(server):
    return MLflow(server.experiment, tracking_uri=server.url)


def the_run(server):
    client = MlflowClient(server.url)
    (run,) = client.search_runs([client.get_experiment_by_name(server.experiment).experiment_id])
    return run


def losses(server):
    return mlflow_curve(server.url, the_run(server), "train/loss")


def job(folder, tracker):
    """It says when it has taken 20 steps, and waits for a signal."""

    def wait(state):
        if state.step >= first + 20:
            print(getattr(tracker, "run", ""), flush=True)  # so W&B has started its helper
            deadline = time.monotonic() + 120
            while not toy.runner._run._signals.received:
                assert time.monotonic() < deadline
                time.sleep(0.01)

    servers.stay_on_this_machine()
    first = ft.read_state(folder).step if Path(folder, "checkpoints").exists() else 0
    toy = Toy(folder, *CHAIN, trackers=[tracker] if tracker else [])
    toy.run(99, losses=LOSSES, after_step=wait)


class Job:
    """A real program, which has taken 20 more steps and ends at the next once it gets SIGTERM."""

    def __init__(self, folder, tracker):
        code = f"from tests.trackers.test_outages import *; job({str(folder)!r}, {tracker})"
        environment = {name: each for name, each in os.environ.items() if name != "WANDB_SERVICE"}
        self._process = subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline()
        self.helpers = psutil.Process(self._process.pid).children(recursive=True)

    def terminate(self):
        """Returns the seconds until its exit, which must come long before any client gives up."""
        began = time.monotonic()
        self._process.terminate()
        try:
            assert self._process.wait(45) == 128 + signal.SIGTERM
        finally:
            self._process.kill()
        return time.monotonic() - began


@pytest.mark.long
@pytest.mark.parametrize("outage", OUTAGES)
def test_a_sigterm_saves_and_exits_in_an_outage_and_the_next_start_catches_up(
    tmp_path, server, outage
):
    tracker = f"MLflow({server.experiment!r}, tracking_uri={server.url!r})"
    first = Job(tmp_path, tracker)
    OUTAGES[outage](server)
    first.terminate()
    Job(tmp_path, tracker).terminate()  # which never hears from the server
    assert ft.read_state(tmp_path).step == 42
    mend(server)
    Toy(tmp_path, *CHAIN, trackers=[tracker_for(server)]).run(1, losses=LOSSES)
    assert losses(server) == line(1, 43)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_end_of_wandbs_helper_loses_no_point_even_with_no_next_start(tmp_path, number):
    for _ in range(2):
        running = Job(tmp_path, "WandB()")
        assert "wandb-core" in [each.name() for each in running.helpers]
        for each in running.helpers:
            each.send_signal(number)
        running.terminate()
    files = WandBFiles(tmp_path)
    assert (files.curves["train/loss"], len(files.ids), files.exits[-1]) == (line(1, 42), 1, 255)


@pytest.mark.long
def test_an_exit_does_not_wait_for_a_wandb_that_never_finishes(tmp_path):
    running = Job(tmp_path, "WandB()")
    for each in running.helpers:
        each.suspend()
    try:
        running.terminate()
    finally:
        for each in running.helpers:
            each.kill()
    Job(tmp_path, "WandB()").terminate()
    assert WandBFiles(tmp_path).curves["train/loss"] == line(1, 42)


def draw_during_retries(folder, url, experiment):
    def draw(state):
        draws.append(random.random())
        time.sleep(0.1)

    servers.stay_on_this_machine()
    draws, MLflow._seconds = [], 0.05
    random.seed(0)
    tracker = MLflow(experiment, tracking_uri=url)
    Toy(folder, *CHAIN, trackers=[tracker]).run(40, after_step=draw)
    return [*draws, random.random()]


@pytest.mark.long
def test_mlflows_retries_leave_the_random_stream_alone(tmp_path, server):
    refusals = iter([False, True, True])  # only a second retry waits, for a random time
    server.refuses = lambda _, path: path.endswith("log-batch") and next(refusals, False)
    draws = in_process(draw_during_retries, tmp_path, server.url, server.experiment)
    unmoved = random.Random(0)
    assert draws == [unmoved.random() for _ in range(41)] and not list(refusals)


def test_a_new_run_does_not_begin_while_the_server_is_down(tmp_path, server, no_retries):
    OUTAGES["down"](server)
    toy = Toy(tmp_path, *CHAIN, trackers=[tracker_for(server)])
    with pytest.raises(errors.TrackerError, match=r"MLflow cannot start.*503"):
        toy.run(1)
    mend(server)
    with warnings.catch_warnings(action="error", category=UserWarning):
        Toy(tmp_path, *CHAIN, trackers=[tracker_for(server)]).run(1)
    assert (toy.weight, losses(server)) == (0, [(1, 1)])


def test_a_new_run_gives_up_on_a_server_that_is_hung(tmp_path, server, monkeypatch):
    monkeypatch.setattr(_service, "_START_SECONDS", 0.2)
    OUTAGES["hung"](server)
    with pytest.raises(errors.TrackerError, match="no answer"):
        Toy(tmp_path, trackers=[tracker_for(server)]).run(1)


def test_a_server_that_comes_back_catches_up_within_the_start(
    tmp_path, server, no_retries, monkeypatch
):
    def after_step(state):
        if state.step == 2:
            OUTAGES["down"](server)
        while state.step == 4 and tracker._follower.error is None:
            time.sleep(0.01)
        if state.step == 6:
            mend(server)

    monkeypatch.setattr(MLflow, "_seconds", 0.01)
    monkeypatch.setattr(ft.runtime.run, "_PROGRESS_SECONDS", 0)
    toy = Toy(tmp_path, *CHAIN, trackers=[tracker := tracker_for(server)])
    with pytest.warns(UserWarning, match="MLflow is failing, and will catch up"):
        toy.run(8, losses=LOSSES, after_step=after_step)
    assert (losses(server), the_run(server).info.status) == (line(1, 8), "FINISHED")


def test_a_run_that_ended_in_an_outage_and_kept_no_checkpoint_can_catch_up(
    tmp_path, server, no_retries
):
    toy = Toy(tmp_path, CHAIN[0], trackers=[tracker_for(server)], config={"depth": 2})
    with pytest.warns(UserWarning, match=r"lacks this run's last logs.*catch_up"):
        toy.run(3, losses=LOSSES, after_step=lambda _: OUTAGES["down"](server))
    with pytest.raises(errors.TrackerError, match="503"):
        tracker_for(server).catch_up(tmp_path)
    mend(server)
    for _ in range(2):
        tracker_for(server).catch_up(tmp_path)
    assert (losses(server), the_run(server).info.status) == (line(1, 3), "FINISHED")
    with pytest.raises(errors.RunFolderError, match="has no journal"):
        tracker_for(server).catch_up(tmp_path / "absent")


def test_files_catch_up_from_another_machine_and_never_hold_up_the_numbers(
    tmp_path, server, no_retries
):
    def log(state):
        toy.runner.log({"sample": f"text {state.step}", "face": ft.Image(torch.ones(2, 2))})

    server.refuses = lambda _, path: "artifacts" in path
    options = {"storage": tmp_path / "storage"}
    toy = Toy(tmp_path / "a", *CHAIN, trackers=[tracker_for(server)], **options)
    with pytest.warns(UserWarning, match="files"):
        toy.run(2, losses=LOSSES, after_step=log)
    assert losses(server) == line(1, 2)
    mend(server)
    Toy(tmp_path / "b", *CHAIN, trackers=[tracker_for(server)], **options).run(1, losses=LOSSES)
    client, run_id = MlflowClient(server.url), the_run(server).info.run_id
    texts = [each.path for each in client.list_artifacts(run_id, "text")]
    images = [each for each in client.list_artifacts(run_id, "images") if each.path.endswith("png")]
    assert texts == ["text/sample-00000001.txt", "text/sample-00000002.txt"]
    assert (len(images), losses(server)) == (2, line(1, 3))
