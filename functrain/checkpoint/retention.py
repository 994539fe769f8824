"""What a commit deletes, spares and sets aside. A real run, a simulation and a replay share this.

The state names the checkpoints that it holds. After a commit, those that neither it nor the newest
resumable checkpoint holds are *released*. One that is released is deleted, unless that could lose
something.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

from attrs import Factory, define, evolve, field, frozen

from functrain.checkpoint.lineage import Lineage
from functrain.checkpoint.manifest import Damaged, Entry, Manifest
from functrain.core.checks import unused
from functrain.core.state import Kind, TrainState, step_of


@frozen
class Index:
    """The checkpoints that a run answers for. Any other in its folder is left alone.

    Args:
        kinds: Each one's kind, oldest first.
        resumable: The one that a resume would use.
        ahead: Weights that were saved after the step that the run then resumed from.
        overdue: Those that were released, and could not be deleted so far.
        sequence: The number of the last commit.
    """

    kinds: Mapping[str, Kind] = field(factory=dict)
    resumable: Manifest | None = None
    ahead: frozenset[str] = frozenset()
    overdue: tuple[str, ...] = ()
    sequence: int = 0

    def after(self, new: Manifest) -> tuple["Index", list[str]]:
        """The index once `new` is committed, and the names that this releases."""
        kinds = {name: kind for name, kind in self.kinds.items() if name != new.name}
        index = evolve(self, kinds=kinds | {new.name: new.kind}, sequence=new.sequence)
        if new.kind == "dump":
            return index, []
        resumable = new if new.kind == "resumable" else self.resumable
        ahead = frozenset(e for e in self.ahead - {new.name} if step_of(e) >= new.state.step)
        held = ({each.name, *each.state.checkpoints} for each in (new, resumable) if each)
        return evolve(index, resumable=resumable, ahead=ahead).keeping(ahead.union(*held))

    def keeping(self, names: Collection[str]) -> tuple["Index", list[str]]:
        """The index with only these and the dumps, and the names that this releases."""
        kinds = {name: kind for name, kind in self.kinds.items() if name in names or kind == "dump"}
        resumable = self.resumable if self.resumable and self.resumable.name in kinds else None
        released = [name for name in (*self.kinds, *self.overdue) if name not in kinds]
        return evolve(self, kinds=kinds, resumable=resumable, overdue=()), released


@frozen
class Release:
    """What becomes of released checkpoints. `spare` has the reason for each."""

    delete: tuple[Manifest, ...] = ()
    spare: Mapping[str, str] = field(factory=dict)
    leftovers: tuple[str, ...] = ()


@frozen
class CommitPlan:
    """Whatever has the new name, the commit `replaces`, or has a reason to `set_aside`."""

    index: Index
    released: tuple[str, ...]
    release: Release
    replaces: Manifest | None = None
    set_aside: str | None = None


def plan_commit(
    index: Index, new: Manifest, found: Mapping[str, Entry], lineage: Lineage
) -> CommitPlan:
    """`found` has what is under the new name, and under those that `index.after` releases.

    Any of the latter that it lacks could not be read, and waits for the next commit.
    """
    after, released = index.after(new)
    heirs = [each for each in (new, after.resumable) if each]
    known = {name: found[name] for name in released if name in found}
    after = evolve(after, overdue=tuple(name for name in released if name not in found))
    plan = CommitPlan(after, tuple(released), plan_release(known, heirs, lineage))
    if new.name not in found:
        return plan
    if new.name not in index.kinds or not isinstance(old := found[new.name], Manifest):
        return evolve(plan, set_aside="the run did not put it there")
    reason = _reason_to_keep(new.name, old, [new], lineage)
    return evolve(plan, set_aside=reason) if reason else evolve(plan, replaces=old)


def plan_release(found: Mapping[str, Entry], heirs: list[Manifest], lineage: Lineage) -> Release:
    """`heirs` take their place, the newest first. With none, the user asked for them to go."""
    delete, spare = [], {}
    for name, old in found.items():
        if isinstance(old, Damaged):
            spare[name] = old.problem
        elif old and (reason := _reason_to_keep(name, old, heirs, lineage)):
            spare[name] = reason
        elif old:
            delete.append(old)
    return Release(tuple(delete), spare, tuple(name for name in found if found[name] is None))


def _reason_to_keep(
    name: str, old: Manifest, heirs: list[Manifest], lineage: Lineage
) -> str | None:
    if old.name != name or not lineage.saved(old.bookmarks):
        return "this run did not save it"
    if not heirs:
        return None
    dropped = set(old.objects).difference(*(each.objects for each in heirs))
    # A feed's position is outdated by any later step.
    if lacking := sorted(each for each in dropped if not old.objects[each].get("cursor")):
        return f"it has {lacking}, which the run no longer saves"
    for monitor, score in old.state.best.items():
        now, sign = heirs[0].state.best_saved(monitor), 1 if score.mode == "max" else -1
        if score.checkpoint == name and (now is None or sign * now.value < sign * score.value):
            return f"no other checkpoint has as good a {monitor} as its {score.value:.6g}"
    return None


def free_name(name: str, state: TrainState, taken: Callable[[], Iterable[str]]) -> str:
    """A run interrupted twice at one step must not overwrite what it would resume from."""
    return name if state.healthy or name in state.checkpoints else unused(name, taken())


_ONLY_RUN, _ITS_MARK = Lineage({"": None}), {"journal": {"segment": "", "events": 0}}


@define
class Disk:
    """A run's folder in memory, for a simulation or a replay. `manifests` come oldest first."""

    index: Index = Factory(Index)
    manifests: dict[str, Manifest] = Factory(dict)

    @classmethod
    def holding(cls, state: TrainState, kind: Kind) -> "Disk":
        """With the checkpoints that `state` holds, of which no more is known."""
        names = sorted(state.checkpoints)
        found = {name: Manifest(name, kind, state, _ITS_MARK) for name in names}
        resumable = found[names[-1]] if names and kind == "resumable" else None
        return cls(Index(dict.fromkeys(names, kind), resumable), found)

    def restarted(self) -> "Disk":
        index, names = self.index, list(self.index.kinds)
        later = names[names.index(index.resumable.name) + 1 :] if index.resumable else []
        return Disk(evolve(index, ahead=index.ahead.union(later)), dict(self.manifests))

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        new = Manifest(free_name(name, state, self.manifests.keys), kind, state, _ITS_MARK)
        plan = plan_commit(self.index, new, self.manifests, _ONLY_RUN)
        for old in (new, *plan.release.delete):
            self.manifests.pop(old.name, None)
        self.index, self.manifests[new.name] = plan.index, new

    def keep_only(self, names: Collection[str]) -> None:
        self.index, released = self.index.keeping(names)
        for name in released:
            del self.manifests[name]
