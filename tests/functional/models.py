"""Small models, their data, and the ordinary training loop that the pure step must match."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from functrain import functional


class TiedTransformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.position = nn.Parameter(torch.randn(5, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, tokens):
        hidden = self.block(self.embed(tokens) + self.position, self.mask)
        return self.head(hidden).transpose(1, 2)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(27, 3)
    )


_PROBLEMS = {
    "mlp": (mlp, lambda: (torch.randn(8, 6).double(), torch.randint(3, (8,)))),
    "convnet": (convnet, lambda: (torch.randn(8, 2, 5, 5).double(), torch.randint(3, (8,)))),
    "transformer": (TiedTransformer, lambda: tuple(torch.randint(11, (2, 4, 5)))),
}
KINDS = list(_PROBLEMS)


def problem(kind="mlp", steps=3, seed=0):
    """A float64 model and its batches."""
    build, draw = _PROBLEMS[kind]
    torch.manual_seed(seed)
    return build().double(), [draw() for _ in range(steps)]


def cross_entropy(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def mean_output(model, inputs):
    return model(inputs).mean()


def scalar_model(value=0.0):
    """`y = weight * x`."""
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(model.weight, value)
    return model


def column(*values):
    return torch.tensor(values, dtype=torch.float64).reshape(-1, 1)


def start(model, loss_fn=cross_entropy, optimizer=None, members=None, **options):
    """A step and its first carry. With `members`, a stack of that many with seeds 0, 1, ..."""
    optimizer = optimizer or functional.sgd()
    step = functional.train_step(model, loss_fn, optimizer, stacked=bool(members), **options)
    carries = [functional.init(model, optimizer, seed=seed) for seed in range(members or 1)]
    return step, functional.stack(carries) if members else carries[0]


def run(step, carry, batches, lr):
    """`lr` is a rate, or a function from the index of the step to one."""
    for index, batch in enumerate(batches):
        carry, _ = step(carry, batch, lr(index) if callable(lr) else lr)
    return carry


def train_with_torch(model, build, batches, lr, loss_fn=cross_entropy, before=None, after=None):
    model = copy.deepcopy(model)
    optimizer = build(model)
    for index, batch in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = lr(index) if callable(lr) else lr
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        if before:
            before(model)
        optimizer.step()
        if after:
            after(model)
    return model


def assert_matches(carry, model, tolerance=1e-9):
    assert_close(carry.params, dict(model.named_parameters()), tolerance)
    assert_close(carry.buffers, dict(model.named_buffers()), tolerance)


def assert_close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def assert_equal(found, expected):
    assert_close(found, expected, 0)


def weights(carry):
    """Those of a `scalar_model`, or of a stack of them."""
    return carry.params["weight"].flatten().tolist()
