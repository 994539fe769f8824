"""Samplers, datasets and workers that remember, or draw from a generator of their own."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import functrain as ft
from functrain.errors import DataError, ResumeWarning
from tests.data.starts import flat, in_pieces, start

pytestmark = pytest.mark.filterwarnings("error::functrain.errors.ResumeWarning")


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


LOADERS = {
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
    "shared": sharing_a_generator,
    "growing": lambda: data.DataLoader(Growing(), 2, shuffle=True, drop_last=True),
    "stateful loader": lambda: StatefulDataLoader(Drawn(), 2),
}


@pytest.mark.parametrize("kind", IN_TRAINING)
def test_memory_is_no_obstacle_to_an_exact_resume(tmp_path, kind):
    def feed():
        return ft.Feed(IN_TRAINING[kind]())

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


def test_a_sampler_that_cannot_be_reproduced_is_named(tmp_path):
    start(tmp_path, ft.Feed(data.DataLoader(range(8), sampler=Private(0))), steps=10)
    with pytest.warns(ResumeWarning, match="another order for epoch 1"):
        start(tmp_path, ft.Feed(data.DataLoader(range(8), sampler=Private(1))), steps=11)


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


@pytest.mark.parametrize("stop", [{"steps": 6}, {"epochs": 1}, {"epochs": 2}])
def test_a_stream_whose_memory_is_lost_is_named(tmp_path, stop):
    start(tmp_path, ft.Feed(data.DataLoader(CountsItsPasses(), 2)), **stop)
    with pytest.warns(ResumeWarning, match="read again"):
        start(tmp_path, ft.Feed(data.DataLoader(CountsItsPasses(), 2)), steps=12)


def test_a_stream_that_saves_its_memory_has_it_in_the_next_epoch(tmp_path):
    def run(folder, epochs):
        return start(
            tmp_path / folder, ft.Feed(data.DataLoader(SavesItsPasses(), 2)), epochs=epochs
        )

    assert run("cut", 2) + run("cut", 3) == run("whole", 3)


def test_a_stream_that_counts_in_persistent_workers_is_named(tmp_path):
    loader = data.DataLoader(CountsItsPasses(), 8, num_workers=1, persistent_workers=True)
    with pytest.warns(UserWarning, match=r"epochs may all be the same.*set_epoch"):
        start(tmp_path, ft.Feed(loader), epochs=2)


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
    feeds = [ft.Feed(torch.utils.data.DataLoader(range(999), 2, True, **each)) for each in options]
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
        [ft.Feed(data.DataLoader(range(999), 2, True)).at(ft.TrainState(batch=3)).tolist()]
    )
    output = subprocess.check_output([sys.executable, tmp_path / "job.py"], timeout=120, text=True)
    assert output.strip() == str({str(expected)})
