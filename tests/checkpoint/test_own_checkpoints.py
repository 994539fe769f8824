"""What turns up in a run's folder, or goes missing from it, costs no other checkpoint."""

import json
import shutil
import warnings
from math import nan

import attrs
import pytest
from torch import nn

import functrain as ft
from functrain import history, policies
from functrain.checkpoint import manifest as manifests
from functrain.checkpoint.catalog import Catalog
from functrain.cli import main
from functrain.errors import CheckpointError, DamagedCheckpointError, RunFolderError, StateError
from tests import job
from tests.stored import runs
from tests.toy import Toy, steps_on_disk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EACH = ft.every(steps=1)
LOW = ft.Monitor("score", mode="min")
LATEST, EVALUATE = policies.keep_latest(EACH), policies.evaluate(EACH)
STRAY = "which this run did not save or no longer holds"


def at(folder, step):
    return folder / f"checkpoints/step-{step:08d}"


def copy(source, target, step):
    shutil.copytree(at(source, step), at(target, step))


@pytest.mark.parametrize("step", [1, 7])
@pytest.mark.parametrize("lost", [None, ".owner", "journal.jsonl"])
def test_another_runs_checkpoint_is_neither_resumed_nor_read_nor_deleted(tmp_path, step, lost):
    Toy(ours := tmp_path / "ours", LATEST).run(3, finish=False)
    Toy(theirs := tmp_path / "theirs", LATEST).run(step, finish=False)
    copy(theirs, ours, step)
    if lost:
        (ours / lost).unlink()
    assert ft.read_state(ours).step == 3
    with pytest.warns(UserWarning, match=f"step-0000000{step}, {STRAY}"):
        assert Toy(ours, LATEST).run(1, finish=False).step == 4
    assert steps_on_disk(ours) == sorted([4, step])


def test_show_marks_another_runs_checkpoint(tmp_path, capsys):
    Toy(ours := tmp_path / "ours", LATEST).run(3, finish=False)
    Toy(theirs := tmp_path / "theirs", LATEST).run(7, finish=False)
    copy(theirs, ours, 7)
    assert main(["show", str(ours)]) == 0
    marked = [line for line in capsys.readouterr().out.splitlines() if "another run's" in line]
    assert [line.split()[0] for line in marked] == ["step-00000007"]


def test_a_stranger_whose_name_is_needed_is_set_aside(tmp_path):
    Toy(ours := tmp_path / "ours", LATEST).run(1, finish=False)
    Toy(theirs := tmp_path / "theirs", LATEST).run(2, finish=False)
    copy(theirs, ours, 2)
    with pytest.warns(UserWarning, match=f"{STRAY}|is in the way.*set-aside"):
        Toy(ours, LATEST).run(1, finish=False)
    moved = ours / "set-aside/step-00000002/manifest.json"
    assert moved.read_bytes() == (at(theirs, 2) / "manifest.json").read_bytes()


def test_a_stranger_put_in_the_place_of_the_best_is_not_taken_for_it_or_deleted(tmp_path):
    chain = EVALUATE, policies.keep_top_k(LOW), LATEST
    Toy(ours := tmp_path / "ours", *chain, scores=[1, 2]).run(2, finish=False)
    Toy(theirs := tmp_path / "theirs", *chain, scores=[5]).run(1, finish=False)
    shutil.rmtree(at(ours, 1))
    copy(theirs, ours, 1)
    with pytest.raises(CheckpointError, match="another checkpoint was put in its place"):
        ft.load_weights(ours, Toy(ours).model)
    with pytest.warns(UserWarning, match="left where it is, since this run did not save it"):
        Toy(ours, *chain, scores=[0]).run(1, finish=False)
    assert steps_on_disk(ours) == [1, 3]


