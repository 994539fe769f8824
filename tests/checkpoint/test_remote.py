"""Checkpoints at an fsspec URL: in memory, or on an S3 server."""

import itertools
import uuid
from contextlib import suppress

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import functrain as ft
from functrain import policies
from functrain.checkpoint.catalog import Catalog, open_storage
from functrain.cli import main
from functrain.errors import CheckpointError, ConfigError, RunFolderError
from functrain.storage.remote import RemoteStorage
from tests import job, servers
from tests.toy import Toy

EACH = ft.every(steps=1)


@pytest.fixture(scope="module")
def s3():
    with servers.s3() as server:
        yield server


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.long)])
def remote(request):
    options = request.getfixturevalue("s3").options if request.param == "s3" else {}
    url = f"{request.param}://functrain-test/{uuid.uuid4().hex} [1]"
    return {"storage": url, "storage_options": options}


def names(remote):
    catalog = Catalog(remote["storage"], remote["storage_options"])
    return [name for name in catalog.names() if catalog.files(name)]  # an empty one may linger


@pytest.mark.parametrize("background", [False, True])
def test_a_run_resumes_exactly_from_remote_storage(tmp_path, remote, background):
    unbroken = job.run(tmp_path / "unbroken")
    options = remote | {"background": background}
    job.run(tmp_path / "run", after_step=job.interrupt_at(7), **options)
    resumed = job.run(tmp_path / "run", **options)
    assert resumed["kept"] == []
    assert resumed | {"kept": names(remote)} == unbroken


def test_a_run_started_again_without_its_storage_is_told_which_it_had(tmp_path, remote):
    Toy(tmp_path, policies.keep_latest(EACH), **remote).run(2)
    with pytest.raises(RunFolderError, match="records checkpoints") as refusal:
        Toy(tmp_path, policies.keep_latest(EACH)).run(1)
    told = remote["storage"] + "/"
    assert f"pass storage={told!r}" in str(refusal.value)
    assert Toy(tmp_path, policies.keep_latest(EACH), **remote | {"storage": told}).run(1).step == 3


def test_a_new_machine_needs_nothing_but_the_url(tmp_path, remote):
    Toy(tmp_path / "first", policies.keep_latest(EACH), **remote).run(2)
    toy = Toy(tmp_path / "second", policies.keep_latest(EACH), **remote)
    assert (toy.run(1).step, toy.weight) == (3, 3)
    url, options = remote.values()
    assert ft.load_weights(url, toy.model, "latest", storage_options=options).step == 3
    assert ft.read_state(url, storage_options=options).step == 3
    assert "dummy-secret" not in (tmp_path / "second/journal.jsonl").read_text()


def test_remote_damage_falls_back(tmp_path, remote):
    Toy(tmp_path, policies.keep_latest(EACH, n=2), **remote).run(2, finish=False)
    store, root = fsspec.url_to_fs(remote["storage"], **remote["storage_options"])
    store.pipe_file(f"{root}/checkpoints/step-00000002/model.safetensors", b"spoiled")
    with pytest.warns(UserWarning, match="set-aside"):
        assert Toy(tmp_path, **remote).run(0).step == 1
    assert names(remote) == ["step-00000001"]
    assert store.cat_file(f"{root}/set-aside/step-00000002/model.safetensors") == b"spoiled"


def test_a_save_without_its_manifest_is_ignored_and_cleared(tmp_path, remote):
    Toy(tmp_path, policies.keep_latest(EACH), **remote).run(1, finish=False)
    catalog = Catalog(*remote.values())
    catalog.begin("step-00000002", lambda: None)
    catalog.write("step-00000002", "model.safetensors", [b"half"])
    assert Toy(tmp_path, **remote).run(0).step == 1
    assert names(remote) == ["step-00000001"]


def test_forgetting_the_url_does_not_start_the_run_over(tmp_path, remote):
    Toy(tmp_path, policies.keep_latest(EACH), **remote).run(1)
    with pytest.raises(RunFolderError, match="storage="):
        Toy(tmp_path).run(1)


def test_a_fresh_run_gets_a_fresh_url(tmp_path, remote):
    Toy(tmp_path / "run", policies.keep_latest(EACH), **remote).run(2, finish=False)
    assert Toy(tmp_path / "run", policies.keep_latest(EACH), fresh=True, **remote).run(1).step == 1
    assert names(remote) == ["step-00000002"]


class Network:
    """Fails the request number `countdown` of a store in memory, and if it `stays_down` all later.

    With `is_late`, the store has carried that request out by the time that the error comes.
    """

    def __init__(self, monkeypatch, stays_down, is_late):
        self.countdown, self._stays_down = None, stays_down
        monkeypatch.setattr(MemoryFileSystem, "_open", self._flaky(MemoryFileSystem._open, False))
        for owner, name in [(MemoryFileSystem, "rm_file"), (MemoryFileSystem, "cp_file")]:
            monkeypatch.setattr(owner, name, self._flaky(getattr(owner, name), is_late))
        for name in ("replace", "share"):
            monkeypatch.setattr(
                RemoteStorage, name, self._flaky(vars(RemoteStorage)[name], is_late)
            )

    def _flaky(self, method, is_late):
        def call(*args, **kwargs):
            if self.countdown is not None:
                self.countdown -= 1
                if self.countdown == -1 and is_late:
                    self.countdown, left = None, self.countdown
                    with suppress(FileNotFoundError):
                        method(*args, **kwargs)
                    self.countdown = left
                if self.countdown == -1 or (self.countdown < 0 and self._stays_down):
                    raise ConnectionError("the network is down")
            return method(*args, **kwargs)

        return call


@pytest.mark.filterwarnings("ignore:could not (delete|copy)|.*starts at step 0")
@pytest.mark.parametrize("stays_down", [True, False])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_request_that_fails_or_only_says_so_loses_nothing(
    tmp_path, monkeypatch, stays_down, is_late
):
    network = Network(monkeypatch, stays_down, is_late)
    chain = policies.keep_latest(EACH), policies.stop_after(steps=3)
    for requests in itertools.count():
        folder, url = tmp_path / str(requests), f"memory://{uuid.uuid4().hex}"
        network.countdown, saved = requests, [0]
        try:
            Toy(folder, *chain, storage=url).run(
                3, after_step=lambda s, to=saved: to.append(s.step)
            )
        except CheckpointError as error:
            assert "the network is down" in str(error)
        if network.countdown >= 0:
            break
        network.countdown, repeated = None, []
        toy = Toy(tmp_path / f"{requests}-elsewhere", *chain, storage=url)
        state = toy.run(3, after_step=repeated.append)
        assert (toy.weight, Catalog(url).names()) == (3, sorted(state.checkpoints))
        assert len(repeated) <= 3 - saved[-1]
        assert main(["verify", url]) == 0
    assert requests > 30


def test_an_unknown_protocol_is_refused_without_showing_the_password():
    with pytest.raises(ConfigError, match=r"nosuch://me@host/run.*not known"):
        open_storage("nosuch://me:hunter2@host/run")
