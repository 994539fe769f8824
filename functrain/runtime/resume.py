"""Decides which checkpoint a run resumes from, and never starts it over silently."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import Manifest
from functrain.core.events import RunStarted
from functrain.core.reducer import Policy, reduce
from functrain.core.serialize import from_plain
from functrain.errors import DamagedCheckpointError, RunFolderError
from functrain.journal.writer import notes_backwards

_START_AFRESH = "To train anew, pass fresh=True or choose another folder."


def choose(catalog: Catalog, folder: Path) -> tuple[Manifest | None, list[Manifest]]:
    """The newest sound resumable checkpoint, if any, and all checkpoints that remain."""
    _refuse_if_removed(folder)
    listing = catalog.scan()
    damaged = dict(listing.unreadable)
    chosen = None
    for manifest in reversed(listing.manifests):
        if manifest.kind == "resumable":
            try:
                catalog.verify(manifest)
            except DamagedCheckpointError as error:
                damaged[manifest.name] = str(error)
            else:
                chosen = manifest
                break
    if chosen is None:
        _refuse_to_start_over(catalog, folder, damaged)
    catalog.clean_up()

    for name, problem in damaged.items():
        _warn(f"{problem}. Moved that checkpoint to {catalog.set_aside(name)}.")
    remaining = [manifest for manifest in listing.manifests if manifest.name not in damaged]
    if chosen is None:
        for manifest in remaining:
            if manifest.kind != "dump":
                _warn(f"moved weights of an earlier attempt to {catalog.set_aside(manifest.name)}")
        remaining = [manifest for manifest in remaining if manifest.kind == "dump"]
    return chosen, remaining


def refuse_to_repeat(folder: Path, resumed: Manifest, policy: Policy) -> None:
    """Without `keep_latest`, a finished run's newest checkpoint may be from long before its end."""
    notes = notes_backwards(folder)
    last = next(notes, {})
    if not last.get("finished") or not (final := from_plain(last["state"])).healthy:
        return
    if final.step <= resumed.state.step:
        return
    saved = (note["checkpoint"] for note in notes if note.get("kind") == "resumable")
    if next(saved, None) != resumed.name:
        return  # a later checkpoint was damaged, and repeating those steps is the repair
    ended = (
        f"the run in {folder} ended at step {final.step}, but can resume only from {resumed.name}"
    )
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
        if note["record"] != "end":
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
