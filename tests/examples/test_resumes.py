"""Every example that resumes does so exactly, by `check_resume` and by the live check."""

import runpy
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest import mock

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


# Those that make several runs, or too long a one for `check_resume`: arguments, and a step.
OTHERS = {
    "unfreezing.py": ([], 130),
    "cool_downs.py": ([], 260),
    "population.py": (["--epochs", "4"], 67),
    "poisoned_row.py": ([], 120),
}
pytestmark = pytest.mark.filterwarnings("error::UserWarning:functrain")


@pytest.fixture
def job_of(monkeypatch, tiny_gpt):
    monkeypatch.syspath_prepend(EXAMPLES)

    def job(script, arguments, folder):
        given = [each.format(tiny=tiny_gpt) for each in arguments]
        monkeypatch.setattr(sys, "argv", [script, *given])
        folder.mkdir(exist_ok=True)
        with chdir(folder):
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    return lambda script, arguments: partial(job, script, arguments)


def crash_and_requeue(job, folder, crash_at):
    """The most times that one run's journal has the last step before the crash."""
    real_step = Run.step

    def step(self, state, *arguments):
        if state.step == crash_at:
            raise Crash
        return real_step(self, state, *arguments)

    with mock.patch.object(Run, "step", step), pytest.raises(Crash):
        job(folder)
    job(folder)
    journals = (each.read_text() for each in folder.rglob("journal.jsonl"))
    return max(each.count(f'"Measured","step":{crash_at},') for each in journals)


@pytest.mark.parametrize("script", BRIEFLY)
def test_an_example_resumes_exactly(script, job_of, tmp_path):
    arguments, stops, crash_at = BRIEFLY[script]
    ft.check_resume(job := job_of(script, arguments), stops=stops)
    assert crash_and_requeue(job, tmp_path, crash_at) == 2


@pytest.mark.long
@pytest.mark.parametrize("script", OTHERS)
def test_an_example_goes_on_after_a_crash_with_no_refusal_or_warning(script, job_of, tmp_path):
    arguments, crash_at = OTHERS[script]
    assert crash_and_requeue(job_of(script, arguments), tmp_path, crash_at) == 2
