"""Makes the data position a function of the state."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs
import torch.distributed as dist

from functrain.core import checks
from functrain.core.state import TrainState
from functrain.data.dealing import Dealer
from functrain.data.observer import OBSERVER
from functrain.data.position import Anchor, BatchLayout
from functrain.data.source import Start
from functrain.distributed.ranks import Ranks
from functrain.errors import DataError
from functrain.serialization.objects import Cursor
from functrain.tensors import fillers
from functrain.tensors.batches import Device, MicroBatches, to_device
from functrain.tensors.rng import forget_spare_gaussian

_NONE_AS_BATCH = "the loader gave None as a batch, which would read as the epoch's end"


class Feed(Cursor):
    """Gives the batch for a state, the same one whether or not the run was ever stopped.

    Order and augmentation come from `seed`, the epoch and the position, and not from the global
    random streams. `fit` checkpoints a feed, and a loop of your own puts it in `objects`. It then
    goes on with the first unseen sample after a change of batch size or ranks, and checks that.

    Args:
        loader: A DataLoader, or a sequence or iterable of batches.
        seed: Decides the order and the augmentation.
        accumulate: With more than 1, each step gets `MicroBatches` of up to this many. It may be a
            schedule of the step, which is rounded to a whole number of at least 1.
        device: Where to move each batch's tensors.
        sharded: Each rank's loader has only its own data already, so do not deal it out again.
            A `DistributedSampler`, or one with `rank` and `num_replicas`, is known without this.
        group: The data-parallel ranks, if not all, as a process group or a mesh. Each of them must
            make the feed. Ranks with the same place in different groups get the same batches.

    >>> feed = Feed(["a", "b", "c"], accumulate=2)
    >>> feed.steps_per_epoch, [feed.at(TrainState(batch=batch)) for batch in range(3)]
    (2, [('a', 'b'), ('c',), None])
    """

    def __init__(
        self,
        loader: Any,
        *,
        seed: int = 0,
        accumulate: int | Callable[[int], float] = 1,
        device: Device | None = None,
        sharded: bool = False,
        group: Any = None,
    ) -> None:
        self._loader, self._device = loader, device
        self._ramp = accumulate if callable(accumulate) else None
        self._accumulate = 0 if self._ramp else checks.whole("accumulate", accumulate)
        self._ranks = Ranks.of(group)
        seed, split = checks.whole("seed", seed, minimum=0), checks.flag("sharded", sharded)
        self._dealer = Dealer(loader, seed, self._ranks, split=split)
        self._width = self._dealer.width
        self._groups: Iterator[MicroBatches] = iter(())
        # The epoch, its steps so far, and with a ramp the step at which it began.
        self._position: tuple[int, int, int] | None = None
        self._batch: Any = None
        self._anchor: Anchor | None = None
        self._saved: dict[str, Any] = {}
        self._saved_after: object = None
        self._name = object()  # Notes of its batches must not keep the feed and its workers alive.
        self._is_filler = False
        self._is_distributed = dist.is_available() and dist.is_initialized()
        is_as_given = accumulate == 1 and device is None and not self._is_distributed
        self._is_ready_list = is_as_given and type(loader) in (list, tuple)

    @property
    def steps_per_epoch(self) -> int:
        """The optimizer updates in an epoch, on each rank."""
        steps = None if self._ramp else self._dealer.steps(self._accumulate)
        if steps is None:
            cause = f"this {type(self._loader).__name__} has no length"
            raise DataError(
                f"{'accumulate is a schedule' if self._ramp else cause}, so the steps in an epoch "
                "are unknown. Size the schedule and the run in steps or tokens."
            )
        return steps

    def at(self, state: TrainState) -> Any:
        """The batch for the step that follows `state`, or None if the epoch is over."""
        position = state.epoch, state.batch, state.step - state.batch if self._ramp else 0
        is_repeat = position == self._position
        if not is_repeat:
            previous, self._position = self._position, None  # a failed load must not be continued
            forget_spare_gaussian()  # loading does so only at times, which a resume would shift
            if self._is_ready_list and state.batch < len(self._loader):
                self._batch = self._loader[state.batch]
                if self._batch is None:
                    raise DataError(_NONE_AS_BATCH)
            else:
                self._batch = self._load(
                    state, previous == (state.epoch, state.batch - 1, position[2])
                )
            self._position = position
            if (observer := OBSERVER.get()) and self._batch is not None:
                observer.see_batch(self._batch)
        if self._is_distributed or fillers.open_deals:
            fillers.note(self._name, self._batch, is_filler=self._is_filler, is_repeat=is_repeat)
        return self._batch

    def _load(self, state: TrainState, is_next: bool) -> Any:
        is_next = is_next and not (self._anchor and self._anchor.is_at(state))
        if not is_next and not self._is_ready_list:
            self._groups = self._dealer.groups(self._start(state), self._sizes(state.step))
        group = next(self._groups, None)
        if group is None and state.batch == 0:
            raise DataError(
                f"the loader has no batch in epoch {state.epoch}. Check that the dataset is not "
                "empty, or smaller than one batch with drop_last=True."
            )
        return None if group is None else self._present(group)

    def _sizes(self, first_step: int) -> Iterator[int]:
        """`accumulate` at each step from this one on."""
        if (ramp := self._ramp) is None:
            return itertools.repeat(self._accumulate)
        steps = (max(0, step) for step in itertools.count(first_step))
        sizes = (checks.number(f"accumulate at step {n}", ramp(n), minimum=0) for n in steps)
        return (max(1, round(size)) for size in sizes)

    def _start(self, state: TrainState) -> Start:
        start, steps = Start(state.epoch), state.batch
        if (anchor := self._anchor) and anchor.start.epoch == state.epoch and anchor.batch <= steps:
            start, steps = anchor.start, steps - anchor.batch
        sizes = itertools.islice(self._sizes(state.step - steps), steps)
        each = sum(sizes) if self._ramp else steps * self._accumulate
        return start.after(each * self._dealer.width, self._dealer.source.batch_size)

    def _present(self, group: MicroBatches) -> Any:
        if self._device is not None:
            device = self._device
            group = group.map(lambda batch: to_device(batch, device))
        if self._accumulate != 1:
            return group
        if group[0] is None:
            raise DataError(_NONE_AS_BATCH)
        self._is_filler = bool(group.fillers)
        return fillers.set_apart(group[0]) if group.fillers else group[0]

    def state_dict(self) -> dict[str, Any]:
        """Where the feed stood at the runner's last save, and how to tell that place again."""
        return dict(self._saved)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave, whatever the batch size and ranks are now."""
        if state_dict and self._stands_at(state_dict):
            return  # as in a notebook that runs on: a stream may not be able to start again
        if state_dict or self._anchor:
            self._position = None
        self._saved, self._anchor, self._has_changed = dict(state_dict), None, False
        if state_dict:
            layout = BatchLayout.of(self._dealer, self._ranks.size)
            self._anchor = Anchor.from_plain(state_dict, layout, self._dealer)
            is_resized = state_dict["size"] != self._size(state_dict["step"])
            self._has_changed = self._anchor.has_changed or is_resized
            # A list is indexed by the step only while each step has taken one batch.
            self._is_ready_list &= self._anchor.start.batches == self._anchor.batch

    def _stands_at(self, saved: Mapping[str, Any]) -> bool:
        """Whether this very feed saved that, and has not moved since."""
        keys = "step", "epoch", "batch", "runs", "layout"
        is_own = all(self._saved.get(key) == saved[key] for key in keys)
        return is_own and self._position is not None and self._position == self._saved_after

    def _size(self, step: int) -> int:
        return next(self._sizes(step))

    def _note_save(self, state: TrainState) -> None:
        start = self._start(state)
        if self._position is None and self._anchor and self._anchor.is_at(state):
            mark = start.mark  # nothing has been read since it was loaded
        else:
            mark = self._dealer.source.mark(start)
        self._saved_after = self._position
        self._saved = {
            **Anchor(state.batch, attrs.evolve(start, mark=mark)).to_plain(),
            "layout": attrs.asdict(BatchLayout.of(self._dealer, self._ranks.size)),
            "step": state.step,
            "size": self._size(state.step),
        }

    @contextmanager
    def _on_trial(self) -> Iterator[None]:
        """A stream with a cursor that was unread before the block is at its start after it."""
        is_unread = self._position is None and not isinstance(self._loader, Iterator)
        try:
            yield
        finally:
            if is_unread:
                self._position, self._groups = None, iter(())
                self._dealer.source.rewind()

    def _note_first_step(self) -> None:
        self._dealer.compare_streams()
