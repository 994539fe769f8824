"""Population-based training on scikit-learn's digits: one stack of models, and a reducer over it.

After each epoch the worst members become copies of the best, with nudged hyperparameters.
Kill it at any moment and start it again: it ends as if it had never stopped.
"""

import argparse
import random

import torch
from attrs import frozen
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import functrain as ft
from functrain import functional, policies

MEMBERS, REPLACED = 12, 3


@frozen
class Breed:
    """The effect: each member's parent, and the factors on the parent's hyperparameters."""

    parents: list[int]
    scale: dict[str, list[float]]


def exploit_and_explore(state, event):
    """The policy. It needs no model, and its chance comes from the state."""
    if not isinstance(event, ft.Evaluated):
        return state, ()
    ranking = sorted(range(MEMBERS), key=lambda member: -event.metrics[f"accuracy/{member}"])
    chance = random.Random(state.evaluations)
    parents, scale = list(range(MEMBERS)), {key: [1.0] * MEMBERS for key in ("lr", "weight_decay")}
    for loser in ranking[-REPLACED:]:
        parents[loser] = chance.choice(ranking[:REPLACED])
        for factors in scale.values():
            factors[loser] = chance.choice([0.5, 2.0])
    return state, (Breed(parents, scale),)


def build_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))


def loss_fn(model, batch):
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def accuracy(model, batch):
    images, labels = batch
    return (model(images).argmax(1) == labels).float().mean()


def train(folder, epochs):
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(*data[order[:1440]]), batch_size=32, shuffle=True)
    validation = data[order[1440:]]

    model, optimizer = build_model(0), functional.adamw()
    carries = [functional.init(build_model(seed), optimizer, seed=seed) for seed in range(MEMBERS)]
    holder = functional.Holder(
        model,
        functional.stack(carries),
        functional.train_step(model, loss_fn, optimizer, stacked=True),
        lr=torch.logspace(-5, -3, MEMBERS).tolist(),
        hyper={"weight_decay": 0.01},
    )

    def scores():
        return functional.call(model, accuracy, holder.carry, validation, training=False)

    def evaluate():
        return {"accuracy": {str(member): score for member, score in enumerate(scores())}}

    def breed(effect, state):
        holder.select(effect.parents, scale=effect.scale)

    policy = ft.chain(
        exploit_and_explore,
        policies.evaluate(ft.every(epochs=1)),
        policies.stop_on_nonfinite(),
        policies.keep_latest(ft.every(steps=20)),
        policies.stop_after(epochs=epochs),
    )
    with ft.Runner(
        policy,
        folder,
        objects=holder.objects,
        evaluate=evaluate,
        handlers={Breed: breed},
        trackers=[],
    ) as runner:
        ft.fit(runner, ft.Feed(loader, seed=0), holder.step)
    return scores().tolist(), holder.hyper


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/population")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    scores, hyper = train(args.folder, args.epochs)
    print("accuracy      rate  weight decay")
    for row in sorted(zip(scores, hyper["lr"], hyper["weight_decay"], strict=True), reverse=True):
        print("{:8.1%}{:10.2g}{:14.2g}".format(*row))


if __name__ == "__main__":
    main()
