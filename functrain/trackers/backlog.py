"""Which of a run's logs a service is still to be sent, so that it has each point once. It is pure.

    a   1 2 3 ┃ 4 5 6 7     saved at 3, and killed. The service has had up to 5: {"a": 5}
    b         ┃ 4 5 6 7 8

A crash *undoes* what was logged after the step that the run goes back to. The service never gets
a's 6 and 7. It takes nothing back, so it gets b's 4 and 5 only where their values differ.

A `Position` says how many of each segment's logs the service has had. It also has all that earlier
segments logged and kept, so those are listed only while they have points that may be repeated.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from functrain.journal.logs import Entry, Start

#: None stands for all of a segment. It anchors a position whose own segment is on a lost machine.
Position = Mapping[str, int | None]


def is_timing(name: str) -> bool:
    """A repeated step gives it another value, which is no news."""
    return name.startswith("throughput/")


class Backlog:
    """`offset` is where in the journal to begin. Give each entry from there on to `take`.

    `newest_first` are the journal's starts and entries, each with its offset, and no more of them
    are read than are needed. `is_same` compares two values.
    """

    def __init__(
        self,
        newest_first: Iterable[tuple[int, Start | Entry]],
        position: Position,
        is_same: Callable[[Any, Any], bool],
    ) -> None:
        self.position, self.offset, self._is_same = position, 0, is_same
        self._counts = dict(position)
        self._parents: dict[str | None, str | None] = {}
        # By segment, the last step that was not undone, and the last that may be repeated.
        self._kept_until: dict[str, float] = {}
        self._repeatable_until: dict[str, int] = {}
        self._repeatable: dict[tuple[str, int], Any] = {}
        self._look_back(newest_first)

    def _look_back(self, newest_first: Iterable[tuple[int, Start | Entry]]) -> None:
        until, heir, is_found = math.inf, None, False
        listed = {segment for segment, count in self.position.items() if count is not None}
        for offset, each in newest_first:
            is_listed = each.segment in self.position
            if not is_found:
                self.offset = offset
            if isinstance(each, Start):
                self._parents[each.segment] = each.parent
                # A start that no later one descends from has undone nothing.
                if heir is None or each.segment in (heir.parent, None):
                    until, heir = each.step, each
                is_found |= is_listed
                listed.discard(str(each.segment))
            elif is_listed and self._has_had(each):
                is_found = True
                self._kept_until[each.segment] = until
                if each.run_step >= until and each.segment in listed:
                    self._remember(each, self._repeatable.setdefault)
                else:
                    listed.discard(each.segment)
            else:
                # Before the position, whatever the service has not had was undone.
                self._kept_until[each.segment] = until
            if is_found and not listed:
                return

    def _has_had(self, entry: Entry) -> bool:
        count = self._counts.get(entry.segment, 0)
        return count is None or entry.number < count

    def _remember(self, entry: Entry, put: Callable[[Any, Any], object]) -> None:
        last = self._repeatable_until.get(entry.segment, 0)
        self._repeatable_until[entry.segment] = max(last, entry.run_step)
        for name, value in entry.values.items():
            put((name, entry.step), value)

    def take(self, entry: Entry) -> dict[str, Any]:
        """The values to send. Once the service has them, it is at `position`."""
        until = self._kept_until.get(entry.segment, math.inf)
        if self._has_had(entry) or entry.run_step > until:
            return {}
        values = {n: v for n, v in entry.values.items() if not self._is_repeat(n, entry.step, v)}
        if values:
            if entry.run_step == until:  # a loop that logs before its step does so again
                self._remember(entry, self._repeatable.__setitem__)
            self._advance(entry)
        return values

    def _is_repeat(self, name: str, step: int, value: Any) -> bool:
        """Another value is sent, so that the service never has only a point that was undone."""
        if (name, step) not in self._repeatable:
            return False
        if is_timing(name) or self._is_same(self._repeatable[name, step], value):
            return True
        del self._repeatable[name, step]
        return False

    def _advance(self, entry: Entry) -> None:
        old, segment = self.position, entry.segment
        if parent := self._parents.get(segment):
            anchors = [parent]
        else:
            anchors = [each for each in old if each != segment]
        repeatable = (s for s, last in self._repeatable_until.items() if last >= entry.run_step)
        counts = {each: old[each] for each in repeatable if each in old and each != segment}
        self.position = {**dict.fromkeys(anchors), **counts, segment: entry.number + 1}
