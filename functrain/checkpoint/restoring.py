"""Loading one of a live run's own checkpoints: a rollback, or the best weights."""

import warnings
from typing import Any

from functrain.checkpoint.lookup import find
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.resume import Verify
from functrain.checkpoint.store import Payload, Store
from functrain.core.disk import check_restorable
from functrain.core.effects import Restore
from functrain.distributed.ranks import Ranks
from functrain.errors import DamagedCheckpointError
from functrain.serialization.loading import restored


class Restorer:
    def __init__(
        self, store: Store, ranks: Ranks, payload: Payload | None, io_ranks: int | None
    ) -> None:
        self._store, self._catalog, self._ranks = store, store.catalog, ranks
        self._payload, self._io_ranks = payload, io_ranks
        self._checked: tuple[Restore, Manifest] | None = None

    def can_restore(self, effect: Restore) -> bool:
        """Verify what `restore` would load. A checkpoint that is lost or damaged is given up."""
        self._store.background.wait()
        manifest = self._store.on_main(lambda verify: self._verified_or_given_up(effect, verify))
        self._checked = (effect, manifest) if manifest else None
        return manifest is not None

    def _verified_or_given_up(self, effect: Restore, verify: Verify) -> Manifest | None:
        name, disk, catalog = effect.checkpoint, self._store.disk, self._catalog
        try:
            return self._verified(effect, catalog.manifest(name), verify)
        except DamagedCheckpointError as error:
            message = f"cannot restore {name}: {error}."
            if catalog.files(name):
                message += f" It is now in {catalog.storage.describe(catalog.set_aside(name))}."
            warnings.warn(message, stacklevel=2)
            disk.keep_only(disk.kinds.keys() - {name})
            return None

    def _verified(self, effect: Restore, manifest: Manifest, verify: Verify) -> Manifest:
        where, store = self._catalog.describe(effect.checkpoint), self._store
        is_held = effect.checkpoint in store.disk.kinds and manifest.kind != "dump"
        is_ours = manifest.name == effect.checkpoint and store.lineage.saved(manifest.bookmarks)
        if is_held and not is_ours:
            raise DamagedCheckpointError(f"{where} is not the checkpoint that this run saved")
        check_restorable(effect, manifest.kind, where)
        verify(manifest, manifest.files_for(self._restored(effect, manifest), streams=False))
        return manifest

    def _restored(self, effect: Restore, manifest: Manifest) -> dict[str, Any]:
        return restored(self._store.objects, manifest.objects, weights_only=effect.weights_only)

    def restore(self, effect: Restore) -> None:
        """Load a checkpoint's tensors into the live objects."""
        store, name = self._store, effect.checkpoint
        store.background.wait()
        checked, self._checked = self._checked, None
        if checked and checked[0] == effect:
            manifest = checked[1]
        else:
            manifest = store.on_main(
                lambda verify: self._verified(effect, find(self._catalog, name, None), verify)
            )
        objects = self._restored(effect, manifest)
        self._ranks.all_do(lambda: store.load(manifest, objects), at_once=self._io_ranks)
        self._catalog.storage.drop_copies()
        if payload := self._payload:
            folder = self._catalog.path(name)
            self._ranks.all_do(lambda: payload.restore(folder, effect.weights_only))
