"""The only place where checkpoints are deleted. The driver says which may go, and this checks."""

import warnings
from collections.abc import Iterable
from contextlib import suppress

from attrs import Factory, define

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.manifest import FILE_NAME, Manifest
from functrain.core.disk import Disk
from functrain.core.state import TrainState
from functrain.errors import DamagedCheckpointError
from functrain.storage.local import SET_ASIDE


@define
class Keeper:
    """`disk` has the checkpoints that the run answers for. Any other in the folder is left alone.

    `objects` has the names of the objects in the newest checkpoint of each kind. `overdue` could
    not be deleted so far. `replaced` is where one waits whose name the next commit takes.
    """

    catalog: Catalog
    lineage: Lineage = Factory(Lineage)
    disk: Disk = Factory(Disk)
    sequence: int = 0
    objects: dict[str, frozenset[str]] = Factory(dict)
    overdue: list[str] = Factory(list)
    replaced: str | None = None

    def note(self, manifest: Manifest) -> None:
        self.sequence = max(self.sequence, manifest.sequence)
        if manifest.kind == "resumable":
            self.objects.clear()
        if manifest.kind != "dump":
            self.objects[manifest.kind] = frozenset(manifest.objects)

    def release(self, manifest: Manifest) -> None:
        """Delete what a committed checkpoint has replaced."""
        self.note(manifest)
        if place := self.replaced:
            self.replaced = None
            with suppress(Exception):  # it costs only space
                self.catalog.storage.delete_folder(place)
                self.catalog.storage.delete_if_empty(SET_ASIDE)
        if manifest.releases:
            self.overdue = self.delete(manifest.releases, manifest.state)
            if not self.overdue:
                with suppress(Exception):  # the next start will find nothing left to delete
                    self.catalog.mark_released(manifest.name)

    def delete(self, names: Iterable[str], state: TrainState | None) -> list[str]:
        """Delete those that `state`'s commit makes up for, or without one all that are the run's.

        Failing costs only space, so it does not end the run. Returns those that it failed on.
        """
        failed, saved = [], frozenset[str]().union(*self.objects.values())
        for name in names:
            where = self.catalog.describe(name)
            try:
                old = self.catalog.committed(name)
                if old is None:
                    self.catalog.tidy(name)
                elif reason := self._reason_to_keep(name, old, state, saved):
                    _warn(f"{where} is left where it is, since {reason}. It is yours to delete.")
                else:
                    self.catalog.remove(old)
            except DamagedCheckpointError as error:
                _warn(f"{error}. {name} is left where it is.")
            except Exception as error:
                _warn(f"could not delete {where}: {error}")
                failed.append(name)
        return failed

    def make_way(self, name: str, state: TrainState, objects: Iterable[str]) -> None:
        """Free a name for a commit. Weights saved ahead of a resume may have it, or a stranger."""
        if not self.catalog.storage.renames_folders and not self.catalog.files(name):
            return  # as usual, with few requests
        self.catalog.tidy(name)
        if not (files := self.catalog.files(name)):
            return
        reason: str | None = "the run did not put it there"
        with suppress(DamagedCheckpointError):
            if name in self.disk.kinds and (old := self.catalog.committed(name)):
                is_whole = {file for file in files if file[0] != "."} <= {FILE_NAME, *old.files}
                reason = self._reason_to_keep(name, old, state, frozenset(objects))
                reason = reason or (None if is_whole else "it has files of yours")
        # Even one that is to be replaced waits there, in case the commit never comes.
        place = self.catalog.set_aside(name)
        if reason:
            _warn(
                f"{self.catalog.describe(name)} is in the way of a new checkpoint, and {reason}. "
                f"It is now in {self.catalog.storage.describe(place)}."
            )
        else:
            self.replaced = place

    def _reason_to_keep(
        self, name: str, old: Manifest, state: TrainState | None, saved: frozenset[str]
    ) -> str | None:
        if old.name != name or not self.lineage.saved(old.bookmarks):
            return "this run did not save it"
        if state is None:
            return None
        # A feed's position is outdated by any later step.
        if lacking := sorted(
            n for n in old.objects.keys() - saved if not old.objects[n].get("cursor")
        ):
            return f"it has {lacking}, which the run no longer saves"
        for monitor, score in old.state.best.items():
            now, sign = state.best_saved(monitor), 1 if score.mode == "max" else -1
            if score.checkpoint == name and (now is None or sign * now.value < sign * score.value):
                return f"no other checkpoint has as good a {monitor} as its {score.value:.6g}"
        return None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
