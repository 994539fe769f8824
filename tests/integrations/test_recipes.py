"""The recipes of docs/frameworks.md, against the real packages."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import functrain as ft
from functrain import errors, history, policies
from functrain.integrations import Embedding
from tests.ranks import in_process

pytestmark = pytest.mark.long
PAGE = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
RATE = policies.follow_schedule(lambda step: (step + 1) / 1024)
LATEST = policies.keep_latest(ft.every(steps=2))


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason='pip install ".[recipes]"')


def recipe(name):
    (source,) = (each for each in re.findall(r"```py\n(.*?)```", PAGE, re.S) if name in each)
    exec(source, scope := {"Embedding": Embedding, "ft": ft})
    return scope[name]


def rates_in(folder):
    return [each.lr for each in history.read(folder).events() if isinstance(each, ft.Measured)]


def in_keras(backend, root):
    os.environ.update(KERAS_BACKEND=backend, KERAS_HOME=str(root))
    import keras

    x = torch.linspace(-1, 1, 20).view(10, 2)
    loss = ft.Monitor("val_loss", mode="min")

    def train(folder, steps, *others, crash_after=None, optimizer=None):
        class Host(recipe("KerasPolicy")):
            def on_train_batch_begin(self, batch, logs=None):
                assert self.state.step != crash_after

        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,)), *layers])
        model.compile(optimizer or keras.optimizers.Adam(), "mse")
        policy = ft.chain(RATE, LATEST, policies.stop_after(steps=steps), *others)
        config = model.optimizer.get_config() | {"name": None}
        host = Host(policy, root / folder, config=config, trackers=[])
        feed = ft.Feed(DataLoader(TensorDataset(x, x.sum(1)), 2, shuffle=True), seed=0)
        host.fit(model, feed, (x.numpy(), x.sum(1).numpy()), verbose=0)
        return [each.tolist() for each in model.get_weights()], host.state

    ranking = policies.evaluate(ft.every(epochs=1)), policies.keep_top_k(loss)
    whole, state = train("whole", 12, *ranking)
    assert (state.step, state.epoch, state.evaluations) == (12, 2, 3)
    with pytest.raises(AssertionError):
        train("parts", 12, *ranking, crash_after=7)
    assert train("parts", 12, *ranking)[0] == train("parts", 12, *ranking)[0] == whole
    with pytest.raises(errors.ProgramChanged, match=r"config.beta_1 +0.9 -> 0.5"):
        train("parts", 13, *ranking, optimizer=keras.optimizers.Adam(beta_1=0.5))

    worst = policies.restore_best(ft.Monitor("val_loss", mode="max"))
    restored, state = train("best", 12, policies.evaluate(ft.every(steps=3)), worst)
    assert restored == train("short", state.best["val_loss"].step)[0] != whole

    # Adam's first update moves each weight by the rate, which shows that it was applied.
    start, after = (train(f"step-{steps}", steps)[0][-1][0] for steps in (0, 1))
    return abs(after - start)


@needs("keras")
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_follows_the_schedule_and_resumes_exactly_in_mid_epoch(backend, tmp_path):
    assert in_process(in_keras, backend, tmp_path, timeout=400) == pytest.approx(1 / 1024, rel=1e-3)


@needs("stable_baselines3")
def test_an_agent_follows_the_schedule_resumes_and_keeps_its_best(tmp_path):
    from stable_baselines3 import PPO

    score = ft.Monitor("score", mode="min")

    def train(steps, **options):
        agent = PPO(
            "MlpPolicy", "CartPole-v1", n_steps=16, batch_size=8, n_epochs=1, seed=0, **options
        )
        rates, optimizer = [], agent.policy.optimizer
        optimizer.register_step_post_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
        ranking = policies.evaluate(ft.every(steps=1)), policies.keep_top_k(score)
        policy = ft.chain(RATE, LATEST, *ranking, policies.stop_after(steps=steps))
        host = recipe("AgentPolicy")(
            policy, tmp_path, evaluate=lambda: {"score": host.state.step}, trackers=[]
        )
        host.learn(agent, 80)
        return host, rates

    assert train(2)[1] == [n / 1024 for n in (1, 1, 2, 2)]
    assert train(2)[1] == []
    with pytest.raises(errors.ProgramChanged, match=r"optimizer.eps"):
        train(9, policy_kwargs={"optimizer_kwargs": {"eps": 0.1}})
    host, rates = train(9)
    assert rates == [n / 1024 for n in (3, 3, 4, 4, 5, 5)]
    assert rates_in(tmp_path) == [n / 1024 for n in range(1, 6)]
    assert host.state.counts["timesteps"] == 80
    assert {int(each["step"]) for each in host.model.policy.optimizer.state.values()} == {10}
    assert PPO.load(host.best_checkpoint()).num_timesteps == 16
