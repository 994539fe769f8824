"""Brings a host's own loader back to its place, with the order that it had.

A pass is repeated from the random states with which it began. Where a `DataLoader` samples indices,
those that were done are compared. Of anything else, the first and the last batch are.
"""

from collections.abc import Collection, Iterator, Mapping, Sized
from contextlib import nullcontext, suppress
from copy import deepcopy
from itertools import islice
from typing import Any

from functrain.data import fingerprints, memory, parts
from functrain.data.feed import Feed
from functrain.distributed import progress
from functrain.distributed.ranks import Ranks
from functrain.integrations._passes import (
    Draws,
    Indices,
    Pass,
    marks_differ,
    samples_indices,
    workers_draw,
    workers_of,
)
from functrain.tensors import rng
from functrain.tensors.digests import digest

Place = Mapping[str, Any]
_PROBED_BATCHES = 4


class Resumable:
    """What a host iterates over in place of `loader`. A `saved` place counts until a pass begins.

    One that is among the `objects` of a checkpoint, or has a part that is, finds its own place.
    While it `is_asleep`, a pass is empty and reads nothing.
    """

    def __init__(self, loader: Any, objects: Collection[Any], saved: Place | None = None) -> None:
        self.loader, self._saved = loader, saved
        self._indices = Indices(loader) if samples_indices(loader) else None
        self._memory = _Memory(loader, is_stream=self._indices is None)
        own = [loader, *self._memory.stateful]
        self._finds_its_place = any(each is part for each in objects for part in own) or any(
            isinstance(each, Feed) for each in parts.contents(loader)
        )
        self._is_persistent = bool(workers_of(loader) and loader.persistent_workers)
        self._layout = _layout_of(loader)
        self._pass: Pass | None = None
        self._start: Place = {}
        self._passes, self._length = 0, self._layout["batches"]
        self._is_ready = self.is_asleep = False
        #: Whether the batches to come will have the noise that they had before a crash.
        self.is_repeatable = True

    def __getattr__(self, name: str) -> Any:
        """A host looks for a sampler, and a user for the dataset."""
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.is_asleep:
            return iter(())
        is_ready, self._is_ready, self._saved = self._is_ready, False, None
        if not self._finds_its_place:
            return self._pass if is_ready and self._pass else self._begin()
        # A pass that goes on has drawn its seed already.
        with rng.shielded() if is_ready else nullcontext():
            batches: Iterator[Any] = iter(self.loader)
        return batches

    def _begin(self, draws: Mapping[str, Any] | None = None, skipped: int = 0) -> Pass:
        if self._pass and self._pass.is_over:
            self._length = self._pass.taken
        self._passes += 1
        self._start = self._memory.state()
        draws = {"number": self._passes} if draws is None else draws
        self._pass = Pass(self.loader, self._indices, Draws(draws), skipped)
        return self._pass

    def place(self, *, is_closed: bool = False, ahead: int = 0) -> Place | None:
        """`is_closed` if the host will begin a new pass. Those read `ahead` do not count."""
        if self._saved is not None or self._finds_its_place or not (open_pass := self._pass):
            return self._saved
        place = {"layout": self._layout, "passes": self._passes, "length": self._length}
        place["now"], ahead = self._memory.state(), ahead * (not open_pass.is_over)
        if not is_closed:
            place |= {"start": self._start, "draws": open_pass.draws.record}
            place |= {"taken": open_pass.taken - ahead, "first": open_pass.first}
            place["mark"] = open_pass.mark(ahead)
        return place

    def length_in_place_of(self, batches: int | None) -> int | None:
        """If a pass had so many `batches` at the save, how many it has now. None is unknown."""
        place = self._saved
        has_changed = place and place["length"] == batches and place["layout"] != self._layout
        return self._layout["batches"] if has_changed else batches

    def end_pass(self) -> None:
        if self._pass is not None:
            self._pass.close()

    def begin_anew(self) -> None:
        self._is_ready, self._saved = False, None

    def go_on(
        self, done: int, *, is_own: bool, knows_epoch: bool, may_differ: bool = False
    ) -> list[str]:
        """Bring it to the saved place, or say why not. With none, it is `done` batches in.

        The place may be another rank's. The host `knows_epoch` if it has called `set_epoch`. The
        loader `may_differ` in each epoch if the host makes it anew.
        """
        place = self._saved
        if place and "start" in place and self._memory.was_restored(place["start"], place["now"]):
            self._finds_its_place = True
        if self._finds_its_place:
            self._is_ready, self.is_repeatable = bool(done), not (done and workers_of(self.loader))
            return []
        with rng.shielded():
            if place is None:
                self.is_repeatable = False
                return self._go_on_unrecorded(done, knows_epoch)
            taken, then = place.get("taken", 0), place["layout"]
            is_between = taken in (0, place["length"])
            names = ["split"] * (is_own and not may_differ) if is_between else self._layout
            if changes := [
                _change(name, then, self._layout)
                for name in names
                if then[name] != self._layout[name] and (is_own or name != "split")
            ]:
                return [f"{', '.join(changes)}, so samples would be skipped, repeated or leaked"]
            self._passes = place["passes"] - ("start" in place)
            self._length = self._layout["batches"] or place["length"]
            if self._is_persistent and self._passes:
                self._start_workers()
            is_spent = (
                taken
                and is_between
                and (then != self._layout or self._indices is None or not is_own)
            )
            if "start" not in place or is_spent:
                if is_own:
                    self._memory.put_back(place["now"])
                self.is_repeatable &= then == self._layout and not (
                    is_spent and self._memory.has_moved(place)
                )
                self._passes = place["passes"]
                return []
            if not is_own:
                self._memory.tell_epochs(place["start"])
                return self._go_on_unrecorded(taken, knows_epoch=True)
            return self._repeat(place)

    def _start_workers(self) -> None:
        """Only a first pass draws their seed. Their own streams cannot be brought back."""
        state, self.is_repeatable = self._memory.state(), False
        Pass(self.loader, self._indices, Draws())
        self._memory.put_back(state)

    def _repeat(self, place: Place) -> list[str]:
        taken, where = place["taken"], f"the batches up to number {place['taken']}"
        if taken and not getattr(self.loader, "in_order", True) and workers_of(self.loader) > 1:
            return [f"with in_order=False, nothing says which samples were in {where}"]
        # Workers draw as they load, so to have the same noise they must load it all again.
        loads_again = workers_of(self.loader) and self.is_repeatable and taken != place["length"]
        if loads_again and taken and self._indices is not None and not workers_draw(self.loader):
            # They might still count something, so the first losses are not compared.
            loads_again = self.is_repeatable = False
        self._memory.put_back(place["start"])
        repeated = self._begin(place["draws"], 0 if loads_again else taken)
        was_skipped = bool(repeated.taken)
        for _ in islice(repeated, taken - repeated.taken):
            progress.tick()
            if marks_differ(place["first"], repeated.first):
                break
        is_same = repeated.taken == taken and not marks_differ(place["first"], repeated.first)
        if not is_same or marks_differ(place["mark"], repeated.mark()):
            return [
                f"the loader does not give {where} as it did, so samples would be "
                "skipped or repeated. Seed whatever orders them"
            ]
        if was_skipped and not workers_of(self.loader):
            self._memory.put_back_generators(place["now"])
        self._is_ready = True
        return []

    def _go_on_unrecorded(self, done: int, knows_epoch: bool) -> list[str]:
        """From an older checkpoint, or one that a host wrote on another rank."""
        if not (done := done % self._length if self._length else done):
            return []
        is_told = knows_epoch or not self._memory.has_epochs
        if not is_told or marks_differ(self._probe(0), self._probe(1)):
            return [f"it was saved after batch {done} of a pass whose order it did not record"]
        repeated = self._begin(skipped=done)
        for _ in islice(repeated, done - repeated.taken):
            progress.tick()
        self._is_ready = True
        return []

    def _probe(self, seed: int) -> Any:
        """How a pass begins, under this seed."""
        if isinstance(self.loader, Iterator):
            return None
        with rng.Seeded(seed):
            source = self.loader if self._indices is None else self._indices.sampler
            return fingerprints.sketch(digest(list(islice(source, _PROBED_BATCHES))))


