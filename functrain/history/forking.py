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
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import xxhash
from attrs import frozen

from functrain import files
from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.facts import Facts
from functrain.checkpoint.lookup import best_score, look_up
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.ownership import Owner
from functrain.core import checks
from functrain.core.monitor import Monitor
from functrain.errors import ConfigError, DamagedCheckpointError, FunctrainError, RunFolderError
from functrain.history.inheritance import inherit_logs
from functrain.journal.parent import FILE_NAME, Parent
from functrain.storage import lock
from functrain.storage.base import Location, Storage
from functrain.storage.local import LocalStorage
from functrain.storage.log_mirror import Mirror, read_parent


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
    target, source = lock.local(folder), Catalog(parent, storage_options)
    apart = None if storage is None else Catalog(storage, storage_options)
    apart = None if apart is None or apart.storage.is_at(target) else apart
    at = checks.whole("at", at, minimum=0) if isinstance(at, Integral) else at
    name = monitor.name if isinstance(monitor, Monitor) else monitor
    request = ForkRequest(source, at, name if at == "best" else None, target.resolve(), apart)
    request.check_place()
    if request.is_made(target):
        return target
    return request.carry_out(target)


def _address(storage: Storage) -> str:
    return storage.root.resolve().as_posix() if storage.root else storage.describe("")[:-1]


