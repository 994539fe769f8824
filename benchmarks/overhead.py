"""CPU time per step, over a hand-written loop that does the same, and `Feed` over its DataLoader.

    python benchmarks/overhead.py [--rounds 300] [--no-peers]

The job is a 64-64-10 MLP, batch 32, AdamW, on one thread. Every contender sets a cosine rate and
checks the loss each step, and logs the mean loss and the rate to TensorBoard every 50 steps.
Where gradients are clipped, the limit is so low that every step's are.
"""

import argparse
import io
import logging
import math
import tempfile
import time
import warnings
from functools import partial
from queue import SimpleQueue
from threading import Thread

import torch
from ratios import compare
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import functrain as ft
from functrain import policies, schedules
from functrain.trackers import ProgressBar, TensorBoard

BLOCK, BLOCKS, LOG_EVERY, PEAK, CLIP = 100, 21, 50, 1e-3, 0.01
STEPS = BLOCK * BLOCKS + 1


class Job:
    """A loop on a thread of its own, which runs only when asked, for one block of steps.

    A machine's speed drifts within a second, so contenders must take turns faster than that. The
    clock is read inside the loss, so that no contender's start-up or ending counts.
    """

    def __init__(self, loop):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=PEAK)
        self.batches = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(STEPS)]
        self._calls, self._turn, self._times, self._start = 0, SimpleQueue(), SimpleQueue(), 0.0
        Thread(target=self._run, args=(loop,), daemon=True).start()
        self._times.get()

    def _run(self, loop):
        try:
            with tempfile.TemporaryDirectory() as folder:
                loop(self, folder)
        finally:
            self._times.put(None)

    def time_a_block(self):
        self._turn.put(True)
        return self._times.get()

    def loss(self, model, batch):
        if self._calls % BLOCK == 0:
            self._times.put((time.process_time() - self._start) / BLOCK)
            self._turn.get()
            self._start = time.process_time()
        self._calls += 1
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.loss(self.model, batch)
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def clipped_step(self, batch):
        self.optimizer.zero_grad()
        loss = self.loss(self.model, batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        return {"loss": loss, "grad_norm": norm}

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


def by_hand_clipping(job, folder):
    with SummaryWriter(folder) as writer:
        total_loss = total_norm = 0.0
        for step, batch in enumerate(job.batches):
            rate = PEAK * (1 + math.cos(math.pi * step / STEPS)) / 2
            for group in job.optimizer.param_groups:
                group["lr"] = rate
            metrics = job.clipped_step(batch)
            loss, norm = metrics["loss"].item(), metrics["grad_norm"].item()
            if not math.isfinite(loss + norm):
                break
            total_loss, total_norm = total_loss + loss, total_norm + norm
            if (step + 1) % LOG_EVERY == 0:
                writer.add_scalar("loss", total_loss / LOG_EVERY, step + 1)
                writer.add_scalar("grad_norm", total_norm / LOG_EVERY, step + 1)
                writer.add_scalar("lr", rate, step + 1)
                total_loss = total_norm = 0.0


def runner_for(job, folder, **options):
    policy = ft.chain(
        policies.follow_schedule(schedules.cosine(start=PEAK, end=0, steps=STEPS)),
        policies.stop_on_nonfinite(),
        policies.stop_after(steps=STEPS),
        policies.log_metrics(ft.every(steps=LOG_EVERY)),
    )
    objects = {"model": job.model, "optimizer": job.optimizer}
    trackers = [TensorBoard(), ProgressBar(stream=io.StringIO())]
    return ft.Runner(policy, folder, objects=objects, trackers=trackers, **options)


def with_runner(job, folder, **options):
    with runner_for(job, folder, **options) as runner:
        state = runner.start()
        for batch in job.batches:
            state = runner.step(state, job.step(batch))
            if state.stopped:
                break
        runner.finish(state)


def with_fit(job, folder):
    with runner_for(job, folder) as runner:
        step = ft.train_step(job.model, job.loss, job.optimizer, clip_norm=CLIP)
        ft.fit(runner, ft.Feed(job.batches), step)


def with_ignite(job, folder, clips=False):
    from ignite.engine import Engine, Events
    from ignite.handlers import CosineAnnealingScheduler, TensorboardLogger, TerminateOnNan

    step = job.clipped_step if clips else job.step
    engine = Engine(lambda engine, batch: {name: each.item() for name, each in step(batch).items()})
    rate = CosineAnnealingScheduler(job.optimizer, "lr", PEAK, 0, STEPS)
    engine.add_event_handler(Events.ITERATION_STARTED, rate)
    engine.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    with TensorboardLogger(log_dir=folder) as logger:
        due = Events.ITERATION_COMPLETED(every=LOG_EVERY)
        logger.attach_output_handler(engine, due, "train", output_transform=dict)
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
    def blocks():
        while True:
            job = Job(loop)
            job.time_a_block()  # warming up
            while seconds := job.time_a_block():
                yield seconds

    return blocks().__next__


class OwnDataset(TensorDataset):
    """As cheap, but `Feed` cannot know that it draws no random numbers, and seeds each batch."""


def feed_contenders(kind, shape, workers):
    dataset = kind(torch.randn(32 * 200, *shape), torch.randint(10, (32 * 200,)))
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
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    loops = {
        "hand-written loop": by_hand,
        "Runner around the same step": with_runner,
        "Runner with sync_every=50": partial(with_runner, sync_every=50),
    }
    clipping = {"hand-written loop": by_hand_clipping, "fit, Feed and train_step": with_fit}
    if not args.no_peers:
        loops |= {"Ignite": with_ignite, "Accelerate": with_accelerate, "Lightning": with_lightning}
        clipping["Ignite"] = partial(with_ignite, clips=True)
    for title, contenders in (("CPU time a step", loops), ("The same, with clipping", clipping)):
        compare(title, {name: per_step(each) for name, each in contenders.items()}, args.rounds)
    for title, *job in (
        ("CPU time a batch: TensorDataset, rows of 64", TensorDataset, (64,), 0),
        ("CPU time a batch: own dataset, rows of 64", OwnDataset, (64,), 0),
        ("CPU time a batch: own dataset, 3x32x32 images", OwnDataset, (3, 32, 32), 0),
        ("Wall time a batch: own dataset, rows of 64, one worker", OwnDataset, (64,), 1),
    ):
        compare(title, feed_contenders(*job), args.rounds // (10 if job[-1] else 3))


if __name__ == "__main__":
    main()
