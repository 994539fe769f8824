"""A small GPT under clipping and AdamW: pure steps beside a module, torch.compile and JAX.

    python -m benchmarks.gpt [--only steps|start] [--rounds 40]

All is CPU time, on one thread of one core. Every contender begins with the same weights, and must
give the same losses. A first step is timed in a process of its own, from building the step on, and
with the C++ compiler's time: once with empty caches, and once with those that this left.
"""

import argparse
import copy
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

from benchmarks.ratios import compare
from functrain import functional

WORDS, WIDTH, HEADS, DEPTH, LENGTH, ROWS = 512, 128, 4, 2, 64, 8
RATE, STEPS = 1e-3, 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden):
        parts = self.qkv(self.before_attention(hidden)).split(WIDTH, -1)
        heads = [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts]
        attended = scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.narrow(gelu(self.widen(self.before_mlp(hidden)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(WORDS, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(*(Layer() for _ in range(DEPTH)))
        self.last = nn.LayerNorm(WIDTH)

    def forward(self, ids):
        hidden = self.layers(nn.functional.embedding(ids, self.words) + self.positions)
        return nn.functional.linear(self.last(hidden), self.words)


def loss_fn(model, batch):
    ids, labels = batch
    return cross_entropy(model(ids).flatten(0, 1), labels.flatten())


def job():
    torch.manual_seed(0)
    texts = torch.randint(WORDS, (STEPS, ROWS, LENGTH + 1))
    return GPT(), [(text[:, :-1].contiguous(), text[:, 1:].contiguous()) for text in texts]


def ordinary(model, batches, compile=False):
    model, batches = copy.deepcopy(model), itertools.cycle(batches)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    forward = torch.compile(loss_fn) if compile else loss_fn

    def step():
        optimizer.zero_grad()
        loss = forward(model, next(batches))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def pure(model, batches, **options):
    optimizer = functional.chain(functional.clip_by_global_norm(1.0), functional.adamw())
    advance = functional.train_step(model, loss_fn, optimizer, **options)
    carry, batches = functional.init(model, optimizer, seed=0), itertools.cycle(batches)

    def step():
        nonlocal carry
        carry, metrics = advance(carry, next(batches), RATE)
        return metrics["loss"].item()

    return step


def jax_loss(params, ids, labels):
    import jax
    import optax

    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def normed(name, x):
        centered = x - x.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5)
        return centered * scale * params[f"{name}.weight"] + params[f"{name}.bias"]

    hidden = (params["words"][ids] + params["positions"]).reshape(-1, WIDTH)
    for layer in (f"layers.{index}" for index in range(DEPTH)):
        joined = dense(f"{layer}.qkv", normed(f"{layer}.before_attention", hidden))
        query, key, value = joined.reshape(ROWS, LENGTH, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        scores = query @ key.mT * query.shape[-1] ** -0.5
        shares = jax.nn.softmax(jax.numpy.where(jax.numpy.tri(LENGTH, dtype=bool), scores, -1e30))
        hidden += dense(f"{layer}.mix", (shares @ value).swapaxes(1, 2).reshape(hidden.shape))
        wide = dense(f"{layer}.widen", normed(f"{layer}.before_mlp", hidden))
        hidden += dense(f"{layer}.narrow", jax.nn.gelu(wide))
    logits = normed("last", hidden) @ params["words"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels.ravel()).mean()


def with_jax(model, batches):
    """JAX at its best: it donates its state, and has the rate as a constant."""
    import jax
    import optax

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE, weight_decay=0.01))
    params = {
        name: jax.numpy.array(param.detach().numpy().T if "layers" in name else param.detach())
        for name, param in model.named_parameters()
    }
    carry = params, optimizer.init(params)
    batches = itertools.cycle([[jax.numpy.array(t.numpy()) for t in batch] for batch in batches])

    @partial(jax.jit, donate_argnums=0)
    def advance(carry, batch):
        loss, grads = jax.value_and_grad(jax_loss)(carry[0], *batch)
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), loss

    def step():
        nonlocal carry
        carry, loss = jax.block_until_ready(advance(carry, next(batches)))
        return float(loss)

    return step


CONTENDERS = {
    "module, fused AdamW": ordinary,
    "torch.compile, fused AdamW": partial(ordinary, compile=True),
    "pure, eager": pure,
    "pure, compiled": partial(pure, compile=True),
}
if importlib.util.find_spec("jax") and importlib.util.find_spec("optax"):
    CONTENDERS["JAX"] = with_jax


def seconds_per_step(step):
    began = time.process_time()
    for _ in range(STEPS):
        step()
    return (time.process_time() - began) / STEPS


def report_steps(rounds):
    steps = {name: build(*job()) for name, build in CONTENDERS.items()}
    first, *others = ([step() for _ in range(STEPS)] for step in steps.values())
    torch.testing.assert_close(others, [first] * len(others), rtol=1e-4, atol=0)
    timers = {name: partial(seconds_per_step, step) for name, step in steps.items()}
    compare("A step", timers, rounds, "ms", 1e3)
    if "JAX" in timers:
        pair = {name: timers[name] for name in ("JAX", "pure, compiled")}
        compare("A step, over JAX's", pair, rounds, "ms", 1e3)


def first_step(name):
    if name == "JAX":
        importlib.import_module("optax")  # as torch has been
    model, batches = job()
    began = sum(os.times()[:4])
    CONTENDERS[name](model, batches)()
    print(sum(os.times()[:4]) - began)


def report_start():
    print(f"\nSeconds to the first step\n{'':<44}{'cold':>7}{'restart':>9}")
    for name in CONTENDERS:
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "TMPDIR": folder,  # where Inductor keeps its precompiled headers
                "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
                "TORCHINDUCTOR_COMPILE_THREADS": "1",  # so that no worker's time goes uncounted
                "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            command = [sys.executable, "-m", "benchmarks.gpt", "--first-step", name]
            cold, restart = (
                float(subprocess.check_output(command, env=os.environ | settings)) for _ in range(2)
            )
        print(f"{name:<44}{cold:>7.1f}{restart:>9.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["steps", "start"])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--first-step", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # XLA sizes its thread pool by this.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if args.first_step:
        first_step(args.first_step)
        return
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}")
    if args.only != "start":
        report_steps(max(args.rounds, 2))
    if args.only != "steps":
        report_start()


if __name__ == "__main__":
    main()
