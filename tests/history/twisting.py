"""A job with all that makes a step's batch hard to know, which notes what it has trained on."""

import math
import random
from contextlib import suppress

import attrs
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import functrain as ft
from functrain import policies
from tests.job import Crash

SIZE, STEPS = 23, 18


class Rows(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(())])


class Stream(IterableDataset):
    def __iter__(self):
        return (Rows()[index] for index in torch.randperm(SIZE).tolist())


@attrs.frozen
class Job:
    """Each of `starts` is a batch size, a number of ranks, and the step at which it is killed."""

    kind: str
    ramp: bool
    stages: bool
    spoiled: int | None
    skip: tuple[int, int] | None
    starts: tuple[tuple[int, int, int | None], ...]

    @classmethod
    def drawn(cls, seed, ranks=(1,)):
        chance = random.Random(seed)
        kind = chance.choice(
            ["rows", "rows", "stream", "list", "divided" if max(ranks) > 1 else "rows"]
        )
        changes = kind in ("rows", "divided") and chance.random() < 0.5
        kills = [*sorted(chance.sample(range(3, STEPS), 2)), None]
        sizes = [chance.choice([2, 3, 4]) for _ in kills] if changes else [3] * 3
        layouts = zip(sizes, ranks * 3, kills, strict=False)
        skip = chance.choice([None, (chance.randrange(STEPS - 2), chance.choice([1, 2, 9]))])
        spoiled = chance.choice([None, chance.randrange(4, STEPS)])
        return cls(
            kind, chance.random() < 0.5, chance.random() < 0.5, spoiled, skip, tuple(layouts)
        )

    def feed(self, size):
        if self.kind == "list":
            loader = list(torch.arange(2.0 * SIZE).reshape(-1, 1, 2) / 2)
        elif self.kind == "divided":
            ranks = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
            loader = DataLoader(Rows(), size, sampler=DistributedSampler(Rows(), *ranks))
        else:
            loader = (
                DataLoader(Stream(), size)
                if self.kind == "stream"
                else DataLoader(Rows(), size, True)
            )

        def harder(batch, state):
            return batch + torch.tensor([0, state.step + 100 * len(state.stages) + torch.rand(())])

        accumulate = (lambda step: 1 + step // 7) if self.ramp else 1
        return ft.Feed(loader, accumulate=accumulate, transform=harder if self.stages else None)

    def policy(self):
        chain = [
            policies.keep_milestones(ft.every(steps=5)),
            policies.keep_latest(ft.every(steps=2)),
        ]
        if self.stages:
            parts = {"a": policies.stop_after(steps=8), "b": policies.stop_after(steps=STEPS - 8)}
            chain.append(policies.stages(parts))
        if self.spoiled:
            chain.append(policies.recover(ft.every(steps=2)))
        if self.skip:
            chain.append(policies.skip_batches(after=self.skip[0], steps=self.skip[1]))
        return ft.chain(*chain, policies.stop_after(steps=STEPS))

    def run(self, folder, size, killed_at=None):
        """By step: the batch, and the weights after it."""
        torch.manual_seed(0)
        model, seen = nn.Sequential(nn.Dropout(), nn.Linear(2, 1)), {}
        model = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
        optimizer = torch.optim.Adam(model.parameters())
        step = ft.train_step(
            model, lambda model, x: model(x).tanh().mean(), optimizer, count="samples"
        )
        objects = {"model": model, "optimizer": optimizer}
        with (
            suppress(Crash),
            ft.Runner(self.policy(), folder, objects=objects, trackers=[]) as runner,
        ):
            for state, batch in runner.batches(self.feed(size)):
                if state.step == killed_at:
                    raise Crash
                metrics = step(batch) | (
                    {"loss": math.nan} if state.step + 1 == self.spoiled else {}
                )
                runner.step(state, metrics)
                seen[state.step + 1] = plain(batch), weights_of(model)
        return seen


def plain(batch):
    return [each.tolist() for each in (batch if isinstance(batch, ft.MicroBatches) else [batch])]


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()
