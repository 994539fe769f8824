"""The processes of a run, and the few ways in which they agree on something."""

import operator
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from functrain import errors
from functrain.distributed.c10d_private import flattened
from functrain.distributed.channel import Channel, control_group, side_group
from functrain.errors import ConfigError, RankError

T = TypeVar("T")
Number = TypeVar("Number", int, float)

# The first rank that failed, with its error's class and message, and the results that are shared.
_Outcome = tuple[tuple[int, str, str] | None, list[Any]]


class Ranks:
    """A process group, or this process alone. Every rank must make the same calls in order.

    Each call is one collective. Only with `gather`, `gather_on_main` and `on_each` does what a rank
    receives grow with the number of ranks.
    """

    def __init__(self, group: Any = None, gloo: Any = None) -> None:
        self.group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.is_main = self.rank == 0
        self._channel = None if group is None else Channel(gloo or control_group(group))

    @classmethod
    def of(cls, group: Any = None) -> "Ranks":
        """The ranks of a process group or a mesh. By default, all there are."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        group = dist.group.WORLD if group is None else group_of(group)
        if dist.get_rank(group) < 0:
            raise ConfigError(f"rank {dist.get_rank()} is not a member of the group it was given")
        return cls() if dist.get_world_size(group) == 1 else cls(group)

    def for_thread(self) -> "Ranks":
        """The same ranks on a group of their own, since two threads on one group would hang."""
        return self if self.group is None else Ranks(self.group, side_group(self.group, "thread"))

    def combine(
        self, value: T, merge: Callable[[T, T], T], finish: Callable[[T], Any] = lambda each: each
    ) -> Any:
        """`finish` of all values merged in the order of the ranks, the same bits on every rank.

        `merge` must be associative, and must not raise or change its arguments.
        """
        if self._channel is None:
            return finish(value)
        return self._channel.combine(value, merge, finish)

    def any(self, flag: object) -> bool:
        return bool(self.combine(bool(flag), operator.or_))

    def max(self, number: Number) -> Number:
        largest: Number = self.combine(number, max)
        return largest

    def sum(self, numbers: list[int]) -> list[int]:
        """Each number's sum over the ranks."""
        sums: list[int] = self.combine(numbers, _add_each)
        return sums

    def same(self, value: object) -> bool:
        """Whether all ranks have an equal value. Of a large one, pass a digest."""
        return bool(self.combine((True, value), _compare, operator.itemgetter(0)))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[T] = self.combine([value], _concatenate)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Every rank's value on the main rank, and an empty list on the others."""
        values: list[T] = []
        self.combine([value], operator.add, values.extend)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on the main rank. All ranks get its result, or all raise."""
        return self._share(work, self.is_main)[0]

    def on_each(self, work: Callable[[], T], *, at_once: int | None = None) -> list[T]:
        """Do `work` on every rank, `at_once` at a time. All get all results, or all raise."""
        return [each for my_turn in self._turns(at_once) for each in self._share(work, my_turn)]

    def all_do(self, work: Callable[[], T], *, at_once: int | None = None) -> T:
        """Like `on_each`, but each rank gets only its own result, which is never sent."""
        mine: list[T] = []
        for my_turn in self._turns(at_once):
            self._share(lambda: mine.append(work()), my_turn, is_shared=False)
        return mine[0]

    def all_arrive(self, place: str, seconds: float) -> bool:
        """Whether every rank comes to this named place in time. It is no collective.

        All that come get the same answer, so the others may be anywhere, or dead.
        """
        if self.group is None:
            return True
        store, key = self.group.get_group_store(), f"functrain/{place}"
        count, deadline = store.add(key, 1), time.monotonic() + seconds
        while count < self.size and time.monotonic() < deadline:
            time.sleep(0.02)
            count = store.add(key, 0)
        verdict = "yes" if count == self.size else "no"
        return bool(store.compare_set(f"{key}/verdict", "", verdict) == b"yes")

    def _turns(self, at_once: int | None) -> list[bool]:
        width = at_once or self.size
        return [first <= self.rank < first + width for first in range(0, self.size, width)]

    def _share(self, work: Callable[[], T], my_turn: bool, *, is_shared: bool = True) -> list[T]:
        if self.size == 1:
            return [work()]
        try:
            results = [work()] if my_turn else []
        except Exception as error:
            failed: _Outcome = (self.rank, type(error).__name__, str(error)), []
            self.combine(failed, _join)
            raise
        done: _Outcome = None, results if is_shared else []
        failure, shared = self.combine(done, _join)
        if failure:
            rank, kind, message = failure
            if kind in errors.__all__:
                raise getattr(errors, kind)(f"on rank {rank}: {message}")
            raise RankError(f"rank {rank} failed with {kind}: {message}")
        return list(shared)


def group_of(group: Any) -> Any:
    """A mesh's ranks as one process group. Anything else is returned as it is."""
    if not isinstance(group, DeviceMesh):
        return group
    if group.get_coordinate() is None:
        raise ConfigError(f"rank {dist.get_rank()} is not a member of the mesh it was given")
    widest = max(range(group.ndim), key=group.size)
    if group.size(widest) == group.size():
        return group.get_group(widest)
    return dist.group.WORLD if group.size() == dist.get_world_size() else flattened(group)


def _concatenate(left: list[T], right: list[T]) -> list[T]:
    return left + right


def _add_each(left: list[int], right: list[int]) -> list[int]:
    return [one + other for one, other in zip(left, right, strict=True)]


def _compare(left: tuple[bool, Any], right: tuple[bool, Any]) -> tuple[bool, Any]:
    return left[0] and right[0] and left[1] == right[1], left[1]


def _join(left: _Outcome, right: _Outcome) -> _Outcome:
    return left[0] or right[0], left[1] + right[1]
