"""`replay`: a policy over a recording, through the same driver as a real run."""

import os
from collections.abc import Sequence
from contextlib import suppress

from attrs import evolve, frozen

from functrain.core import checks
from functrain.core.anatomy import monitored_names
from functrain.core.checks import counted
from functrain.core.declaration import declaration_of
from functrain.core.driver import Driver
from functrain.core.effects import Effect, Evaluate
from functrain.core.events import (
    CheckpointsRemoved,
    Evaluated,
    Event,
    Forked,
    Measured,
    RunEnded,
    RunStarted,
    StepEnded,
)
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, check_policy
from functrain.core.state import TrainState, replace
from functrain.errors import HistoryError
from functrain.history.changes import Change, ChangeFinder
from functrain.history.playback import BrokenOff, Playback
from functrain.history.readers.journal import JournalRecording
from functrain.history.readers.sources import read
from functrain.history.recording import Recording, StepsSkipped

Source = Recording | str | os.PathLike[str]

# These stops happened to the recorded run, whatever its policy.
_ACCIDENTS = ("interrupted", "failed")
_AS_RECORDED = (Measured, RunStarted, CheckpointsRemoved, Forked)


@frozen
class Replay:
    """What a policy would have done with a recorded run.

    `state` is its final state, and `checkpoints` names those that would be on disk, oldest first.
    `stopped_step` is None if the policy let the recording run out, and `steps_saved` counts the
    recorded steps after the stop. `changes` say where the policy would have altered the training,
    and `notes` what was left out or assumed.
    """

    state: TrainState
    stopped_step: float | None
    steps_saved: float
    checkpoints: tuple[str, ...]
    changes: tuple[Change, ...]
    notes: tuple[str, ...]


def replay(policy: Policy, source: Source, *, monitor: Monitor | str | None = None) -> Replay:
    """Apply `policy` to `source`, which is a recording or a path for `read`, until it stops.

    In another tool's log, the evaluations are the steps that have the metrics which the policy's
    monitors name. If it has no such monitor, give the metric as `monitor`.

    >>> import pathlib, tempfile
    >>> from functrain import Monitor, policies
    >>> policy = policies.early_stop(Monitor("val_loss", mode="min"), patience=1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.csv").write_text("step,val_loss\\n5,.5\\n10,.6\\n15,.1\\n")
    ...     result = replay(policy, folder)
    >>> result.stopped_step, result.steps_saved, result.state.best["val_loss"].step
    (10, 5, 5)
    """
    check_policy("policy", policy)
    recording = as_recording(source)
    finder, requests = ChangeFinder(policy, recording), _Requests()

    def observe(event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        finder.observe(event, state, effects)
        if effects or type(event) is Evaluated:
            requests.observe(event, state, effects)

    extra = monitor.name if isinstance(monitor, Monitor) else monitor
    names = [*monitored_names(policy), *([] if extra is None else [checks.text("monitor", extra)])]
    final = recording.final_state if finder.looks_like_the_runs else None
    world = Playback(recording.events(names), recording.start, observe, final)
    driver = Driver(finder.policy, recording.start, world)
    state = _play(driver, world, recording, declaration_of(policy).counts)
    changes = finder.changes(ends_as_the_run=state == final)
    notes = [] if finder.looks_like_the_runs else unlike_the_run(recording, state)
    return conclude(recording, state, world, changes, [*notes, *requests.notes()])


def as_recording(source: Source) -> Recording:
    return source if isinstance(source, Recording) else read(source)


def _play(
    driver: Driver, world: Playback, recording: Recording, units: Sequence[str]
) -> TrainState:
    is_ending = is_cut = False
    while (event := world.take()) is not None:
        if type(event) is StepsSkipped:
            driver.state = _skip(driver.state, event)
            continue
        if units and type(event) is StepEnded:
            driver.state, units = _await_counts(driver.state, event, recording, units), ()
        with suppress(BrokenOff):
            # The recording has metrics where they arrived, and each restart.
            (driver.settle if type(event) in _AS_RECORDED else driver.dispatch)(event)
        state = driver.state
        if is_cut and type(event) is RunEnded:
            break
        is_ending &= type(event) is not RunStarted
        if state.stopped and not is_ending and state.stopped.reason not in _ACCIDENTS:
            is_ending = True
            if is_cut := world.trains_on():
                world.cut(state.step)
    return driver.state


def _await_counts(
    state: TrainState, first: StepEnded, recording: Recording, units: Sequence[str]
) -> TrainState:
    """A run may have begun to count at a later step or a resume. Until then it is at 0."""
    late = {*units} - {*state.counts, *first.counts}
    names = {*state.counts, *recording.count_names()} if late else set()
    if missing := late - names:
        raise HistoryError(
            f"a policy goes by {min(missing)!r}, and {recording.path} has no such count. "
            f"{checks.alternatives(min(missing), names)} Replay a policy that goes by steps."
        )
    return evolve(state, counts=dict(sorted({**state.counts, **dict.fromkeys(late, 0)}.items())))


def _skip(state: TrainState, gap: StepsSkipped) -> TrainState:
    return replace(
        state,
        step=state.step + gap.steps,
        epoch=state.epoch + gap.epochs,
        batch=state.batch + gap.steps,
        saves=0 if gap.steps else state.saves,
    )


def conclude(
    recording: Recording,
    state: TrainState,
    world: Playback,
    changes: tuple[Change, ...] = (),
    notes: Sequence[str] = (),
) -> Replay:
    has_stopped = state.stopped is not None and state.stopped.reason not in _ACCIDENTS
    stopped_step = recording.label(state.step) if has_stopped else None
    saved = 0 if stopped_step is None else recording.label(recording.last_step) - stopped_step
    all_notes = (*recording.notes, *notes)
    return Replay(
        state, stopped_step, round(saved, 9), tuple(world.disk.manifests), changes, all_notes
    )


def unlike_the_run(recording: Recording, state: TrainState) -> list[str]:
    """Notes for a replay that ended in `state`, under another policy than the run had."""
    notes = []
    rollback = recording.first_rollback() if isinstance(recording, JournalRecording) else None
    if rollback is not None and rollback < state.step:
        notes.append(f"The run rolled back at step {rollback}, and its curve keeps that.")
    recorded = recording.final_state.best if recording.final_state else {}
    for name, score in sorted(state.best.items()):
        if name in recorded and (mode := recorded[name].mode) != score.mode:
            notes.append(f"The run ranked {name} with mode {mode}, and this uses {score.mode}.")
    return notes


class _Requests:
    """Counts where the evaluations that the policy wants are not those that were recorded."""

    def __init__(self) -> None:
        self._asked_at: int | None = None
        self._is_waiting = False
        self._unanswered = self._unasked = 0

    def observe(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        if type(event) is Evaluated:
            is_answer = self._asked_at == state.step
            self._is_waiting &= not is_answer
            self._unasked += not is_answer
        asks = any(type(each) is Evaluate and not each.trial for each in effects)
        if asks and self._asked_at != state.step:
            self._unanswered += self._is_waiting
            self._asked_at, self._is_waiting = state.step, True

    def notes(self) -> list[str]:
        # A request at the very end has no answer in a run that was killed or is live.
        notes = []
        if self._unanswered:
            count = counted(self._unanswered, "evaluation")
            notes.append(f"The policy asks for {count} that the recording does not have.")
        if self._unasked and self._asked_at is not None:
            count = counted(self._unasked, "recorded evaluation")
            notes.append(f"The policy is shown {count} that it does not ask for.")
        return notes
