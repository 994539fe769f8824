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

ROOT = Path(__file__).parent.parent
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Each process is forked from a server that has imported torch already, which saves seconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest"])


def run_ranks(function, world_size, *args, timeout=120):
    """Call `function(*args)` on each rank, and return the results by rank.

    `function` must be at the top level of its module. If a rank raises, so does this.
    """
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(target=_rank_main, args=(function, args, rank, world_size, folder))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        for process in processes:
            process.kill()
            process.join()
        files = [Path(folder, f"result-{rank}") for rank in range(world_size)]
        outcomes = [
            pickle.loads(file.read_bytes()) if file.exists() else (False, "it hung or died")
            for file in files
        ]
    failures = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def _rank_main(function, args, rank, world_size, folder):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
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
        timeout=timedelta(seconds=60),
    )
    try:
        outcome = True, function(*args)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, f"result-{rank}").write_bytes(pickle.dumps(outcome))
