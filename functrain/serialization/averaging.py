"""Several checkpoints read as one that has their mean, a tensor at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functrain.distributed.dtensor import local
from functrain.errors import CheckpointError
from functrain.serialization.layout import ObjectLayout
from functrain.serialization.stored import CheckpointFiles, StoredTensor


class MeanFiles(CheckpointFiles):
    """The files of the last of `sources`, whose tensors are those of all, averaged."""

    def __init__(self, sources: Sequence[tuple[CheckpointFiles, ObjectLayout]]) -> None:
        *earlier, (last, layout) = sources
        super().__init__(last.where, last.local_copy)
        for files, other in earlier:
            if _outline(other) != _outline(layout):
                raise CheckpointError(
                    f"{files.where} and {last.where} do not have the same "
                    "tensors, shapes and types, so they have no mean. Choose from one stage."
                )
        self._earlier = [self.enter_context(files).tensors(other) for files, other in earlier]

    def tensors(self, layout: ObjectLayout) -> dict[str, StoredTensor]:
        found = super().tensors(layout)
        if not self._earlier:
            return found
        return {
            key: _Mean(last, [each[key] for each in self._earlier]) for key, last in found.items()
        }


def _outline(layout: ObjectLayout) -> dict[str, Any]:
    return {key: (each["dtype"], each["shape"]) for key, each in layout["tensors"].items()}


class _Mean(StoredTensor):
    def __init__(self, last: StoredTensor, earlier: Sequence[StoredTensor]) -> None:
        vars(self).update(vars(last))
        self._last, self._earlier = last, earlier
        self._refuse_if_changed()  # now, while nothing has been loaded

    def into(self, target: Tensor) -> Tensor:
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return self._last.into(target)
        part = torch.empty_like(target.detach(), dtype=self.dtype)
        wide = torch.complex128 if self.dtype.is_complex else torch.float64
        first = local(self._last.into(part)).to("cpu", wide, copy=True)
        # As distances from one of them, so that a weight that never changed keeps its bits.
        distance = torch.zeros_like(first)
        for each in self._earlier:
            other = local(each.into(part)).to("cpu", wide)
            distance += torch.where(other == first, 0, other - first)
        mean = first.add_(distance.div_(len(self._earlier) + 1))
        local(target.detach()).copy_(mean.to(self.dtype))
        return target

    def _refuse_if_changed(self) -> None:
        """A counter, such as BatchNorm's, is the last one's. Packed weights have no mean."""
        if self.shape.numel() > 1 and self.dtype in (torch.int8, torch.uint8):
            ours, theirs = torch.empty((2, *self.shape), dtype=self.dtype)
            self._last.into(ours)
            if not all(each.into(theirs).equal(ours) for each in self._earlier):
                raise CheckpointError(
                    f"{self._key!r} is quantized and differs between the checkpoints, so they "
                    "have no mean. Average the weights before you quantize them."
                )
