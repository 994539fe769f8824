"""Hyperparameters and changing stacks, in a holder under a runner."""

import pytest
import torch
from attrs import frozen

import functrain as ft
from functrain import functional as fn
from functrain import policies
from functrain.errors import CheckpointError, ConfigError, EffectError
from tests.functional.models import (
    assert_equal,
    column,
    mean_output,
    problem,
    scalar_model,
    start,
    weights,
)


@frozen
class Select:
    members: tuple
    rates: tuple


def hold(optimizer=None, lr=None, hyper=None, **options):
    model = scalar_model(1.0)
    step, carry = start(model, mean_output, optimizer, **options)
    return fn.Holder(model, carry, step, lr=lr, hyper=hyper)


def fit(holder, folder, steps, *more, batch=0, **options):
    keep = policies.keep_latest(ft.every(steps=1), n=1)
    policy = ft.chain(*more, keep, policies.stop_after(steps=steps))
    handlers = {Select: lambda each, _: holder.select(each.members, scale={"lr": each.rates})}
    with ft.Runner(
        policy, folder, objects=holder.objects, handlers=handlers, trackers=[], **options
    ) as runner:
        return ft.fit(runner, ft.Feed([column(batch)]), holder.step)


def at(step, effect):
    return policies.request(ft.every(steps=step).until(steps=step), effect)


def test_select_keeps_drops_and_clones_whole_members():
    carries = [fn.init(problem("convnet", seed=n)[0], fn.adamw(), seed=n) for n in range(4)]
    chosen = fn.select(fn.stack(carries), torch.tensor([0, 0, 3]))
    assert_equal(fn.unstack(chosen), [carries[0], carries[0], carries[3]])


@pytest.mark.parametrize("members", [[], [2], [0.0], 1, torch.tensor([True, False])], ids=str)
def test_members_that_are_not_indices_are_refused(members):
    with pytest.raises(ConfigError, match="indices below 2"):
        fn.select(hold(members=2).carry, members)


def test_any_setting_follows_a_schedule_without_compiling_again(tmp_path, traced):
    holder = hold(lr=1.0, compile=True)
    decay = policies.follow_schedule(lambda step: [0.5, 0.0, 0.25, 0][step], setting="weight_decay")
    fit(holder, tmp_path, 3, decay)
    assert (weights(holder.carry), len(traced)) == ([0.5 * 0.75], 1)
    with pytest.raises(EffectError, match="Did you mean 'weight_decay'"):
        fit(hold(), tmp_path / "b", 1, policies.follow_schedule(float, setting="weight_dekay"))


def test_members_keep_their_ratio_to_the_schedule_of_a_setting(tmp_path):
    holder = hold(lr=1.0, hyper={"weight_decay": [0.1, 0.2]}, members=2)
    fit(holder, tmp_path, 1, policies.follow_schedule(lambda step: 0.25, setting="weight_decay"))
    assert weights(holder.carry) == [0.75, 0.5]


def test_a_parts_rate_keeps_its_ratio_unless_it_has_a_schedule_of_its_own(tmp_path):
    optimizer = fn.partition({"all": fn.sgd()}, lambda name, param: "all")
    rate = policies.follow_schedule(lambda step: 0.5)
    own = policies.follow_schedule(lambda step: 4.0, setting="all/lr")
    for folder, chain, expected in (("a", [rate], -1), ("b", [rate, own], -3)):
        holder = hold(optimizer, lr=1.0, hyper={"all/lr": 4.0})
        fit(holder, tmp_path / folder, 1, *chain, batch=1)
        assert weights(holder.carry) == [expected]


def test_a_step_of_your_own_gets_the_hyperparameters_that_the_holder_was_given():
    model = scalar_model(1.0)
    step, carry = start(model, mean_output)
    holder = fn.Holder(model, carry, lambda *a, **k: step(*a, **k), lr=1, hyper={"weight_decay": 2})
    holder.step(column(0))
    assert weights(holder.carry) == [-1]


def test_a_clone_takes_its_originals_ratio_to_the_schedule(tmp_path):
    holder = hold(lr=[1.0, 2.0, 4.0], members=3)
    rate = policies.follow_schedule(lambda step: min(step + 1.0, 3))
    fit(holder, tmp_path, 2, rate, at(1, Select((2, 2), (1, 0.25))), batch=-1)
    assert weights(holder.carry) == [1 + 4 + 8, 1 + 4 + 2]
    assert holder.hyper == {"lr": [12, 3]}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("cut", [1, 2, 3, 5])
def test_a_population_that_shrinks_and_grows_resumes_exactly(tmp_path, cut, donate):
    def train(name, steps):
        optimizer = fn.chain(fn.adamw(), fn.ema(0.5))
        holder = hold(
            optimizer, [0.1, 0.2, 0.3], {"beta1": [0.1, 0.5, 0.9]}, members=3, donate=donate
        )
        changes = [
            at(1, ft.SetRate(0.5, "weight_decay")),
            at(2, Select((2, 1), (1.1, 0.7))),
            at(4, Select((1, 1, 0, 0), (1, 2, 3, 4))),
        ]
        fit(holder, tmp_path / name, steps, *changes, batch=1)
        return holder

    train("broken", cut)
    resumed, unbroken = train("broken", 6), train("whole", 6)
    assert_equal(resumed.carry, unbroken.carry)
    assert resumed.hyper == unbroken.hyper
    assert resumed.hyper["beta1"] == [0.5, 0.5, 0.9, 0.9]
    assert resumed.hyper["weight_decay"] == [0.5] * 4


