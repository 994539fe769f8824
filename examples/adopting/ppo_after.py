"""PPO on CartPole, in the style of CleanRL. It needs gymnasium.

Episodes run on from one rollout into the next, so the environments are part of the run's state.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import functrain as ft
from functrain import policies

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", type=Path, default="runs/ppo")
parser.add_argument("--steps", type=int, default=80, help="rollouts, each with its updates")
parser.add_argument("--episode-limit", type=int, default=500)
args = parser.parse_args()
ENVS, HORIZON, RATE, GAMMA, LAMBDA, CLIP = 4, 64, 2e-3, 0.98, 0.95, 0.2

torch.manual_seed(0)
np.random.seed(0)
envs = gym.vector.SyncVectorEnv(
    [lambda: gym.make("CartPole-v1", max_episode_steps=args.episode_limit)] * ENVS,
    autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
)


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))


agent = nn.ModuleDict({"actor": network(2), "critic": network(1)})
optimizer = torch.optim.Adam(agent.parameters(), lr=RATE, eps=1e-5)


@torch.no_grad()
def roll_out(obs):
    rows = []
    for _ in range(HORIZON):
        seen = torch.tensor(obs)
        choices = Categorical(logits=agent.actor(seen))
        action = choices.sample()
        obs, reward, fell, timed_out, _ = envs.step(action.numpy())
        reward, goes_on = torch.tensor(reward).float(), torch.tensor(~(fell | timed_out))
        rows.append((seen, action, choices.log_prob(action), reward, goes_on))
    seen, actions, log_probs, rewards, goes_on = map(torch.stack, zip(*rows, strict=True))
    values = agent.critic(torch.cat([seen, torch.tensor(obs)[None]])).squeeze(-1)
    advantages = rewards + GAMMA * goes_on * values[1:] - values[:-1]
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += GAMMA * LAMBDA * goes_on[t] * advantages[t + 1]
    columns = seen, actions, log_probs, advantages, advantages + values[:-1]
    return obs, [each.flatten(0, 1) for each in columns], int((~goes_on).sum())


def update(seen, actions, old_log_probs, advantages, returns):
    choices = Categorical(logits=agent.actor(seen))
    ratio = (choices.log_prob(actions) - old_log_probs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    error = (agent.critic(seen).squeeze(-1) - returns).square()
    loss = (0.25 * error - gain - 0.01 * choices.entropy()).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
    optimizer.step()
    return loss.item()


obs, _ = envs.reset(seed=0)
world, parts = ft.Box(), ("state", "np_random", "_elapsed_steps")  # all that a CartPole remembers
policy = ft.chain(policies.keep_latest(ft.every(steps=5)), policies.stop_after(steps=args.steps))
objects = {"model": agent, "optimizer": optimizer, "world": world}
with ft.Runner(policy, args.folder, objects=objects) as runner:
    state = runner.start()
    obs, saved = world.value or (obs, {})
    for name, values in saved.items():
        envs.set_attr(name, values)
    while not state.stopped:
        optimizer.param_groups[0]["lr"] = RATE * (1 - state.step / args.steps)
        obs, rollout, episodes = roll_out(obs)
        for _ in range(4):
            for indices in np.split(np.random.permutation(ENVS * HORIZON), 4):
                loss = update(*(each[indices] for each in rollout))
        world.value = obs, {name: envs.get_attr(name) for name in parts}
        state = runner.step(state, {"loss": loss, "episodes": episodes})
    runner.finish(state)
