import copy
import pickle

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.utils.data import DataLoader

import functrain as ft
from functrain import errors, policies
from functrain.integrations.lightning import PolicyCallback
from tests.integrations.hosts import (
    SCORE,
    CrashError,
    Job,
    Module,
    in_lightning,
    lightning_trainer,
    on_disk,
    samples,
)

RATE = policies.follow_schedule(lambda step: (step + 1) / 64)
LOG = policies.log_metrics(ft.every(steps=1))
RANKING = policies.keep_top_k(SCORE), policies.early_stop(SCORE, patience=2)


def test_lightnings_own_validations_are_scored_and_its_sanity_check_is_not(tmp_path):
    policy = ft.chain(*RANKING, policies.keep_latest(ft.every(epochs=1)))
    scores = {3: 0.25, 6: 0.5, 9: 0.375, 12: 0.5}
    with pytest.raises(CrashError):
        in_lightning(policy, tmp_path, Job(scores, crash_after=10))
    state = in_lightning(policy, tmp_path, Job(scores))
    assert (state.stopped.reason, state.step, state.evaluations) == ("early_stop", 12, 4)
    assert (state.best[SCORE.name].value, state.best[SCORE.name].step) == (0.5, 6)


def test_a_policy_that_evaluates_replaces_lightnings_schedule_for_that_fit_only(tmp_path):
    job = Job(epochs=3)
    in_lightning(policies.evaluate(ft.every(steps=4)), tmp_path, job)
    assert job.evaluated == [4, 8, 9]
    assert job.trainer.check_val_every_n_epoch == 1


def test_every_validation_batch_counts_after_a_resume_and_training_mode_comes_back(tmp_path):
    class Counting(Module):
        def training_step(self, batch):
            assert self.training and torch.is_grad_enabled()
            return super().training_step(batch)

        def validation_step(self, batch):
            assert not self.training
            self.log(SCORE.name, 1.0, reduce_fx="sum", batch_size=1)

    policy = ft.chain(
        policies.evaluate(ft.every(steps=1)), policies.keep_latest(ft.every(steps=1)), LOG
    )
    for job in (Job(signal_at=2), Job(epochs=2)):
        callback = PolicyCallback(policy, tmp_path, **job.options)
        loaders = DataLoader(samples()), DataLoader(samples(4))
        trainer = lightning_trainer(callback, job)
        trainer.fit(Counting(job), *loaders, ckpt_path=callback.latest_checkpoint())
    assert job.recorder.curve(SCORE.name) == [(step, 4.0) for step in range(2, 7)]


def test_what_training_step_logs_is_averaged_over_an_updates_batches(tmp_path):
    class Logging(Module):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx))
            return super().training_step(batch)

    job = Job(epochs=1)
    in_lightning(ft.chain(LOG, policies.evaluate(ft.every(steps=1))), tmp_path, job, Logging)
    assert job.recorder.curve("train/index") == [(1, 0.5), (2, 2.5), (3, 4.0)]
    assert job.recorder.curve(f"train/{SCORE.name}") == []


def test_what_training_step_logs_now_and_then_is_not_repeated_in_between(tmp_path):
    class Sparing(Module):
        def training_step(self, batch, batch_idx):
            if batch_idx in (0, 4):
                self.log("index", float(batch_idx))
            return super().training_step(batch)

    job = Job(epochs=1)
    in_lightning(LOG, tmp_path, job, Sparing)
    assert job.recorder.curve("train/index") == [(1, 0.0), (3, 4.0)]


@pytest.mark.parametrize("asking", [(), (policies.evaluate(ft.every(epochs=1)),)])
def test_each_of_several_validation_loaders_can_be_monitored(asking, tmp_path):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(samples())

        def val_dataloader(self):
            return [DataLoader(samples(2)), DataLoader(samples(3))]

    class Several(Module):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("index", float(batch_idx), batch_size=1)
            self.log(f"own_{dataloader_idx}", 7.0, batch_size=1, add_dataloader_idx=False)

        def on_validation_epoch_end(self):
            self.log("overall", 9.0)

    monitor, job = ft.Monitor("index/dataloader_idx_1", mode="max"), Job(epochs=1)
    policy = ft.chain(policies.keep_top_k(monitor), *asking)
    callback = PolicyCallback(policy, tmp_path, **job.options)
    lightning_trainer(callback, job).fit(Several(job), datamodule=Data())
    assert dict(callback.state.best[monitor.name].metrics) == {
        "index/dataloader_idx_0": 0.5,
        "index/dataloader_idx_1": 1.0,
        "own_0": 7.0,
        "own_1": 7.0,
        "overall": 9.0,
    }


