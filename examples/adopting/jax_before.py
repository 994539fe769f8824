"""A net that learns a wave, in plain JAX with optax. It needs those two.

The weights and Adam's moments are in bfloat16, dropout takes a key, and NumPy draws the data.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", type=Path, default="runs/jax")
parser.add_argument("--steps", type=int, default=500)
args = parser.parse_args()

schedule = optax.warmup_cosine_decay_schedule(0.0, 2e-2, 10, args.steps)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))


def layer(key, inputs, outputs):
    weight = jax.random.normal(key, (inputs, outputs), jnp.bfloat16) * inputs**-0.5
    return {"weight": weight, "bias": jnp.zeros(outputs, jnp.bfloat16)}


def loss_fn(params, key, x):
    first, last = params
    hidden = jnp.tanh(x.astype(jnp.bfloat16) @ first["weight"] + first["bias"])
    hidden = hidden * jax.random.bernoulli(key, 0.95, hidden.shape) / 0.95
    return jnp.mean((hidden @ last["weight"] + last["bias"] - jnp.sin(x)) ** 2)


@jax.jit
def train_step(params, opt_state, key, x):
    key, dropout_key = jax.random.split(key)
    loss, grads = jax.value_and_grad(loss_fn)(params, dropout_key, x)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, key, loss


rng = np.random.default_rng(0)
key, first_key, last_key = jax.random.split(jax.random.key(0), 3)
params = [layer(first_key, 1, 64), layer(last_key, 64, 1)]
opt_state = optimizer.init(params)

for step in range(args.steps):
    x = rng.uniform(-3, 3, (64, 1)).astype(np.float32)
    params, opt_state, key, loss = train_step(params, opt_state, key, x)
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.4f}")

args.folder.mkdir(parents=True, exist_ok=True)
np.savez(args.folder / "params.npz", *(each.astype(float) for each in jax.tree.leaves(params)))
