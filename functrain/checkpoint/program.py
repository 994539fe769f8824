"""What a checkpoint records of the program that made it, and how today's differs from that."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from attrs import field, frozen

from functrain.core.config import config_changes
from functrain.core.description import Description, describe
from functrain.core.reducer import Policy, chain
from functrain.core.values import EMPTY

_MOST_SHOWN = 8


@frozen
class Program:
    """`objects` are the names of those that it saves."""

    policy: Policy = field(factory=chain)
    objects: Collection[str] = ()
    config: Mapping[str, Any] = EMPTY
    on_change: str = "warn"

    @cached_property
    def described(self) -> list[Description]:
        return describe(self.policy)

    def recorded(self) -> dict[str, Any]:
        """For a checkpoint's bookmarks, and the journal's start note."""
        return {"config": self.config, "policy": self.described}


class Change(NamedTuple):
    name: str
    then: Any
    now: Any


def changes_since(then: Mapping[str, Any], program: Program) -> tuple[Change, ...]:
    """`then` is what `Program.recorded` gave."""
    old = then.get("config")
    if not old or not program.config or not isinstance(old, Mapping):
        return ()  # a script that gives no config makes no claim
    return tuple(Change(key, *pair) for key, pair in config_changes(old, program.config).items())


def explain(changes: Sequence[Change], folder: str, step: int) -> str:
    shown = [f"{name!r} was {then!r:.80} and is {now!r:.80}" for name, then, now in changes]
    more = f", and {len(shown) - _MOST_SHOWN} more" if len(shown) > _MOST_SHOWN else ""
    return (
        f"the run in {folder} was saved with another config: {'; '.join(shown[:_MOST_SHOWN])}"
        f"{more}. It resumes from step {step}, so what it has done so far was done with the old "
        "one. For a new run, pass fresh=True or choose another folder."
    )
