"""An object's state in a checkpoint, with each tensor left in its file until it has a place."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from functrain.distributed.dtensor import corner_of, is_sharded, local, why_not_a_block
from functrain.errors import CheckpointError
from functrain.serialization import tree
from functrain.serialization.devices import HOST, Devices
from functrain.serialization.layout import ObjectLayout
from functrain.serialization.safetensors import DTYPES, PAIRS, Reader
from functrain.storage.base import cannot_read
from functrain.tensors import subclasses
from functrain.tensors.memory import bytes_of

_PACKED = (torch.int8, torch.uint8, torch.float8_e8m0fnu, PAIRS)
_READ_AHEAD = 1 << 15  # One read serves many small tensors. Large ones bypass the buffer.


class CheckpointFiles(ExitStack):
    """A verified checkpoint's files, each opened once. `where` names it in errors."""

    def __init__(
        self, where: str, local_copy: Callable[[str], AbstractContextManager[Path]]
    ) -> None:
        super().__init__()
        self.where, self.local_copy = where, local_copy
        self.devices = Devices()
        self._readers: dict[str, Reader] = {}

    def reader(self, file: str) -> Reader:
        if file not in self._readers:
            where = f"{self.where}/{file}"
            try:
                copy = self.local_copy(file)
                stream = self.enter_context(self.enter_context(copy).open("rb", _READ_AHEAD))
                self._readers[file] = Reader(stream, where)
            except OSError as error:
                raise cannot_read(where, error) from error
        return self._readers[file]

    def tensors(self, layout: ObjectLayout) -> dict[str, "StoredTensor"]:
        made: dict[tuple[str, str], Tensor] = {}
        return {
            key: StoredTensor(self, key, {"file": layout["file"]} | described, made)
            for key, described in layout["tensors"].items()
        }

    def outline(self, layout: ObjectLayout) -> Any:
        """The state dict, with a `Stored` for each tensor."""
        tensors = self.tensors(layout)

        def defer(tag: str, body: Any) -> Stored:
            if tag == "tensor":
                return tensors[body]
            return StoredWrapper(tree.join(body, lambda key: tensors[key].new(), defer))

        return tree.join(layout["values"], lambda key: tensors[key].new(), defer)


class StoredTensor:
    """`made` is shared within an object, so that what was one tensor comes back as one."""

    def __init__(
        self,
        files: CheckpointFiles,
        key: str,
        described: Mapping[str, Any],
        made: dict[tuple[str, str], Tensor],
    ) -> None:
        self._files, self._key, self._described, self._made = files, key, described, made
        self.shape, self.dtype = torch.Size(described["shape"]), DTYPES[described["dtype"]]

    def fits(self, live: Any) -> bool:
        """Whether `into` can fill this."""
        if not isinstance(live, Tensor) or torch.nn.parameter.is_lazy(live):
            return False
        is_dense = live.layout == torch.strided and not (live.is_meta or live.is_quantized)
        return is_dense and not subclasses.is_wrapper(live) and live.shape == self.shape

    def into(self, target: Tensor) -> Tensor:
        file = self._described["file"]
        if not ("chunks" in self._described or is_sharded(target)):
            self._files.reader(file).fill(self._key, target)
            return target
        if is_sharded(target) and (found := why_not_a_block(target)):
            raise CheckpointError(f"cannot load {self._key!r} into {found}")
        entire = {"file": file, "key": self._key, "offset": [0] * target.ndim}
        part, corner = local(target.detach()), corner_of(target)
        for chunk in self._described.get("chunks", [entire | {"shape": self.shape}]):
            self._copy_overlap(chunk, part, corner)
        return target

    def _copy_overlap(self, chunk: Mapping[str, Any], part: Tensor, corner: Sequence[int]) -> None:
        if not part.numel():
            return
        within = []
        for dim, (first, length) in enumerate(zip(chunk["offset"], chunk["shape"], strict=True)):
            start = max(first, corner[dim])
            end = min(first + length, corner[dim] + part.shape[dim])
            if start >= end:
                return
            part = part.narrow(dim, start - corner[dim], end - start)
            within.append(start - first)
        self._files.reader(chunk["file"]).fill(chunk["key"], part, within)

    def new(self, like: Any = None, device: torch.device | None = None) -> Tensor:
        """A tensor with the strides that it had, or else sharded as `like` is.

        `device` is where it goes if it came from an accelerator. By default the files decide.
        """
        if is_sharded(like) and like.shape == self.shape:
            return self.into(torch.empty_like(like, dtype=self.dtype, requires_grad=False))
        identity = self._described["file"], self._described.get("same", self._key)
        if identity not in self._made:
            order = self._described.get("order", range(len(self.shape)))
            if device is None:
                live = like.device if isinstance(like, Tensor) else None
                place = self._files.devices.for_tensor(self._described, live)
            else:
                place = device if "device" in self._described else HOST
            empty = torch.empty_permuted(self.shape, list(order), dtype=self.dtype, device=place)
            self._made[identity] = self.into(empty)
        return self._made[identity]


