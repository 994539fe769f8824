"""`ft.plan` on each example's policy and objects, against the disk that the example then takes."""

import copy
import runpy
import sys
from pathlib import Path

import pytest

import functrain as ft
from functrain import history
from functrain.runtime.run import Run
from tests.disk_use import peak_disk

EXAMPLES = Path(__file__).parents[2] / "examples"
LORA = ["--steps", "6", "--period", "2", "--batch-size", "1", "--validation-samples", "1"]
# Arguments, the steps in an epoch, and whether every evaluation improves on the last.
JOBS = {
    "digits.py": (["--epochs", "7"], 34, True),
    "language_model.py": (["--tokens", "40000", "--save-every", "7000"], None, True),
    "custom_policy.py": ([], 16, False),
    "unfreezing.py": ([], 44, False),
    "cool_downs.py": ([], None, False),
    "recovery.py": ([], None, False),
    "poisoned_row.py": ([], 300, True),
    "lora.py": (LORA, None, True),
}


class Enough(Exception):
    pass


@pytest.mark.long
@pytest.mark.parametrize("script", JOBS)
def test_the_plans_peak_disk_covers_the_real_one(script, tmp_path, monkeypatch, request):
    if script == "lora.py":
        request.getfixturevalue("distilgpt2")
    arguments, epoch, improves = JOBS[script]
    runs, build, close = [], Run.__init__, Run.close

    def note(self, policy, folder, options, *host):
        runs.append((policy, copy.deepcopy(dict(options.objects)), options.export))
        build(self, policy, folder, options, *host)

    def end_with_the_first_that_saves(self, error):
        close(self, error)
        if error is None and self.state.saves:
            raise Enough(self.folder)

    monkeypatch.setattr(Run, "__init__", note)
    monkeypatch.setattr(Run, "close", end_with_the_first_that_saves)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.chdir(tmp_path)
    with peak_disk() as peaks, pytest.raises(Enough) as ended:
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    state, (policy, objects, export) = history.read(*ended.value.args).final_state, runs[-1]
    counts = {name: total // state.step for name, total in state.counts.items()}
    plan = ft.plan(policy, objects, steps_per_epoch=epoch, counts=counts, export=export)
    real = max(size for _, size in peaks)
    assert real <= plan.peak_bytes
    assert plan.peak_bytes <= 1.1 * real or not improves
