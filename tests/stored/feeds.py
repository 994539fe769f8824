"""Feeds whose batches must stay those of the first release, which wrote `feeds-format-1.json`."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

import functrain as ft

STORED = Path(__file__).with_name("feeds-format-1.json")


def noise():
    return [int(torch.randint(99, ())), int(np.random.randint(99)), random.randrange(99)]


class Augmented(data.Dataset):
    def __init__(self, size=11):
        self.size, self.private = size, np.random.default_rng(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError
        extra = 0 if data.get_worker_info() else int(self.private.integers(99))
        return torch.tensor([index, *noise(), extra])


class Flowing(data.IterableDataset):
    def __iter__(self):
        return (torch.tensor([index, *noise()]) for index in range(7))


class Lazy(data.Sampler):
    def __iter__(self):
        return (random.randrange(11) for _ in range(600))


def feeds():
    from torchdata.stateful_dataloader import StatefulDataLoader

    own = {"generator": torch.Generator().manual_seed(5)}
    divided = data.DistributedSampler(Augmented(), num_replicas=2, rank=1)
    return {
        "shuffled": ft.Feed(data.DataLoader(Augmented(), 3, True), seed=1, accumulate=2),
        "workers": ft.Feed(
            data.DataLoader(Augmented(), 3, True, num_workers=2, drop_last=True), seed=0
        ),
        "generator": ft.Feed(data.DataLoader(Augmented(), 4, True, **own), seed=0),
        "lazy sampler": ft.Feed(
            data.DataLoader(range(11), 2, sampler=Lazy()), seed=0, accumulate=100
        ),
        "distributed": ft.Feed(data.DataLoader(Augmented(), 2, sampler=divided), seed=2),
        "stream": ft.Feed(data.DataLoader(Flowing(), 2), seed=3),
        "stream with workers": ft.Feed(data.DataLoader(Flowing(), 4, num_workers=2), seed=0),
        "stateful": ft.Feed(StatefulDataLoader(Augmented(), 4, True), seed=4),
    }


def two_epochs(feed):
    seen = []
    for epoch in (0, 1):
        for batch in range(1000):
            if (found := feed.at(ft.TrainState(epoch=epoch, batch=batch))) is None:
                break
            seen.append([each.tolist() for each in found])
    return seen


if __name__ == "__main__":
    with STORED.open("x") as file:
        json.dump({name: two_epochs(each) for name, each in feeds().items()}, file, separators=",:")
