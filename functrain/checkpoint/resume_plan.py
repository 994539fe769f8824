"""How a start is decided, for a runner or a host. It is all pure.

`plan_resume` says where the run goes on from:

1. Refuse a storage that is another run's, and a run whose checkpoints were removed at its end.
2. Choose the newest resumable checkpoint that the run descends from, and that is not known to be
   damaged. A host has chosen already, so its choice is checked.
3. With none, start at step 0, unless that would repeat or hide a run that has been here.
4. Refuse to train a finished run again.
5. Say what becomes of every other checkpoint.

The caller verifies the choice. If it finds damage, it adds that to the facts and plans again. Then
`check_program` refuses a program that has changed, unless that is accepted or this is a fork's
first start. Only then does the caller load, and only after that does it change the folder.
"""

import json
from collections.abc import Collection, Mapping
from typing import NamedTuple

from attrs import evolve, field, frozen

from functrain.checkpoint.facts import Facts
from functrain.checkpoint.lineage import Bookmarks, Lineage
from functrain.checkpoint.manifest import Damaged, Manifest
from functrain.checkpoint.program import Change, Consent, Program, accepting, changes_since, explain
from functrain.checkpoint.record import Record
from functrain.checkpoint.retention import Index, Release, plan_release
from functrain.core.events import Forked, RunStarted
from functrain.core.reducer import reduce
from functrain.core.state import Kind, TrainState, step_of
from functrain.errors import CheckpointError, DamagedCheckpointError, ProgramChanged, RunFolderError

_START_AFRESH = "To train anew, pass fresh=True or choose another folder."
_MOST_SHOWN = 5


@frozen
class Host:
    """A host has `loaded` a checkpoint with this record, or none. `advice` says how it resumes."""

    loaded: Record | None
    advice: str


class Place(NamedTuple):
    """For a message: the run's `folder`, the `call` that runs it, and any other `storage`."""

    folder: str
    call: str = "Runner"
    storage: str | None = None


@frozen
class ResumePlan:
    """All that a start does with what it has found.

    Args:
        load: The checkpoint whose objects are loaded, if any.
        origin: Where the run goes on from: that, or a host's own checkpoint.
        adopted: The state to begin in if there is none, for objects that were loaded by hand.
        forked: The event to begin with, if the origin is the parent's.
        lineage: The run's, once this start has saved.
        index: The checkpoints that it answers for.
        set_aside: Those to move out of the way, each with the reason.
        unfinished: The deletions that a kill cut short, by the commit that they followed.
        notes: What to tell the user.
        refusal: Why the run cannot start, once `unfinished` is done. Other refusals are raised.
    """

    load: Manifest | None = None
    origin: Manifest | Record | None = None
    adopted: TrainState = field(factory=TrainState)
    forked: Forked | None = None
    lineage: Lineage = field(factory=Lineage)
    index: Index = field(factory=Index)
    set_aside: Mapping[str, str] = field(factory=dict)
    unfinished: Mapping[str, Release] = field(factory=dict)
    notes: tuple[str, ...] = ()
    refusal: str | None = None

    @property
    def name(self) -> str | None:
        if isinstance(self.origin, Record):
            return self.origin.checkpoint or f"a checkpoint at step {self.origin.state.step}"
        return self.origin.name if self.origin else None

    @property
    def state(self) -> TrainState:
        return self.origin.state if self.origin else self.adopted

    @property
    def bookmarks(self) -> Bookmarks:
        return self.origin.bookmarks if self.origin else {}

    @property
    def missing(self) -> list[str]:
        """The checkpoints that the state holds and the storage lacks."""
        return sorted(self.state.checkpoints.difference(self.index.kinds))


def plan_resume(
    facts: Facts, program: Program, segment: str, host: Host | None = None
) -> ResumePlan:
    """`segment` names this start."""
    if facts.is_foreign:
        raise RunFolderError(
            f"{facts.where} belongs to another run than the journal in {facts.folder}. Nothing was "
            "changed. Give this run's storage, or go on with that run in an empty folder."
        )
    origin: Manifest | Record | None
    if host and host.loaded:
        load = _as_loaded(facts, host.loaded, host.advice, program.objects)
        origin, notes = load or host.loaded, []
    elif facts.tail.removing is not None:
        return _finish_removing(facts, facts.tail.removing)
    else:
        origin = load = newest_sound(facts, program.objects)
        notes = [] if load else _start_over(facts, program.first_state.step)
        if load and host:
            raise RunFolderError(
                f"{facts.where} has a run at step {load.state.step}, and training is starting "
                f"from the beginning. {host.advice} {_START_AFRESH}"
            )
    plan = ResumePlan(load, origin, program.first_state)
    if origin:
        plan = evolve(plan, forked=facts.forked(origin.bookmarks, origin.state))
        notes += _check_not_finished(facts, plan, program)
    plan = evolve(plan, lineage=facts.lineage.through(plan.bookmarks, segment), notes=tuple(notes))
    return _sort_the_rest(facts, plan)


