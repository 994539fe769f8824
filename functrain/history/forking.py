"""`fork`: a new run that goes on from another's checkpoint.

It is built beside its folder and renamed, so it is there whole or not at all. Callers take turns
through a lock and need no collective, so one rank may call it, or all.
"""

import os
import shutil
import tempfile
import warnings
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import xxhash

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.lineage import Owner
from functrain.checkpoint.lookup import at_step, find
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.survey import Survey
from functrain.core import checks
from functrain.core.monitor import Monitor
from functrain.errors import (
    CheckpointError,
    ConfigError,
    DamagedCheckpointError,
    FunctrainError,
    RunFolderError,
)
from functrain.history.inheritance import inherit_logs
from functrain.journal.parent import FILE_NAME, Parent, read_parent
from functrain.storage import lock as folders
from functrain.storage.local import LocalStorage, Location, Storage, sync_folder
from functrain.storage.log_mirror import Mirror, stored_parent


def fork(
    parent: Location,
    folder: str | os.PathLike[str],
    at: int | str = "latest",
    *,
    monitor: Monitor | str | None = None,
    storage: Location | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Make `folder` a run that goes on from a checkpoint of `parent`, and return it for a runner.

    The parent is not changed, and may be alive. Calling this again changes nothing, so it can
    stand at the top of a script that is restarted, on every rank.

    Args:
        parent: The other run's folder, or its storage if it had one.
        folder: The new run's folder, which must be empty or not exist.
        at: A step, "latest", "best" or a checkpoint's name.
        monitor: Whose best is meant, if the parent ranks by several.
        storage: The `storage` that the new run's runner will be given, if any.
        storage_options: What fsspec needs for those of `parent` and `storage` that are URLs.
    """
    target, source = folders.local(folder), Catalog(parent, storage_options)
    apart = None if storage is None else Catalog(storage, storage_options)
    apart = None if apart is None or apart.storage.is_at(target) else apart
    asked = source.storage.describe("").rstrip("/"), str(at)
    for place in (LocalStorage(target), *([apart.storage] if apart else [])):
        if f"{_address(place)}/".startswith(f"{_address(source.storage)}/"):
            raise ConfigError(
                f"{place.describe('')} is the parent's own, or inside it. Put the fork beside it."
            )
    if _is_made(target, source, asked):
        return target
    real = target.resolve()
    workshop = real.with_name(f".{real.name}.forking")
    try:
        with folders.turn_in(workshop):
            if not _is_made(target, source, asked):
                _make(real, workshop, source, apart, asked, at, monitor)
    except OSError as error:
        raise RunFolderError(
            f"cannot fork {asked[0]} into {target}: {error}. The parent is as it was. Check the "
            "free space and permissions, and try again."
        ) from error
    finally:
        with suppress(OSError):  # another caller has its turn, and will do this
            (workshop / folders.LOCK_NAME).unlink()
            workshop.rmdir()
    return target


def _address(storage: Storage) -> str:
    is_local = isinstance(storage, LocalStorage)
    return storage.local_path("").resolve().as_posix() if is_local else storage.describe("")[:-1]


def _is_made(target: Path, source: Catalog, asked: tuple[str, str]) -> bool:
    # In this order, since another caller may put the fork there at any moment.
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return False
    _check_same(read_parent(target), target, source, asked)
    return True


def _check_same(
    made: Parent | None, where: object, source: Catalog, asked: tuple[str, str]
) -> None:
    if made is None:
        raise RunFolderError(f"{where} is not empty, and is no fork. Choose a new one for it.")
    is_same_run = made.asked[0] == asked[0] or made.folder == _address(source.storage)
    lineage: Collection[str] = ()
    with suppress(FunctrainError):  # the fork outlives its parent
        lineage = Survey(source).lineage.cuts if made.segment else ()
    if is_same_run and lineage and made.segment not in lineage:
        raise RunFolderError(
            f"{where} is a fork of an earlier run in {asked[0]}, and not of the one that is there "
            "now. Nothing was changed. Choose another folder, or resume that fork without fork()."
        )
    is_same_run |= made.segment in lineage and Path(made.folder).name == Path(asked[0]).name
    if not is_same_run or asked[1] not in (made.asked[1], made.checkpoint, str(made.step)):
        raise RunFolderError(
            f"{where} is a fork of {made.folder} at step {made.step}, and not of {asked[0]} at "
            f"{asked[1]}. Nothing was changed. Choose another folder."
        )


def _make(
    target: Path,
    workshop: Path,
    source: Catalog,
    apart: Catalog | None,
    asked: tuple[str, str],
    at: int | str,
    monitor: Monitor | str | None,
) -> None:
    for leftover in workshop.glob("tmp*"):  # of a caller that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    is_shared_disk = apart is not None and apart.storage.renames_folders
    with (
        tempfile.TemporaryDirectory(dir=workshop) as scratch,
        folders.turn_in(apart.storage.local_path(""))
        if apart and is_shared_disk
        else nullcontext(),
    ):
        (folder := Path(scratch, "run")).mkdir()
        if apart and (made := stored_parent(apart.storage)):
            _check_same(made, apart.storage.describe(""), source, asked)
            Mirror(apart.storage, folder).fetch()  # another machine made it
        else:
            _fill(folder, target, source, _origin(source, at, monitor), apart, asked)
        sync_folder(folder)
        with suppress(FileNotFoundError):
            target.rmdir()
        folder.rename(target)
        sync_folder(target.parent)


def _origin(source: Catalog, at: int | str, monitor: Monitor | str | None) -> Manifest:
    survey = Survey(source)
    if isinstance(at, Integral):
        return at_step(survey, checks.whole("at", at, minimum=0), resumable=True)
    found = find(source, at, monitor)
    if at == "latest":
        found = next((each for each in survey.own() if each.kind == "resumable"), found)
    if found.kind == "dump":
        raise CheckpointError(f"{found.name} was written as a run failed, and cannot be resumed.")
    return found if found.kind == "resumable" else at_step(survey, found.state.step, resumable=True)


def _fill(
    folder: Path,
    target: Path,
    source: Catalog,
    origin: Manifest,
    apart: Catalog | None,
    asked: tuple[str, str],
) -> None:
    # A live parent moves on, so this survey must be no older than the origin.
    catalog, survey = apart or Catalog(folder), Survey(source)
    # Machines that share only a storage must arrive at the same one.
    place = _address(apart.storage if apart else LocalStorage(target))
    mark = xxhash.xxh3_64_hexdigest(os.fsencode(f"{origin.bookmarks.get('journal')} {place}"))
    present = Owner.read(catalog.storage).lineage
    if (present.cuts or catalog.names()) and present.latest != mark:
        raise RunFolderError(f"{place} has another run's checkpoints. Choose a new storage.")
    lineage = survey.past_of(origin.bookmarks, origin.state, mark)
    Owner(None, lineage).write(catalog.storage)
    # The origin first, so that a storage never offers an older one to resume from.
    if problem := _copy(source, origin, catalog):
        raise DamagedCheckpointError(f"cannot fork from {origin.name}: {problem}")
    for name in sorted(origin.state.checkpoints - {origin.name}):
        held = survey.read(name) if name in survey.names else None
        is_there = held and held.name == name and lineage.leads_through(held.bookmarks)
        problem = _copy(source, held, catalog) if held and is_there else "the parent has deleted it"
        if problem and any(each.checkpoint == name for each in origin.state.best.values()):
            warnings.warn(f"the fork lacks {name}, its best so far: {problem}", stacklevel=4)
    inherit_logs(source, origin, folder, mark, apart.storage.describe("") if apart else None)
    place, latest = _address(source.storage), survey.lineage.latest or ""
    made = Parent(place, origin.name, origin.state.step, asked, mark, latest)
    if apart:
        Mirror(apart.storage, folder).send()
        apart.storage.replace(FILE_NAME, made.to_bytes())
    LocalStorage(folder).replace(FILE_NAME, made.to_bytes())


def _copy(source: Catalog, manifest: Manifest, catalog: Catalog) -> str | None:
    """Returns what went wrong, if it is the checkpoint's own fault."""
    try:
        if manifest.name not in catalog.names() or not catalog.committed(manifest.name):
            catalog.copy_from(source, manifest)
    except (DamagedCheckpointError, FileNotFoundError) as error:
        catalog.abandon(manifest.name)
        is_gone = isinstance(error, FileNotFoundError)
        return (
            f"a file is missing, or a live run has just deleted it: {error}"
            if is_gone
            else str(error)
        )
    return None
