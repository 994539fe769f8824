"""A run's feeds: which they are, what a checkpoint has of each, and whether they can go on.

A feed is the run's if it is among the objects, is given to `runner.batches`, or is read with the
run's state. Each is compared with what was saved as soon as that can be right:

    before the load      its layout and its samples. Under `runner.batches`, its order too
    at its first read    all the rest, since a loop or the load may first change its dataset
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from functrain.checkpoint.resume_plan import ResumePlan
from functrain.core.checks import counted
from functrain.core.declaration import SKIPS, declaration_of
from functrain.core.events import EpochEnded, RunStarted
from functrain.core.reducer import Policy, reduce
from functrain.core.serialize import encode
from functrain.core.state import TrainState
from functrain.core.triggers import amounts_in
from functrain.data import parts
from functrain.data.feed import Feed
from functrain.data.readers import READERS
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError
from functrain.serialization.objects import Cursor
from functrain.tensors.rng import derive_seed, peek_seed

Saved = Mapping[str, Any]

_NO_FEED_TO_SKIP = "a policy skips batches, and the loop reads no feed. Use runner.batches(loader)."


class Hooks(NamedTuple):
    """What a running run does for its feeds. Each refusal raises, unless it is accepted."""

    #: The state that its loop has now, or None while it evaluates or saves.
    state: Callable[[], TrainState | None]
    refuse_resume: Callable[[Sequence[str]], None]
    refuse_data: Callable[[Sequence[str]], None]
    #: Hears of a feed that was taken up after the start.
    take_up: Callable[[Feed], None]
    note_place: Callable[[Saved], None]


def without_a_position(
    state: TrainState, *, has_feed: bool, goes_by_epochs: bool, ranks: tuple[int, int]
) -> list[str]:
    """Why a run cannot go on from `state`, if no feed has saved where the data stood."""
    where = f"{counted(state.batch, 'step')} into epoch {state.epoch}"
    if not state.batch:
        return []
    if has_feed:
        return [f"it was saved {where} with no feed, so this one cannot know what was seen"]
    advice = "Read the data with runner.batches(loader). A loop that finds its own place can accept"
    if goes_by_epochs:
        return [f"it was saved {where}, and no feed goes on from there. {advice}"]
    if ranks[0] != ranks[1]:
        change = f"on {counted(ranks[0], 'rank')}, and has {ranks[1]} and no feed"
        return [f"it was saved {where} {change}. {advice}"]
    return []


class Feeds(Cursor):
    """`own` are the run's objects. This joins them, to save the feeds that have no name there."""

    def __init__(
        self, own: dict[str, Any], policy: Policy, ranks: Ranks, *, is_hosted: bool
    ) -> None:
        self._own, self._policy, self._ranks, self._is_hosted = own, policy, ranks, is_hosted
        self._known = {name: each for name, each in own.items() if isinstance(each, Feed)}
        self._driven: Feed | None = None
        # A loop may make a feed for each epoch, so only the newest is kept alive.
        self._later: list[weakref.ref[Feed]] = []
        self._newest: Feed | None = None
        self._new_at, self._comes_and_goes = (-1, 0), False
        self._hooks: Hooks | None = None
        self._has_stepped = False
        self._numbers: weakref.WeakKeyDictionary[Feed, int] = weakref.WeakKeyDictionary()
        self._new_numbers = itertools.count()
        #: What was saved of each known feed, and of others that no feed has claimed so far.
        self._saved: dict[Feed, Saved] = {}
        self._unclaimed: list[Saved] = []
        self._entries: list[Saved] = []
        self._problems: dict[str, list[str]] = {}
        self._begin_anew, self.waited = False, 0.0

    def carry(self, feed: Feed) -> None:
        """The run itself is to read this one, so nothing can change it before its first batch."""
        self._driven = feed
        if feed not in self._known.values():
            self._known[self.KEY], self._own[self.KEY] = feed, self

    @property
    def known(self) -> list[Feed]:
        return list(self._known.values())

    def _all(self) -> list[Feed]:
        return [*self._known.values(), *filter(None, (each() for each in self._later))]

    def _unnamed(self) -> list[Feed]:
        named = [each for name, each in self._known.items() if name != self.KEY]
        return [each for each in self._all() if each not in named]

    # Starting: `open`, `objections`, `seek`, `settle`, and once the run is running, `watch`.

    def open(self) -> None:
        """Before a stage's handler has changed any dataset."""
        READERS.add(self)
        for feed in self._known.values():
            self._ranks.all_do(partial(self._look_at, feed))

    def _look_at(self, feed: Feed) -> None:
        if not self._is_restored(feed):
            feed._built.look_at_content()

    def _is_restored(self, feed: Feed) -> bool:
        """Whether its batches may depend on one of the objects, which a load will change."""
        others = {id(each) for each in self._own.values() if not isinstance(each, Cursor)}
        if not others or feed._dealer.source.is_list:
            return False
        return any(id(each) in others for each in parts.reachable(feed._loader))

    def objections(self, plan: ResumePlan, cursors: Mapping[str, Saved]) -> list[str]:
        """What can be told without reading on. `cursors` are those in the checkpoint."""
        record = plan.bookmarks.get("data", {})
        self._resumed, self._is_fork = plan.state, bool(plan.forked)
        self._is_first_start = plan.origin is None
        self._ranks_then = plan.load.ranks if plan.load else self._ranks.size
        # Before format 3, a feed's seed was 0 by default, and only one in `objects` was saved.
        self._seed = record.get("seed") if plan.origin else self._ranks.on_main(peek_seed)
        self._is_told = not plan.origin or record.get("feeds") is not None
        self._comes_and_goes = record.get("comes and goes", False)
        saved = dict(cursors if plan.load else record.get("feeds") or {})  # a host's own checkpoint
        unnamed = saved.pop(self.KEY, {})
        self._saved = {e: saved.pop(name) for name, e in self._known.items() if saved.get(name)}
        first = {key: each for key, each in unnamed.items() if key != "others"}
        self._unclaimed = [e for e in (first, *unnamed.get("others", ()), *saved.values()) if e]
        self._had_feeds = self._ranks.any(self._saved or self._unclaimed)
        self._problems = {}
        for name, feed in self._known.items():
            if feed not in self._saved and (found := self._claim(feed, self._unclaimed)):
                self._saved[feed] = found
            if feed not in self._saved:
                self._problems[name] = self._for_a_new_feed(feed, plan.state)
            elif not self._must_wait(feed):
                self._problems[name] = feed._objections(self._saved[feed])
        if not self._known and self._is_told and not self._had_feeds and self._trains_on():
            return self._for_no_feed()
        return self._reasons()

    def _must_wait(self, feed: Feed) -> bool:
        return feed._ranks.any(self._saved[feed].get("is changing") or self._is_restored(feed))

    def _claim(self, feed: Feed, or_else: Sequence[Saved]) -> Saved:
        """What was saved of this feed: the first that fits it, or else the first of some others."""
        is_sole = len(self._unclaimed) == 1 and or_else
        fitting = (each for each in self._unclaimed if is_sole or not feed._objections(each))
        found = next(fitting, or_else[0] if or_else else {})
        self._unclaimed = [each for each in self._unclaimed if each is not found]
        return found

    def _for_a_new_feed(self, feed: Feed, state: TrainState) -> list[str]:
        """One that counts in steps from the epoch's start is right if it has done so all along."""
        if self._is_first_start and state.batch and feed._dealer.source.shuffles_by_the_seed():
            where = f"{counted(state.batch, 'step')} into an epoch"
            return [f"it is taken over {where} that was shuffled at random. Leave out batch="]
        may_have_been_there = not self._is_told and self._ranks_then == self._ranks.size
        if self._had_feeds or may_have_been_there or not self._trains_on():
            return []
        return without_a_position(state, has_feed=True, goes_by_epochs=True, ranks=(1, 1))

    def _for_no_feed(self) -> list[str]:
        if self._is_hosted or any(map(_keeps_a_position, self._own.values())):
            return []
        state, ranks = self._resumed, (self._ranks_then, self._ranks.size)
        by_epochs = bool(state.epoch or self._due(state)) or _names_epochs(self._policy)
        return without_a_position(state, has_feed=False, goes_by_epochs=by_epochs, ranks=ranks)

    def _trains_on(self) -> bool:
        """Whether the run is to take further steps from a checkpoint."""
        state = self._resumed
        if self._is_first_start:  # whose state may have been adopted, with its steps in the epoch
            return False
        return not state.stopped or not reduce(self._policy, state, RunStarted())[0].stopped

    def _reasons(self) -> list[str]:
        return [
            text if name == self.KEY else f"{name!r}: {text}"
            for name, problems in self._problems.items()
            for text in problems
        ]

    def seek(self) -> list[str]:
        """Bring the feeds to their places. This gives all objections, if it has found any more."""
        is_news, seeds = False, self._shared_seeds()
        for name, feed in self._known.items():
            feed._dealer.source.is_wary = self._is_fork
            if name not in self._problems:
                feed._hold(self._saved[feed])
            elif not self._problems[name]:
                feed._go_on(self._saved.get(feed, {}), None if feed in self._saved else seeds[name])
                if feed is self._driven and self._trains_on():
                    self._problems[name] = feed._seek(self._resumed)
                    is_news = bool(self._problems[name])
        return self._reasons() if self._ranks.any(is_news) else []

    def _shared_seeds(self) -> dict[str, int]:
        """Ranks in different groups need the same batches, and may have drawn different seeds."""
        mine = {name: self._seed_for(self._known[name], n) for n, name in enumerate(self._known)}
        return mine | self._ranks.on_main(lambda: mine)

    def _seed_for(self, feed: Feed, number: int) -> int:
        if self._seed is None:
            return 0
        return derive_seed(self._seed, number) >> 15 if feed._is_seed_open else feed._own_seed

    def settle(self) -> None:
        """The objections have been accepted, so those feeds give their data from its start."""
        mine = {name for name, problems in self._problems.items() if problems}
        names = self._ranks.combine(mine, set.union)
        for name, feed in self._known.items():
            if name in names:
                feed._begin_anew(self._saved.get(feed, {}), self._resumed)
        self._begin_anew = bool(names)

    def ends_its_epoch(self, state: TrainState) -> bool:
        """Whether new data should begin a new epoch. It must not be the end of the run."""
        is_cut = self._begin_anew and state.batch and state.epoch == self._resumed.epoch
        if not is_cut or state.stopped or self._is_hosted:
            return False
        return not reduce(self._policy, state, EpochEnded())[0].stopped

    @property
    def have_changed(self) -> bool:
        """Whether the batches to come are not those that followed the checkpoint before."""
        return any(each._has_changed for each in self._known.values())

    def watch(self, hooks: Hooks) -> None:
        self._hooks = hooks

    # Running.

    def meet(self, feed: Feed, state: TrainState) -> bool:
        if (hooks := self._hooks) is None:
            return False
        is_known = feed in self._known.values()
        if not (is_known or _is_the_loops(state, hooks.state())):
            return False
        feed._expects_fillers = feed._dealer.will_fall_short and _names_epochs(self._policy)
        is_new, is_free = not is_known or feed._is_held, False
        saved, problems = self._saved.get(feed, {}), list[str]()
        if not is_known:
            self._look_at(feed)
            saved = self._claim(feed, self._due(state))
            is_free = self._comes_and_goes and not state.batch
        if is_new and not (saved or self._has_stepped):
            problems = self._for_a_new_feed(feed, state)
        if is_new and not problems:
            feed._dealer.source.is_wary = self._is_fork
            problems = feed._go_on(saved, None if saved else self._seed_of_a_new(feed, state))
        if problems := problems or feed._seek(state):
            if not is_free:
                hooks.refuse_resume(problems)
            feed._begin_anew(saved, state)
        if is_new or problems:
            hooks.take_up(feed)
        if not is_known:
            self._comes_and_goes |= self._has_stepped and not state.batch
            self._later = [*(each for each in self._later if each()), weakref.ref(feed)]
            self._newest = feed
        return True

    def _seed_of_a_new(self, feed: Feed, state: TrainState) -> int:
        number = self._new_at[1] + 1 if self._new_at[0] == state.step else 0
        self._new_at = state.step, number
        feed._is_seed_open |= feed._ranks.size < self._ranks.size  # other groups need the same
        return self._seed_for(feed, len(self._known) + number)

    def _due(self, state: TrainState) -> list[Saved]:
        """Those that gave the last batch before the checkpoint, and should give the next."""
        if self._has_stepped or (self._comes_and_goes and not state.batch):
            return []
        now = [self._resumed.step - 1, state.stage]
        reads = ((each, each.get("read", now)) for each in self._unclaimed)
        return [each for each, (step, stage) in reads if step >= now[0] and stage == state.stage]

    def note_place(self, feed: Feed, place: Saved) -> None:
        if self._hooks is not None:
            number = self._numbers.setdefault(feed, next(self._new_numbers))
            self._hooks.note_place(encode({"number": number, **place}))

    def is_read_beyond(self, state: TrainState) -> bool:
        """Whether the loop has asked a feed for a later batch than this state's."""
        reads = (each._read_at for each in self._all() if each._read_at and not state.skipping)
        return any((each.epoch, each.batch) > (state.epoch, state.batch) for each in reads)

    def skipped(self, state: TrainState) -> int:
        """How many steps' data the feed has passed over, since it was read for this state."""
        for feed in self._all():
            if feed._skipped[0] == (feed._position_at(state), state.skipping):
                return feed._skipped[1]
        return 0

    def object_to(self, problems: Sequence[str]) -> None:
        assert self._hooks is not None
        self._hooks.refuse_data(problems)

    def check_first_step(self) -> None:
        """On every rank. Only now is it known that the loop reads no feed."""
        assert self._hooks is not None
        is_unsaid = (
            self._resumed.batch and not self._known and (self._had_feeds or not self._is_told)
        )
        if is_unsaid and not self._ranks.any(self._later):
            problems, refuse = self._for_no_feed(), self._hooks.refuse_resume
            self._ranks.all_do(lambda: refuse(problems) if problems else None)
        self._has_stepped = self._is_told = True
        skips = any(each.startswith(SKIPS) for each in declaration_of(self._policy).manages)
        if skips and not self._ranks.any(self._all()):
            raise ConfigError(_NO_FEED_TO_SKIP)

    def gave_fillers(self, step: int) -> bool:
        """Whether all that this rank was given for the step after `step` was fillers."""
        read = [each for each in self._all() if each._read_at and each._read_at.step == step]
        return bool(read) and all(each._gave_filler for each in read)

    def end_round(self) -> None:
        """What the steps get from now on is not made from the batches dealt so far."""
        for feed in self._all():
            feed._round = None

    def close(self) -> None:
        READERS.discard(self)
        for feed in self._all():
            feed._leave()
        self._hooks = None

    def release(self) -> None:
        """A loader's workers take seconds to end if they are left to the garbage collector."""
        self.close()
        self._known, self._saved, self._driven, self._newest = {}, {}, None, None

    # Saving.

    def join_objects(self) -> None:
        """On every rank, before a save. Perhaps only some of them read a feed."""
        if self.KEY not in self._own and self._ranks.any(self._unnamed() or self._unclaimed):
            self._own[self.KEY] = self

    def _note_save(self, state: TrainState) -> None:
        for feed in (feeds := self._unnamed()):
            feed._note_save(state)
        self._entries = [*(e.state_dict() | _last_read(e) for e in feeds), *self._left(state)]

    def _left(self, state: TrainState) -> list[Saved]:
        return [each for each in self._unclaimed if each["epoch"] == state.epoch]

    def state_dict(self) -> dict[str, Any]:
        return _as_one(self._entries)

    def places(self, state: TrainState) -> dict[str, Any]:
        """As JSON, by name. The first of those without a name has the "others"."""
        found = {
            name: _of_any_rank(e._place(state))
            for name, e in self._known.items()
            if name != self.KEY
        }
        read = (each._place(state) | _last_read(each) for each in self._unnamed())
        unnamed = [*map(_of_any_rank, (*read, *self._left(state)))]
        return found | ({self.KEY: _as_one(unnamed)} if unnamed else {})

    def bookmarks(self, state: TrainState) -> dict[str, Any]:
        """A host's own checkpoint has only these. Without "feeds", the run may have had others."""
        feeds = self.places(state) if self._is_told else None
        return {"seed": self._seed, "feeds": feeds, "comes and goes": self._comes_and_goes}


