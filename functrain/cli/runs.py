"""`functrain show`, `verify` and `export`. They take no lock and never write in the run."""

import argparse
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from functrain.checkpoint import audit
from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.facts import Facts
from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.lookup import last_steps
from functrain.checkpoint.manifest import Damaged, Manifest
from functrain.cli.arguments import Command, NewCommand, step_or_name
from functrain.cli.terminal import say, table
from functrain.core.checks import counted, whole
from functrain.core.printing import duration, size
from functrain.core.state import TrainState
from functrain.errors import (
    CheckpointError,
    ConfigError,
    DamagedCheckpointError,
    HistoryError,
    RunFolderError,
)
from functrain.history.incidents import incidents_in
from functrain.history.readers.journal import JournalRecording
from functrain.history.status import Status, read_status
from functrain.journal.format import FILE_NAME as JOURNAL

_MOST_LISTED = 8


def add_commands(new_command: NewCommand) -> None:
    def add(name: str, command: Command, summary: str) -> argparse.ArgumentParser:
        parser = new_command(name, command, summary)
        parser.add_argument("run", metavar="RUN", help="a run folder, or its storage's URL")
        return parser

    add("show", _show, "show a run's progress, best scores and checkpoints")
    add("verify", _verify, "exit with 1 if a checkpoint is damaged or missing")
    export = add("export", _export, "write a checkpoint's weights as one safetensors file")
    export.add_argument("out", metavar="OUT.safetensors", help="the file to write")
    option = export.add_mutually_exclusive_group().add_argument
    option("--which", default="best", help="best (default), latest, a step, a name, or 40,50,60")
    option("--average-last", metavar="N", type=int, help="the mean of the last N checkpoints")
    export.add_argument("--monitor", metavar="NAME", help="whose best, if the run has several")
    export.add_argument("--name", help="the key in the runner's objects (default: what was scored)")
    export.add_argument("--rank", type=int, help="whose weights, if the ranks' cannot be joined")


def _open(run: str) -> tuple[Catalog, Facts, list[Manifest]]:
    """The last are the checkpoints whose manifests are sound, oldest first."""
    catalog = Catalog(run)
    facts = catalog.facts()
    if not (catalog.has_journal or facts.tail.has_begun or any(facts.checkpoints.values())):
        raise RunFolderError(
            f"{catalog.storage.describe('')} has no {JOURNAL} and no checkpoint, so it is not a "
            "functrain run. Give the folder that the Runner was given. For another tool's log, "
            "use `functrain replay`."
        )
    found = filter(None, map(facts.manifest, facts.checkpoints))
    return catalog, facts, sorted(found, key=lambda each: each.sequence)


def _unreadable(facts: Facts) -> dict[str, str]:
    entries = facts.checkpoints.items()
    return {name: each.problem for name, each in entries if isinstance(each, Damaged)}


def _show(options: argparse.Namespace) -> int:
    catalog, facts, manifests = _open(options.run)
    final, is_folder = facts.tail.final, catalog.has_journal
    state = final or next((each.state for each in facts.own()), None)
    now = read_status(catalog) if is_folder or state else None
    rows = [
        ("Status", _status(final or (None if is_folder else state), now if is_folder else None))
    ]
    if now and now.parent:
        rows.append(("Fork of", f"{now.parent.folder} at step {now.parent.step}"))
    if now and now.state.stage:
        rows.append(("Stage", now.state.stage))
    if now and is_folder and not final:
        rows.append(("Progress", f"step {now.step}"))
    if now and now.idle is not None and now.status != "forked":
        rows.append(("Last step", f"{_span(now.idle)} ago"))
    if state:
        rows.append(("Progress" if final else "Last saved", _progress(state)))
        for name, score in sorted(state.best.items()):
            is_there = any(each.name == score.checkpoint for each in manifests)
            where = f"step {score.step}" + (f", in {score.checkpoint}" if is_there else "")
            rows.append((f"Best {name}", f"{score.value:.6g} at {where}"))
    times = now.time.items() if now and now.time else ()
    if spent := [f"{name} {duration(seconds)}" for name, seconds in times if seconds >= 0.05]:
        rows.append(("Time", ", ".join(spent)))
    rows += [("Accepted", each) for each in (now.accepted if now else ())]
    table(rows + (_incidents(options.run) if is_folder else []))
    say()
    if manifests:
        header = ("checkpoint", "kind", "size", "saved", "kept as")
        table([header, *(_checkpoint_row(each, state, facts.lineage) for each in manifests)])
    say(f"{counted(len(manifests), 'checkpoint')}, {size(sum(each.size for each in manifests))}")
    for name, problem in _unreadable(facts).items():
        say(f"{name} is damaged: {problem}")
    if facts.elsewhere:
        say(f"The run keeps its checkpoints in storage={facts.elsewhere!r}. Give that path or URL.")
    return 0


def _incidents(run: str) -> list[tuple[str, str]]:
    try:
        found = incidents_in(JournalRecording(Path(run).expanduser() / JOURNAL))
    except HistoryError as error:  # all else can be shown without it
        return [("Journal", str(error))]
    rollbacks = [f"{step} to {name}" for step, name in found.rollbacks]
    spikes = [
        f"{step} ({name} {value:.4g}, after {usual:.4g})"
        for step, name, value, usual in found.spikes
    ]
    rows: dict[str, Sequence[object]] = {
        "Rollbacks": rollbacks,
        "Skipped updates": found.skipped,
        "Largest spikes": spikes,
    }
    return [(title, _at_steps(each)) for title, each in rows.items() if each]


