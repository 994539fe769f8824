"""A host for PPO and A2C of stable-baselines3, to copy.

    host = AgentPolicy(policy, folder, evaluate=score)
    host.learn(agent, 100_000)
    best = PPO.load(host.best_checkpoint())

The library sets its own rate before its updates, and `overrules_scheduler` undoes that. If the
environment is wrapped in `VecNormalize`, save and load its statistics beside the agent.
"""

import json
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import load_from_zip_file

import functrain as ft
from functrain.integrations import Embedding


class AgentPolicy(Embedding, BaseCallback):
    checkpoint_file, overrules_scheduler = "agent.zip", True

    def learn(self, agent, timesteps):
        BaseCallback.__init__(self)
        self.model, self.has_rolled_out = agent, False
        objects = {"model": agent.policy, "optimizer": agent.policy.optimizer}
        if path := self.latest_checkpoint():
            self.before_loading(path, objects)
            agent.set_parameters(path)
            self.load_state_dict(json.loads(Path(path).with_name("functrain.json").read_text()))
        with self.closing_on_error():
            self.start(objects)
            agent.num_timesteps = done = self.state.counts.get("timesteps", 0)
            agent.learn(timesteps - done, self, reset_num_timesteps=False)
            self.finish()

    def _on_rollout_end(self):
        self.has_rolled_out = True

    def _on_rollout_start(self):  # the first hook after the updates
        if self.has_rolled_out:
            self.has_rolled_out, rewards = False, self.model.rollout_buffer.rewards
            self.step({"reward": rewards.mean(), "timesteps": ft.Count(rewards.size)})

    _on_training_end = _on_rollout_start

    def _on_step(self):
        return not self.state.stopped

    def save(self, folder, weights_only):
        self.model.save(folder / self.checkpoint_file)
        (folder / "functrain.json").write_text(json.dumps(self.state_dict()))

    def restore(self, folder, weights_only):
        _, saved, _ = load_from_zip_file(folder / self.checkpoint_file, load_data=False)
        wanted = {"policy": saved["policy"]} if weights_only else saved
        self.model.set_parameters(wanted, exact_match=False)

    def halt(self):
        """`_on_step` reads the state."""
