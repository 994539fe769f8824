"""`batch_at`: the batch of any step, from a run's journal and its feed."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from functrain.core import checks
from functrain.core.events import (
    BatchesSkipped,
    EpochEnded,
    Evaluated,
    StepEnded,
)
from functrain.core.reducer import advance
from functrain.core.serialize import decode
from functrain.core.state import TrainState, replace
from functrain.data import fingerprints
from functrain.data.dealing import Dealer
from functrain.data.feed import Feed
from functrain.data.indexed import Indexed
from functrain.data.loading import rebuilt
from functrain.data.position import Anchor, BatchLayout, Start
from functrain.data.streams import Stream
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, DataError, HistoryError
from functrain.history.readers.journal import JournalRecording
from functrain.history.readers.sources import read
from functrain.tensors import rng
from functrain.tensors.batches import MicroBatches
from functrain.tensors.digests import digest

Place = Mapping[str, Any]

_NO_WORKERS = {
    "num_workers": 0,
    "timeout": 0,
    "multiprocessing_context": None,
    "prefetch_factor": None,
}
_KNOWN = {
    "step",
    "epoch",
    "batch",
    "counts",
    "evaluations",
    "elapsed",
    "progress",
    "stage",
    "stages",
}


class FoundBatch(NamedTuple):
    """The `batch` as the step got it, and the `indices` of its samples in the loader's dataset.

    For a list of batches they are places in that list, and for a stream None.
    """

    batch: Any
    indices: list[Any] | None


def batch_at(run: str | os.PathLike[str], feed: Any, step: int, *, rank: int = 0) -> FoundBatch:
    """The batch of update number `step` of the run in the folder `run`, as `rank` had it.

    `feed` is the run's `Feed` or loader, made anew. The run's seed, batch size, accumulation and
    ranks are used, and it needs no checkpoint, no model and no other process. From map-style data
    it loads that batch, and one more and a few samples to check that the feed is the run's.
    """
    recording, step = read(run), checks.whole("step", step)
    if not isinstance(recording, JournalRecording):
        raise HistoryError(f"{run} is no functrain run's folder, so its batches are not known")
    if not recording.start.step < step <= recording.last_step:
        first, last = recording.start.step + 1, recording.last_step
        raise ConfigError(f"the run has the steps {first} to {last}, and no step {step}")
    with rng.shielded():
        feed = feed if isinstance(feed, Feed) else Feed(feed)
        notes = _notes_before(recording, step)
        place = _place_of(feed, notes, step)
        layout = BatchLayout(**place["layout"])
        if checks.whole("rank", rank, minimum=0) >= layout.ranks:
            had = checks.counted(layout.ranks, "rank")
            raise ConfigError(f"at step {step} the feed served {had}, so it had no rank {rank}")
        _check_first_batch(recording, feed, place)
        state = replace(_state_before(recording, step), stages=tuple(place["stages"]))
        return _recall(feed, place, state, rank)


def _notes_before(recording: JournalRecording, step: int) -> list[Place]:
    """For each feed of the start that took this step, all that its notes say up to there."""
    began = [s for s in recording.segments if s.note["state"]["step"] < step]
    for note in began[-1].places:
        if "unknown" in note and note["step"] < step:
            raise HistoryError(
                f"the batch of step {step} is not known, since {note['unknown']}. To see it, "
                "rewind to an earlier step, and look at the batches as that fork trains on."
            )
    latest: dict[int, dict[str, Any]] = {}
    orders: dict[tuple[int, int], Any] = {}
    for note in (decode(dict(each)) for segment in began for each in segment.places):
        if note.get("order") and note["step"] < step:
            orders[note["layout"]["seed"], note["epoch"]] = note["order"]
    for note in (decode(dict(each)) for each in began[-1].places if each["step"] < step):
        first = note | {"orders": orders}
        latest[note["number"]] = latest.get(note["number"], first | {"first": first}) | note
    if not latest:
        raise HistoryError(
            f"no feed gave the batch of step {step}, or the run is from before journal format 3"
        )
    return list(latest.values())


def _place_of(feed: Feed, notes: list[Place], step: int) -> Place:
    """A loop may make a feed for each epoch, or read several at once."""
    problems = {note["number"]: _mismatch(feed, note) for note in notes}
    fitting = [note for note in notes if not problems[note["number"]]]
    if not fitting:
        raise DataError(f"this feed is not the run's: {problems[notes[-1]['number']]}.")
    newest = [note for note in fitting if note["step"] == max(each["step"] for each in fitting)]
    seeded = [note for note in newest if note["layout"]["seed"] == feed._own_seed]
    if len({note["layout"]["seed"] for note in seeded or newest}) > 1:
        seeds = sorted({note["layout"]["seed"] for note in newest})
        raise DataError(f"several feeds read this data at step {step}. Give a seed= of {seeds}.")
    return (seeded or newest)[0]


def _mismatch(feed: Feed, note: Place) -> str | None:
    then, now = BatchLayout(**note["layout"]), feed._dealer.layout()
    if then.kind != now.kind:
        return "its loader is of another kind"
    if feed._is_seed_given and then.seed != now.seed:
        return f"its seed is {now.seed}, and the run's was {then.seed}"
    if not then.is_shared and then.ranks > 1:
        return None  # the notes are about the first rank's own data
    if then.length != now.length:
        return f"its length is {now.length}, and the run's was {then.length}"
    if then.subsets != now.subsets:
        return "a Subset has other indices, as after a random_split with no seed"
    loader = feed._loader
    if fingerprints.has_other_content(note["content"], fingerprints.content(loader), loader):
        return "its samples are others, or in another order"
    return None


def _check_first_batch(recording: JournalRecording, feed: Feed, place: Place) -> None:
    """Only a whole batch shows another collate function, augmentation, transform or stream."""
    first = place["first"]
    if first["sketch"] and (first["layout"]["is_shared"] or first["layout"]["ranks"] == 1):
        where = {"epoch": first["epoch"], "batch": first["batch"], "stages": tuple(first["stages"])}
        state = replace(_state_before(recording, first["step"] + 1), **where)
        batch = _recall(feed, first, state, 0).batch
        batch = batch[0] if isinstance(batch, MicroBatches) else batch
        if fingerprints.differ(first["sketch"], fingerprints.sketch(batch)):
            raise DataError(
                f"this feed is not the run's: it gives another batch for step {state.step + 1}. "
                "Its collate function, augmentation or transform differs, or draws without a seed."
            )


def _state_before(recording: JournalRecording, step: int) -> TrainState:
    state = recording.start
    for event in recording.events():
        if type(event) is StepEnded and state.step + 1 == step:
            break
        if type(event) in (StepEnded, EpochEnded, BatchesSkipped, Evaluated):
            state = advance(state, event)
    return state


def _recall(feed: Feed, place: Place, state: TrainState, rank: int) -> FoundBatch:
    layout, anchor = BatchLayout(**place["layout"]), Anchor.from_plain(place)
    start, steps = Start(state.epoch), state.batch
    if anchor.start.epoch == state.epoch:
        start, steps = anchor.start, steps - anchor.batch
    start = start.after(steps * place["size"] * layout.width, layout.batch_size)
    order = place["orders"].get((layout.seed, state.epoch))
    loader = _as_it_was(feed._loader, layout, rank, place["has_workers"])
    dealer = Dealer(loader, Ranks(), split=layout.is_split and not layout.is_shared)
    with dealer.source.on_trial() as dealer.source:
        source, is_checked = dealer.source, layout.is_shared or not rank
        if isinstance(source, Indexed):
            source.seed = layout.seed
            if source.order_may_vary and order:
                start = start._replace(mark={"since": order["since"]})
            elif (
                is_checked and place["order"] and not source.is_order(place["order"], anchor.start)
            ):
                raise _other_order()
        before = digest(source.generator_states())
        found = dealer.recall(start, place["size"], rank, layout)
        if isinstance(source, Indexed) and digest(source.generator_states()) != before:
            raise DataError(
                "the dataset or the collate function draws from a generator of its own, and the "
                "run had no workers, so a batch depends on all before it. To see it, rewind to an "
                "earlier step, and look at the batches as that fork trains on."
            )
        if order and is_checked and source.order_may_vary and not source.is_order(order, start):
            raise _other_order()
    if found is None:
        raise DataError(f"rank {rank} had no batch of its own at step {state.step + 1}")
    group, jobs = found
    real, indices = range(len(group) - group.fillers), None
    if source.is_list:
        indices = [
            start.batches + (rank + n * layout.width if layout.width > 1 else n) for n in real
        ]
    elif not isinstance(source, Stream):
        each = (jobs[n][1] for n in real)
        indices = [i for one in each for i in (one if isinstance(one, list | tuple) else [one])]
    group = feed._transformed(group, _Counters(state), layout.seed, rank)  # type: ignore[arg-type]
    is_lone = place["size"] == 1 and feed._ramp is None
    return FoundBatch(group[0] if is_lone else group, indices)


def _other_order() -> DataError:
    return DataError("this feed is not the run's: it gives its samples in another order.")


def _as_it_was(loader: Any, layout: BatchLayout, rank: int, had_workers: bool) -> Any:
    """With the batch size and workers of the time, and a `DistributedSampler` for that rank."""
    if not isinstance(loader, DataLoader) or type(loader.batch_sampler) is not BatchSampler:
        return loader
    batcher = loader.batch_sampler
    sampler: Any = batcher.sampler
    if layout.kind == "Stream":
        if layout.batch_size in (0, batcher.batch_size) and max(layout.workers, 1) == max(
            loader.num_workers, 1
        ):
            return loader
        raise DataError(
            f"at that step the stream had batches of {layout.batch_size} and {layout.workers} "
            "workers. Give a loader that has those."
        )
    if layout.is_split and layout.is_shared:
        if type(sampler) is not DistributedSampler:
            raise DataError("this feed is not the run's, which had a DistributedSampler.")
        options = {name: getattr(sampler, name) for name in ("shuffle", "seed", "drop_last")}
        sampler = DistributedSampler(sampler.dataset, layout.width, rank, **options)
    elif batcher.batch_size == layout.batch_size and had_workers == bool(loader.num_workers):
        return loader
    batcher = BatchSampler(sampler, layout.batch_size, batcher.drop_last)
    # A dataset's own generators are seeded for each batch in a worker, and only there.
    options = {"num_workers": 1} if had_workers else _NO_WORKERS
    return rebuilt(
        loader, loader.dataset, batch_sampler=batcher, generator=loader.generator, **options
    )


class _Counters:
    """What a journal alone tells of a state. The rest would take the run's policy."""

    def __init__(self, state: TrainState) -> None:
        self._state = state

    def __getattr__(self, name: str) -> Any:
        if name not in _KNOWN:
            raise DataError(f"the feed's transform reads state.{name}, which batch_at cannot know")
        return getattr(self._state, name)
