"""A small GPT on Python's help pages, in the style of nanoGPT.

Batches start at random offsets, the next one is fetched during the backward pass, gradients are
accumulated, and the learning rate is set by hand.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", type=Path, default="runs/gpt")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()
BLOCK, WIDTH, BATCH, ACCUMULATE, WARMUP, PEAK = 32, 32, 8, 2, 10, 1e-2

torch.manual_seed(0)
text = torch.tensor(list("\n".join(topics.values()).encode()))
splits = {"train": text[:-20_000], "val": text[-20_000:]}


def get_batch(split, generator=None):
    offsets = torch.randint(len(splits[split]) - BLOCK, (BATCH, 1), generator=generator)
    windows = splits[split][offsets + torch.arange(BLOCK + 1)]
    return windows[:, :-1], windows[:, 1:]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(BLOCK, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.1)
        nn.init.normal_(self.positions.weight, std=0.1)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, inputs, targets):
        hidden = self.tokens(inputs) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(BLOCK)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(hidden)).mT, targets)


def rate_at(step):
    if step < WARMUP:
        return PEAK * (step + 1) / WARMUP
    done = (step - WARMUP) / (args.steps - WARMUP)
    return PEAK * (0.55 + 0.45 * math.cos(math.pi * done))


@torch.no_grad()
def estimate_loss():
    generator = torch.Generator().manual_seed(0)  # the same batches each time
    model.eval()
    losses = [model(*get_batch("val", generator)) for _ in range(4)]
    model.train()
    return {"val_loss": torch.stack(losses).mean().item()}


model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK, betas=(0.9, 0.95), weight_decay=0.1)

args.folder.mkdir(parents=True, exist_ok=True)
step, best = 0, math.inf
batch = get_batch("train")
while step < args.steps:
    for group in optimizer.param_groups:
        group["lr"] = rate_at(step)
    for _ in range(ACCUMULATE):
        loss = model(*batch)
        batch = get_batch("train")
        (loss / ACCUMULATE).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if step % 10 == 0 and (score := estimate_loss()["val_loss"]) < best:
        best = score
        torch.save(model.state_dict(), args.folder / "best.pt")

print(f"Validation loss: {estimate_loss()['val_loss']:.3f}")
