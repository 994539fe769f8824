"""Where a run's time has gone. Notes have the totals so far under "spent"."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from attrs import evolve, fields_dict, frozen

from functrain.journal.reader import Backwards


@frozen
class Times(Mapping[str, float]):
    """Seconds, as attributes or by name. They add up to the time since the run first started.

    Args:
        data: Waiting for a `Feed`.
        steps: The rest of the loop.
        evaluation: The evaluations that policies asked for.
        saving: What saves and rollbacks took from the loop.
        repeated: Work that a crash undid.
        down: Between one start's end and the next one's first step.
    """

    data: float = 0.0
    steps: float = 0.0
    evaluation: float = 0.0
    saving: float = 0.0
    repeated: float = 0.0
    down: float = 0.0

    def __getitem__(self, name: str) -> float:
        seconds: float = {key: getattr(self, key) for key in self}[name]
        return seconds

    def __iter__(self) -> Iterator[str]:
        return iter(fields_dict(Times))

    def __len__(self) -> int:
        return len(fields_dict(Times))


def parsed(spent: Any) -> Times | None:
    with suppress(KeyError, TypeError, ValueError):
        return Times(**{name: float(spent[name]) for name in fields_dict(Times)})
    return None


def time_of(journal: Backwards) -> Times | None:
    return last_known(journal)[0]


def last_known(journal: Backwards) -> tuple[Times | None, float]:
    """The totals at the journal's end, and the Unix time of that."""
    note, later = journal.time_spent()
    if (times := parsed(note.get("spent"))) is None or type(then := note.get("at")) is not float:
        return None, 0.0
    return evolve(times, steps=times.steps + later), then + later


def after_restart(saved: Times, last: Times, down: float) -> Times:
    """The run had come to `last`, and goes on from a checkpoint that was `saved` before that."""
    kept = {name: min(saved[name], last[name]) for name in ("data", "steps", "evaluation")}
    undone = sum(last[name] - seconds for name, seconds in kept.items())
    return evolve(last, **kept, repeated=last.repeated + undone, down=last.down + max(down, 0))
