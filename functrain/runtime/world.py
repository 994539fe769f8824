"""The `World` of a real run: its folder, objects, logs and ranks.

It decides nothing, and hands each effect to the layer that carries it out.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from attrs import evolve
from torch import nn

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.checkpointer import Checkpointer, Payload
from functrain.checkpoint.lookup import scored_weights
from functrain.checkpoint.manifest import Manifest
from functrain.checkpoint.ownership import Ownership
from functrain.checkpoint.program import Change, Consent, accepting, changes_since, explain
from functrain.checkpoint.record import Record
from functrain.checkpoint.resume_plan import Place, ResumePlan
from functrain.core.config import plain_config
from functrain.core.declaration import allows_late_metrics, declaration_of
from functrain.core.description import shown
from functrain.core.effects import (
    BUILT_IN,
    Effect,
    EnterStage,
    Evaluate,
    Restore,
    SetRate,
)
from functrain.core.events import (
    Diverged,
    Event,
    Interrupted,
    Measured,
    StageEnded,
    StepEnded,
)
from functrain.core.foresight import may_save
from functrain.core.reducer import Policy
from functrain.core.state import Kind, TrainState
from functrain.core.values import EMPTY
from functrain.core.world import Unperformed, best_to_restore
from functrain.data.feed import Feed
from functrain.data.observer import OBSERVER
from functrain.distributed import progress
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError, ConfigError, DataError, InexactResume, ResumeWarning
from functrain.journal.repetition import Repetition
from functrain.runtime.built import Built
from functrain.runtime.deadline import Deadline, unix_time
from functrain.runtime.divergence import Divergence, is_guarded
from functrain.runtime.effects import Effects
from functrain.runtime.evaluation import check_evaluators, evaluate_on_ranks, modes_kept
from functrain.runtime.feeds import Feeds, Hooks
from functrain.runtime.layouts import find_layout
from functrain.runtime.live_check import LiveCheck, repetition_of
from functrain.runtime.logs import Logs
from functrain.runtime.options import Options
from functrain.runtime.provenance import Provenance
from functrain.runtime.rescue import Rescue
from functrain.runtime.setup import Setup
from functrain.runtime.signals import DEADLINE, Signals
from functrain.runtime.sync import Sync
from functrain.runtime.timesheet import Timesheet
from functrain.serialization.loading import lost_differences
from functrain.serialization.objects import (
    Average,
    check_objects,
    module_of,
    named_parameters,
    note_loaded,
)
from functrain.serialization.scored import Scored
from functrain.serialization.validation import Validation
from functrain.storage import lock
from functrain.tensors import rng
from functrain.tensors.param_groups import Optimizers
from functrain.tensors.replicas import Buckets, first_ranks_buffers

_ANOTHER_STAGES = (
    "These may be an earlier stage's weights, since the best is the run's. If a handler has "
    "replaced a layer, give the later stage's metric another name, or drop its restore_best."
)


class Hosting(NamedTuple):
    """What a host adds to a run.

    Args:
        call: What a user writes to make the run.
        payload: Its part of each checkpoint.
        objects: Those that the payload has.
        others: Gives all else that the payload has, or None if that cannot be known.
        overruled: The names of its schedulers, if a schedule replaces them.
        may_evaluate: False if it is known never to evaluate by itself.
        finds_its_place: Whether it goes on in mid-epoch by itself, with no feed.
        set_rate: Applies a schedule, where the objects have no optimizer.
        catch_up: Calls its hooks for the step in hand, before the objects are used or changed.
        before_save: It is called on every rank.
    """

    call: str = "Runner"
    payload: Payload | None = None
    objects: Mapping[str, Any] = EMPTY
    others: Callable[[], Sequence[Any] | None] = tuple
    overruled: Collection[str] = ()
    may_evaluate: bool = False
    finds_its_place: bool = False
    set_rate: Callable[[SetRate], object] | None = None
    catch_up: Callable[[], object] = tuple
    before_save: Callable[[], object] = tuple


class RealWorld:
    """`own` are the objects that functrain saves, and `objects` has the host's too."""

    def __init__(
        self, policy: Policy, folder: Path, options: Options, host: Hosting, signals: Signals
    ) -> None:
        self.folder, self.ranks = folder, Ranks.of(options.group)
        self._policy, self._options, self._config = policy, options, plain_config(options.config)
        self._host, self._signals = host, signals
        self.evaluators = check_evaluators(options.evaluate, policy)
        self.own = dict(options.objects)
        self.objects = check_objects({**host.objects, **self.own})
        saves_more = options.export is not None or host.payload is not None
        self.validation = Validation(self.own, host.objects, saves_more=saves_more)
        self.logs = Logs(
            options.trackers,
            is_main=self.ranks.is_main,
            is_signalled=lambda: bool(signals.received),
            waited=lambda: self.feeds.waited,
        )
        self._consent = options.consent(folder, self._config)
        self.setup = Setup(
            policy, self.objects, self._consent, host.call, self.logs.note_accepted, host.others
        )
        self.rescue = Rescue(policy, self.objects, self.ranks)
        self.divergence = None if is_guarded(policy) else Divergence(policy)
        self.optimizers = Optimizers(self.objects, self.setup.note_high_rate, host.set_rate)
        self.effects = Effects(
            self.objects, self.optimizers, options.handlers, self.logs, self.ranks
        )
        self.scored = Scored(self.objects)
        self.observer = OBSERVER.get()
        self.feeds = Feeds(self.own, policy, self.ranks, is_hosted=host.finds_its_place)
        self.timesheet = Timesheet(lambda: self.feeds.waited)
        self._end = unix_time(options.deadline)
        self._deadline: Deadline | None = None
        self.buckets = Buckets(lambda: named_parameters(self.objects), self.ranks)
        self._ownership: Ownership | None = None
        #: Tells one run from another in a host's checkpoints.
        self.identity = ""
        #: While a host is in hooks that a resume could not repeat well, a signal waits.
        self.defers_signals = False

    def take_folder(self) -> None:
        options, storage = self._options, self._options.storage
        if options.fresh:
            old = self.folder
            self.folder = self.ranks.on_main(lambda: lock.make_fresh(old))
            storage = storage and lock.stamp_like(storage, old, self.folder)
        self.root = self.folder.absolute()
        catalog = Catalog(storage or self.folder, options.storage_options, self.root)
        ownership = Ownership(catalog.storage, self.root)
        self.checkpointer = Checkpointer(
            catalog,
            ownership,
            self.own,
            self.ranks,
            payload=self._host.payload,
            export=options.export,
            background=options.background,
            io_ranks=options.io_ranks,
            on_commit=self._note_commit,
        )
        self.ranks.on_main(lambda: ownership.lock(self.folder))
        self._ownership = ownership

    def _note_commit(self, manifest: Manifest) -> None:
        self.logs.note_commit(manifest)
        if self._deadline is not None:
            self._deadline.end_save()

    def close(self) -> None:
        # A loader's workers take seconds to end if they are left to the garbage collector.
        self.objects.clear()
        self.own.clear()
        self.feeds.release()
        self._options, self._host = (
            evolve(self._options, objects=None),
            self._host._replace(objects=EMPTY),
        )
        for each in (self.scored, self.buckets, self.setup, self.rescue, self.logs):
            each.close()
        if self._ownership is not None and self.ranks.is_main:
            # The folder stays locked for as long as an abandoned background save still writes.
            self.checkpointer.background.when_idle(self._ownership.close)

    # Starting: refuse first, then load, and change the folder last.

    def resume(self, loaded: Record | None, built: Built | None, at: TrainState) -> ResumePlan:
        """A host gives what was in the checkpoint that it has `loaded`, and what was `built`."""
        ranks, checkpointer = self.ranks, self.checkpointer
        ranks.all_do(self.validation.check_savable)
        self._built = built = built or Built(self.own, self._options.handlers, ranks)
        self.effects.built = built
        provenance = self._provenance = Provenance(
            self._policy, self.own, self._config, built, ranks, self._host.overruled
        )
        self.feeds.open()
        plan = checkpointer.plan_start(
            evolve(provenance.program, first_state=at), loaded, self._check_program
        )
        self.feeds.settle()
        self._check_folder_is_shared(plan.state)
        if plan.origin is None:
            self.setup.refuse(changes_since({}, None, at, provenance.program))
        self.identity = loaded.run if loaded else str(plan.lineage.latest)
        ranks.on_main(lambda: self._prepare_logs(plan))

        self.buckets.prepare(plan.bookmarks.get("buckets", {}) if plan.state.step else {})
        with provenance.loading(plan, self.optimizers):
            checkpointer.load(
                plan, provenance.begun_anew(), streams=not provenance.has_changed("seed")
            )
        ranks.all_do(self.validation.note_start)
        note_loaded(self.objects)
        provenance.look_ahead(plan.state, self.optimizers)
        has_stages = ranks.any(any(checkpointer.elsewhere.values()))
        objects, feeds = {**self.objects, **self.own}, self.feeds.known
        self._layout = find_layout(objects, feeds, ranks, has_stages=has_stages)
        self.setup.noted += self._layout.objections(feeds)
        ranks.all_do(self.setup.refuse_noted)

        checkpointer.take_over(plan)
        expected = ranks.on_main(lambda: self._open_logs(plan))
        self.live_check = LiveCheck(expected, self._object_as_inexact)
        self.scored.names |= plan.bookmarks.get("scored", {})
        self.rescue.owed = plan.bookmarks.get("owed")
        self._resumed_step = plan.state.step if plan.origin else None
        self._connect(plan.state)
        return plan

    def has_accepted(self, name: str) -> bool:
        return self._provenance.has_changed(name)

    def _check_program(self, plan: ResumePlan) -> None:
        self._built.enter_again(self._policy, plan.state)
        options, folder = self._options, str(self.folder)
        consent = Consent(("*",)) if options.on_change == "warn" else self._consent
        place, saved = Place(folder, self._host.call, self._storage_apart()), plan.load
        lost = lost_differences(saved.objects, saved.ranks, self.own, self.ranks) if saved else {}
        check = partial(self._provenance.check, plan, consent, place, own_to_ranks=lost)
        hosts = self._built.data
        problems = self.feeds.objections(plan, self.checkpointer.read_cursors(plan))
        if plan.origin is None:  # a job that is taken over has no program to compare with
            self.setup.refuse([Change("data", each) for each in problems])
        check(data=[*hosts, *problems])
        if problems := self.feeds.seek():  # which may take long, so it waits for the rest
            check(data=[*hosts, *problems])

    def _check_folder_is_shared(self, state: TrainState) -> None:
        ranks, ownership = self.ranks, self._ownership
        if ownership and not all(ranks.on_each(lambda: ranks.is_main or ownership.is_visible())):
            text = (
                f"not all ranks see the main rank's {self.checkpointer.catalog.describe()}, so "
                "they could not resume. Give a path on a shared file system, or a storage= URL."
            )
            self.setup.refuse([Change("folder", text)] * may_save(self._policy, state))

    def _storage_apart(self) -> str | None:
        storage = self.checkpointer.catalog.storage
        return None if storage.is_at(self.root) else storage.describe("")

    def _prepare_logs(self, plan: ResumePlan) -> None:
        apart = self._storage_apart()
        details = {"ranks": self.ranks.size, "storage": apart, **self._provenance.summary()}
        self.timesheet.resume(self.root, plan)
        self.logs.prepare(str(plan.lineage.latest), plan, details | self.timesheet.note())

    def _open_logs(self, plan: ResumePlan) -> Repetition:
        changes, program = self._provenance.changes, self._provenance.program
        self._warn_of_unasked(changes, plan)
        has_changed = bool(changes) or self.feeds.have_changed
        has_changed |= not self._built.is_repeatable
        has_changed |= plan.load is not None and plan.load.ranks != self.ranks.size
        expected = repetition_of(
            self.root, plan, program, has_changed=has_changed, is_hosted=bool(self._host.payload)
        )
        self.logs.note_accepted(changes)
        self.logs.open(self.folder, plan, program)
        self.timesheet.end_loading()
        return expected

    def _warn_of_unasked(self, changes: Sequence[Change], plan: ResumePlan) -> None:
        unasked = [each for each in changes if not self._consent.allows(each.name)]
        if unasked and not plan.forked and self.ranks.is_main:
            heading = f"{self.folder} goes on from step {plan.state.step} with these changes:"
            warnings.warn(explain(unasked, heading), ResumeWarning, stacklevel=2)

    def watch_feeds(self, plan: ResumePlan, state: Callable[[], TrainState]) -> None:
        """From now on the loop may read feeds, also such as the start did not know."""

        def refuse_resume(problems: Sequence[str]) -> None:
            if plan.origin is None:
                return self.setup.refuse([Change("data", each) for each in problems])
            changes = self._provenance.check_data(problems)
            self._warn_of_unasked(changes, plan)
            self.logs.note_accepted(changes)
            self.live_check.last_step = 0
            return None

        def refuse_data(problems: Sequence[str]) -> None:
            changes = [Change("data", each) for each in problems]
            if not self._consent.allows("data"):
                way_out = accepting(changes, self._host.call)
                raise DataError(f"{'. '.join(problems)}.\nTo go on all the same:   {way_out}")
            self.logs.note_accepted(changes)

        def take_up(feed: Feed) -> None:
            self.setup.refuse(self._layout.objections([feed]))
            if feed._has_changed:
                self.live_check.last_step = 0

        def loops_state() -> TrainState | None:
            return None if self.setup.is_aside else state()

        self.feeds.watch(
            Hooks(
                loops_state,
                refuse_resume,
                refuse_data,
                take_up,
                lambda place: self.logs.note("feed", **place),
            )
        )

    def _object_as_inexact(self, text: str) -> None:
        change, options = Change("inexact", text), self._options
        if not self._consent.allows(change.name):
            if options.on_change == "error":
                raise InexactResume(
                    f"{self.folder} does not go on as it did: {text} Its checkpoints are intact.\n"
                    f"To go on all the same:   {accepting([change], self._host.call)}"
                )
            if self.ranks.is_main:
                warnings.warn(f"this resume is not exact: {text}", ResumeWarning, stacklevel=2)
        self.logs.note_accepted([change])

    def _connect(self, state: TrainState) -> None:
        ranks, checkpointer = self.ranks, self.checkpointer
        if (end := ranks.on_main(lambda: self._end)) < math.inf:
            self._deadline = Deadline(end, saves_in_background=self._options.background)
        self.sync = sync = Sync(
            state,
            ranks,
            self._layout.data,
            self._signals,
            checkpointer.background,
            self._options.sync_every,
            allows_late_metrics(declaration_of(self._policy)),
            self.logs.mailbox,
            self._deadline,
            self.feeds.gave_fillers,
        )
        self.ready, self.fetch = sync.ready, sync.fetch

    def bookmarks(self, state: TrainState) -> dict[str, Any]:
        """For a checkpoint: how far the logs have come, and what run and program this is."""
        return {
            **self.logs.bookmarks(),
            **self._provenance.bookmarks(state),
            **({"owed": self.rescue.owed} if self.rescue.owed else {}),
            **({"buckets": orders} if (orders := self.buckets.orders()) else {}),
            "spent": self.timesheet.totals(),
            "data": self.feeds.bookmarks(state),
            "scored": dict(self.scored.names),
            "lineage": dict(self.checkpointer.lineage.cuts),
            **({"run": self.identity} if self._host.payload else {}),
        }

    # What a driver calls. `ready` and `fetch` are set as the run starts.

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        self.logs.record(event, state)
        if type(event) is Measured:
            if event.step <= self.live_check.last_step:
                self.live_check.see(event)
            if self.observer is not None:
                self.observer.see_metrics(event)
            if self.divergence is not None:
                self.divergence.see(event)
        elif type(event) is not StepEnded:
            self.live_check.see(event)
            if type(event) is StageEnded:  # at a start, its successor's handler may draw
                self.checkpointer.restore_streams(finally_=True)
            self._ahead = effects
            if EnterStage not in map(type, effects):
                self.optimizers.expect(effects)

    @property
    def interruption(self) -> Interrupted | None:
        sync = self.sync
        return sync.interruption if sync.signal and self._is_urgent(sync.signal) else None

    def perform(self, effect: Effect, state: TrainState) -> None:
        if type(effect) is SetRate:
            self.optimizers.apply(effect)
        elif self.effects.alone:
            # One failing handler must not cost the others, or the dump, their turn.
            with as_warning(f"could not carry out {shown(effect):.80}"):
                self._perform(effect, state)
        else:
            self._perform(effect, state)

    def _perform(self, effect: Effect, state: TrainState) -> None:
        is_handled = type(effect) not in BUILT_IN or type(effect) is EnterStage
        if (is_handled or isinstance(effect, Restore)) and not self.effects.alone:
            self._catch_up()
        if not is_handled:
            self.effects.perform(effect, state)
        else:
            with self.rescue.handling():
                self.effects.perform(effect, state)
        if type(effect) is EnterStage:
            self.optimizers.expect(self._ahead)
            self._provenance.schedule.enter(state)
            self._provenance.look_ahead(state, self.optimizers)
        if isinstance(effect, Restore):
            with self._restoring(effect, state):
                self.checkpointer.restore(effect)

    def _catch_up(self) -> None:
        was_possible = self.rescue.is_possible
        self.rescue.touch()  # since a hook that fails is not called again
        self._host.catch_up()
        if was_possible:
            self.rescue.settle()

    def restore_best(self, monitor: str, state: TrainState) -> None:
        best = best_to_restore(state, monitor)
        with self._restoring(Restore(str(best.checkpoint), weights_only=True), state):
            manifest = self.checkpointer.restore_best(monitor, best)
            if isinstance(
                average := self.objects.get(scored_weights(manifest, monitor) or ""), Average
            ):
                average._replace_live_weights()

    @contextmanager
    def _restoring(self, effect: Restore, state: TrainState) -> Iterator[None]:
        if effect.weights_only:
            self.ranks.all_do(self.validation.check_has_weights)
        settings = self.optimizers.settings()
        self.rescue.touch()
        try:
            with self._aside():
                yield
        except CheckpointError as error:
            if len(state.stages) < 2:
                raise
            raise CheckpointError(f"{error} {_ANOTHER_STAGES}") from error
        if effect.weights_only:
            self.optimizers.after_new_weights()
        else:
            self.optimizers.put_back(settings)
        note_loaded(self.objects)
        self.rescue.settle()
        self.logs.note("restored", checkpoint=effect.checkpoint, weights_only=effect.weights_only)

    def can_restore(self, effect: Restore) -> bool:
        if self.effects.alone:
            return True  # finding out takes a collective
        with self._aside():
            return self.checkpointer.can_restore(effect)

    def evaluate(self, request: Evaluate, state: TrainState) -> Event:
        self.heed_deadline(evaluating=True)
        if self.interruption:
            return self.interruption
        if (answer := self.rescue.earlier_answer(request, state)) is not None:
            return answer
        self._catch_up()
        replicas = () if self._layout.is_pipeline else map(module_of, self.objects.values())
        modules = (each for each in replicas if each is not None)
        with (
            self._aside("evaluation"),
            self.rescue.evaluating(),
            modes_kept(self.objects.values()),
            first_ranks_buffers(nn.ModuleList(modules), self.ranks),
        ):
            result = evaluate_on_ranks(
                self.evaluators,
                request,
                self.scored,
                self.ranks,
                self._is_signalled,
                self._layout.is_pipeline,
            )
        if result is None:
            self.sync.sync()
            if self.sync.signal == DEADLINE and state.step == self._resumed_step:
                raise ConfigError(
                    f"the evaluation of step {state.step} has taken all of this start's time and "
                    "is not over, so every requeue would end here. Give the job more time, or "
                    "evaluate on less data. The run's checkpoints are intact."
                )
        return result or self.interruption

    def heed_deadline(self, *, evaluating: bool = False) -> None:
        """On every rank, at a point from which the way to the next look is long."""
        if (deadline := self._deadline) is not None and not self.interruption:
            is_near = deadline.rules_out_an_evaluation() if evaluating else deadline.is_near()
            if self.ranks.any(is_near):
                self._signals.receive(DEADLINE)
                self.sync.sync()

    def _is_signalled(self) -> bool:
        if self._deadline is not None and self._deadline.is_near():
            self._signals.receive(DEADLINE)
        return self._is_urgent(self._signals.received)

    def _is_urgent(self, signal: int | None) -> bool:
        return bool(signal) and (signal == DEADLINE or not self.defers_signals)

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        is_saved = self.rescue.saved_step == state.step and name not in state.checkpoints
        if is_saved and kind != "dump" and self.sync.signal == DEADLINE:
            return  # there may be no time for another
        if self._deadline is not None and kind == "resumable":
            self.checkpointer.background.wait()
            self._deadline.begin_save()
        if kind != "dump":
            self._catch_up()
            self._host.before_save()
        with self._aside():
            if kind == "dump":
                self.checkpointer.dump(state, name, self.objects)
            else:
                if kind == "weights":
                    self.ranks.all_do(self.validation.check_has_weights)
                self._provenance.gather()
                self.feeds.join_objects()
                self.checkpointer.save(state, name, kind, lambda: self.bookmarks(state))
        if kind == "resumable":
            self.rescue.saved_step = state.step

    def diverged(self, state: TrainState) -> Diverged | None:
        if self.effects.alone:
            return None
        found = self.ranks.on_each(lambda: self.validation.ruin(state.step))
        return next((Diverged(each) for each in found if each), None)

    def absorbs(self, error: Exception, cause: Unperformed | None, state: TrainState) -> bool:
        return not self.effects.alone and self.rescue.absorbs(error, cause, state)

    def remove(self, keep: frozenset[str]) -> None:
        self.checkpointer.remove_all_but(
            keep, lambda names: self.logs.note("removed", checkpoints=names, durable=True)
        )

    def is_cut_off(self) -> bool:
        return False

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    @contextmanager
    def _aside(self, name: str = "saving") -> Iterator[None]:
        """Work that is not training: it moves neither the random streams nor the throughput."""
        started = perf_counter()
        progress.tick()
        with self.setup.aside(), rng.shielded():
            yield
        progress.tick()
        self.logs.throughput.exclude(seconds := perf_counter() - started)
        self.timesheet.add(name, seconds)
        if self._deadline is not None:
            self._deadline.note_aside(name, seconds)


@contextmanager
def as_warning(what: str) -> Iterator[None]:
    """On the way out, a second failure must not hide the first."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{what}: {error}", stacklevel=3)
