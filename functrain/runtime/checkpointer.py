"""Saves and loads a live run's objects, on all its ranks."""

import shutil
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from functrain.checkpoint import objects as stateful
from functrain.checkpoint import snapshot as snapshots
from functrain.checkpoint import tree
from functrain.checkpoint.background import Background
from functrain.checkpoint.catalog import Catalog, unused
from functrain.checkpoint.commit import Committer, Draft
from functrain.checkpoint.loading import load_objects, read_state_dict
from functrain.checkpoint.lookup import find
from functrain.checkpoint.manifest import Manifest
from functrain.core.effects import Restore
from functrain.core.settle import Kind, expendable
from functrain.core.state import TrainState
from functrain.distributed.agreement import check_same_state
from functrain.distributed.ranks import Ranks
from functrain.distributed.sharding import is_sharded
from functrain.errors import CheckpointError
from functrain.runtime import resume
from functrain.runtime.folder import unwritable
from functrain.tensors import random_streams

Export = Callable[[Path, TrainState], object]


class Checkpointer:
    def __init__(
        self,
        catalog: Catalog,
        objects: Mapping[str, Any],
        ranks: Ranks,
        *,
        export: Export | None,
        background: bool,
        io_ranks: int | None,
    ) -> None:
        self.catalog, self._objects, self._ranks = catalog, objects, ranks
        self._export, self._io_ranks = export, io_ranks
        self._buffers = snapshots.Buffers() if background else None
        self._thread_ranks = ranks.for_thread() if background else ranks
        self._committer = Committer(catalog, (), io_ranks)
        self._streams: Any = None
        self.background = Background()
        self.committed: deque[tuple[str, Kind]] = deque()

    def resume(self, folder: Path) -> Manifest | None:
        """Load the newest sound checkpoint, if there is one, except for its random streams."""
        self._ranks.on_each(self._check_savable)
        chosen = self._ranks.on_main(lambda: self._choose(folder))
        if chosen is not None:
            self._ranks.on_each(lambda: self._load_all(chosen), at_once=self._io_ranks)
            # A kill between publishing and deleting leaves older ones behind.
            names = [each.name for each in self._committer.stored]
            if self._ranks.is_main:
                self._committer.delete(
                    expendable(self._committer.stored[: names.index(chosen.name) + 1])
                )
        return chosen

    def _check_savable(self) -> None:
        """Fail now rather than at the first save, hours in."""
        for name, value in self._objects.items():
            if not stateful.is_lazy(value):
                tree.split(stateful.read(value), repr(name))

    def _choose(self, folder: Path) -> Manifest | None:
        try:
            chosen, existing = resume.choose(self.catalog, folder)
        except OSError as error:
            raise unwritable(Path(self.catalog.describe()), error) from error
        self._committer = Committer(self.catalog, existing, self._io_ranks)
        return chosen

    def _load_all(self, manifest: Manifest) -> None:
        where = self.catalog.describe(manifest.name)
        for name in manifest.objects.keys() | self._objects.keys():
            value = self._objects.get(name)
            if value is None:
                warnings.warn(f"{where} has {name!r}, which is not in objects", stacklevel=2)
            elif name not in manifest.objects:
                if stateful.is_model(name, value) or stateful.is_optimizer(value):
                    raise CheckpointError(
                        f"{where} has no {name!r}, only {sorted(manifest.objects)}. Nothing was "
                        "loaded. Use the same names in objects, or pass fresh=True for a new run."
                    )
                warnings.warn(f"{where} has no {name!r}, which starts anew", stacklevel=2)
        present = {name: each for name, each in self._objects.items() if name in manifest.objects}
        self._load(manifest, present)
        streams = read_state_dict(self.catalog, manifest, manifest.random or {})
        # Ranks that the saved run did not have keep the streams that they started with.
        self._streams = streams[self._ranks.rank] if self._ranks.rank < len(streams) else None

    def _load(self, manifest: Manifest, objects: Mapping[str, Any]) -> None:
        same_ranks = manifest.ranks == self._ranks.size
        for name, value in objects.items():
            differed = "ranks" in manifest.objects[name] and not stateful.holds_weights(name, value)
            if differed and not same_ranks:
                message = f"{name!r} differed between {manifest.ranks} ranks. All now get rank 0's."
                warnings.warn(message, stacklevel=2)
        load_objects(self.catalog, manifest, objects, self._ranks.rank if same_ranks else 0)

    def restore_streams(self) -> None:
        if self._streams is not None:
            random_streams.restore(self._streams)

    def missing(self, state: TrainState) -> list[str]:
        """The checkpoints that `state` holds and the storage lacks."""
        stored = self._ranks.on_main(lambda: [each.name for each in self._committer.stored])
        return sorted(state.checkpoints.difference(stored))

    def newest_resumable(self) -> str | None:
        names = [each.name for each in self._committer.stored if each.kind == "resumable"]
        return names[-1] if names else None

    def save(
        self, state: TrainState, name: str, kind: Kind, bookmarks: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.background.wait()
        check_same_state(state, self._ranks)
        snapshot = snapshots.take(self._objects, kind, self._ranks)
        name, marks, exported = self._ranks.on_main(
            lambda: (self._free_name(name, state), bookmarks(), self._run_export(state))
        )
        if self._buffers is not None:
            snapshot = self._buffers.copy(snapshot)
        draft = Draft(name, kind, state, snapshot, marks, exported if self._ranks.is_main else None)
        if self._buffers is None:
            self._commit(draft, self._ranks)
        else:
            self.background.start(lambda: self._commit(draft, self._thread_ranks))

    def _free_name(self, name: str, state: TrainState) -> str:
        """A run interrupted twice at one step must not overwrite what it would resume from."""
        if state.healthy or name in state.checkpoints:
            return name
        return unused(name, self.catalog.names())

    def _run_export(self, state: TrainState) -> Path | None:
        if self._export is None:
            return None
        folder = Path(tempfile.mkdtemp(prefix="functrain-export-"))
        try:
            self._export(folder, state)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder

    def _commit(self, draft: Draft, ranks: Ranks) -> None:
        try:
            self._committer.commit(draft, ranks)
            self.committed.append((draft.name, draft.kind))
        finally:
            if draft.exported is not None:
                shutil.rmtree(draft.exported, ignore_errors=True)

    def dump(self, state: TrainState, name: str) -> None:
        """Save this rank's objects with no collective, since the other ranks may be anywhere."""
        for key, value in self._objects.items():
            if any(map(is_sharded, tree.split(stateful.read(value), repr(key))[1].values())):
                raise CheckpointError(f"{key!r} is sharded, and one rank cannot save it alone")
        if self._ranks.size > 1:
            name += f"-rank-{self._ranks.rank}"
        snapshot = snapshots.take(self._objects, "dump", Ranks())
        draft = Draft(unused(name, self.catalog.names()), "dump", state, snapshot, {}, None)
        self._commit(draft, Ranks())

    def restore(self, effect: Restore) -> None:
        """Load a checkpoint's tensors into the live objects."""
        self.background.wait()
        manifest = self._ranks.on_main(lambda: self._verified(effect))
        objects = {
            name: value
            for name, value in self._objects.items()
            if name in manifest.objects and _is_restored(effect, value, manifest.objects[name])
        }
        self._ranks.on_each(lambda: self._load(manifest, objects), at_once=self._io_ranks)

    def _verified(self, effect: Restore) -> Manifest:
        manifest = find(self.catalog, effect.checkpoint, None)
        if manifest.kind == "weights" and not effect.weights_only:
            raise CheckpointError(
                f"{self.catalog.describe(manifest.name)} has weights only, so the optimizer cannot "
                "be rolled back to it. Use Restore(..., weights_only=True)."
            )
        self.catalog.verify(manifest)
        return manifest

    def remove_all_but(self, keep: frozenset[str]) -> None:
        self.background.wait()
        stored = self._committer.stored
        doomed = [each.name for each in stored if each.name not in keep and each.kind != "dump"]
        self._ranks.on_main(lambda: self._committer.delete(doomed))


def _is_restored(effect: Restore, value: Any, layout: Mapping[str, Any]) -> bool:
    if effect.weights_only or layout["weights"]:
        return bool(layout["weights"])
    # A rollback moves tensors only. Schedulers and other counters go forward.
    has_tensors = bool(layout["tensors"]) and not isinstance(value, LRScheduler)
    return has_tensors or stateful.is_optimizer(value)
