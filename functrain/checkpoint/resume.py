"""The one decision on what a run resumes from, in a runner or a host."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from attrs import evolve

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.keeping import Keeper
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.record import Record
from functrain.checkpoint.survey import Survey
from functrain.core.disk import Disk
from functrain.core.events import RunStarted
from functrain.core.reducer import Policy, reduce
from functrain.core.serialize import from_plain
from functrain.core.state import TrainState, step_of
from functrain.errors import CheckpointError, DamagedCheckpointError, RunFolderError, StateError
from functrain.journal.parent import read_parent
from functrain.journal.reader import last_resumable, notes_backwards
from functrain.journal.writer import Journal

Verify = Callable[[Manifest, Iterable[str]], None]

_START_AFRESH = "To train anew, pass fresh=True or choose another folder."
_MOST_SHOWN = 5


def newest_sound(
    survey: Survey, objects: Collection[str], verify: Verify | None = None
) -> tuple[Manifest | None, dict[str, str]]:
    """The newest resumable checkpoint with sound files for `objects`, and what ails others."""
    damaged: dict[str, str] = {}
    verify = verify or survey.catalog.verify
    for step in survey.steps:
        rivals = [each for each in survey.at(step) if each.kind == "resumable"]
        # A script with fewer objects may have saved again at this step.
        rivals.sort(key=lambda each: len(each.objects.keys() & objects), reverse=True)
        for manifest in (each for each in rivals if survey.lineage.leads_through(each.bookmarks)):
            try:
                verify(manifest, manifest.files_for(objects, streams=True))
                return manifest, survey.unreadable | damaged
            except DamagedCheckpointError as error:
                damaged[manifest.name] = str(error)
    return None, survey.unreadable | damaged


def choose(
    catalog: Catalog,
    folder: Path,
    segment: str,
    objects: Collection[str],
    loaded: Record | None,
    how_to_resume: str | None,
    verify: Verify,
) -> tuple[Manifest | None, Keeper]:
    """The checkpoint to resume from, if any, and the keeper of those that the run answers for.

    A host has made its choice already, and `loaded` is the record that it found, if any. Without
    a host, `how_to_resume` is None.
    """
    survey, leaving = Survey(catalog), dict[str, str]()
    if loaded is not None:
        _refuse_if_past_the_fork(folder, loaded, how_to_resume)
        chosen = _as_loaded(survey, loaded, objects, how_to_resume, verify)
    else:
        _refuse_if_removed(survey, folder)
        is_lost = survey.is_usurped and last_resumable(folder)
        chosen, leaving = (None, {}) if is_lost else newest_sound(survey, objects, verify)
        if chosen is None:
            _refuse_to_start_over(catalog, folder, leaving)
        elif how_to_resume is not None:
            raise RunFolderError(
                f"{catalog.describe()} has a run at step {chosen.state.step}, and training is "
                f"starting from the beginning. {how_to_resume} {_START_AFRESH}"
            )
    start = chosen or loaded
    state = start.state if start else TrainState()
    lineage = survey.past_of(start.bookmarks if start else {"lineage": {}}, state, segment)
    steps = takewhile(lambda step: step >= state.step, survey.steps)
    later = [
        each
        for each in chain.from_iterable(map(survey.at, steps))
        if lineage.saved(each.bookmarks) and not lineage.leads_through(each.bookmarks)
    ]
    # A crash leaves only weights after the newest resumable checkpoint, and the repeated steps
    # replace those. If the run goes back further, it may never reach again what it had.
    is_rewound = _has_lost_later(survey, folder, state.step)
    if not start or is_rewound or any(each.kind == "resumable" for each in later):
        why = f"resuming from step {state.step}: moved a later checkpoint"
        why = why if start else "these are the weights of an earlier attempt"
        leaving, later = {each.name: why for each in later} | leaving, []
    return chosen, _take_over(survey, Keeper(catalog, lineage), state, later, leaving)


def _take_over(
    survey: Survey,
    keeper: Keeper,
    state: TrainState,
    ahead: Sequence[Manifest],
    leaving: Mapping[str, str],
) -> Keeper:
    """Clear the run's way, and finish the deletions that a kill cut short."""
    catalog, recent = survey.catalog, list[Manifest]()
    # More than one only if a host has loaded a checkpoint of its own.
    for each in survey.everyones():
        if keeper.lineage.leads_through(each.bookmarks) and each.name not in leaving:
            recent.insert(0, each)
            if each.kind == "resumable":
                break
    held = state.checkpoints.union(*(each.state.checkpoints for each in recent[:1]))
    recent += reversed(ahead)
    # Only a dump's kind matters here, so those that are held need not be read.
    keeper.disk = Disk(dict.fromkeys(sorted(held.intersection(survey.names)), "weights"))
    for each in recent:
        keeper.disk.kinds[each.name] = each.kind
        if each.kind == "resumable":
            keeper.disk.resumable = each.name, each.state
    keeper.disk.ahead = frozenset(each.name for each in ahead)

    catalog.clean_up(held.difference(each.name for each in recent))
    for each in recent:
        keeper.note(each)
        if each.releases and catalog.is_releasing(each.name):
            keeper.release(evolve(each, releases=[n for n in each.releases if n not in held]))
    others = [name for name in catalog.names() if name not in keeper.disk.kinds]
    found = {name: survey.read(name) for name in others if name not in keeper.overdue}
    for name, problem in {**survey.unreadable, **leaving}.items():
        keeper.disk.kinds.pop(name, None)
        _warn(f"{problem}. {name} is now in {catalog.storage.describe(catalog.set_aside(name))}.")
    strays = [
        name
        for name, each in found.items()
        if each and each.kind != "dump" and name not in leaving and catalog.committed(name)
    ]
    if strays:
        more = f" and {len(strays) - _MOST_SHOWN} more" if len(strays) > _MOST_SHOWN else ""
        _warn(
            f"{catalog.describe()} has {', '.join(strays[:_MOST_SHOWN])}{more}, which this run "
            "did not save or no longer holds. It neither resumes from nor deletes such a "
            "checkpoint. To go on from one, copy it into the checkpoints/ of an empty folder."
        )
    return keeper


