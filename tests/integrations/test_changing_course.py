"""Stages, named evaluations, commands and forks, in each host."""

import time

import pytest
import torch

import functrain as ft
from functrain import errors, history, policies
from functrain.integrations.transformers import PolicyCallback
from tests.integrations.hosts import (
    FILES,
    HOSTS,
    SCORE,
    Job,
    Module,
    in_lightning,
    join_as_a_launcher_would,
    on_disk,
    transformers_trainer,
)
from tests.integrations.learning import Learner
from tests.integrations.programs import LoadsFirst, Program
from tests.ranks import run_ranks

each_host = pytest.mark.parametrize("name", HOSTS)
LATEST = policies.keep_latest(ft.every(steps=1))
RATE = policies.follow_schedule(lambda step: (step + 1) / 64)
STAGES = policies.stages(
    {
        "head": ft.chain(RATE, policies.stop_after(steps=2)),
        "full": ft.chain(RATE, policies.stop_after(steps=3)),
    }
)


class Unfreezing(Learner):
    """Trains its head. The second stage changes that, and adds a buffer and the body's group."""

    def __post_init__(self):
        super().__post_init__()
        self.entered = []
        self.options["handlers"] = {ft.EnterStage: self.enter}

    def optimizer(self):
        self.adam = torch.optim.AdamW(self.model.head.parameters(), lr=0.1)
        self.adam.register_step_post_hook(self._note_rates)
        return self.adam

    def _note_rates(self, optimizer, *arguments):
        self.rates.append([round(group["lr"] * 128) for group in optimizer.param_groups])

    def enter(self, effect, state):
        self.entered.append(effect.name)
        self.model.body.requires_grad_(effect.name == "full")
        if effect.name == "full":
            self.model.head.weight.data.mul_(0.5)
            self.model.register_buffer("added", torch.ones(1))
            self.adam.add_param_group({"params": self.model.body.parameters(), "lr": 0.05})


def train(name, folder, steps, job, *others):
    HOSTS[name](ft.chain(LATEST, policies.stop_after(steps=steps), *others), folder, job)
    return job


@each_host
def test_a_run_that_adds_a_group_and_is_stopped_at_every_step_equals_the_unbroken_one(
    name, tmp_path
):
    unbroken = train(name, tmp_path / "unbroken", 9, Unfreezing(), STAGES)
    assert unbroken.rates == [[2], [4], [2, 1], [4, 2], [6, 3]]
    jobs = [train(name, tmp_path / "broken", steps, Unfreezing(), STAGES) for steps in range(1, 6)]
    assert [job.rates for job in jobs] == [[each] for each in unbroken.rates]
    assert jobs[-1].weights() == unbroken.weights()
    assert jobs[-1].entered == unbroken.entered == ["head", "full"]


@each_host
def test_renamed_stages_are_refused_before_any_handler_is_called(name, tmp_path):
    train(name, tmp_path, 3, Unfreezing(), STAGES)
    renamed, job = policies.stages({"first": RATE, "full": RATE}), Unfreezing()
    with pytest.raises(errors.ConfigError, match="Keep their names and their order"):
        train(name, tmp_path, 4, job, renamed)
    assert job.entered == []


def test_a_stage_with_no_schedule_leaves_the_rate_to_the_trainers_scheduler(tmp_path):
    stages = {"head": ft.chain(RATE, policies.stop_after(steps=2)), "full": ft.chain()}
    job = Unfreezing(host_options={"lr_scheduler_type": "linear", "max_steps": 4})
    train("transformers", tmp_path, 4, job, policies.stages(stages))
    assert job.rates[2:] == [
        [round(each * 128 * left) for each in (0.1, 0.05)] for left in (1 / 2, 1 / 4)
    ]


def test_a_stage_with_no_schedule_is_refused_where_the_host_has_no_scheduler(tmp_path):
    stages = {"head": ft.chain(RATE, policies.stop_after(steps=2)), "full": ft.chain()}
    with pytest.raises(errors.ConfigError, match="the stage 'full' has no schedule for lr"):
        train("lightning", tmp_path, 4, Unfreezing(), policies.stages(stages))


def test_a_trainer_that_trains_again_in_one_process_adds_no_group_twice(tmp_path):
    job = train("transformers", tmp_path, 9, Unfreezing(host_options={"max_steps": 3}), STAGES)
    job.trainer.args.max_steps = 9
    job.trainer.train(resume_from_checkpoint=True)
    assert job.entered == ["head", "full"] and job.rates[3:] == [[4, 2], [6, 3]]


def test_a_callback_added_too_late_to_enter_stages_is_refused_at_the_start(tmp_path):
    job = Unfreezing()
    callback = PolicyCallback(STAGES, tmp_path, **job.options)
    trainer = transformers_trainer(PolicyCallback(RATE, tmp_path), tmp_path, job)
    trainer.remove_callback(PolicyCallback)
    trainer.add_callback(callback)
    with pytest.raises(errors.ConfigError, match="not to add_callback"):
        trainer.train()


def test_a_host_that_loads_before_it_enters_the_stages_is_refused(tmp_path):
    options = {"handlers": {ft.EnterStage: lambda effect, state: None}}
    program = Program(policy=(STAGES, LATEST), options=options, host_options={"host": LoadsFirst})
    program.run("fabric", tmp_path)
    with pytest.raises(errors.ConfigError, match=r"handler of EnterStage.*Call before_loading"):
        program.run("fabric", tmp_path)


