"""`compare`: a row for each run, from its status. Only the curves need whole journals."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attrs import frozen

from functrain.checkpoint.catalog import FOLDER, Catalog
from functrain.core.config import config_changes, leaves
from functrain.core.description import as_text
from functrain.core.printing import without_addresses
from functrain.core.redaction import redact
from functrain.errors import ConfigError, FunctrainError, RunFolderError
from functrain.history.pictures import plot_runs
from functrain.history.readers.policies import is_among
from functrain.history.readers.sources import read
from functrain.history.recording import Recording
from functrain.history.status import Status, read_status
from functrain.history.summary import RunSummary
from functrain.journal.format import FILE_NAME as JOURNAL
from functrain.storage.base import Location, is_url
from functrain.trackers.values import flat_config

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEEPEST = 4


@frozen
class Comparison:
    """What `compare` returns. `runs` has a `RunSummary` for each."""

    runs: tuple[RunSummary, ...]

    def parting(self, metric: str | None = None) -> tuple[int, dict[str, list[float]]] | None:
        """The first step at which two runs' metrics differ, and both values of those that do.

        It is None if they agree wherever both have a value. `metric` leaves out all the others,
        such as timings. This reads the journals.
        """
        if len(self.runs) != 2:
            raise ConfigError(f"parting is for two runs, and there are {len(self.runs)}")
        ours, theirs = (_by_step(read(each.location), metric) for each in self.runs)
        other = next(theirs, None)
        for step, values in ours:
            while other and other[0] < step:
                other = next(theirs, None)
            if other and other[0] == step:
                pairs = {k: [values[k], other[1][k]] for k in values if k in other[1]}
                if differing := {k: each for k, each in pairs.items() if not _is_same(*each)}:
                    return step, differing
        return None

    def plot(
        self, path: str | os.PathLike[str] | None = None, metric: str | None = None
    ) -> "Figure":
        """Draw each run's `metric` over its rate, and save the picture to any `path`.

        By default the metric is the one that most of them rank by, or else "loss".
        """
        return plot_runs(self.runs, path, metric)


def compare(*runs: Location, storage_options: Mapping[str, Any] | None = None) -> Comparison:
    """Set runs side by side. It changes nothing, so they may be alive.

    Each of `runs` is a run's folder, a folder with runs somewhere in it, or a storage's URL, for
    which fsspec is given `storage_options`.
    """
    if not runs:
        raise ConfigError("compare needs a run, or a folder of runs")
    found: dict[str, Status] = {}
    for given in runs:
        catalog = Catalog(given, storage_options)
        root = catalog.storage.root
        inner = [] if root is None or _is_run(root) else list(_runs_in(root, _DEEPEST))
        if root and not inner and not _is_run(root):
            raise RunFolderError(f"{given} is not a run's folder, and has none in it.")
        if not inner:
            location = str(root.resolve()) if root else catalog.storage.describe("")[:-1]
            found[location] = read_status(catalog)
        for folder in inner:
            try:
                found[str(folder.resolve())] = read_status(Catalog(folder))
            except (FunctrainError, OSError) as error:  # one must not hide the others
                warnings.warn(f"leaving out {folder}: {error}", stacklevel=2)
    return Comparison(tuple(_summaries(found)))


def _is_run(folder: Path) -> bool:
    return (folder / JOURNAL).is_file() or any((folder / FOLDER).glob("step-*/manifest.json"))


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    for inner in sorted(folder.glob("[!.]*/")) if depth else ():
        yield from [inner] if _is_run(inner) else _runs_in(inner, depth - 1)


def _summaries(found: Mapping[str, Status]) -> Iterator[RunSummary]:
    local = [each for each in found if not is_url(each)]
    top = os.path.commonpath([Path(each).parent for each in local]) if local else ""
    names = {each: os.path.relpath(each, top) for each in local}
    configs = {location: leaves(redact(each.config), "/") for location, each in found.items()}
    first = next(iter(configs.values()), {})
    keys = {key for config in configs.values() for key in config_changes(first, config)}
    chains = [each.policy for each in found.values()]
    shared = (
        [one for one in chains[0] if all(is_among(one, each) for each in chains)] if chains else []
    )
    for location, each in found.items():
        parent = each.parent.folder if each.parent else None
        if parent and parent not in found:  # the runs may have been moved together
            beside = str(Path(location).with_name(Path(parent).name or "-"))
            parent = beside if beside in found and not Path(parent).exists() else parent
        own = flat_config({key: value for key, value in configs[location].items() if key in keys})
        yield RunSummary(
            name=names.get(location, location),
            location=location,
            status=each.status,
            step=each.step,
            stage=each.state.stage,
            time=each.time,
            best=each.state.best,
            parent=None if parent is None else names.get(parent, parent),
            forked_at=each.parent.step if each.parent else None,
            settings={
                key: without_addresses(value) if isinstance(value, str) else value
                for key, value in own.items()
            },
            policies=tuple(as_text(one) for one in each.policy if not is_among(one, shared)),
        )


def _by_step(recording: Recording, metric: str | None) -> Iterator[tuple[int, dict[str, float]]]:
    points: Iterable[tuple[int, Mapping[str, float]]] = recording._points()
    if metric is not None:
        curve: Sequence[Sequence[Any]] = recording.curve(metric)
        points = ((step, {metric: value}) for step, value in zip(*curve, strict=True))
    for step, group in groupby(points, key=itemgetter(0)):
        yield step, {name: value for _, values in group for name, value in values.items()}


def _is_same(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))