def newest_sound(facts: Facts, objects: Collection[str]) -> Manifest | None:
    sound = (e for e in facts.own() if e.kind == "resumable" and e.name not in facts.damage)
    if (newest := next(sound, None)) is None:
        return None
    # A script with fewer objects may have saved again at this step.
    rivals = (
        each
        for each in facts.at(newest.state.step)
        if each.kind == "resumable" and each.name not in facts.damage
        if facts.lineage.leads_through(each.bookmarks)
    )
    return max(rivals, key=lambda each: len(each.objects.keys() & objects))


def _as_loaded(
    facts: Facts, record: Record, advice: str, objects: Collection[str]
) -> Manifest | None:
    """The checkpoint that a host has loaded, if it is here."""
    # A host's records do not tell a fork from its parent, or from its siblings, by name.
    parent = facts.parent
    if parent and facts.forked(record.bookmarks, record.state) and record.state.step > parent.step:
        raise RunFolderError(
            f"{facts.folder} is a fork at step {parent.step}, and the checkpoint that was loaded "
            f"is another run's, of step {record.state.step}. Nothing was changed. {advice}"
        )
    name = record.checkpoint or ""
    if record.kind != "resumable":
        raise CheckpointError(
            f"{name} has weights only, so training cannot go on from it. {advice}"
        )
    if (newest := next(facts.own(), None)) and newest.bookmarks.get("run") != record.run:
        raise RunFolderError(
            f"{facts.where} belongs to another run than the checkpoint that was loaded. Nothing "
            "was changed. Give that run's folder, or an empty one."
        )
    found = facts.checkpoints.get(name)
    if isinstance(found, Damaged) or name in facts.damage:
        raise DamagedCheckpointError(facts.damage.get(name) or facts.unreadable()[name])
    # A name is used again after a resume from an earlier checkpoint, and a position never is.
    if found and found.bookmarks.get("journal") == record.bookmarks.get("journal"):
        return found
    if lacking := sorted(name for name in objects if not name.startswith("functrain.")):
        raise CheckpointError(
            f"the checkpoint that was loaded lacks {lacking}, which only those in {facts.where} "
            f"have. {advice}"
        )
    return None


def _finish_removing(facts: Facts, names: Collection[str]) -> ResumePlan:
    left = {name: facts.checkpoints[name] for name in names if name in facts.checkpoints}
    return ResumePlan(
        unfinished={"": plan_release(left, [], facts.lineage)} if names else {},
        refusal=(
            f"the run in {facts.folder} is complete, and remove_checkpoints deleted what it would "
            f"resume from. {_START_AFRESH}"
        ),
    )


def _start_over(facts: Facts, step: int) -> list[str]:
    tail = facts.tail
    if damaged := {**facts.unreadable(), **facts.damage}:
        raise DamagedCheckpointError(
            f"no checkpoint in {facts.where} is fit to resume from: {'; '.join(damaged.values())}. "
            f"Nothing was changed. Restore the files from a copy. {_START_AFRESH}"
        )
    if tail.resumable:
        advice = ""
        if facts.elsewhere is not None:
            advice = f", or pass storage={facts.elsewhere or None!r} as the run did"
            advice += ". A fork needs the same storage= as its runner" * bool(facts.parent)
        raise RunFolderError(
            f"the journal in {facts.folder} records checkpoints, and {facts.where} has none of "
            f"them to resume from. Put them back{advice}. {_START_AFRESH}"
        )
    if tail.latest and tail.has_finished:
        raise RunFolderError(
            f"the run in {facts.folder} is complete, and kept weights only, so it cannot go on. "
            f"keep_latest makes a run resumable. {_START_AFRESH}"
        )
    if tail.has_begun and not (tail.final and tail.final.step == step):
        return [
            f"the run in {facts.folder} has no checkpoint to resume from, so it starts at step "
            f"{step}"
        ]
    return []


def _check_not_finished(facts: Facts, plan: ResumePlan, program: Program) -> list[str]:
    """Without `keep_latest`, a finished run's newest checkpoint may be from long before its end."""
    final, name = facts.tail.final, plan.name
    if not (final and facts.tail.has_finished) or final.step <= plan.state.step:
        return []
    if facts.tail.resumable != name:
        return []  # a later checkpoint was damaged, and repeating those steps is the repair
    ended = f"the run in {facts.folder} ended at step {final.step}, but can resume only from {name}"
    if reduce(program.policy, final, RunStarted())[0].stopped:
        raise RunFolderError(
            f"{ended}, so it would train again. keep_latest saves a run's end. Use load_weights "
            f"for its results. {_START_AFRESH}"
        )
    return [ended]


