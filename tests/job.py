"""A small job with every source of randomness in it, for comparing broken runs with whole ones."""

import random
from collections import defaultdict
from pathlib import Path

import attrs
import numpy as np
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn
from torch.utils.data import DataLoader, Dataset

import functrain as ft
from functrain import policies, schedules
from functrain.trackers import TensorBoard

LOSS = ft.Monitor("val/loss", mode="min")


class Noisy(Dataset):
    """Augments with all three global streams."""

    def __init__(self, size):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.randn() + random.gauss(0, 1)
        return self.inputs[index] + 0.1 * noise, self.inputs[index].sum()


def per_sample(model, batch):
    return {"loss": (model(batch[0]).squeeze(1) - batch[1]).square()}


def loss_fn(model, batch):
    weight = 1 + 0.1 * random.gauss(0, 1) + 0.1 * np.random.randn()
    return weight * per_sample(model, batch)["loss"].mean()


def policy(steps=12, save_every=5):
    return ft.chain(
        policies.follow_schedule(
            schedules.warmup_cosine(peak=0.2, warmup_steps=2, total_steps=steps, start=0.01)
        ),
        policies.evaluate(ft.every(epochs=1) | ft.every(steps=4)),
        policies.keep_top_k(LOSS, k=2),
        policies.keep_latest(ft.every(steps=save_every), n=1),
        policies.early_stop(LOSS, patience=1000),
        policies.stop_on_nonfinite(),
        policies.stop_after(steps=steps),
        policies.restore_best(LOSS),
        policies.log_metrics(ft.every(steps=2)),
    )


def run(folder, *, steps=12, save_every=5, workers=0, after_step=None, device="cpu", **options):
    """Train to the end, or as far as `after_step(runner, state)` lets it, and return the outcome.

    An epoch is five batches, the last of them short, in groups of two: three steps.
    """
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)
    np.random.seed(rank)
    random.seed(rank)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 1)
    plain = nn.Sequential(*layers).to(device)
    model = nn.parallel.DistributedDataParallel(plain) if dist.is_initialized() else plain
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(Noisy(18), batch_size=4, shuffle=True, num_workers=workers)
    feed = ft.Feed(loader, seed=3, accumulate=2, device=device)
    step = ft.train_step(model, loss_fn, optimizer, clip_norm=1.0)

    def validate():
        torch.rand(3), np.random.rand(), random.random()
        val_loader = DataLoader(Noisy(7), batch_size=3)
        return {"val": ft.mean_metrics(model, val_loader, per_sample, device=device)}

    objects = {"model": model, "optimizer": optimizer}
    options = {"trackers": [TensorBoard()], "objects": objects, "evaluate": validate} | options
    with ft.Runner(policy(steps, save_every), folder, **options) as runner:
        state = runner.start()
        while not state.stopped:
            batch = feed.at(state)
            if batch is None:
                state = runner.dispatch(state, ft.EpochEnded())
            else:
                state = runner.step(state, step(batch))
                if after_step:
                    state = after_step(runner, state) or state
        state = runner.finish(state)
    moments = optimizer.state_dict()["state"]
    return {
        "state": attrs.evolve(state, elapsed=0.0),
        "weights": {name: value.tolist() for name, value in plain.state_dict().items()},
        "optimizer": [[each.tolist() for each in entry.values()] for entry in moments.values()],
        "next draws": (torch.rand(1).item(), np.random.rand(), random.random()),
        "curves": curves(folder) if rank == 0 else None,
        "kept": kept(folder),
    }


class Crash(Exception):
    pass


def crash_at(step):
    def after_step(runner, state):
        if state.step == step:
            raise Crash

    return after_step


def interrupt_at(step):
    def after_step(runner, state):
        return runner.dispatch(state, ft.Interrupted()) if state.step == step else state

    return after_step


def curves(folder):
    """Every scalar point in the event files, with none purged. Throughput is a clock, so is not."""
    points = defaultdict(list)
    for file in sorted(Path(folder, "tensorboard").glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value") and not value.tag.startswith("throughput"):
                    points[value.tag].append((event.step, value.simple_value))
    return dict(points)


def kept(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").glob("*"))


def flip_a_byte(path, offset=-3):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)
