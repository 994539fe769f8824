from math import inf, nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain import every, policies
from functrain.errors import MonitorError
from functrain.testing import simulate

ACCURACY = ft.Monitor("val/accuracy", mode="max")
LOSS = ft.Monitor("val/loss", mode="min")


@pytest.mark.parametrize(
    ("scores", "k", "kept"),
    [
        ([nan, 0.5, 0.6], 1, [3]),
        ([0.5, nan, 0.6], 2, [1, 3]),
        ([0.5, inf, 0.4], 1, [1]),
        ([nan, nan], 2, []),
        ([0.5, 0.5], 1, [1]),
        ([0.5, 0.5, 0.6], 2, [1, 3]),
        ([0.5, 0.5, 0.6, 0.7], 2, [3, 4]),
        ([0.3, 0.2, 0.1], None, [1, 2, 3]),
    ],
)
def test_top_k_ranks_finite_scores_and_a_tie_keeps_the_earlier(scores, k, kept):
    assert simulate(policies.keep_top_k(ACCURACY, k=k), scores).checkpoint_steps == kept


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([0.1, 0.2, 0.3, 0.4, nan]), max_size=9), st.integers(1, 3))
def test_table_and_disk_agree_with_a_stable_sort(scores, k):
    run = simulate(policies.keep_top_k(LOSS, k=k), scores)
    ranked = sorted((score, step) for step, score in enumerate(scores, 1) if score == score)[:k]
    assert [(row.value, row.step) for row in run.state.top_k.get("val/loss", ())] == ranked
    assert run.checkpoint_steps == sorted(step for _, step in ranked)
    assert set(run.checkpoints) == run.state.checkpoints


def test_the_best_and_the_latest_are_both_kept_and_the_latest_is_resumed():
    policy = ft.chain(policies.keep_top_k(LOSS), policies.keep_latest(every(epochs=1)))
    run = simulate(policy, [0.1, 0.2, 0.3])
    assert run.checkpoint_steps == [1, 3]
    assert simulate(policy, [], resume=run).state == run.state


@pytest.mark.parametrize("name", ["val/loss", "../../up", "C:loss", "top 5 error"])
def test_a_monitors_name_is_no_part_of_a_checkpoints_name(name):
    run = simulate(policies.keep_top_k(ft.Monitor(name, mode="min")), [1])
    assert run.checkpoints == ["step-00000001"]


def test_the_table_survives_a_restart():
    policy = policies.keep_top_k(ACCURACY, k=2)
    assert simulate(policy, [0.1], resume=simulate(policy, [0.9, 0.8])).checkpoint_steps == [1, 2]


def test_k_can_change_on_resume():
    run = simulate(policies.keep_top_k(LOSS, k=3), [1, 3, 2])
    assert simulate(policies.keep_top_k(LOSS, k=2), [0], resume=run).checkpoint_steps == [1, 4]
    wider = simulate(policies.keep_top_k(LOSS, k=4), [9], resume=run)
    assert wider.checkpoint_steps == [1, 2, 3, 4]


def test_flipping_the_mode_on_resume_is_an_error():
    run = simulate(policies.keep_top_k(LOSS), [1])
    with pytest.raises(MonitorError, match="ranks 'val/loss' with mode='min'"):
        simulate(policies.keep_top_k(ft.Monitor("val/loss", mode="max")), [], resume=run)


def test_each_monitor_has_a_table_and_a_best_score_carries_its_whole_evaluation():
    scores = [
        {"val": {"loss": loss, "accuracy": accuracy}, "test": test}
        for loss, accuracy, test in [(3, 0.9, 10), (1, 0.8, 20), (2, 0.7, 30)]
    ]
    run = simulate(ft.chain(policies.keep_top_k(LOSS), policies.keep_top_k(ACCURACY)), scores)
    assert run.checkpoint_steps == [1, 2]
    assert run.state.best["val/loss"].metrics["test"] == 20


