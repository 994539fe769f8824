"""The picture that `functrain replay --plot` draws."""

from collections.abc import Mapping

from functrain.cli.terminal import printable
from functrain.errors import ConfigError
from functrain.history import Recording, Replay
from functrain.history.pictures import thinned
from functrain.training.plots import literal, new_figure, save_figure


def check_plot(path: str) -> None:
    """Fail before any long work, if matplotlib is missing."""
    try:
        new_figure()
    except ImportError as error:
        raise ConfigError(f"cannot draw {path}: {error}") from None


def plot_replay(path: str, recording: Recording, name: str, results: Mapping[str, Replay]) -> None:
    """The curve, with a line at each stop, a ring at each best, and a dot at each checkpoint."""
    steps, values = recording.curve(name)
    shown = list(thinned(values))
    figure = new_figure(8.0, 4.0)
    axes = figure.add_subplot()
    positions = [recording.label(steps[index]) for index in shown]
    axes.plot(positions, [values[index] for index in shown], color="0.45", linewidth=1)
    for number, (label, result) in enumerate(results.items()):
        color = f"C{number % 10}"
        if result.stopped_step is not None:
            text = f"{label} stops at {result.stopped_step}"
            axes.axvline(result.stopped_step, color=color, linestyle="--", label=text)
        if best := result.state.best.get(name):
            at = recording.label(best.step)
            text = f"best {best.value:.4g} at {at}" + (f" with {label}" * (len(results) > 1))
            # Each ring is larger than the last, so that equal bests all show.
            ring = {"markersize": 9 + 4 * number, "fillstyle": "none", "color": color}
            axes.plot([at], [best.value], "o", label=text, **ring)  # type: ignore[arg-type]
        kept = result.state.top_k.get(name, ())
        marks = [recording.label(score.step) for score in kept], [score.value for score in kept]
        axes.plot(*marks, ".", color=color, label="checkpoints kept" if len(results) == 1 else None)
        for change in result.changes[:1]:
            text = "the curve may not apply"
            axes.axvspan(change.step, positions[-1], color="0.9", zorder=0, label=text)
    axes.set(xlabel=recording.unit, ylabel=literal(printable(name)))
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside right upper", fontsize="small")
    save_figure(figure, path)
