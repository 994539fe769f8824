import os
import shutil
import warnings
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.distributed.fsdp import fully_shard

import functrain as ft
from functrain import every, history
from functrain import policies as p
from functrain.cli import main
from functrain.errors import CheckpointError, ConfigError, RunFolderError
from functrain.trackers import TensorBoard
from tests import job
from tests.ranks import run_ranks
from tests.toy import Toy, steps_on_disk

SCORE = ft.Monitor("score", mode="max")
KEEP = p.keep_milestones(every(steps=2)), p.keep_top_k(SCORE, weights_only=True)


def toy(folder, scores=(0,) * 20, **options):
    return Toy(folder, *KEEP, p.evaluate(every(steps=1)), scores=scores, **options)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def trunk(tmp_path):
    toy(tmp_path / "my trunk [1]", [1, 2, 9, 3, 4, 5]).run(6)
    return tmp_path / "my trunk [1]"


@pytest.mark.parametrize("remote", ["neither", "parent", "fork", "both"])
def test_a_fork_with_the_same_program_equals_its_parent_and_outlives_it(tmp_path, remote):
    def storage(name):
        return f"memory://{tmp_path}/{name}" if remote in (name, "both") else None

    parent, folder = tmp_path / "parent", tmp_path / "fork"
    whole = job.run(tmp_path / "whole")
    with pytest.raises(job.Crash):
        job.run(parent, after_step=job.crash_at(7), storage=storage("parent"))
    before = files(parent)
    ft.fork(storage("parent") or parent, folder, at=5, storage=storage("fork"))
    assert files(parent) == before
    shutil.rmtree(parent)
    if storage("fork"):
        shutil.rmtree(folder)  # as on a new machine
    ft.fork(storage("parent") or parent, folder, at=5, storage=storage("fork"))
    with warnings.catch_warnings(action="error"):
        forked = job.run(folder, storage=storage("fork"))
    assert forked | {"kept": None} == whole | {"kept": None}
    assert history.compare(folder, tmp_path / "whole").parting() is None
    assert history.replay(job.policy(), folder).state == history.read(folder).final_state
    assert history.compare(folder).runs[0].forked_at == 5


def test_it_shares_bytes_and_keeps_the_best_when_the_parent_goes(trunk, tmp_path):
    folder = ft.fork(trunk, tmp_path / "a/b", at=4)
    assert steps_on_disk(folder) == [2, 3, 4]
    weights = "checkpoints/step-00000004/model.safetensors"
    assert (folder / weights).samefile(trunk / weights)
    shutil.rmtree(trunk)
    assert toy(folder).run(3).step == 7
    model = nn.Linear(1, 1, bias=False)
    assert (ft.load_weights(folder, model).step, model.weight.item()) == (3, 3.0)
    assert sorted(each.name for each in (tmp_path / "a").iterdir()) == ["b"]


def test_repeating_it_changes_nothing_and_another_request_is_refused(trunk, tmp_path):
    folder = ft.fork(trunk, tmp_path / "fork")
    toy(folder).run(2), toy(trunk).run(4)
    before = files(folder)
    assert ft.fork(trunk, folder) == ft.fork(f"{trunk}/", folder, at=6) == folder
    with pytest.raises(RunFolderError, match=r"is a fork of .* at step 6, and not of .* at 4"):
        ft.fork(trunk, folder, at=4)
    assert files(folder) == before


def test_a_fork_can_be_forked_before_or_after_its_own_start(trunk, tmp_path):
    toy(ft.fork(trunk, tmp_path / "child", at=4)).run(4)
    for at in (2, 6):
        folder = ft.fork(tmp_path / "child", tmp_path / str(at), at=at)
        toy(folder).run(1)
        assert list(history.read(folder).curve("score")[0]) == list(range(1, at + 2))


def test_what_cannot_be_forked_is_refused_with_what_can(trunk, tmp_path):
    (tmp_path / "full").mkdir(), (tmp_path / "full/notes").touch()
    for folder, at, message in [
        ("new", 5, "no checkpoint that can be resumed at step 5. It has one at: 2, 4, 6"),
        ("new", "best", "That step has weights only"),
        ("new", 1.5, "a step"),
        ("full", 4, "not empty"),
        (trunk / "inner", 4, "beside it"),
    ]:
        with pytest.raises((CheckpointError, ConfigError, RunFolderError), match=message):
            ft.fork(trunk, tmp_path / folder, at)
    job.flip_a_byte(trunk / "checkpoints/step-00000004/model.safetensors")
    with pytest.raises(CheckpointError, match="checksum"):
        ft.fork(trunk, tmp_path / "new", 4)
    assert sorted(tmp_path.iterdir()) == [tmp_path / "full", trunk]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_best_that_the_parent_has_replaced_is_not_the_forks(tmp_path):
    toy(tmp_path / "trunk", [9, 1, 10, 1]).run(4)
    fork = ft.fork(tmp_path / "trunk", tmp_path / "fork", at=2)
    assert main(["verify", str(fork)]) == 0
    state = toy(fork, [5, 2]).run(2)
    assert (ft.load_weights(fork, toy(fork).model).step, main(["verify", str(fork)])) == (3, 0)
    assert [each.value for each in state.best.values()] == [5]


def test_a_best_that_the_parent_has_lost_is_still_the_forks(tmp_path):
    toy(tmp_path / "trunk", [9, 1, 2, 1]).run(4)
    shutil.rmtree(tmp_path / "trunk/checkpoints/step-00000001")
    with pytest.warns(match="lacks step-00000001, its best so far"):
        fork = ft.fork(tmp_path / "trunk", tmp_path / "fork", at=2)
    with pytest.raises(CheckpointError, match="is in step-00000001"):
        ft.load_weights(fork, toy(fork).model)


