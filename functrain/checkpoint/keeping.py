"""The only place where checkpoints are deleted. The driver says which may go, and this checks."""

import warnings
from collections.abc import Iterable
from contextlib import suppress

from attrs import Factory, define

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.manifest import Manifest
from functrain.core.disk import Disk
from functrain.core.state import TrainState
from functrain.errors import DamagedCheckpointError


@define
class Keeper:
    """`disk` has the checkpoints that the run answers for. Any other in the folder is left alone.

    `objects` has the names of the objects in the newest checkpoint of each kind. `overdue` could
    not be deleted so far.
    """

    catalog: Catalog
    lineage: Lineage = Factory(Lineage)
    disk: Disk = Factory(Disk)
    sequence: int = 0
    objects: dict[str, frozenset[str]] = Factory(dict)
    overdue: list[str] = Factory(list)

    def note(self, manifest: Manifest) -> None:
        self.sequence = max(self.sequence, manifest.sequence)
        if manifest.kind == "resumable":
            self.objects.clear()
        if manifest.kind != "dump":
            self.objects[manifest.kind] = frozenset(manifest.objects)

    def release(self, manifest: Manifest) -> None:
        """Delete what a committed checkpoint has replaced."""
        self.note(manifest)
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
        self.catalog.tidy(name)
        if not self.catalog.files(name):
            return
        try:
            old = self.catalog.committed(name)
        except DamagedCheckpointError:
            old = None
        reason: str | None = "the run did not put it there"
        if old and name in self.disk.kinds:
            reason = self._reason_to_keep(name, old, state, frozenset(objects))
        if old and not reason:
            self.catalog.remove(old)
        if self.catalog.files(name):
            _warn(
                f"{self.catalog.describe(name)} is in the way of a new checkpoint, and "
                f"{reason or 'has files that the run did not write'}. It is now in "
                f"{self.catalog.set_aside(name)}."
            )

    def _reason_to_keep(
        self, name: str, old: Manifest, state: TrainState | None, saved: frozenset[str]
    ) -> str | None:
        if old.name != name or not self.lineage.saved(old.bookmarks):
            return "this run did not save it"
        if state is None:
            return None
        if lacking := sorted(old.objects.keys() - saved):
            return f"it has {lacking}, which the run no longer saves"
        for monitor, score in old.state.best.items():
            now, sign = state.best_saved(monitor), 1 if score.mode == "max" else -1
            if score.checkpoint == name and (now is None or sign * now.value < sign * score.value):
                return f"no other checkpoint has as good a {monitor} as its {score.value:.6g}"
        return None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
