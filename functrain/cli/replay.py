"""`functrain replay`."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from functrain import history
from functrain.cli.arguments import NewCommand
from functrain.cli.plot import check_plot, plot_replay
from functrain.cli.policy_file import policy_from
from functrain.cli.terminal import complain, say, table
from functrain.core import checks
from functrain.core.checks import counted
from functrain.core.monitor import Monitor
from functrain.core.state import Score
from functrain.errors import ConfigError
from functrain.history import Recording, Replay
from functrain.history.patience import leaders

_MOST_LISTED = 20


def add_commands(new_command: NewCommand) -> None:
    summary = "say what early stopping, or any policy, would have done in a recorded run"
    add = new_command("replay", _replay, summary).add_argument
    add(
        "path", metavar="PATH", help="a run or TensorBoard folder, or a JSON, JSON Lines or CSV log"
    )
    add("--monitor", metavar="NAME", help="the metric that ranks evaluations")
    add("--mode", choices=("min", "max"), help="whether lower or higher is better")
    add(
        "--patience",
        type=int,
        nargs="+",
        action="extend",
        metavar="N",
        help="stop on the Nth bad evaluation in a row; several give a table",
    )
    add("--min-delta", type=float, metavar="D", help="an improvement must exceed it (default: 0)")
    add("--top-k", type=int, metavar="K", help="how many checkpoints to keep (default: 1)")
    add("--policy", metavar="FILE.py:NAME", help="run this file, and replay its policy instead")
    add("--step-column", metavar="NAME", help="the column that numbers a log's rows")
    add("--plot", metavar="FILE", help="draw the curve and its marks, as .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON, and put any notes on standard error")


def _replay(options: argparse.Namespace) -> int:
    if options.plot:
        check_plot(options.plot)
    if options.policy:
        _replay_policy(options)
    else:
        _replay_patiences(options)
    return 0


def _replay_patiences(options: argparse.Namespace) -> None:
    if not options.monitor or not options.mode:
        raise ConfigError(
            "replay needs --monitor NAME and --mode min|max, or --policy file.py:name"
        )
    if options.min_delta is not None and not options.patience:
        raise ConfigError("--min-delta bears on stopping alone, so it needs --patience")
    monitor = Monitor(options.monitor, mode=options.mode)
    patiences = options.patience or [None]
    for patience in options.patience or ():
        checks.whole("--patience", patience)
    min_delta = checks.number("--min-delta", options.min_delta or 0.0, minimum=0)
    top_k = checks.whole("--top-k", 1 if options.top_k is None else options.top_k)
    recording = history.read(options.path, step_column=options.step_column)
    results = history.compare_patience(
        recording, monitor, patiences, min_delta=min_delta, top_k=top_k
    )
    if options.json:
        rows = {each: _summary(recording, result, monitor.name) for each, result in results.items()}
        several = [{"patience": each, **row} for each, row in rows.items()]
        say(json.dumps(several if len(rows) > 1 else rows[patiences[0]]))
    else:
        _introduce(recording, monitor)
        if len(results) > 1:
            _tabulate(recording, results, monitor.name)
        else:
            _describe(recording, results[patiences[0]], monitor.name)
    _conclude(options, recording, monitor, {f"patience {n}": each for n, each in results.items()})


def _replay_policy(options: argparse.Namespace) -> None:
    for option in ("mode", "patience", "min_delta", "top_k"):
        if getattr(options, option) is not None:
            flag = "--" + option.replace("_", "-")
            raise ConfigError(f"{flag} cannot go with --policy. Put that setting in the policy.")
    with policy_from(options.policy) as (policy, classes):
        recording = history.read(options.path, step_column=options.step_column, event_types=classes)
        result = history.replay(policy, recording, monitor=options.monitor)
    best = result.state.best
    name = options.monitor or (min(best) if len(best) == 1 else None)
    if best and name not in best and (options.json or options.plot):
        raise ConfigError(f"this policy ranks by {', '.join(sorted(best))}. Choose with --monitor.")
    monitors = {each: Monitor(each, mode=score.mode) for each, score in sorted(best.items())}
    # A monitor that is a function has no recorded curve.
    curves = {each: monitor for each, monitor in monitors.items() if each in best[each].metrics}
    if options.json:
        more = {
            "stop_reason": result.state.stopped and result.state.stopped.reason,
            "checkpoints": result.checkpoints,
            "changes": [{"step": each.step, "kind": each.kind} for each in result.changes],
        }
        say(json.dumps(_summary(recording, result, name or "") | more))
    else:
        _introduce(recording, *curves.values())
        _describe(recording, result, *monitors, with_names=True)
        if recording.final_state == result.state:
            say("This is exactly the state that the run ended in.")
    _conclude(options, recording, curves.get(name or ""), {"the policy": result})


def _summary(recording: Recording, result: Replay, name: str) -> dict[str, Any]:
    best = result.state.best.get(name)
    return {
        "best_step": best and recording.label(best.step),
        "best_value": best and best.value,
        "stopped_step": result.stopped_step,
        "top_k_steps": _top_steps(recording, result, name),
    }


def _top_steps(recording: Recording, result: Replay, name: str) -> list[float]:
    return [recording.label(score.step) for score in result.state.top_k.get(name, ())]


def _introduce(recording: Recording, *monitors: Monitor) -> None:
    say(f"{recording.path} ends at {recording.unit} {recording.label(recording.last_step)}.")
    for monitor in monitors:
        steps, values = recording._scores(monitor.name)
        best = "none is finite"
        for index in leaders(monitor, values, len(values), 1):
            best = f"{values[index]:.6g} at {recording.unit} {recording.label(steps[index])}"
        say(f"Best {monitor.name} of the whole run ({counted(len(steps), 'evaluation')}): {best}")
    say()


def _score(recording: Recording, score: Score | None) -> str:
    if score is None:
        return "none"
    return f"{score.value:.6g} at {recording.unit} {recording.label(score.step)}"


def _saved(recording: Recording, result: Replay) -> str:
    total = recording.label(recording.last_step)
    return f"{result.steps_saved} ({result.steps_saved / total if total else 0:.0%})"


def _listed(items: Any) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(str, items[:_MOST_LISTED])) + more or "none"


def _describe(recording: Recording, result: Replay, *names: str, with_names: bool = False) -> None:
    unit, state = recording.unit, result.state
    stop = "never"
    if state.stopped and result.stopped_step is not None:
        stop = f"at {unit} {result.stopped_step}: {state.stopped.message}"
    kept = result.checkpoints if with_names else _top_steps(recording, result, names[0])
    table(
        [
            ("Stops", stop),
            *((f"Best {name} by then", _score(recording, state.best.get(name))) for name in names),
            (f"{unit.capitalize()}s saved", _saved(recording, result)),
            ("Checkpoints kept", _listed(kept)),
        ]
    )


def _tabulate(recording: Recording, results: Mapping[int | None, Replay], name: str) -> None:
    header = (
        "patience",
        "stops at",
        "best by then",
        f"{recording.unit}s saved",
        "checkpoints kept",
    )
    rows = [
        (
            patience,
            "never" if result.stopped_step is None else result.stopped_step,
            _score(recording, result.state.best.get(name)),
            _saved(recording, result),
            _listed(_top_steps(recording, result, name)),
        )
        for patience, result in results.items()
    ]
    table([header, *rows])


def _conclude(
    options: argparse.Namespace,
    recording: Recording,
    monitor: Monitor | None,
    results: Mapping[str, Replay],
) -> None:
    tell = complain if options.json else say
    last = list(results.values())[-1]
    for change in last.changes:
        where = f"{recording.unit} {change.step}"
        tell(f"warning: this policy would act on the training itself at {where}: {change.message}.")
    if last.changes:
        tell("warning: unless the run did the same, its curve no longer applies from there on.")
    for note in last.notes:
        tell(f"note: {note}")
    if options.plot:
        if monitor is None:
            raise ConfigError("--plot needs a recorded metric that the policy ranks by")
        plot_replay(options.plot, recording, monitor.name, results)
