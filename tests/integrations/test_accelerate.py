import json

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

import functrain as ft
from functrain import errors, policies
from functrain.integrations.accelerate import Runner
from tests.integrations.hosts import SCORE, Job, in_accelerate, samples

RATE = policies.follow_schedule(lambda step: (step + 1) / 64)
EVERY_STEP = policies.keep_latest(ft.every(steps=1))


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def prepared(job):
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(job.model, job.optimizer())

    def step(batch=None):
        optimizer.zero_grad()
        loss = model(torch.ones(1))["loss"]
        accelerator.backward(loss)
        optimizer.step()
        return {"loss": loss}

    return accelerator, {"model": model, "optimizer": optimizer}, step


def test_a_script_that_knows_nothing_of_functrain_loads_the_checkpoint(tmp_path):
    in_accelerate(ft.chain(policies.stop_after(steps=2), EVERY_STEP), tmp_path, Job())
    checkpoint, job = tmp_path / "checkpoints/step-00000002-2", Job()
    prepared(job)[0].load_state(str(checkpoint))
    assert int(job.model.updates) == 2
    assert json.loads((checkpoint / "functrain.json").read_text())["state"]["step"] == 2


def test_the_state_also_travels_in_the_users_own_save_state(tmp_path):
    accelerator, objects, step = prepared(Job())
    with Runner(accelerator, RATE, tmp_path / "run", objects=objects, trackers=[]) as runner:
        runner.step(runner.start(), step())
        accelerator.save_state(str(tmp_path / "theirs"))
    accelerator, objects, step = prepared(Job())
    with Runner(accelerator, RATE, tmp_path / "run", objects=objects, trackers=[]) as runner:
        accelerator.load_state(str(tmp_path / "theirs"))
        state = runner.start()
    assert (state.step, state.lr) == (1, 2 / 64)


def test_fit_and_feed_work_with_it(tmp_path):
    job = Job()
    accelerator, objects, step = prepared(job)
    policy = ft.chain(RATE, policies.stop_after(epochs=1))
    with Runner(accelerator, policy, tmp_path, objects=objects, trackers=[]) as runner:
        ft.fit(runner, ft.Feed(DataLoader(samples(3)), seed=0), step)
    assert job.rates == [1 / 64, 2 / 64, 3 / 64]


def test_restoring_the_best_leaves_the_optimizer_and_registered_counters_as_they_are(tmp_path):
    job, counter = Job({1: 1.0}), Counter()
    accelerator, objects, step = prepared(job)
    accelerator.register_for_checkpointing(counter)
    policy = ft.chain(policies.evaluate(ft.every(steps=1)), policies.restore_best(SCORE))
    options = {"objects": objects, "evaluate": lambda: {SCORE.name: job.score()}, "trackers": []}
    with Runner(accelerator, policy, tmp_path, **options) as runner:
        state = runner.start()
        for _ in range(3):
            counter.count += 1
            state = runner.step(state, step())
        runner.finish(state)
    momentum = objects["optimizer"].state[job.model.weight]["momentum_buffer"]
    assert (int(job.model.updates), counter.count, momentum.item()) == (1, 3, 1.75)


def test_a_schedule_and_a_prepared_scheduler_together_are_an_error(tmp_path):
    accelerator, objects, step = prepared(Job())
    inner = objects["optimizer"].optimizer
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(inner, 0.5))
    with Runner(accelerator, RATE, tmp_path, objects=objects, trackers=[]) as runner:
        state, metrics = runner.start(), step()
        scheduler.step()
        with pytest.raises(errors.EffectError, match="something else changed it"):
            runner.step(state, metrics)


def test_what_accelerate_cannot_do_is_refused(tmp_path):
    accelerator, objects, _ = prepared(Job())
    with pytest.raises(errors.ConfigError, match="background= cannot apply"):
        Runner(accelerator, RATE, tmp_path, objects=objects, background=True)
    with pytest.raises(errors.ConfigError, match="Hand it to the host"):
        Runner(accelerator, RATE, tmp_path, objects={"model": torch.nn.Linear(1, 1)})
    with pytest.raises(errors.ConfigError, match="must be an Accelerator"):
        Runner(RATE, tmp_path, "folder")
    naming = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    with pytest.raises(errors.ConfigError, match="automatic_checkpoint_naming"):
        Runner(Accelerator(cpu=True, project_config=naming), RATE, tmp_path)


def test_it_has_no_public_name_that_a_plain_runner_lacks(tmp_path):
    def public(runner):
        return {name for name in dir(runner) if not name.startswith("_")}

    ours = Runner(Accelerator(cpu=True), ft.chain(), tmp_path)
    assert public(ours) == public(ft.Runner(ft.chain(), tmp_path))


def test_the_best_is_restored_with_the_registered_companions(tmp_path):
    accelerator, objects, step = prepared(Job())
    accelerator.register_for_checkpointing(normalizer := Counter(), counter := Counter())
    policy = ft.chain(policies.evaluate(ft.every(steps=1)), policies.restore_best(SCORE))
    options = {"trackers": [], "evaluate": lambda: {SCORE.name: -counter.count}}
    with Runner(accelerator, policy, tmp_path, objects=objects, **options) as runner:
        state = runner.start()
        for number in (1, 2, 3):
            normalizer.count, counter.count = number / 2, number
            state = runner.step(state, step())
        runner.finish(state)
    assert (normalizer.count, counter.count) == (0.5, 3)
