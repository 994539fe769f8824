"""Each host's example, run briefly and then run again."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import functrain as ft

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, "--folder", "run", *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("host", ["lightning", "ignite", "accelerate"])
def test_the_digits_example_learns_and_a_second_run_changes_nothing(host, run):
    def accuracy():
        output = run(f"{host}_digits.py", "--steps", "70")
        return float(re.search(r"best checkpoint: ([\d.]+)%", output)[1])

    first, state = accuracy(), ft.read_state("run")
    assert first > 85 and state.step == 70
    assert (accuracy(), ft.read_state("run")) == (first, state)


def test_the_language_model_example_lowers_the_perplexity_of_a_tiny_model(run, tiny_gpt):
    output = run("transformers_language_model.py", "--model", tiny_gpt, "--steps", "20")
    before, after = re.search(r"Perplexity: ([\d.]+) before, ([\d.]+) at", output).groups()
    assert float(after) < float(before)
    assert ft.read_state("run").step == 20
