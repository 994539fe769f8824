"""Lightning under its other name."""

import subprocess
import sys

import pytest
import pytorch_lightning as pl
from torch.utils.data import DataLoader

import functrain as ft
from functrain import errors, policies
from functrain.integrations.lightning import PolicyCallback, as_tracker
from tests.integrations.hosts import SCORE, Job, Module, samples


class OtherModule(pl.LightningModule):
    training_step, validation_step = Module.training_step, Module.validation_step
    configure_optimizers = Module.configure_optimizers

    def __init__(self, job):
        super().__init__()
        self.job, self.net = job, job.model


def fit(steps, *trackers, **options):
    policy = ft.chain(
        policies.follow_schedule(lambda step: step + 1),
        policies.evaluate(ft.every(steps=1)),
        policies.keep_top_k(SCORE, k=1),
        policies.keep_latest(ft.every(steps=1)),
        policies.stop_after(steps=steps),
    )
    job, callback = Job({3: 1.0}), PolicyCallback(policy, "run", trackers=trackers)
    trainer = pl.Trainer(
        callbacks=[callback], max_epochs=9, logger=False, enable_progress_bar=False, **options
    )
    loaders = DataLoader(samples()), DataLoader(samples(1))
    trainer.fit(OtherModule(job), *loaders, ckpt_path=callback.latest_checkpoint())
    return job, callback, trainer


def test_its_trainer_and_its_logger_work_and_the_run_resumes(tmp_path):
    assert fit(2)[0].rates == [1, 2]
    job, callback, trainer = fit(4, as_tracker(pl.loggers.CSVLogger("logs")))
    assert job.rates == [3, 4] and callback.state.best[SCORE.name].step == 3
    assert trainer.callbacks[-2:] == [callback, trainer.checkpoint_callback]
    assert (tmp_path / "logs/lightning_logs/version_0").is_dir()


def test_its_asynchronous_checkpoints_are_refused_too():
    with pytest.raises(errors.ConfigError, match="AsyncCheckpointIO"):
        fit(2, plugins=[pl.plugins.AsyncCheckpointIO()])


def test_it_needs_no_package_called_lightning():
    script = """
import sys
sys.modules["lightning"] = None
import pytorch_lightning as pl
from pytorch_lightning.demos import BoringModel
from functrain import policies
from functrain.integrations.lightning import PolicyCallback
callback = PolicyCallback(policies.stop_after(steps=3), "run", trackers=[])
pl.Trainer(callbacks=[callback], max_epochs=1, enable_progress_bar=False).fit(BoringModel())
print(callback.state.step)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["3"], done.stderr
