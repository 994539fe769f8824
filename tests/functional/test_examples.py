import re
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, *arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_sweep_finds_a_rate_between_too_slow_and_too_fast(monkeypatch, capsys):
    text = output_of("rate_sweep.py", "--epochs=2", monkeypatch=monkeypatch, capsys=capsys)
    means = [float(mean) for mean in re.findall(r"^ +[\d.]+ +([\d.]+)%", text, re.MULTILINE)]
    assert len(means) == 8
    assert max(means) > 90
    assert max(means[0], means[-1]) < 50
    assert re.search(r"Best rate: 0\.(01|03|1)$", text)


def test_meta_learning_lowers_the_error_after_one_step(monkeypatch, capsys):
    text = output_of("meta_learning.py", "--steps=300", monkeypatch=monkeypatch, capsys=capsys)
    before, after = map(float, re.findall(r"\d+\.\d+", text))
    assert after < before / 2
