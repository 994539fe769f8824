"""`check_resume`: a test that a whole job goes on exactly after a stop."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from functrain.core import checks
from functrain.core.events import Measured, Told
from functrain.core.state import TrainState
from functrain.data.observer import OBSERVER, Stopped
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, InexactResume, ProgramChanged
from functrain.tensors import rng
from functrain.tensors.digests import digest
from functrain.training import observations
from functrain.training.observations import Observation

# A run's folder, relative to the job's, since a job may have several. Then a step, or its end.
Place = tuple[str, int | None]

_ADVICE = {
    "batch": "Read the data through Feed, and draw its randomness from the global streams.",
    "rate": "Put the scheduler in objects, or use follow_schedule.",
}
_GENERAL_ADVICE = (
    "Whatever changes during training must be in objects or follow from the state: look for an "
    "optimizer, a module or a generator that is left out, a counter in a closure, and a loader "
    "that is not read through Feed."
)


def check_resume(job: Callable[[Path], object], *, stops: Iterable[int] | None = None) -> None:
    """Raise `InexactResume` unless `job` trains the same when it is stopped and started again.

    `job(folder)` seeds and builds everything, and trains briefly with a runner or a host in that
    folder. It is run once unbroken, and again with an interruption after each step in `stops`.
    By default those are the first two steps, the first epoch's end, the middle and the last but
    one. Every step's batch, rate, losses, objects and random streams are compared bit for bit.
    With several ranks, call it on each, on one machine.
    """
    checks.function("job", job, "a function that trains in the folder that it is given")
    chosen = None if stops is None else {checks.whole("a step in stops", each) for each in stops}
    ranks = Ranks.of()
    with ExitStack() as stack, rng.shielded():
        root = Path(ranks.on_main(lambda: stack.enter_context(tempfile.TemporaryDirectory())))
        unbroken = _Watch(root / "unbroken", set())
        unbroken.run(job)
        stopped = _Watch(root / "stopped", _places_to_stop(unbroken, chosen))
        try:
            stopped.run(job)
        except ProgramChanged as refusal:
            unbroken.seen = {place: unbroken.seen.get(place, {}) for place in stopped.seen}
            stopped.has_resumed = True  # so far, the two must agree
            ranks.on_each(lambda: _compare(unbroken, stopped))
            raise InexactResume(f"the job is refused when it is started again: {refusal}") from None
        ranks.on_each(lambda: _compare(unbroken, stopped))


class _Watch:
    needs_a_checkpoint = False

    def __init__(self, folder: Path, stops: set[Place]) -> None:
        self._folder, self._stops = folder, stops
        self.seen: dict[Place, Observation] = {}
        self.epoch_ends: list[Place] = []
        # For each place, the step that the start which reached it had resumed from.
        self.resumed_from: dict[Place, int] = {}
        self.has_resumed = False
        self._run, self._start, self._epoch, self._is_stopping = "", 0, 0, False
        self._batches: list[str] = []

    def run(self, job: Callable[[Path], object]) -> None:
        token = OBSERVER.set(self)
        try:
            for start in range(len(self._stops) + 1):
                # A new process has other streams too, until the job or a resume sets them.
                rng.seed_host(rng.derive_seed("check_resume", start))
                with suppress(Stopped):
                    job(self._folder)
                    return
        finally:
            OBSERVER.reset(token)

    def see_places(self, folder: Path, storage: object) -> None:
        if not folder.is_relative_to(self._folder):
            raise ConfigError(
                f"the job trains in {folder}, and not in the folder that check_resume gave it. "
                "Pass that folder to the runner."
            )
        if storage is not None and self._folder.as_posix() not in str(storage):
            raise ConfigError(
                "the job has a storage= of its own, whose run check_resume would resume and "
                "train on. Leave it out for the check, or put it inside the job's folder."
            )

    def see_start(self, folder: Path, state: TrainState) -> None:
        if not folder.is_relative_to(self._folder):
            raise ConfigError(
                "a job with fresh=True never resumes, so leave that out for the check"
            )
        self._run = folder.relative_to(self._folder).as_posix()
        self._start, self._epoch, self._is_stopping = state.step, state.epoch, False
        self.has_resumed |= state.step > 0
        self._batches.clear()

    def see_batch(self, batch: Any) -> None:
        self._batches.append(digest(batch))

    def see_step(
        self, state: TrainState, objects: Mapping[str, Any], metrics: Mapping[str, Any], rate: Any
    ) -> str | None:
        place = self._run, state.step
        self._note(place, observations.of_step(self._batches, rate, metrics), state, objects)
        self._batches.clear()
        if state.epoch > self._epoch:
            self._epoch = state.epoch
            self.epoch_ends.append((self._run, state.step - 1))
        self._is_stopping = place in self._stops and not state.stopped
        self._stops.discard(place)
        return "check_resume" if self._is_stopping else None

    def see_metrics(self, event: Measured) -> None:
        """It has seen them with their step."""

    def commands_at(self, step: int) -> Sequence[Told]:
        return ()

    def see_end(self, state: TrainState, objects: Mapping[str, Any]) -> None:
        if self._is_stopping:
            raise Stopped
        if (self._run, None) not in self.seen:  # a finished run may be entered again
            self._note((self._run, None), {}, state, objects)

    def _note(
        self, place: Place, seen: Observation, state: TrainState, objects: Mapping[str, Any]
    ) -> None:
        self.seen[place] = {**seen, **observations.of_run(state, objects)}
        self.resumed_from[place] = self._start


def _places_to_stop(unbroken: _Watch, chosen: set[int] | None) -> set[Place]:
    places = [place for place in unbroken.seen if place[1] is not None][:-1]
    if not places:
        raise ConfigError("check_resume needs a job that takes two steps or more with a runner")
    if chosen is None:
        return {*places[:2], *unbroken.epoch_ends[:1], places[len(places) // 2], places[-1]}
    if not chosen or not chosen <= {step for _, step in places}:
        last = max(step or 0 for _, step in places)
        raise ConfigError(f"stops must be steps from 1 to {last}, got {sorted(chosen)}")
    return {place for place in places if place[1] in chosen}


def _compare(unbroken: _Watch, stopped: _Watch) -> None:
    if not stopped.has_resumed:
        raise InexactResume(
            "the job began again at step 0 after every stop, so it does not resume at all. "
            "Add policies.keep_latest, which saves when a run is interrupted."
        )
    places = list({**unbroken.seen, **stopped.seen})
    found = {
        place: observations.differences(unbroken.seen.get(place), stopped.seen.get(place))
        for place in places
    }
    # Streams that differ matter only if something draws from them.
    if all(set(each) <= {"stream"} for each in found.values()):
        return
    place = next(place for place in places if found[place])
    raise InexactResume(_report(place, stopped.resumed_from.get(place), list(found[place].items())))


def _report(place: Place, start: int | None, differences: Sequence[tuple[str, str]]) -> str:
    run, step = place
    where = ("the end" if step is None else f"step {step}") + ("" if run == "." else f" of {run}")
    lines = "".join(f"\n  {text}" for _, text in differences)
    if start == 0:
        return (
            f"two runs of the job differ at {where}, before either was resumed:{lines}\n"
            "Seed and build everything inside the job, and use deterministic kernels."
        )
    where += "" if start is None else f", after a resume from step {start}"
    advice = _ADVICE.get(differences[0][0], _GENERAL_ADVICE)
    return f"the resumed job first differs from the unbroken one at {where}:{lines}\n{advice}"
