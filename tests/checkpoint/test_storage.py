"""A storage apart from the folder: shared by machines, contested by runs, and unreliable."""

import shutil
import uuid
from collections import Counter

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import functrain as ft
from functrain import history, policies
from functrain.checkpoint.catalog import Catalog
from functrain.errors import CheckpointError, ConfigError, RunFolderError
from functrain.storage import log_mirror
from tests import job
from tests.toy import Toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EACH = ft.every(steps=1)
LATEST = policies.keep_latest(EACH)


class Plain(MemoryFileSystem):
    """Like sftp: it cannot copy, and takes no option that it does not know."""

    protocol, cachable = "plain", False
    calls, faults = Counter(), {}

    def __init__(self):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("plain://", "memory://"))

    def _called(self, method, path):
        self.calls[method, path.rpartition("/")[2]] += 1
        if errors := self.faults.get((method, path.rpartition("/")[2])):
            raise errors.pop()

    def ls(self, path, *args, **options):
        self._called("ls", path)
        return super().ls(path, *args, **options)

    def _open(self, path, mode="rb", **options):
        self._called(mode, path)
        return super()._open(path, mode, **options)

    def rm_file(self, path):
        self._called("rm", path)
        return super().rm_file(path)

    def cp_file(self, *args, **options):
        raise NotImplementedError


@pytest.fixture
def url():
    fsspec.register_implementation("plain", Plain, clobber=True)
    Plain.faults.clear()
    return f"plain://{uuid.uuid4().hex}"


@pytest.fixture(params=["path", "url"])
def storage(request, url, tmp_path):
    return url if request.param == "url" else tmp_path / "storage"


def test_storage_that_cannot_be_written_fails_at_the_start(tmp_path, url):
    (tmp_path / "file").touch()
    Plain.faults["wb", ".owner"] = [RuntimeError("no such bucket")]
    for storage in (tmp_path / "file/below", url):
        toy = Toy(tmp_path / "run", LATEST, storage=storage)
        with pytest.raises(CheckpointError, match="cannot use the storage"), toy.runner as runner:
            runner.start()


def test_the_later_of_two_live_runs_wins_and_the_other_saves_nothing(tmp_path, storage):
    first, second = (Toy(tmp_path / name, LATEST, storage=storage) for name in "ab")
    with pytest.raises(RunFolderError, match="another run has started"), first.runner as runner:
        state = runner.step(runner.start())
        assert second.run(1, finish=False).step == 2
        runner.step(state)
    ft.load_weights(storage, first.model, "latest")
    assert (first.weight, Catalog(storage).names()) == (1, ["step-00000002"])


def test_a_start_that_is_refused_or_only_looks_does_not_end_a_live_run(tmp_path, storage):
    with Toy(tmp_path / "a", LATEST, storage=storage, config={"seed": 0}).runner as runner:
        state = runner.step(runner.start())
        with pytest.raises(ConfigError, match="seed"):
            Toy(tmp_path / "b", storage=storage, config={"seed": 1}, on_change="error").run(1)
        Toy(tmp_path / "c", storage=storage).run(0)
        runner.step(state)
    assert ft.read_state(storage).step == 2


def test_another_runs_storage_is_refused(tmp_path, storage):
    Toy(tmp_path / "a", LATEST, storage=storage).run(1)
    Toy(tmp_path / "b", LATEST).run(2)
    with pytest.raises(RunFolderError, match="belongs to another run"):
        Toy(tmp_path / "b", LATEST, storage=storage).run(1)


@pytest.mark.parametrize("piece", [1 << 20, 512])
def test_a_run_that_moves_between_machines_keeps_a_whole_journal_and_curves(
    tmp_path, storage, piece, monkeypatch
):
    monkeypatch.setattr(log_mirror, "_PIECE_BYTES", piece)
    unbroken = job.run(tmp_path / "unbroken")
    for machine, step in (("a", 2), ("b", 7), ("a", 10)):
        with pytest.raises(job.Crash):
            job.run(tmp_path / machine, storage=storage, after_step=job.crash_at(step + 1))
    moved = job.run(tmp_path / "b", storage=storage)
    assert moved | {"kept": Catalog(storage).names()} == unbroken
    recording = history.read(tmp_path / "b")
    assert recording.start.step == 0
    assert history.replay(job.policy(), recording).state == recording.final_state


@pytest.mark.parametrize("folder", ["checkpoints", "step-00000002"])
def test_a_failed_listing_is_not_an_empty_store(tmp_path, url, folder):
    Toy(tmp_path / "a", LATEST, storage=url).run(2, finish=False)
    Plain.faults["ls", folder] = [ConnectionResetError("reset by the peer")]
    with pytest.raises(CheckpointError, match=r"cannot read.*reset by the peer"):
        Toy(tmp_path / "b", LATEST, storage=url).run(1)
    assert Toy(tmp_path / "b", LATEST, storage=url).run(1).step == 3


@pytest.mark.parametrize(
    "call",
    [("ls", "checkpoints"), ("rb", ".owner"), ("rb", "manifest.json"), ("rb", "model.safetensors")],
)
def test_one_404_is_not_damage(tmp_path, url, call):
    Toy(tmp_path, policies.keep_latest(EACH, n=2), storage=url).run(2, finish=False)
    Plain.faults[call] = [FileNotFoundError("404")]
    assert Toy(tmp_path, storage=url).run(0).step == 2
    assert Plain.faults[call] == []


@pytest.mark.parametrize("file", ["manifest.json", "model.safetensors", ".removing"])
def test_a_deletion_that_was_cut_short_is_finished_from_another_machine(tmp_path, url, file):
    Plain.faults["rm", file] = [ConnectionError("down")]
    with pytest.warns(UserWarning, match="could not delete"):
        Toy(tmp_path / "a", LATEST, storage=url).run(2, finish=False)
    assert Toy(tmp_path / "b", storage=url).run(0).step == 2
    left = Catalog(url).storage.files("checkpoints")
    assert {name.partition("/")[0] for name in left} == {"step-00000002"}
    assert not any("/." in name for name in left)


def test_a_resume_downloads_each_file_once_and_asks_no_more_as_checkpoints_grow(tmp_path, url):
    counts = []
    for steps in (2, 20):
        Toy(tmp_path / "a", policies.keep_milestones(EACH), storage=url).run(steps, finish=False)
        Plain.calls.clear()
        Toy(tmp_path / f"new-{steps}", storage=url).run(0, finish=False)
        assert Plain.calls["rb", "model.safetensors"] == Plain.calls["rb", "manifest.json"] == 1
        counts.append(Plain.calls.total())
    assert counts[0] == counts[1]


def test_history_from_before_the_storage_had_a_copy_is_joined_to_the_rest(tmp_path):
    storage = tmp_path / "storage"
    job.run(tmp_path / "a", storage=storage, after_step=job.interrupt_at(3))
    shutil.rmtree(storage / "run-logs")  # as format 1 leaves it
    (storage / ".owner").unlink()
    job.run(tmp_path / "b", storage=storage, after_step=job.interrupt_at(7))
    assert (
        job.run(tmp_path / "a", storage=storage)["curves"] == job.run(tmp_path / "whole")["curves"]
    )
    assert history.read(tmp_path / "a").start.step == 0
