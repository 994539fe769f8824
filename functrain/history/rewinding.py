"""`rewind`: a fork at a step that was never saved.

The steps are repeated in a hidden folder beside the fork's, which is itself a run, so a call that
was killed goes on. The fork is made from that, and is there whole or not at all.
"""

import os
import shutil
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import evolve

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import Manifest
from functrain.core import checks
from functrain.core.events import Measured, StepEnded, Told
from functrain.core.state import TrainState
from functrain.data.observer import OBSERVER, Stopped
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, InexactResume
from functrain.history.forking import ForkRequest, fork
from functrain.history.readers.journal import JournalRecording
from functrain.journal.format import FILE_NAME as JOURNAL
from functrain.storage import lock
from functrain.storage.base import Location
from functrain.storage.log_mirror import Mirror
from functrain.tensors import rng


def rewind(
    job: Callable[[Path], object],
    parent: Location,
    folder: str | os.PathLike[str],
    *,
    to: int,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Make `folder` a fork of `parent` at any step, by repeating the steps that lead there.

    Each repeated step's rate, losses and gradient norm must be those in the parent's journal, bit
    for bit, or it raises `InexactResume`. The parent is not changed. Calling this again, or after a
    kill, does only what is left. With several ranks, call it on each. It returns the folder.

    Args:
        job: The parent's program, as a function of its folder, as for `check_resume`.
        parent: The other run's folder, or its storage if it had one.
        folder: The new run's folder, which must be empty or not exist.
        to: The step at which the new run stands.
        storage_options: What fsspec needs if `parent` is a URL.
    """
    checks.function("job", job, "a function that trains in the folder that it is given")
    target, source, to = (
        lock.local(folder),
        Catalog(parent, storage_options),
        checks.whole("to", to),
    )
    work = target.resolve().with_name(f".{target.resolve().name}.rewinding")
    request = ForkRequest(source, to, None, target.resolve(), None)
    request.check_place()
    if not Ranks.of().on_main(lambda: request.is_made(target)):
        with tempfile.TemporaryDirectory() as scratch:
            recording = _journal_of(source, Path(scratch))
            if not recording.start.step < to <= recording.last_step:
                raise ConfigError(
                    f"the run has the steps {recording.start.step + 1} to {recording.last_step}, "
                    f"so it cannot be rewound to {to}"
                )
            origin = Ranks.of().on_main(lambda: _origin(source, recording, to))
            if origin and origin.state.step == to:
                return fork(parent, folder, to, storage_options=storage_options)
            Ranks.of().on_main(lambda: _begin(work, source, origin, to, storage_options, parent))
            _repeat(job, work, _Witness(work, recording, to))
        Ranks.of().on_main(lambda: evolve(request, stand_in=Catalog(work)).carry_out(target))
    Ranks.of().on_main(lambda: shutil.rmtree(work, ignore_errors=True))
    return target


def _journal_of(source: Catalog, scratch: Path) -> JournalRecording:
    if (folder := source.storage.root) is None or not source.has_journal:
        Mirror(source.storage).fetch(folder := scratch)
    return JournalRecording(folder / JOURNAL)


def _origin(source: Catalog, recording: JournalRecording, to: int) -> Manifest | None:
    """A rollback or a stage's end on the way needs the checkpoints that were held at the time."""
    facts, rollbacks = source.facts(), [step for step, _ in recording.rollbacks()]
    for each in facts.own():
        if each.kind == "resumable" and (step := each.state.step) <= to:
            restores = step < to and (each.state.stages or any(step < n <= to for n in rollbacks))
            if not restores or each.state.checkpoints <= facts.checkpoints.keys():
                return each
    return None


def _begin(
    work: Path, source: Catalog, origin: Manifest | None, to: int, options: Any, parent: Location
) -> None:
    """What an earlier call has left is kept, if that had the same aim."""
    aim, note = f"{source.facts().lineage.latest} {origin and origin.name} {to}", work / ".aim"
    if not (note.is_file() and note.read_text() == aim):
        shutil.rmtree(work, ignore_errors=True)
        if origin is not None:
            fork(parent, work, origin.name, storage_options=options)
        work.mkdir(parents=True, exist_ok=True)
        note.write_text(aim)


def _repeat(job: Callable[[Path], object], work: Path, witness: "_Witness") -> None:
    token = OBSERVER.set(witness)
    try:
        with rng.shielded(), suppress(Stopped):
            job(work)
            raise InexactResume(f"the job has ended at step {witness.step}, short of {witness.to}")
    except InexactResume:
        if Ranks.of().is_main:  # another job must not go on from what this one has saved
            shutil.rmtree(work, ignore_errors=True)
        raise
    finally:
        OBSERVER.reset(token)


class _Witness:
    """Compares each step with the parent's, tells the run what that was told, and stops it."""

    needs_a_checkpoint = True

    def __init__(self, folder: Path, recording: JournalRecording, to: int) -> None:
        self._folder, self._recording, self.to, self.step = folder, recording, to, 0
        self._commands: dict[int, list[Told]] = defaultdict(list)
        self._ahead: deque[Measured] = deque()
        self._steps, self._read = self._walk(), recording.start.step

    def _walk(self) -> Iterator[int]:
        step = self._recording.start.step
        for event in self._recording.events():
            if type(event) is StepEnded:
                yield (step := step + 1)
            elif type(event) is Measured and event.step > self.step:
                self._ahead.append(event)
            elif type(event) is Told and event.command not in ("pause", "finish"):
                self._commands[step].append(event)

    def _read_on(self) -> bool:
        self._read = next(self._steps, -1)
        return self._read >= 0

    def see_places(self, folder: Path, storage: object) -> None:
        if folder != self._folder or storage is not None:
            raise ConfigError(
                "rewind needs a job that trains in the very folder that it is given, with no "
                "storage= of its own, which may be the parent's."
            )

    def see_start(self, folder: Path, state: TrainState) -> None:
        if folder != self._folder:
            raise ConfigError("a job with fresh=True never resumes, so leave that out to rewind")
        self.step = state.step
        if state.step == self.to:  # an earlier call was killed after its last save
            raise Stopped

    def see_batch(self, batch: Any) -> None:
        """The journal has no batches."""

    def commands_at(self, step: int) -> Sequence[Told]:
        while 0 <= self._read <= step and self._read_on():
            pass
        return self._commands.pop(step, ())

    def see_metrics(self, event: Measured) -> None:
        while not (self._ahead and self._ahead[-1].step >= event.step) and self._read_on():
            pass
        while self._ahead and self._ahead[0].step < event.step:
            self._ahead.popleft()
        if self._ahead and self._ahead[0].step == event.step:
            _compare(self._ahead.popleft(), event)

    def see_step(
        self, state: TrainState, objects: Mapping[str, Any], metrics: Mapping[str, Any], rate: Any
    ) -> str | None:
        return "rewind" if state.step == self.to else None

    def see_end(self, state: TrainState, objects: Mapping[str, Any]) -> None:
        self.step = state.step
        if state.step == self.to:
            raise Stopped


def _compare(then: Measured, now: Measured) -> None:
    """Other metrics may be timings, unless there are only others."""
    names = [name for name in then.metrics if "loss" in name.lower() or name == "grad_norm"]
    pairs = {
        repr(name): (then.metrics[name], now.metrics.get(name)) for name in names or then.metrics
    }
    for what, (old, new) in {"the rate": (then.lr, now.lr), **pairs}.items():
        if repr(old) != repr(new):
            raise InexactResume(
                f"at step {now.step} {what} was {old!r} in the run, and is {new!r} when it is "
                "repeated. The job must be the run's program, seeded, with the same batch size, "
                "ranks and threads, and deterministic kernels. A host's own loader may also draw "
                "other random numbers after a checkpoint. Where the run has changed its program, "
                "as `functrain show` lists, it takes a checkpoint from after the change. Nothing "
                "was made."
            )
