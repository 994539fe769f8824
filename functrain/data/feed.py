"""Makes the data position a function of the state."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from functrain.core import checks
from functrain.core.state import TrainState
from functrain.data import loading
from functrain.data.dealing import Dealer
from functrain.data.onlooker import ONLOOKER
from functrain.distributed.ranks import Ranks
from functrain.errors import DataError
from functrain.tensors import fillers
from functrain.tensors.batches import Device, MicroBatches, to_device
from functrain.tensors.random_streams import derive_seed, forget_spare_gaussian

_NONE_AS_BATCH = "the loader gave None as a batch, which would read as the epoch's end"


class Feed:
    """Gives the batch for a state, the same one whether or not the run was ever stopped.

    Order and augmentation come from `seed`, the epoch and the position, and not from the global
    random streams. A map-style dataset jumps to a position. Other iterables are read up to it.

    Args:
        loader: A DataLoader, or a sequence or iterable of batches.
        accumulate: With more than 1, each step gets `MicroBatches` of up to this many.
        device: Where to move each batch's tensors.
        sharded: Each rank's loader has only its own data already, so do not deal it out again.
            A `DistributedSampler` is recognised without this.
        group: The process group, if not all ranks.

    >>> feed = Feed(["a", "b", "c"], accumulate=2)
    >>> feed.steps_per_epoch, [feed.at(TrainState(batch=batch)) for batch in range(3)]
    (2, [('a', 'b'), ('c',), None])
    """

    def __init__(
        self,
        loader: Any,
        *,
        seed: int = 0,
        accumulate: int = 1,
        device: Device | None = None,
        sharded: bool = False,
        group: Any = None,
    ) -> None:
        self._loader, self._device = loader, device
        self._seed = checks.whole("seed", seed, minimum=0)
        self._accumulate = checks.whole("accumulate", accumulate)
        split = checks.flag("sharded", sharded)
        self._dealer = Dealer(loader, self._accumulate, Ranks.of(group), split=split)
        self._steps = self._dealer.steps()
        self._groups: Iterator[MicroBatches] = iter(())
        self._position: tuple[int, int] | None = None
        self._batch: Any = None
        self._name = object()  # Notes of its batches must not keep the feed and its workers alive.
        self._is_filler = self._opened = False
        self._is_distributed = dist.is_available() and dist.is_initialized()
        is_as_given = accumulate == 1 and device is None and not self._is_distributed
        self._is_ready_list = is_as_given and type(loader) in (list, tuple)

    @property
    def steps_per_epoch(self) -> int:
        """The optimizer updates in an epoch, on each rank."""
        if self._steps is None:
            raise DataError(
                f"this {type(self._loader).__name__} has no length, so the steps in an epoch are "
                "unknown. Size the schedule and the run in steps."
            )
        return self._steps

    def at(self, state: TrainState) -> Any:
        """The batch for the next step, or None if the epoch is over."""
        position = (state.epoch, state.batch)
        is_repeat = position == self._position
        if not is_repeat:
            previous, self._position = self._position, None  # a failed load must not be continued
            forget_spare_gaussian()  # loading does so only at times, which a resume would shift
            if self._is_ready_list and state.batch < len(self._loader):
                self._batch = self._loader[state.batch]
                if self._batch is None:
                    raise DataError(_NONE_AS_BATCH)
            else:
                self._batch = self._load(state, previous == (state.epoch, state.batch - 1))
            self._position = position
            if (onlooker := ONLOOKER.get()) and self._batch is not None:
                onlooker.see_batch(self._batch)
        if self._is_distributed or fillers.open_deals:
            fillers.note(self._name, self._batch, is_filler=self._is_filler, is_repeat=is_repeat)
        return self._batch

    def _load(self, state: TrainState, is_next: bool) -> Any:
        if not is_next and not self._is_ready_list:
            self._open(state)
        group = next(self._groups, None)
        if group is None and state.batch == 0:
            raise DataError(
                f"the loader has no batch in epoch {state.epoch}. Check that the dataset is not "
                "empty, or smaller than one batch with drop_last=True."
            )
        return None if group is None else self._present(group)

    def _open(self, state: TrainState) -> None:
        if self._opened and isinstance(self._loader, Iterator):
            raise DataError(
                f"this {type(self._loader).__name__} can be read only once, and cannot go to batch "
                f"{state.batch} of epoch {state.epoch}. Pass an iterable that can start again."
            )
        self._opened = True
        loading.set_epoch(self._loader, state.epoch)
        self._groups = self._dealer.groups(derive_seed(self._seed, state.epoch), state.batch)

    def _present(self, group: MicroBatches) -> Any:
        if self._device is not None:
            device = self._device
            group = group.map(lambda batch: to_device(batch, device))
        if self._accumulate > 1:
            return group
        if group[0] is None:
            raise DataError(_NONE_AS_BATCH)
        self._is_filler = bool(group.fillers)
        return fillers.set_apart(group[0]) if group.fillers else group[0]
