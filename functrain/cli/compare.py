"""`functrain compare`."""

import argparse
import json
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from attrs import asdict

from functrain.cli.arguments import NewCommand
from functrain.cli.plot import check_plot
from functrain.cli.terminal import complain, say, table
from functrain.core import checks
from functrain.core.printing import duration
from functrain.core.serialize import encode
from functrain.errors import ConfigError
from functrain.history import RunSummary, compare
from functrain.journal.format import FILE_NAME as JOURNAL

_WIDEST = 40
_CONTEXT = 60  # characters on each side of where policies differ


def add_commands(new_command: NewCommand) -> None:
    summary = "set runs side by side, with the settings that differ"
    add = new_command("compare", _compare, summary).add_argument
    add("runs", metavar="RUN", nargs="+", help="a run, a folder of runs, or a storage's URL")
    add("--metric", metavar="NAME", help="sort by its best, and draw and compare only it")
    add("--json", action="store_true", help="print one JSON object")
    add("--plot", metavar="FILE", help="draw the curves, as .png, .svg or .pdf")


def _compare(options: argparse.Namespace) -> int:
    if options.plot:
        check_plot(options.plot)
    comparison = compare(*options.runs)
    runs, metric = list(comparison.runs), options.metric
    monitors = sorted({name for run in runs for name in run.best})
    is_pair = len(runs) == 2 and all(Path(run.location, JOURNAL).is_file() for run in runs)
    if metric in monitors:
        runs.sort(key=lambda run: run._rank(metric))
    elif metric and not (is_pair or options.plot):
        raise ConfigError(f"no run ranks by {metric!r}. {checks.alternatives(metric, monitors)}")
    parting = comparison.parting(metric) if is_pair else None
    if parting and runs[0] is not comparison.runs[0]:
        parting = parting[0], {name: pair[::-1] for name, pair in parting[1].items()}
    if options.json:
        parts = parting and {"step": parting[0], "metrics": encode(parting[1])}
        say(
            json.dumps({"runs": list(map(_plain, runs)), **({"parting": parts} if is_pair else {})})
        )
    else:
        _print_table(runs, monitors)
        _print_policies(runs)
        if is_pair:
            _print_parting(parting)
    if options.plot:
        comparison.plot(options.plot, metric)
        (complain if options.json else say)(f"Drew {options.plot}.")
    return 0


def _plain(run: RunSummary) -> dict[str, Any]:
    best = {
        name: {"value": each.value, "step": each.step, "checkpoint": each.checkpoint}
        for name, each in run.best.items()
    }
    return {**asdict(run, recurse=False), "best": best, "time": run.time and dict(run.time)}


def _time(run: RunSummary) -> str:
    """All of it, and the largest share that was not training."""
    if not run.time or (total := sum(run.time.values())) < 1:
        return ""
    seconds, name = max((each, name) for name, each in run.time.items() if name != "steps")
    return f"{duration(total)}, {seconds / total:.0%} {name}"


def _print_table(runs: Sequence[RunSummary], monitors: Sequence[str]) -> None:
    def best(run: RunSummary, name: str) -> str:
        return f"{each.value:.6g} at {each.step}" if (each := run.best.get(name)) else ""

    def setting(run: RunSummary, key: str) -> str:
        text = str(run.settings.get(key, ""))
        half = _WIDEST // 2  # paths and lists tend to differ at one end
        return text if len(text) <= _WIDEST else f"{text[: half - 3]}...{text[-half:]}"

    keys = dict.fromkeys(key for run in runs for key in run.settings)
    columns = [
        ("run", [run.name for run in runs]),
        ("status", [run.status for run in runs]),
        ("step", [str(run.step) for run in runs]),
        ("stage", [run.stage or "" for run in runs]),
        *((f"best {name}", [best(run, name) for run in runs]) for name in monitors),
        ("time", [_time(run) for run in runs]),
        ("parent", [f"{run.parent} at {run.forked_at}" if run.parent else "" for run in runs]),
        *((key, [setting(run, key) for run in runs]) for key in keys),
    ]
    filled = [(title, *(cell or "-" for cell in cells)) for title, cells in columns if any(cells)]
    table(list(zip(*filled, strict=True)))


def _print_policies(runs: Sequence[RunSummary]) -> None:
    """Among many runs whose configs tell them apart, these would only say the same at length."""
    is_told_apart = len({str(sorted(run.settings.items())) for run in runs}) == len(runs)
    if any(run.policies for run in runs) and (len(runs) == 2 or not is_told_apart):
        say()
        say("Policies that differ:")
        texts = _without_shared_ends([", ".join(run.policies) for run in runs])
        table([(run.name, text or "-") for run, text in zip(runs, texts, strict=True)])


def _without_shared_ends(texts: Sequence[str]) -> list[str]:
    """All the stages are one policy, which would bury the one number that differs."""
    head = _shared_length(texts)
    tail = _shared_length([text[head:][::-1] for text in texts])
    start, cut = (each - _CONTEXT if each > 2 * _CONTEXT else 0 for each in (head, tail))
    return ["..." * bool(start) + t[start : len(t) - cut] + "..." * bool(cut) for t in texts]


def _shared_length(texts: Sequence[str]) -> int:
    return len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))))


def _print_parting(parting: tuple[int, dict[str, list[float]]] | None) -> None:
    say()
    if parting is None:
        say("Their metrics agree wherever both have a value.")
        return
    say(f"Their metrics part at step {parting[0]}:")
    table([(f"  {name}", repr(one), repr(other)) for name, (one, other) in parting[1].items()])
