"""Train a small byte-level transformer on Python's own reference text, on any number of ranks.

    python examples/language_model.py
    torchrun --standalone --nproc-per-node 2 examples/language_model.py
    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/language_model.py --fsdp

It streams the text, ramps its batch up, and keeps time in tokens. Each update sees the same batches
on 1, 2, 3 or 6 ranks, so a run may move between them.
"""

import argparse
import os
import random
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import functrain as ft
from functrain import policies, schedules

CONTEXT, WIDTH, MOST_RANKS = 64, 64, 6


class Transformer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        # ReLU's kink would magnify the rounding that differs between numbers of ranks.
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, dropout, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, text):
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1], text.device)
        hidden = self.tokens(text) + self.positions.weight[: text.shape[1]]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


class Windows(IterableDataset):
    """Reads pages in an order that the epoch decides, and packs them into windows of bytes.

    Its state lets a resumed feed jump to its place, where it would otherwise read up to it.
    """

    def __init__(self, names):
        self.names, self.epoch = names, 0
        self.offset = 0

    def set_epoch(self, epoch):
        self.epoch, self.offset = epoch, 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(self.names, len(self.names))
        text = "".join(topics[name] for name in order).encode()
        while len(window := text[self.offset : self.offset + CONTEXT + 1]) > CONTEXT:
            self.offset += CONTEXT
            yield torch.tensor(list(window))

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def loaders():
    names = sorted(topics)
    held_out = torch.stack(list(Windows(names[-3:])))[:200]
    return DataLoader(Windows(names[:-3]), 4), DataLoader(held_out, 32)


def token_losses(model, batch):
    logits = model(batch[:, :-1]).flatten(0, 1)
    return {"loss": nn.functional.cross_entropy(logits, batch[:, 1:].flatten(), reduction="none")}


def loss_fn(model, batch):
    losses = token_losses(model, batch)["loss"]
    return losses.mean(), {"tokens": ft.Count(len(losses))}


def join_ranks(device):
    """Like `init_process_group()`, but each restart by torchrun gets keys of its own.

    With the plain call, a restarted worker can read a dead worker's address and fail to connect.
    """
    store, rank, world_size = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=attempt, rank=rank, world_size=world_size)


def parallelise(model, fsdp):
    if not fsdp:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--folder", default="runs/language_model")
    parser.add_argument("--tokens", type=int, default=1_500_000)
    parser.add_argument("--save-every", type=int, default=100_000, help="in tokens")
    parser.add_argument("--ramp-steps", type=int, default=200, help="to triple the batch in")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--fsdp", action="store_true", help="shard the model, under torchrun")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model, ranks = Transformer(args.dropout).to(device), 1
    if "RANK" in os.environ:
        join_ranks(device)
        model, ranks = parallelise(model, args.fsdp), dist.get_world_size()
    # The same weights, but each rank its own dropout.
    torch.manual_seed(1 + int(os.environ.get("RANK", 0)))
    if MOST_RANKS % ranks:
        parser.error(f"{ranks} ranks cannot share {MOST_RANKS} batches evenly")

    train_loader, val_loader = loaders()
    optimizer = torch.optim.AdamW(model.parameters())
    ramp = schedules.linear(start=1, end=3, steps=args.ramp_steps)
    feed = ft.Feed(
        train_loader, accumulate=lambda step: round(ramp(step)) * MOST_RANKS // ranks, device=device
    )
    step = ft.train_step(model, loss_fn, optimizer, clip_norm=1.0)

    loss, tokens = ft.Monitor("val/loss", mode="min"), args.tokens
    rate = schedules.warmup_cosine(peak=5e-3, warmup_steps=tokens // 10, total_steps=tokens)
    policy = ft.chain(
        policies.follow_schedule(rate, by="tokens"),
        policies.evaluate(ft.every(tokens=250_000)),
        policies.keep_top_k(loss),
        policies.keep_latest(ft.every(tokens=args.save_every), n=2),
        policies.stop_on_nonfinite(),
        policies.stop_after(tokens=tokens),
        policies.log_metrics(ft.every(tokens=25_000)),
    )

    def validate():
        return {"val": ft.mean_metrics(model, val_loader, token_losses, device=device)}

    objects = {"model": model, "optimizer": optimizer}
    with ft.Runner(policy, args.folder, objects=objects, evaluate=validate, config=args) as runner:
        ft.fit(runner, feed, step)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
