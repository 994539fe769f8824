"""Bad batches wreck an unguarded run. With `recover`, the same run rolls back and converges."""

import argparse
from pathlib import Path

import torch
from digits import build_model, loaders, loss_fn, per_sample_metrics

import functrain as ft
from functrain import policies, schedules
from functrain.trackers import TensorBoard

# A decoder's fault, as a step and the garbage that it makes of the pixels.
FAULTS = {130: lambda images: images * float("nan"), 210: lambda images: 255 - images.flip(0)}


def spoil(batch, state):
    fault = FAULTS.get(state.step)
    return (fault(batch[0]), batch[1]) if fault else batch


def train(folder, *guards):
    torch.manual_seed(0)
    train_loader, val_loader, _ = loaders()
    model = build_model()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    step = ft.train_step(model, loss_fn, optimizer)
    policy = ft.chain(
        policies.follow_schedule(
            schedules.warmup_cosine(peak=0.02, warmup_steps=20, total_steps=300)
        ),
        policies.stop_after(steps=300),
        policies.log_metrics(ft.every(steps=5)),
        *guards,
    )
    objects = {"model": model, "optimizer": optimizer}
    with ft.Runner(policy, folder, objects=objects, trackers=[TensorBoard()], fresh=True) as runner:
        for state, batch in runner.batches(ft.Feed(train_loader, seed=0, transform=spoil)):
            runner.step(state, step(batch))
    return ft.mean_metrics(model, val_loader, per_sample_metrics)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="runs/recovery")
    folder = parser.parse_args().folder
    print(f"unguarded:    {train(folder / 'unguarded'):.1%} accuracy")
    guard = policies.recover(ft.every(steps=20), window=20)
    print(f"with recover: {train(folder / 'guarded', guard):.1%} accuracy")


if __name__ == "__main__":
    main()
