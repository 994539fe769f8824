"""What a run writes about itself, on the main rank: its journal, its outline and its trackers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.program import Change, Program
from functrain.checkpoint.resume_plan import ResumePlan
from functrain.core.declaration import declaration_of
from functrain.core.description import as_text
from functrain.core.effects import Log
from functrain.core.events import Evaluated, Event, Measured, RunStarted, StepEnded
from functrain.core.serialize import to_plain
from functrain.core.state import TrainState
from functrain.errors import MetricError, TrackerError
from functrain.journal.commands import Mailbox
from functrain.journal.outline import this_machine, write_outline
from functrain.journal.writer import Journal, start_line
from functrain.storage.local import LocalStorage
from functrain.storage.log_mirror import read_parent
from functrain.tensors import rng
from functrain.trackers.broadcast import Broadcast
from functrain.trackers.media import Media
from functrain.trackers.order import InOrder
from functrain.trackers.protocol import RunInfo, Tracker
from functrain.trackers.report import Throughput
from functrain.trackers.values import is_picture, loggable, png


class Logs:
    """On the other ranks it is never opened, and has no journal or `mailbox`."""

    def __init__(
        self,
        trackers: Iterable[Tracker] | None,
        *,
        is_main: bool,
        is_signalled: Callable[[], bool],
        waited: Callable[[], float],
    ) -> None:
        self._trackers = Broadcast(trackers, active=is_main, is_signalled=is_signalled)
        self._in_order = InOrder(self._send)
        self.throughput, self._waited = Throughput(TrainState()), waited
        self.mailbox: Mailbox | None = None
        self._journal: Journal | None = None
        # What has been accepted in all of the run's starts: a step, a name and a text.
        self._accepted: list[list[Any]] = []
        self._unnoted: list[Change] = []
        self._event: Event = None
        self._outlined: Any = None

    def prepare(self, segment: str, plan: ResumePlan, details: Mapping[str, Any]) -> None:
        """This refuses a start that a journal cannot hold, and writes nothing."""
        self._segment, self._details = segment, {"resumed_from": plan.name, **details}
        position = plan.bookmarks.get("journal")
        self._start_line = start_line(segment, position, self._details, plan.state)

    def open(self, folder: Path, plan: ResumePlan, program: Program) -> None:
        self._root = root = folder.absolute()
        self._journal = Journal(root, self._segment, self._start_line)
        self._accepted = list(plan.bookmarks.get("accepted", ()))
        self._step = plan.state.step
        self.note_accepted(self._unnoted)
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
        self._media = Media(root)
        self._in_order.measured(plan.state.step)
        try:
            self._trackers.start(info, plan.bookmarks.get("trackers", {}), bool(plan.forked))
        except TrackerError as error:
            self.note("end", finished=False, state=to_plain(plan.state.stop("failed", str(error))))
            raise

    def record(self, event: Event, state: TrainState) -> None:
        if (journal := self._journal) is None:
            return
        self._event = event
        journal.waiting.append(event)
        if type(event) is Measured:
            self._in_order.measured(event.step)
        elif type(event) is not StepEnded:
            journal.flush()  # a user's event may be mutable, so it cannot wait
            if type(event) is RunStarted:
                self.throughput = Throughput(state, self._waited)
            if (news := (state.best, state.stages, len(self._accepted))) != self._outlined:
                self._outlined = news
                more = {"machine": this_machine(), "accepted": self._accepted}
                write_outline(self._root, {**self._details, **more}, state)

    def log_with_throughput(self, effect: Log, state: TrainState) -> None:
        # A policy may draw its curves over tokens, or any other axis.
        is_by_step = effect.step == (self._event if type(self._event) is Measured else state).step
        has_pace = is_by_step and not isinstance(self._event, Evaluated)
        pace = self.throughput.read(state) if has_pace else {}
        self.log({**pace, **effect.values}, effect.step, state.step)

    def log(self, values: Mapping[str, Any], step: int, run_step: int) -> None:
        """A `step` beyond the run's own is on another axis, such as tokens."""
        flat = loggable(values)  # on every rank, so that a bad value does not part them
        if self._journal is not None:
            drawn = {n: v if type(v) is float else _drawn(n, v) for n, v in flat.items()}
            self._in_order.log(min(step, run_step), flat, drawn, step, run_step)

    def _send(
        self, values: dict[str, Any], drawn: dict[str, Any], step: int, run_step: int
    ) -> None:
        if self._journal is not None:
            self._journal.log(self._media.for_journal(drawn, int(step)), int(step), run_step)
        self._trackers.log(values, step, drawn)

    def settle(self) -> None:
        """Write the logs that still wait for metrics, and make their files durable."""
        if self._journal is not None:
            self._in_order.release()
            self._media.sync()

    def close_trackers(self, state: TrainState, summary: str) -> None:
        self._trackers.close(state, summary)

    def show_progress(self, state: TrainState, latest: Measured) -> None:
        rate = {} if latest.lr is None else {"lr": latest.lr}
        self._trackers.progress(state, {**latest.metrics, **rate})
        if self._journal is not None:
            self._journal.flush()

    def note(self, record: str, **fields: Any) -> None:
        if self._journal is not None:
            self._journal.note(record, **fields)

    def note_accepted(self, changes: Sequence[Change]) -> None:
        """They are listed under the step at which this start began."""
        if self._journal is None:
            self._unnoted += changes
            return
        known = {(name, text) for _, name, text in self._accepted}
        if new := [list(each) for each in changes if each not in known]:
            self._accepted += ([self._step, *each] for each in new)
            self._journal.note("accepted", step=self._step, changes=new)

    def note_commit(self, manifest: Manifest) -> None:
        if self._journal is not None:
            self._journal.note_apart("saved", checkpoint=manifest.name, kind=manifest.kind)

    def bookmarks(self) -> dict[str, Any]:
        """For a checkpoint: how far the logs have come."""
        self.settle()
        told = self.mailbox and self.mailbox.done
        return {
            "journal": self._journal and self._journal.position(),
            "accepted": list(self._accepted),
            "machine": this_machine(),
            "trackers": self._trackers.flush(),
            **({"told": dict(told)} if told else {}),
        }

    def close(self) -> None:
        if self._journal is not None:
            self._journal.close()


def _drawn(name: str, value: Any) -> Any:
    if not is_picture(value):
        return value
    try:
        with rng.shielded(resets_devices=False):  # a figure runs its artists' code
            return png(value)
    except Exception as error:
        raise MetricError(f"cannot log {name!r}, as it cannot be drawn: {error!r}") from error
