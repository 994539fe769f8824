"""A small program with many things to edit, and the same training written with torch alone."""

import attrs
import torch
from torch import nn

import functrain as ft
from functrain import policies, schedules

BATCHES = list(torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(1)))
SCORE = ft.Monitor("score", mode="min")


@attrs.frozen
class Program:
    """`rate` is a schedule's peak, and `scheduler` a StepLR's gamma."""

    steps: int = 4
    seed: int = 0
    optimizer: str = "AdamW"
    lr: float = 0.05
    head_ratio: float = 1.0
    weight_decay: float = 0.1
    rate: float | None = None
    decay_from: int = 20
    scheduler: float | None = None
    frozen: bool = False
    average: bool = False
    target: float = 0.0
    period: int = 100
    k: int = 1

    def schedule(self):
        total = self.decay_from + 20
        return schedules.warmup_stable_decay(
            peak=self.rate, warmup_steps=2, decay_steps=20, total_steps=total
        )

    def build(self):
        torch.manual_seed(self.seed)
        model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Linear(4, 1))
        model[0].bias.requires_grad_(not self.frozen)
        return model, self.optimizer_for(model)

    def optimizer_for(self, model):
        head = {"params": model[2].parameters(), "lr": self.lr * self.head_ratio}
        groups = [{"params": model[0].parameters()}, head]
        return getattr(torch.optim, self.optimizer)(
            groups, lr=self.lr, weight_decay=self.weight_decay
        )

    def loss(self, model, batch):
        return (model(batch) - self.target).square().mean()

    def run(self, folder, **options):
        model, optimizer = self.build()
        objects = {"model": model, "optimizer": optimizer}
        chain = [
            policies.keep_latest(ft.every(steps=self.period)),
            policies.evaluate(ft.every(steps=2)),
            policies.keep_top_k(SCORE, k=self.k),
            policies.stop_after(steps=self.steps),
        ]
        if self.rate:
            chain.append(policies.follow_schedule(self.schedule()))
        if self.scheduler:
            objects["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 2, self.scheduler)
            chain.append(policies.step_scheduler(ft.every(steps=1)))
        if self.average:
            objects["average"] = ft.WeightAverage(model, decay=0.5)
            chain.append(policies.average_weights(ft.every(steps=1)))

        def evaluate():
            return {"score": self.loss(model.eval(), BATCHES[0]).item()}

        options = {
            "config": {"target": self.target},
            "evaluate": evaluate,
            "trackers": [],
            **options,
        }
        with ft.Runner(ft.chain(*chain), folder, objects=objects, **options) as runner:
            ft.fit(runner, ft.Feed(BATCHES), ft.train_step(model, self.loss, optimizer))
        return model


def by_hand(first, second):
    """`first` up to its last step, and from there on as `second` says."""
    model, optimizer = first.build()
    cuts = 1.0
    for step in range(max(first.steps, second.steps)):
        now = first if step < first.steps else second
        if step == first.steps:
            if second.seed != first.seed:
                second.build()  # for the stream that it leaves
            if second.optimizer != first.optimizer:
                optimizer = second.optimizer_for(model)
            model[0].bias.requires_grad_(not second.frozen)
        for group, ratio in zip(optimizer.param_groups, (1, now.head_ratio), strict=True):
            rate = now.schedule()(step) if now.rate else now.lr * cuts
            group.update(lr=rate * ratio, weight_decay=now.weight_decay)
        optimizer.zero_grad()
        now.loss(model, BATCHES[step % len(BATCHES)]).backward()
        optimizer.step()
        if now.scheduler and step % 2:
            cuts *= now.scheduler
    return model
