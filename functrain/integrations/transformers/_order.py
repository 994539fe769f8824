"""Gives a Trainer that skips to its place the order, and the noise, that its epoch had.

A sampler may draw the order from the global streams, as `group_by_length` does. And the loader
reads one batch ahead, so the first batch after a checkpoint drew its noise before the last step.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from typing import Any

from functrain.integrations._hosts import overridden
from functrain.integrations._passes import CPU_STREAMS, Draws, samples_indices, workers_of
from functrain.tensors import rng
from functrain.tensors.digests import digest

_COMPARED_BATCHES = 8


class Order:
    """Stands between the loader and its batch sampler, if it has one."""

    def __init__(self, loader: Any) -> None:
        self._loader = getattr(loader, "base_dataloader", loader)
        self._source = self._loader.batch_sampler if samples_indices(self._loader) else None
        self._draws, self._first, self._asked = Draws(), list[str](), 0
        self._before_last: Mapping[str, Any] | None = None
        # From a resume in mid-epoch to its first batch: what was saved, and how much to skip.
        self._saved: Mapping[str, Any] | None = None
        self._done, self._is_comparable = 0, False
        #: The streams with which the run goes on, if this is to put them back.
        self.streams: Mapping[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        """The Trainer and Accelerate look for `set_epoch`, and for the batch size."""
        return getattr(object.__getattribute__(self, "_source"), name)

    def __len__(self) -> int:
        return len(self._source or ())

    def standing_in(self) -> AbstractContextManager[None]:
        if self._source is None:
            return nullcontext()
        return overridden(self._loader, {"batch_sampler": self})

    def __iter__(self) -> Iterator[Any]:
        saved = self._saved or {}
        self._draws, self._first, self._asked = Draws(saved.get("draws")), [], 0
        with self._draws.phase("order"):
            source = self._draws.apart(iter(self._source or ()))
            first = list(islice(source, 1))
        for indices in chain(first, source):
            self._set_streams()
            if self._asked < _COMPARED_BATCHES:
                self._first.append(digest(indices))
            if self._asked >= self._done and not workers_of(self._loader):
                self._before_last = rng.capture()
            self._asked += 1
            yield indices
        self._set_streams()

    def _set_streams(self) -> None:
        if self._saved is not None and self.streams is not None:
            if self._asked == self._saved["asked"]:
                rng.restore(self.streams, same_process=True)
            elif self._asked == self._done:
                rng.restore(rng.capture() | self._saved["noise"])

    def place(self, *, with_noise: bool) -> Mapping[str, Any] | None:
        if self._done or self._source is None:
            return self._saved
        noise = self._before_last if with_noise else None
        return {
            "batches": len(self),
            "draws": self._draws.record,
            "first": self._first,
            "asked": self._asked,
            "noise": noise and {key: noise[key] for key in CPU_STREAMS},
        }

    def go_on(self, saved: Mapping[str, Any] | None, done: int, *, is_own: bool) -> None:
        """The next pass is the `saved` one, which may be another rank's, `done` batches in."""
        if self._source is not None:
            self._saved, self._done = saved if done else None, done
            self._is_comparable = bool(is_own and saved and saved["batches"] == len(self))

    @property
    def has_the_noise(self) -> bool:
        saved = self._saved
        if not (saved and saved["noise"] and self._is_comparable) or workers_of(self._loader):
            return False
        return saved["asked"] - self._done in (0, 1)

    def objections(self) -> list[str]:
        """Once the Trainer has skipped."""
        where = f"it was saved after batch {self._done} of an epoch"
        if self._saved is None:
            was_drawn = self._done and self._draws.record.get("order")
            return [f"{where} whose order it did not record"] if was_drawn else []
        pairs = zip(self._saved["first"], self._first, strict=False)
        if self._is_comparable and any(then != now for then, now in pairs):
            return [f"{where}, and the sampler gives another order now. Seed it in set_epoch"]
        return []

    def forget(self) -> None:
        self._saved, self._done = None, 0
