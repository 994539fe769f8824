"""CPU time per step, over a hand-written loop that does the same, and `Feed` over its DataLoader.

    python benchmarks/overhead.py [--rounds 40] [--no-peers]

The job is a 64-64-10 MLP, batch 32, AdamW, on one thread. Every contender sets a cosine rate and
checks the loss each step, and logs the mean loss and the rate to TensorBoard every 50 steps.
"""

import argparse
import io
import itertools
import logging
import math
import tempfile
import time
import warnings

import torch
from ratios import compare
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import functrain as ft
from functrain import policies, schedules
from functrain.trackers import ProgressBar, TensorBoard

WARM_UP, TIMED, LOG_EVERY, PEAK = 50, 500, 50, 1e-3
STEPS = WARM_UP + TIMED + 1


class Job:
    """The clock is read inside the loss, so that no contender's start-up or ending counts."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=PEAK)
        self.batches = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(STEPS)]
        self.calls, self.readings = itertools.count(), []

    def loss(self, model, batch):
        if next(self.calls) % TIMED == WARM_UP:
            self.readings.append(time.process_time())
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.loss(self.model, batch)
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def scheduler(self):
        return torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS)


def by_hand(job, folder):
    with SummaryWriter(folder) as writer:
        total = 0.0
        for step, batch in enumerate(job.batches):
            rate = PEAK * (1 + math.cos(math.pi * step / STEPS)) / 2
            for group in job.optimizer.param_groups:
                group["lr"] = rate
            loss = job.step(batch)["loss"].item()
            if not math.isfinite(loss):
                break
            total += loss
            if (step + 1) % LOG_EVERY == 0:
                writer.add_scalar("loss", total / LOG_EVERY, step + 1)
                writer.add_scalar("lr", rate, step + 1)
                total = 0.0


def runner_for(job, folder):
    policy = ft.chain(
        policies.follow_schedule(schedules.cosine(start=PEAK, end=0, steps=STEPS)),
        policies.stop_on_nonfinite(),
        policies.stop_after(steps=STEPS),
        policies.log_metrics(ft.every(steps=LOG_EVERY)),
    )
    objects = {"model": job.model, "optimizer": job.optimizer}
    trackers = [TensorBoard(), ProgressBar(stream=io.StringIO())]
    return ft.Runner(policy, folder, objects=objects, trackers=trackers)


def with_runner(job, folder):
    with runner_for(job, folder) as runner:
        state = runner.start()
        for batch in job.batches:
            state = runner.step(state, job.step(batch))
            if state.stopped:
                break
        runner.finish(state)


def with_fit(job, folder):
    with runner_for(job, folder) as runner:
        ft.fit(runner, ft.Feed(job.batches), ft.train_step(job.model, job.loss, job.optimizer))


def with_ignite(job, folder):
    from ignite.engine import Engine, Events
    from ignite.handlers import CosineAnnealingScheduler, TensorboardLogger, TerminateOnNan

    engine = Engine(lambda engine, batch: job.step(batch)["loss"].item())
    rate = CosineAnnealingScheduler(job.optimizer, "lr", PEAK, 0, STEPS)
    engine.add_event_handler(Events.ITERATION_STARTED, rate)
    engine.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    with TensorboardLogger(log_dir=folder) as logger:
        due = Events.ITERATION_COMPLETED(every=LOG_EVERY)
        logger.attach_output_handler(engine, due, "train", output_transform=lambda x: {"loss": x})
        logger.attach_opt_params_handler(engine, due, job.optimizer)
        engine.run(job.batches)


def with_accelerate(job, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=folder)
    accelerator.init_trackers("run")
    model, optimizer, scheduler = accelerator.prepare(job.model, job.optimizer, job.scheduler())
    for step, batch in enumerate(job.batches, start=1):
        optimizer.zero_grad()
        accelerator.backward(loss := job.loss(model, batch))
        optimizer.step()
        scheduler.step()
        if not math.isfinite(value := loss.item()):
            break
        if step % LOG_EVERY == 0:
            accelerator.log({"loss": value, "lr": scheduler.get_last_lr()[0]}, step)
    accelerator.end_training()


def with_lightning(job, folder):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            loss = job.loss(self.model, batch)
            self.trainer.should_stop = not math.isfinite(loss.item())
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return [job.optimizer], [{"scheduler": job.scheduler(), "interval": "step"}]

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = Module()
    module.model = job.model
    pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=pl.loggers.TensorBoardLogger(folder),
        log_every_n_steps=LOG_EVERY,
        callbacks=[pl.callbacks.LearningRateMonitor("step")],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, DataLoader(range(STEPS), batch_size=None, collate_fn=job.batches.__getitem__))


def per_step(loop):
    def measure():
        with tempfile.TemporaryDirectory() as folder:
            loop(job := Job(), folder)
        start, end = job.readings
        return (end - start) / TIMED

    return measure


def feed_contenders(workers):
    dataset = TensorDataset(torch.randn(32 * 500, 64), torch.randint(10, (32 * 500,)))
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=workers)
    states = [ft.TrainState(batch=batch) for batch in range(len(loader) + 1)]
    clock = time.perf_counter if workers else time.process_time

    def timed(epoch):
        def measure():
            start = clock()
            for _ in epoch():
                pass
            return (clock() - start) / len(loader)

        return measure

    return {
        "DataLoader": timed(lambda: loader),
        "Feed": timed(lambda: map(ft.Feed(loader).at, states)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    loops = {
        "hand-written loop": by_hand,
        "Runner around the same step": with_runner,
        "fit, Feed and train_step (adds grad_norm)": with_fit,
    }
    if not args.no_peers:
        loops |= {"Ignite": with_ignite, "Accelerate": with_accelerate, "Lightning": with_lightning}
    compare("CPU time a step", {name: per_step(each) for name, each in loops.items()}, args.rounds)
    compare("CPU time a batch of 32 rows, no workers", feed_contenders(0), args.rounds)
    compare("Wall time a batch of 32 rows, one worker", feed_contenders(1), args.rounds // 2)


if __name__ == "__main__":
    main()
