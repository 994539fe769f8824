"""Which checkpoints exist, and which go. A real store, a simulation and a replay all keep this."""

import itertools
from collections.abc import Callable, Collection, Iterable

from attrs import define, field

from functrain.core.effects import Restore
from functrain.core.state import Kind, TrainState, step_of
from functrain.errors import CheckpointError


@define
class Disk:
    """`kinds` has the checkpoints, oldest first. `resumable` is the one that a resume would use.

    `ahead` are weights that were saved after the step that the run then resumed from.
    """

    kinds: dict[str, Kind] = field(factory=dict)
    resumable: tuple[str, TrainState] | None = None
    ahead: frozenset[str] = frozenset()

    def copy(self) -> "Disk":
        return Disk(dict(self.kinds), self.resumable, self.ahead)

    def restarted(self) -> "Disk":
        names = list(self.kinds)
        later = names[names.index(self.resumable[0]) + 1 :] if self.resumable else []
        return Disk(dict(self.kinds), self.resumable, self.ahead.union(later))

    def commit(self, name: str, kind: Kind, state: TrainState) -> list[str]:
        """Add a checkpoint, and drop and return those to delete.

        The newest and the newest resumable one stay, with all that their states hold. So do those
        ahead, until the run has passed them.
        """
        self.kinds.pop(name, None)
        self.kinds[name] = kind
        if kind == "dump":
            return []
        if kind == "resumable":
            self.resumable = name, state
        self.ahead = frozenset(each for each in self.ahead - {name} if step_of(each) >= state.step)
        keepers = filter(None, [(name, state), self.resumable])
        kept = (held for own, each in keepers for held in (own, *each.checkpoints))
        return self.keep_only(self.ahead.union(kept))

    def keep_only(self, keep: Collection[str]) -> list[str]:
        """Drop and return all but these and the dumps."""
        gone = [name for name, kind in self.kinds.items() if name not in keep and kind != "dump"]
        for name in gone:
            del self.kinds[name]
        if self.resumable and self.resumable[0] in gone:
            self.resumable = None
        return gone

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        """All that a save does, where there are no files."""
        self.commit(free_name(name, state, self.kinds.keys), kind, state)


def free_name(name: str, state: TrainState, taken: Callable[[], Iterable[str]]) -> str:
    """A run interrupted twice at one step must not overwrite what it would resume from."""
    return name if state.healthy or name in state.checkpoints else unused(name, taken())


def unused(name: str, taken: Iterable[str]) -> str:
    """`name`, with a number after it if that is needed to make it new."""
    existing = set(taken)
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in existing)


def check_restorable(effect: Restore, kind: Kind, where: str) -> None:
    if kind == "weights" and not effect.weights_only:
        raise CheckpointError(
            f"{where} has weights only, so the optimizer cannot be rolled back to it. "
            "Use Restore(..., weights_only=True)."
        )
