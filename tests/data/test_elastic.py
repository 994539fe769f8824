"""A position survives a change of batch size, accumulation, workers and ranks, or is refused."""

import itertools
import os
import random
from random import Random

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import functrain as ft
from functrain import history, policies, schedules
from functrain.errors import ConfigError, DataError, ProgramChanged
from tests.data.starts import files_in, flat, in_pieces, start
from tests.ranks import run_ranks
from tests.stored.feeds import Lazy
from tests.toy import Toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning:functrain")


class Counting(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class Buckets(data.IterableDataset):
    """Samples wait in a buffer that its state leaves out."""

    def __init__(self, size):
        self.size, self.at = size, 0

    def __iter__(self):
        waiting = [[], [], []]
        while self.at < self.size:
            bucket = waiting[self.at**2 % 7 % 3]
            bucket.append(self.at)
            self.at += 1
            if len(bucket) == 5:
                yield from (bucket.pop(torch.randint(len(bucket), ())) for _ in range(4))
        self.at = 0
        yield from itertools.chain(*waiting)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Remembers(data.Sampler):
    def __init__(self, size):
        self.order, self.generator, self.passes = list(range(size)), Random(0), 0

    def __iter__(self):
        self.passes += 1
        self.generator.shuffle(self.order)
        return iter(self.order[self.passes :] + self.order[: self.passes])


KINDS = ("shuffled", "in order", "divided", "stream", "buffered", "remembers", "split", "seeds")


def draw_feed(random, kind, size, group):
    """A feed, and what it has that decides whether a run can go on with it."""
    batch, workers = random.randint(1, 6), random.choice([0, 0, 0, 0, 0, 0, 1, 2])
    workers = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    luck = random.choice([1, 1, 2]) if kind in ("split", "seeds") else 0
    if kind in ("stream", "buffered"):
        loader = data.DataLoader((Counting if kind == "stream" else Buckets)(size), batch)
    else:
        rows, sampler = range(size), Remembers(size) if kind == "remembers" else None
        if kind == "divided":
            sampler = data.DistributedSampler(rows, ranks, rank, seed=7)
        if kind == "split":  # as a process with no seed would have it
            rows = data.random_split(
                range(2 * size), [size] * 2, torch.Generator().manual_seed(luck)
            )[0]
        is_shuffled = sampler is None and kind != "in order"
        loader = data.DataLoader(rows, batch, is_shuffled, sampler, **workers)
    # As a schedule, it gives MicroBatches even for 1, and those say which are fillers.
    base, slope = random.randint(1, 3), random.choice([0, 0, 0.4])
    ramp = {"accumulate": lambda step: base + slope * (step % 4)}
    return ft.Feed(loader, seed=luck if kind == "seeds" else None, group=group, **ramp), luck


def stop_and_change_at_random(root, seeds):
    groups, refusals = [dist.new_group(list(range(size))) for size in (1, 2, 3)], 0
    for seed in seeds:
        random, lucks, state = Random(seed), [], ft.TrainState()
        kind, folder = KINDS[seed % len(KINDS)], root / str(seed)
        size = 6 * random.randint(8, 16) if kind == "divided" else random.randint(40, 100)
        epochs = [[], []]
        while state.epoch < 2:
            group, layout = random.choice(groups), Random(random.random())
            steps, luck = state.step + random.randint(1, 9), None
            if group != dist.GroupMember.NON_GROUP_MEMBER:
                torch.seed()
                (feed, luck), seen = draw_feed(layout, kind, size, group), []
                if lucks and luck != lucks[0]:
                    with pytest.raises(ProgramChanged, match="\n  data "):
                        start(folder, feed, group=group, seen=seen, steps=steps, epochs=2)
                    assert not seen
                    refusals += 1
                else:
                    start(folder, feed, group=group, seen=seen, steps=steps, epochs=state.epoch + 1)
                epochs[state.epoch] += flat(seen)
            dist.broadcast_object_list(shared := [luck], 0)
            lucks, state = lucks + shared, ft.read_state(folder)
            dist.barrier()
        dist.all_gather_object(everyone := [None] * 3, epochs)
        first, second = (sorted(flat(each)) for each in zip(*everyone, strict=True))
        assert first == second and len(first) == len(set(first)) == size, f"seed {seed}"
    return refusals


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 48), marks=pytest.mark.long)])
def test_every_sample_is_seen_once_or_the_start_is_refused_whatever_changes(tmp_path, seeds):
    assert run_ranks(stop_and_change_at_random, 3, tmp_path, seeds, timeout=900)[0] > 0