def _has_lost_later(survey: Survey, folder: Path, step: int) -> bool:
    name = last_resumable(folder) or ""
    if not re.match(r"step-\d+(-|$)", name) or step_of(name) <= step:
        return False
    if name not in survey.names or not (survey.read(name) or name in survey.unreadable):
        _warn(
            f"the journal in {folder} records {name}, of step {step_of(name)}, and "
            f"{survey.catalog.describe()} no longer has it. The run goes back to step {step}."
        )
    return True


def _as_loaded(
    survey: Survey,
    record: Record,
    objects: Collection[str],
    how_to_resume: str | None,
    verify: Verify,
) -> Manifest | None:
    """The checkpoint that a host has loaded, if it is here."""
    if record.kind != "resumable":
        raise CheckpointError(
            f"{record.checkpoint} has weights only, so training cannot go on from it. "
            f"{how_to_resume}"
        )
    newest = next(survey.own(), None)
    if newest and newest.bookmarks.get("run") != record.run:
        raise RunFolderError(
            f"{survey.catalog.describe()} belongs to another run than the checkpoint that was "
            "loaded. Nothing was changed. Give that run's folder, or an empty one."
        )
    name = record.checkpoint
    found = survey.read(name) if name and name in survey.names else None
    if name and name in survey.unreadable:
        raise DamagedCheckpointError(survey.unreadable[name])
    # A name is used again after a resume from an earlier checkpoint, and bookmarks never are.
    if found is None or found.bookmarks != record.bookmarks:
        return None
    verify(found, found.files_for(objects, streams=True))
    return found


