"""Tells a step whether a plain batch is a filler, which only keeps its rank in step with others.

A plain batch cannot carry a mark, so each feed notes what it deals, and a step looks its batch up:

- Tensors that a feed gave, unchanged, are known by identity, whenever and wherever they are used.
- Other tensors are taken to be made from the batch dealt last. If they might as well come from
  another batch or from no feed, and that would change their weight, the step warns.

It never raises: only the rank with the filler knows, and the others would wait for it.
"""

import itertools
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import optree
import torch
from attrs import define, field
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from functrain.tensors.batches import MicroBatches
from functrain.tensors.torch_private import version_of

_UNCLEAR = (
    "cannot tell whether a step's batch is a filler, which must weigh nothing, so the gradient may "
    "be wrong. A feed gave this rank one, but {}. Give each step one feed's tensors as they came, "
    "and transform them in loss_fn. Pass a batch from no feed as MicroBatches([batch])."
)
_SEVERAL = "it was read ahead, or so was another feed, and the batch is not one that was dealt"
_MIXED = "the batch holds both that and a real one"
_SPENT = "its epoch is over or another step had it, and a batch was not the one that was dealt"


@define(eq=False)
class _Deal:
    feed: object
    is_filler: bool
    is_used: bool
    is_guessed: bool = False  # A step took other tensors to be made from it.
    is_over: bool = False  # Its epoch has ended.
    number: int = field(factory=itertools.count().__next__)
    thread: int = field(factory=threading.get_ident)


_lock = threading.Lock()
_origins = WeakIdKeyDictionary()  # Each tensor's deal, and its version then.
# The deals that an unknown tensor may be made from, oldest first. Empty in a lone process.
open_deals: deque[_Deal] = deque(maxlen=64)


def set_apart(filler: Any) -> Any:
    """The same values in new tensor objects, since the batch that a filler repeats is real."""

    def alias(leaf: Any) -> Any:
        is_dense = isinstance(leaf, Tensor) and not leaf.is_nested and leaf.layout == torch.strided
        return leaf.view_as(leaf) if is_dense else leaf

    return optree.tree_map(alias, filler)


def note(feed: object, batch: Any, *, is_filler: bool, is_repeat: bool) -> None:
    """Record what `feed.at` returned. A repeat is the same position, asked for again."""
    with _lock:
        own = [deal for deal in open_deals if deal.feed is feed]
        if batch is None:
            for deal in own:
                deal.is_over = True
            _close(lambda deal: deal.is_over and deal.is_used)
            return
        new = _Deal(feed, is_filler, is_used=isinstance(batch, MicroBatches))
        if own and is_repeat:
            open_deals.remove(own[-1])
        elif own:
            # What this thread took from other feeds before the last round has been abandoned.
            _close(
                lambda deal: (
                    deal.is_used
                    if deal.feed is feed
                    else deal.number < own[-1].number and deal.thread == new.thread
                )
            )
        open_deals.append(new)
        for tensor in _tensors(batch):
            _origins[tensor] = new, _version(tensor)


def forget_fillers() -> None:
    """A loop has ended, so what later steps get is not made from its batches."""
    with _lock:
        _close(lambda deal: deal.is_used or deal.thread == threading.get_ident())


def last_batch_was_filler() -> bool:
    """Whether each feed that this thread is reading has just given it nothing but a filler."""
    with _lock:
        mine = (deal for deal in open_deals if deal.thread == threading.get_ident())
        latest = [deal for deal in {id(d.feed): d for d in mine}.values() if not deal.is_over]
    return bool(latest) and all(deal.is_filler for deal in latest)


def as_micro_batches(batch: Any) -> MicroBatches:
    """What a step was given, as a group of one or more batches with its fillers last."""
    is_group = isinstance(batch, MicroBatches)
    if not open_deals and not _origins.data:
        return batch if is_group else MicroBatches((batch,))
    with _lock:
        if is_group:
            return batch if batch.fillers else _fillers_last(batch)
        is_filler, doubt = _look_up(batch)
    if doubt:
        warnings.warn(_UNCLEAR.format(doubt), RuntimeWarning, stacklevel=3)
    return MicroBatches((batch,), int(is_filler))


def _fillers_last(group: MicroBatches) -> MicroBatches:
    """A user may have made this group of plain batches."""
    real: list[Any] = []
    fillers: list[Any] = []
    for batch in group:
        deals = [deal for deal in map(_origin, _tensors(batch)) if deal]
        for deal in deals:
            deal.is_used = True
        (fillers if deals and all(deal.is_filler for deal in deals) else real).append(batch)
    return MicroBatches(real + fillers, len(fillers))


def _look_up(batch: Any) -> tuple[bool, str | None]:
    """Whether the batch is a filler, and the reason if that is in doubt."""
    origins = [_origin(tensor) for tensor in _tensors(batch)]
    known = [deal for deal in origins if deal]
    is_known = bool(origins) and all(origins)
    possible = known if is_known else [*known, *open_deals]
    if not possible:
        return False, None
    sources = [deal for deal in known if is_known or deal in open_deals or not open_deals]
    if sources:
        chosen = max(sources, key=lambda deal: deal.number)
        is_spent = chosen.is_guessed
        for deal in sources:
            deal.is_used = True
    else:
        chosen, is_spent = _guess()
    doubt = _SPENT if is_spent and chosen.is_filler else None
    if any(deal.is_filler != chosen.is_filler for deal in possible):
        doubt = _MIXED if is_known else _SEVERAL
    _close(lambda deal: deal.is_over and deal.is_used)
    return chosen.is_filler, doubt


def _guess() -> tuple[_Deal, bool]:
    """The deal that unknown tensors most likely come from, and whether it was spent already."""
    mine = [deal for deal in open_deals if deal.thread == threading.get_ident()]
    last = mine[-1] if mine and not mine[-1].is_used else open_deals[-1]
    # Steps use a feed's batches up in order, so that one which is read ahead keeps several open.
    due = next((deal for deal in open_deals if deal.feed is last.feed and not deal.is_used), last)
    is_spent = due.is_used or due.is_over
    due.is_used = due.is_guessed = True
    return due if last.is_over else last, is_spent


def _origin(tensor: Tensor) -> _Deal | None:
    # A tensor that was changed in place may hold another batch by now.
    deal, version = _origins.get(tensor, (None, None))
    return deal if version == _version(tensor) else None


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(version_of(tensor))


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in optree.tree_leaves(batch) if isinstance(leaf, Tensor)]


def _close(is_done: Callable[[_Deal], bool]) -> None:
    for deal in [deal for deal in open_deals if is_done(deal)]:
        open_deals.remove(deal)
