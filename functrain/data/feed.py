"""Makes the data position a function of the state."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Self

from functrain.core import checks
from functrain.core.state import TrainState, replace
from functrain.data import fingerprints, memory, parts
from functrain.data.dealing import Dealer
from functrain.data.observer import OBSERVER
from functrain.data.position import Anchor, BatchLayout, Start, carry_over
from functrain.data.readers import READERS, Reader
from functrain.data.source import Mismatch
from functrain.data.streams import Stream
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, DataError
from functrain.serialization.objects import Cursor
from functrain.tensors import fillers
from functrain.tensors.batches import Device, MicroBatches, to_device
from functrain.tensors.rng import Seeded, derive_seed, draw_seed, forget_spare_gaussian, peek_seed

_NONE_AS_BATCH = "the loader gave None as a batch, which would read as the epoch's end"
# The epoch, its steps so far, and where the batch depends on it, the step at which the epoch began.
_Position = tuple[int, int, int]


class Feed(Cursor):
    """Gives the batch for a state, the same one whether or not the run was ever stopped.

    Order and augmentation come from the seed, the epoch and the position, and not from the global
    random streams. A run checkpoints each feed that its loop reads. A resume goes on with the first
    unseen sample, also after a change of batch size or ranks, or is refused as "data".

    Args:
        loader: A DataLoader, or a sequence or iterable of batches.
        seed: Decides the order and the augmentation. By default it is drawn from the loader's
            generator, or else from torch's. All ranks use the first's, and a resume the saved one.
        accumulate: With more than 1, each step gets `MicroBatches` of up to this many. It may be a
            schedule of the step, which is rounded to a whole number of at least 1.
        transform: `(batch, state)` to the batch that the step gets. It runs in this process, on
            each micro-batch, before the move to `device`, under random streams of its own.
        device: Where to move each batch's tensors.
        sharded: Each rank's loader has only its own data already, so do not deal it out again.
            A `DistributedSampler`, or one with `rank` and `num_replicas`, is known without this.
        group: The data-parallel ranks, if not all, as a process group or a mesh. Each of them must
            make the feed. Ranks with the same place in different groups get the same batches.
        trust_state: A stream's `state_dict` holds all that it has buffered, so a resume may jump to
            that, and need not read the epoch again.

    >>> feed = Feed(["a", "b", "c"], accumulate=2)
    >>> feed.steps_per_epoch, [feed.at(TrainState(batch=batch)) for batch in range(3)]
    (2, [('a', 'b'), ('c',), None])
    """

    def __init__(
        self,
        loader: Any,
        *,
        seed: int | None = None,
        accumulate: int | Callable[[int], float] = 1,
        transform: Callable[[Any, TrainState], Any] | None = None,
        device: Device | None = None,
        sharded: bool = False,
        group: Any = None,
        trust_state: bool = False,
    ) -> None:
        self._loader, self._device, self._transform = loader, device, transform
        self._ramp = accumulate if callable(accumulate) else None
        self._accumulate = 0 if self._ramp else checks.whole("accumulate", accumulate)
        if transform is not None:
            checks.function("transform", transform, "a function (batch, state) -> batch")
            self._transforms_generators = parts.generators(transform)
        self._ranks = Ranks.of(group)
        split, trusts = checks.flag("sharded", sharded), checks.flag("trust_state", trust_state)
        self._dealer = Dealer(loader, self._ranks, split=split, trusts_state=trusts)
        source = self._dealer.source
        if trusts and isinstance(source, Stream) and source.holder is None:
            raise ConfigError(
                "trust_state=True needs a stream with state_dict and load_state_dict. With "
                "workers, use torchdata's StatefulDataLoader: a DataLoader cannot reach theirs."
            )
        self._choose_seed(seed)
        self._dealer.check_same_data()
        self._built = fingerprints.Built(loader, self._dealer.extent())
        self._reader: Reader | None = None
        self._expects_fillers = False
        self._saved: dict[str, Any] = {}
        self._anchor: Anchor | None = None
        self._is_held = self._is_on_trial = False
        #: Whether it was loaded under another layout, so that its batches are not those of before.
        self._has_changed = False
        self._forget_position()

    def _choose_seed(self, seed: int | None) -> None:
        source = self._dealer.source
        #: Whether the seed must be the saved one, and whether a run is to choose it.
        self._is_seed_given, self._is_seed_open = seed is not None, False
        if seed is not None:
            seed = checks.whole("seed", seed, minimum=0)
        if source.is_list and self._transform is None:
            seed, self._is_seed_given = seed or 0, False  # it decides nothing
        elif seed is None:
            # A draw in mid-run would move the training's stream, and do so again after a resume.
            generators = source.sampler_generators
            self._is_seed_open = bool(READERS) and not generators
            drawn = peek_seed() if self._is_seed_open else draw_seed(*generators[:1])
            seed = self._ranks.on_main(lambda: drawn)
        self._own_seed = source.seed = seed

    def _forget_position(self) -> None:
        self._groups: Iterator[MicroBatches] = iter(())
        self._position: _Position | None = None
        self._opened_at: _Position | None = None
        self._saved_after: _Position | None = None
        self._batch: Any = None
        self._round: fillers.ShortRound | None = None
        #: For which place it has passed over data, and that of how many steps.
        self._skipped: tuple[Any, int] = None, 0
        self._told_size: int | None = None
        self._told_stages: tuple[str, ...] = ()
        self._first_sketch: fingerprints.Sketch = ()
        self._is_news = True
        #: The state that it was last asked about, and whether it gave nothing but fillers.
        self._read_at: TrainState | None = None
        self._gave_filler = False
        is_as_given = self._accumulate == 1 and self._device is None and self._transform is None
        # A list is indexed by the step only while each step has taken one batch.
        is_in_step = self._anchor is None or self._anchor.start.batches == self._anchor.batch
        is_alone = self._dealer.source.is_list and self._ranks.size == 1
        self._is_ready_list = is_as_given and is_in_step and is_alone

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
        if self._reader is None and READERS and not self._is_on_trial:
            self._reader = next((each for each in list(READERS) if each.meet(self, state)), None)
        if state.skipping:
            state = self._past_the_skipped(state)
        position, self._read_at = self._position_at(state), state
        if position != self._position:
            previous, self._position = self._position, None  # a failed load must not be continued
            forget_spare_gaussian()  # loading does so only at times, which a resume would shift
            if self._is_ready_list and state.batch < len(self._loader):
                self._batch = self._loader[state.batch]
                if self._batch is None:
                    raise DataError(_NONE_AS_BATCH)
            else:
                is_next = previous == (state.epoch, state.batch - 1, position[2])
                started = perf_counter()
                self._batch = self._load(state, is_next)
                if self._reader is not None:
                    self._reader.waited += perf_counter() - started
            self._position = position
            if self._is_news and self._reader is not None and self._batch is not None:
                self._tell_place(self._reader, state)
            if (observer := OBSERVER.get()) and self._batch is not None:
                observer.see_batch(self._batch)
        return self._batch

    def _past_the_skipped(self, asked: TrainState) -> TrainState:
        """Read what is to be skipped in this epoch, since a stream or a sampler cannot jump."""
        key, state = (self._position_at(asked), asked.skipping), replace(asked, skipping=0)
        if self._skipped[0] == key and self._position is not None:
            return replace(state, batch=state.batch + self._skipped[1])
        passed = 0
        while passed < asked.skipping and self.at(state) is not None:
            state, passed = replace(state, step=state.step + 1, batch=state.batch + 1), passed + 1
        start, state = self._start(state), replace(state, step=asked.step)
        if self._ramp is not None and passed == asked.skipping:  # whose sizes go by the steps taken
            start = start._replace(mark=self._dealer.source.mark(start))
            self._anchor = Anchor(state.batch, start)
        elif self._position is not None:
            self._position = *self._position[:2], self._position_at(state)[2]
        self._skipped, self._is_news = (key, passed), True
        return state

    def _tell_place(self, reader: Reader, state: TrainState) -> None:
        """For the journal, from which `batch_at` finds any later step's batch."""
        source, is_first = self._dealer.source, self._told_size is None
        place = self._place(state) | {"stages": state.stages}
        place["order"], self._told_stages = source.order_of(self._start(state)), state.stages
        if is_first:
            place |= {"content": self._built.content, "sketch": self._first_sketch}
            place["has_workers"] = bool(getattr(self._loader, "num_workers", 0))
        reader.note_place(self, place)
        self._told_size, self._is_news = next(self._sizes(state.step)), False

    def _position_at(self, state: TrainState) -> _Position:
        goes_by_steps = self._ramp is not None or self._transform is not None
        return state.epoch, state.batch, state.step - state.batch if goes_by_steps else 0

    def _load(self, state: TrainState, is_next: bool) -> Any:
        self._round, self._gave_filler = None, False
        if self._ramp is not None or not state.batch:
            self._is_news |= next(self._sizes(state.step)) != self._told_size
            self._is_news |= not state.batch and self._dealer.source.order_may_vary
        if self._is_ready_list:
            self._groups = iter(())
        elif not is_next or (self._anchor and self._anchor.is_at(state)):
            self._open(state)
        self._opened_at = None
        if (group := next(self._groups, None)) is None:
            if state.batch == 0:
                raise DataError(
                    f"the loader has no batch in epoch {state.epoch}. Check that the dataset is "
                    "not empty, or smaller than one batch with drop_last=True."
                )
            return None
        if (doubt := self._dealer.source.doubt) is not None:
            self._dealer.source.doubt = None
            if self._reader is None:
                raise DataError(f"{doubt}.")
            self._reader.object_to([doubt])
        return self._present(group, state)

    def _open(self, state: TrainState) -> None:
        if self._opened_at != (position := self._position_at(state)):
            self._groups = self._dealer.groups(self._start(state), self._sizes(state.step))
            self._opened_at = position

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

    def _transformed(
        self, group: MicroBatches, state: TrainState, seed: int, rank: int
    ) -> MicroBatches:
        if (transform := self._transform) is not None:
            seed = derive_seed(seed, "transform", state.epoch, state.batch, rank)
            with Seeded(seed), memory.restored(self._transforms_generators):
                memory.reseed(self._transforms_generators, seed)
                group = group.map(lambda batch: transform(batch, state))
            if any(batch is None for batch in group):
                raise DataError("transform= gave None. It must return the batch.")
        if (device := self._device) is not None:
            group = group.map(lambda batch: to_device(batch, device))
        return group

    def _present(self, group: MicroBatches, state: TrainState) -> Any:
        if self._transform is not None or self._device is not None:
            self._is_news |= state.stages != self._told_stages  # which a transform may go by
            group = self._transformed(group, state, self._dealer.source.seed, self._ranks.rank)
        if self._told_size is None and self._reader is not None:
            self._first_sketch = fingerprints.sketch(group[0])
        self._gave_filler = group.fillers == len(group)
        if self._accumulate != 1:
            return group
        if (batch := group[0]) is None:
            raise DataError(_NONE_AS_BATCH)
        if self._ranks.size > 1:
            batch = fillers.marked(batch, is_filler=self._gave_filler)
            if self._dealer.is_short or self._expects_fillers:
                self._round = fillers.ShortRound(batch, self._gave_filler)
        return batch

    @contextmanager
    def _on_trial(self) -> Iterator[Self]:
        """A feed of the same batches, at the size of step 0, that leaves the loader as it was."""
        trial, source, size = copy.copy(self), self._dealer.source, next(self._sizes(0))
        trial._dealer, trial._anchor, trial._reader = copy.copy(self._dealer), None, None
        trial._ramp = self._ramp and (lambda step: size)
        trial._is_on_trial = True
        trial._forget_position()
        try:
            with source.on_trial() as trial._dealer.source:
                yield trial
        finally:
            trial._forget_position()
            if isinstance(source, Stream) and source.can_start:  # the two have shared one cursor
                self._forget_position()

    # Saving.

    def state_dict(self) -> dict[str, Any]:
        """Where the feed stood at the runner's last save, and how to tell that place again."""
        return dict(self._saved)

    def _place(self, state: TrainState) -> dict[str, Any]:
        """All that decides which samples follow `state`, besides the loader and a ramp."""
        if self._is_held:
            return self._saved
        return {
            **Anchor(state.batch, self._start(state)).to_plain(),
            "layout": self._dealer.layout()._asdict(),
            "step": state.step,
            "size": next(self._sizes(state.step)),
        }

    def _note_save(self, state: TrainState) -> None:
        if self._is_held:
            return
        start = self._start(state)
        if self._position is None and self._anchor and self._anchor.is_at(state):
            mark = start.mark  # nothing has been read since it was loaded
        else:
            mark = self._dealer.source.mark(start)
        self._saved_after = self._position
        self._saved = self._place(state) | {
            "mark": mark,
            "content": self._built.content or self._saved.get("content"),
            "is changing": self._saved.get("is changing", False)
            or self._built.has_grown(self._dealer.extent()),
        }

    # Resuming. A run takes these steps one by one, so that it can refuse before it loads anything.

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave, whatever the batch size and ranks are now."""
        if problems := self._go_on(state_dict):
            raise DataError(f"the feed cannot go on as it was saved: {'; '.join(problems)}.")

    def _carried_over(self, saved: Mapping[str, Any]) -> tuple[Anchor, bool, list[str]]:
        """Its place, whether the batches from there are those of before, and any problems."""
        anchor, then, now = (
            Anchor.from_plain(saved),
            BatchLayout(**saved["layout"]),
            self._dealer.layout(),
        )
        now = now._replace(seed=self._seed_after(saved))
        facts = {
            "can_rebatch": self._dealer.source.can_rebatch,
            "may_vary": saved.get("is changing", False)
            or self._built.has_grown((now.length, now.subsets)),
        }
        start, problems = carry_over(then, now, anchor.start, **facts)
        is_as_before = then.gives_batches_like(now) and saved["size"] == next(
            self._sizes(saved["step"])
        )
        if then.has_data_like(now) and not (problems or facts["may_vary"]):
            content = saved.get("content"), self._built.content
            if fingerprints.has_other_content(*content, self._loader):
                problems.append("its samples are others, or in another order")
        return Anchor(anchor.batch, start), is_as_before, problems

    def _seed_after(self, saved: Mapping[str, Any]) -> int:
        return self._own_seed if self._is_seed_given or not saved else int(saved["layout"]["seed"])

    def _objections(self, saved: Mapping[str, Any]) -> list[str]:
        """What can be told without reading on. It is the same on all of the feed's ranks."""
        found = [] if self._stands_at(saved) else self._carried_over(saved)[2]
        return self._agreed(found)

    def _agreed(self, problems: list[str]) -> list[str]:
        """Those of the first rank that has any."""
        first: list[str] = self._ranks.combine(problems, _either)
        return first

    def _stands_at(self, saved: Mapping[str, Any]) -> bool:
        """Whether this very feed saved that, and has not moved since."""
        keys = "step", "epoch", "batch", "runs", "layout"
        has_stayed = self._position is not None and self._position == self._saved_after
        return has_stayed and all(self._saved.get(key) == saved[key] for key in keys)

    def _hold(self, saved: Mapping[str, Any]) -> None:
        """Save this again, as long as it has not been compared with the loader."""
        if not self._stands_at(saved):
            self._saved, self._saved_after = dict(saved), None
        self._is_held = True

    def _go_on(self, saved: Mapping[str, Any], seed: int | None = None) -> list[str]:
        """Or else say why not. With nothing `saved` it goes by the state, and by any `seed`."""
        anchor, is_as_before, source = None, True, self._dealer.source
        # As in a notebook that runs on: a stream may not be able to start again.
        if not (saved and self._stands_at(saved)):
            if saved:
                anchor, is_as_before, problems = self._carried_over(saved)
                if problems := self._agreed(problems):
                    return problems
            seed = self._seed_after(saved) if seed is None or self._is_seed_given else seed
            if saved or self._anchor or (seed != source.seed and source.can_start):
                self._restart(anchor, seed)
            self._saved = dict(saved)
        self._is_held, self._has_changed = False, not is_as_before
        return []

    def _begin_anew(self, saved: Mapping[str, Any], state: TrainState) -> None:
        """Give the data from its start, however far `state` is into its epoch."""
        self._restart(Anchor(state.batch, Start(state.epoch)), self._seed_after(saved))
        self._saved, self._is_held, self._has_changed = {}, False, True

    def _restart(self, anchor: Anchor | None, seed: int) -> None:
        self._anchor, self._dealer.source.seed = anchor, seed
        self._dealer.source.forget()
        self._forget_position()

    def _seek(self, state: TrainState) -> list[str]:
        """Bring the loader to the saved place, and say if that shows it to be another."""
        anchor = self._anchor
        if anchor is None or anchor.start.mark is None or self._position is not None:
            return []
        # The run may have ended the epoch since, as it did before it was killed.
        has_ended = state.epoch > anchor.start.epoch and state.step == self._saved["step"]
        if has_ended:
            state = TrainState(step=state.step, epoch=anchor.start.epoch, batch=anchor.batch)
        if state.epoch != anchor.start.epoch:
            return []
        start, built = anchor.start, self._built
        is_foreseen = not start.batches and (start.mark or {}).get("order")
        if is_foreseen and (built.has_grown(self._dealer.extent()) or not built.is_intact()):
            # The loop has prepared this epoch since the save, which could not foresee that.
            mark = {**(start.mark or {}), "order": None}
            self._anchor = Anchor(anchor.batch, start._replace(mark=mark))

        def open_() -> list[str]:
            try:
                self._open(state)
            except Mismatch as mismatch:
                return [str(mismatch)]
            return []

        problems = self._agreed(self._ranks.all_do(open_))
        if has_ended and not problems:
            self._opened_at = None
            next(self._groups, None)  # a loader may count its passes as one ends
        return problems

    def _leave(self) -> None:
        """Its run is over."""
        self._reader, self._round, self._expects_fillers = None, None, False
        self._told_size, self._is_news = None, True


def _either(left: list[str], right: list[str]) -> list[str]:
    return left or right
