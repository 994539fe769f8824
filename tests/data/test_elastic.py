"""A position survives a change of batch size, accumulation, workers and ranks, or says that not."""

import warnings
from random import Random

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import functrain as ft
from functrain import policies, schedules
from functrain.errors import ConfigError, DataError, ResumeWarning
from tests.data.starts import flat, in_pieces, start
from tests.ranks import run_ranks
from tests.stored.feeds import Lazy
from tests.toy import Toy

pytestmark = pytest.mark.filterwarnings("error::functrain.errors.ResumeWarning")


class Counting(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


def draw_feed(random, kind, size, group):
    batch, workers = random.randint(1, 6), random.choice([0, 0, 0, 0, 1, 2])
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if kind == "stream":
        loader = data.DataLoader(Counting(size), batch)
    elif kind == "divided":
        sampler = data.DistributedSampler(range(size), ranks, rank, seed=7)
        loader = data.DataLoader(range(size), batch, sampler=sampler, num_workers=workers)
    else:
        loader = data.DataLoader(range(size), batch, kind == "shuffled", num_workers=workers)
    # As a schedule, it gives MicroBatches even for 1, and those say which are fillers.
    base, slope = random.randint(1, 3), random.choice([0, 0, 0.4])
    return ft.Feed(loader, seed=5, accumulate=lambda step: base + slope * (step % 4), group=group)


def stop_and_change_at_random(root, trials):
    warnings.simplefilter("error", ResumeWarning)
    groups = [dist.new_group(list(range(size))) for size in (1, 2, 3)]
    for seed in range(trials):
        random, mine, steps = Random(seed), [], 0
        kind = ("shuffled", "in order", "divided", "stream")[seed % 4]
        size = 6 * random.randint(8, 25) if kind == "divided" else random.randint(40, 150)
        for is_last in (False, False, False, False, True):
            group, steps = random.choice(groups), steps + random.randint(1, 3)
            layout = Random(random.random())
            if group != dist.GroupMember.NON_GROUP_MEMBER:
                limits = {"epochs": 1} | ({} if is_last else {"steps": steps})
                feed = draw_feed(layout, kind, size, group)
                mine += flat(start(root / str(seed), feed, group=group, **limits))
            dist.barrier()
        dist.all_gather_object(everyone := [None] * 3, mine)
        assert sorted(flat(everyone)) == list(range(size)), f"seed {seed}"


@pytest.mark.parametrize("seeds", [3, pytest.param(12, marks=pytest.mark.long)])
def test_every_sample_is_seen_once_whatever_changes_at_each_stop(tmp_path, seeds):
    run_ranks(stop_and_change_at_random, 3, tmp_path, seeds, timeout=400)


def shuffled(batch, size=1000, **options):
    return ft.Feed(data.DataLoader(range(size), batch, shuffle=True), **options)


def test_a_run_that_stops_at_row_400_goes_on_at_row_400_and_then_as_any_other(tmp_path):
    whole = flat(start(tmp_path / "whole", shuffled(4), epochs=2))
    before = flat(start(tmp_path / "cut", shuffled(4), steps=100))
    assert before + flat(start(tmp_path / "cut", shuffled(8), epochs=2)) == whole


def test_a_sampler_that_draws_as_it_goes_keeps_its_order(tmp_path):
    def feed(batch):
        return ft.Feed(data.DataLoader(range(11), batch, sampler=Lazy()))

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


CHANGES = {
    "seed was 0 and is 1": (lambda: shuffled(4), lambda: shuffled(4, seed=1)),
    "had 1000 samples and is now another, with 900": (
        lambda: shuffled(4),
        lambda: shuffled(4, 900),
    ),
    "another order": (lambda: shuffled(4), lambda: ft.Feed(data.DataLoader(range(1000), 4))),
    "had 0 workers and has 1": (streamed, lambda: streamed(workers=1)),
    "order depends on them": (lambda: streamed(workers=1), lambda: streamed(4, workers=1)),
    "had 6 batches": (lambda: ft.Feed([[1]] * 6), lambda: ft.Feed([[1, 1]] * 4)),
    "has other batches": (streamed, lambda: ft.Feed(data.DataLoader(Counting(3), 2))),
}


@pytest.mark.parametrize("told", CHANGES)
def test_a_change_that_a_position_cannot_survive_is_named_once(tmp_path, told):
    start(tmp_path, CHANGES[told][0](), steps=3)
    with pytest.warns(ResumeWarning, match=told) as caught:
        start(tmp_path, CHANGES[told][1](), steps=5)
    assert len(caught) == 1
    start(tmp_path, CHANGES[told][1](), steps=6)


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
    split = ft.Feed(data.DataLoader(range(7), sampler=Strided(7)), accumulate=lambda step: 1)
    assert flat(start(root / "split", split, epochs=1)) == list(range(rank, 7, 2))
    model = torch.nn.Identity()
    loader = data.DataLoader(range(7), sampler=Strided(7))
    assert ft.mean_metrics(model, loader, lambda model, batch: {"id": batch}) == {"id": 3}

    with pytest.raises(DataError, match=r"different lengths, \[4, 5\].*sharded=True"):
        ft.Feed(data.DataLoader(range(4 + rank)))
    for own in (
        data.DataLoader(range(rank, 8, 2)),
        data.DataLoader(range(rank, 8, 2), num_workers=1),
        [[rank]],
    ):
        with pytest.warns(UserWarning, match="give different batches.*sharded=True"):
            ft.Feed(own)

    class Own(data.IterableDataset):
        def __iter__(self):
            return iter(range(rank, 6 + 6 * rank))

    with pytest.warns(UserWarning, match="give different batches"):
        assert len(start(root / "stream", ft.Feed(data.DataLoader(Own())), epochs=1)) == 6
    with pytest.warns(UserWarning, match="give different batches"):
        ft.mean_metrics(model, data.DataLoader(Own()), lambda model, batch: {"id": batch})

    start(root / "sharded", ft.Feed(data.DataLoader(range(rank, 20, 2)), sharded=True), steps=2)


def test_loaders_that_are_split_already_lose_nothing_silently_and_never_hang(tmp_path):
    run_ranks(loaders_that_differ_by_rank, 2, tmp_path)
    with pytest.warns(ResumeWarning, match="the ranks were 2 and are 1"):
        start(tmp_path / "sharded", ft.Feed(data.DataLoader(range(20)), sharded=True), steps=3)