def test_a_run_whose_checkpoints_were_all_replaced_is_refused(tmp_path):
    Toy(ours := tmp_path / "ours", LATEST).run(3, finish=False)
    Toy(theirs := tmp_path / "theirs", LATEST).run(7, finish=False)
    shutil.rmtree(at(ours, 3))
    copy(theirs, ours, 7)
    with pytest.raises(RunFolderError, match="records checkpoints"):
        Toy(ours, LATEST).run(1)


def test_an_archive_that_is_put_back_stays(tmp_path):
    Toy(folder := tmp_path / "run", LATEST).run(1, finish=False)
    copy(folder, tmp_path / "archive", 1)
    Toy(folder, LATEST).run(1, finish=False)
    copy(tmp_path / "archive", folder, 1)
    with pytest.warns(UserWarning, match=STRAY):
        Toy(folder, LATEST).run(1, finish=False)
    assert steps_on_disk(folder) == [1, 3]


@pytest.mark.parametrize("stored", [False, True])
def test_a_folder_with_no_run_adopts_what_was_copied_in_and_manages_it(tmp_path, stored):
    source = runs.HERE / "format-1/plain" if stored else tmp_path / "source"
    if not stored:
        runs.train(source, 5)
    shutil.copytree(source / "checkpoints", tmp_path / "new/checkpoints")
    state, _ = runs.train(tmp_path / "new")
    assert state.step == 8
    assert job.kept(tmp_path / "new") == sorted(state.checkpoints)


def test_a_stored_run_of_format_1_knows_its_own_checkpoints(tmp_path):
    folder = shutil.copytree(runs.HERE / "format-1/plain", tmp_path / "run")
    Toy(tmp_path / "theirs", LATEST).run(9, finish=False)
    copy(tmp_path / "theirs", folder, 9)
    assert ft.read_state(folder).step == 5
    with pytest.warns(UserWarning, match=STRAY):
        state, _ = runs.train(folder)
    assert job.kept(folder) == [*sorted(state.checkpoints), "step-00000009"]


def test_a_descendant_is_resumed_and_a_branch_is_not(tmp_path):
    Toy(home := tmp_path / "home", LATEST).run(2, finish=False)
    Toy(shutil.copytree(home, branch := tmp_path / "branch"), LATEST).run(7, finish=False)
    Toy(home, LATEST).run(1, finish=False)
    Toy(shutil.copytree(home, away := tmp_path / "away"), LATEST).run(2, finish=False)
    copy(branch, home, 9)
    copy(away, home, 5)
    with pytest.warns(UserWarning, match=f"step-00000003, step-00000009, {STRAY}"):
        assert Toy(home, LATEST).run(0, finish=False).step == 5


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_live_run_whose_folder_was_moved_saves_nothing_in_its_place(tmp_path, is_taken):
    def move(state):
        (tmp_path / "run").rename(tmp_path / "moved")
        if is_taken:
            Toy(tmp_path / "run").run(0, finish=False)

    with pytest.raises(RunFolderError, match="moved or deleted"):
        Toy(tmp_path / "run", LATEST).run(2, after_step=move)
    assert steps_on_disk(tmp_path / "run") == []
    assert Toy(tmp_path / "moved", LATEST).run(1).step == 2


def test_a_descendant_in_format_1_is_known_by_the_scores_that_it_shares(tmp_path):
    folder = shutil.copytree(runs.HERE / "format-1/plain", tmp_path / "run")
    old = Catalog(folder).manifest("step-00000005-interrupted")
    bookmarks = old.bookmarks | {"journal": {"segment": "later", "events": 9}}
    state = attrs.evolve(old.state, step=9)
    later = attrs.evolve(old, name="step-00000009", sequence=9, state=state, bookmarks=bookmarks)
    shutil.copytree(folder / "checkpoints" / old.name, at(folder, 9))
    (at(folder, 9) / "manifest.json").write_bytes(later.to_bytes())
    assert ft.read_state(folder).step == 9


