"""What must hold in all four hosts."""

import shutil
import signal
import warnings
from pathlib import Path

import pytest
import torch
from attrs import frozen

import functrain as ft
from functrain import errors, history, policies
from functrain.checkpoint.catalog import Catalog
from tests.integrations.hosts import (
    FILES,
    HOSTS,
    LOOPS,
    SCORE,
    CrashError,
    Job,
    Net,
    join_as_a_launcher_would,
    on_disk,
    rank,
)
from tests.ranks import run_ranks

each_host = pytest.mark.parametrize("name", HOSTS)
# Accelerate's runner resumes by itself, as a plain one does.
each_host_that_is_told = pytest.mark.parametrize("name", ["lightning", "transformers", "ignite"])

RATE = policies.follow_schedule(lambda step: (step + 1) / 64)
EVERY_STEP = policies.keep_latest(ft.every(steps=1))


def up_to(steps, *others):
    return ft.chain(policies.stop_after(steps=steps), *others)


def path_of(name, folder, checkpoint):
    return str(Path(folder, "checkpoints", checkpoint, FILES[name]))


@each_host
def test_a_finished_run_takes_no_further_step_and_a_raised_limit_goes_on(name, tmp_path):
    def run(steps):
        job = Job()
        state = HOSTS[name](up_to(steps, RATE, EVERY_STEP), tmp_path, job)
        return [round(rate * 64) for rate in job.rates], state.epoch, state.batch

    assert run(4) == ([1, 2, 3, 4], 1, 1)
    assert run(4) == ([], 1, 1)
    assert run(6) == ([5, 6], 1, 3)
    assert run(8) == ([7, 8], 2, 2)


@each_host
def test_three_epochs_with_a_restart_after_each_make_nine_updates(name, tmp_path):
    """The host's own limit ends each start, and the policy has none."""
    policy = ft.chain(RATE, policies.keep_latest(ft.every(epochs=1)))
    seen = []
    for epochs in (1, 2, 2, 3):
        job = Job(epochs=epochs)
        state = HOSTS[name](policy, tmp_path, job)
        seen.append((len(job.rates), state.step, state.epoch, state.stopped))
    assert seen == [(3, 3, 1, None), (3, 6, 2, None), (0, 6, 2, None), (3, 9, 3, None)]


@each_host
def test_a_run_resumed_at_the_hosts_limit_still_evaluates_and_restores_the_best(name, tmp_path):
    policy = ft.chain(
        policies.evaluate(ft.every(steps=2)), EVERY_STEP, policies.restore_best(SCORE)
    )
    HOSTS[name](policy, tmp_path, Job({2: 0.5, 3: 0.25}, epochs=1, signal_at=3))
    job = Job({2: 0.5, 3: 0.25}, epochs=1)
    state = HOSTS[name](policy, tmp_path, job)
    assert (job.rates, job.evaluated, int(job.model.updates)) == ([], [3], 2)
    assert (state.step, state.epoch, state.evaluations) == (3, 1, 2)


@each_host
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(name, tmp_path):
    policy, whole, resumed = up_to(8, RATE, EVERY_STEP), Job(), Job()
    HOSTS[name](policy, tmp_path / "whole", whole)
    HOSTS[name](policy, tmp_path / "parts", Job(signal_at=4))
    HOSTS[name](policy, tmp_path / "parts", resumed)
    assert resumed.model.weight.item() == whole.model.weight.item() < 0


@each_host
def test_a_diverged_model_is_neither_evaluated_nor_saved(name, tmp_path):
    guard = policies.stop_on_nonfinite()
    policy = up_to(9, guard, EVERY_STEP, policies.evaluate(ft.every(steps=1)))
    job = Job(nan_loss_at=4, options={"sync_every": 10})
    state = HOSTS[name](policy, tmp_path, job)
    assert state.stopped == ft.Stop("diverged", "loss was nan at step 4")
    assert (len(job.rates), job.evaluated) == (4, [1, 2, 3])
    assert on_disk(tmp_path) == ["step-00000003"]


@each_host
def test_weights_that_a_finite_loss_turned_to_nan_are_not_saved(name, tmp_path):
    HOSTS[name](policy := up_to(9, EVERY_STEP), tmp_path, Job(nan_gradient_at=3))
    stopped = ft.history.replay(policy, tmp_path).state.stopped
    assert stopped.message.endswith("weight' of 'model' held NaN or infinity at step 3")
    assert on_disk(tmp_path) == ["step-00000002"]


