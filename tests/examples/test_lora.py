"""The LoRA example on the real distilgpt2, for a few small steps."""

import math
import re
import runpy
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file

import functrain as ft
from tests.ranks import Processes

EXAMPLES = Path(__file__).parents[2] / "examples"
JOB = ["--steps", "6", "--period", "2", "--batch-size", "1", "--validation-samples", "1"]


def run(folder):
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = ["lora.py", "--folder", str(folder), *JOB]
    runpy.run_path(str(EXAMPLES / "lora.py"), run_name="__main__")


def final(folder, name):
    (path,) = folder.glob(f"checkpoints/step-00000006/{name}.safetensors")
    return {key: tensor.tolist() for key, tensor in load_file(path).items()}


@pytest.mark.long
@pytest.mark.usefixtures("distilgpt2")
def test_it_resumes_exactly_after_sigkill_and_peft_opens_its_small_best_checkpoint(
    tmp_path, monkeypatch, capsys
):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    process = Processes(run, 1, killed)
    while not list(killed.glob("checkpoints/step-*/manifest.json")):
        assert process.members[0].is_alive(), process.results()
        time.sleep(0.01)
    process.kill()
    assert ft.read_state(killed).step < 6

    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", [])
    run(whole)
    capsys.readouterr()
    run(killed)
    for name in ("model", "optimizer"):
        assert final(killed, name) == final(whole, name)
    for checkpoint in killed.glob("checkpoints/*"):
        assert sum(file.stat().st_size for file in checkpoint.rglob("*")) < 5e6
    printed = re.search(r"Perplexity: ([\d.]+) before, ([\d.]+) with", capsys.readouterr().out)
    before, in_peft = map(float, printed.groups())
    assert in_peft == pytest.approx(math.exp(ft.read_state(killed).best["loss"].value), abs=0.01)
    assert in_peft < before
