import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import functrain as ft
from functrain import schedules
from functrain.errors import ConfigError

FALL = schedules.linear(start=1.0, end=0.0, steps=2)
ROOT = Path(__file__).parents[2]


def test_a_plot_is_saved_in_the_format_of_its_suffix(tmp_path):
    ft.plot_schedule(FALL, tmp_path / "new" / "rate.png", steps=3)
    ft.plot_schedule(FALL, str(tmp_path / "rate.svg"), steps=3)
    assert (tmp_path / "new" / "rate.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (tmp_path / "rate.svg").read_text()


def test_named_schedules_get_a_line_each_and_their_names_stay_text(tmp_path):
    curves = {r"$\nonsense$": FALL, "_head": lambda step: 2**step}
    (axes,) = ft.plot_schedule(curves, tmp_path / "a.png", steps=2, log=True).axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[1, 0.5, 0], [1, 2, 4]]
    assert axes.get_legend().get_texts()[1].get_text() == "_head"
    assert axes.get_yscale() == "log"


def test_a_very_long_run_is_sampled_from_end_to_end():
    steps = ft.plot_schedule(FALL, steps=10**12).axes[0].lines[0].get_xdata()
    assert (len(steps), steps[0], steps[-1]) == (5001, 0, 10**12)


@pytest.mark.parametrize(
    ("schedule", "name", "steps", "message"),
    [
        (0.1, "a.png", 3, "schedule must be .* got 0.1"),
        ({}, "a.png", 3, "at least one"),
        (FALL, "a.png", 0, "steps .* got 0"),
        (FALL, "picture", 3, "must end in a format"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, schedule, name, steps, message):
    with pytest.raises(ConfigError, match=message):
        ft.plot_schedule(schedule, tmp_path / name, steps=steps)
    assert not list(tmp_path.iterdir())


def test_without_matplotlib_the_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        ft.plot_schedule(FALL, steps=3)


def test_plotting_imports_neither_torch_nor_pyplot(tmp_path):
    code = (
        "import sys, functrain; functrain.plot_schedule(abs, sys.argv[1], steps=3);"
        "print(sorted({'torch', 'matplotlib.pyplot'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", code, str(tmp_path / "a.png")]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "[]\n"


def test_the_gallery_shows_every_schedule(tmp_path):
    gallery = runpy.run_path(str(ROOT / "examples" / "schedule_gallery.py"))
    figure = gallery["draw"](tmp_path / "gallery.png")
    titles = {axes.get_title().split(":")[0] for axes in figure.axes if axes.lines}
    assert titles == {*schedules.__all__} - {"Schedule"}
