"""Pictures, drawn with matplotlib, which is an extra. Nothing here imports torch or pyplot."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from functrain.core import checks
from functrain.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["plot_schedule"]

_MOST_POINTS = 5000


def new_figure(width: float = 7.0, height: float = 3.5) -> "Figure":
    """An empty figure, in inches. pyplot never knows of it, so it needs no display or closing."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "plots need matplotlib, which is functrain's `plot` extra. In a clone of functrain, "
            'run: pip install ".[plot]"'
        ) from error
    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def save_figure(figure: "Figure", path: str | os.PathLike[str] | None) -> "Figure":
    """Write `figure` in the format that the suffix of `path` names, if there is a path."""
    if path is not None:
        file, formats = Path(path), figure.canvas.get_supported_filetypes()
        # Given no suffix, matplotlib would write to another name than the one asked for.
        if file.suffix[1:].lower() not in formats:
            raise ConfigError(
                f"a picture's name must end in a format such as .png, .svg or .pdf, "
                f"got {str(file)!r}"
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file)
    return figure


def literal(text: str) -> str:
    """`text` as matplotlib must be given it, so that it is not read as mathematics."""
    return text.replace("$", r"\$")


def plot_schedule(
    schedule: Callable[[int], float] | Mapping[str, Callable[[int], float]],
    path: str | os.PathLike[str] | None = None,
    *,
    steps: int,
    log: bool = False,
    axes: "Axes | None" = None,
) -> "Figure":
    """Plot `schedule`, or a dict of named ones, from step 0 to `steps`, and save it to any `path`.

    `log` makes the value axis logarithmic. It draws on `axes` if given, or else on a new figure.
    A range of more than 5,000 steps is sampled evenly.

    >>> from functrain.schedules import linear
    >>> figure = plot_schedule(linear(start=1.0, end=0.0, steps=2), steps=3)
    >>> figure.axes[0].lines[0].get_ydata().tolist()
    [1.0, 0.5, 0.0, 0.0]
    """
    curves = schedule if isinstance(schedule, Mapping) else {"": schedule}
    if not curves:
        raise ConfigError("plot_schedule needs at least one schedule, got an empty dict")
    for curve in curves.values():
        checks.function("schedule", curve, "a schedule, or a dict of names to schedules")
    last = checks.whole("steps", steps)
    intervals = min(last, _MOST_POINTS)
    positions = [index * last // intervals for index in range(intervals + 1)]
    scale = "log" if checks.flag("log", log) else "linear"

    axes = new_figure().add_subplot() if axes is None else axes
    lines = [axes.plot(positions, list(map(curve, positions)))[0] for curve in curves.values()]
    axes.set(xlabel="step", ylabel="value", yscale=scale, xlim=(0, last))
    axes.grid(alpha=0.3)
    if isinstance(schedule, Mapping):
        axes.legend(lines, [literal(str(name)) for name in curves])
    figure = axes.get_figure(root=True)
    assert figure is not None
    return save_figure(figure, path)
