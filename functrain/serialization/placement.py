"""Decides which rank writes each tensor of an object, and lays out what every rank had.

Nothing is assumed to be replicated. Ranks report a digest of all the bytes of each tensor, or of
their part of it, and whatever is equal is written once. A layout describes the main rank's object.
Under "ranks" it has how each other rank's differs from that, or from the rank that it is "like".
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import xxhash

from functrain.distributed.dtensor import corner_of, is_sharded, local, mesh_mark
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError
from functrain.serialization import safetensors
from functrain.serialization.devices import describe_device
from functrain.serialization.layout import ObjectLayout
from functrain.tensors.digests import replica_digest
from functrain.tensors.memory import memory_of

_FILE = "{}.safetensors"
# An object's name has no dot, so these cannot collide with an object's file.
_OWN_FILE = "{}.own-{}.safetensors"
_SHARD_FILE = "{}.rank-{}.safetensors"

TensorsByFile = dict[str, dict[str, torch.Tensor]]


class Part(NamedTuple):
    """One rank's object. `details` is what the manifest needs to tell later whether it fits.

    `buffers` are the keys of a module's tensors that are not parameters.
    """

    details: dict[str, Any]
    skeleton: Any
    tensors: dict[str, torch.Tensor]
    buffers: list[str] | None = None


class _Piece(NamedTuple):
    """What a rank has of one tensor. Only a sharded one has a mesh and a place."""

    described: str
    content: str
    mesh: str | None = None
    corner: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()


class _Report(NamedTuple):
    outline: dict[str, Any]
    pieces: dict[str, _Piece]
    buffers: list[str] | None


def place(
    parts: Mapping[str, Part], ranks: Ranks, home: torch.device | None = None
) -> tuple[dict[str, ObjectLayout], TensorsByFile]:
    """The layouts, which only the main rank gets, and the tensors that this rank writes.

    `home` is the accelerator that has the weights.
    """
    layouts: dict[str, ObjectLayout] = {}
    files: TensorsByFile = {_FILE.format(name): {} for name in parts if ranks.is_main}

    def report() -> dict[str, _Report]:
        return {name: _report(part, ranks, home) for name, part in parts.items()}

    is_whole = not any(any(map(is_sharded, part.tensors.values())) for part in parts.values())
    reports = {} if is_whole and ranks.size == 1 else ranks.all_do(report)
    mark = xxhash.xxh3_128_digest(ascii(reports).encode()) if is_whole else ranks.rank
    if ranks.same(mark) and is_whole:
        # One process, or copies as under DDP: the main rank has it all, and needs no plan.
        for name, part in parts.items() if ranks.is_main else ():
            layouts[name] = _layout(name, _outline(part), _describe_all(part.tensors, home))
            files[_FILE.format(name)] = part.tensors
        return layouts, files
    everyone = ranks.gather_on_main(reports)

    def decide() -> dict[str, dict[int, int]]:
        plans = {name: _Plan(name, [each[name] for each in everyone]) for name in parts}
        layouts.update({name: plan.layout() for name, plan in plans.items()})
        return {name: plan.writes() for name, plan in plans.items()}

    for name, writes in ranks.on_main(decide).items():
        for index, (key, piece) in enumerate(reports[name].pieces.items()):
            if writes.get(ranks.rank, 0) >> index & 1:
                file, inside = _address(name, key, piece, ranks.rank)
                files.setdefault(file, {})[inside] = local(parts[name].tensors[key])
    return layouts, files


def _outline(part: Part) -> dict[str, Any]:
    return part.details | {"values": part.skeleton}


def _layout(name: str, outline: dict[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    return outline | {"file": _FILE.format(name), "tensors": tensors}


def _address(name: str, key: str, piece: _Piece, writer: int) -> tuple[str, str]:
    """The file for a piece, and its key there."""
    if piece.mesh:
        return _SHARD_FILE.format(name, writer), f"{key}@{','.join(map(str, piece.corner))}"
    return _OWN_FILE.format(name, writer) if writer else _FILE.format(name), key


def _report(part: Part, ranks: Ranks, home: torch.device | None) -> _Report:
    marks: dict[Any, str] = {}
    texts: dict[int, str] = {}
    pieces = {}
    for key, described in _describe_all(part.tensors, home).items():
        tensor: Any = part.tensors[key]
        text = texts[id(described)] = texts.get(id(described)) or json.dumps(described)
        if not is_sharded(tensor):
            pieces[key] = _Piece(text, replica_digest(tensor) if ranks.size > 1 else "")
            continue
        mesh, mine = tensor.device_mesh, local(tensor)
        marks[mesh] = marks.get(mesh) or mesh_mark(tensor)
        is_cut = not any(each.is_replicate() for each in tensor.placements)
        content = "" if is_cut and mesh.size() == ranks.size else replica_digest(mine)
        pieces[key] = _Piece(text, content, marks[mesh], corner_of(tensor), tuple(mine.shape))
    return _Report(_outline(part), pieces, part.buffers)


def _describe_all(
    tensors: Mapping[str, torch.Tensor], home: torch.device | None
) -> dict[str, dict[str, Any]]:
    """A file has each tensor contiguous and on its own, so the rest of how it was is noted here.

    Models repeat a few forms many times, and tensors of one form share its description.
    """
    describe, found = cache(partial(_describe, home)), {}
    by_address: dict[int, list[str]] = defaultdict(list)
    for key, tensor in tensors.items():
        if is_sharded(tensor) or not tensor.numel():
            found[key] = describe(tensor.dtype, tensor.shape, (), tensor.device)
        else:
            found[key] = describe(tensor.dtype, tensor.shape, tensor.stride(), tensor.device)
            by_address[tensor.data_ptr()].append(key)
    firsts: dict[Any, str] = {}
    for key in (key for keys in by_address.values() if len(keys) > 1 for key in keys):
        if (first := firsts.setdefault(memory_of(tensors[key]), key)) != key:
            found[key] = found[key] | {"same": first}
    return found


def _describe(
    home: torch.device | None,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    device: torch.device,
) -> dict[str, Any]:
    described: dict[str, Any] = {"dtype": safetensors.DTYPE_CODES[dtype], "shape": [*shape]}
    order = sorted(range(len(strides)), key=lambda dim: (-strides[dim], -shape[dim]))
    if order != sorted(order) and 0 not in strides:
        described["order"] = order
    return described | describe_device(device, home)


class _Plan:
    """For one object. Ranks that have the same tensor share one description of it, by identity."""

    def __init__(self, name: str, reports: Sequence[_Report]) -> None:
        self._name, self._reports = name, reports
        self._writes: dict[int, set[str]] = defaultdict(set)
        self._load: Counter[int] = Counter()
        self._described: list[dict[str, Any]] = [{} for _ in reports]
        holders: dict[str, dict[int, _Piece]] = defaultdict(dict)
        for rank, report in enumerate(reports):
            for key, piece in report.pieces.items():
                holders[key][rank] = piece
        for key, pieces in holders.items():
            self._place_whole(key, {n: each for n, each in pieces.items() if not each.mesh})
            self._place_shards(key, {n: each for n, each in pieces.items() if each.mesh})

    def _place_whole(self, key: str, pieces: Mapping[int, _Piece]) -> None:
        writers: dict[str, int] = {}
        known: dict[_Piece, Any] = {}
        for rank, piece in pieces.items():
            if (writer := writers.setdefault(piece.content, rank)) == rank:
                self._writes[rank].add(key)
            if piece not in known:
                file = {"file": _address(self._name, key, piece, writer)[0]} if writer else {}
                known[piece] = json.loads(piece.described) | file
            self._described[rank][key] = known[piece]

    def _place_shards(self, key: str, pieces: Mapping[int, _Piece]) -> None:
        blocks = {n: p._replace(mesh=None) for n, p in pieces.items() if math.prod(p.shape)}
        copies: dict[_Piece, list[int]] = defaultdict(list)
        grids: dict[str | None, dict[Any, _Piece]] = {each.mesh: {} for each in pieces.values()}
        for rank, block in blocks.items():
            copies[block].append(rank)
            grids[pieces[rank].mesh].setdefault(block.corner, block)
        chunks = {}
        for block, ranks in copies.items():
            writer = min(ranks, key=self._load.__getitem__)
            self._load[writer] += math.prod(block.shape)
            self._writes[writer].add(key)
            file, inside = _address(self._name, key, pieces[writer], writer)
            place = {"offset": [*block.corner], "shape": [*block.shape]}
            chunks[block] = {"file": file, "key": inside, **place}
        known: dict[Any, Any] = {}
        by_mesh: dict[Any, Any] = {}
        for rank, piece in pieces.items():
            grid, block = grids[piece.mesh], blocks.get(rank)  # type: ignore[assignment]
            # Replicas may have drifted apart, and then each gets back its own part.
            own = {block.corner: block} if block and block != grid[block.corner] else {}
            if (variant := (piece.mesh, *own.values())) not in by_mesh:
                mine = tuple(each for _, each in sorted((grid | own).items()))
                described = json.loads(piece.described)
                self._check_covered(key, described["shape"], mine)
                described["chunks"] = [chunks[each] for each in mine]
                by_mesh[variant] = known.setdefault((piece.described, mine), described)
            self._described[rank][key] = by_mesh[variant]

    def _check_covered(self, key: str, shape: list[int], blocks: Collection[_Piece]) -> None:
        if sum(math.prod(each.shape) for each in blocks) != math.prod(shape):
            raise CheckpointError(
                f"cannot save {self._name!r}: this run's ranks have only a part of {key!r}. The "
                "runner's group= must hold every rank over which a tensor is sharded."
            )

    def writes(self) -> dict[int, int]:
        """For each rank, a bit for each piece in its report: whether it writes that one."""
        return {
            rank: sum(
                (key in keys) << index for index, key in enumerate(self._reports[rank].pieces)
            )
            for rank, keys in self._writes.items()
        }

    def layout(self) -> ObjectLayout:
        reports, others = self._reports, {}
        twins: dict[Any, int] = {}
        kin: dict[Any, int] = {}
        for rank, described in enumerate(self._described):
            outline = json.dumps(reports[rank].outline)
            identities = {key: id(each) for key, each in sorted(described.items())}
            shards = (identities[key] for key in identities if "chunks" in described[key])
            twin = twins.setdefault((outline, *identities.values()), rank)
            relative = kin.setdefault((outline, *shards), rank)
            if twin:
                others[str(rank)] = self._difference(
                    rank, next(n for n in (twin, relative, 0) if n < rank)
                )
        tensors = {key: self._described[0][key] for key in reports[0].pieces}
        layout = _layout(self._name, reports[0].outline, tensors)
        if others:
            layout["ranks"] = others
            if reports[0].buffers is not None:
                layout["buffers"] = sorted({key for each in reports for key in each.buffers or ()})
            meshes = [{piece.mesh for piece in each.pieces.values()} - {None} for each in reports]
            if any(each != meshes[0] for each in meshes):
                layout["meshes"] = [sorted(map(str, each)) for each in meshes]
        return layout

    def _difference(self, rank: int, base: int) -> ObjectLayout:
        ours, theirs = self._reports[rank].outline, self._reports[base].outline
        own = {key: ours.get(key) for key in ours | theirs if ours.get(key) != theirs.get(key)}
        known = self._described[base]
        own["tensors"] = {k: v for k, v in self._described[rank].items() if v is not known.get(k)}
        return own | ({"like": base} if base else {})
