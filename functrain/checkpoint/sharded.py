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

from functrain.checkpoint.tensor_file import Reader
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError

_ONLY = "tensor"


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


def fill(target: torch.Tensor, chunks: list[Any], reader: Callable[[str], Reader]) -> None:
    """Copy into `target` its part of the stored chunks. `reader` opens one of their files."""
    with _as_our_error("load"):
        source = _Reader(target, chunks, reader)
        dcp.state_dict_loader.load({_ONLY: target}, storage_reader=source, no_dist=True)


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
        self, target: torch.Tensor, chunks: list[Any], reader: Callable[[str], Reader]
    ) -> None:
        self._target, self._chunks, self._reader = target, chunks, reader

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        chunks = [
            ChunkStorageMetadata(torch.Size(chunk["offset"]), torch.Size(chunk["shape"]))
            for chunk in self._chunks
        ]
        properties = TensorProperties(self._target.dtype)
        return Metadata({_ONLY: TensorStorageMetadata(properties, self._target.shape, chunks)})

    def read_data(self, plan: Any, planner: Any) -> Future[None]:
        for item in plan.items:
            chunk = self._chunks[item.storage_index.index]
            target = planner.resolve_tensor(item).detach()
            self._reader(chunk["file"]).fill(chunk["key"], target, item.storage_offsets)
            planner.commit_tensor(item, target)
        return _done(None)