def rewindable(folder, scores):
    keep = policies.keep_top_k(LOW, weights_only=True), policies.keep_latest(ft.every(steps=2))
    first = policies.keep_milestones(ft.every(steps=2).until(steps=2))
    return Toy(folder, EVALUATE, *keep, first, scores=scores)


def test_losing_the_newest_checkpoint_is_said_and_the_later_best_is_spared(tmp_path):
    rewindable(tmp_path, [9, 8, 7, 6, 1, 5]).run(6, finish=False)
    shutil.rmtree(at(tmp_path, 6))
    with pytest.warns(
        UserWarning, match="records step-00000006.*back to step 2|a later checkpoint"
    ):
        rewindable(tmp_path, [7, 6]).run(2, finish=False)
    assert (tmp_path / "set-aside/step-00000005/model.safetensors").exists()


def test_weights_saved_ahead_of_a_crash_stay_until_the_run_has_replaced_them(tmp_path):
    chain = EVALUATE, policies.keep_top_k(LOW, weights_only=True)
    chain += (policies.keep_latest(ft.every(steps=4)),)
    Toy(tmp_path, *chain, scores=[9, 9, 9, 8, 7, 6, 1]).run(7, finish=False)
    Toy(tmp_path, *chain, scores=[7]).run(1, finish=False)
    assert steps_on_disk(tmp_path) == [4, 5, 7]
    with pytest.warns(UserWarning, match="no other checkpoint has as good a score as its 1"):
        Toy(tmp_path, *chain, scores=[7, 6, 6, 6]).run(4, finish=False)
    assert steps_on_disk(tmp_path) == [6, 7, 8]


def test_a_saved_best_goes_only_when_a_better_one_is_saved(tmp_path):
    Toy(tmp_path, EVALUATE, LATEST, policies.restore_best(LOW), scores=[1, 2]).run(2, finish=False)
    watching = policies.early_stop(LOW, patience=9)
    with pytest.warns(UserWarning, match="step-00000001 is left where it is"):
        Toy(tmp_path, EVALUATE, LATEST, watching, scores=[0]).run(1, finish=False)
    assert steps_on_disk(tmp_path) == [1, 3]


@pytest.mark.parametrize("steps", [0, 1])
def test_a_script_with_fewer_objects_destroys_nothing(tmp_path, steps):
    Toy(tmp_path, LATEST).run(2, finish=False)
    options = {
        "objects": {"model": nn.Linear(1, 1, bias=False)},
        "accept": ["objects.*", "unsaved"],
    }
    with warnings.catch_warnings(action="ignore"):
        Toy(tmp_path, LATEST, **options).run(steps)
    assert (at(tmp_path, 2) / "optimizer.safetensors").exists()
    if not steps:
        with pytest.warns(UserWarning, match="moved a later checkpoint"):
            assert Toy(tmp_path, LATEST).run(1).step == 3


@pytest.mark.parametrize("harm", [job.flip_a_byte, lambda path: shutil.rmtree(path.parent)])
def test_a_lost_best_is_an_error_until_it_is_put_back(tmp_path, harm):
    def after_step(state):
        if state.step == 3:
            copy(tmp_path, tmp_path / "archive", 1)
            harm(at(tmp_path, 1) / "model.safetensors")

    chain = EVALUATE, LATEST, policies.keep_top_k(LOW, k=2), policies.restore_best(LOW)
    with pytest.raises(CheckpointError, match="step-00000001"):
        Toy(tmp_path, *chain, scores=[1, 2, 3]).run(3, after_step=after_step)
    with pytest.raises(CheckpointError, match="step-00000001"):
        ft.load_weights(tmp_path, Toy(tmp_path).model)
    assert main(["verify", str(tmp_path)]) == 1
    shutil.rmtree(at(tmp_path, 1), ignore_errors=True)
    with pytest.warns(UserWarning, match="no longer has the checkpoints"):
        Toy(tmp_path, *chain, scores=[4]).run(1, finish=False)
    copy(tmp_path / "archive", tmp_path, 1)
    toy = Toy(tmp_path, *chain)
    assert (toy.run(0).step, toy.weight, main(["verify", str(tmp_path)])) == (4, 1, 0)


