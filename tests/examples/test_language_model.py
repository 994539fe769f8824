"""The language model under the real torchrun."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import functrain as ft
from tests.ranks import LOOPBACK

SCRIPT = Path(__file__).parents[2] / "examples/language_model.py"
TORCHRUN = Path(__file__).parents[1] / "torchrun.py"
JOB = ["--steps", "40", "--save-every", "5", "--dropout", "0"]


def launch(folder, ranks=None, *flags, restarts=0):
    command = [sys.executable]
    if ranks:
        command += ["-P", TORCHRUN, f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen([*command, SCRIPT, "--folder", folder, *JOB, *flags], env=environment)


def finish(process):
    try:
        return process.wait(300)
    finally:
        process.terminate()


def wait_for_a_checkpoint(folder, process):
    while not list(folder.glob("checkpoints/step-*/manifest.json")):
        assert process.poll() is None
        time.sleep(0.01)


def outcome(folder):
    state = ft.export_weights(folder, folder / "final.safetensors", "latest")
    assert (state.step, state.stopped.reason) == (40, "finished")
    return load_file(folder / "final.safetensors"), state.best["val/loss"].value


def assert_matches(folder, expected):
    weights, loss = outcome(folder)
    assert loss == pytest.approx(expected[1], rel=1e-5)
    # A key's bias has no effect, so its gradient is rounding noise, which Adam scales up.
    names = [name for name in weights if "in_proj_bias" not in name]
    for name in names:
        torch.testing.assert_close(weights[name], expected[0][name], rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    assert finish(launch(folder)) == 0
    assert outcome(folder)[1] < 4  # an untrained model has ln(256) = 5.5
    return outcome(folder)


def test_ddp_survives_a_killed_worker_and_matches_one_process(tmp_path, one_process):
    process = launch(tmp_path, 2, restarts=2)
    wait_for_a_checkpoint(tmp_path, process)
    psutil.Process(process.pid).children()[-1].kill()
    assert finish(process) == 0
    notes = map(json.loads, (tmp_path / "journal.jsonl").read_text().splitlines())
    assert [bool(note["resumed_from"]) for note in notes if "resumed_from" in note] == [False, True]
    assert_matches(tmp_path, one_process)


def test_a_preempted_fsdp_run_resumes_on_one_two_or_three_ranks(tmp_path, one_process):
    begun = tmp_path / "begun"
    process = launch(begun, 2, "--fsdp")
    wait_for_a_checkpoint(begun, process)
    process.send_signal(signal.SIGTERM)
    assert finish(process) != 0
    assert ft.read_state(begun).stopped.message == "interrupted by SIGTERM"
    for ranks in (None, 2, 3):
        folder = shutil.copytree(begun, tmp_path / str(ranks))
        assert finish(launch(folder, ranks, "--fsdp")) == 0
        assert_matches(folder, one_process)
