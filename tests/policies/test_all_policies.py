"""What holds for every built-in policy, alone and in company."""

import pickle
from collections import Counter
from functools import partial
from math import nan
from pathlib import Path
from random import Random

import pytest

import functrain as ft
from functrain import every, schedules
from functrain import policies as p
from functrain.core.description import describe
from functrain.errors import ConfigError
from functrain.history.readers.policies import is_among
from functrain.testing import check_laws, simulate

LOSS = ft.Monitor("val/loss", mode="min")
ACCURACY = ft.Monitor("val/accuracy", mode="max")
RATE = schedules.warmup_cosine(peak=1.0, warmup_steps=4, total_steps=40, end=0.1)

SAMPLES = {
    "average_weights": p.average_weights(every(steps=2).after(steps=4)),
    "check_monitors": p.check_monitors(),
    "early_stop": p.early_stop(LOSS, patience=5, min_delta=0.01, grace_evaluations=2, target=0),
    "evaluate": p.evaluate(every(steps=5) | every(epochs=1)),
    "follow_schedule": p.follow_schedule(RATE),
    "keep_latest": p.keep_latest(every(steps=3) | every(seconds=100), n=2),
    "keep_milestones": p.keep_milestones(every(epochs=3), weights_only=True),
    "keep_top_k": p.keep_top_k(ACCURACY, k=2),
    "log_metrics": p.log_metrics(every(steps=4)),
    "log_statistics": p.log_statistics(every(epochs=1)),
    "recover": p.recover(every(steps=4), window=3, max_tries=2, rate_factor=0.5),
    "reduce_on_plateau": p.reduce_on_plateau(LOSS, patience=2, cooldown=1, floor=0.01),
    "remove_checkpoints": p.remove_checkpoints(),
    "request": p.request(every(steps=7), "mine"),
    "restore_best": p.restore_best(ACCURACY),
    "save_on_error": p.save_on_error(RuntimeError),
    "skip_batches": p.skip_batches(after=3, steps=2),
    "stages": p.stages(
        {
            "first": ft.chain(p.follow_schedule(RATE, group=2), p.stop_after(steps=6)),
            "second": ft.chain(p.early_stop(ACCURACY, patience=2), p.restore_best(LOSS)),
            "third": p.keep_latest(every(steps=5)),
        }
    ),
    "step_scheduler": p.step_scheduler(LOSS),
    "stop_after": p.stop_after(steps=22),
    "stop_on_nonfinite": p.stop_on_nonfinite(),
    "trace": p.trace(),
    "when": p.when(every(steps=1).until(steps=9), p.keep_milestones(every(steps=8))),
}


def shuffled(random, *without):
    """All the samples with one of the two guards, which cannot share a chain."""
    members = [policy for name, policy in SAMPLES.items() if name not in without]
    members += [p.follow_schedule(RATE, group=1), p.keep_top_k(LOSS, weights_only=True)]
    return ft.chain(*random.sample(members, len(members)))


def results(seed):
    random = Random(seed)
    values = [0.25, 0.5, 0.5, 0.75, 1.0] * 4 + [nan]
    scores = [
        {"val/loss": random.choice(values), "val/accuracy": random.choice(values)}
        for _ in range(30)
    ]
    return scores, [nan if random.random() < 0.05 else random.uniform(1, 2) for _ in range(22)]


def test_the_samples_cover_every_public_policy():
    assert sorted(SAMPLES) == sorted(p.__all__)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_policy_obeys_the_laws_alone(name):
    needs_a_rate = name in ("recover", "reduce_on_plateau")
    policy = ft.chain(SAMPLES[name], SAMPLES["follow_schedule"]) if needs_a_rate else SAMPLES[name]
    check_laws(policy, steps=25, events=["something else"])


@pytest.mark.parametrize("seed", range(6))
def test_shuffled_chains_obey_the_laws(seed):
    without = ("recover", "stop_on_nonfinite")[seed % 2], "remove_checkpoints" * (seed > 1)
    check_laws(shuffled(Random(seed), *without), steps=25, runs=6, seed=seed)


@pytest.mark.parametrize("seed", range(12))
def test_the_order_of_a_chain_changes_nothing(seed):
    random, (scores, losses) = Random(seed), results(seed)
    without = ("recover", "stop_on_nonfinite")[seed % 2]
    first, *others = (
        simulate(shuffled(random, without), scores, losses=losses, steps_per_epoch=3)
        for _ in range(4)
    )
    for other in others:
        assert other.states == first.states
        assert Counter(map(repr, other.effects)) == Counter(map(repr, first.effects))
        assert (other.checkpoints, other.restores) == (first.checkpoints, first.restores)


