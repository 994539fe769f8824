import shutil
from math import nan

import pytest

import functrain as ft
from functrain import policies
from functrain.errors import EffectError, RunFolderError
from tests.job import kept
from tests.toy import Toy, steps_on_disk

HIGH, LOW = ft.Monitor("score", mode="max"), ft.Monitor("score", mode="min")
EACH = ft.every(steps=1)
EVALUATE = policies.evaluate(EACH)


@pytest.mark.parametrize(
    ("scores", "k", "expected"),
    [([nan, 0.5, 0.6], 1, [3]), ([0.5, nan, 0.6], 2, [1, 3]), ([0.5, 0.5, 0.6, 0.7], 2, [3, 4])],
)
def test_table_and_disk_agree_after_every_evaluation(tmp_path, scores, k, expected):
    def check(state):
        assert kept(tmp_path) == sorted(row.checkpoint for row in state.top_k.get("score", ()))

    toy = Toy(tmp_path, EVALUATE, policies.keep_top_k(HIGH, k=k), scores=scores)
    toy.run(len(scores), after_step=check)
    assert steps_on_disk(tmp_path) == expected


def test_the_best_and_the_latest_are_kept_and_the_run_resumes_from_the_latest(tmp_path):
    chain = EVALUATE, policies.keep_top_k(LOW), policies.keep_latest(EACH)
    Toy(tmp_path, *chain, scores=[0.1, 0.2, 0.3]).run(3)
    assert steps_on_disk(tmp_path) == [1, 3]
    resumed = Toy(tmp_path, *chain)
    assert (resumed.run(0).step, resumed.weight) == (3, 3)


@pytest.mark.parametrize("name", ["val/loss", "../../up", "a: b", "C:\\x", "\x1b[31m"])
def test_a_monitors_name_never_reaches_a_path(tmp_path, name):
    keep = policies.keep_top_k(ft.Monitor(name, mode="min"))
    Toy(tmp_path / "run", EVALUATE, keep, scores=[1], metric=name).run(1)
    assert list(tmp_path.rglob("manifest.json")) == [
        tmp_path / "run/checkpoints/step-00000001/manifest.json"
    ]


@pytest.mark.filterwarnings("error")
def test_the_table_survives_a_restart(tmp_path):
    chain = EVALUATE, policies.keep_top_k(HIGH, k=2)
    Toy(tmp_path, *chain, scores=[0.9, 0.8]).run(2)
    state = Toy(tmp_path, *chain, scores=[0.1]).run(1)
    assert [row.step for row in state.top_k["score"]] == steps_on_disk(tmp_path) == [1, 2]


@pytest.mark.parametrize("order", [1, -1])
def test_patience_survives_a_restart_in_either_order_of_the_chain(tmp_path, order):
    chain = [EVALUATE, policies.keep_latest(EACH), policies.early_stop(LOW, patience=2)][::order]
    Toy(tmp_path, *chain, scores=[1, 2]).run(2, finish=False)
    state = Toy(tmp_path, *chain, scores=[2]).run(10)
    assert (state.step, state.stopped.reason) == (3, "early_stop")
    assert Toy(tmp_path, *chain).run(10).step == 3


def test_three_epochs_with_a_restart_after_each_make_nine_updates(tmp_path):
    updates = []
    for epochs in (1, 2, 3):
        toy = Toy(tmp_path, policies.keep_latest(EACH), policies.stop_after(epochs=epochs))
        with toy.runner as runner:
            state = ft.fit(runner, ft.Feed(["a", "b", "c"]), updates.append)
    assert ("".join(updates), state.step, state.epoch) == ("abcabcabc", 9, 3)
    assert (tmp_path / "journal.jsonl").read_text().count('"EpochEnded"') == 3


def test_the_best_weights_are_restored_after_the_last_save(tmp_path):
    chain = policies.restore_best(LOW), policies.keep_latest(EACH), policies.stop_after(steps=3)
    toy = Toy(tmp_path, EVALUATE, *chain, scores=[1, 0.5, 0.7])
    toy.run(10)
    assert toy.weight == 2
    ft.load_weights(tmp_path, toy.model, "latest")
    assert toy.weight == 3


def test_the_final_evaluation_can_be_the_best(tmp_path):
    toy = Toy(
        tmp_path, policies.evaluate(ft.every(steps=2)), policies.restore_best(LOW), scores=[1, 0]
    )
    assert (toy.run(3).best["score"].step, toy.weight) == (3, 3)


