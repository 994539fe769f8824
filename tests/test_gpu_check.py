"""`python -m functrain.gpu_check`, rehearsed on the CPU so that it cannot rot."""

import time

import pytest
import torch

from functrain.gpu_check import __main__ as program
from functrain.gpu_check import checks
from functrain.gpu_check.harness import Check
from functrain.tensors import rng


def forgets_the_random_streams(device, folder):
    rng.restore = lambda *arguments, **options: None
    checks.resume(device, folder)


def hangs(device, folder):
    time.sleep(600)


@pytest.mark.parametrize("word", ["side groups", pytest.param("", marks=pytest.mark.long)])
def test_a_fault_and_a_hang_fail_alone_and_nothing_passes_for_a_gpu(
    word, tmp_path, monkeypatch, capsys
):
    """tests/accelerator runs the real checks, so here a few of them are enough."""
    planted = [Check("fault", forgets_the_random_streams), Check("hang", hangs, seconds=0.5)]
    # A crowded machine must not make the real ones time out.
    real = [check._replace(seconds=300) for check in checks.CHECKS]
    real = [check for check in real if word in check.name or check.name == "rollback"]
    monkeypatch.setattr(program, "CHECKS", [*planted, *real])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert program.main(["--cpu"]) == 1
    report = capsys.readouterr().out
    found = {line[16:]: line[:8].strip() for line in report.splitlines() if line[12:16] == " s  "}
    expected = {check.name: "not run" if check.needs_gpu else "passed" for check in real}
    assert found == {"fault": "FAILED", "hang": "FAILED"} | expected, report
    assert "the resumed model: '0.weight' is off by" in report
    assert "On the CPU, which shows nothing about a GPU" in report
    (log,) = tmp_path.glob("*.log")
    assert "(most recent call first)" in log.read_text()


def test_without_a_gpu_it_does_not_pretend_to_check(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        program.main([])
    assert "sees no CUDA GPU, so nothing was checked" in capsys.readouterr().err
