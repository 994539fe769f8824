"""Saves and loads a live run's objects on all its ranks, by carrying out what the plans say."""

import shutil
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from attrs import evolve, frozen

from functrain import files
from functrain.checkpoint import lookup
from functrain.checkpoint.background import Background
from functrain.checkpoint.catalog import Catalog, blocks_of, record_of
from functrain.checkpoint.facts import Facts
from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.manifest import Entry, FileRecord, Manifest, stays_inside
from functrain.checkpoint.ownership import Ownership
from functrain.checkpoint.program import Program
from functrain.checkpoint.record import Record
from functrain.checkpoint.resume_plan import Host, ResumePlan, plan_resume
from functrain.checkpoint.retention import (
    CommitPlan,
    Index,
    Release,
    free_name,
    plan_commit,
    plan_release,
)
from functrain.checkpoint.verification import Verify, on_main_verifying, until_sound
from functrain.core.checks import unused
from functrain.core.effects import Restore
from functrain.core.state import Kind, Score, TrainState, step_of
from functrain.distributed import progress
from functrain.distributed.dtensor import is_sharded
from functrain.distributed.ranks import Ranks
from functrain.distributed.reductions import check_same_state
from functrain.errors import CheckpointError, DamagedCheckpointError, RankError, RunFolderError
from functrain.serialization import loading, safetensors, tree
from functrain.serialization import objects as stateful
from functrain.serialization import snapshot as snapshots
from functrain.serialization.buffers import Buffers
from functrain.serialization.devices import Devices
from functrain.serialization.handlers import handler_for
from functrain.serialization.layout import layout_for
from functrain.serialization.reshard import Seat, keys_elsewhere
from functrain.serialization.snapshot import Snapshot
from functrain.serialization.stored import CheckpointFiles
from functrain.storage.lock import unwritable
from functrain.tensors import rng
from functrain.version import __version__

T = TypeVar("T")
Export = Callable[[Path, TrainState], object]


@frozen
class Payload:
    """The part of a checkpoint that a host writes in its own format. `Embedding` explains it."""

    how_to_resume: str
    save: Callable[[Path, Manifest], None]
    restore: Callable[[Path, bool], None]
    after_commit: Callable[[Path], None]