def unfreeze_under_ddp(folder):
    join_as_a_launcher_would()
    for name in ("lightning", "transformers", "accelerate"):
        job = Unfreezing()
        job.model.body.requires_grad_(False)
        with pytest.raises(errors.ConfigError, match="unfrozen since DDP was built"):
            train(name, folder / name, 9, job, STAGES)
    return True


@pytest.mark.long
def test_weights_that_a_hosts_ddp_would_not_average_cannot_be_unfrozen(tmp_path):
    assert run_ranks(unfreeze_under_ddp, 2, tmp_path) == [True, True]


NAMED = ft.chain(
    policies.evaluate(ft.every(steps=1), name="val"),
    policies.evaluate(ft.every(steps=3), name="bench"),
    policies.keep_top_k(ft.Monitor("bench/score", mode="max"), k=1),
)


@each_host
def test_named_evaluations_each_run_on_their_own_trigger(name, tmp_path):
    job, calls = Job(), {"val": [], "bench": []}

    def evaluator(which):
        def evaluate():
            calls[which].append(int(job.model.updates))
            return {"score": -calls[which][-1], "confusion": torch.eye(2)}

        return evaluate

    job.options["evaluate"] = {which: evaluator(which) for which in calls}
    train(name, tmp_path, 4, job, NAMED)
    assert calls == {"val": [1, 2, 3, 4], "bench": [3, 4]}
    assert job.embedding.state.best["bench/score"].step == 3


@each_host
def test_a_named_evaluation_with_no_function_is_refused_before_training(name, tmp_path):
    job = Job()
    with pytest.raises(errors.ConfigError, match=r"'bench', and evaluate= has none by that name"):
        train(name, tmp_path, 4, job, NAMED)
    assert job.rates == []


class TwoOptimizers(Module):
    def __init__(self, job):
        super().__init__(job)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            optimizer.step()
            scheduler.step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(self.parameters(), lr=rate) for rate in (1.0, 4.0)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]


def test_each_optimizers_rate_is_recorded_as_its_update_had_it(tmp_path):
    job = Job(host_options={"accumulate_grad_batches": 1})
    in_lightning(policies.stop_after(steps=2), tmp_path, job, TwoOptimizers)
    steps = [each for each in history.read(tmp_path).events() if isinstance(each, ft.Measured)]
    assert [dict(each.rates) for each in steps] == [
        {"optimizer": 1, "optimizer_1": 4},
        {"optimizer": 0.5, "optimizer_1": 2},
    ]


class Told(Job):
    """Gives its own run a command in each of these updates, as another process would."""

    def optimizer(self):
        optimizer = super().optimizer()
        optimizer.register_step_post_hook(self._tell)
        return optimizer

    def _tell(self, *arguments):
        if command := self.commands.get(int(self.model.updates)):
            ft.tell(self.embedding.folder, *command, wait=0)
            time.sleep(0.25)  # a run looks five times a second


@each_host
def test_a_run_is_told_to_save_scale_its_rate_pause_evaluate_and_finish(name, tmp_path):
    def start(commands):
        job = Told(options={"sync_every": 1})
        job.commands = commands
        return HOSTS[name](ft.chain(RATE, *evaluating), tmp_path, job), job

    evaluating = [policies.evaluate(ft.every(steps=3)), policies.keep_top_k(SCORE, k=1)]
    state, job = start({1: ["save"], 2: ["scale-rate", 0.5], 4: ["pause"]})
    assert (state.step, state.stopped.reason) == (4, "interrupted")
    assert [rate * 128 for rate in job.rates] == [2, 4, 3, 4]
    state, job = start({5: ["evaluate"], 7: ["finish"]})
    assert (state.step, state.healthy, job.evaluated) == (7, True, [5, 6, 7])
    assert [rate * 128 for rate in job.rates] == [5, 6, 7]
    assert "step-00000001" in on_disk(tmp_path)
    assert start({})[1].rates == []


@each_host
def test_a_fork_equals_an_unbroken_run_and_leaves_its_parent_as_it_was(name, tmp_path):
    trunk, branch = tmp_path / "trunk", tmp_path / "branch"
    at_two = policies.keep_milestones(ft.every(steps=2))
    train(name, trunk, 4, Learner(), RATE, at_two)
    before = {path: path.read_bytes() for path in trunk.rglob("*") if path.is_file()}
    cooling = policies.follow_schedule(lambda step: (step + 1) / 64 if step < 2 else 1 / 256)
    ft.fork(trunk, branch, at=2)

    if name != "accelerate":
        later = str(trunk / "checkpoints/step-00000004" / FILES[name])
        with pytest.raises(errors.RunFolderError, match=r"fork at step 2.*of step 4"):
            train(name, branch, 5, Learner(resume=later), cooling)
    train(name, branch, 3, Learner(), cooling)
    forked = train(name, branch, 5, Learner(), cooling)
    assert forked.weights() == train(name, tmp_path / "whole", 5, Learner(), cooling).weights()
    assert before == {path: path.read_bytes() for path in trunk.rglob("*") if path.is_file()}