class MeanFiles(CheckpointFiles):
    """Several checkpoints read as one that has their mean, a tensor at a time."""

    def __init__(self, sources: Sequence[tuple[CheckpointFiles, ObjectLayout]]) -> None:
        *earlier, (last, layout) = sources
        super().__init__(last.where, last.local_copy)
        for files, other in earlier:
            if _forms(other) != _forms(layout):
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


def _forms(layout: ObjectLayout) -> dict[str, Any]:
    return {key: (each["dtype"], each["shape"]) for key, each in layout["tensors"].items()}


class _Mean(StoredTensor):
    def __init__(self, last: StoredTensor, earlier: Sequence[StoredTensor]) -> None:
        vars(self).update(vars(last))
        self._last, self._earlier = last, earlier
        self._refuse_if_changed()  # now, while nothing has been loaded

    def into(self, target: Tensor) -> Tensor:
        if self.dtype in _PACKED or not (self.dtype.is_floating_point or self.dtype.is_complex):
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
        if self.dtype in _PACKED and (self.shape.numel() > 1 or self.dtype.is_floating_point):
            ours, theirs = torch.empty((2, *self.shape), dtype=self.dtype, device=HOST)
            self._last.into(ours)
            if not all(bytes_of(each.into(theirs)) == bytes_of(ours) for each in self._earlier):
                raise CheckpointError(
                    f"{self._key!r} is quantized and differs between the checkpoints, so they "
                    "have no mean. Average the weights before you quantize them."
                )


class StoredWrapper:
    """A tensor subclass. It has the methods of a `StoredTensor`."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        self._body, self._parts = body, body["parts"]
        self.shape, self.dtype = torch.Size(body["shape"]), body["dtype"]

    def fits(self, live: Any) -> bool:
        if subclasses.class_name(type(live)) != self._body["class"] or live.shape != self.shape:
            return False
        parts, context = subclasses.take_apart(live)
        return (
            parts.keys() == self._parts.keys()
            and all(
                isinstance(part, Stored)
                and part.fits(parts[key])
                and part.dtype == parts[key].dtype
                for key, part in self._parts.items()
            )
            and tree.is_same(self._body.get("context", context), context)
        )

    def into(self, target: Tensor) -> Tensor:
        for key, part in subclasses.take_apart(target)[0].items():
            self._parts[key].into(part)
        return target

    def new(self, like: Any = None, device: torch.device | None = None) -> Tensor:
        return tree.wrapper(resolve(self._body, None, lambda part, _: part.new(None, device)))


Stored = StoredTensor | StoredWrapper


def resolve(
    outline: Any,
    live: Any = None,
    read: Callable[[Stored, Any], Tensor] = lambda stored, live: stored.new(live),
) -> Any:
    """The value, with `read(stored, live)` for each tensor and what `live` has in its place."""
    if isinstance(outline, Stored):
        return read(outline, live)
    if isinstance(outline, dict):
        peers = live if isinstance(live, Mapping) else {}
        pairs = {resolve(k): resolve(item, peers.get(k), read) for k, item in outline.items()}
        return type(outline)(pairs)
    if type(outline) in (list, tuple) or tree.is_named(outline):
        peers = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        # The live one has the very class, and older checkpoints have plain tuples.
        is_alike = tree.is_named(live) and isinstance(outline, tuple) and len(live) == len(outline)
        is_alike = is_alike and getattr(outline, "_fields", live._fields) == live._fields
        items = (resolve(item, peers.get(i), read) for i, item in enumerate(outline))
        return tree.like(live if is_alike else outline, items)
    return outline


def on_the_host(stored: Stored, live: Any) -> Tensor:
    """A way to `resolve`."""
    return stored.new(live, HOST)


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor | Stored)
