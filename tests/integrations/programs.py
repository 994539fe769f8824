"""An ordinary program in each host, with dropout and shuffling, whose every part can be edited.

An epoch has 4 batches of 2 samples, and each batch is an update.
"""

import re
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from torch import nn
from torch.utils.data import DataLoader

import functrain as ft
from functrain import policies
from functrain.integrations import Embedding
from functrain.integrations import accelerate as ft_accelerate
from functrain.integrations import ignite as ft_ignite
from functrain.integrations import lightning as ft_lightning
from functrain.integrations import transformers as ft_transformers
from tests.integrations.hosts import CrashError, Job, lightning_trainer

PAGE = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
SAMPLES = [{"x": torch.tensor(n)} for n in range(8)]


def class_on_page(name, **namespace):
    source = re.search(rf"^class {name}\b.*?(?=^\S)", PAGE, re.S | re.M)[0]
    exec(source, scope := {"Embedding": Embedding, **namespace})
    return scope[name]


class LoadsFirst(class_on_page("FabricPolicy")):
    def before_loading(self, saved, objects):
        pass


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.body, self.dropout, self.head = nn.Embedding(64, 4), nn.Dropout(), nn.Linear(4, 1)
        self.program = program

    def forward(self, x, return_loss=True):
        program = self.program
        if self.training:
            if program.embedding.state.step == program.crash_after:
                raise CrashError("the machine went away")
            program.seen.append(x.tolist())
        return {"loss": (self.head(self.dropout(self.body(x))) - 1).square().mean()}


@dataclass
class Program:
    """One start. Steps are the run's. `seen` has its batches, and `rates` those of each update."""

    steps: int = 6
    policy: tuple = (policies.keep_latest(ft.every(steps=2)),)
    seed: int | None = 0
    kind: type = torch.optim.AdamW
    settings: dict = field(default_factory=lambda: {"lr": 0.5, "weight_decay": 0.25})
    groups: Callable = lambda model: [each for each in model.parameters() if each.requires_grad]
    scheduler: Callable | None = None
    frozen: tuple = ()
    loader: Callable = lambda: DataLoader(SAMPLES, 2, shuffle=True)
    crash_after: int | None = None
    signal_at: int | None = None
    options: dict = field(default_factory=dict)
    host_options: dict = field(default_factory=dict)
    #: Given this program and the host's own object, before it trains.
    customise: Callable = lambda program, host: None

    def build(self):
        torch.seed() if self.seed is None else transformers.set_seed(self.seed)
        self.seen, self.rates, self.model = [], [], Model(self)
        for name in self.frozen:
            self.model.get_submodule(name).requires_grad_(False)
        self.chain = ft.chain(policies.stop_after(steps=self.steps), *self.policy)
        self.options = {"trackers": [], "on_signal": "continue", **self.options}

    def build_optimizer(self):
        """With its scheduler, or None."""
        self.optimizer = self.kind(self.groups(self.model), **self.settings)
        self.optimizer.register_step_post_hook(self._after_update)
        return self.optimizer, self.scheduler and self.scheduler(self.optimizer)

    def _after_update(self, optimizer, *arguments):
        self.rates.append([float(group["lr"]) for group in optimizer.param_groups])
        if self.embedding.state.step + 1 == self.signal_at:
            signal.raise_signal(signal.SIGTERM)

    def weights(self):
        return {name: each.tolist() for name, each in self.model.state_dict().items()}

    def run(self, host, folder):
        self.build()
        HOSTS[host](self, folder)
        return self


class Module(lightning.LightningModule):
    def __init__(self, program):
        super().__init__()
        self.program, self.net = program, program.model

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        optimizer, scheduler = self.program.build_optimizer()
        if scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def in_lightning(program, folder):
    options = {"accumulate_grad_batches": 1, "max_epochs": -1, **program.host_options}
    module, validation = options.pop("module", Module)(program), options.pop("validation", None)
    callback = program.embedding = ft_lightning.PolicyCallback(
        program.chain, folder, **program.options
    )
    path = options.pop("checkpoint", None) or callback.latest_checkpoint()
    program.trainer = lightning_trainer(callback, Job(host_options=options))
    program.customise(program, program.trainer)
    with warnings.catch_warnings():
        for advice in (".*does not have many workers", ".*LeafSpec", ".*in eval mode at the start"):
            warnings.filterwarnings("ignore", advice)
        program.trainer.fit(module, program.loader(), validation, ckpt_path=path)


