"""How ranks reach each other: messages over gloo, up a binary tree and down again.

A rank hears from two children and a parent at most, however many ranks there are. Each subtree is
a run of consecutive ranks, so values are merged in the order of the ranks. Seven form this tree:

    0 ─┬─ 1 ─┬─ 2
       │     └─ 3
       └─ 4 ─┬─ 5
             └─ 6
"""

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from functrain.distributed.c10d_private import timeout_of
from functrain.errors import RankError

T = TypeVar("T")

_SIZE_BYTES = 8
# A receiver must know a message's size. What does not fit into the first follows in a second.
_FIRST_MESSAGE = 4096
_TAG = 0x66756E63  # apart from the user's own sends on the group, such as a pipeline's
_NCCL_DEFAULT = timedelta(minutes=10)
_side_groups: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class Channel:
    """One thread's way to the other ranks of a gloo group."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._parent, self._children = neighbours(gloo.rank(), gloo.size())

    def combine(self, value: T, merge: Callable[[T, T], T], finish: Callable[[T], Any]) -> Any:
        """Merge all ranks' values. Each gets a copy of what rank 0's `finish` makes of that."""
        call: str | None = merge.__qualname__
        for child in self._children:
            their_call, theirs = pickle.loads(self._receive(child))
            if their_call != call:
                call = None
            elif call is not None:
                value = merge(value, theirs)
        if self._parent is None:
            answer = pickle.dumps((call, call and finish(value)))
        else:
            self._send(pickle.dumps((call, value)), [self._parent])
            answer = self._receive(self._parent)
        self._send(answer, self._children)
        call, result = pickle.loads(answer)
        if call is None:
            raise RankError(
                "the ranks are at different places in the program. Every rank must make the same "
                "calls on the runner, the feed, mean_metrics and interruption_point, in order."
            )
        return result

    def _send(self, body: bytes, ranks: list[int]) -> None:
        if not ranks:
            return
        data = bytearray(len(body).to_bytes(_SIZE_BYTES)) + body
        message = torch.frombuffer(data.ljust(_FIRST_MESSAGE, b"\0"), dtype=torch.uint8)
        parts = [message]
        if len(data) > _FIRST_MESSAGE:
            parts = [message[:_FIRST_MESSAGE], message[_FIRST_MESSAGE:]]
        for part in parts:
            for sending in [self._gloo.send([part], rank, _TAG) for rank in ranks]:
                sending.wait()

    def _receive(self, rank: int) -> bytes:
        data = self._read(rank, _FIRST_MESSAGE)
        end = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES])
        rest = self._read(rank, end - _FIRST_MESSAGE) if end > _FIRST_MESSAGE else b""
        return b"".join([data[_SIZE_BYTES:end], rest])

    def _read(self, rank: int, size: int) -> bytearray:
        data = bytearray(size)
        self._gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, _TAG).wait()
        return data


def neighbours(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children."""
    parent, top, end = None, 0, size
    while True:
        middle = (top + end) // 2 + 1
        if top == rank:
            return parent, [child for child in sorted({top + 1, middle}) if child < end]
        parent = top
        top, end = (top + 1, middle) if rank < middle else (middle, end)


def control_group(group: Any) -> Any:
    """The group itself if it has gloo, so that messages never queue behind a GPU's work."""
    return group if "gloo" in dist.get_backend_config(group) else side_group(group, "control")


def side_timeout(of_group: timedelta) -> timedelta:
    """NCCL's default is meant for a step's sums. Here ranks also wait for each other's saves."""
    return dist.default_pg_timeout if of_group == _NCCL_DEFAULT else of_group


def side_group(group: Any, purpose: str) -> Any:
    """A gloo group of the same ranks, made once.

    It meets in the group's own store. `new_group` would need every process to take part, or else
    every member to be in equally many groups.
    """
    groups = _side_groups.setdefault(group, {})
    if purpose not in groups:
        store = dist.PrefixStore(f"functrain/{purpose}", group.get_group_store())  # type: ignore[attr-defined]
        try:
            groups[purpose] = dist.ProcessGroupGloo(
                store, group.rank(), group.size(), side_timeout(timeout_of(group))
            )
        except RuntimeError as error:
            raise RankError(
                f"rank {dist.get_rank()} cannot connect to the others over gloo, which carries "
                "functrain's own messages. Set GLOO_SOCKET_IFNAME to the network interface that "
                "joins the nodes, such as eth0, and see that every rank of the group gets this "
                f"far. gloo says: {error}"
            ) from error
    return groups[purpose]