def test_all_requests_to_save_make_one_checkpoint_with_its_own_table_entry(tmp_path):
    chain = policies.keep_latest(EACH), policies.keep_top_k(LOW), policies.keep_milestones(EACH)
    state = Toy(tmp_path, *chain, EVALUATE, scores=[4]).run(1, finish=False)
    assert kept(tmp_path) == ["step-00000001"]
    assert ft.read_state(tmp_path) == state
    assert state.top_k["score"][0].checkpoint == "step-00000001"


@pytest.mark.parametrize("sync_every", [1, 100])
def test_a_diverged_model_is_neither_evaluated_nor_saved(tmp_path, sync_every):
    third = ft.every(steps=3)
    chain = policies.keep_latest(third), policies.evaluate(third), policies.stop_on_nonfinite()
    state = Toy(tmp_path, *chain, scores=[1], sync_every=sync_every).run(10, losses={6: nan})
    assert (state.step, state.evaluations, state.stopped.reason) == (6, 1, "diverged")
    assert kept(tmp_path) == sorted(state.checkpoints) == ["step-00000003"]


def test_weights_only_checkpoints_do_not_displace_the_one_to_resume_from(tmp_path):
    chain = policies.keep_top_k(HIGH, weights_only=True), policies.keep_latest(ft.every(steps=2))
    Toy(tmp_path, EVALUATE, *chain, scores=[1, 0, 3]).run(3, finish=False)
    assert steps_on_disk(tmp_path) == [1, 2, 3]  # the state at step 2 still holds step 1
    files = sorted(path.name for path in (tmp_path / "checkpoints/step-00000003").iterdir())
    assert files == ["manifest.json", "model.safetensors"]
    state = Toy(tmp_path, EVALUATE, *chain, scores=[3, 0]).run(2, finish=False)
    assert (state.step, steps_on_disk(tmp_path)) == (4, [3, 4])


def test_a_finished_weights_only_run_is_not_trained_over(tmp_path):
    chain = EVALUATE, policies.keep_top_k(HIGH, weights_only=True)
    Toy(tmp_path, *chain, scores=[1]).run(1)
    with pytest.raises(RunFolderError, match="kept weights only"):
        Toy(tmp_path, *chain).run(1)
    assert steps_on_disk(tmp_path) == [1]


def test_a_crashed_weights_only_run_starts_over_and_loses_no_weights(tmp_path):
    chain = EVALUATE, policies.keep_top_k(HIGH, weights_only=True)
    Toy(tmp_path, *chain, scores=[1, 2]).run(2, finish=False)
    with pytest.warns(UserWarning, match="starts at step 0|earlier attempt"):
        Toy(tmp_path, *chain, scores=[1]).run(1)
    assert (tmp_path / "set-aside/step-00000002/model.safetensors").exists()


def test_files_that_functrain_did_not_write_are_never_deleted(tmp_path):
    chain = [policies.keep_latest(EACH)]
    Toy(tmp_path, *chain).run(1, finish=False)
    first = tmp_path / "checkpoints/step-00000001"
    shutil.copytree(first, first.with_name("keep-this"))
    shutil.copytree(first, first.with_name("step-00000077"))
    (first / "notes.txt").write_text("mine")
    Toy(tmp_path, *chain).run(2, finish=False)
    assert Toy(tmp_path, *chain).run(0, finish=False).step == 3
    assert kept(tmp_path) == ["keep-this", "step-00000001", "step-00000003", "step-00000077"]
    assert [path.name for path in first.iterdir()] == ["notes.txt"]


def test_a_checkpoint_linked_from_an_archive_is_not_deleted_there(tmp_path):
    folder, chain = tmp_path / "run", [policies.keep_latest(EACH)]
    Toy(folder, *chain).run(1, finish=False)
    archived = (folder / "checkpoints/step-00000001").rename(tmp_path / "archive")
    (folder / "checkpoints/step-00000001").symlink_to(archived)
    assert Toy(folder, *chain).run(1).step == 2
    assert (archived / "model.safetensors").exists()


@pytest.mark.parametrize(("keep_best", "left"), [(True, [2]), (False, [])])
def test_checkpoints_can_be_removed_after_the_best_is_restored(tmp_path, keep_best, left):
    chain = [
        policies.remove_checkpoints(keep_best=keep_best),
        policies.restore_best(LOW),
        policies.keep_latest(EACH, n=2),
        EVALUATE,
    ]
    toy = Toy(tmp_path, *chain, scores=[1, 0.5, 0.7])
    state = toy.run(3)
    assert (toy.weight, steps_on_disk(tmp_path)) == (2, left)
    assert sorted(state.checkpoints) == kept(tmp_path)
    with pytest.raises(RunFolderError, match="is complete"):
        Toy(tmp_path, *chain).run(1)


