"""A holder's rate and hyperparameters: what schedules set, and what each member makes of that."""

from collections.abc import Mapping, Sequence
from typing import Any

from functrain.core import checks
from functrain.errors import CheckpointError, ConfigError
from functrain.functional.hyper import RATE_BOUNDS, check_mapping
from functrain.functional.optim.pairs import Setting, check_known

# No module has such a key, so it can stand beside the weights.
MEMBERS = ".members"


class _Unset(float):
    """Stands in until a schedule sets it, as the runner sets only what is a number."""


class _PartRate(float):
    """A part's rate as it was given. It keeps its ratio to "lr", until a schedule sets it."""


class Settings:
    """`groups` are for the runner, and stay as they were built however the stack changes.

    Each member follows one of them, times factors of its own. `known` are the optimizer's
    settings, or None if the step does not tell. `members` is as from `members_of`.
    """

    def __init__(
        self, lr: Any, hyper: Any, known: Mapping[str, Setting] | None, members: tuple[int, ...]
    ) -> None:
        check_mapping(hyper)
        check_known(hyper, hyper.keys() - {"lr"} if known is None else known)
        self._bounds = {key: each.bounds for key, each in (known or {}).items()}
        self._bounds["lr"] = RATE_BOUNDS
        given = {"lr": lr, **hyper} if lr is not None else dict(hyper)
        lists = {key: each for key, each in given.items() if isinstance(each, list | tuple)}
        for key, values in lists.items():
            if (len(values),) != members:
                raise ConfigError(f"a list needs a stack of as many members, got {key}={values}")
        unset = {key: _Unset(each.default) for key, each in (known or {}).items()}
        self.groups: list[dict[str, float]] = [
            {"lr": _Unset(), **unset}
            | {
                key: self._given(key, lists[key][i] if key in lists else given[key])
                for key in given
            }
            for i in range(members[0] if lists else 1)
        ]
        self._built = {key: self._column(key) for key in self.groups[0]}
        if any(map(_is_part_rate, hyper)) and not all(self._built["lr"]):
            raise ConfigError("a part's rate keeps its ratio to lr, so give an lr above 0 too")
        self._is_stack = bool(members)
        self._first = list(range(members[0])) if lists else [0] * (members or (1,))[0]
        self._origins, self._factors = self._first, dict[str, list[float]]()
        self._selections = 0

    def _given(self, key: str, value: object) -> float:
        number = checks.number(key, value, **self._bounds.get(key, {}))
        return _PartRate(number) if _is_part_rate(key) else number

    def _column(self, key: str) -> list[Any]:
        return [None if type(group[key]) is _Unset else group[key] for group in self.groups]

    def values(self) -> dict[str, Any]:
        """Each number that was given or scheduled. For a stack, a list with each member's."""
        keys = [key for key in self._built if any(type(g[key]) is not _Unset for g in self.groups)]
        found = {key: [self._value(key, i) for i in range(len(self._origins))] for key in keys}
        return found if self._is_stack else {key: own for key, (own,) in found.items()}

    def _value(self, key: str, member: int) -> Any:
        origin = self._origins[member]
        value = self.groups[origin][key]
        if type(value) is _Unset and (key == "lr" or _is_part_rate(key)):
            return None if key == "lr" else self._value("lr", member)
        if type(value) is _PartRate:
            value *= self._value("lr", member) / self._built["lr"][origin]
        return value * self._factors[key][member] if key in self._factors else float(value)

    def follow(self, size: int) -> None:
        """The user may have given the holder another stack, which is fine if all are alike."""
        if size != len(self._origins):
            if len(self.groups) > 1 or self._factors:
                raise ConfigError(
                    f"the holder has hyperparameters for {len(self._origins)} members, and its "
                    f"carry has {size}. Use holder.select, which moves both."
                )
            self._origins = [0] * size

    def select(self, members: Sequence[int], scale: Any) -> None:
        check_mapping(scale, "scale")
        now = self.values()
        factors = {key: [own[index] for index in members] for key, own in self._factors.items()}
        for key, given in scale.items():
            if key not in now:
                raise ConfigError(
                    f"cannot scale {key!r}, which the holder was not given in lr= or hyper=, and "
                    f"no schedule has set. {checks.alternatives(str(key), now)}"
                )
            each = given.tolist() if hasattr(given, "tolist") else given
            if not isinstance(each, list | tuple) or len(each) != len(members):
                raise ConfigError(
                    f"scale needs a list of {len(members)} factors for {key!r}, one for each new "
                    f"member, got {given!r:.80}"
                )
            new = [checks.number(f"each factor of {key}", one, minimum=0) for one in each]
            for index, factor in zip(members, new, strict=True):
                checks.number(
                    f"the new {key}", now[key][index] * factor, **self._bounds.get(key, {})
                )
            old = factors.get(key, [1.0] * len(members))
            factors[key] = [a * b for a, b in zip(old, new, strict=True)]
        self._origins, self._factors = [self._origins[index] for index in members], factors
        self._selections += 1

    def state_dict(self) -> dict[str, Any]:
        """Only what has changed, beside what it was built as: a new program's value wins."""
        now = {key: self._column(key) for key in self._built}
        changed = {
            key: [[each and float(each) for each in built], _fixed(now[key])]
            for key, built in self._built.items()
            if _fixed(now[key]) != _fixed(built)
        }
        state: dict[str, Any] = {"lr": changed.pop("lr")} if "lr" in changed else {}
        if changed:
            state["hyper"] = changed
        return state | self.membership()

    def membership(self) -> dict[str, Any]:
        """Who the members are. It is empty for those that the stack began with."""
        if self._origins is self._first:
            return {}
        now = {"now": self._origins, "scale": self._factors, "selections": self._selections}
        return {MEMBERS: {"first": self._first, **now}}

    def adopt_members(self, saved: Mapping[str, Any]) -> None:
        members = saved.get(MEMBERS)
        self._origins = list(members["now"]) if members else self._first
        self._factors = {key: list(own) for key, own in members["scale"].items()} if members else {}
        self._selections = members["selections"] if members else 0

    def size_in(self, saved: Mapping[str, Any]) -> int:
        """The number of members that goes with a saved state, if it is this program's."""
        if MEMBERS not in saved:
            return len(self._first)
        if saved[MEMBERS]["first"] != self._first:
            raise CheckpointError(
                f"the saved stack began with {len(saved[MEMBERS]['first'])} members, and has "
                "been selected from since. Build the holder as the run did: with that many, and "
                "with lists in lr= or hyper= only if it had some."
            )
        return len(saved[MEMBERS]["now"])

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        changed = {"lr": saved.get("lr", (None, ())), **saved.get("hyper", {})}
        for key, (built, values) in changed.items():
            if built is not None and built == self._built.get(key):
                for group, value in zip(self.groups, values, strict=True):
                    if value is not None:
                        group[key] = value
        self.adopt_members(saved)


def _fixed(column: Sequence[Any]) -> list[Any]:
    return [None if type(each) is _PartRate else each for each in column]


def _is_part_rate(key: str) -> bool:
    return key.endswith("/lr")