def check_program(
    plan: ResumePlan, program: Program, consent: Consent, place: Place
) -> list[Change]:
    """How the program differs from the one that saved, if all of that is accepted.

    It follows `plan_resume`, since the stages' handlers must first have shaped the objects.
    """
    if plan.origin is None:
        return []
    layouts = plan.load.objects if plan.load else None
    saved = [name for name, each in (layouts or {}).items() if not each.get("cursor")]
    changes = changes_since(plan.bookmarks, None if layouts is None else saved, plan.state, program)
    refused = [each for each in changes if not (plan.forked or consent.allows(each.name))]
    if refused:
        folder, call, storage = place
        heading = f"{folder} was trained to step {plan.state.step} by a program that differs"
        pair = json.dumps([storage or folder, f"{folder}-2"], ensure_ascii=False)[1:-1]
        raise ProgramChanged(
            f"{explain(refused, f'{heading} from this one:')}\n"
            f"To start a new run:      {call}(..., fresh=True), or another folder\n"
            f"To branch from here:     ft.fork({pair})\n"
            f"To go on with changes:   {accepting(refused, call)}"
        )
    return changes


def nothing_to_train(folder: object, plan: ResumePlan, state: TrainState, call: str) -> str:
    """functrain cannot see that a user's code has changed, so it says that it has not run it."""
    when = f" on {plan.load.time}" if plan.load and plan.load.time else ""
    return (
        f"The run in {folder} finished{when}, at step {state.step}, so nothing was trained. To "
        f"begin anew: {call}(..., fresh=True), or another folder."
    )


def _sort_the_rest(facts: Facts, plan: ResumePlan) -> ResumePlan:
    state, lineage, notes = plan.state, plan.lineage, list(plan.notes)
    later = [
        each
        for each in facts.everyones(state.step)
        if lineage.saved(each.bookmarks) and not lineage.leads_through(each.bookmarks)
    ]
    last = facts.tail.resumable
    is_rewound = last is not None and step_of(last) > state.step
    if last and is_rewound and facts.checkpoints.get(last) is None:
        notes.append(
            f"the journal in {facts.folder} records {last}, of step {step_of(last)}, and "
            f"{facts.where} no longer has it. The run goes back to step {state.step}."
        )
    set_aside = {**facts.unreadable(state.step), **facts.damage}
    # A crash leaves only weights after the newest resumable checkpoint, and the repeated steps
    # replace those. If the run goes back further, it may never reach again what it had.
    if not plan.origin or is_rewound or any(each.kind == "resumable" for each in later):
        why = f"resuming from step {state.step}: moved a later checkpoint"
        why = why if plan.origin else "these are the weights of an earlier attempt"
        set_aside, later = {each.name: why for each in later} | set_aside, []

    recent: list[Manifest] = []  # more than one only if a host has loaded a checkpoint of its own
    for each in facts.everyones():
        if lineage.leads_through(each.bookmarks) and each.name not in set_aside:
            recent.insert(0, each)
            if each.kind == "resumable":
                break
    resumable = recent[0] if recent and recent[0].kind == "resumable" else None
    held = state.checkpoints.union(*(each.state.checkpoints for each in recent[:1]))
    recent += reversed(later)
    # Only a dump's kind matters here, so those that are held need not be read.
    kinds: dict[str, Kind] = {e: "weights" for e in sorted(held) if e in facts.checkpoints}
    kinds |= {each.name: each.kind for each in recent}
    kinds = {name: kind for name, kind in kinds.items() if name not in set_aside}
    sequence = max((each.sequence for each in recent), default=0)
    index = Index(kinds, resumable, frozenset(each.name for each in later), (), sequence)

    others = {e: facts.checkpoints[e] for e in facts.checkpoints if e not in kinds}
    unfinished = {}
    for each in filter(lambda each: each.releases, recent):
        left = {name: others.pop(name) for name in each.releases if name in others}
        left = {name: found for name, found in left.items() if name not in set_aside}
        unfinished[each.name] = plan_release(left, [each, *filter(None, [resumable])], lineage)
    set_aside |= {name: e.problem for name, e in others.items() if isinstance(e, Damaged)}
    strays = [
        name
        for name, each in others.items()
        if isinstance(each, Manifest) and each.kind != "dump" and name not in set_aside
    ]
    if strays:
        more = f" and {len(strays) - _MOST_SHOWN} more" if len(strays) > _MOST_SHOWN else ""
        notes.append(
            f"{facts.where} has {', '.join(strays[:_MOST_SHOWN])}{more}, which this run did not "
            "save or no longer holds. It neither resumes from nor deletes such a checkpoint. To go "
            "on from one, copy it into the checkpoints/ of an empty folder."
        )
    return evolve(plan, index=index, set_aside=set_aside, unfinished=unfinished, notes=tuple(notes))
