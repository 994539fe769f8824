import pytest
import torch

import functrain as ft
from functrain import chain, every, history
from functrain import policies as p
from functrain.errors import FunctrainError
from functrain.testing import check_laws, simulate
from tests.toy import Toy

BENCH, VAL = ft.Monitor("bench/score", mode="max"), ft.Monitor("val/loss", mode="min")
POLICY = chain(
    p.evaluate(every(steps=2), name="val"),
    p.evaluate(every(steps=6), name="bench"),
    p.early_stop(BENCH, patience=2),
    p.keep_top_k(VAL),
    p.keep_latest(every(steps=5)),
    p.log_metrics(every(steps=100)),
)


def toy(folder, *policies):
    calls = []

    def evaluator(name, key):
        return lambda: calls.append((name, made.weight)) or {key: -made.weight}

    made = Toy(
        folder,
        *policies,
        evaluate={"val": evaluator("val", "loss"), "bench": evaluator("bench", "score")},
    )
    return made, calls


def test_each_runs_on_its_own_trigger_and_patience_counts_only_its_own(tmp_path):
    made, calls = toy(tmp_path, POLICY)
    state = made.run(100)
    assert [step for name, step in calls if name == "bench"] == [6, 12, 18]
    assert [step for name, step in calls if name == "val"] == list(range(2, 19, 2))
    assert (state.step, state.stopped.reason) == (18, "early_stop")
    assert (6, "bench/score", -6.0) in made.logged
    assert history.replay(POLICY, tmp_path).state == state
    assert list(history.read(tmp_path).curve("bench/score")[0]) == [6, 12, 18]


def test_each_runs_at_a_normal_end_unless_it_just_has(tmp_path):
    made, calls = toy(tmp_path, POLICY, p.stop_after(steps=8))
    made.run(100)
    assert [call for call in calls if call[1] == 8] == [("val", 8), ("bench", 8)]


def test_simulate_takes_a_list_for_each_and_the_laws_hold():
    run = simulate(POLICY, {"val": [1.0] * 9, "bench": [3, 2, 1]})
    assert (run.state.step, run.state.evaluated) == (18, {"bench": 3, "val": 9})
    check_laws(POLICY, steps=25)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (p.evaluate(every(steps=1), name="bnech"), "bench"),
        (p.keep_top_k(ft.Monitor("loss", mode="min")), "val/"),
    ],
)
def test_a_name_that_the_runner_lacks_is_refused_before_anything_is_written(
    tmp_path, policy, message
):
    with pytest.raises(FunctrainError, match=message):
        toy(tmp_path / "run", policy)
    assert not (tmp_path / "run").exists()


def test_with_several_optimizers_every_rate_is_logged_simulated_and_recorded(tmp_path):
    policy = chain(
        p.follow_schedule(lambda step: step + 1.0, optimizer="g"),
        p.follow_schedule(lambda step: 0.5, optimizer="d"),
        p.log_metrics(every(steps=1)),
    )
    objects = {name: torch.optim.SGD([torch.zeros(1, requires_grad=True)]) for name in "gd"}
    made = Toy(tmp_path, policy, objects=objects, evaluate=None)
    made.run(2)
    assert {(2, "train/lr/g", 2.0), (2, "train/lr/d", 0.5)} <= set(made.logged)
    logs = simulate(policy, losses=[1, 1]).logs
    assert (logs["train/lr/g"], logs["train/lr/d"]) == ({1: 1.0, 2: 2.0}, {1: 0.5, 2: 0.5})
    assert list(history.read(tmp_path).curve("lr/g")[1]) == [1.0, 2.0]


ONLY_VAL, LIMIT = p.evaluate(every(steps=2), name="val"), p.stop_after(steps=2)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (chain(ONLY_VAL, p.keep_top_k(BENCH)), "has 'bench/score'. Add"),
        (chain(p.stages({"a": ONLY_VAL}), p.keep_top_k(BENCH)), "has 'bench/score'. Add"),
        (
            p.stages({"a": chain(ONLY_VAL, LIMIT), "b": p.early_stop(VAL, patience=1)}),
            "has 'val/loss' in the stage 'b'",
        ),
    ],
)
def test_a_monitor_that_nothing_evaluates_for_is_refused_at_the_start(tmp_path, policy, message):
    with pytest.raises(ft.errors.ConfigError, match=message):
        toy(tmp_path, policy)[0].run(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "policy",
    [
        chain(ONLY_VAL, p.evaluate(every(steps=2)), p.keep_top_k(BENCH)),
        chain(p.stages({"a": LIMIT, "b": ONLY_VAL}), p.keep_top_k(VAL)),
        chain(p.stages({"a": LIMIT, "b": p.keep_top_k(VAL)}), ONLY_VAL),
    ],
)
def test_one_that_is_evaluated_for_from_elsewhere_is_not(tmp_path, policy):
    assert toy(tmp_path, policy)[0].run(4).best


def test_a_users_policy_with_stages_of_its_own_is_not_taken_for_ours(tmp_path):
    class Curriculum:
        _stages = ("easy", "hard")

        def __call__(self, state, event):
            return state, ()

    assert toy(tmp_path, chain(Curriculum(), ONLY_VAL, p.keep_top_k(VAL)))[0].run(4).best