def shuffled(batch, size=1000, **options):
    return ft.Feed(data.DataLoader(range(size), batch, shuffle=True), **{"seed": 0} | options)


def test_a_run_that_stops_at_row_400_goes_on_at_row_400_and_then_as_any_other(tmp_path):
    whole = flat(start(tmp_path / "whole", shuffled(4), epochs=2))
    before = flat(start(tmp_path / "cut", shuffled(4), steps=100))
    assert before + flat(start(tmp_path / "cut", shuffled(8), epochs=2)) == whole


def test_a_sampler_that_draws_as_it_goes_keeps_its_order(tmp_path):
    def feed(batch):
        return ft.Feed(data.DataLoader(range(11), batch, sampler=Lazy()), seed=0)

    whole = flat(start(tmp_path / "whole", feed(1), epochs=1))
    pieces = start(tmp_path / "cut", feed(1), steps=9), start(tmp_path / "cut", feed(7), epochs=1)
    assert flat(flat(pieces)) == whole


@pytest.mark.parametrize(
    "batches",
    [[[n] for n in range(12)], data.DataLoader(range(12), batch_sampler=[[n] for n in range(12)])],
    ids=["list", "batch sampler"],
)
def test_batches_that_cannot_be_cut_stay_whole_as_accumulate_changes(tmp_path, batches):
    first = start(tmp_path, ft.Feed(batches, accumulate=3), steps=2)
    assert flat(first + start(tmp_path, ft.Feed(batches), epochs=1)) == list(range(12))


def test_a_ramp_is_rounded_and_resumes_exactly(tmp_path):
    def feed():
        return shuffled(2, 30, accumulate=schedules.linear(start=0.2, end=3, steps=4))

    whole = start(tmp_path / "whole", feed(), steps=12)
    assert [len(step) for step in whole[:8]] == [2, 2, 4, 4, 6, 6, 6, 6]
    assert in_pieces(tmp_path / "cut", feed, [3, 7, 9, 12]) == whole
    with pytest.raises(DataError, match="accumulate is a schedule"):
        _ = feed().steps_per_epoch
    with pytest.raises(ConfigError, match="accumulate at step 0"):
        shuffled(2, accumulate=lambda step: float("nan")).at(ft.TrainState())


def streamed(batch=2, workers=0):
    return ft.Feed(data.DataLoader(Counting(40), batch, num_workers=workers))


def rows_of(rows, **options):
    return ft.Feed(data.DataLoader(rows, 4, **options), seed=0)


