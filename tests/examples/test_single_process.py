import re
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_demo_reaches_97_percent_and_says_where_to_look(tmp_path):
    output = run(EXAMPLES / "digits.py", cwd=tmp_path)
    assert float(re.search(r"Test accuracy.*: ([\d.]+)%", output)[1]) >= 97
    assert (
        tmp_path / re.search(r"Best val/loss.*, in (.*)", output)[1] / "model.safetensors"
    ).exists()
    assert "tensorboard --logdir runs/digits/tensorboard" in output


def test_the_custom_policy_passes_its_tests_and_acts_in_a_real_run(tmp_path):
    script = EXAMPLES / "custom_policy.py"
    assert "2 passed" in run("-m", "pytest", "-p", "no:cacheprovider", script, cwd=tmp_path)
    assert "Unfreezing backbone" in run(script, cwd=tmp_path)


@pytest.mark.long
def test_recovery_converges_where_the_unguarded_run_does_not(tmp_path):
    output = run(EXAMPLES / "recovery.py", cwd=tmp_path)
    unguarded, guarded = map(float, re.findall(r"([\d.]+)% accuracy", output))
    assert unguarded < 20 and guarded > 95
    (logs,) = tmp_path.glob("runs/recovery/guarded-*/tensorboard")
    assert [note.step for note in EventAccumulator(str(logs)).Reload().Tensors("recover")] == [
        131,
        211,
    ]


def test_the_poisoned_row_is_found_and_passed_over(tmp_path):
    found, spoiled, mended = run(EXAMPLES / "poisoned_row.py", cwd=tmp_path).splitlines()[:3]
    assert re.fullmatch(r"The loss leapt at step \d+, on row 2718\.", found)
    assert float(spoiled.split()[-1]) > 1 and "first leap at None" not in spoiled
    assert float(mended.split()[-1]) < 0.1 and "first leap at None" in mended
