"""A secret reaches no file of a run, whichever way it comes in."""

import warnings
from dataclasses import dataclass
from functools import partial

import pytest

import functrain as ft
from functrain import every, history
from functrain import policies as p
from functrain.core import redaction
from functrain.errors import ConfigError, EffectError
from functrain.trackers import TensorBoard
from tests import job
from tests.toy import Toy

SECRET = "made-up-0123456789"
KEEP = p.keep_milestones(every(steps=1)), p.log_metrics(every(steps=1))


@dataclass(frozen=True)
class Upload:
    repo: str
    hub_token: str


def notify(state, event, api_key):
    return state, ()


def files_with_the_secret(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in files if SECRET.encode() in path.read_bytes())


def train(folder, steps, secret=SECRET, **options):
    policies = partial(notify, api_key=secret), p.request(every(steps=1), Upload("a/b", secret))
    config = {"pad_token": "<pad>", "db": {"password": secret}, "argv": ["--token", secret]}
    options = {"trackers": [TensorBoard()], "on_change": "error", "config": config} | options
    toy = Toy(folder, *KEEP, *policies, handlers={Upload: lambda *_: None}, **options)
    return toy.run(steps, after_step=fail_at_step_2)


def fail_at_step_2(state):
    if state.step == 2:
        raise OSError(f"cannot reach https://me:{SECRET}@host/data")


def test_no_file_of_a_run_has_a_secret(tmp_path):
    with pytest.raises(OSError, match=SECRET):  # the user's exception is not ours to change
        train(tmp_path / "run", 2)
    assert files_with_the_secret(tmp_path) == []
    recording = history.read(tmp_path / "run")
    assert recording.final_state.stopped.message == "OSError: cannot reach https://host/data"
    assert recording.config["pad_token"] == "<pad>"


def test_a_storages_token_reaches_neither_its_run_nor_a_fork(tmp_path):
    url = f"memory://me:x@{SECRET}@{tmp_path.name}/run?token={SECRET}"
    train(tmp_path / "run", 1, storage=url)
    assert ft.fork(url, tmp_path / "fork") == ft.fork(url, tmp_path / "fork")
    assert files_with_the_secret(tmp_path) == []


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    """As format 2 first was: with its secrets, also those of a failure that it resumed from."""
    with monkeypatch.context() as patch:
        patch.setattr(redaction, "_when_secret", lambda name: None)
        patch.setattr(redaction, "redact_url", str)
        with pytest.raises(OSError):
            train(tmp_path / "old", 2)
        train(tmp_path / "old", 1)
    assert {"journal.jsonl", "manifest.json"} < {*files_with_the_secret(tmp_path / "old")}
    return tmp_path / "old"


def test_a_new_token_is_no_change_to_a_run_that_has_the_old_one(old_run, tmp_path):
    train(tmp_path / "new", 1, "another")
    runs = history.compare(tmp_path).runs
    assert [(run.settings, run.policies) for run in runs] == [({}, ())] * 2
    assert train(old_run, 1, "another").step == 4


def test_a_fork_leaves_its_parents_secrets_behind(old_run, tmp_path):
    fork = ft.fork(old_run, tmp_path / "fork")
    assert files_with_the_secret(fork) == []
    assert train(fork, 1).step == 4
    assert [step for step, _ in job.curves(fork)["train/loss"]] == [1, 2, 3, 4]
    assert list(history.read(fork).curve("loss")[0]) == [1, 2, 3, 4]


def test_a_refused_policy_or_effect_is_named_without_its_secret(tmp_path):
    upload = p.request(every(steps=1), Upload("a/b", SECRET))
    with pytest.raises(EffectError, match=r"Upload\(repo='a/b', hub_token='\*\*\*'\)"):
        Toy(tmp_path, upload).run(1)
    rival = ft.declare(upload, ft.Declaration(manages=["uploads"]))
    with pytest.raises(ConfigError, match="both manage") as refusal:
        ft.chain(rival, rival)
    assert SECRET not in str(refusal.value)


def test_errors_and_warnings_show_no_secret(tmp_path):
    class Down:
        def log(self, values, step):
            raise OSError(f"https://host/log?access_token={SECRET} is down")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(tmp_path, 1, trackers=[Down()])
    with pytest.raises(ConfigError) as refusal:
        train(tmp_path, 1, config={"argv": ["--token", SECRET, "-v"]})
    said = " ".join([str(refusal.value), *(str(each.message) for each in caught)])
    assert SECRET not in said and "access_token=*** is down" in said and "'***', '-v'" in said
