"""What is known of a run's folder, and which of its checkpoints are the run's own."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain, takewhile
from typing import Any

from attrs import evolve, field, frozen

from functrain.checkpoint.lineage import Bookmarks, Lineage
from functrain.checkpoint.manifest import Damaged, Entry, Manifest
from functrain.core.events import Forked
from functrain.core.serialize import from_plain
from functrain.core.state import TrainState, step_of
from functrain.errors import StateError
from functrain.journal.parent import Parent

NAME = re.compile(
    r"step-\d{8,}(-(interrupted|failed|diverged|timed|after-hooks))?(-rank-\d+)?(-\d+)?"
)
_DUMP = re.compile(r"step-\d+-(failed|diverged)")


@frozen
class Tail:
    """What the end of a journal says.

    Args:
        has_begun: Whether there is a journal.
        latest: The last checkpoint that the run saved or resumed from.
        resumable: The last of those that can be resumed from.
        final: The state that the run ended in, unless it is alive or was killed.
        has_finished: Whether that end was a normal one.
        removing: If `remove_checkpoints` has acted, what it may have yet to delete.
    """

    has_begun: bool = False
    latest: str | None = None
    resumable: str | None = None
    final: TrainState | None = None
    has_finished: bool = False
    removing: tuple[str, ...] | None = None

    @classmethod
    def of(cls, notes: Iterable[Mapping[str, Any]]) -> "Tail":
        """`notes` come newest first, and no more are taken than are needed."""
        tail, is_at_the_end, has_closed = cls(), True, False
        for note in notes:
            kind = note["record"]
            if not tail.has_begun:
                tail = cls(has_begun=True)
                with suppress(StateError):
                    if kind == "end":
                        final = from_plain(note["state"])
                        is_normal = note["finished"] and final.healthy
                        tail = evolve(tail, final=final, has_finished=is_normal)
            has_closed |= kind == "end" and note["finished"]
            if is_at_the_end and kind == "removed":
                names = None if has_closed else note.get("checkpoints")
                tail = evolve(tail, removing=tuple(names) if isinstance(names, list) else ())
            is_at_the_end &= kind in ("end", "mark")
            is_saved = kind == "saved" and note["kind"] != "dump"
            name = note["checkpoint"] if is_saved else note.get("resumed_from")
            if isinstance(name, str) and NAME.fullmatch(name):
                tail = evolve(tail, latest=tail.latest or name)
                if kind == "start" or note.get("kind") == "resumable":
                    return evolve(tail, resumable=name)
        return tail


@frozen(slots=False)
class Facts:
    """A manifest has the whole state, so `checkpoints` reads only those that are asked for.

    Args:
        checkpoints: What each folder with a checkpoint's name has. A manifest's `releases` are
            left only if their deletion may not be complete.
        recorded: The lineage, as the storage has it.
        tail: What the journal says.
        parent: What the run was forked from.
        damage: What verifying has found so far, by checkpoint.
        where: The place of the checkpoints, and `folder` that of the journal, for messages.
        elsewhere: Where the run kept its checkpoints, if that was another place.
        is_foreign: Whether the storage has another run than the folder.
    """

    checkpoints: Mapping[str, Entry] = field(factory=dict)
    recorded: Lineage = field(factory=Lineage)
    tail: Tail = Tail()
    parent: Parent | None = None
    damage: Mapping[str, str] = field(factory=dict)
    where: str = "checkpoints"
    folder: str = "the run's folder"
    elsewhere: str | None = None
    is_foreign: bool = False

    def with_damage(self, name: str, problem: str) -> "Facts":
        return evolve(self, damage={**self.damage, name: problem})

    def manifest(self, name: str) -> Manifest | None:
        """None also for a copy under another name."""
        found = self.checkpoints.get(name)
        return found if isinstance(found, Manifest) and found.name == name else None

    @cached_property
    def _names_at(self) -> dict[int, list[str]]:
        names = defaultdict(list)
        for name in sorted(self.checkpoints, key=step_of, reverse=True):
            names[step_of(name)].append(name)
        return dict(names)

    def at(self, step: int) -> list[Manifest]:
        """The checkpoints of any run at this step, newest first, without dumps."""
        found = filter(None, map(self.manifest, self._names_at.get(step, ())))
        return sorted((e for e in found if e.kind != "dump"), key=lambda each: -each.sequence)

    def everyones(self, since: int = 0) -> Iterator[Manifest]:
        """Newest first, back to this step."""
        steps = takewhile(lambda step: step >= since, self._names_at)
        return chain.from_iterable(map(self.at, steps))

    def own(self) -> Iterator[Manifest]:
        """Those that the run descends from, newest first."""
        lineage = self.lineage
        return (each for each in self.everyones() if lineage.leads_through(each.bookmarks))

    def unreadable(self, since: int = 0) -> dict[str, str]:
        """What ails the manifests that cannot be read, back to this step, but for dumps'."""
        names = (each for each in self.checkpoints if step_of(each) >= since)
        found = {name: self.checkpoints[name] for name in names if not _DUMP.match(name)}
        return {name: each.problem for name, each in found.items() if isinstance(each, Damaged)}

    @cached_property
    def lineage(self) -> Lineage:
        """The run may have gone on elsewhere, or have been copied here without its journal."""
        others: list[Manifest] = []
        newest: Manifest | None = None
        for each in self.everyones():
            if not self.recorded.leads_through(each.bookmarks):
                others.append(each)
            elif newest is None or each.kind == "resumable":
                newest = each
            if each.kind == "resumable" and (newest is each or not self.recorded.cuts):
                break
        others.sort(key=lambda each: each.kind != "resumable")
        heirs = [each for each in others if self._is_heir(each, newest)]
        # Strangers are adopted only where the run has never had a checkpoint of its own.
        if newest is None and not (self.recorded.cuts and self.tail.latest):
            heirs += others
        return self.recorded.through(heirs[0].bookmarks) if heirs else self.recorded

    def _is_heir(self, manifest: Manifest, newest: Manifest | None) -> bool:
        past = Lineage.of(manifest.bookmarks)
        if newest is None:
            return not self.recorded.cuts.keys().isdisjoint(past.cuts)
        return manifest.kind == "resumable" and past.leads_through(newest.bookmarks)

    def forked(self, bookmarks: Bookmarks, state: TrainState) -> Forked | None:
        """The event that a fork begins with, if that checkpoint is its parent's."""
        if self.parent is None or self.parent.mark in bookmarks.get("lineage", ()):
            return None
        absent = sorted(state.checkpoints.difference(self.checkpoints))
        lacks = self.parent.lacks
        return Forked(absent if lacks is None else [each for each in absent if each in lacks])
