"""A power cut at any moment loses nothing that was acknowledged, and changes no bit."""

import os
import random
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import attrs
import pytest
import torch
from torch import nn

import functrain as ft
from functrain import history, policies
from functrain.cli import main as command
from functrain.integrations import Embedding
from functrain.runtime import sync
from functrain.trackers import TensorBoard
from tests import job, power_loss
from tests.ranks import in_process

SCORE = ft.Monitor("score", mode="min")
SCORES = {2: 0.5, 4: 0.2, 6: 0.3}
POLICY = ft.chain(
    policies.follow_schedule(lambda step: 0.1),
    policies.evaluate(ft.every(steps=2)),
    policies.keep_top_k(SCORE, weights_only=True),
    policies.keep_latest(ft.every(steps=2)),
    policies.log_metrics(ft.every(steps=1)),
    policies.stop_after(steps=6),
)


def train(folder, promise, promised, *, pause=None, crash=None, tells=False, **options):
    """Raises if the run begins before a step whose save was among those `promised`."""
    if any(type(each) is int for each in promised):
        assert command(["verify", str(options.get("storage", folder))]) == 0
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    step = ft.train_step(model, lambda model, x: model(x).square().mean(), optimizer)
    objects = {"model": model, "optimizer": optimizer}
    options |= {"evaluate": lambda: {"score": SCORES[runner.state.step]}}
    with ft.Runner(POLICY, folder, objects=objects, trackers=[TensorBoard()], **options) as runner:
        state = runner.start()
        assert state.step >= max((each for each in promised if type(each) is int), default=0)
        while not state.stopped:
            if tells and state.step == 2 and "told" not in promised:
                if not any(folder.glob("commands/*.json")):
                    ft.tell(folder, "scale-rate", 0.5, wait=0)
                promise("told")
            if tells and state.step == 1:
                runner.log({"sample": "a text"})
            metrics = step(torch.randn(3, 2))
            if state.step == crash:  # after an update, so that nothing can be saved
                raise job.Crash
            state = runner.step(state, metrics)
            if state.step == pause:
                state = runner.dispatch(state, ft.Interrupted())
            if state.saves or state.stopped:
                promise(state.step)
        state = runner.finish(state)
    return {
        "state": attrs.evolve(state, elapsed=0.0),
        "weights": [each.tolist() for each in model.parameters()],
        "curves": job.curves(folder),
        "journal": list(history.read(folder).curve("loss")[1]),
        "text": b"a text" in map(Path.read_bytes, folder.glob("media/*.txt")),
        "best": ft.load_weights(options.get("storage", folder), model).step,
        "verified": state.step < 6 or command(["verify", str(options.get("storage", folder))]),
        "set aside": list(folder.glob("set-aside/*")),
    }


def told_and_crashed(root, promise, promised, is_first):
    if is_first:
        with suppress(job.Crash):
            train(root / "runs/a", promise, promised, tells=True, crash=5)
    return train(root / "runs/a", promise, promised, tells=True)


def moving_machines(root, promise, promised, is_first):
    if is_first:
        train(root / "first", promise, promised, storage=root / "store", pause=3)
    return train(root / "second", promise, promised, storage=root / "store")


def forked_and_exported(root, promise, promised, is_first):
    if "parent" not in promised:
        train(root / "parent", lambda _: None, ())
        promise("parent")
    if "fork" not in promised:
        ft.fork(root / "parent", root / "forks/a", "latest")
        promise("fork")
    if "export" not in promised:
        ft.export_weights(root / "forks/a", root / "out/best.safetensors")
        promise("export")
    outcome = train(root / "forks/a", promise, [6])
    return outcome | {"export": (root / "out/best.safetensors").read_bytes()}


class Host(Embedding):
    def save(self, folder, weights_only):
        (folder / "host").mkdir()
        torch.save(self.state_dict(), folder / "host/state.pt")

    def restore(self, folder, weights_only):
        raise NotImplementedError

    def halt(self):
        return


def hosted_and_removed(root, promise, promised, is_first):
    members = policies.keep_latest(ft.every(steps=1)), policies.stop_after(steps=2)
    ending = policies.remove_checkpoints(keep_best=False)
    host = Host(ft.chain(*members, ending), root / "run", trackers=[])
    if found := host.latest_checkpoint():
        host.load_state_dict(torch.load(Path(found, "host/state.pt")))
    try:
        host.start({})
    except ft.errors.RunFolderError as error:
        assert "is complete" in str(error)
        return "complete"
    assert "complete" not in promised and host.state.step >= len(promised)
    while not host.state.stopped:
        host.step({"loss": 1.0})
        promise(host.state.step)
    host.finish()
    promise("complete")
    return "complete"


PROGRAMS = [told_and_crashed, moving_machines, forked_and_exported, hosted_and_removed]


class Trial:
    def __init__(self, root, program):
        warnings.simplefilter("ignore")
        sync._LOOK_SECONDS = 0  # so that a command is heard at the next step
        self._root, self._program, self.survived = root / "disk", program, set()
        self.recording = power_loss.Recording(self._root)
        with self.recording.running():
            self._unbroken = program(self._root, self.recording.promise, (), True)
        os.fsync = lambda descriptor: None

    def check(self, sample=None, **cuts):
        outcomes = self.recording.outcomes(**cuts)
        for outcome in random.Random(0).sample(list(outcomes), sample) if sample else outcomes:
            if outcome not in self.survived:
                promised, files = outcome
                shutil.rmtree(self._root)
                power_loss.build(self._root, files)
                found = self._program(self._root, lambda _: None, promised, False)
                assert found == self._unbroken, (promised, _differences(found, self._unbroken))
                self.survived.add(outcome)

    def notices_without(self, site):
        try:
            self.check(without=site)
        except Exception:
            return True
        return False


def _differences(found, unbroken):
    return {key: (found[key], each) for key, each in unbroken.items() if found[key] != each}


def cut_everywhere(root, program, thorough):
    trial = Trial(root, program)
    trial.check(thorough=True) if thorough else trial.check(sample=40)
    return len(trial.survived)


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_every_folder_that_a_power_cut_leaves_ends_as_the_unbroken_run(tmp_path, program, thorough):
    folders = in_process(cut_everywhere, tmp_path, program, thorough, timeout=3000)
    print(f"{folders} folders")
    assert folders >= 40


def remove_each_sync(root, program):
    trial = Trial(root, program)
    trial.check()
    return {site: trial.notices_without(site) for site in trial.recording.sites(depth=3)}


@pytest.mark.long
def test_without_any_one_sync_some_power_cut_does_harm(tmp_path_factory):
    found = [
        in_process(remove_each_sync, tmp_path_factory.mktemp("cuts"), program, timeout=3000)
        for program in PROGRAMS
    ]
    sites = {site for each in found for site in each}
    print(f"{len(sites)} syncs")
    assert len(sites) > 10
    assert sorted(site for site in sites if not any(each.get(site) for each in found)) == []