@pytest.mark.parametrize("seed", range(4))
def test_an_interruption_at_any_step_leaves_no_trace(seed):
    policy = shuffled(Random(seed), "stop_on_nonfinite", "remove_checkpoints")
    scores, losses = results(seed)
    whole = simulate(policy, scores, losses=losses, steps_per_epoch=3)
    for step in range(1, whole.state.step):
        events = {step: ft.Interrupted()}
        first = simulate(policy, scores, losses=losses, steps_per_epoch=3, events=events)
        left = scores[first.state.evaluations :]
        rest = simulate(policy, left, losses=losses[step:], steps_per_epoch=3, resume=first)
        assert (rest.state, rest.checkpoints) == (whole.state, whole.checkpoints)
        assert first.rates + rest.rates == whole.rates
        logs = [effect for effect in first.effects + rest.effects if isinstance(effect, ft.Log)]
        assert logs == [effect for effect in whole.effects if isinstance(effect, ft.Log)]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_policy_is_a_frozen_value_that_prints_without_an_address(name):
    policy = SAMPLES[name]
    copy = pickle.loads(pickle.dumps(policy))
    assert copy == policy and hash(copy) == hash(policy) and " at 0x" not in repr(policy)
    with pytest.raises(AttributeError):
        policy.trigger = None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("keep_top_k('val/loss')", "must be a Monitor.* got 'val/loss'"),
        ("keep_top_k(LOSS, k=0)", "k must be an integer of at least 1, got 0"),
        ("keep_top_k(LOSS, weights_only='no')", "True or False, got 'no'"),
        ("keep_latest(100)", r"such as every\(steps=100\), got 100"),
        ("keep_latest(EACH, n=-1)", "n must .* got -1"),
        ("keep_milestones(None)", "trigger must .* got None"),
        ("restore_best('val/loss')", "must be a Monitor"),
        ("save_on_error(KeyError())", "exception classes"),
        ("remove_checkpoints(keep_best=1)", "got 1"),
        ("evaluate('epoch')", "got 'epoch'"),
        ("early_stop(LOSS)", "needs patience="),
        ("early_stop(LOSS, patience=0)", "patience .* got 0"),
        ("early_stop(LOSS, patience=1, min_delta=-0.1)", "min_delta .* got -0.1"),
        ("early_stop(LOSS, target=nan)", "target .* got nan"),
        ("stop_after()", "needs a limit"),
        ("stop_after(steps=1e4)", "steps .* got 10000.0"),
        ("stop_after(seconds=0)", "seconds .* got 0"),
        ("follow_schedule(1e-3)", "schedules.constant.* got 0.001"),
        ("follow_schedule(abs, group=-1)", "group .* got -1"),
        ("reduce_on_plateau(LOSS, patience=1, factor=1)", "factor .* below 1, got 1"),
        ("reduce_on_plateau(LOSS, patience=1, cooldown=-1)", "cooldown .* got -1"),
        ("step_scheduler('epoch')", "got 'epoch'"),
        ("stop_on_nonfinite(['loss'])", r"got \['loss'\]"),
        ("recover(EACH, window=1)", "window .* got 1"),
        ("recover(EACH, rate_factor=2)", "rate_factor .* got 2"),
        ("log_metrics(EACH, prefix=None)", "prefix .* got None"),
        ("log_statistics(EACH, name='')", "name .* got ''"),
        ("average_weights(5)", "got 5"),
        ("when(True, trace())", "condition .* got True"),
    ],
)
def test_a_bad_argument_fails_when_the_policy_is_built(call, message):
    with pytest.raises(ConfigError, match=message):
        eval(call, {**vars(p), "LOSS": LOSS, "EACH": every(steps=1), "nan": nan})


@pytest.mark.parametrize("seed", range(4))
def test_sparing_policies_the_events_that_they_ignore_changes_nothing(seed):
    policy = shuffled(Random(seed), ("recover", "stop_on_nonfinite")[seed % 2])
    shown_all = ft.chain(*(partial(member) for member in policy.policies))
    scores, losses = results(seed)
    first, second = (
        simulate(each, scores, losses=losses, steps_per_epoch=3, auto_evaluate=False)
        for each in (policy, shown_all)
    )
    assert (first.states, first.effects) == (second.states, second.effects)


def test_forgotten_brackets_are_pointed_out():
    with pytest.raises(ConfigError, match=r"write stop_on_nonfinite\(\.\.\.\)"):
        ft.chain(p.stop_on_nonfinite)
    with pytest.raises(ConfigError, match=r"write Save\(\)"):
        p.request(every(steps=1), ft.Save)


def test_a_function_that_belongs_to_no_module_is_a_policy():
    def halt(state, event):
        return state.stop("bored", "nothing happened"), ()

    halt.__module__ = None  # as for one that exec defines
    assert simulate(ft.chain(halt), steps=1).stopped.reason == "bored"


def test_the_best_saved_score_is_found_by_monitor_or_by_name():
    state = simulate(p.keep_top_k(LOSS), [2, 1, 3]).state
    assert state.best_saved(LOSS).step == state.best_saved("val/loss").step == 2


def test_a_simulation_does_not_guess_which_optimizer_comes_first():
    rates = [p.follow_schedule(RATE, optimizer=name) for name in ("generator", "critic")]
    assert simulate(ft.chain(*rates), steps=2).rates == [None, None]


def test_each_built_in_is_known_again_in_a_stored_journal_and_is_taken_for_no_other():
    stored = (Path(__file__).parents[1] / "stored/policies-format-1.txt").read_text().splitlines()
    today = [describe(policy)[0] for policy in SAMPLES.values()]
    assert [sum(is_among(line, [each]) for each in today) for line in stored] == [1] * 21


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_that_ends_within_a_stage_has_its_own_best_and_not_the_stages(order):
    members = [p.stages({"only": p.restore_best(LOSS)}), p.restore_best(ACCURACY)][::order]
    policy = ft.chain(*members, p.evaluate(every(steps=1)), p.stop_after(steps=3))
    scores = [{"val/loss": n, "val/accuracy": n % 3} for n in (1, 2, 3)]
    assert simulate(policy, scores).restores == ["step-00000001", "step-00000002"]