class Stateful(Resumable):
    """One whose state the host saves. That is from before the last batch, if it `reads_ahead`."""

    def __init__(self, loader: Any, *, reads_ahead: bool) -> None:
        super().__init__(loader, [loader])
        self._reads_ahead, self._before = reads_ahead, None

    def __iter__(self) -> Iterator[Any]:
        batches, self._before = super().__iter__(), None
        return self._noting(batches) if self._reads_ahead and not self.is_asleep else batches

    def _noting(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._before = deepcopy(self.loader.state_dict())
        for batch in batches:
            yield batch
            self._before = deepcopy(self.loader.state_dict())

    def state_dict(self) -> Any:
        return self.loader.state_dict() if self._before is None else self._before

    def load_state_dict(self, state_dict: Any) -> None:
        self.loader.load_state_dict(state_dict)


class _Memory:
    """What a loader's parts remember from pass to pass: generators, counters and epochs."""

    def __init__(self, loader: Any, *, is_stream: bool) -> None:
        roots = [parts.dataset_of(loader), *parts.samplers(loader)]
        is_list = type(loader) in (list, tuple)
        self._generators = [] if is_list else parts.generators(loader)
        self._attributes = memory.Attributes(parts.nested(*roots[not is_stream :]))
        self._told = parts.outermost_with("set_epoch", *roots)
        self.stateful = parts.outermost_with("load_state_dict", *roots)
        self.has_epochs = bool(self._told)

    def state(self) -> dict[str, Any]:
        epochs = [getattr(each, "epoch", None) for each in self._told]
        return {
            "generators": memory.states_of(self._generators),
            "attributes": self._attributes.moves(),
            "epochs": [each if type(each) is int else None for each in epochs],
            "states": self._states(),
        }

    def _states(self) -> str:
        return digest([each.state_dict() for each in self.stateful if hasattr(each, "state_dict")])

    def was_restored(self, start: Place, now: Place) -> bool:
        """Whether the program has loaded a part's state by itself."""
        return bool(start["states"] != now["states"] == self._states())

    def has_moved(self, place: Place) -> bool:
        return bool(self._generators or any(place["now"]["attributes"]))

    def put_back(self, state: Place) -> None:
        self.tell_epochs(state)
        self._attributes.put_back(state["attributes"])
        self.put_back_generators(state)

    def tell_epochs(self, state: Place) -> None:
        for each, epoch in zip(self._told, state["epochs"], strict=False):
            if epoch is not None:
                each.set_epoch(epoch)

    def put_back_generators(self, state: Place) -> None:
        memory.put_back(self._generators, state["generators"])


def _layout_of(loader: Any) -> dict[str, Any]:
    dataset = parts.dataset_of(loader)
    return {
        "batches": _length(loader),
        "samples": _length(dataset),
        "batch size": getattr(loader, "batch_size", None),
        "ranks": Ranks.of().size,
        "split": fingerprints.subsets(dataset),
    }


def is_sized(loader: Any) -> bool:
    return _length(loader) is not None


def _length(value: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(value) if isinstance(value, Sized) else None
    return None


def _change(name: str, then: Place, now: Place) -> str:
    if name == "split":
        return "the dataset is another split, as random_split makes with no seed"
    return f"{name}: {then[name]} -> {now[name]}"