def test_a_function_monitor_can_skip_an_evaluation():
    def full_loss(metrics):
        return metrics.get("full")

    monitor = ft.Monitor(full_loss, mode="min")
    policy = ft.chain(policies.keep_top_k(monitor), policies.early_stop(monitor, patience=1))
    run = simulate(policy, [{"full": 2}, {"quick": 0}, {"full": 1}])
    assert (run.checkpoint_steps, run.stopped) == ([3], None)


def test_what_the_last_resumable_checkpoint_names_outlives_a_better_weights_only_one():
    top = policies.keep_top_k(LOSS, weights_only=True)
    policy = ft.chain(top, policies.keep_latest(every(steps=2)))
    killed = simulate(policy, [2, 3, 1])
    assert killed.checkpoint_steps == [1, 2, 3]
    assert simulate(policy, [], resume=killed).state.best["val/loss"].checkpoint == "step-00000001"


def test_keep_latest_keeps_the_last_n_and_saves_a_normal_end():
    policy = ft.chain(policies.keep_latest(every(steps=2), n=2), policies.stop_after(steps=7))
    assert simulate(policy).checkpoint_steps == [6, 7]


def test_two_saves_at_one_step_count_as_one_of_the_n():
    policy = policies.keep_latest(every(steps=2) | every(epochs=1), n=2)
    assert simulate(policy, steps=4, steps_per_epoch=2).checkpoint_steps == [2, 4]


def test_a_diverged_end_is_not_saved():
    policy = ft.chain(policies.keep_latest(every(steps=1)), policies.stop_on_nonfinite())
    assert simulate(policy, losses=[1, 1, nan]).checkpoint_steps == [2]


def test_the_checkpoint_of_an_interruption_is_extra_and_goes_with_the_next_save():
    policy = policies.keep_latest(every(steps=2), n=2)
    first = simulate(policy, steps=9, events={5: ft.Interrupted()})
    assert first.checkpoint_steps == [2, 4, 5]
    assert simulate(policy, steps=1, resume=first).checkpoint_steps == [4, 6]


def test_milestones_stay_for_good():
    policy = ft.chain(
        policies.keep_milestones(every(steps=4)), policies.keep_latest(every(steps=1))
    )
    assert simulate(policy, steps=14).checkpoint_steps == [4, 8, 12, 14]


def test_the_best_weights_are_restored_when_the_run_ends_on_its_step_limit():
    policy = ft.chain(policies.restore_best(LOSS), policies.stop_after(steps=3))
    assert simulate(policy, [1, 0.5, 0.7]).restores == ["step-00000002"]


def test_nothing_is_restored_or_removed_after_an_interruption():
    policy = ft.chain(policies.restore_best(LOSS), policies.remove_checkpoints(keep_best=False))
    run = simulate(policy, [1, 2, 3], events={2: ft.Interrupted()})
    assert (run.restores, run.checkpoint_steps) == ([], [1])


@pytest.mark.parametrize(("keep_best", "left"), [(True, [2]), (False, [])])
def test_checkpoints_are_removed_after_the_best_is_restored(keep_best, left):
    policy = ft.chain(
        policies.remove_checkpoints(keep_best=keep_best),
        policies.keep_top_k(LOSS, k=3),
        policies.restore_best(LOSS),
        policies.stop_after(epochs=3),
    )
    run = simulate(policy, [2, 1, 3])
    assert (run.restores, run.checkpoint_steps) == (["step-00000002"], left)
    assert run.state.checkpoints == set(run.checkpoints)


@pytest.mark.parametrize(
    ("error", "dumps"), [(KeyError("x"), ["step-00000003-failed"]), (OSError("x"), [])]
)
def test_a_chosen_exception_or_its_subclass_is_dumped_and_never_resumed(error, dumps):
    policy = ft.chain(policies.save_on_error(LookupError), policies.keep_latest(every(steps=2)))
    failed = simulate(policy, steps=9, events={3: ft.Failed.from_exception(error)})
    assert failed.checkpoints == ["step-00000002", *dumps]
    again = simulate(policy, steps=2, resume=failed)
    assert (again.states[0].step, again.checkpoints) == (2, [*dumps, "step-00000004"])
