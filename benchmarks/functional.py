"""Pure steps against a module with torch.optim, and against JAX with optax if they are installed.

    python benchmarks/functional.py [--only mlp|transformer|memory] [--rounds 60]

Everything runs on one thread of one core. The contenders take turns in short blocks, and each
figure is the median over the rounds of a block's CPU time, as a ratio to the same round's baseline.
Against JAX there is also the ratio of the two fastest blocks, which a busy machine disturbs least.
Peak memory is that of tensors, by the profiler. Growth is that of the process, on Linux.
"""

import argparse
import copy
import gc
import importlib.util
import itertools
import os
import statistics
import sys
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from functrain import functional

BASELINE = "module, AdamW"
MEMBERS = 32


class Transformer(nn.Module):
    def __init__(self, vocabulary=2048, width=256, layers=4, length=64):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.position = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.blocks = nn.ModuleList(copy.deepcopy(layer) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens):
        hidden = self.embed(tokens) + self.position
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(hidden).flatten(0, 1)


@cache
def job(name):
    """A model, and batches to cycle through."""
    torch.manual_seed(0)
    if name == "mlp":
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        return model, [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(256)]
    return Transformer(), [
        (torch.randint(2048, (8, 64)), torch.randint(2048, (512,))) for _ in range(8)
    ]


def loss_fn(model, batch):
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


def ordinary(model, batches, *, fused=None, compile=False):
    model, batches = copy.deepcopy(model), itertools.cycle(batches)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=fused)
    forward = torch.compile(loss_fn) if compile else loss_fn

    def step():
        optimizer.zero_grad()
        loss = forward(model, next(batches))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


@cache
def train_step(model, **options):
    return functional.train_step(model, loss_fn, functional.adamw(), **options)


def pure(model, batches, *, stacked=False, **options):
    optimizer, batches = functional.adamw(), itertools.cycle(batches)
    carry = functional.init(model, optimizer, seed=0)
    carry = functional.stack([carry] * MEMBERS) if stacked else carry
    advance = train_step(model, stacked=stacked, **options)

    def step():
        nonlocal carry
        carry, metrics = advance(carry, next(batches), 1e-3)
        return metrics["loss"]

    return step


def with_jax(model, batches, *, stacked=False):
    """JAX at its best: the rate is a constant, and nothing is handed to another thread."""
    import jax
    import optax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    optimizer = optax.adamw(1e-3, weight_decay=0.01)
    params = [jax.numpy.array(param.detach().numpy().T) for param in model.parameters()]
    carry = params, optimizer.init(params)
    batches = itertools.cycle([[jax.numpy.array(t.numpy()) for t in batch] for batch in batches])

    def loss(params, inputs, labels):
        logits = jax.nn.relu(inputs @ params[0] + params[1]) @ params[2] + params[3]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def update(carry, batch):
        value, grads = jax.value_and_grad(loss)(carry[0], *batch)
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    if stacked:
        carry = jax.tree.map(lambda leaf: jax.numpy.stack([leaf] * MEMBERS), carry)
        update = jax.vmap(update, in_axes=(0, None))
    advance = jax.jit(update)

    def step():
        nonlocal carry
        carry, value = advance(carry, next(batches))
        return value

    return step


SINGLE = {
    BASELINE: ordinary,
    "module, fused AdamW": partial(ordinary, fused=True),
    "compiled module, fused AdamW": partial(ordinary, fused=True, compile=True),
    "pure, eager": pure,
    "pure, compiled": partial(pure, compile=True),
}
DONATING = {
    "pure, eager, donating": partial(pure, donate=True),
    "pure, compiled, donating": partial(pure, compile=True, donate=True),
}
MANY = {
    "pure, stacked": partial(pure, stacked=True),
    "pure, stacked, compiled": partial(pure, stacked=True, compile=True),
}
# Each under the label of the contender that it is compared with.
JAX = {
    "pure, compiled": ("JAX", with_jax),
    "pure, stacked, compiled": ("JAX, stacked", partial(with_jax, stacked=True)),
}


