"""Runs a test's function in real processes, joined by gloo on the loopback interface."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Each process is forked from a server that has imported torch already, which saves seconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest"])


class Processes:
    """`function(*args)` running on `world_size` ranks. One rank has no process group."""

    def __init__(self, function, world_size, *args, distributed=None):
        self._folder = tempfile.TemporaryDirectory()
        shared = world_size, world_size > 1 if distributed is None else distributed
        self.members = [
            CONTEXT.Process(target=_main, args=(function, args, rank, *shared, self._folder.name))
            for rank in range(world_size)
        ]
        for member in self.members:
            member.start()

    def kill(self):
        for member in self.members:
            member.kill()
        for member in self.members:
            member.join()

    def results(self, timeout=120):
        """What each rank returned. If one raised, hung or died, this fails."""
        deadline = time.monotonic() + timeout
        for member in self.members:
            member.join(max(0, deadline - time.monotonic()))
        self.kill()
        files = [Path(self._folder.name, f"result-{rank}") for rank in range(len(self.members))]
        outcomes = [
            pickle.loads(file.read_bytes()) if file.exists() else (False, "it hung or died")
            for file in files
        ]
        failures = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
        assert not failures, "\n".join(failures)
        return [value for _, value in outcomes]


def run_ranks(function, world_size, *args, timeout=120):
    """Call a top-level `function(*args)` on each rank of a group, and return results by rank."""
    return Processes(function, world_size, *args, distributed=True).results(timeout)


def in_process(function, *args, timeout=120):
    """Call a top-level `function(*args)` in a process of its own."""
    return Processes(function, 1, *args).results(timeout)[0]


def _main(function, args, rank, world_size, distributed, folder):
    import torch

    torch.set_num_threads(1)
    if distributed:
        _join_group(rank, world_size, folder)
    try:
        outcome = True, function(*args)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, f"result-{rank}").write_bytes(pickle.dumps(outcome))


def _join_group(rank, world_size, folder):
    import torch.distributed as dist

    os.environ.update(
        GLOO_SOCKET_IFNAME=LOOPBACK,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
    )
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/rendezvous",
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=60 if world_size < 8 else 300),
    )