def _refuse_if_past_the_fork(folder: Path, record: Record, how_to_resume: str | None) -> None:
    """A host's records do not tell a fork from its parent, or from its siblings, by name."""
    parent = read_parent(folder)
    is_own = parent is None or parent.mark in record.bookmarks.get("lineage", ())
    if parent and not is_own and record.state.step > parent.step:
        raise RunFolderError(
            f"{folder} is a fork at step {parent.step}, and the checkpoint that was loaded is "
            f"another run's, of step {record.state.step}. Nothing was changed. {how_to_resume}"
        )


def refuse_to_repeat(folder: Path, name: str, step: int, policy: Policy) -> None:
    """Without `keep_latest`, a finished run's newest checkpoint may be from long before its end."""
    last = next(notes_backwards(folder), {})
    if not (final := _finished_in(last)) or final.step <= step:
        return
    if last_resumable(folder) != name:
        return  # a later checkpoint was damaged, and repeating those steps is the repair
    ended = f"the run in {folder} ended at step {final.step}, but can resume only from {name}"
    if reduce(policy, final, RunStarted())[0].stopped:
        raise RunFolderError(
            f"{ended}, so it would train again. keep_latest saves a run's end. Use load_weights "
            f"for its results. {_START_AFRESH}"
        )
    _warn(ended)


def _finished_in(note: Mapping[str, Any]) -> TrainState | None:
    """The final state, if this is the note of a normal end."""
    with suppress(StateError):
        if note.get("finished") and (state := from_plain(note["state"])).healthy:
            return state
    return None


def _refuse_if_removed(survey: Survey, folder: Path) -> None:
    has_finished = False
    for note in notes_backwards(folder):
        has_finished |= note.get("finished", False)
        if note["record"] == "removed":
            if not has_finished and isinstance(names := note.get("checkpoints"), list):
                _finish_removing(survey, folder, names)
            raise RunFolderError(
                f"the run in {folder} is complete, and remove_checkpoints deleted what it would "
                f"resume from. {_START_AFRESH}"
            )
        if note["record"] not in ("end", "mark"):
            return


def _finish_removing(survey: Survey, folder: Path, names: Collection[str]) -> None:
    left = [name for name in survey.names if name in names]
    if not Keeper(survey.catalog, survey.lineage).delete(left, None):
        with closing(Journal(folder, "")) as journal:
            journal.note("removed", durable=True)  # so that one put back later stays


def _refuse_to_start_over(catalog: Catalog, folder: Path, damaged: Mapping[str, str]) -> None:
    if damaged:
        raise DamagedCheckpointError(
            f"no checkpoint in {catalog.describe()} is fit to resume from: "
            f"{'; '.join(damaged.values())}. Nothing was changed. Restore the files from a copy. "
            + _START_AFRESH
        )
    notes = list(notes_backwards(folder))
    if last_resumable(folder):
        parent = read_parent(folder)  # whose notes a fork has too
        first = next(
            (n for n, e in enumerate(notes) if parent and e.get("segment") == parent.mark),
            len(notes),
        )
        storage = next(
            (note["storage"] for note in notes[: first + 1] if note.get("storage")), None
        )
        is_same = storage == (
            None if catalog.storage.is_at(folder) else catalog.storage.describe("")
        )
        advice = "" if is_same else f", or pass storage={storage!r} as the run did"
        advice += ". A fork needs the same storage= as its runner" * bool(parent and not is_same)
        raise RunFolderError(
            f"the journal in {folder} records checkpoints, and {catalog.describe()} has none of "
            f"them to resume from. Put them back{advice}. " + _START_AFRESH
        )
    has_weights = any(note.get("kind") == "weights" for note in notes)
    if has_weights and _finished_in(notes[0]):
        raise RunFolderError(
            f"the run in {folder} is complete, and kept weights only, so it cannot go on. "
            f"keep_latest makes a run resumable. {_START_AFRESH}"
        )
    if notes:
        _warn(f"the run in {folder} has no checkpoint to resume from, so it starts at step 0")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
