"""One scripted job, as a user of each host would write it.

An epoch has 5 batches on each rank and an update takes 2, so it has 3 updates, the last of one
batch. The model counts its updates in a buffer: scores are looked up by that count, and it shows
which weights a checkpoint or a restore holds.
"""

import itertools
import os
import signal
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import functrain as ft
from functrain.integrations import accelerate as ft_accelerate
from functrain.integrations import ignite as ft_ignite
from functrain.integrations import lightning as ft_lightning
from functrain.integrations import transformers as ft_transformers
from functrain.trackers import Tracker

BATCHES, ACCUMULATE = 5, 2
PRIORITIES = itertools.count(100)
SCORE = ft.Monitor("eval_score", mode="max")


def long_unless(is_usual, *values):
    """A case that `make test` leaves to `make long`, unless it is one of the usual ones."""
    return pytest.param(*values, marks=[] if is_usual else [pytest.mark.long])


class CrashError(Exception):
    pass


class Recorder(Tracker):
    def __init__(self):
        self.logs = []

    def log(self, values, step):
        self.logs.append((step, values))

    def curve(self, name):
        return [(step, values[name]) for step, values in self.logs if name in values]


@dataclass
class Job:
    """What happens to one start of the script, and what it saw. Numbers count its own updates."""

    scores: dict = field(default_factory=dict)
    epochs: int = 20
    signal_at: int | None = None
    crash_after: int | None = None
    nan_loss_at: int | None = None
    nan_gradient_at: int | None = None
    resume: bool | str = True
    counts: dict = field(default_factory=dict)  # of each batch
    scaler: torch.amp.GradScaler | None = None
    options: dict = field(default_factory=dict)
    host_options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.rates, self.evaluated, self.recorder = [], [], Recorder()
        self.model = Net(self)
        defaults = {"trackers": [self.recorder], "on_signal": "continue"}
        self.options = defaults | self.options

    def score(self):
        """On two ranks each sees another score, and their mean is the scripted one."""
        updates = int(self.model.updates)
        self.evaluated.append(updates)
        spread = (rank() - 0.5) / 8 if world_size() > 1 else 0
        return self.scores.get(updates, 0.0) + spread

    def optimizer(self):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0, momentum=0.5)
        optimizer.register_step_post_hook(self._after_update)
        return optimizer

    def _after_update(self, optimizer, args, kwargs):
        self.rates.append(optimizer.param_groups[0]["lr"])
        self.model.updates += 1
        if len(self.rates) == self.nan_gradient_at:
            self.model.weight.data.fill_(torch.nan)
        if len(self.rates) == self.signal_at and rank() == world_size() - 1:
            signal.raise_signal(signal.SIGTERM)

    def module(self, job):
        return Module(job)

    def checkpoint(self, embedding):
        if isinstance(self.resume, str):
            return self.resume
        return embedding.latest_checkpoint() if self.resume else None


