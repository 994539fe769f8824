"""Sweep the learning rate on scikit-learn's digits: 8 rates by 4 seeds, in one stacked run."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from functrain import functional, schedules

RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 1.0]
SEEDS = range(4)


def build_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))


def loss_fn(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def accuracy(model, batch):
    images, labels = batch
    return (model(images).argmax(1) == labels).float().mean()


def sweep(epochs, compile=False):
    """The validation accuracy of each rate and seed."""
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    train, validation = TensorDataset(*data[order[:1440]]), data[order[1440:]]
    loader = DataLoader(train, batch_size=32, shuffle=True)

    model, optimizer = build_model(0), functional.adamw()
    starts = [functional.init(build_model(seed), optimizer, seed=seed) for seed in SEEDS]
    carry = functional.stack(starts * len(RATES))
    peaks = torch.tensor(RATES).repeat_interleave(len(SEEDS))
    decay = schedules.cosine(start=1.0, end=0.0, steps=epochs * len(loader))
    step = functional.train_step(model, loss_fn, optimizer, stacked=True, compile=compile)

    for index, batch in enumerate(batch for _ in range(epochs) for batch in loader):
        carry, _ = step(carry, batch, peaks * decay(index))

    scores = functional.call(model, accuracy, carry, validation, training=False)
    return scores.reshape(len(RATES), len(SEEDS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--compile", action="store_true", help="needs a C++ compiler")
    args = parser.parse_args()

    scores = sweep(args.epochs, args.compile)
    print("    rate  accuracy  lowest  highest")
    for rate, row in zip(RATES, scores, strict=True):
        print(f"{rate:8g}{row.mean():10.1%}{row.min():8.1%}{row.max():9.1%}")
    print(f"Best rate: {RATES[scores.mean(1).argmax()]:g}")


if __name__ == "__main__":
    main()
