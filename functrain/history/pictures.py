"""The picture of runs that are compared."""

import math
import os
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from functrain.core.printing import printable
from functrain.errors import ConfigError, HistoryError
from functrain.history.readers.sources import read
from functrain.history.summary import RunSummary
from functrain.training.plots import literal, new_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 4000
_COLORS = 10


def plot_runs(
    runs: Sequence[RunSummary], path: str | os.PathLike[str] | None, metric: str | None
) -> "Figure":
    """The best ten have a colour and a name. A fork's line begins where it leaves its parent's."""
    figure = new_figure(8.5, 5.0)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    ranked = Counter(n for run in runs for n, best in run.best.items() if n in best.metrics)
    name = metric or (ranked.most_common(1)[0][0] if ranked else "loss")
    leaders = runs if len(runs) <= _COLORS else sorted(runs, key=lambda run: run._rank(name))
    colors = {run.name: f"C{number}" for number, run in enumerate(leaders[:_COLORS])}
    lines, lacking = {}, []
    for run in runs:
        try:
            recording = read(run.location)
            curve = recording.curve(name)
        except (ConfigError, HistoryError) as error:
            lacking.append(error)
            continue
        since = run.forked_at if any(each.name == run.parent for each in runs) else None
        color = colors.get(run.name)
        style = {"color": color or "0.8", "zorder": (2 + (since is None)) if color else 1}
        line = _draw(top, *curve, since, style)
        if color:
            best = run.best.get(name)
            lines[run.name + (f" (best {best.value:.4g})" if best else "")] = line
            with suppress(HistoryError):
                _draw(bottom, *recording.curve("lr"), since, style)
    if len(lacking) == len(runs):
        raise lacking[0] if lacking else ConfigError("there is no run to draw")
    if lacking:
        warnings.warn(f"{len(lacking)} of the runs are not drawn: {lacking[0]}", stacklevel=3)
    top.set(ylabel=literal(printable(name)))
    bottom.set(xlabel="step", ylabel="rate")
    values = [y for line in top.lines for y in line.get_ydata() if math.isfinite(y)]
    if values and 0 < min(values) * 5 < max(values):  # or the first steps would flatten the rest
        top.set_yscale("log")
        top.yaxis.set_major_formatter("{x:g}")
        if max(values) < 30 * min(values):
            top.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:e}"[0] in "2346"))
    for axes in (top, bottom):
        axes.grid(alpha=0.3)
    labels = [literal(printable(label)) for label in lines]
    figure.legend(lines.values(), labels, loc="outside right upper", fontsize="small")
    return save_figure(figure, path)


def _draw(
    axes: Any, steps: Sequence[int], values: Sequence[float], since: int | None, style: Any
) -> Any:
    first = 0 if since is None else max(0, bisect_right(steps, since) - 1)
    shown = [first + index for index in thinned(values[first:])]
    marks = {"marker": "o", "markersize": 4, "markevery": [0]} if since or len(shown) == 1 else {}
    points = [steps[index] for index in shown], [values[index] for index in shown]
    return axes.plot(*points, linewidth=1.3, **style, **marks)[0]


def thinned(values: Sequence[float]) -> Iterator[int]:
    """The points to draw. A long curve keeps the lowest and highest of each stretch."""
    stretch = math.ceil(len(values) / _MOST_POINTS)
    for start in range(0, len(values), stretch):
        indices = range(start, min(start + stretch, len(values)))
        finite = [index for index in indices if math.isfinite(values[index])] or [start]
        yield from sorted({choose(finite, key=values.__getitem__) for choose in (min, max)})
