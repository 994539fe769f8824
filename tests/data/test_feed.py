import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import DataLoader

import functrain as ft
from functrain.errors import ConfigError, DataError
from tests.ranks import run_ranks

# A local class cannot be pickled for the workers, as Python 3.14 does by default.
FORKED = {"multiprocessing_context": "fork"}


class Draws(data.Dataset):
    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return index, torch.rand(()).item(), np.random.rand(), random.random()


class Stream(data.IterableDataset):
    def __iter__(self):
        return (Draws(9)[index] for index in range(9))


class GlobalShuffle(data.Sampler):
    def __iter__(self):
        return (random.randrange(9) for _ in range(9))


def epoch(feed, number=0, start=0):
    batches = (feed.at(ft.TrainState(epoch=number, batch=at)) for at in itertools.count(start))
    return list(itertools.takewhile(lambda batch: batch is not None, batches))


def indices(batches):
    return [sample[0] for batch in batches for sample in batch]


def loader(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 2, "collate_fn": list} | options)


LOADERS = {
    "shuffled": lambda: loader(Draws(9), shuffle=True),
    "own generator": lambda: loader(Draws(9), shuffle=True, generator=torch.Generator()),
    "weighted": lambda: loader(Draws(9), sampler=data.WeightedRandomSampler([1.0] * 9, 9)),
    "global sampler": lambda: loader(Draws(9), sampler=GlobalShuffle()),
    "unbatched": lambda: loader(Draws(5), batch_size=None, shuffle=True),
    "workers": lambda: loader(Draws(9), shuffle=True, num_workers=2),
    "persistent": lambda: loader(Draws(9), shuffle=True, num_workers=1, persistent_workers=True),
    "iterable": lambda: loader(Stream()),
    "iterable workers": lambda: loader(Stream(), num_workers=2, persistent_workers=True),
    "bare iterable": Stream,
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_new_feed_continues_mid_epoch_as_the_old_one_would(kind):
    feed = ft.Feed(LOADERS[kind](), seed=1)
    first, second = epoch(feed, 0), epoch(feed, 1)
    torch.manual_seed(9), np.random.seed(9), random.seed(9)
    assert epoch(ft.Feed(LOADERS[kind](), seed=1), 1, start=3) == second[3:] != []
    assert first != second != epoch(ft.Feed(LOADERS[kind](), seed=2), 1)


@pytest.mark.parametrize("kind", LOADERS)
def test_loading_leaves_the_global_streams_alone(kind):
    def draws_after(work):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        work()
        return torch.rand(()).item(), np.random.rand(), random.random()

    assert draws_after(lambda: epoch(ft.Feed(LOADERS[kind](), seed=0))) == draws_after(lambda: None)


def test_the_seed_comes_from_the_program_and_two_feeds_differ():
    def orders(seed, **options):
        torch.manual_seed(seed)
        feeds = [ft.Feed(loader(Draws(30), shuffle=True, **options)) for _ in range(2)]
        return [tuple(indices(epoch(each))) for each in feeds]

    assert orders(1) == orders(1) and len({*orders(1), *orders(2)}) == 4
    own = [
        orders(n, generator=torch.Generator().manual_seed(m)) for n, m in ((1, 1), (2, 1), (1, 2))
    ]
    assert own[0] == own[1] and len({*own[1], *own[2]}) == 4


def test_a_feed_that_needs_no_seed_or_has_its_own_draws_none():
    before = torch.get_rng_state()
    (
        ft.Feed([1, 2]),
        ft.Feed(Stream(), seed=3),
        ft.Feed(loader(Draws(3), generator=torch.Generator())),
    )
    assert torch.equal(torch.get_rng_state(), before)


def test_a_transform_gets_each_micro_batch_and_the_state_before_the_move():
    def shorten(batch, state):
        assert batch.is_cpu
        return batch[: state.step]

    feed = ft.Feed([torch.ones(9)] * 4, accumulate=2, transform=shorten, device="meta")
    for step in (3, 5):
        assert [(len(e), e.is_meta) for e in feed.at(ft.TrainState(step=step))] == [
            (step, True)
        ] * 2
    with pytest.raises(DataError, match="transform= gave None"):
        ft.Feed([1], transform=lambda batch, state: None).at(ft.TrainState())


def test_a_transform_draws_from_streams_of_its_own():
    def feed(seed):
        own = random.Random()
        return ft.Feed([0] * 4, seed=seed, transform=lambda n, _: (Draws(1)[n], own.random()))

    before, whole = torch.get_rng_state(), epoch(feed(1))
    assert epoch(feed(1), start=2) == whole[2:]
    assert len({*whole, *epoch(feed(1), 1), *epoch(feed(2))}) == 12
    assert torch.equal(torch.get_rng_state(), before)


def test_no_two_samples_or_streams_share_their_random_numbers():
    draws = [x for batch in epoch(ft.Feed(loader(Draws(600)))) for each in batch for x in each[1:]]
    assert len(set(draws)) == 1800


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 700), st.integers(1, 5), st.integers(2, 4), st.integers(0, 9))
def test_an_epoch_has_each_sample_once_in_the_promised_steps(size, batch_size, accumulate, seed):
    shuffled = loader(Draws(size), batch_size=batch_size, shuffle=True)
    feed = ft.Feed(shuffled, seed=seed, accumulate=accumulate)
    groups = epoch(feed)
    assert len(groups) == feed.steps_per_epoch
    assert all(isinstance(group, ft.MicroBatches) for group in groups)
    assert sorted(indices(itertools.chain(*groups))) == list(range(size))