class Net(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self.job = job

    def forward(self, x, labels=None):
        """The loss is the number of this update, and its gradient is 1."""
        job = self.job
        if self.training and len(job.rates) == job.crash_after:
            raise CrashError("the machine went away")
        is_nan = len(job.rates) + 1 == job.nan_loss_at and rank() == world_size() - 1
        number = torch.nan if is_nan else float(self.updates) + 1
        return {"loss": self.weight - self.weight.detach() + number, "logits": x}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def join_as_a_launcher_would():
    """Accelerate asks for this address, though the ranks are connected already."""
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    # With several ranks on the CPU, older Trainers load to a device that torch does not know.
    torch.serialization.register_package(
        next(PRIORITIES),
        lambda storage: None,
        lambda storage, device: storage if device == "cpu:0" else None,
    )


def samples(batches=BATCHES):
    return [{"x": torch.ones(()), "labels": torch.ones(())}] * (batches * world_size())


def custom_loop(policy, folder, job):
    optimizer = job.optimizer()
    feed = ft.Feed(DataLoader(samples()), seed=0, accumulate=ACCUMULATE)

    def step(group):
        optimizer.zero_grad()
        loss = sum(job.model(**batch)["loss"] for batch in group) / len(group)
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    options = dict(job.options)
    objects = {"model": job.model, "optimizer": optimizer, **options.pop("objects", {})}
    with ft.Runner(
        policy, folder, objects=objects, evaluate=lambda: {SCORE.name: job.score()}, **options
    ) as runner:
        return ft.fit(runner, feed, step)


class Module(lightning.LightningModule):
    def __init__(self, job=None):
        super().__init__()
        self.job = job or Job()
        self.net = self.job.model

    def training_step(self, batch):
        loss = self.net(**batch)["loss"]
        return {"loss": loss, **self.job.counts} if self.job.counts else loss

    def validation_step(self, batch):
        score = 100.0 if self.trainer.sanity_checking else self.job.score()
        self.log(SCORE.name, score, batch_size=1)

    def configure_optimizers(self):
        return self.job.optimizer()


def lightning_trainer(callback, job):
    options = {
        "accelerator": "cpu",
        "max_epochs": job.epochs,
        "accumulate_grad_batches": ACCUMULATE,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        **job.host_options,
    }
    if job.scaler:
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", job.scaler)]
    if world_size() > 1:
        strategy = DDPStrategy(cluster_environment=LightningEnvironment())
        options = {"devices": world_size(), "strategy": strategy} | options
    return lightning.Trainer(callbacks=[callback, *options.pop("callbacks", ())], **options)


def in_lightning(policy, folder, job, module=None):
    job.embedding = callback = ft_lightning.PolicyCallback(policy, folder, **job.options)
    job.trainer, module = lightning_trainer(callback, job), module or job.module
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        job.trainer.fit(
            module(job),
            DataLoader(samples()),
            DataLoader(samples(1)),
            ckpt_path=job.checkpoint(callback),
        )
    return callback.state


def give_scaler(accelerator, job):
    """Accelerate makes one only for a GPU."""
    if job.scaler:
        accelerator.scaler = job.scaler


def transformers_trainer(callback, folder, job):
    options = {
        "output_dir": str(folder),
        "use_cpu": True,
        "num_train_epochs": job.epochs,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": ACCUMULATE,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **job.host_options,
    }
    callbacks = [callback, *options.pop("callbacks", ())]
    trainer = transformers.Trainer(
        job.model,
        transformers.TrainingArguments(**options),
        train_dataset=samples(),
        eval_dataset=samples(1),
        compute_metrics=lambda predictions: {"score": job.score(), "per_class": [1, 2]},
        optimizers=(None if "ACCELERATE_USE_FSDP" in os.environ else job.optimizer(), None),
        callbacks=callbacks,
    )
    give_scaler(trainer.accelerator, job)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def in_transformers(policy, folder, job):
    options = job.options | ({"counts": lambda inputs: job.counts} if job.counts else {})
    job.embedding = callback = ft_transformers.PolicyCallback(policy, folder, **options)
    job.trainer = transformers_trainer(callback, folder, job)
    job.trainer.train(resume_from_checkpoint=job.checkpoint(callback))
    return callback.state


def in_ignite(policy, folder, job):
    optimizer, scaler = job.optimizer(), job.scaler or torch.amp.GradScaler("cpu", enabled=False)

    def update(engine, batch):
        job.model.train()
        loss = job.model(**batch)["loss"]
        scaler.scale(loss).backward()
        position = (engine.state.iteration - 1) % BATCHES + 1
        if position % ACCUMULATE == 0 or position == BATCHES:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return {"loss": loss.item(), **job.counts} if job.counts else loss.item()

    evaluator = Engine(lambda engine, batch: None)

    @evaluator.on(Events.COMPLETED)
    def score(engine):
        engine.state.metrics = {SCORE.name: job.score(), "confusion": torch.eye(2)}

    options = dict(job.options)
    job.trainer = Engine(update)
    job.trainer.state.scaler = scaler
    job.embedding = handler = ft_ignite.PolicyHandler(
        policy,
        folder,
        objects={"model": job.model, "optimizer": optimizer, **options.pop("objects", {})},
        **{"evaluate": lambda: evaluator.run([0]).metrics} | options,
    )
    handler.attach(job.trainer)
    if path := job.checkpoint(handler):
        Checkpoint.load_objects(handler.to_save, path)
    job.trainer.run(DataLoader(samples()[:BATCHES]), max_epochs=job.epochs)
    return handler.state


def in_accelerate(policy, folder, job):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATE)
    give_scaler(accelerator, job)
    model, optimizer, loader = accelerator.prepare(
        job.model, job.optimizer(), DataLoader(samples())
    )
    options = dict(job.options)
    with ft_accelerate.Runner(
        accelerator,
        policy,
        folder,
        objects={"model": model, "optimizer": optimizer, **options.pop("objects", {})},
        **{"evaluate": lambda: {SCORE.name: job.score()}} | options,
    ) as runner:
        job.embedding = runner
        if isinstance(job.resume, str):
            accelerator.load_state(job.resume)
        state = runner.start()
        while not state.stopped and state.epoch < job.epochs:
            done = state.batch * ACCUMULATE
            for batch in accelerator.skip_first_batches(loader, done) if done < BATCHES else ():
                with accelerator.accumulate(model):
                    loss = model(**batch)["loss"]
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                state = runner.step(state, {"loss": loss, **job.counts})
                if state.stopped:
                    break
            else:
                state = runner.dispatch(state, ft.EpochEnded())
        return runner.finish(state)


HOSTS = {
    "lightning": in_lightning,
    "transformers": in_transformers,
    "ignite": in_ignite,
    "accelerate": in_accelerate,
}
LOOPS = {"custom": custom_loop, **HOSTS}
# The file that each host loads, inside a checkpoint's folder.
FILES = {"lightning": "lightning.ckpt", "transformers": "", "ignite": "ignite.pt", "accelerate": ""}


def on_disk(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").glob("*"))