def _at_steps(items: Sequence[object]) -> str:
    more = f", and {len(items) - _MOST_LISTED} more" * (len(items) > _MOST_LISTED)
    return f"at step {', '.join(map(str, items[:_MOST_LISTED]))}{more}"


def _status(state: TrainState | None, now: Status | None) -> str:
    if state and state.stopped:
        return f"{state.stopped.reason}: {state.stopped.message}"
    if now is None:
        return "not stopped when it was last saved"
    return {
        "ended": "ended by its loop, with no stop from a policy",
        "killed": "killed: it did not end, and no process has it",
        "forked": "forked, and not yet started",
        "silent": "killed, or busy on another machine whose lock this one cannot see",
    }.get(now.status, now.status)


def _span(seconds: float) -> str:
    """In the largest unit of which there are two.

    >>> _span(1), _span(119), _span(7300), _span(1e6)
    ('1 second', '119 seconds', '2 hours', '11 days')
    """
    units = {"day": 86400, "hour": 3600, "minute": 60}
    unit = next((name for name, length in units.items() if seconds >= 2 * length), "second")
    return counted(int(seconds / units.get(unit, 1)), unit)


def _progress(state: TrainState) -> str:
    counts = [counted(state.epoch, "epoch"), counted(state.evaluations, "evaluation")]
    counts += [f"{total:,} {name}" for name, total in state.counts.items()]
    duration = timedelta(seconds=round(min(abs(state.elapsed), 1e12)))
    rate = "" if state.lr is None else f", rate {state.lr:.4g}"
    return f"step {state.step}, {', '.join(counts)}, {duration} of training{rate}"


def _checkpoint_row(
    manifest: Manifest, state: TrainState | None, lineage: Lineage
) -> tuple[str, ...]:
    roles: dict[str, str] = {}
    if state:
        for name, scores in state.top_k.items():
            for rank, score in enumerate(scores, 1):
                if score.checkpoint == manifest.name:
                    roles[name] = f"#{rank} {name} ({score.value:.6g})"
        for name, score in state.best.items():
            if score.checkpoint == manifest.name:
                roles[name] = f"best {name} ({score.value:.6g})"
    owners = [key for key, held in state.held.items() if manifest.name in held] if state else []
    kept_as = ", ".join([*roles.values(), *owners])
    if manifest.kind != "dump" and not lineage.saved(manifest.bookmarks):
        kept_as = "another run's"
    return manifest.name, manifest.kind, size(manifest.size), manifest.time, kept_as


def _verify(options: argparse.Namespace) -> int:
    catalog, facts, manifests = _open(options.run)
    damaged, sound = {name: [problem] for name, problem in _unreadable(facts).items()}, []
    for manifest in manifests:
        if not (damage := _damage(catalog, manifest)):
            sound.append(manifest)
            say(f"ok       {manifest.name}")
        # A live run deletes and replaces checkpoints, which is not damage.
        elif getattr(catalog.entry(manifest.name), "bookmarks", None) == manifest.bookmarks:
            damaged[manifest.name] = damage
    for name, found in damaged.items():
        for problem in found:
            say(f"DAMAGED  {name}: {problem}")
    missing = _missing(catalog)
    for name, problem in missing.items():
        say(f"MISSING  {name}: {problem}")
    total = size(sum(each.size for each in sound))
    say(f"{len(sound)} sound ({total}), {len(damaged)} damaged, {len(missing)} missing")
    return 1 if damaged or missing else 0


def _damage(catalog: Catalog, manifest: Manifest) -> list[str]:
    found = []
    for file in manifest.files:
        try:
            catalog.verify(manifest, [file])
        except DamagedCheckpointError as error:
            found.append(str(error))
        catalog.storage.drop_copies()
    return found


def _missing(catalog: Catalog) -> dict[str, str]:
    found: dict[str, str] = {}

    def insist(facts: Facts) -> None:
        found.clear()
        found.update(audit.missing(facts))
        if found:
            raise CheckpointError

    try:
        catalog.decide(insist)
    except CheckpointError:
        if not found:
            raise
    return found


def _export(options: argparse.Namespace) -> int:
    if not options.out.endswith(".safetensors"):
        raise ConfigError(f"the file to write must end in .safetensors, got {options.out!r}")
    which: Sequence[int | str] = [step_or_name(each.strip()) for each in options.which.split(",")]
    if options.average_last is not None:
        count = whole("--average-last", options.average_last)
        which = Catalog(options.run).decide(lambda facts: last_steps(facts, count))
    from functrain.checkpoint.weights import export_weights  # imports torch

    state = export_weights(
        options.run,
        options.out,
        which,
        monitor=options.monitor,
        name=options.name,
        rank=options.rank,
    )
    written = Path(options.out).expanduser().stat().st_size
    mean = f"the mean of {', '.join(map(str, which))}"
    what = mean if len(which) > 1 else f"the weights of step {state.step}"
    say(f"Wrote {what} to {options.out} ({size(written)}).")
    return 0