@each_host
def test_a_rollback_moves_the_tensors_and_not_the_counters(name, tmp_path):
    policy = up_to(7, RATE, policies.recover(ft.every(steps=2)))
    job = Job(nan_loss_at=5)
    state = HOSTS[name](policy, tmp_path / "spoiled", job)
    assert job.rates == [n / 64 for n in range(1, 8)]
    assert (state.step, state.epoch, state.batch, int(job.model.updates)) == (7, 2, 1, 4)

    # Updates 3 to 5 are undone, momentum included.
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], momentum=0.5)
    # An older Trainer has Accelerate divide the loss by the group's size a second time.
    again = job.trainer.accelerator.gradient_accumulation_steps if name == "transformers" else 1
    for number in (1, 2, 6, 7):
        weight.grad = torch.tensor(GRADIENTS[name][(number - 1) % 3] / again)
        optimizer.param_groups[0]["lr"] = number / 64
        optimizer.step()
    assert job.model.weight.item() == pytest.approx(weight.item(), rel=1e-5)


# How each loop scales an epoch's three updates, of 2, 2 and 1 batches of gradient 1.
GRADIENTS = {
    "lightning": (1.0, 1.0, 0.5),
    "transformers": (1.0, 1.0, 1.0),
    "ignite": (2.0, 2.0, 1.0),
    "accelerate": (1.0, 1.0, 0.5),
}


@each_host
def test_weights_only_checkpoints_are_restored_but_never_resumed(name, tmp_path):
    policy = up_to(
        5,
        policies.evaluate(ft.every(steps=1)),
        policies.keep_latest(ft.every(steps=4)),
        policies.restore_best(SCORE),
    )
    job = Job({2: 1.0})
    HOSTS[name](policy, tmp_path, job)
    assert int(job.model.updates) == 2
    sizes = {each.name: each.size for each in Catalog(tmp_path).facts().own()}
    assert sizes["step-00000002"] < sizes["step-00000005"]
    # transformers alone would go on without an optimizer. The others object by themselves.
    message = "has weights only" if name == "transformers" else "optimizer"
    with pytest.raises(Exception, match=message):
        HOSTS[name](policy, tmp_path, Job(resume=path_of(name, tmp_path, "step-00000002")))
    assert on_disk(tmp_path) == ["step-00000002", "step-00000005"]


@each_host
def test_a_failed_save_loses_no_checkpoint(name, tmp_path, monkeypatch):
    job, save = Job(), torch.save

    def fill_the_disk(*args, **kwargs):
        if len(job.rates) == 3:
            raise OSError("No space left on device")
        save(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(errors.CheckpointError, match="No space"):
        patch.setattr(torch, "save", fill_the_disk)
        HOSTS[name](up_to(5, EVERY_STEP), tmp_path, job)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]
    again = Job()
    assert HOSTS[name](up_to(5, EVERY_STEP), tmp_path, again).step == 5
    assert len(again.rates) == 3


@each_host
def test_files_that_functrain_did_not_write_are_never_deleted(name, tmp_path):
    HOSTS[name](up_to(2, EVERY_STEP), tmp_path, Job())
    notes = tmp_path / "checkpoints" / "step-00000002-2" / "notes.txt"
    notes.write_text("mine")
    shutil.copytree(notes.parent, tmp_path / "checkpoints" / "keep-this")
    HOSTS[name](up_to(4, EVERY_STEP), tmp_path, Job())
    assert list(notes.parent.iterdir()) == [notes]
    assert on_disk(tmp_path) == ["keep-this", "step-00000002-2", "step-00000004-2"]


