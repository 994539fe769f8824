"""Tells a step whether a plain batch is a filler, which only keeps its rank in step with others.

On several ranks a feed marks the tensors that it gives, so a batch says itself what it is. One
without a mark is real, unless a feed has just dealt a round with fillers: it might then have been
made from one, and the step asks on every rank.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakSet

import optree
import torch
from attrs import define
from torch import Tensor

from functrain.errors import DataError
from functrain.tensors.batches import MicroBatches, fields_of, map_leaves
from functrain.tensors.torch_private import version_of

_MARK = "functrain_is_filler"


@define(eq=False)
class ShortRound:
    """A step in which some rank has a filler. It counts for as long as its feed holds on to it."""

    batch: Any
    is_filler: bool

    def __attrs_post_init__(self) -> None:
        _short_rounds.add(self)


_short_rounds: WeakSet[ShortRound] = WeakSet()


def marked(batch: Any, *, is_filler: bool) -> Any:
    """A filler gets new tensor objects, since the batch that it repeats is real."""
    batch = map_leaves(_alias, batch) if is_filler else batch
    for tensor in _tensors(batch):
        setattr(tensor, _MARK, (is_filler, _version(tensor)))
    return batch


def _alias(leaf: Tensor) -> Tensor:
    return leaf.view_as(leaf) if leaf.requires_grad else leaf.detach()


def as_micro_batches(batch: Any) -> MicroBatches:
    """What a step was given, as a group of one or more batches with its fillers last."""
    is_group = isinstance(batch, MicroBatches)
    if not _has_ranks() or (is_group and batch.fillers):
        return batch if is_group else MicroBatches((batch,))
    if is_group:  # which a user may have made of plain batches
        kinds = [bool(_is_filler(each)) for each in batch]
        order = sorted(range(len(batch)), key=kinds.__getitem__)
        return MicroBatches((batch[n] for n in order), sum(kinds))
    if (is_filler := _is_filler(batch)) is None and _short_rounds:
        raise DataError(
            "the step cannot tell whether its batch is a filler, which must weigh nothing. A rank "
            "gets one where the batches do not go round, and this batch is not as a feed gave it. "
            "Change batches with Feed(transform=) or Feed(device=), or inside loss_fn. Pass one "
            "that is from no feed as MicroBatches([batch])."
        )
    return MicroBatches((batch,), int(bool(is_filler)))


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_filler(batch: Any) -> bool | None:
    """None if it does not say."""
    # A tensor that was changed in place may hold another batch by now.
    marks = ((getattr(each, _MARK, None), each) for each in _tensors(batch))
    kinds = {mark[0] for mark, each in marks if mark and mark[1] == _version(each)}
    if len(kinds) > 1:
        raise DataError(
            "this batch holds both one feed's filler, which must weigh nothing, and another's real "
            "batch. Give the feeds one length, or pass the two as MicroBatches([one, other])."
        )
    if kinds or next(_tensors(batch), None) is not None:
        return next(iter(kinds), None)
    return next((each.is_filler for each in list(_short_rounds) if each.batch is batch), None)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(version_of(tensor))


def _tensors(batch: Any) -> Iterator[Tensor]:
    for leaf in optree.tree_leaves(batch):
        if isinstance(leaf, Tensor):
            yield leaf
        elif named := leaf if isinstance(leaf, Mapping) else fields_of(leaf):
            yield from _tensors(list(named.values()))