def test_a_fork_and_its_parent_cannot_take_each_others_storage(tmp_path):
    urls = {name: f"memory://{tmp_path}/{name}" for name in ("parent", "fork")}
    toy(tmp_path / "parent", storage=urls["parent"]).run(4)
    ft.fork(urls["parent"], tmp_path / "fork", at=2, storage=urls["fork"])
    for name, other in (("parent", "fork"), ("fork", "parent")):
        with pytest.raises(RunFolderError, match="belongs to another run"):
            toy(tmp_path / name, storage=urls[other]).run(1)
    toy(tmp_path / "other", storage=f"memory://{tmp_path}/other").run(2)
    with pytest.raises(RunFolderError, match="another run's checkpoints"):
        ft.fork(urls["parent"], tmp_path / "new", storage=f"memory://{tmp_path}/other")


@pytest.mark.parametrize("apart", [False, True])
def test_a_fork_that_fails_at_any_write_is_whole_or_absent_and_can_be_repeated(
    trunk, tmp_path, monkeypatch, apart
):
    sync = os.fsync
    for failing in count():
        calls, folder = count(), tmp_path / f"fork{failing}"
        options = {"storage": tmp_path / f"storage{failing}"} if apart else {}

        def flaky(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError("no space left")
            return sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", flaky)
            try:
                ft.fork(trunk, folder, at=4, **options)
                break
            except RunFolderError:
                assert not folder.exists() or ft.read_state(options.get("storage", folder)).step
        again = toy(ft.fork(trunk, folder, at=4, **options), **options)
        assert (again.run(1).step, again.weight) == (5, 5.0)
    assert failing > 3


def test_a_released_run_can_be_forked(tmp_path):
    stored = Path(shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "old"))
    parent = next(stored.rglob("journal.jsonl")).parent
    folder = ft.fork(parent, tmp_path / "fork")
    assert ft.read_state(folder) == ft.read_state(parent)
    assert history.read(folder).last_step == ft.read_state(parent).step


def sharded(root):
    def train(folder, steps):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(4, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        step = ft.train_step(model, lambda model, batch: model(batch).square().mean(), optimizer)
        policy = ft.chain(KEEP[0], p.stop_after(steps=steps))
        feed = ft.Feed(torch.utils.data.DataLoader(torch.randn(16, 4), 2, True), seed=0)
        with ft.Runner(
            policy, folder, objects={"model": model, "optimizer": optimizer}, trackers=[]
        ) as runner:
            ft.fit(runner, feed, step)
        return model.weight.full_tensor().tolist()

    whole = train(root / "trunk", 6)
    dist.barrier()
    return train(ft.fork(root / "trunk", root / "fork", at=2), 6) == whole


def test_every_rank_may_fork_a_sharded_run(tmp_path):
    assert run_ranks(sharded, 2, tmp_path) == [True, True]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["fork", "trunk"]


def test_tensorboard_finds_a_forks_own_hyperparameters_and_each_point_once(tmp_path):
    logging = p.log_metrics(every(steps=1)), KEEP[0]
    options = {"trackers": [TensorBoard()], "evaluate": None}
    Toy(tmp_path / "a", *logging, config={"name": "trunk"}, **options).run(6)
    folder = ft.fork(tmp_path / "a", tmp_path / "b", at=4)
    assert [step for step, _ in job.curves(folder)["train/loss"]] == [1, 2, 3, 4]
    Toy(folder, *logging, config={"name": "branch"}, **options).run(1)
    assert [step for step, _ in job.curves(folder)["train/loss"]] == [1, 2, 3, 4, 5]
    found = EventAccumulator(str(folder / "tensorboard")).Reload().PluginTagToContent("hparams")
    assert [b"branch" in content for content in found.values()] == [True]


def test_the_parent_is_known_by_descent_and_not_by_its_path(tmp_path):
    toy(tmp_path / "old/trunk").run(2)
    ft.fork(tmp_path / "old/trunk", tmp_path / "old/fork")
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert ft.fork(new / "trunk", new / "fork") == new / "fork"
    ft.fork(new / "trunk", new / "second")
    shutil.rmtree(new / "trunk")
    toy(new / "trunk").run(2)
    with pytest.raises(RunFolderError, match="a fork of an earlier run"):
        ft.fork(new / "trunk", new / "second")


def test_a_step_means_the_weights_from_before_a_stages_restore(tmp_path):
    head = ft.chain(p.stop_after(steps=4), p.restore_best(SCORE))
    stages = p.stages({"head": head, "full": p.stop_after(steps=1)})
    kept = KEEP[0], p.evaluate(every(steps=1))
    made = Toy(tmp_path, stages, *kept, scores=[1, 9, 2, 3])
    made.run(4, finish=False)
    assert made.weight == 2 and "step-00000004-2" in job.kept(tmp_path)
    ft.load_weights(tmp_path, made.model, 4)
    assert made.weight == 4


def test_a_fork_that_was_not_given_its_storage_is_not_sent_to_its_parents(tmp_path):
    toy(tmp_path / "parent", storage=tmp_path / "theirs").run(2)
    with pytest.raises(CheckpointError, match="had storage="):
        ft.fork(tmp_path / "parent", tmp_path / "fork", at=2)
    ft.fork(tmp_path / "theirs", tmp_path / "fork")
    with pytest.raises(RunFolderError, match=r"storage=None.*A fork needs the same storage="):
        toy(tmp_path / "fork", storage=tmp_path / "ours").run(1)
