"""The helper that all hosts share, through the fifth host that the docs show."""

import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Fabric

import functrain as ft
from functrain import errors, policies
from functrain.integrations import Embedding
from tests.integrations.hosts import ACCUMULATE, BATCHES, SCORE, CrashError, Job, on_disk
from tests.integrations.programs import PAGE, class_on_page
from tests.integrations.test_one_policy import POLICY, RATES, SCORES, check_outcome


def in_fabric(policy, folder, job):
    callback = class_on_page("FabricPolicy")(policy, folder, **job.options)
    fabric = Fabric(accelerator="cpu", callbacks=[callback])
    model, optimizer = fabric.setup(job.model, job.optimizer())
    objects = {"model": model, "optimizer": optimizer}
    fabric.call("on_train_start", fabric, objects, lambda: {SCORE.name: job.score()})
    try:
        while not callback.should_stop:
            for number in range(callback.state.batch * ACCUMULATE + 1, BATCHES + 1):
                loss = model(torch.ones(1))["loss"]
                fabric.backward(loss)
                if updated := number % ACCUMULATE == 0 or number == BATCHES:
                    optimizer.step()
                    optimizer.zero_grad()
                fabric.call("on_train_batch_end", loss, updated, number == BATCHES)
                if callback.should_stop:
                    break
            else:
                fabric.call("on_train_epoch_end")
    except BaseException as error:
        fabric.call("on_exception", error)
        raise
    fabric.call("on_train_end")
    return callback.state


def test_a_fifth_host_takes_under_thirty_lines_and_agrees_with_the_rest(tmp_path):
    assert (
        len(re.search(r"^class FabricPolicy.*?(?=^```)", PAGE, re.S | re.M)[0].splitlines()) <= 30
    )
    job = Job(SCORES)
    check_outcome(in_fabric(POLICY, tmp_path, job), job, tmp_path)
    assert job.rates == RATES


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 3)), min_size=1, max_size=3))
def test_any_mix_of_signals_and_crashes_ends_as_an_unbroken_run(tmp_path_factory, breaks):
    folder = tmp_path_factory.mktemp("run")
    for is_signal, steps in breaks:
        if is_signal:
            in_fabric(POLICY, folder, Job(SCORES, signal_at=steps))
        else:
            with pytest.raises(CrashError):
                in_fabric(POLICY, folder, Job(SCORES, crash_after=steps))
    job = Job(SCORES)
    check_outcome(in_fabric(POLICY, folder, job), job, folder)
    assert job.rates == RATES[-len(job.rates) :]


def test_what_a_killed_save_left_behind_is_cleared_and_never_resumed(tmp_path):
    in_fabric(POLICY, tmp_path, Job(SCORES, signal_at=5))
    leftover = tmp_path / "checkpoints/.staging-step-00000007"
    leftover.mkdir()
    (leftover / "fabric.ckpt").write_bytes(b"half")
    job = Job(SCORES)
    in_fabric(POLICY, tmp_path, job)
    assert (job.rates, leftover.exists()) == (RATES[5:], False)


class Idle(Embedding):
    def save(self, folder, weights_only):
        pass

    restore = save

    def halt(self):
        pass


def test_a_save_that_writes_nothing_is_an_error_and_publishes_nothing(tmp_path):
    embedding = Idle(policies.keep_latest(ft.every(steps=1)), tmp_path, trackers=[])
    embedding.start({})
    with pytest.raises(errors.CheckpointError, match="wrote no file") as failure:
        embedding.step()
    embedding.fail(failure.value)
    assert on_disk(tmp_path) == []


def test_a_failed_start_frees_the_folder_and_names_what_the_host_lacks(tmp_path):
    with pytest.raises(errors.EffectError, match="an evaluation, and Idle has none"):
        Idle(policies.check_monitors(), tmp_path, trackers=[]).start({})
    embedding = Idle(ft.chain(), tmp_path, trackers=[])
    embedding.start({})
    embedding.finish()


def test_half_precision_losses_are_averaged_without_overflow(tmp_path):
    job = Job()
    embedding = Idle(policies.log_metrics(ft.every(steps=1)), tmp_path, **job.options)
    embedding.start({})
    for updated in (False, True):
        embedding.step({"loss": torch.tensor(60000.0, dtype=torch.float16)}, updated=updated)
    embedding.finish()
    assert job.recorder.curve("train/loss") == [(1, 60000.0)]


