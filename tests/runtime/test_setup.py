"""A set-up that would not do what was meant is refused by its first step, and no other is."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler, swa_utils

import functrain as ft
from functrain import policies
from functrain.errors import ConfigError
from tests.job import kept

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EACH = ft.every(steps=1)
SCORE = ft.Monitor("score", mode="min")
LATEST = policies.keep_latest(ft.every(steps=2))


def run(folder, objects, step, *chain, steps=5, **options):
    policy = ft.chain(*chain or [LATEST], policies.stop_after(steps=steps))
    with ft.Runner(policy, folder, objects=objects, trackers=[], **options) as runner:
        return ft.fit(runner, ft.Feed([torch.eye(2)]), step)


def stepping(model, optimizer, *more):
    def step(batch):
        optimizer.zero_grad()
        (model(batch).sum() + sum(each.sum() for each in more)).backward()
        optimizer.step()

    return step


def no_optimizer(model):
    return {"model": model}, stepping(model, Adam(model.parameters()))


def no_model(model):
    return {"optimizer": (optimizer := SGD(model.parameters()))}, stepping(model, optimizer)


def loose_parameter(model):
    optimizer = SGD([*model.parameters(), temperature := nn.Parameter(torch.ones(3))])
    return {"model": model, "optimizer": optimizer}, stepping(model, optimizer, temperature)


def no_scheduler(model):
    scheduler = lr_scheduler.StepLR(optimizer := SGD(model.parameters()), 9)
    step = stepping(model, optimizer)
    return {"model": model, "optimizer": optimizer}, lambda x: (step(x), scheduler.step())[0]


def in_eval_mode(model):
    model = nn.Sequential(nn.Dropout(), model).eval()
    return {"model": model}, stepping(model, SGD(model.parameters()))


def idle_average(model):
    return {"model": model, "average": ft.WeightAverage(model)}, stepping(
        model, SGD(model.parameters())
    )


def following(model, update):
    """A second model, which is left out, and which `update` changes after each step."""
    follower, step = copy.deepcopy(model), stepping(model, SGD(model.parameters()))

    def step_and_follow(batch):
        step(batch)
        for its, models in zip(follower.parameters(), model.parameters(), strict=True):
            update(its.data, models.data)

    return {"model": model}, step_and_follow


def momentum_teacher(model):
    return following(model, lambda its, models: its.lerp_(models, 0.5))


def torchs_average(model):
    average, step = swa_utils.AveragedModel(model), stepping(model, SGD(model.parameters()))
    return {"model": model}, lambda x: (step(x), average.update_parameters(model))[0]


@pytest.mark.parametrize(
    ("build", "name", "says"),
    [
        (no_optimizer, "unsaved", "an unsaved Adam makes updates"),
        (no_model, "unsaved", r"the SGD trains a parameter of shape \(1, 2\)"),
        (loose_parameter, "unsaved", r"the SGD trains a parameter of shape \(3,\)"),
        (momentum_teacher, "unsaved", r"a parameter of shape \(1,.*changes as the run trains"),
        (torchs_average, "unsaved", "a parameter of shape .* changes as the run trains"),
        (no_scheduler, "unsaved", "an unsaved StepLR drives 'optimizer'"),
        (in_eval_mode, "eval_mode", "'model' has dropout or BatchNorm"),
        (idle_average, "average", "nothing updates 'average'"),
    ],
)
def test_it_is_refused_by_name_until_that_is_accepted(tmp_path, build, name, says):
    with pytest.raises(ConfigError, match=rf'(?s){name}   {says}.*accept=\["{name}"\]'):
        run(tmp_path, *build(nn.Linear(2, 1)))
    assert kept(tmp_path) == []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no checkpoint to resume from")  # if it took a step
        assert run(tmp_path, *build(nn.Linear(2, 1)), accept=[name]).step == 5


def plain_sgd(model):
    return {"model": model}, stepping(model, SGD(model.parameters()))


def inner_loop(model):
    def step(batch):
        inner = nn.Linear(2, 1)
        stepping(inner, Adam(inner.parameters()))(batch)

    return {"model": model}, step


def one_object_for_all(model):
    class Agent:
        def __init__(self):
            self.model, self.optimizers = model, [Adam(model.parameters())]

        def state_dict(self):
            return {"model": model.state_dict(), "optimizer": self.optimizers[0].state_dict()}

        def load_state_dict(self, state):
            raise AssertionError

    return {"model": (agent := Agent())}, stepping(model, agent.optimizers[0])


def frozen_teacher(model):
    teacher = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).eval()
    return {"model": model, "teacher": teacher}, stepping(model, SGD(model.parameters()))


def actor_that_is_a_copy(model):
    return following(model, torch.Tensor.copy_)


def teacher_that_stays(model):
    return following(model, lambda its, models: None)


@pytest.mark.parametrize(
    "build",
    [
        plain_sgd,
        inner_loop,
        one_object_for_all,
        frozen_teacher,
        actor_that_is_a_copy,
        teacher_that_stays,
    ],
)
def test_what_loses_nothing_goes_on(tmp_path, build):
    assert run(tmp_path, *build(nn.Linear(2, 1))).step == 5


def test_a_run_that_keeps_only_weights_needs_no_optimizer(tmp_path):
    chain = policies.evaluate(EACH), policies.keep_top_k(SCORE, weights_only=True)
    run(tmp_path, *no_optimizer(nn.Linear(2, 1)), *chain, evaluate=lambda: {"score": 1})
    assert kept(tmp_path) == ["step-00000001"]


def test_a_probe_that_an_evaluation_trains_is_not_the_runs(tmp_path):
    probe = nn.Linear(2, 1)
    fit_probe = stepping(probe, Adam(probe.parameters()))
    options = {"evaluate": lambda: fit_probe(torch.eye(2)) or {"score": 1}}
    assert (
        run(tmp_path, *plain_sgd(nn.Linear(2, 1)), LATEST, policies.evaluate(EACH), **options).step
        == 5
    )


def test_an_optimizer_that_begins_later_is_refused_after_the_next_save(tmp_path):
    model, critic, steps = nn.Linear(2, 1), nn.Linear(2, 1), iter(range(9))
    late = stepping(critic, Adam(critic.parameters()))
    with pytest.raises(ConfigError, match="an unsaved Adam"):
        run(
            tmp_path,
            {"model": model, "critic": critic},
            lambda x: late(x) if next(steps) > 1 else None,
        )
    assert kept(tmp_path) == ["step-00000004"]


def test_a_plateau_scheduler_is_found_once_it_has_moved_the_rate(tmp_path):
    model = nn.Linear(2, 1)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer := SGD(model.parameters()), patience=1)
    step = stepping(model, optimizer)
    with pytest.raises(ConfigError, match="an unsaved ReduceLROnPlateau"):
        run(
            tmp_path,
            {"model": model, "optimizer": optimizer},
            lambda x: (step(x), plateau.step(1))[0],
        )


def test_a_loop_that_never_evaluated_is_saved_before_its_end_is_refused(tmp_path):
    runner = ft.Runner(
        policies.keep_top_k(SCORE), tmp_path, objects={"model": nn.Linear(1, 1)}, trackers=[]
    )
    with pytest.raises(ConfigError, match="'score' has had no score"), runner:
        runner.finish(runner.step(runner.start()))
    assert kept(tmp_path) == ["step-00000001-interrupted"]


def test_a_group_that_a_stage_takes_far_too_high_is_refused_after_a_save(tmp_path):
    model = nn.Linear(2, 1)
    optimizer = SGD([model.weight], 1e-5)

    def enter(effect, state):
        if effect.name == "b":
            optimizer.add_param_group({"params": [model.bias], "lr": 1e-3})

    stages = policies.stages({name: policies.stop_after(steps=3) for name in "ab"})
    chain = LATEST, stages, policies.follow_schedule(lambda step: 1e-3)
    objects, step = {"model": model, "optimizer": optimizer}, stepping(model, optimizer)
    with pytest.raises(ConfigError, match="group_rates"):
        run(tmp_path, objects, step, *chain, handlers={ft.EnterStage: enter})
    assert ft.read_state(tmp_path).step == 3


def test_an_evaluation_leaves_each_layer_in_its_mode(tmp_path):
    model, modes = nn.Sequential(nn.BatchNorm1d(2).eval(), nn.Dropout()), []
    options = {"evaluate": lambda: model.train().eval() and {"score": 1}}
    step = lambda batch: modes.append([each.training for each in model])  # noqa: E731
    run(tmp_path, {"model": model}, step, policies.evaluate(EACH), steps=2, **options)
    assert modes == [[False, True]] * 2