class Table(data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def split(seed):
    return data.random_split(range(80), [40, 40], torch.Generator().manual_seed(seed))[0]


def mixed(seed):
    return Random(seed).sample(range(40), 40)


CHANGES = {
    "seed: 0 -> 1": lambda new: shuffled(4, 40, seed=new),
    "had 40 samples, and has 36": lambda new: shuffled(4, 40 - 4 * new),
    "another order": lambda new: rows_of(range(40), shuffle=not new),
    "another order for": lambda new: rows_of(
        range(80), sampler=data.SubsetRandomSampler(split(new).indices)
    ),
    "Subset has other indices": lambda new: rows_of(data.ConcatDataset([split(new)])),
    "its samples are others": lambda new: rows_of(Table(mixed(new))),
    "samples are others": lambda new: rows_of(Table(mixed(new)), num_workers=1),
    "are others": lambda new: ft.Feed([[row] for row in mixed(new)]),
    "had 6 batches": lambda new: ft.Feed(list(torch.arange(12).split(2 + new))),
    "had 0 workers and has 2": lambda new: streamed(workers=2 * new),
    "order depends on them": lambda new: streamed(2 + new, workers=1),
    "another kind": lambda new: ft.Feed(list("abcdefgh") if new else iter("abcdefgh")),
    "another batch at 0": lambda new: ft.Feed(iter(torch.tensor(mixed(new)).split(2))),
    "another batch at 2": lambda new: ft.Feed([n + new * (n > 1)] for n in range(9)),
    "ends after 2 batches": lambda new: ft.Feed(data.DataLoader(Counting(40 - 36 * new), 2)),
}


@pytest.mark.parametrize("told", CHANGES)
def test_data_that_cannot_go_on_is_refused_before_anything_is_loaded_or_written(tmp_path, told):
    start(tmp_path, CHANGES[told](0), objects={"model": torch.nn.Linear(1, 1)}, steps=3)
    files, model = files_in(tmp_path), torch.nn.Linear(1, 1)
    weight = model.weight.item()
    with pytest.raises(ProgramChanged, match=f'(?s)\n  data   .*{told}.*accept=\\["data"\\]'):
        start(tmp_path, CHANGES[told](1), objects={"model": model}, steps=5)
    assert (files_in(tmp_path), model.weight.item()) == (files, weight)


@pytest.mark.parametrize("is_fork", [False, True])
@pytest.mark.parametrize("told", CHANGES)
def test_accepted_data_and_a_forks_begin_a_new_epoch_and_lose_nothing(tmp_path, told, is_fork):
    folder, accept = tmp_path / "run", [] if is_fork else ["data"]
    start(tmp_path / "parent" if is_fork else folder, CHANGES[told](0), steps=3)
    if is_fork:
        ft.fork(tmp_path / "parent", folder)
    seen = start(folder, CHANGES[told](1), accept=accept, steps=4)
    state = ft.read_state(folder)
    assert (state.epoch, state.batch) == (1, 1)
    assert history.replay(policies.stop_after(steps=4), folder).state.epoch == 1
    seen += start(folder, CHANGES[told](1), epochs=2)
    assert sorted(flat(seen)) == sorted(flat(start(tmp_path / "new", CHANGES[told](1), epochs=1)))


def test_new_data_in_the_last_epoch_is_trained_on_and_does_not_end_the_run(tmp_path):
    start(tmp_path, shuffled(4, 40), steps=3)
    seen = start(tmp_path, shuffled(4, 20), accept=["data"], steps=5, epochs=1)
    assert sorted(flat(seen + start(tmp_path, shuffled(3, 20), epochs=1))) == list(range(20))


def test_another_split_is_refused_between_epochs_too(tmp_path):
    start(tmp_path, rows_of(split(0)), epochs=1)
    with pytest.raises(ProgramChanged, match="random_split with no seed"):
        start(tmp_path, rows_of(split(1)), epochs=2)


class Varying(Table):
    """The same data, as another process on another machine has it."""

    def __init__(self, process):
        super().__init__(range(8))
        self.process, self.generator = process, Random(process)

    def __getitem__(self, index):
        image = torch.arange(9.0) * (index + 1) * (1 + 1e-7 * self.process)
        noise = self.generator.random(), int.from_bytes(os.urandom(4)), random.random()
        return {"id": index, "image": image, "path": f"/{self.process}/{index}.png", "noise": noise}


def test_rounding_augmentation_and_a_files_folder_do_not_make_data_another(tmp_path):
    seen = [start(tmp_path, data.DataLoader(Varying(n), 2, True), steps=n) for n in (1, 2, 4)]
    assert sorted(flat(flat(seen))) == list(range(8))


def test_a_batch_sampler_of_ones_own_may_change_between_epochs(tmp_path):
    def feed(size):
        batches = [each.tolist() for each in torch.arange(12).split(size)]
        return data.DataLoader(range(12), batch_sampler=batches)

    start(tmp_path, feed(2), epochs=1)
    assert start(tmp_path, feed(4), steps=7) == [[0, 1, 2, 3]]
    with pytest.raises(ProgramChanged, match="another order"):
        start(tmp_path, feed(3), epochs=2)


def test_a_stream_goes_on_with_one_worker_as_with_none(tmp_path):
    seen = start(tmp_path, streamed(), steps=3) + start(tmp_path, streamed(workers=1), epochs=1)
    assert flat(seen) == list(range(40))


def test_any_layout_may_change_between_epochs(tmp_path):
    start(tmp_path, streamed(), epochs=1)
    assert flat(start(tmp_path, streamed(5, workers=1), epochs=2)) == list(range(40))


def test_a_loop_of_ones_own_checkpoints_its_feed_and_a_rollback_leaves_it(tmp_path):
    def run(batch, steps):
        toy, feed, seen = Toy(tmp_path), shuffled(batch, 40), []
        objects = {"model": toy.model, "feed": feed}
        policy = ft.chain(
            policies.recover(ft.every(steps=2)), policies.keep_latest(ft.every(steps=1))
        )
        with ft.Runner(policy, tmp_path, objects=objects, trackers=[]) as runner:
            state = runner.start()
            while state.step < steps and (batch := feed.at(state)) is not None:
                seen += batch.tolist()
                state = runner.step(state, {"loss": torch.nan if state.step == 4 else 1.0})
        return seen

    assert sorted(run(2, 3) + run(3, 99)) == list(range(40))


def test_a_resumed_feed_is_still_a_function_of_the_state(tmp_path):
    start(tmp_path, shuffled(4), steps=5)
    resumed, fresh = shuffled(8), shuffled(8)
    (sixth,) = start(tmp_path, resumed, steps=6)
    for state in (ft.TrainState(batch=2), ft.TrainState(epoch=1, batch=5)):
        assert torch.equal(resumed.at(state), fresh.at(state))
    assert resumed.at(ft.TrainState(batch=5)).tolist() == sixth


def test_a_feed_is_the_same_one_under_fit_and_under_a_name(tmp_path):
    seen = start(tmp_path, shuffled(4, 40), steps=2)
    seen += start(tmp_path, feed := shuffled(3, 40), objects={"data": feed}, steps=5)
    assert sorted(flat(seen + start(tmp_path, shuffled(2, 40), epochs=1))) == list(range(40))


def test_one_feed_serves_several_starts_and_then_another_run(tmp_path):
    once = ft.Feed(iter([[n] for n in range(9)]))
    assert flat(in_pieces(tmp_path / "once", lambda: once, [2, 5])) == list(range(5))
    start(tmp_path / "first", shuffled(4), steps=5)
    start(tmp_path / "first", feed := shuffled(8), steps=6)
    assert start(tmp_path / "second", feed, steps=9) == start(
        tmp_path / "new", shuffled(8), steps=9
    )


def test_a_change_of_batch_size_excuses_the_live_check(tmp_path):
    def run(batch, steps):
        feed = shuffled(batch)
        with ft.Runner(
            policies.keep_latest(ft.every(steps=2)), tmp_path, objects={"feed": feed}, trackers=[]
        ) as runner:
            state = runner.start()
            while state.step < steps:
                state = runner.step(state, {"loss": feed.at(state).float().mean()})
        return state.step

    assert (run(4, 3), run(8, 4)) == (3, 4)


class Strided(data.Sampler):
    def __init__(self, size):
        self.rank, self.num_replicas, self.size = dist.get_rank(), 2, size

    def __len__(self):
        return len(list(iter(self)))

    def __iter__(self):
        return iter(range(self.rank, self.size, 2))


def loaders_that_differ_by_rank(root):
    rank = dist.get_rank()
    strided = ft.Feed(data.DataLoader(range(7), sampler=Strided(7)), accumulate=lambda step: 1)
    assert flat(start(root / "split", strided, epochs=1)) == list(range(rank, 7, 2))
    model = torch.nn.Identity()
    loader = data.DataLoader(range(7), sampler=Strided(7))
    assert ft.mean_metrics(model, loader, lambda model, batch: {"id": batch}) == {"id": 3}

    with pytest.raises(DataError, match=r"different lengths, \[4, 5\].*sharded=True"):
        ft.Feed(data.DataLoader(range(4 + rank)))
    for own in (
        data.DataLoader(range(rank, 8, 2)),
        data.DataLoader(range(rank, 8, 2), num_workers=1),
        data.DataLoader(split(rank)),
        data.DataLoader(range(40), sampler=mixed(rank)),
        [[rank]],
    ):
        with pytest.raises(DataError, match=r"give different batches.*sharded=True"):
            ft.Feed(own)
    with pytest.raises(DataError, match="give different batches"):
        shuffled(4, seed=rank)
    ft.Feed(data.DataLoader(Varying(rank), shuffle=True))

    for stream in (Counting(6 * rank), iter([[rank]])):
        with pytest.raises(DataError, match="give different batches"):
            start(
                root / "stream",
                data.DataLoader(stream) if isinstance(stream, Counting) else stream,
                epochs=1,
            )
    with pytest.raises(DataError, match="give different batches"):
        ft.mean_metrics(model, iter([torch.tensor([rank])]), lambda model, batch: {"id": batch})

    def own(shift=0):
        return ft.Feed(data.DataLoader(range(rank + shift, 20 + shift, 2)), sharded=True)

    start(root / "sharded", own(), steps=2)
    with pytest.raises(ProgramChanged, match="its samples are others"):
        start(root / "sharded", own(shift=rank), steps=3)
    start(root / "ended", own(), epochs=1)
    uneven = ft.Feed(iter([[n] for n in range(1 + 2 * rank)]), sharded=True, accumulate=lambda _: 1)
    assert start(root / "uneven", uneven, epochs=1) == ([[0], [], []], [[0], [1], [2]])[rank]


def test_loaders_that_differ_by_rank_lose_nothing_and_never_hang(tmp_path):
    run_ranks(loaders_that_differ_by_rank, 2, tmp_path)
    with pytest.raises(ProgramChanged, match="the ranks were 2 and are 1"):
        start(tmp_path / "sharded", ft.Feed(data.DataLoader(range(20)), sharded=True), steps=3)
    alone = ft.Feed(data.DataLoader(range(20)), sharded=True)
    assert flat(start(tmp_path / "ended", alone, epochs=2)) == list(range(20))