def test_a_dump_is_kept_but_never_resumed_from_and_the_exception_propagates(tmp_path):
    def fail(state):
        if state.step == 3:
            raise FileNotFoundError("the original")

    chain = policies.keep_latest(ft.every(steps=2)), policies.save_on_error(OSError)
    with pytest.raises(FileNotFoundError, match="the original"):
        Toy(tmp_path, *chain).run(5, after_step=fail)
    resumed = Toy(tmp_path, *chain)
    assert resumed.run(2, finish=False).step == resumed.weight == 4
    assert kept(tmp_path) == ["step-00000003-failed", "step-00000004"]
    state = ft.load_weights(tmp_path, resumed.model, "step-00000003-failed")
    assert (resumed.weight, state.stopped.message) == (3, "FileNotFoundError: the original")


def test_other_exceptions_leave_no_dump(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Toy(tmp_path, policies.save_on_error(OSError)).run(1, after_step=lambda state: 1 / 0)
    assert kept(tmp_path) == []


def test_a_rollback_moves_tensors_only(tmp_path):
    chain = policies.recover(ft.every(steps=2), rate_factor=0.5), policies.log_metrics(EACH)
    toy = Toy(tmp_path, policies.follow_schedule(lambda step: 1.0), *chain)
    state = toy.run(7, losses={5: nan})
    # Step 4 was never vouched for, so step 2 is restored, and two steps follow at half the rate.
    assert (state.step, toy.weight) == (7, 3)
    assert [step for step, name, _ in toy.logged if name == "train/loss"] == [1, 2, 3, 4, 5, 6, 7]


def test_holding_a_checkpoint_without_saving_it_is_an_error(tmp_path):
    def hoarder(state, event):
        return state.hold("mine", [state.next_checkpoint]), ()

    with pytest.raises(EffectError, match="none asked to write it"), pytest.warns(UserWarning):
        Toy(tmp_path, hoarder).run(1)


@pytest.mark.parametrize("ruin", [nan, float("inf")])
def test_weights_ruined_behind_a_finite_loss_never_replace_a_checkpoint(tmp_path, ruin):
    toy = Toy(tmp_path, policies.keep_latest(ft.every(steps=2)), policies.stop_on_nonfinite())

    def after_step(state):
        if state.step == 3:
            toy.model.weight.data.fill_(ruin)

    stopped = toy.run(9, after_step=after_step).stopped
    assert stopped.message == "'weight' of 'model' held NaN or infinity at step 4"
    assert steps_on_disk(tmp_path) == [2]


def test_a_finished_run_that_did_not_save_its_end_is_not_trained_again(tmp_path):
    def toy(patience, scores):
        stop = policies.early_stop(LOW, patience=patience)
        return Toy(tmp_path, EVALUATE, policies.keep_top_k(LOW), stop, scores=scores)

    assert toy(2, [1, 2, 3]).run(9).step == 3
    with pytest.raises(RunFolderError, match=r"ended at step 3, but can resume only from step-0+1"):
        toy(2, []).run(9)
    with pytest.warns(UserWarning, match="ended at step 3"):
        assert toy(3, [2, 3, 4]).run(9).step == 4


def test_removing_all_but_the_best_keeps_the_newest_if_no_best_was_saved(tmp_path):
    Toy(tmp_path, policies.keep_latest(EACH, n=3), policies.remove_checkpoints()).run(3)
    assert steps_on_disk(tmp_path) == [3]


def test_a_dump_from_a_failed_evaluation_outlives_the_resumed_run(tmp_path):
    chain = EVALUATE, policies.keep_latest(EACH), policies.save_on_error()
    with pytest.raises(StopIteration):
        Toy(tmp_path, *chain, scores=[1]).run(2)
    Toy(tmp_path, *chain, scores=[1, 1]).run(1, finish=False)
    assert kept(tmp_path) == ["step-00000002-failed", "step-00000003"]


def test_having_no_best_to_restore_is_an_error(tmp_path):
    with pytest.raises(ft.errors.CheckpointError, match="best score, and it has had no finite"):
        Toy(tmp_path, EVALUATE, policies.restore_best(LOW), scores=[nan]).run(1)


def test_a_handler_that_fails_on_the_failure_does_not_cost_the_dump(tmp_path):
    page = policies.request(lambda state, event: isinstance(event, ft.Failed), "page me")
    toy = Toy(tmp_path, page, policies.save_on_error(), handlers={str: lambda *_: [][0]})
    with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match="'page me'"):
        toy.run(1, after_step=lambda state: 1 / 0)
    assert kept(tmp_path) == ["step-00000001-failed"]
