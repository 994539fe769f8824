"""Fork two cool-downs from one trunk, average the last checkpoints, and compare the runs.

Every call here can be repeated, so after a kill the same command goes on where it was.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import functrain as ft
from functrain import cli, policies, schedules

LOSS = ft.Monitor("val/loss", mode="min")
IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))
TRAIN = TensorDataset(IMAGES[:1400].float() / 16, LABELS[:1400])
VALIDATION = DataLoader(TensorDataset(IMAGES[1400:].float() / 16, LABELS[1400:]), 512)


def build_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))


def per_sample(model, batch):
    return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")}


def train(folder, *, steps, decay_steps, **options):
    torch.manual_seed(0)
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters())
    rate = schedules.warmup_stable_decay(
        peak=0.01, warmup_steps=40, decay_steps=decay_steps, total_steps=steps
    )
    policy = ft.chain(
        policies.follow_schedule(rate),
        policies.evaluate(ft.every(steps=25)),
        policies.keep_top_k(LOSS),
        policies.keep_milestones(ft.every(steps=25)),
        policies.stop_after(steps=steps),
        policies.log_metrics(ft.every(steps=5)),
    )
    step = ft.train_step(model, lambda *args: per_sample(*args)["loss"].mean(), optimizer)
    with ft.Runner(
        policy,
        folder,
        objects={"model": model, "optimizer": optimizer},
        evaluate=lambda: {"val": ft.mean_metrics(model, VALIDATION, per_sample)},
        config={"steps": steps, "decay_steps": decay_steps, "dropout": 0.2},
        **options,
    ) as runner:
        ft.fit(runner, ft.Feed(DataLoader(TRAIN, 32, shuffle=True), seed=0), step)
    return model


def main(runs):
    train(runs / "trunk", steps=600, decay_steps=0)
    for name, at in (("early", 200), ("late", 400)):
        train(ft.fork(runs / "trunk", runs / name, at=at), steps=at + 200, decay_steps=200)

    model = build_model()
    for which in (600, [550, 575, 600]):
        ft.load_weights(runs / "trunk", model, which)
        loss = ft.mean_metrics(model, VALIDATION, per_sample)["loss"]
        print(f"Validation loss of the trunk at {which}: {loss:.4f}")
    ft.export_weights(runs / "trunk", runs / "mean.safetensors", [550, 575, 600])
    cli.main(["compare", str(runs), "--plot", str(runs / "compare.png")])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="runs/cool-downs")
    main(parser.parse_args().folder)
