"""The main rank decides which checkpoint to use, and all ranks share the reading of it."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from attrs import evolve

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.facts import Facts
from functrain.checkpoint.manifest import Manifest
from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError, DamagedCheckpointError

T = TypeVar("T")
Verify = Callable[[Manifest, Iterable[str]], None]
_Order = tuple[Manifest, dict[int, list[str]]]


def on_main_verifying(
    work: Callable[[Verify], T], catalog: Catalog, ranks: Ranks, at_once: int | None
) -> T:
    """As `ranks.on_main`, while the other ranks stand by for `work` to call its argument."""
    if ranks.size == 1:
        return work(catalog.verify)

    def doubts(order: _Order) -> list[list[str]]:
        manifest, shares = order
        mine = shares.get(ranks.rank, [])
        return ranks.on_each(lambda: _doubts(catalog, manifest, mine), at_once=at_once)

    def verify(manifest: Manifest, files: Iterable[str]) -> None:
        order = evolve(manifest, objects={}, random=None), _shares(manifest, files, ranks.size)
        for files in doubts(ranks.on_main(lambda: order)):
            # One rank's bad view of the storage must not get a sound checkpoint set aside.
            catalog.verify(manifest, files)

    def work_and_dismiss() -> T:
        try:
            return work(verify)
        finally:
            ranks.on_main(lambda: None)

    order: _Order | None
    while not ranks.is_main and (order := ranks.on_main(lambda: None)):
        doubts(order)
    return ranks.on_main(work_and_dismiss)


def _shares(manifest: Manifest, files: Iterable[str], ranks: int) -> dict[int, list[str]]:
    """A rank verifies the files that it will load, so that it downloads them once."""
    shares: dict[int, list[str]] = {}
    loads = [0] * ranks
    for file in sorted(files, key=lambda file: -manifest.files[file].size):
        writer = re.search(r"\.(?:rank|own)-(\d+)\.safetensors$", file)
        rank = (
            int(writer[1]) * ranks // manifest.ranks % ranks if writer else loads.index(min(loads))
        )
        loads[rank] += manifest.files[file].size
        shares.setdefault(rank, []).append(file)
    return shares


def _doubts(catalog: Catalog, manifest: Manifest, files: list[str]) -> list[str]:
    """The files from the first that fails."""
    for index, file in enumerate(files):
        try:
            catalog.verify(manifest, [file])
        except CheckpointError:
            return files[index:]
    return []


def until_sound(
    facts: Facts,
    decide: Callable[[Facts], tuple[Manifest | None, T]],
    objects: Collection[str],
    verify: Verify,
) -> T:
    """`decide` chooses a checkpoint to resume from, and is asked again if that proves damaged."""
    while True:
        chosen, result = decide(facts)
        if chosen is None:
            return result
        try:
            verify(chosen, chosen.files_for(objects, streams=True))
            return result
        except DamagedCheckpointError as error:
            facts = facts.with_damage(chosen.name, str(error))
