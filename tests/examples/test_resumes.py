"""Every example that resumes does so exactly, by `check_resume` and by the live check."""

import runpy
import sys
from contextlib import chdir
from pathlib import Path

import pytest

import functrain as ft
from functrain.runtime.run import Run
from tests.job import Crash

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = ["--model", "{tiny}", "--validation-samples", "4"]
# Arguments, the steps to stop after, and a step to crash at that is a few past a checkpoint.
BRIEFLY = {
    "digits.py": (["--epochs", "2"], [3, 36], 40),
    "custom_policy.py": ([], [16, 390], 84),
    "language_model.py": (["--tokens", "20000", "--save-every", "7000"], [7], 8),
    "lightning_digits.py": (["--steps", "50"], [3, 36], 40),
    "ignite_digits.py": (["--steps", "50"], [3, 36], 40),
    "accelerate_digits.py": (["--steps", "50"], [3, 36], 40),
    "transformers_language_model.py": (["--steps", "16", *TINY], [3, 10], 14),
}


@pytest.fixture(params=BRIEFLY)
def example(request, monkeypatch, tiny_gpt):
    script, (arguments, *steps) = request.param, BRIEFLY[request.param]
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, *(each.format(tiny=tiny_gpt) for each in arguments)])

    def job(folder):
        folder.mkdir(exist_ok=True)
        with chdir(folder):
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    return job, *steps


@pytest.mark.filterwarnings("error::functrain.errors.ResumeWarning")
def test_an_example_resumes_exactly(example, tmp_path, monkeypatch):
    job, stops, crash_at = example
    ft.check_resume(job, stops=stops)

    def step(self, state, *arguments):
        if state.step == crash_at:
            raise Crash
        return real_step(self, state, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        real_step = Run.step
        patch.setattr(Run, "step", step)
        job(tmp_path)
    job(tmp_path)
    (journal,) = tmp_path.rglob("journal.jsonl")
    assert journal.read_text().count(f'"Measured","step":{crash_at},') == 2