@frozen
class ForkRequest:
    """One call of `fork`. `apart` is the fork's storage, if it has one.

    `stand_in` is a run that has repeated the parent's steps, and has the checkpoint that it lacks.
    """

    source: Catalog
    at: int | str
    monitor: str | None
    target: Path
    apart: Catalog | None
    stand_in: Catalog | None = None

    @property
    def _holder(self) -> Catalog:
        return self.stand_in or self.source

    @property
    def asked(self) -> tuple[str, str]:
        return self.source.storage.describe("").rstrip("/"), str(self.at)

    def check_place(self) -> None:
        for place in (LocalStorage(self.target), *([self.apart.storage] if self.apart else [])):
            if f"{_address(place)}/".startswith(f"{_address(self.source.storage)}/"):
                raise ConfigError(
                    f"{place.describe('')} is the parent's own, or in it. Put the fork beside it."
                )

    def carry_out(self, target: Path) -> Path:
        workshop = self.target.with_name(f".{self.target.name}.forking")
        try:
            with lock.turn_in(workshop):
                if not self.is_made(target):
                    self.make(workshop)
        except OSError as error:
            raise RunFolderError(
                f"cannot fork {self.asked[0]} into {target}: {error}. The parent is as it was. "
                "Check the free space and permissions, and try again."
            ) from error
        finally:
            with suppress(OSError):  # another caller has its turn, and will do this
                (workshop / lock.LOCK_NAME).unlink()
                workshop.rmdir()
        return target

    def is_made(self, folder: Path) -> bool:
        # In this order, since another caller may put the fork there at any moment.
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return False
        self._check_same(read_parent(LocalStorage(folder)), folder)
        return True

    def _check_same(self, made: Parent | None, where: object) -> None:
        if made is None:
            raise RunFolderError(f"{where} is not empty, and is no fork. Choose a new one for it.")
        parent, at = self.asked
        is_same_run = made.asked[0] == parent or made.folder == _address(self.source.storage)
        lineage: Collection[str] = ()
        with suppress(FunctrainError):  # the fork outlives its parent
            lineage = self.source.facts().lineage.cuts if made.segment else ()
        if is_same_run and lineage and made.segment not in lineage:
            raise RunFolderError(
                f"{where} is a fork of an earlier run in {parent}, and not of the one that is "
                "there now. Nothing was changed. Choose another folder, or resume that fork "
                "without fork()."
            )
        is_same_run |= made.segment in lineage and Path(made.folder).name == Path(parent).name
        is_same_place = at in (made.asked[1], made.checkpoint, str(made.step))
        if self.monitor and made.monitor and self.monitor != made.monitor:
            is_same_place, at = False, f"its best {self.monitor}"
        if not (is_same_run and is_same_place):
            raise RunFolderError(
                f"{where} is a fork of {made.folder} at step {made.step}, and not of {parent} at "
                f"{at}. Nothing was changed. Choose another folder."
            )

    def make(self, workshop: Path) -> None:
        for leftover in workshop.glob("tmp*"):  # of a caller that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        apart = self.apart.storage if self.apart else None
        with (
            tempfile.TemporaryDirectory(dir=workshop) as scratch,
            lock.turn_in(apart.root) if apart and apart.root else nullcontext(),
        ):
            (folder := Path(scratch, "run")).mkdir()
            if apart and (made := read_parent(apart)):
                self._check_same(made, apart.describe(""))
                Mirror(apart).fetch(folder)  # another machine made it
            else:
                self._finish(folder, *self._holder.decide(partial(self._copy_checkpoints, folder)))
            with suppress(FileNotFoundError):
                self.target.rmdir()
            folder.rename(self.target)
            files.sync_folder(self.target.parent)

    def _copy_checkpoints(self, folder: Path, facts: Facts) -> tuple[Manifest, Parent]:
        catalog, address = self.apart or Catalog(folder), _address(self.source.storage)
        # Machines that share only a storage must arrive at the same one, as must a second try.
        place = _address(self.apart.storage if self.apart else LocalStorage(self.target))
        mark = xxhash.xxh3_64_hexdigest(os.fsencode(f"{address} {self.at} {self.monitor} {place}"))
        present = catalog.facts()
        origin = next((each for each in present.own() if each.kind == "resumable"), None)
        is_begun = present.recorded.latest == mark and (
            origin is None or facts.lineage.saved(origin.bookmarks)
        )
        if (present.recorded.cuts or present.checkpoints) and not is_begun:
            raise RunFolderError(f"{place} has another run's checkpoints. Choose a new storage.")
        catalog.clean_up_all(())
        origin = origin or look_up(facts, self.at, self.monitor, resumable=True)
        lineage = facts.lineage.through(origin.bookmarks, mark)
        Owner(None, lineage).write(catalog.storage)
        # The origin first, so that a storage never offers an older one to resume from.
        if problem := self._copy(origin, catalog):
            raise DamagedCheckpointError(f"cannot fork from {origin.name}: {problem}")
        lost: dict[str, str] = {}
        for name in sorted(origin.state.checkpoints - {origin.name}):
            held = facts.manifest(name)
            is_there = held and lineage.leads_through(held.bookmarks)
            if why := self._copy(held, catalog) if held and is_there else "it is gone":
                lost[name] = why
        # A best that the parent has replaced is not the fork's. One that it has lost still is.
        latest = next((self._holder.facts() if lost else facts).own(), origin)
        bests = {each.checkpoint for each in latest.state.best.values()}
        for name in (each for each in lost if each in bests):
            warnings.warn(f"the fork lacks {name}, its best so far: {lost[name]}", stacklevel=6)
        monitor = self.monitor or (best_score(facts, None)[0] if self.at == "best" else None)
        where = address, origin.name, origin.state.step, self.asked
        lacks = tuple(name for name in lost if name not in bests)
        segment = (self.source.facts() if self.stand_in else facts).lineage.latest
        return origin, Parent(*where, mark, segment or "", monitor, lacks)

    def _copy(self, manifest: Manifest, catalog: Catalog) -> str | None:
        """Returns what went wrong, if it is the checkpoint's own fault."""
        try:
            if catalog.entry(manifest.name) is None:
                catalog.copy_from(self._holder, manifest)
        except (DamagedCheckpointError, FileNotFoundError) as error:
            catalog.clean_up(manifest.name)
            is_gone = isinstance(error, FileNotFoundError)
            return "a file is missing, or a live run has just deleted it: " * is_gone + str(error)
        return None

    def _finish(self, folder: Path, origin: Manifest, made: Parent) -> None:
        apart = self.apart.storage if self.apart else None
        inherit_logs(self._holder, origin, folder, made.mark, apart.describe("") if apart else None)
        if apart:
            Mirror(apart).send(folder)
            apart.replace(FILE_NAME, made.to_bytes())
        LocalStorage(folder).replace(FILE_NAME, made.to_bytes())
