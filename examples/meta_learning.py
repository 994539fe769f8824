"""Learn starting weights from which one step on ten points fits a new sine wave (MAML).

The outer step's loss takes an inner step, on a stack of tasks, and differentiates through it.
"""

import argparse
import math

import torch
from torch import nn

from functrain import functional

TASKS, POINTS, INNER_RATE = 16, 10, 0.01


def draw_tasks(count):
    """For each of `count` waves, points to adapt on and other points to be judged on."""
    amplitude = torch.empty(count, 1, 1).uniform_(0.1, 5)
    phase = torch.empty(count, 1, 1).uniform_(0, math.pi)
    inputs = torch.empty(2, count, POINTS, 1).uniform_(-5, 5)
    return [(x, amplitude * torch.sin(x + phase)) for x in inputs]


def squared_error(model, batch):
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)


def meta_train(steps):
    """The error on new waves after one step: from the first weights, and from the learnt ones."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1)
    )
    inner, outer = functional.sgd(), functional.adam()
    blank = functional.init(model, inner, seed=0)
    adapt = functional.train_step(
        model, squared_error, inner, stacked=True, stacked_batches=True, differentiable=True
    )

    def error_after_adapting(model, tasks):
        support, query = tasks
        start = blank._replace(params=dict(model.named_parameters()))
        adapted, _ = adapt(functional.stack([start] * len(support[0])), support, INNER_RATE)
        return functional.call(model, squared_error, adapted, query, stacked_batches=True).mean()

    first = carry = functional.init(model, outer, seed=0)
    step = functional.train_step(model, error_after_adapting, outer)
    for _ in range(steps):
        carry, _ = step(carry, draw_tasks(TASKS), 5e-3)

    new = draw_tasks(256)
    return [
        functional.call(model, error_after_adapting, each, new).item() for each in (first, carry)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    before, after = meta_train(parser.parse_args().steps)
    print(f"Error on new waves after one step: {before:.2f} at first, {after:.2f} meta-trained")


if __name__ == "__main__":
    main()