@pytest.mark.parametrize("harm", [job.flip_a_byte, lambda path: shutil.rmtree(path.parent)])
def test_nothing_is_removed_at_the_end_if_the_best_that_would_stay_is_lost(tmp_path, harm):
    def after_step(state):
        if state.step == 2:
            harm(at(tmp_path, 1) / "model.safetensors")

    chain = EVALUATE, LATEST, policies.keep_top_k(LOW), policies.remove_checkpoints()
    with pytest.raises(DamagedCheckpointError, match="Nothing was removed"):
        Toy(tmp_path, *chain, scores=[1, 2]).run(2, after_step=after_step)
    assert ft.read_state(tmp_path).step == 2


@pytest.mark.parametrize("change", ["replace", "edit", "delete"])
def test_a_journal_that_is_replaced_under_a_live_run_loses_nothing(tmp_path, change):
    path = tmp_path / "journal.jsonl"

    def after_step(state):
        if state.step == 2:
            text = path.read_text()
            path.unlink()
            if change != "delete":
                path.write_text(text[:300] if change == "replace" else "my notes\n" + text)

    Toy(tmp_path, LATEST).run(4, after_step=after_step)
    assert list(history.read(tmp_path).curve("loss")[0]) == [1, 2, 3, 4]
    assert (tmp_path / "set-aside/journal.jsonl").exists() == (change == "edit")


def test_a_run_whose_lock_file_was_deleted_keeps_its_folder_to_itself(tmp_path):
    def after_step(state):
        (tmp_path / ".lock").unlink(missing_ok=True)
        assert history.compare(tmp_path).runs[0].status == "running"
        with pytest.raises(RunFolderError, match="still alive"):
            Toy(tmp_path, LATEST).run(1)

    assert Toy(tmp_path, LATEST).run(2, after_step=after_step).step == 2
    assert Toy(tmp_path, LATEST).run(1).step == 3


@pytest.mark.parametrize("sync_every", [1, 3])
def test_a_damaged_rollback_target_gives_way_and_the_run_replays(tmp_path, sync_every):
    def after_step(state):
        if state.step == 4:
            job.flip_a_byte(at(tmp_path, 2) / "optimizer.safetensors")

    guard = policies.recover(ft.every(steps=2))
    toy = Toy(tmp_path, guard, sync_every=sync_every)
    with pytest.warns(UserWarning, match="cannot restore step-00000002.*set-aside"):
        state = toy.run(7, losses={5: nan}, after_step=after_step)
    assert (state.stopped, toy.weight) == (None, 6 if sync_every == 1 else 5)
    assert history.replay(guard, tmp_path).state == state


def test_only_the_files_that_are_needed_are_verified(tmp_path):
    def export(folder, state):
        (folder / "extra.bin").write_bytes(b"12345")

    chain = EVALUATE, LATEST, policies.restore_best(LOW)
    Toy(tmp_path, *chain, scores=[1, 2], export=export).run(2, finish=False)
    job.flip_a_byte(at(tmp_path, 1) / "optimizer.safetensors")
    job.flip_a_byte(at(tmp_path, 2) / "export/extra.bin")
    toy = Toy(tmp_path, *chain)
    assert (toy.run(0).step, toy.weight) == (2, 1)


def test_a_kill_during_remove_checkpoints_is_cleared_up_once(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def die(self, manifest):
        raise Killed

    chain = policies.keep_latest(EACH, n=3), policies.remove_checkpoints(keep_best=False)
    Toy(folder := tmp_path / "run", *chain).run(3, finish=False)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Catalog, "remove", die)
        Toy(folder, chain[1]).run(0)
    copy(folder, tmp_path / "archive", 1)
    for left in ([], [1]):
        with pytest.raises(RunFolderError, match="is complete"):
            Toy(folder, *chain).run(1)
        assert steps_on_disk(folder) == left
        if not left:
            copy(tmp_path / "archive", folder, 1)