def _as_one(entries: Sequence[Saved]) -> dict[str, Any]:
    first, *others = entries or [{}]
    return {**first, "others": others} if others else dict(first)


def _of_any_rank(saved: Saved) -> dict[str, Any]:
    """Without what is no JSON, and what another rank has otherwise."""
    place = {key: each for key, each in saved.items() if key not in ("mark", "content")}
    own = () if place["layout"]["is_shared"] else ("length", "subsets", "batches")
    return place | {"layout": place["layout"] | dict.fromkeys(own)}


def _last_read(feed: Feed) -> dict[str, Any]:
    return {"read": [feed._read_at.step, feed._read_at.stage]} if feed._read_at else {}


def _is_the_loops(state: TrainState, current: TrainState | None) -> bool:
    """A loop may have edited its state, or read ahead. Another's has not its clock."""
    if current is None or state is current:
        return current is not None
    return state.elapsed == current.elapsed > 0 and state.step >= current.step


def _names_epochs(policy: Policy) -> bool:
    declared = declaration_of(policy)
    units = [
        unit
        for each in (declared, *declared.stages.values())
        for unit in (*each.limits, *(u for t in each.triggers for u, _ in amounts_in(t)))
    ]
    return "epochs" in units


def _keeps_a_position(value: object) -> bool:
    """Whether this object is a loader, a sampler or a stream, or holds one."""
    if isinstance(value, nn.Module | Cursor) or hasattr(value, "param_groups"):
        return False
    if isinstance(value, Iterable):
        return True
    return any(isinstance(e, DataLoader | Sampler | IterableDataset) for e in parts.contents(value))