WeightAveraging = getattr(lightning.pytorch.callbacks, "WeightAveraging", None)
has_averaging = pytest.mark.skipif(WeightAveraging is None, reason="it came with Lightning 2.6")


@has_averaging
def test_beside_weight_averaging_the_best_is_the_average_that_was_scored(tmp_path):
    scored = []

    class Averaged(Module):
        def validation_step(self, batch):
            scored.append(self.net.weight.item())
            self.log(SCORE.name, -float(self.current_epoch), batch_size=1)

    class Averaging(WeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return step_idx is not None

    options = {"callbacks": [Averaging(use_buffers=False)], "num_sanity_val_steps": 0}
    job = Job(epochs=2, host_options=options)
    in_lightning(policies.restore_best(SCORE), tmp_path, job, Averaged)
    saved = torch.load(job.embedding.best_checkpoint(), weights_only=True)["state_dict"]
    # The weight goes to -1, -2.5 and -3.75 in the first epoch.
    assert scored[0] == pytest.approx(-7.25 / 3)
    assert saved["net.weight"].item() == job.model.weight.item() == scored[0]


@has_averaging
def test_beside_weight_averaging_a_rollback_takes_the_live_weights(tmp_path):
    job = Job(nan_loss_at=5, host_options={"callbacks": [WeightAveraging(use_buffers=False)]})
    before_each = []
    job.model.register_forward_pre_hook(lambda net, _: before_each.append(net.weight.item()))
    policy = ft.chain(policies.recover(ft.every(steps=2)), policies.stop_after(steps=6))
    in_lightning(policy, tmp_path, job)
    assert before_each[-1] == -2.5  # as after update 2, when the average was -1.75


@has_averaging
def test_a_rollback_takes_a_ruined_weight_out_of_lightnings_average(tmp_path):
    job = Job(nan_gradient_at=3, host_options={"callbacks": [WeightAveraging(use_buffers=False)]})
    policy = ft.chain(policies.recover(ft.every(steps=2)), policies.stop_after(steps=6))
    assert in_lightning(policy, tmp_path, job).stopped.normal
    assert job.model.weight.isfinite()  # Lightning has put the average there


def test_a_checkpoint_is_lightnings_own_and_has_the_state_inside(tmp_path):
    job = Job({3: 0.5}, epochs=2)
    in_lightning(ft.chain(*RANKING), tmp_path, job)
    path = job.embedding.best_checkpoint()
    assert int(Module.load_from_checkpoint(path).net.updates) == 3
    inside = torch.load(path, weights_only=True)["callbacks"]["functrain"]["state"]
    assert (inside["step"], inside["best"][SCORE.name]["value"]) == (3, 0.5)


def test_the_state_also_travels_in_a_model_checkpoint_of_lightnings(tmp_path):
    def job(**changes):
        saver = ModelCheckpoint(tmp_path / "theirs", save_last=True)
        options = {"callbacks": [saver], "enable_checkpointing": True}
        return Job({3: 0.5}, host_options=options, **changes)

    policy = ft.chain(RATE, policies.early_stop(SCORE, patience=2))
    with pytest.raises(CrashError):
        in_lightning(policy, tmp_path / "run", job(crash_after=7))
    resumed = job(resume="last")
    state = in_lightning(policy, tmp_path / "run", resumed)
    assert resumed.rates == [7 / 64, 8 / 64, 9 / 64]
    assert (state.stopped.reason, state.step, state.evaluations) == ("early_stop", 9, 3)


@pytest.mark.parametrize(("crash_after", "saved"), [(2, 2), (3, 3), (5, 4), (7, 6)])
def test_a_model_checkpoint_made_inside_the_policys_evaluation_resumes_too(
    crash_after, saved, tmp_path
):
    def job(**changes):
        saver = ModelCheckpoint(tmp_path / "theirs", save_last=True)
        options = {"callbacks": [saver], "enable_checkpointing": True}
        return Job({4: 0.5}, epochs=3, host_options=options, **changes)

    period = ft.every(steps=2) | ft.every(epochs=1)
    policy = ft.chain(RATE, policies.evaluate(period), policies.keep_top_k(SCORE))
    with pytest.raises(CrashError):
        in_lightning(policy, tmp_path / "run", job(crash_after=crash_after))
    resumed = job(resume="last")
    state = in_lightning(policy, tmp_path / "run", resumed)
    assert resumed.rates == [n / 64 for n in range(saved + 1, 10)]
    assert (state.step, state.epoch, state.evaluations) == (9, 3, 6)
    assert on_disk(tmp_path / "run") == ["step-00000004"]


def test_a_checkpoint_with_no_state_inside_is_refused(tmp_path):
    job = Job(epochs=1)
    trainer = lightning_trainer(lightning.Callback(), job)
    trainer.fit(Module(job), DataLoader(samples()))
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    with pytest.raises(errors.CheckpointError, match="would start at step 0"):
        in_lightning(RATE, tmp_path / "run", Job(resume=str(tmp_path / "plain.ckpt")))


def test_max_steps_in_mid_epoch_ends_no_epoch_and_resumes_there(tmp_path):
    policy = ft.chain(RATE, policies.keep_latest(ft.every(epochs=1)))
    positions = []
    for limit in (4, 5, 6, 8):
        job = Job(host_options={"max_steps": limit})
        state = in_lightning(policy, tmp_path, job)
        positions.append((state.step, state.epoch, state.batch, job.trainer.global_step))
    assert positions == [(4, 1, 1, 4), (5, 1, 2, 5), (6, 2, 0, 6), (8, 2, 2, 8)]


class Scheduled(Module):
    def configure_optimizers(self):
        optimizer = self.job.optimizer()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_with_lightnings_scheduler_the_logged_rate_is_the_applied_one(tmp_path):
    job = Job(epochs=1)
    in_lightning(LOG, tmp_path, job, Scheduled)
    assert job.recorder.curve("train/lr") == [(1, 1.0), (2, 0.5), (3, 0.25)]


class SteppedByHand(Scheduled):
    def __init__(self, job):
        super().__init__(job)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


class OnPlateau(Module):
    def configure_optimizers(self):
        optimizer = self.job.optimizer()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": SCORE.name}


@pytest.mark.parametrize(
    ("module", "asking", "rate"),
    [
        (SteppedByHand, (), 0.25),
        (SteppedByHand, (policies.evaluate(ft.every(epochs=1)),), 0.25),
        (OnPlateau, (), 0.5),
    ],
)
def test_a_resume_keeps_a_schedulers_step_at_the_end_of_an_epoch(module, asking, rate, tmp_path):
    policy = ft.chain(policies.keep_latest(ft.every(epochs=1)), *asking)
    options = {"epochs": 3, "host_options": {"accumulate_grad_batches": 1}}
    with pytest.raises(CrashError):
        in_lightning(policy, tmp_path, Job(crash_after=12, **options), module)
    job = Job(**options)
    assert in_lightning(policy, tmp_path, job, module).evaluations == 3
    assert job.rates == [rate] * 5


def test_a_schedule_and_a_scheduler_together_are_an_error(tmp_path):
    with pytest.raises(errors.EffectError, match="something else changed it"):
        in_lightning(RATE, tmp_path, Job(), Scheduled)


def test_with_two_optimizers_a_batch_is_one_step_and_each_can_have_a_schedule(tmp_path):
    rates = []

    class Adversarial(lightning.LightningModule):
        def __init__(self, job):
            super().__init__()
            self.automatic_optimization = False
            self.players = torch.nn.ParameterList([torch.zeros(()), torch.zeros(())])

        def training_step(self, batch):
            for player, optimizer in zip(self.players, self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(player * 1)
                optimizer.step()
            rates.append([each.param_groups[0]["lr"] for each in self.trainer.optimizers])

        def configure_optimizers(self):
            return [torch.optim.SGD([player]) for player in self.players]

    second = policies.follow_schedule(lambda step: 0.5, optimizer="optimizer_1")
    job = Job(host_options={"accumulate_grad_batches": 1})
    policy = ft.chain(RATE, second, policies.stop_after(steps=2))
    state = in_lightning(policy, tmp_path, job, Adversarial)
    assert (state.step, job.trainer.global_step) == (2, 4)
    assert rates == [[1 / 64, 0.5], [2 / 64, 0.5]]


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_it_works_beside_a_progress_bar_a_logger_and_the_default_checkpoints(bar, tmp_path):
    if bar is RichProgressBar and lightning.__version__.startswith("2.5.0"):
        pytest.skip("this Lightning's own bar fails with a recent rich")
    options = {
        "callbacks": [bar()],
        "enable_progress_bar": True,
        "enable_checkpointing": True,
        "logger": CSVLogger(tmp_path),
    }
    policy = ft.chain(policies.check_monitors(), policies.evaluate(ft.every(steps=2)), *RANKING)
    job = Job({2: 0.5}, epochs=1, host_options=options)
    in_lightning(policy, tmp_path / "run", job)
    assert job.evaluated == [0, 2, 3]
    assert on_disk(tmp_path / "run") == ["step-00000002"]
    assert "0.5" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()


def test_by_default_it_logs_to_tensorboard_and_says_why_it_stopped(tmp_path, capsys):
    class Noting(Module):
        def on_train_epoch_end(self):
            self.job.embedding.log({"note": "hello"})

    job = Job(options={"trackers": None})
    in_lightning(policies.stop_after(steps=4), tmp_path, job, Noting)
    assert "Stopped at step 4: reached 4 steps" in capsys.readouterr().err
    assert b"hello" in next((tmp_path / "tensorboard").iterdir()).read_bytes()


def test_validating_after_the_fit_changes_nothing(tmp_path):
    job = Job(epochs=1)
    state = in_lightning(ft.chain(*RANKING), tmp_path, job)
    path = job.embedding.best_checkpoint()
    job.trainer.validate(Module(job), DataLoader(samples(1)), ckpt_path=path, verbose=False)
    assert job.embedding.state == state


def test_it_pickles_as_a_spawning_strategy_needs(tmp_path):
    callback = PolicyCallback(ft.chain(*RANKING), tmp_path)
    assert pickle.loads(pickle.dumps(callback)).folder == tmp_path


def test_a_copy_of_the_callback_is_another_one_except_during_a_fit(tmp_path):
    class Copying(Module):
        def on_train_epoch_end(self):
            copies.append(copy.deepcopy(self.job.embedding))

    copies, job = [], Job(epochs=1)
    in_lightning(ft.chain(), tmp_path, job, Copying)
    assert copies == [job.embedding]
    other = copy.deepcopy(unused := PolicyCallback(ft.chain(), tmp_path))
    assert other is not unused and other.folder == tmp_path


def test_the_callback_that_such_a_strategy_leaves_behind_does_not_answer_wrongly(tmp_path):
    in_lightning(ft.chain(*RANKING), tmp_path, Job(epochs=1))
    assert PolicyCallback(ft.chain(), tmp_path).state.step == 3
    with pytest.raises(errors.CheckpointError, match="has not started in this process"):
        PolicyCallback(ft.chain(), tmp_path, fresh=True).best_checkpoint()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_epochs": 3}, "grace_evaluations"),
        ({"plugins": [AsyncCheckpointIO()]}, "AsyncCheckpointIO"),
        ({"callbacks": [PolicyCallback(RATE, "other")]}, "(?i)one PolicyCallback|more than one"),
        ({"limit_val_batches": 0}, "cannot validate"),
    ],
)
def test_a_trainer_that_cannot_obey_is_refused(options, message, tmp_path):
    with pytest.raises((errors.FunctrainError, RuntimeError), match=message):
        in_lightning(policies.evaluate(ft.every(steps=1)), tmp_path, Job(host_options=options))