@pytest.mark.parametrize("changes", [[], [at(1, Select((0,), (1,)))]])
def test_a_program_with_another_number_of_members_is_refused(tmp_path, changes):
    fit(hold(lr=0.1, members=2), tmp_path, 1, *changes)
    with pytest.raises(CheckpointError, match=r"began with 2 members|has shape \(2, 2\)"):
        fit(hold(lr=0.1, members=3), tmp_path, 2)


def test_the_best_weights_of_a_larger_stack_come_back_and_are_not_trained_on(tmp_path):
    holder, score = hold(lr=[1.0, 2.0], members=2), ft.Monitor("score", mode="max")
    chain = [
        policies.evaluate(ft.every(steps=1)),
        policies.keep_top_k(score),
        policies.restore_best(score),
        at(2, Select((0,), (1,))),
    ]
    fit(
        holder, tmp_path, 3, *chain, batch=1, evaluate=lambda: {"score": max(weights(holder.carry))}
    )
    assert weights(holder.carry) == [0, -1]
    with pytest.raises(ConfigError, match="before a select"):
        holder.step(column(1))


@pytest.mark.parametrize("best", [1, 3])
def test_restored_weights_come_with_their_own_members_hyperparameters(tmp_path, best):
    holder, score = hold(lr=[1.0, 2.0], members=2), ft.Monitor("score", mode="max")
    scores = iter(float(step == best) for step in range(1, 5))
    chain = (
        policies.evaluate(ft.every(steps=1)),
        policies.restore_best(score),
        at(2, Select((1, 0), (1, 3))),
    )
    fit(holder, tmp_path, 4, *chain, batch=1, evaluate=lambda: {"score": next(scores)})
    assert holder.hyper["lr"] == {1: [1.0, 2.0], 3: [2.0, 3.0]}[best]
    if best == 3:
        holder.step(column(1))
    else:
        with pytest.raises(ConfigError, match="before a select"):
            holder.step(column(1))


def test_a_member_that_diverges_stops_neither_the_run_nor_its_saves(tmp_path):
    def train(steps, rates):
        holder = hold(lr=rates, hyper={"weight_decay": 1.0}, members=2)
        return holder, fit(holder, tmp_path / str(rates[0]), steps, policies.stop_on_nonfinite())

    train(3, [0.5, 1e300])
    holder, state = train(5, [0.5, 1e300])
    assert (state.step, state.stopped.reason) == (5, "finished")
    metrics = holder.step(column(32))
    assert (metrics["loss"], metrics["diverged_members"]) == (1, 1)
    assert metrics["loss/1"].isnan()
    assert train(5, [1e300, 1e300])[1].stopped.reason == "diverged"


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: hold(hyper={"beta1": 0.5}), "no hyperparameter 'beta1'"),
        (lambda: hold(hyper={"weight_decay": -1}), "at least 0"),
        (lambda: hold(hyper={"weight_decay": [0, 1]}, members=3), "as many members"),
        (lambda: hold(lr=1).select([0]), "single"),
        (lambda: hold(lr=1, members=2).select([0], scale={"lr": [1, 2]}), "list of 1 factors"),
        (lambda: hold(lr=1, members=2).select([0], scale={"weight_decay": [2]}), "not given"),
        (
            lambda: hold(fn.adam(), 1, {"beta1": 0.9}, members=2).select([0], scale={"beta1": [2]}),
            "the new beta1",
        ),
    ],
)
def test_wrong_settings_are_refused(action, message):
    with pytest.raises(ConfigError, match=message):
        action()


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_holder_that_a_stage_unfreezes_resumes_exactly(tmp_path, cut):
    def train(name, steps):
        model, batches = problem()
        model[0].requires_grad_(False)
        optimizer = fn.chain(fn.adamw(), fn.ema(0.5))
        step, carry = start(model, optimizer=optimizer)
        holder = fn.Holder(model, carry, step, lr=0.1)

        def enter(effect, state):
            model[0].requires_grad_(effect.name == "full")
            holder.carry = fn.reinit(model, optimizer, holder.carry)

        stages = {"head": policies.stop_after(steps=2), "full": policies.stop_after(steps=9)}
        keep = policies.keep_latest(ft.every(steps=1))
        policy = ft.chain(policies.stages(stages), keep, policies.stop_after(steps=steps))
        options = {"objects": holder.objects, "handlers": {ft.EnterStage: enter}, "trackers": []}
        with ft.Runner(policy, tmp_path / name, **options) as runner:
            ft.fit(runner, ft.Feed(batches), holder.step)
        return holder.carry

    train("broken", cut)
    resumed = train("broken", 5)
    assert_equal(resumed, train("whole", 5))
    assert resumed.opt_state["adam"]["counts"].tolist() == [3, 3, 5, 5]