def test_a_resume_reads_one_manifest_however_many_are_kept(tmp_path, monkeypatch):
    Toy(tmp_path, policies.keep_milestones(EACH)).run(20, finish=False)
    read, parse = set(), manifests.parse
    monkeypatch.setattr(manifests, "parse", lambda data, at: read.add(at) or parse(data, at))
    assert Toy(tmp_path).run(0).step == ft.read_state(tmp_path).step == 20
    assert len(read) == 1


@pytest.mark.parametrize("restart", [False, True])
def test_a_second_save_at_a_step_shares_the_files_that_have_not_changed(tmp_path, restart):
    chain = policies.keep_milestones(EACH), LATEST
    if restart:
        Toy(tmp_path, *chain).run(1, finish=False)
    toy = Toy(tmp_path, *chain)
    with toy.runner as runner:
        state = runner.start() if restart else runner.step(runner.start())
        toy.update()
        runner.finish(state)
    first, second = at(tmp_path, 1), tmp_path / "checkpoints/step-00000001-2"
    assert (first / "optimizer.safetensors").samefile(second / "optimizer.safetensors")
    assert not (first / "model.safetensors").samefile(second / "model.safetensors")
    assert main(["verify", str(tmp_path)]) == 0


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def test_a_manifest_past_the_limits_is_neither_written_nor_read(tmp_path, monkeypatch):
    Toy(tmp_path, LATEST).run(1, finish=False)
    catalog, path = Catalog(tmp_path), at(tmp_path, 1) / "manifest.json"
    manifest = catalog.manifest("step-00000001")
    with pytest.raises(CheckpointError, match="deeper than 200"):
        attrs.evolve(manifest, bookmarks={"deep": nested(200)}).to_bytes()
    for levels in (200, 100_000):
        path.write_text('{"format": 2, "state": ' + "[" * levels + "]" * levels + "}")
        with pytest.raises(DamagedCheckpointError, match="nests deeper than 200"):
            catalog.manifest("step-00000001")
    monkeypatch.setattr(manifests, "LARGEST_MANIFEST", 1 << 20)
    with path.open("wb") as file:
        file.truncate(1 << 36)  # sparse
    with pytest.raises(DamagedCheckpointError, match="over the limit of 1 MiB"):
        catalog.manifest("step-00000001")


def test_a_journal_line_past_the_limits_is_refused_at_the_start(tmp_path):
    with pytest.raises(StateError, match="over 16 MiB, or nest deeper than 200"):
        Toy(tmp_path, config={"long": "x" * (1 << 24)}).run(1)


SPOILED = {
    "deep": '{"record":' + "[" * 100_000,
    "long": '{"record":"end","x":"' + "x" * (1 << 24) + '"}',
    "bare": '{"record":"end","finished":true}',
    "stateless": '{"record":"end","finished":true,"state":{}}',
    "nameless": '{"record":"saved","kind":"resumable"}',
    "misnamed": '{"record":"saved","kind":"resumable","checkpoint":"step-9x"}',
    "orphan": '{"record":"start","segment":"a","parent":{"segment":1}}',
    "kindless": '{"record":"restored","kind":"resumable"}',
}


@pytest.mark.parametrize("line", SPOILED)
def test_a_spoiled_journal_line_does_not_block_a_resume(tmp_path, line):
    Toy(tmp_path, LATEST).run(2)
    (tmp_path / ".owner").write_text("[")
    with (tmp_path / "journal.jsonl").open("a") as file:
        file.write(SPOILED[line] + "\n")
    assert Toy(tmp_path, LATEST).run(1).step == 3
