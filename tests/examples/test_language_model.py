"""The language model under the real torchrun."""

import json
import os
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
from functrain import history
from tests.ranks import LOOPBACK

SCRIPT = Path(__file__).parents[2] / "examples/language_model.py"
TORCHRUN = Path(__file__).parents[1] / "torchrun.py"
JOB = ["--tokens", "100000", "--save-every", "7000", "--ramp-steps", "24", "--dropout", "0"]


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
    earlier = set(folder.glob("checkpoints/step-*/manifest.json"))
    while not set(folder.glob("checkpoints/step-*/manifest.json")) - earlier:
        assert process.poll() is None
        time.sleep(0.01)


def outcome(folder):
    state = ft.export_weights(folder, folder / "final.safetensors", "latest")
    # Seven updates of 1,536 tokens, eleven of twice that, and thirteen of three times.
    assert (state.step, state.counts["tokens"]) == (31, 104_448)
    steps = [each for each in history.read(folder).events() if isinstance(each, ft.Measured)]
    losses = [each.metrics["loss"] for each in steps]
    return load_file(folder / "final.safetensors"), state.best["val/loss"].value, losses


def assert_matches(folder, expected):
    weights, loss, losses = outcome(folder)
    assert losses == pytest.approx(expected[2], rel=1e-4)  # so no batch was skipped or repeated
    assert loss == pytest.approx(expected[1], rel=1e-5)
    # A key's bias has no effect, so its gradient is rounding noise, which Adam scales up.
    names = [name for name in weights if "in_proj_bias" not in name]
    for name in names:
        torch.testing.assert_close(weights[name], expected[0][name], rtol=0, atol=1e-5)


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


def test_a_killed_run_equals_the_unbroken_one_bit_for_bit(tmp_path, one_process):
    process = launch(tmp_path)
    wait_for_a_checkpoint(tmp_path, process)
    process.kill()
    assert (finish(process), finish(launch(tmp_path))) == (-signal.SIGKILL, 0)
    weights, *losses = outcome(tmp_path)
    assert losses == list(one_process[1:])
    torch.testing.assert_close(weights, one_process[0], rtol=0, atol=0)


@pytest.mark.long
def test_a_preempted_fsdp_run_moves_from_two_ranks_to_one_to_three(tmp_path, one_process):
    for ranks in (2, None):
        process = launch(tmp_path, ranks, "--fsdp")
        wait_for_a_checkpoint(tmp_path, process)
        process.send_signal(signal.SIGTERM)
        assert finish(process) != 0
        assert ft.read_state(tmp_path).stopped.message == "interrupted by SIGTERM"
    assert finish(launch(tmp_path, 3, "--fsdp")) == 0
    assert_matches(tmp_path, one_process)
