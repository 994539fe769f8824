"""What a run writes about itself, on the main rank: its journal, its outline and its trackers."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.program import Program
from functrain.checkpoint.resume_plan import ResumePlan
from functrain.core.declaration import declaration_of
from functrain.core.description import as_text, shown
from functrain.core.effects import Effect, Log, SetRate
from functrain.core.events import Evaluated, Event, Measured, RunStarted, StepEnded
from functrain.core.reducer import members, reduce
from functrain.core.state import TrainState
from functrain.journal.commands import Mailbox
from functrain.journal.outline import this_machine, write_outline
from functrain.journal.reader import Backwards
from functrain.journal.repetition import Repetition
from functrain.journal.writer import Journal, start_line
from functrain.storage.local import LocalStorage
from functrain.storage.log_mirror import read_parent
from functrain.trackers.broadcast import Broadcast
from functrain.trackers.protocol import RunInfo, Tracker
from functrain.trackers.report import Throughput
from functrain.trackers.values import loggable

# Relative. A GPU sums in no fixed order, and half precision magnifies that within a few steps.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-4, 5e-3


class Logs:
    """On the other ranks it is never opened, and has no journal or `mailbox`."""

    def __init__(self, trackers: Iterable[Tracker] | None, *, is_main: bool) -> None:
        self.trackers = Broadcast(trackers, active=is_main)
        self.throughput = Throughput(TrainState())
        self.mailbox: Mailbox | None = None
        self._journal: Journal | None = None
        self._repetition: Repetition | None = None
        self._event: Event = None
        self._outlined: Any = None

    def prepare(self, segment: str, plan: ResumePlan, details: Mapping[str, Any]) -> None:
        """This refuses a start that a journal cannot hold, and writes nothing."""
        self._segment, self._details = segment, {"resumed_from": plan.name, **details}
        position = plan.bookmarks.get("journal")
        self._start_line = start_line(segment, position, self._details, plan.state)

    def open(self, folder: Path, plan: ResumePlan, program: Program, *, is_moved: bool) -> None:
        """`is_moved` says that the ranks or the batches have changed."""
        self._root = root = folder.absolute()
        if plan.bookmarks.get("journal") and not plan.forked:
            self._repetition = _repetition(root, plan, program, is_moved)
        self._journal = Journal(root, self._segment, self._start_line)
        self.mailbox = Mailbox(root, plan.bookmarks.get("told", {}))
        parent = read_parent(LocalStorage(root))
        info = RunInfo(
            folder,
            plan.state,
            program.config,
            tuple(map(as_text, program.described)),
            dict(declaration_of(program.policy).limits),
            plan.name,
            forked_from=parent.folder if parent else None,
        )
        self.trackers.start(info, plan.bookmarks.get("trackers", {}), is_parents=bool(plan.forked))

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        if (journal := self._journal) is None:
            return
        self._event = event
        journal.waiting.append(event)
        if type(event) is Measured:
            self.trackers.measured(event.step)
        elif type(event) is not StepEnded:
            journal.flush()  # a user's event may be mutable, so it cannot wait
            if type(event) is RunStarted:
                self.throughput = Throughput(state)
            if (news := (state.best, state.stages)) != self._outlined:
                self._outlined = news
                write_outline(self._root, {**self._details, "machine": this_machine()}, state)
        if self._repetition is not None and not self._repetition.see(event):
            self._repetition = None

    def log_with_throughput(self, effect: Log, state: TrainState) -> None:
        pace = {} if isinstance(self._event, Evaluated) else self.throughput.read(state)
        self.trackers.log(loggable({**pace, **effect.values}), effect.step, state.step)

    def show_progress(self, state: TrainState, latest: Measured) -> None:
        rate = {} if latest.lr is None else {"lr": latest.lr}
        self.trackers.progress(state, {**latest.metrics, **rate})
        if self._journal is not None:
            self._journal.flush()

    def note(self, record: str, **fields: Any) -> None:
        if self._journal is not None:
            self._journal.note(record, **fields)

    def note_commit(self, manifest: Manifest) -> None:
        if self._journal is not None:
            self._journal.note_apart("saved", checkpoint=manifest.name, kind=manifest.kind)

    def bookmarks(self) -> dict[str, Any]:
        """For a checkpoint: how far the logs have come."""
        told = self.mailbox and self.mailbox.done
        return {
            "journal": self._journal and self._journal.position(),
            "trackers": self.trackers.flush(),
            **({"told": dict(told)} if told else {}),
        }

    def close(self) -> None:
        if self._journal is not None:
            self._journal.close()


def _repetition(folder: Path, plan: ResumePlan, program: Program, is_moved: bool) -> Repetition:
    """The check of the steps that are about to be repeated."""
    state, old = plan.state, [as_text(each) for each in plan.bookmarks.get("policy", ())]
    new = (each for each in members(program.policy) if shown(each) not in old)
    effects = (effect for each in new for effect in reduce(each, state, RunStarted())[1])
    is_excused = plan.changes or is_moved or any(isinstance(each, SetRate) for each in effects)
    tolerance = _GPU_TOLERANCE if torch.accelerator.is_available() else _CPU_TOLERANCE
    # A plateau's factor moves the rate too, and dropping a schedule does.
    same_rates = state.schedule.value is None or {*old} == {*map(as_text, program.described)}
    events = Backwards.in_folder(folder).events_after(plan.bookmarks["journal"])
    return Repetition(state.step, events, None if is_excused else tolerance, same_rates=same_rates)