@pytest.mark.parametrize(
    ("record", "error"),
    [({"format": 2}, errors.FormatVersionError), ({"format": 1, "run": "x"}, errors.StateError)],
)
def test_a_record_that_cannot_be_read_is_refused(record, error, tmp_path):
    embedding = Idle(ft.chain(), tmp_path)
    embedding.load_state_dict(record)
    with pytest.raises(error, match="functrain's part"):
        embedding.start({})


class Writing(Idle):
    def save(self, folder, weights_only):
        torch.save([self.model.state_dict(), self.state_dict()], folder / "host.pt")

    def restore(self, folder, weights_only):
        self.model.load_state_dict(torch.load(folder / "host.pt")[0])


def test_a_host_with_no_optimizer_of_torchs_is_given_each_rate_and_it_is_logged(tmp_path):
    class Foreign(Idle):
        def set_rate(self, effect):
            applied.append((effect.setting, effect.value))

    applied, job = [], Job()
    policy = ft.chain(
        policies.follow_schedule(lambda step: step + 1.0),
        policies.follow_schedule(lambda step: 0.5, setting="momentum"),
        policies.log_metrics(ft.every(steps=1)),
    )
    host = Foreign(policy, tmp_path, **job.options)
    host.start({})
    host.step({"loss": 1.0})
    host.finish()
    assert {("lr", 1.0), ("lr", 2.0), ("momentum", 0.5)} == set(applied)
    assert job.recorder.curve("train/lr") == [(1, 1.0)]


def test_a_schedule_that_nothing_can_apply_is_an_error(tmp_path):
    with pytest.raises(errors.EffectError, match=r"give Idle a set_rate\(effect\)"):
        Idle(policies.follow_schedule(lambda step: 1.0), tmp_path, trackers=[]).start({})


@pytest.mark.parametrize("overrules", [True, False])
def test_a_rate_that_the_host_sets_just_before_an_update_is_never_used(overrules, tmp_path):
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    host = Idle(policies.follow_schedule(lambda step: 1.0), tmp_path, trackers=[])
    host.overrules_scheduler = overrules
    host.start({"optimizer": optimizer})
    weight.grad, optimizer.param_groups[0]["lr"] = torch.ones(()), 0.001
    with nullcontext() if overrules else pytest.raises(errors.EffectError, match="something else"):
        optimizer.step()
    host.finish()
    assert weight.item() == -overrules


def test_a_batch_that_a_host_takes_before_it_sees_that_the_run_is_over_is_undone(tmp_path):
    policy = ft.chain(policies.keep_latest(ft.every(steps=9)), policies.stop_after(steps=1))
    for _ in range(2):
        host = Writing(policy, tmp_path, trackers=[])
        host.model = torch.nn.ParameterList([torch.zeros(())])
        if path := host.latest_checkpoint():
            host.restore(Path(path), weights_only=False)
            host.load_state_dict(torch.load(Path(path, "host.pt"))[1])
        host.start({"model": host.model})
        host.model[0].data += 1
        host.step()
        host.finish()
        assert (host.state.step, host.model[0].item()) == (1, 1)
    assert ft.history.compare(tmp_path).runs[0].status == "finished"


def test_wrong_arguments_and_calls_are_named():
    with pytest.raises(errors.ConfigError, match="policy must be"):
        Idle("runs/first", ft.chain())
    with pytest.raises(errors.ConfigError, match="local path"):
        Idle(ft.chain(), "memory://runs")
    with pytest.raises(errors.ConfigError, match="only while the host trains"):
        Idle(ft.chain(), "runs/first").log({"a": 1})


def test_a_missing_host_gives_the_install_command():
    hosts = ["lightning", "transformers", "ignite", "accelerate", "fitlog"]
    script = f"""
import importlib, sys
sys.modules.update(dict.fromkeys([*{hosts}, "pytorch_lightning"]))
import functrain.integrations
for host in {hosts}:
    try:
        importlib.import_module("functrain.integrations." + host)
    except ImportError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert re.findall(r'pip install "\.\[(\w+)\]"', done.stdout) == hosts


def test_an_extra_objects_weights_never_pass_for_the_hosts_model(tmp_path):
    job, spare = Job(SCORES), torch.nn.Linear(1, 1)
    job.options["objects"] = {"average": ft.WeightAverage(spare)}
    job.options["accept"] = ["average"]
    in_fabric(POLICY, tmp_path, job)
    with pytest.raises(errors.CheckpointError, match=r"host framework's own format.*'average'"):
        ft.load_weights(tmp_path, spare, "latest")
    assert ft.load_weights(tmp_path, spare, "latest", name="average").stopped
