"""Counts functrain's own messages in a small job, for a test and for a benchmark."""

from unittest import mock

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import functrain as ft
from functrain import policies
from functrain.distributed.channel import Channel

# The second of each kind, as the first also learns names.
MOMENTS = {"step": 3, "sync": 6, "save": 8}


def measure(folder, layout):
    """For each moment: the runner's collectives, and the bytes that this rank receives in them."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5)))
    model = fully_shard(model) if layout == "fsdp" else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    step = ft.train_step(model, lambda model, batch: model(batch).square().mean(), optimizer)
    calls, sizes, found = [], [], {}
    combine, receive = Channel.combine, Channel._receive

    def counted(*arguments):
        calls.append(None)
        return combine(*arguments)

    def weighed(*arguments):
        sizes.append(len(message := receive(*arguments)))
        return message

    policy, objects = policies.keep_latest(ft.every(steps=4)), {"model": model, "adam": optimizer}
    with ft.Runner(policy, folder, objects=objects, trackers=[], sync_every=2) as runner:
        state = runner.start()
        while state.step < max(MOMENTS.values()):
            metrics = step(torch.ones(2, 16))
            del calls[:], sizes[:]
            with mock.patch.multiple(Channel, combine=counted, _receive=weighed):
                state = runner.step(state, metrics)
            found[state.step] = len(calls), sum(sizes)
    return {moment: found[at] for moment, at in MOMENTS.items()}
