"""A small transformer, laid over the ranks in several ways, each of which equals one process."""

import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import functrain as ft
from functrain import policies

VOCABULARY, WIDTH, LENGTH, STEPS, CLIP = 11, 8, 4, 6, 0.5
LOSS = ft.Monitor("loss", mode="min")
# The sizes of the pipeline, replica, shard and tensor dimensions.
MESHES = {
    "tp+fsdp": (1, 1, 2, 2),
    "pp+fsdp": (2, 1, 2, 1),
    "hsdp": (1, 2, 2, 1),
    "ddp-like+tp": (1, 2, 1, 2),
    "pp+tp": (2, 1, 1, 2),
    "fsdp": (1, 1, 4, 1),
    "pp+tp+fsdp": (2, 1, 2, 2),
    "hsdp+tp": (1, 2, 2, 2),
    "pp+hsdp": (2, 2, 2, 1),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)  # uneven in four

    def forward(self, x):
        normed = self.norm(x)
        heads = (f(normed).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).tanh())


class Transformer(nn.Module):
    def __init__(self, stage=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({"0": Block(), "1": Block()})
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.double()
        if stage is not None:
            del self.blocks[str(1 - stage)]
            setattr(self, ("head", "embed")[stage], None)

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for block in self.blocks.values():
            x = block(x)
        return x if self.head is None else self.head(x).clone()


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batches(count=16):
    generator = torch.Generator().manual_seed(1)
    rows = torch.randint(VOCABULARY, (2 * count, LENGTH + 1), generator=generator)
    return [(each[:, :-1], each[:, 1:]) for each in rows.split(2)]


def lay_out(layout, seed=0):
    """The model, and its mesh unless `layout` is None."""
    from torch.distributed.tensor import parallel

    if layout is None:
        return Transformer(seed=seed), None
    names = "pp", "replica", "shard", "tp"
    mesh = init_device_mesh("cpu", MESHES[layout], mesh_dim_names=names)
    model = Transformer(mesh["pp"].get_local_rank() if mesh["pp"].size() > 1 else None, seed)
    plan = dict.fromkeys(["q", "k", "v", "up"], parallel.ColwiseParallel())
    plan |= dict.fromkeys(["out", "down"], parallel.RowwiseParallel())
    data = mesh["replica", "shard"] if mesh["replica"].size() > 1 else mesh["shard"]
    for block in model.blocks.values():
        if mesh["tp"].size() > 1:
            parallel.parallelize_module(block, mesh["tp"], plan)
        if data.size() > 1:
            fully_shard(block, mesh=data)
    if data.size() > 1:
        fully_shard(model, mesh=data)
    return model, mesh


def pipeline_step(model, optimizer, mesh):
    """A step and an evaluation, as a user of torch.distributed.pipelining writes them."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    number = mesh["pp"].get_local_rank()
    stage = PipelineStage(model, number, 2, torch.device("cpu"), group=mesh["pp"].get_group())
    schedule = ScheduleGPipe(stage, 2, loss_fn=cross_entropy)

    def step(group):
        group = group if isinstance(group, ft.MicroBatches) else [group]
        inputs, targets = map(torch.cat, zip(*group, strict=True))
        losses = []
        optimizer.zero_grad()
        schedule.step(target=targets, losses=losses) if number else schedule.step(inputs)
        gradients = [each.grad for each in model.parameters()]
        square = sum(whole(each).square().sum() for each in gradients)
        dist.all_reduce(square, group=mesh["pp"].get_group())
        for gradient in gradients:
            gradient.mul_(min(1.0, CLIP / (square.item() ** 0.5 + 1e-6)))
        optimizer.step()
        metrics = {"tokens": ft.Count(inputs.numel()), "grad_norm": square.sqrt()}
        return metrics | ({"loss": torch.stack(losses).mean()} if number else {})

    return step


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def weights(model):
    return {key: whole(each).clone() for key, each in model.state_dict().items()}


def train(folder, layout, until=STEPS, killed_at=None, seed=0, **options):
    """Each step takes four batches. It returns the weights, the logs and the final state."""
    model, mesh = lay_out(layout, seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, foreach=False)
    average = ft.WeightAverage(model, decay=0.5)
    data = mesh and mesh["replica", "shard"]
    feed = ft.Feed(batches(), accumulate=4 // (data.size() if data else 1), group=data)
    logs = {}

    def loss_fn(model, batch):
        return cross_entropy(model(batch[0]), batch[1]), {"tokens": ft.Count(batch[0].numel())}

    def watch(state, event):
        if isinstance(event, ft.Measured):
            logs[event.step] = dict(event.metrics)
        if state.step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return state, ()

    if mesh and mesh["pp"].size() > 1:
        step = pipeline_step(model, optimizer, mesh)
    else:
        step = ft.train_step(model, loss_fn, optimizer, clip_norm=CLIP)
    policy = ft.chain(
        policies.average_weights(ft.every(steps=1)),
        policies.keep_latest(ft.every(steps=2)),
        policies.stop_after(steps=until),
        watch,
    )
    objects = {"model": model, "optimizer": optimizer, "average": average}
    with ft.Runner(
        policy, folder, objects=objects, trackers=[], accept="seed", **options
    ) as runner:
        state = ft.fit(runner, feed, step)
    with average.applied():
        averaged = {f"average.{key}": each for key, each in weights(model).items()}
    return weights(model) | averaged, logs, state
