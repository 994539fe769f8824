"""Sharded tensors, through torch.distributed.checkpoint with a storage layer of our own.

Its planners decide which rank writes which chunk, and which pieces a rank reads when the number of
ranks has changed. The chunks go into checksummed safetensors files and their layout into the
manifest, because its stock storage pickles its metadata, checks nothing and is not atomic.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError


def plan_chunks(
    tensors: Mapping[str, torch.Tensor], file: str, ranks: Ranks
) -> tuple[dict[str, torch.Tensor], dict[str, list[Any]]]:
    """The chunks that this rank writes to `file`, and where every chunk of each tensor will be."""
    writer = _Collector(file)
    with _as_our_error("save"):
        metadata = dcp.state_dict_saver.save(
            dict(tensors), storage_writer=writer, process_group=ranks.group, no_dist=ranks.size == 1
        )
    layout: dict[str, list[Any]] = {key: [] for key in tensors}
    for key, chunk in metadata.storage_data:
        layout[key].append(chunk)
    return writer.chunks, layout


def fill(
    targets: Mapping[str, torch.Tensor],
    chunks: Mapping[str, list[Any]],
    read: Callable[[str, str], torch.Tensor],
) -> None:
    """Copy into each target its part of the stored chunks. `read(file, key)` maps one chunk."""
    with _as_our_error("load"):
        reader = _Reader(targets, chunks, read)
        dcp.state_dict_loader.load(dict(targets), storage_reader=reader, no_dist=True)


@contextmanager
def _as_our_error(action: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            yield
    except CheckpointException as error:  # which is not an Exception
        causes = "; ".join(f"{cause!r}" for cause, _ in error.failures.values())
        raise CheckpointError(f"cannot {action} the sharded tensors: {causes}") from error


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _Unplanned:
    """The parts of both storage interfaces that we have no use for."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Collector(_Unplanned, StorageWriter):
    def __init__(self, file: str) -> None:
        self._file = file
        self.chunks: dict[str, torch.Tensor] = {}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def write_data(self, plan: Any, planner: Any) -> Future[Any]:
        results = []
        for item in plan.items:
            tensor, offset = planner.resolve_data(item), list(item.index.offset)
            if tensor.numel():
                key = f"{item.index.fqn}@{','.join(map(str, offset))}"
                self.chunks[key] = tensor.detach()
                place = {"file": self._file, "key": key, "offset": offset, "shape": [*tensor.shape]}
                results.append(WriteResult(item.index, tensor.nbytes, (item.index.fqn, place)))
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = [each.storage_data for of_rank in results for each in of_rank]


class _Reader(_Unplanned, StorageReader):
    def __init__(
        self,
        targets: Mapping[str, torch.Tensor],
        chunks: Mapping[str, list[Any]],
        read: Callable[[str, str], torch.Tensor],
    ) -> None:
        self._targets, self._chunks, self._read = targets, chunks, read

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        def describe(key: str, target: torch.Tensor) -> TensorStorageMetadata:
            chunks = [
                ChunkStorageMetadata(torch.Size(chunk["offset"]), torch.Size(chunk["shape"]))
                for chunk in self._chunks[key]
            ]
            return TensorStorageMetadata(TensorProperties(target.dtype), target.shape, chunks)

        return Metadata({key: describe(key, target) for key, target in self._targets.items()})

    def read_data(self, plan: Any, planner: Any) -> Future[None]:
        for item in plan.items:
            chunk = self._chunks[item.storage_index.fqn][item.storage_index.index]
            spans = zip(item.storage_offsets, item.lengths, strict=True)
            piece = tuple(slice(start, start + length) for start, length in spans)
            target = planner.resolve_tensor(item).detach()
            target.copy_(self._read(chunk["file"], chunk["key"])[piece])
            planner.commit_tensor(item, target)
        return _done(None)