class Checkpointer:
    """Saves `objects` in functrain's format. A host's `payload` adds its files beside them.

    `on_commit` hears of each checkpoint once it is durable, on the thread that saved it. Only the
    main rank's `index` is kept up to date.
    """

    def __init__(
        self,
        catalog: Catalog,
        ownership: Ownership,
        objects: Mapping[str, Any],
        ranks: Ranks,
        *,
        payload: Payload | None,
        export: Export | None,
        background: bool,
        io_ranks: int | None,
        on_commit: Callable[[Manifest], None],
    ) -> None:
        self.catalog, self._ownership, self._objects = catalog, ownership, objects
        self._ranks, self._io_ranks = ranks, io_ranks
        self._payload, self._export, self._on_commit = payload, export, on_commit
        self._buffers = Buffers() if background else None
        self._saving_ranks = ranks.for_thread() if background else ranks
        self.background = Background()
        self.index, self.lineage = Index(), Lineage()
        self.elsewhere: dict[str, set[str]] = {}
        self._is_behind = False
        self._streams: Any = None
        self._checked: tuple[Restore, Manifest | None] | None = None
        # The last checkpoint's name, and those of its files that are known to be sound.
        self._last: tuple[str, Mapping[str, FileRecord]] | None = None

    # Resuming: refuse first, then load, and change the folder last.

    def plan_start(
        self, program: Program, loaded: Record | None, check: Callable[[ResumePlan], None]
    ) -> ResumePlan:
        """`loaded` is the record in the checkpoint that a host has loaded. `check` may refuse."""
        ranks, ownership = self._ranks, self._ownership
        if self._payload and len(set(steps := ranks.gather(loaded and loaded.state.step))) > 1:
            raise CheckpointError(f"the ranks resumed from different steps: {steps}")
        while True:
            plan, ownership.segment, names = self._on_main(partial(self._plan, program, loaded))
            self.index, self.lineage = plan.index, plan.lineage
            if plan.refusal:
                self.take_over(plan)
                raise RunFolderError(plan.refusal)
            check(plan)
            # Only now is a live run on this storage shut out. It may have saved meanwhile.
            if not ranks.on_main(partial(self._has_moved_on, names)):
                return plan

    def _plan(
        self, program: Program, loaded: Record | None, verify: Verify
    ) -> tuple[ResumePlan, str, list[str]]:
        loaded, segment = loaded and self.catalog.upgraded(loaded), self._ownership.segment
        host = Host(loaded, self._payload.how_to_resume) if self._payload else None

        def gather() -> Facts:
            self._is_behind, is_foreign = self._ownership.compare_journals()
            return evolve(self.catalog.facts(mirrored=self._is_behind), is_foreign=is_foreign)

        def decide(facts: Facts) -> tuple[Manifest | None, tuple[ResumePlan, str, list[str]]]:
            plan = plan_resume(facts, program, segment, host)
            return plan.load, (plan, segment, list(facts.checkpoints))

        return self.catalog.decide(
            lambda f: until_sound(f, decide, program.objects, verify), gather
        )

    def _has_moved_on(self, names: list[str]) -> bool:
        return self._ownership.take() and self.catalog.names() != names

    def read_cursors(self, plan: ResumePlan) -> dict[str, Any]:
        """Each feed's saved state: this rank's, or with other ranks than before the first's."""
        if (manifest := plan.load) is None:
            return {}
        rank = self._ranks.rank if manifest.ranks == self._ranks.size else 0
        return self._ranks.all_do(
            lambda: {
                name: loading.read_state_dict(self._files(manifest), layout_for(layout, rank))
                for name, layout in manifest.objects.items()
                if layout.get("cursor")
            }
        )

    def load(self, plan: ResumePlan, anew: Collection[str], *, streams: bool) -> None:
        """All but feeds and objects that begin `anew`. `streams` wait for `restore_streams`."""
        self.elsewhere = keys_elsewhere(self._objects, self._ranks)
        layouts = plan.load.objects if plan.load else {}
        wanted = {
            n: each for n, each in layouts.items() if n not in anew and not each.get("cursor")
        }
        manifest = plan.load and evolve(plan.load, objects=wanted)
        if manifest is not None:
            self._ranks.all_do(lambda: self._load_all(manifest), at_once=self._io_ranks)
            self._streams = self._streams if streams else None
            self.catalog.storage.drop_copies()
            verified = manifest.files_for(self._objects, streams=True)
            self._last = manifest.name, {file: manifest.files[file] for file in verified}

    def _load_all(self, manifest: Manifest) -> None:
        self._load(manifest, {n: v for n, v in self._objects.items() if n in manifest.objects})
        streams = loading.read_state_dict(self._files(manifest), manifest.random or {})
        # Ranks that the saved run did not have keep the streams that they started with.
        self._streams = streams[self._ranks.rank] if self._ranks.rank < len(streams) else None

    def _load(self, manifest: Manifest, objects: Mapping[str, Any]) -> None:
        rank = self._ranks.rank if manifest.ranks == self._ranks.size else None
        seat = Seat(rank, self.elsewhere)
        loading.load_objects(self._files(manifest), manifest.objects, objects, seat)

    def _files(self, manifest: Manifest) -> CheckpointFiles:
        files = CheckpointFiles(
            self.catalog.describe(manifest.name), self.catalog.local_copies(manifest.name)
        )
        files.devices = Devices.of(manifest.objects, stateful.devices_of_weights(self._objects))
        return files

    def restore_streams(self, *, finally_: bool = False) -> None:
        if self._streams is not None:
            rng.restore(self._streams)
        self._streams = None if finally_ else self._streams

    def take_over(self, plan: ResumePlan) -> None:
        """Clear the run's way, and finish what a kill cut short."""

        def on_main() -> None:
            catalog = self.catalog
            try:
                if self._is_behind:
                    self._ownership.fetch_logs()
                catalog.clean_up_all(plan.index.kinds.keys() - plan.unfinished.keys())
                for name, problem in plan.set_aside.items():
                    place = catalog.storage.describe(catalog.set_aside(name))
                    _warn(f"{problem}. {name} is now in {place}.")
            except OSError as error:
                raise unwritable(catalog.describe(), error) from error
            for name, release in plan.unfinished.items():
                self._release(release, name)
            if plan.refusal and plan.unfinished and not self.index.overdue:
                catalog.note_removal_complete()
            for note in plan.notes:
                _warn(note)

        self._ranks.on_main(on_main)

    def _on_main(self, work: Callable[[Verify], T]) -> T:
        return on_main_verifying(work, self.catalog, self._ranks, self._io_ranks)

    # Saving.

    def save(
        self, state: TrainState, name: str, kind: Kind, bookmarks: Callable[[], Mapping[str, Any]]
    ) -> None:
        """Collect the objects' states, and commit them now or on the thread."""
        ranks = self._ranks
        self.background.wait()
        check_same_state(state, ranks)
        if kind == "resumable" and (cursors := stateful.cursors(self._objects).values()):
            ranks.all_do(lambda: [cursor._note_save(state) for cursor in cursors])
        snapshot = snapshots.take(self._objects, kind, ranks)
        with ExitStack() as stack:
            exported = self._export and ranks.is_main and _scratch(stack)

            def prepare() -> tuple[str, Mapping[str, Any]]:
                marks = bookmarks()
                if self._export and exported:
                    progress.watched(self._export)(exported, state)
                return free_name(name, state, self.catalog.names), marks

            name, marks = ranks.on_main(prepare)
            draft = Manifest(name, kind, state, marks, snapshot.objects, snapshot.random)
            if self._buffers is None:
                self._commit(draft, snapshot, ranks, exported or None)
            else:
                copy, scratch = self._buffers.copy(snapshot), stack.pop_all()

                def commit() -> None:
                    with scratch:
                        self._commit(draft, copy, self._saving_ranks, exported or None)

                self.background.start(commit)
        if self._payload:
            ranks.on_main(self._announce)

    def _commit(
        self, draft: Manifest, snapshot: Snapshot, ranks: Ranks, exported: Path | None = None
    ) -> None:
        """On return the checkpoint is durable. On failure every rank raises and none is lost."""
        catalog, name = self.catalog, draft.name
        plans: list[CommitPlan] = []
        displaced: list[str] = []

        def begin() -> None:
            self._ownership.check()
            plans.append(self._plan_commit(evolve(draft, sequence=self.index.sequence + 1)))
            catalog.begin(name, make_way)

        def make_way() -> None:
            # Even one that is to be replaced waits there, in case the commit never comes.
            if plans[0].set_aside or plans[0].replaces:
                displaced.append(catalog.set_aside(name))

        def publish() -> None:
            catalog.check_staged(name, (file for theirs in written[1:] for file in theirs))
            manifest = evolve(
                draft,
                files=records | self._hosts_files(draft, records),
                releases=plans[0].released,
                sequence=plans[0].index.sequence,
                ranks=ranks.size,
                time=datetime.now(UTC).isoformat(timespec="seconds"),
                functrain=__version__,
            )
            if draft.kind != "dump":
                self._ownership.before_commit(self.lineage)
            catalog.publish(manifest, make_way)
            self.index = plans[0].index
            self._on_commit(manifest)
            self._ownership.send_logs()  # which now say that it is the latest
            for place in displaced:
                self._dispose_of(place, name, plans[0])
            if plans[0].released:
                self._release(plans[0].release, name)

        try:
            ranks.on_main(begin)
            mine = ranks.all_do(
                lambda: self._write(draft, snapshot, exported), at_once=self._io_ranks
            )
            written = ranks.gather_on_main(mine) or [mine]
            records = {file: record for each in written for file, record in each.items()}
            ranks.on_main(publish)
        except RunFolderError:
            raise  # the storage is another run's now, and so is whatever has this name
        except Exception as error:
            if ranks.is_main:
                with suppress(Exception):  # the next start clears whatever this cannot
                    self._ownership.check()
                    catalog.clean_up(name)
            advice = "Check the free space and permissions, then run the same command again."
            raise CheckpointError(
                f"cannot save {catalog.describe(name)}: {error}. Earlier checkpoints are intact. "
                + advice * isinstance(error, OSError | RankError)
            ) from error
        self._last = name, records

    def _plan_commit(self, draft: Manifest) -> CommitPlan:
        found = self._entries(self.index.after(draft)[1])
        if self.catalog.files(draft.name):
            self.catalog.clean_up(draft.name)
            if self.catalog.files(draft.name):
                found[draft.name] = self.catalog.entry(draft.name)
        return plan_commit(self.index, draft, found, self.lineage)

    def _entries(self, names: list[str]) -> dict[str, Entry]:
        found = {}
        for name in names:
            try:
                found[name] = self.catalog.entry(name)
            except Exception as error:  # it costs only space, so the run goes on
                _warn(f"could not delete {self.catalog.describe(name)}: {error}")
        return found

    def _write(
        self, draft: Manifest, snapshot: Snapshot, exported: Path | None
    ) -> dict[str, FileRecord]:
        if self._payload and draft.kind != "dump":
            # A host's save cannot tick, so the files that it writes show its progress.
            progress.watched(self._payload.save)(self.catalog.staging_path(draft.name), draft)
        records = {f: self._write_tensors(draft, f, each) for f, each in snapshot.files.items()}
        for path in sorted(filter(Path.is_file, exported.rglob("*"))) if exported else ():
            file = f"export/{path.relative_to(exported or '').as_posix()}"
            if not stays_inside(file):
                raise CheckpointError(f"the exported file {file!r} needs a simpler name")
            records[file] = self.catalog.write(draft.name, file, blocks_of(path))
        return records

    def _write_tensors(self, draft: Manifest, file: str, tensors: Any) -> FileRecord:
        """A second save at one step, as at a run's end, shares the files that are the same."""
        catalog, (source, records) = self.catalog, self._last or (draft.name, {})
        known = records.get(file) if step_of(source) == draft.state.step else None
        is_same = known and source != draft.name and record_of(safetensors.blocks(tensors)) == known
        if known and is_same and catalog.share(draft.name, file, catalog, source):
            return known
        return catalog.write(draft.name, file, safetensors.blocks(tensors))

    def _hosts_files(self, draft: Manifest, ours: Mapping[str, Any]) -> dict[str, FileRecord]:
        """They enter the manifest beside ours, and so are verified, kept and deleted alike."""
        if not self._payload or draft.kind == "dump":
            return {}
        if not (records := self.catalog.adopt(draft.name, ours)):
            raise CheckpointError("the host wrote no file into the folder that it was given")
        return records

    def _announce(self) -> None:
        if self._payload and self.index.resumable:
            self._payload.after_commit(self.catalog.path(self.index.resumable.name))

    def dump(self, state: TrainState, name: str, objects: Mapping[str, Any]) -> None:
        """Save this rank's objects with no collective, since the other ranks may be anywhere.

        A host's are saved in our format too, as its own save may wait for ranks that are gone.
        """
        for key, value in objects.items():
            tensors = tree.split(handler_for(key, value).read(), repr(key))[1]
            if any(map(is_sharded, tensors.values())):
                raise CheckpointError(f"{key!r} is sharded, and one rank cannot save it alone")
        if self._ranks.size > 1:
            name += f"-rank-{self._ranks.rank}"
        snapshot, name = (
            snapshots.take(objects, "dump", Ranks()),
            unused(name, self.catalog.names()),
        )
        draft = Manifest(name, "dump", state, {}, snapshot.objects, snapshot.random)
        self._commit(draft, snapshot, Ranks())

    # Deleting. Failing costs only space, so it does not end the run.

    def _release(self, release: Release, heir: str = "") -> None:
        catalog, failed = self.catalog, []
        for name, reason in release.spare.items():
            where = catalog.describe(name)
            _warn(f"{where} is left where it is, since {reason}. It is yours to delete.")
        doomed = {each.name: each for each in release.delete}
        for name in (*doomed, *release.leftovers):
            try:
                catalog.remove(doomed[name]) if name in doomed else catalog.clean_up(name)
            except Exception as error:
                _warn(f"could not delete {catalog.describe(name)}: {error}")
                failed.append(name)
        self.index = evolve(self.index, overdue=(*self.index.overdue, *failed))
        if heir and not self.index.overdue:
            with suppress(Exception):  # the next start will find nothing left to delete
                catalog.mark_released(heir)

    def _dispose_of(self, place: str, name: str, plan: CommitPlan) -> None:
        """What was in the way of the checkpoint `name` is at `place` now."""
        storage, reason = self.catalog.storage, plan.set_aside
        with suppress(Exception):
            if plan.replaces:
                self.catalog.remove(plan.replaces, place)
                reason = "it has files of yours" if storage.files(place) else None
                storage.delete_if_empty(files.SET_ASIDE)
        if reason:
            _warn(
                f"{self.catalog.describe(name)} is in the way of a new checkpoint, and {reason}. "
                f"It is now in {storage.describe(place)}."
            )

    def remove_all_but(self, keep: frozenset[str], announce: Callable[[list[str]], None]) -> None:
        """`announce` must note the names durably, so that a kill leaves none behind."""

        def remove(verify: Verify) -> None:
            self._ownership.check()
            for name in sorted(keep):  # which would be all that is left of the run
                self._check_stays(name, verify)
            self.index, names = self.index.keeping(keep)
            announce(names)
            self._ownership.send_logs()
            self._release(plan_release(self._entries(names), [], self.lineage))

        self.background.wait()
        self._on_main(remove)

    def _check_stays(self, name: str, verify: Verify) -> None:
        try:
            manifest = self._own(name)
            verify(manifest, manifest.files)
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(
                f"remove_checkpoints would keep {name}, and {error}. Nothing was removed."
            ) from None
        finally:
            self.catalog.storage.drop_copies()

    # Going back: a rollback, or the best weights.

    def can_restore(self, effect: Restore) -> bool:
        """Verify what `restore` would load. A checkpoint that is lost or damaged is given up."""
        name, catalog = effect.checkpoint, self.catalog

        def check(verify: Verify) -> Manifest | None:
            try:
                return self._verified(self._own(name), effect, verify)
            except DamagedCheckpointError as error:
                message = f"cannot restore {name}: {error}."
                if catalog.files(name):
                    message += f" It is now in {catalog.storage.describe(catalog.set_aside(name))}."
                _warn(message)
                self.index = evolve(
                    self.index.keeping(self.index.kinds.keys() - {name})[0],
                    overdue=self.index.overdue,
                )
                return None

        self.background.wait()
        self._checked = effect, self._on_main(check)
        return self._checked[1] is not None

    def restore(self, effect: Restore) -> Manifest:
        """Load a checkpoint's tensors into the live objects."""
        self.background.wait()
        checked, self._checked = self._checked, None

        def find(verify: Verify) -> Manifest:
            found = lookup.look_up(self.catalog.facts(), effect.checkpoint)
            return self._verified(found, effect, verify)

        manifest = checked and checked[0] == effect and checked[1]
        return self._restore(manifest or self._on_main(find), effect.weights_only)

    def restore_best(self, monitor: str, score: Score) -> Manifest:
        def find(verify: Verify) -> Manifest:
            found = lookup.best_checkpoint(self.catalog.facts(), monitor, score)
            return self._verified(found, Restore(found.name, weights_only=True), verify)

        self.background.wait()
        return self._restore(self._on_main(find), weights_only=True)

    def _own(self, name: str) -> Manifest:
        manifest = self.catalog.manifest(name)
        if manifest.name != name or not self.lineage.saved(manifest.bookmarks):
            where = self.catalog.describe(name)
            raise DamagedCheckpointError(f"{where} is not the checkpoint that this run saved")
        return manifest

    def _verified(self, manifest: Manifest, effect: Restore, verify: Verify) -> Manifest:
        lookup.check_restorable(effect, manifest.kind, self.catalog.describe(manifest.name))
        objects = loading.restored(
            self._objects, manifest.objects, weights_only=effect.weights_only
        )
        verify(manifest, manifest.files_for(objects, streams=False))
        return manifest

    def _restore(self, manifest: Manifest, weights_only: bool) -> Manifest:
        objects = loading.restored(self._objects, manifest.objects, weights_only=weights_only)
        self._ranks.all_do(lambda: self._load(manifest, objects), at_once=self._io_ranks)
        self.catalog.storage.drop_copies()
        if payload := self._payload:
            folder = self.catalog.path(manifest.name)
            self._ranks.all_do(lambda: payload.restore(folder, weights_only))
        return manifest


def _scratch(stack: ExitStack) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="functrain-export-"))
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