@each_host
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_resumed(name, tmp_path):
    policy = up_to(6, policies.keep_latest(ft.every(steps=2), n=2))
    with pytest.raises(CrashError):
        HOSTS[name](policy, tmp_path, Job(crash_after=5))
    newest = tmp_path / "checkpoints" / "step-00000004"
    file = newest / (FILES[name] or "model.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    job = Job()
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        assert HOSTS[name](policy, tmp_path, job).step == 6
    assert len(job.rates) == 4
    assert [path.name for path in (tmp_path / "set-aside").iterdir()] == ["step-00000004"]


@pytest.mark.parametrize("name", ["transformers", "accelerate"])
def test_a_damaged_checkpoint_that_the_host_loads_without_complaint_is_refused(name, tmp_path):
    HOSTS[name](up_to(2, EVERY_STEP), tmp_path, Job())
    file = tmp_path / "checkpoints" / "step-00000002-2" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(errors.DamagedCheckpointError, match="does not match its checksum"):
        HOSTS[name](up_to(4, EVERY_STEP), tmp_path, Job(resume=str(file.parent)))


@each_host_that_is_told
def test_starting_over_in_a_used_folder_is_refused_and_fresh_takes_a_new_one(name, tmp_path):
    folder = tmp_path / "run"
    HOSTS[name](up_to(2, EVERY_STEP), folder, Job())
    with pytest.raises(errors.RunFolderError, match=r"run at step 2.*latest_checkpoint\(\)"):
        HOSTS[name](up_to(4, EVERY_STEP), folder, Job(resume=False))
    job = Job(options={"fresh": True})
    HOSTS[name](up_to(3, EVERY_STEP), folder, job)
    assert len(job.rates) == 3
    assert on_disk(job.embedding.folder) == ["step-00000003-2"]
    assert on_disk(folder) == ["step-00000002-2"]


@each_host
def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside(name, tmp_path):
    keep = policies.keep_latest(ft.every(steps=2), n=3)
    HOSTS[name](up_to(6, keep), tmp_path, Job())
    job = Job(resume=path_of(name, tmp_path, "step-00000002"))
    with pytest.warns(UserWarning, match="moved a later"):
        HOSTS[name](up_to(3, keep), tmp_path, job)
    assert len(job.rates) == 1
    set_aside = sorted(path.name for path in (tmp_path / "set-aside").iterdir())
    assert set_aside == ["step-00000004", "step-00000006-2"]


@each_host
def test_a_checkpoint_of_another_run_cannot_continue_in_this_runs_folder(name, tmp_path):
    for folder in ("one", "other"):
        HOSTS[name](up_to(2, EVERY_STEP), tmp_path / folder, Job())
    foreign = path_of(name, tmp_path / "other", "step-00000002-2")
    with pytest.raises(errors.RunFolderError, match="belongs to another run"):
        HOSTS[name](up_to(4, EVERY_STEP), tmp_path / "one", Job(resume=foreign))
    with pytest.warns(UserWarning, match="no longer has the checkpoints"):
        state = HOSTS[name](up_to(4, EVERY_STEP), tmp_path / "empty", Job(resume=foreign))
    assert state.step == 4
    assert on_disk(tmp_path / "one") == on_disk(tmp_path / "other") == ["step-00000002-2"]


@each_host
def test_a_moved_run_resumes_and_its_best_is_still_the_best(name, tmp_path):
    policy = up_to(
        5, policies.evaluate(ft.every(steps=1)), EVERY_STEP, policies.restore_best(SCORE)
    )
    HOSTS[name](policy, tmp_path / "old", Job({2: 1.0}, signal_at=3))
    (tmp_path / "old").rename(tmp_path / "new")
    job = Job({4: 0.5})
    HOSTS[name](policy, tmp_path / "new", job)
    assert (len(job.rates), int(job.model.updates)) == (2, 2)
    assert not (tmp_path / "old").exists()


@frozen
class Announce:
    text: str


@each_host
def test_an_effect_of_the_users_needs_a_handler(name, tmp_path):
    policy = up_to(3, policies.request(ft.every(steps=2), Announce("hello")))
    with pytest.raises(errors.EffectError, match=r"Announce\(text='hello'\).*handlers="):
        HOSTS[name](policy, tmp_path / "without", Job())
    heard = []
    handlers = {Announce: lambda effect, state: heard.append((effect.text, state.step))}
    HOSTS[name](policy, tmp_path / "with", Job(options={"handlers": handlers}))
    assert heard == [("hello", 2)]


@each_host
def test_a_wrong_monitor_fails_before_the_first_step_and_lists_the_hosts_names(name, tmp_path):
    wrong = policies.keep_top_k(ft.Monitor("eval_scor", mode="max"))
    job, evaluate = Job(), policies.evaluate(ft.every(epochs=1))
    with pytest.raises(errors.MonitorError, match="Did you mean 'eval_score'"):
        HOSTS[name](up_to(3, wrong, evaluate, policies.check_monitors()), tmp_path, job)
    assert job.rates == []


@each_host
def test_an_exception_reaches_the_policy_and_then_the_user(name, tmp_path):
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(CrashError):
        HOSTS[name](up_to(5, policies.save_on_error(CrashError)), tmp_path, Job(crash_after=2))
    assert on_disk(tmp_path) == ["step-00000002-failed"]
    assert signal.getsignal(signal.SIGINT) is before
    net = Net(None)
    model = torch.nn.ModuleDict({"net": net}) if name == "lightning" else net
    ft.load_weights(tmp_path, model, which="step-00000002-failed")
    assert int(net.updates) == 2


@each_host
def test_a_signal_saves_and_then_exits_with_its_status(name, tmp_path):
    policy = up_to(9, policies.keep_latest(ft.every(steps=100)))
    with pytest.raises(SystemExit) as leaving:
        HOSTS[name](policy, tmp_path, Job(signal_at=2, options={"on_signal": "exit"}))
    assert leaving.value.code == 128 + signal.SIGTERM
    assert on_disk(tmp_path) == ["step-00000002-interrupted"]


@each_host
def test_an_object_that_the_host_does_not_know_is_saved_and_resumed(name, tmp_path):
    def run(steps):
        job = Job()
        average = ft.WeightAverage(job.model)
        job.options["objects"] = {"average": average}
        averaging = policies.average_weights(ft.every(steps=1))
        HOSTS[name](up_to(steps, EVERY_STEP, averaging), tmp_path, job)
        return len(job.rates), average.updates

    assert (run(2), run(5)) == ((2, 2), (3, 5))


@each_host
def test_remove_checkpoints_leaves_only_the_best(name, tmp_path):
    ranking = policies.evaluate(ft.every(steps=1)), policies.keep_top_k(SCORE, k=2)
    policy = up_to(4, EVERY_STEP, *ranking, policies.remove_checkpoints())
    HOSTS[name](policy, tmp_path, Job({2: 1.0, 3: 0.5}))
    assert on_disk(tmp_path) == ["step-00000002"]


@each_host
def test_the_journal_of_a_resumed_run_replays_to_the_same_state(name, tmp_path):
    policy = up_to(7, policies.evaluate(ft.every(epochs=1)), EVERY_STEP, policies.keep_top_k(SCORE))
    with pytest.raises(CrashError):
        HOSTS[name](policy, tmp_path, Job({3: 0.5}, crash_after=4))
    state = HOSTS[name](policy, tmp_path, Job({6: 0.75}))
    assert history.replay(policy, history.read(tmp_path)).state == state


def fail_in_two_ways(folder):
    join_as_a_launcher_would()
    outcomes = {}
    for name, loop in LOOPS.items():
        policy = up_to(9, policies.stop_on_nonfinite(), policies.keep_latest(ft.every(steps=2)))
        state = loop(policy, Path(folder, name), Job(nan_loss_at=4))
        outcomes[name] = state.stopped.message, on_disk(Path(folder, name))

    save = torch.save
    for name, loop in HOSTS.items():
        job = Job()

        def fill_the_disk(*args, job=job, **kwargs):
            # Pickling a tensor for another rank calls torch.save too, in its older format.
            if len(job.rates) == 2 and rank() == 0 and not kwargs:
                raise OSError("No space left on device")
            save(*args, **kwargs)

        torch.save = fill_the_disk
        with pytest.raises(errors.CheckpointError, match="No space"):
            loop(up_to(5, EVERY_STEP), Path(folder, f"{name}-full"), job)
        outcomes[f"{name}-full"] = on_disk(Path(folder, f"{name}-full"))
    return outcomes


@pytest.mark.long
def test_a_nan_or_a_failed_save_on_one_rank_stops_both(tmp_path):
    for outcomes in run_ranks(fail_in_two_ways, 2, str(tmp_path), timeout=240):
        for name in LOOPS:
            assert outcomes[name] == ("loss was nan at step 4", ["step-00000002"]), name
        for name in HOSTS:
            assert "step-00000001" in outcomes[f"{name}-full"], name
            assert "step-00000002" not in outcomes[f"{name}-full"], name


def resume_into_another_folder(root):
    HOSTS["lightning"](up_to(2, EVERY_STEP), root / "first", first := Job())
    job = Job(resume=str(first.embedding.latest_checkpoint()))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the run was saved on")
        return HOSTS["lightning"](up_to(4, EVERY_STEP), root / "second", job).step, len(job.rates)


@pytest.mark.long
def test_a_checkpoint_from_elsewhere_is_not_taken_for_one_of_a_single_rank(tmp_path):
    assert run_ranks(resume_into_another_folder, 2, tmp_path, timeout=90) == [(4, 2)] * 2
