"""The processes of a run, and the few ways in which they agree on something."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from functrain import errors
from functrain.errors import ConfigError, RankError

T = TypeVar("T")

_SIZE_BYTES = 8
_LARGEST_ROUTINE_MESSAGE = 1 << 16
_side_groups: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class Ranks:
    """A process group, or this process alone. Every rank must make the same calls in order.

    Messages travel over gloo, so they never queue behind a GPU's work.
    """

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.is_main = self.rank == 0
        self._capacity = 4096

    @classmethod
    def of(cls, group: Any = None) -> "Ranks":
        """The ranks of `group`, which defaults to all of them if torch.distributed is running."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        group = dist.group.WORLD if group is None else group
        if dist.get_rank(group) < 0:
            raise ConfigError(f"rank {dist.get_rank()} is not a member of the group it was given")
        if dist.get_world_size(group) == 1:
            return cls()
        return cls(group if "gloo" in dist.get_backend_config(group) else _side(group, "control"))

    def for_thread(self) -> "Ranks":
        """The same ranks on a group of their own, since two threads on one group would hang."""
        return Ranks(None if self.group is None else _side(self.group, "thread"))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. One collective, unless a value is unusually large."""
        if self.size == 1:
            return [value]
        body = pickle.dumps(value)
        message = len(body).to_bytes(_SIZE_BYTES) + body
        received = self._exchange(message, self._capacity)
        needed = _SIZE_BYTES + max(int.from_bytes(each[:_SIZE_BYTES]) for each in received)
        if needed > self._capacity:
            received = self._exchange(message, needed)
            self._capacity = min(2 * needed, _LARGEST_ROUTINE_MESSAGE)
        return [pickle.loads(each[_SIZE_BYTES:]) for each in received]

    def sum(self, numbers: list[int]) -> list[int]:
        """Each number's sum over the ranks. Unlike `gather`, it stays cheap on many of them."""
        if self.size == 1:
            return numbers
        message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(message, group=self.group)
        return message.tolist()

    def _exchange(self, message: bytes, size: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(message[:size].ljust(size, b"\0")), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine, group=self.group)
        return [each.numpy().tobytes() for each in everyone]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on the main rank. All ranks get its result, or all raise."""
        return self._share(work, self.is_main)[0]

    def on_each(self, work: Callable[[], T], *, at_once: int | None = None) -> list[T]:
        """Do `work` on every rank, `at_once` at a time. All get all results, or all raise."""
        width = at_once or self.size
        results: list[T] = []
        for first in range(0, self.size, width):
            results += self._share(work, first <= self.rank < first + width)[first : first + width]
        return results

    def _share(self, work: Callable[[], T], my_turn: bool) -> list[T]:
        if self.size == 1:
            return [work()]
        try:
            result: Any = work() if my_turn else None
        except Exception as error:
            self.gather((None, (type(error).__name__, str(error))))
            raise
        outcomes: list[Any] = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                kind, message = failure
                if kind in errors.__all__:
                    raise getattr(errors, kind)(f"on rank {rank}: {message}")
                raise RankError(f"rank {rank} failed with {kind}: {message}")
        return [result for result, _ in outcomes]


def _side(group: Any, purpose: str) -> Any:
    """A gloo group of the same ranks, made once."""
    groups = _side_groups.setdefault(group, {})
    if purpose not in groups:
        members = dist.get_process_group_ranks(group)
        groups[purpose] = dist.new_group(
            members, backend="gloo", use_local_synchronization=len(members) < dist.get_world_size()
        )
    return groups[purpose]
