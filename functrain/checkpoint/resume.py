"""The one decision on what a run resumes from, in a runner or a host."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from functrain.checkpoint.catalog import Catalog, Listing
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.record import Record
from functrain.core.events import RunStarted
from functrain.core.reducer import Policy, reduce
from functrain.core.serialize import from_plain
from functrain.errors import CheckpointError, DamagedCheckpointError, RunFolderError
from functrain.journal.reader import notes_backwards

_START_AFRESH = "To train anew, pass fresh=True or choose another folder."


def newest_sound(catalog: Catalog, listing: Listing) -> tuple[Manifest | None, dict[str, str]]:
    """The newest resumable checkpoint whose files are as committed, and what ails newer ones."""
    damaged: dict[str, str] = {}
    for manifest in reversed(listing.manifests):
        if manifest.kind == "resumable":
            try:
                catalog.verify(manifest)
                return manifest, damaged
            except DamagedCheckpointError as error:
                damaged[manifest.name] = str(error)
    return None, damaged


def choose(
    catalog: Catalog, folder: Path, loaded: Record | None, how_to_resume: str | None
) -> tuple[Manifest | None, list[Manifest]]:
    """The checkpoint to resume from, if any, and all that remain once its way is clear.

    A host has made its choice already, and `loaded` is the record that it found, if any. Without
    a host, `how_to_resume` is None.
    """
    listing = catalog.scan()
    leaving = dict(listing.unreadable)
    if loaded is not None:
        chosen, later = _as_loaded(catalog, listing, loaded, how_to_resume)
        why = f"resuming from step {loaded.state.step}: moved a later checkpoint"
        leaving |= {manifest.name: why for manifest in later}
    else:
        _refuse_if_removed(folder)
        chosen, damaged = newest_sound(catalog, listing)
        leaving |= damaged
        if chosen is None:
            _refuse_to_start_over(catalog, folder, leaving)
            saved = (each for each in listing.manifests if each.kind != "dump")
            leaving = {each.name: "these are the weights of an earlier attempt" for each in saved}
        elif how_to_resume is not None:
            raise RunFolderError(
                f"{catalog.describe()} has a run at step {chosen.state.step}, and training is "
                f"starting from the beginning. {how_to_resume} {_START_AFRESH}"
            )
    catalog.clean_up()
    for name, problem in leaving.items():
        _warn(f"{problem}. {name} is now in {catalog.set_aside(name)}.")
    return chosen, [manifest for manifest in listing.manifests if manifest.name not in leaving]


def _as_loaded(
    catalog: Catalog, listing: Listing, record: Record, how_to_resume: str | None
) -> tuple[Manifest | None, list[Manifest]]:
    """The checkpoint that a host has loaded, if it is here, and those that are in its way."""
    if record.kind != "resumable":
        raise CheckpointError(
            f"{record.checkpoint} has weights only, so training cannot go on from it. "
            f"{how_to_resume}"
        )
    saved = [each for each in listing.manifests if each.kind != "dump"]
    if any(each.bookmarks.get("run") != record.run for each in saved):
        raise RunFolderError(
            f"{catalog.describe()} belongs to another run than the checkpoint that was "
            "loaded. Nothing was changed. Give that run's folder, or an empty one."
        )
    if record.checkpoint in listing.unreadable:
        raise DamagedCheckpointError(listing.unreadable[str(record.checkpoint)])
    # A name is used again after a resume from an earlier checkpoint, and bookmarks never are.
    identity = record.checkpoint, record.bookmarks
    ours = next((each for each in saved if (each.name, each.bookmarks) == identity), None)
    if ours is not None:
        catalog.verify(ours)
        later = [each for each in saved if each.sequence > ours.sequence]
    else:
        later = [each for each in saved if each.state.step > record.state.step]
    # A crash leaves only weights after the newest resumable checkpoint. Going back further is a
    # choice, and retention would otherwise delete all that the run had reached since.
    return ours, later if any(each.kind == "resumable" for each in later) else []


def refuse_to_repeat(folder: Path, name: str, step: int, policy: Policy) -> None:
    """Without `keep_latest`, a finished run's newest checkpoint may be from long before its end."""
    notes = notes_backwards(folder)
    last = next(notes, {})
    if not last.get("finished") or not (final := from_plain(last["state"])).healthy:
        return
    if final.step <= step:
        return
    saved = (note["checkpoint"] for note in notes if note.get("kind") == "resumable")
    if next(saved, None) != name:
        return  # a later checkpoint was damaged, and repeating those steps is the repair
    ended = f"the run in {folder} ended at step {final.step}, but can resume only from {name}"
    if reduce(policy, final, RunStarted())[0].stopped:
        raise RunFolderError(
            f"{ended}, so it would train again. keep_latest saves a run's end. Use load_weights "
            f"for its results. {_START_AFRESH}"
        )
    _warn(ended)


def _refuse_if_removed(folder: Path) -> None:
    for note in notes_backwards(folder):
        if note["record"] == "removed":
            raise RunFolderError(
                f"the run in {folder} is complete, and remove_checkpoints deleted what it would "
                f"resume from. {_START_AFRESH}"
            )
        if note["record"] not in ("end", "mark"):
            return


def _refuse_to_start_over(catalog: Catalog, folder: Path, damaged: Mapping[str, str]) -> None:
    if damaged:
        raise DamagedCheckpointError(
            f"no checkpoint in {catalog.describe()} is fit to resume from: "
            f"{'; '.join(damaged.values())}. Nothing was changed. Restore the files from a copy. "
            + _START_AFRESH
        )
    notes = list(notes_backwards(folder))
    saved = [note for note in notes if note["record"] == "saved" and note["kind"] != "dump"]
    if any(note["kind"] == "resumable" for note in saved) or any(
        note.get("resumed_from") for note in notes
    ):
        storage = next((note["storage"] for note in notes if note.get("storage")), None)
        raise RunFolderError(
            f"the journal in {folder} records checkpoints, and {catalog.describe()} has none to "
            f"resume from. Put them back, or pass storage={storage!r} as the run did. "
            + _START_AFRESH
        )
    if saved and notes[0]["record"] == "end":
        stop = from_plain(notes[0]["state"]).stopped
        if notes[0]["finished"] and (stop is None or stop.normal):
            raise RunFolderError(
                f"the run in {folder} is complete, and kept weights only, so it cannot go on. "
                f"keep_latest makes a run resumable. {_START_AFRESH}"
            )
    if notes:
        _warn(f"the run in {folder} has no checkpoint to resume from, so it starts at step 0")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
