"""The hosts in examples/ for Keras and stable-baselines3, against the real packages."""

import os
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import functrain as ft
from functrain import errors, history, policies
from tests.ranks import in_process

pytestmark = pytest.mark.long
EXAMPLES = Path(__file__).parents[2] / "examples"
RATE = policies.follow_schedule(lambda step: (step + 1) / 1024)
LATEST = policies.keep_latest(ft.every(steps=2))


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason='pip install ".[recipes]"')


def recipe(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name]


def rates_in(folder):
    return [each.lr for each in history.read(folder).events() if isinstance(each, ft.Measured)]


def in_keras(backend, root):
    os.environ.update(KERAS_BACKEND=backend, KERAS_HOME=str(root))
    import keras

    x, given = torch.linspace(-1, 1, 20).view(10, 2), {}
    loss = ft.Monitor("val_loss", mode="min")

    def feed():
        return ft.Feed(DataLoader(TensorDataset(x, x.sum(1)), 2, shuffle=True), seed=0)

    def train(folder, steps, *others, crash_after=None, optimizer=None):
        class Host(recipe("keras_policy.py", "KerasPolicy")):
            def on_train_batch_begin(self, batch, logs=None):
                assert self.state.step != crash_after
                super().on_train_batch_begin(batch, logs)

            def batches(self, at):
                for step, batch in enumerate(super().batches(at), at.step + 1):
                    given[folder, step] = batch[1].tolist()
                    yield batch

        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,)), *layers])
        model.compile(optimizer or keras.optimizers.Adam(), "mse")
        policy = ft.chain(RATE, LATEST, policies.stop_after(steps=steps), *others)
        config = model.optimizer.get_config() | {"name": None}
        host = Host(policy, root / folder, config=config, trackers=[])
        host.fit(model, feed(), (x.numpy(), x.sum(1).numpy()), verbose=0)
        return [each.tolist() for each in model.get_weights()], host.state

    ranking = policies.evaluate(ft.every(epochs=1)), policies.keep_top_k(loss)
    whole, state = train("whole", 12, *ranking)
    assert (state.step, state.epoch, state.evaluations) == (12, 2, 3)
    with pytest.raises(AssertionError):
        train("parts", 12, *ranking, crash_after=7)
    assert train("parts", 12, *ranking)[0] == train("parts", 12, *ranking)[0] == whole
    for step in range(1, 13):
        assert ft.batch_at(root / "parts", feed(), step).batch[1].tolist() == given["whole", step]
    with pytest.raises(errors.ProgramChanged, match=r"config.beta_1 +0.9 -> 0.5"):
        train("parts", 13, *ranking, optimizer=keras.optimizers.Adam(beta_1=0.5))

    worst = policies.restore_best(ft.Monitor("val_loss", mode="max"))
    restored, state = train("best", 12, policies.evaluate(ft.every(steps=3)), worst)
    assert restored == train("short", state.best["val_loss"].step)[0] != whole

    # Adam's first update moves a bias from 0 by the rate, which shows that it was applied.
    return abs(train("one step", 1)[0][-1][0])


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
        host = recipe("stable_baselines_policy.py", "AgentPolicy")(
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