def in_transformers(program, folder):
    options = {
        "use_cpu": True,
        "max_steps": 100,
        "per_device_train_batch_size": 2,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "lr_scheduler_type": "constant",
        "seed": 42 if program.seed is None else program.seed,
        **program.host_options,
    }
    callback = program.embedding = ft_transformers.PolicyCallback(
        program.chain, folder, **program.options
    )
    others = options.pop("callbacks", ())
    program.trainer = transformers.Trainer(
        program.model,
        train_dataset=options.pop("data", SAMPLES),
        eval_dataset=SAMPLES[:2],
        data_collator=options.pop("collator", None),
        optimizers=program.build_optimizer() if program.kind else (None, None),
        callbacks=[callback, *others],
        args=transformers.TrainingArguments(str(folder), **options),
    )
    program.trainer.remove_callback(transformers.PrinterCallback)
    program.customise(program, program.trainer)
    program.trainer.train(resume_from_checkpoint=program.embedding.latest_checkpoint())


def update(model, optimizer, scheduler, batch):
    model.train()
    loss = model(**batch)["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if scheduler:
        scheduler.step()
    return loss.detach()


def objects_of(model, optimizer, scheduler):
    return {"model": model, "optimizer": optimizer} | (
        {"scheduler": scheduler} if scheduler else {}
    )


def in_ignite(program, folder):
    optimizer, scheduler = program.build_optimizer()
    options = dict(program.options)
    objects = objects_of(program.model, optimizer, scheduler) | options.pop("objects", {})
    handler = program.embedding = ft_ignite.PolicyHandler(
        program.chain, folder, objects=objects, **options
    )
    is_torchs = scheduler is not None and not callable(scheduler)
    engine = program.trainer = Engine(
        lambda engine, batch: update(program.model, optimizer, is_torchs and scheduler, batch)
    )
    handler.attach(engine)
    if scheduler and not is_torchs:
        engine.add_event_handler(Events.ITERATION_STARTED, scheduler)
    program.customise(program, engine)
    if path := handler.latest_checkpoint():
        Checkpoint.load_objects(handler.to_save, path)
    engine.run(program.loader(), **{"max_epochs": 100, **program.host_options})


def in_accelerate(program, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, scheduler = accelerator.prepare(program.model, *program.build_optimizer())
    # The scheduler is left out, since the accelerator saves whatever it has prepared.
    options = {"objects": objects_of(model, optimizer, None), **program.options}
    with ft_accelerate.Runner(accelerator, program.chain, folder, **options) as program.embedding:

        def step(batch):
            return {"loss": update(model, optimizer, scheduler, batch)}

        ft.fit(program.embedding, ft.Feed(program.loader(), seed=0), step)


def in_fabric(program, folder):
    host = program.host_options.get("host") or class_on_page("FabricPolicy")
    callback = program.embedding = host(program.chain, folder, **program.options)
    fabric = lightning.Fabric(accelerator="cpu", callbacks=[callback])
    optimizer, scheduler = program.build_optimizer()
    model, optimizer = fabric.setup(program.model, optimizer)
    feed = ft.Feed(program.loader(), seed=0)
    fabric.call("on_train_start", fabric, objects_of(model, optimizer, scheduler), None)
    with callback.closing_on_error():
        while not callback.should_stop:
            if (batch := feed.at(callback.state)) is None:
                fabric.call("on_train_epoch_end")
            else:
                loss = update(model, optimizer, scheduler, batch)
                fabric.call("on_train_batch_end", loss, True, False)
    fabric.call("on_train_end")


HOSTS = {
    "lightning": in_lightning,
    "transformers": in_transformers,
    "ignite": in_ignite,
    "accelerate": in_accelerate,
    "fabric": in_fabric,
}


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