def race(name, contenders, rounds, block):
    """Each contender's seconds per step in each round."""
    model, batches = job(name)
    steps, losses = {}, {}
    for label, build in contenders.items():
        steps[label] = build(model, batches)
        began = time.perf_counter()
        losses[label] = [float(steps[label]().mean()) for _ in range(4)]
        print(f"{label}: the first steps took {time.perf_counter() - began:.1f} s", file=sys.stderr)
        # All start from the same weights, so all must be doing the same work.
        torch.testing.assert_close(losses[label], losses[BASELINE], rtol=1e-3, atol=0)
    times = {label: [] for label in steps}
    for _ in range(rounds):
        for label, step in steps.items():
            begin = time.process_time()
            for _ in range(block):
                loss = step()
            np.asarray(loss)  # It waits for JAX.
            times[label].append((time.process_time() - begin) / block)
    return times


def ratios(times, label, base=BASELINE):
    """The lower quartile, the median and the upper quartile."""
    each = [ours / theirs for ours, theirs in zip(times[label], times[base], strict=True)]
    return statistics.quantiles(each, n=4, method="inclusive")


def report_mlp(rounds):
    has_jax = all(importlib.util.find_spec(name) for name in ("jax", "optax"))
    times = race("mlp", SINGLE | MANY | dict(JAX.values() if has_jax else ()), rounds, block=128)
    print("\nMLP 64-64-10, batch 32")
    print(f"{'':30}{'us/step':>9}{'ratio':>7}{'quartiles':>13}{'throughput per model':>22}")
    for label, seconds in times.items():
        low, middle, high = ratios(times, label)
        throughput = (MEMBERS if "stacked" in label else 1) / middle
        print(
            f"{label:30}{statistics.median(seconds) * 1e6:9.0f}{middle:7.3f}"
            f"{f'{low:.3f}-{high:.3f}':>13}{throughput:21.1f}x"
        )
    if not has_jax:
        print("JAX, optax: absent. Install functrain[bench].")
        return
    for ours, (theirs, _) in JAX.items():
        low, middle, high = ratios(times, ours, theirs)
        fastest = min(times[ours]) / min(times[theirs])
        print(f"{ours} over {theirs}: {middle:.2f} ({low:.2f}-{high:.2f}), at best {fastest:.2f}")


def report_transformer(rounds):
    size = sum(param.numel() for param in Transformer().parameters())
    times = race("transformer", SINGLE | DONATING, max(rounds // 6, 2), block=2)
    print(f"\nTransformer, {size / 1e6:.1f} million parameters, batch 8 x 64")
    print(f"{'':30}{'ms/step':>9}{'ratio':>7}{'quartiles':>13}{'peak MiB':>10}")
    for label, seconds in times.items():
        low, middle, high = ratios(times, label)
        print(
            f"{label:30}{statistics.median(seconds) * 1e3:9.0f}{middle:7.2f}"
            f"{f'{low:.2f}-{high:.2f}':>13}{peak_mib(label):10.0f}"
        )


def peak_mib(label):
    """The most that tensors held during a step, with weights and optimizer state."""
    model, batches = job("transformer")
    build = (SINGLE | DONATING)[label]
    build(model, batches)()  # So that compiling is not in the profile.
    with torch.profiler.profile(profile_memory=True) as profile:
        step = build(model, batches)
        for _ in range(3):
            step()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes)) / 2**20


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def report_memory():
    print("\nGrowth over 10,000 steps of the MLP, after 500 to warm up")
    print(f"{'':30}{'resident MiB':>13}{'Python objects':>16}")
    for label in ("pure, eager", "pure, compiled", "pure, stacked, compiled"):
        step = (SINGLE | MANY)[label](*job("mlp"))
        marks = []
        for count in (250, 250, 10_000):  # The first count of objects grows the heap itself.
            for _ in range(count):
                step()
            gc.collect()
            marks.append((len(gc.get_objects()), resident_mib()))
        (objects, before), (more_objects, after) = marks[1:]
        print(f"{label:30}{after - before:+13.2f}{more_objects - objects:+16d}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["mlp", "transformer", "memory"])
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # XLA sizes its thread pool by this.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(f"torch {torch.__version__}")
    if args.only in (None, "mlp"):
        report_mlp(max(args.rounds, 2))
    if args.only in (None, "memory") and sys.platform == "linux":
        report_memory()
    if args.only in (None, "transformer"):
        report_transformer(args.rounds)


if __name__ == "__main__":
    main()
