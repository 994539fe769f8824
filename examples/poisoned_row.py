"""One row of a shuffled set makes the loss spike. Find it, go back, and train on without it."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import functrain as ft
from functrain import history, policies

POISONED = 2718


def make_loader():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(9600, 16, generator=generator)
    targets = inputs.sum(1).sin() / 4 + inputs[:, 0]
    targets[POISONED] *= 1000  # as if it were in another unit
    return DataLoader(TensorDataset(inputs, targets), batch_size=32, shuffle=True)


def build_model():
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))


def errors(model, batch):
    inputs, targets = batch
    return (model(inputs).squeeze(1) - targets) ** 2


def train(folder, *more_policies):
    torch.manual_seed(0)
    model = build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    step = ft.train_step(model, lambda model, batch: errors(model, batch).mean(), optimizer)
    policy = ft.chain(
        policies.keep_latest(ft.every(steps=50), n=3), policies.stop_after(epochs=1), *more_policies
    )
    objects = {"model": model, "optimizer": optimizer}
    with ft.Runner(policy, folder, objects=objects, trackers=[]) as runner:
        for state, batch in runner.batches(make_loader()):
            runner.step(state, step(batch))


def first_leap(folder):
    """The first step whose loss is over a hundred times the one before, if there is one."""
    steps, losses = history.read(folder).curve("loss")
    pairs = zip(steps[1:], losses, losses[1:], strict=False)
    return next((step for step, before, loss in pairs if loss > 100 * before), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="runs/poisoned")
    folder = parser.parse_args().folder
    train(spoiled := folder / "spoiled")

    spike = first_leap(spoiled)
    found = ft.batch_at(spoiled, make_loader(), spike)
    before = ft.rewind(train, spoiled, folder / "before", to=spike - 1)
    ft.load_weights(before, model := build_model().eval(), "latest")
    row = found.indices[errors(model, found.batch).argmax()]
    print(f"The loss leapt at step {spike}, on row {row}.")

    mended = ft.fork(before, folder / "mended")
    train(mended, policies.skip_batches(after=spike - 1))
    for run in (spoiled, mended):
        last = history.read(run).curve("loss")[1][-1]
        print(f"{run.name}: first leap at {first_leap(run)}, last loss {last:.3g}")


if __name__ == "__main__":
    main()
