"""Samplers, datasets and workers that remember, or draw from a generator of their own."""

import itertools
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import functrain as ft
from functrain.errors import DataError, ProgramChanged
from tests.data.starts import flat, in_pieces, start

pytestmark = pytest.mark.filterwarnings("error::UserWarning:functrain")


class InPlace(data.Sampler):
    def __init__(self):
        self.order = list(range(8))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class Private(data.Sampler):
    def __init__(self, seed=0):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.generator.permutation(8).tolist())


class CountsAtTheEnd(data.Sampler):
    epoch = 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(8), 8)
        self.epoch += 1


GENERATORS = {
    "numpy": (lambda: np.random.default_rng(0), lambda each: each.integers(999)),
    "legacy": (lambda: np.random.RandomState(0), lambda each: each.randint(999)),
    "python": (lambda: random.Random(0), lambda each: each.randrange(999)),
    "torch": (torch.Generator, lambda each: torch.randint(999, (), generator=each)),
}


class Transformed(data.Dataset):
    def __init__(self, kind):
        make, draw = GENERATORS[kind]
        generator = make()
        self.transforms = [lambda: int(draw(generator))]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transforms[0]()


class Drawn(data.IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return (self.generator.randrange(999) for _ in range(8))


def sharing_a_generator():
    sampler, dataset = Private(), Transformed("numpy")
    dataset.transforms = [lambda: int(sampler.generator.integers(999))]
    return data.DataLoader(data.StackDataset(range(8), dataset), 2, sampler=sampler, collate_fn=str)


class Growing(data.Dataset):
    size = 8

    def set_epoch(self, epoch):
        self.size = 8 + epoch % 2

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


GLOBAL = np.random.default_rng(0)


def crop():
    return int(GLOBAL.integers(999))


class FromAGlobal(data.Dataset):
    def __init__(self):
        GLOBAL.bit_generator.state = np.random.PCG64(0).state  # as in a new process

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return crop()


class Curriculum(data.Sampler):
    """Each epoch begins as the one before, and is longer."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(range(40 * self.epoch))


class CountsItsPasses(data.IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(8), 8))


class SavesItsPasses(CountsItsPasses):
    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class ShufflesItsFiles(data.IterableDataset):
    def __init__(self):
        self.files, self.generator = list("01234567"), random.Random(0)

    def __iter__(self):
        self.generator.shuffle(self.files)
        return map(int, self.files)


def persistent(dataset, workers=1):
    return data.DataLoader(dataset, 2 * workers, num_workers=workers, persistent_workers=True)


LOADERS = {
    "global": lambda: data.DataLoader(FromAGlobal(), 2),
    "global in workers": lambda: data.DataLoader(FromAGlobal(), 2, num_workers=1),
    "in place": lambda: data.DataLoader(range(8), 2, sampler=InPlace()),
    "private": lambda: data.DataLoader(range(8), 2, sampler=Private()),
    "counts": lambda: data.DataLoader(range(8), 2, sampler=CountsAtTheEnd()),
    **{
        k: lambda k=k: data.DataLoader(data.Subset(Transformed(k), range(8)), 2) for k in GENERATORS
    },
    "workers": lambda: data.DataLoader(Transformed("numpy"), 2, num_workers=2),
    "stream": lambda: data.DataLoader(Drawn(), 2),
}
IN_TRAINING = LOADERS | {
    "curriculum": lambda: data.DataLoader(range(999), 15, sampler=Curriculum()),
    "counts its passes": lambda: data.DataLoader(CountsItsPasses(), 2),
    "saves its passes": lambda: data.DataLoader(SavesItsPasses(), 2),
    "shuffles its files": lambda: data.DataLoader(ShufflesItsFiles(), 2),
    "counts in workers": lambda: persistent(CountsItsPasses(), 2),
    "shared": sharing_a_generator,
    "growing": lambda: data.DataLoader(Growing(), 2, shuffle=True, drop_last=True),
    "stateful loader": lambda: StatefulDataLoader(Drawn(), 2),
}


@pytest.mark.parametrize("kind", IN_TRAINING)
def test_memory_is_no_obstacle_to_an_exact_resume(tmp_path, kind):
    def feed():
        return ft.Feed(IN_TRAINING[kind](), seed=0)

    whole = start(tmp_path / "whole", feed(), steps=19)
    assert whole[:4] != whole[4:8]
    cut = in_pieces(tmp_path / "cut", feed, [2, 6, 8]) + start(tmp_path / "cut", feed(), epochs=3)
    assert cut + in_pieces(tmp_path / "cut", feed, [13, 19]) == whole


@pytest.mark.parametrize("kind", LOADERS)
def test_every_evaluation_sees_the_same_samples(kind):
    loader = LOADERS[kind]()
    first, second = (
        ft.gather_samples(torch.nn.Identity(), loader, lambda model, batch: {"id": batch})["id"]
        for _ in range(2)
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize("stop", [{"steps": 10}, {"epochs": 1}])
def test_a_samplers_own_generator_needs_no_seed(tmp_path, stop):
    def run(folder, seed, **limit):
        return start(tmp_path / folder, data.DataLoader(range(8), sampler=Private(seed)), **limit)

    assert run("cut", 0, **stop) + run("cut", None, epochs=3) == run("whole", 0, epochs=3)


class Locked(data.Sampler):
    def __init__(self, first):
        self.first, self.lock = first, threading.Lock()

    def __iter__(self):
        return iter([*range(self.first, 8), *range(self.first)])


def test_a_sampler_that_cannot_be_copied_is_checked_too(tmp_path):
    def run(first, steps):
        return flat(start(tmp_path, data.DataLoader(range(8), sampler=Locked(first)), steps=steps))

    assert run(0, 2) + run(0, 4) == [0, 1, 2, 3]
    with pytest.raises(ProgramChanged, match="another order for epoch 0"):
        run(1, 6)


@pytest.mark.parametrize("kind", [CountsItsPasses, ShufflesItsFiles, Drawn])
def test_persistent_workers_remember_as_a_dataloaders_do(tmp_path, kind):
    loader = persistent(kind(), 2)
    expected = [batch.tolist() for _ in range(3) for batch in loader]
    assert start(tmp_path, persistent(kind(), 2), epochs=3) == expected


class GoesOn(data.IterableDataset):
    """Each pass takes the next four."""

    rows = None

    def __iter__(self):
        self.rows = self.rows or (row for row in range(99))
        return itertools.islice(self.rows, 4)


def test_a_stream_whose_memory_cannot_be_kept_is_refused_before_it_repeats(tmp_path):
    seen = []
    with pytest.raises(DataError, match=r"(?s)epoch 1 begins as the first.*set_epoch.*accept="):
        start(tmp_path / "workers", persistent(GoesOn()), epochs=2, seen=seen)
    assert flat(seen) == [0, 1, 2, 3] and ft.read_state(tmp_path / "workers").step == 2

    assert flat(start(tmp_path / "ended", data.DataLoader(GoesOn(), 2), epochs=2)) == list(range(8))
    with pytest.raises(DataError, match="epoch 2 begins as the first"):
        start(tmp_path / "ended", data.DataLoader(GoesOn(), 2), epochs=3)
    start(tmp_path / "midway", data.DataLoader(GoesOn(), 2), steps=3)
    with pytest.raises(ProgramChanged, match="another batch at 0 of epoch 1"):
        start(tmp_path / "midway", data.DataLoader(GoesOn(), 2), epochs=3)


class Cached(data.IterableDataset):
    loaded, rows = -1, None

    def __iter__(self):
        for shard in random.choice([(0, 1), (1, 0)]):
            if shard != self.loaded:
                self.loaded, self.rows = shard, torch.arange(4) + 4 * shard
            yield from self.rows


def test_a_counter_does_not_come_back_without_the_cache_that_it_is_about(tmp_path):
    def feed():
        return ft.Feed(data.DataLoader(Cached(), 2), seed=0)

    whole = start(tmp_path / "whole", feed(), steps=24)
    assert in_pieces(tmp_path / "cut", feed, range(3, 25, 3)) == whole


TRIED = IN_TRAINING | {"iterator": lambda: iter(torch.arange(40).split(2))}


@pytest.mark.parametrize("kind", TRIED)
def test_finding_a_rate_leaves_the_loader_as_it_was(tmp_path, kind):
    model = torch.nn.Linear(1, 1)
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    untried = start(tmp_path / "untried", ft.Feed(TRIED[kind](), seed=0), steps=9)
    feed = ft.Feed(TRIED[kind](), seed=0)
    assert len(ft.find_lr(feed, lambda batch: {"loss": 1.0}, objects, steps=7).rates) == 7
    assert start(tmp_path / "tried", feed, steps=9) == untried


class Epochs(data.Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.epoch


class Wrapper(data.Dataset):
    def __init__(self, inner):
        self.sources = {"main": inner}

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.sources["main"][index]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_set_epoch_reaches_through_wrappers(tmp_path, workers):
    dataset = data.ConcatDataset([data.Subset(Epochs(), [0]), Wrapper(Epochs())])
    assert start(tmp_path, ft.Feed(data.DataLoader(dataset, 2, **workers)), epochs=2) == [
        [0, 0],
        [1, 1],
    ]


class FromTheWorkersSeed(data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return data.get_worker_info().seed % 10**9


def test_workers_seeds_follow_the_seed_and_the_epoch():
    def drawn(seed, epoch):
        feed = ft.Feed(data.DataLoader(FromTheWorkersSeed(), num_workers=1), seed=seed)
        return feed.at(ft.TrainState(epoch=epoch)).item()

    assert drawn(0, 1) == drawn(0, 1) and len({drawn(0, 0), drawn(0, 1), drawn(1, 0)}) == 3


def test_stop_iteration_in_a_worker_is_not_the_end_of_the_epoch(tmp_path):
    loader = data.DataLoader(range(4), collate_fn=lambda rows: next(iter(())), num_workers=1)
    with pytest.raises(DataError, match="StopIteration"):
        start(tmp_path, ft.Feed(loader), epochs=1)


SCRIPT = """
import multiprocessing, os, torch, functrain as ft
if __name__ == "__main__":
    methods = "fork", "forkserver", "spawn"
    options = ({"num_workers": 1, "multiprocessing_context": each} for each in methods)
    loaders = (torch.utils.data.DataLoader(range(999), 2, True, **each) for each in options)
    feeds = [ft.Feed(each, seed=0) for each in loaders]
    for feed in feeds:
        feed.at(ft.TrainState())
    for worker in multiprocessing.active_children():  # as a scheduler would, and not the parent
        os.system(f"kill -TERM {worker.pid}")
    for feed, batch in ((feed, batch) for batch in range(1, 9) for feed in feeds):
        feed.at(ft.TrainState(batch=batch))
    print({str(feed.at(ft.TrainState(batch=3)).tolist()) for feed in feeds})
"""


def test_workers_agree_outlive_a_signal_and_end_with_the_job_under_every_start_method(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    expected = flat(
        [ft.Feed(data.DataLoader(range(999), 2, True), seed=0).at(ft.TrainState(batch=3)).tolist()]
    )
    output = subprocess.check_output([sys.executable, tmp_path / "job.py"], timeout=120, text=True)
    assert output.strip() == str({str(expected)})