def test_resuming_late_in_a_million_samples_loads_only_what_is_left():
    dataset = Draws(1_000_000)
    batches = epoch(ft.Feed(loader(dataset, batch_size=100, shuffle=True)), start=9_998)
    assert dataset.loaded == indices(batches)
    assert len(set(dataset.loaded)) == 200


def test_asking_twice_loads_once():
    dataset = Draws(9)
    feed = ft.Feed(loader(dataset))
    assert feed.at(ft.TrainState()) is feed.at(ft.TrainState())
    assert dataset.loaded == [0, 1]


def test_the_loaders_own_sampler_and_bulk_fetch_are_used():
    class Bulk(Draws):
        def __getitems__(self, indices):
            return [-index for index in indices]

    own = DataLoader(Bulk(9), batch_sampler=[[3, 1], [2]], collate_fn=tuple)
    assert epoch(ft.Feed(own)) == [(-3, -1), (-2,)]


def test_an_endless_sampler_or_generator_can_be_resumed():
    endless = loader(Draws(9), sampler=itertools.cycle(range(9)))
    assert indices([ft.Feed(endless).at(ft.TrainState(batch=1000))]) == [2, 3]
    assert ft.Feed(itertools.count()).at(ft.TrainState(batch=7)) == 7


def mark_dataset(worker):
    data.get_worker_info().dataset.size = -1


def test_a_workers_setup_finds_the_users_dataset():
    class Marked(Draws):
        def __getitem__(self, index):
            return self.size

    marked = loader(Marked(2), num_workers=1, worker_init_fn=mark_dataset, **FORKED)
    assert epoch(ft.Feed(marked)) == [[-1, -1]]


def test_a_dataset_learns_the_epoch_even_in_persistent_workers():
    class Curriculum(Draws):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch

    feed = ft.Feed(loader(Curriculum(1), num_workers=1, persistent_workers=True, **FORKED))
    assert [epoch(feed, number) for number in (0, 1)] == [[[0]], [[1]]]


def test_pytree_batches_move_to_the_device():
    Pair = dataclasses.make_dataclass("Pair", ["x", "name"])
    one = torch.ones(1)
    batch = {"list": [one, "text"], "map": collections.UserDict(x=one), "pair": Pair(one, None)}
    moved = ft.Feed([batch], device="meta").at(ft.TrainState())
    assert [each.is_meta for each in (moved["list"][0], moved["map"]["x"], moved["pair"].x)] == [
        True
    ] * 3
    assert moved["list"][1] == "text"


def test_data_that_cannot_work_is_explained():
    with pytest.raises(ConfigError, match="Wrap a dataset in a DataLoader"):
        ft.Feed(Draws(3))
    with pytest.raises(DataError, match="drop_last"):
        epoch(ft.Feed(loader(Draws(1), drop_last=True)))
    with pytest.raises(DataError, match="has no length"):
        _ = ft.Feed(loader(Stream())).steps_per_epoch
    for stream in (loader(Stream()), iter([1])):
        with pytest.raises(ConfigError, match="trust_state=True needs a stream with state_dict"):
            ft.Feed(stream, trust_state=True)
    once = ft.Feed(iter([1, 2]))
    assert epoch(once) == [1, 2]
    with pytest.raises(DataError, match="read only once"):
        epoch(once, 1)


def deal():
    def groups(feed, start=0):
        return [(list(group), group.fillers) for group in epoch(feed, start=start)]

    sampled = loader(Draws(6), sampler=data.DistributedSampler(range(6)), batch_size=1)
    own_part = ft.Feed(list(["ab", "cdefg"][dist.get_rank()]), accumulate=2, sharded=True)
    torch.manual_seed(dist.get_rank())
    shuffled = ft.Feed(loader(Draws(9), shuffle=True))
    return {
        "list": groups(ft.Feed(list("abcdefg"), accumulate=2)),
        "stream": groups(ft.Feed(iter("abcde"), accumulate=2)),
        "own part": (own_part.steps_per_epoch, groups(own_part), groups(own_part, start=2)),
        "sampler": [indices(epoch(ft.Feed(sampled), number)) for number in (0, 1)],
        "shuffled": (shuffled.steps_per_epoch, epoch(shuffled)),
    }


def test_ranks_get_equal_step_counts_and_together_the_batches_of_one_process():
    first, second = run_ranks(deal, 2)
    assert first["list"] == [(["a", "c"], 0), (["e", "g"], 0)]
    assert second["list"] == [(["b", "d"], 0), (["f", "e"], 1)]
    assert (first["stream"][1], second["stream"][1]) == ((["e"], 0), (["e"], 1))
    assert first["own part"] == (3, [(["a", "b"], 0), (["a", "a"], 2), (["a"], 1)], [(["a"], 1)])
    assert second["own part"][1] == [(["c", "d"], 0), (["e", "f"], 0), (["g"], 0)]
    assert sorted(first["sampler"][1] + second["sampler"][1]) == list(range(6))
    assert first["sampler"][0] != first["sampler"][1]
    torch.manual_seed(0)  # all ranks use the seed that the first has drawn
    alone = epoch(ft.Feed(loader(Draws(9), shuffle=True)))
    assert (first["shuffled"], second["shuffled"]) == (
        (3, alone[::2]),
        (3, [*alone[1::2], alone[4]]),
    )


def test_rows_of_tensors_taken_at_once_are_what_the_loader_gives():
    tables = data.TensorDataset(
        torch.arange(30.0).reshape(2, 3, 5).permute(2, 1, 0), torch.arange(5)
    )
    plain = DataLoader(tables, batch_size=2, sampler=[4, 0, -1, np.int64(2), 1])
    batches = epoch(ft.Feed(plain))
    assert repr(batches) == repr(list(plain))
    assert all(tensor.is_contiguous() for batch in batches for tensor in batch)
