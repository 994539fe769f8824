"""The checks, in the order in which they run."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from functrain.distributed.ranks import Ranks
from functrain.gpu_check import timing, trials
from functrain.gpu_check.harness import Check
from functrain.gpu_check.jobs import Job, Step, require
from functrain.tensors.digests import replica_digest
from functrain.training import accumulation

_COMPILING_SECONDS = 150.0
_WARM_UP_STEPS = 3


def machine(device: torch.device, folder: Path) -> str:
    require(torch.ones(2, device=device).sum().item() == 2, "the device cannot add")
    if device.type != "cuda":
        return "the CPU" if device.type == "cpu" else str(device)
    found = torch.cuda.get_device_properties(device)
    platform = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{found.name}, {found.total_memory / 2**30:.0f} GiB, {platform}"


def resume(device: torch.device, folder: Path, **options: Any) -> None:
    trials.resumes_exactly(Job(device, **options), folder)


def resume_and_compare(device: torch.device, folder: Path, **options: Any) -> None:
    resume(device, folder, **options)
    trials.matches_plain_torch(Job(device, **options), folder)


def rollback(device: torch.device, folder: Path) -> None:
    trials.rolls_back(Job(device, optimizer="fused"), folder)


def background(device: torch.device, folder: Path) -> None:
    # Wide, so that a copy which nothing waited for may still be under way.
    job = Job(device, width=2048 if device.type == "cuda" else 64)
    trials.saves_each_step_in_the_background(job, folder)


def killed(device: torch.device, folder: Path) -> None:
    trials.resumes_exactly(Job(device, workers=1), folder, trials.kill)


def recurrent(device: torch.device, folder: Path) -> None:
    job = Job(device, recurrent=True, noisy=True)
    trials.resumes_exactly(job, folder)
    trials.ignores_trackers(job, folder)


def own_state(device: torch.device, folder: Path) -> None:
    job = Job(device, normalized=True, optimizer="fused")
    trials.resumes_exactly(job, folder)
    trials.rolls_back(job, folder)
    trials.survives_find_lr(job, folder)


def no_waiting(device: torch.device, folder: Path, *forms: Mapping[str, Any]) -> None:
    for number, options in enumerate(forms):
        trials.never_waits(Job(device, **options), folder / str(number))


def steps_do_not_wait(device: torch.device, folder: Path) -> None:
    def count(batch: Any) -> Any:
        return batch[1].isfinite().sum()

    no_waiting(
        device,
        folder,
        {},
        {"precision": "bf16", "optimizer": "fused", "accumulate": 2, "count": count},
        {"optimizer": "capturable", "accumulate": 2},
        {"recurrent": True, "noisy": True},
    )


def pure_steps_do_not_wait(device: torch.device, folder: Path) -> None:
    no_waiting(device, folder, {"pure": {}, "accumulate": 2}, {"pure": {"stacked": True}})


def _compiler(device: torch.device, mode: str) -> Callable[[Any], Any]:
    """On the CPU it only traces, as generating code would take most of the time."""
    if device.type != "cuda":
        return partial(torch.compile, backend="aot_eager", dynamic=False)
    return partial(torch.compile, mode=mode, dynamic=False)


def compiled(device: torch.device, folder: Path) -> None:
    torch.compiler.reset()
    job = Job(device, optimizer="fused", wrap=_compiler(device, "default"))
    trials.resumes_exactly(job, folder)
    trials.never_waits(job, folder / "waits")


def compiled_pure(device: torch.device, folder: Path) -> None:
    job = Job(device, pure={"compile": device.type == "cuda"})
    trials.resumes_exactly(job, folder)
    trials.never_waits(job, folder / "waits")


@contextmanager
def _replaying(device: torch.device) -> Iterator[None]:
    """torch goes on without CUDA graphs where it cannot use them, which would prove nothing."""
    graph, replay, replays = torch.cuda.CUDAGraph, torch.cuda.CUDAGraph.replay, 0

    def counted(self: Any) -> None:
        nonlocal replays
        replays += 1
        replay(self)

    with mock.patch.object(graph, "replay", counted):
        yield
    require(replays or device.type != "cuda", "torch did not replay any CUDA graph")


def cuda_graphs(device: torch.device, folder: Path) -> None:
    torch.compiler.reset()
    job = Job(device, accumulate=3, wrap=_compiler(device, "reduce-overhead"))
    with _replaying(device):
        trials.resumes_exactly(job, folder)
    torch.compiler.reset()
    with _replaying(device):
        trials.rolls_back(job, folder)


def _captured(step: Step, example: list[torch.Tensor]) -> Step:
    """The whole step, optimizer and all, as one graph that reads its batch from `example`."""
    metrics: dict[str, Any] = {}

    def run() -> None:
        metrics.update(step(example))

    replay = run
    if example[0].is_cuda:
        # torch asks for the warm-up to be on a side stream.
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_STEPS):
                run()
        torch.cuda.current_stream().wait_stream(side)
        gc.collect()  # Freeing an earlier graph would spoil the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()
        replay = graph.replay
    else:
        for _ in range(_WARM_UP_STEPS):
            run()

    def replayed(batch: Any) -> dict[str, Any]:
        for place, tensor in zip(example, batch, strict=True):
            place.copy_(tensor)
        replay()
        return {name: value.clone() for name, value in metrics.items()}

    return replayed


def captured_step(device: torch.device, folder: Path) -> None:
    job = Job(device, optimizer="capturable", capture=_captured)
    trials.resumes_exactly(job, folder)
    trials.rolls_back(job, folder, warm_up=[0] * _WARM_UP_STEPS)


def _join_group(device: torch.device, folder: Path) -> None:
    """Of this process alone. It stays, so the checks that need it come last."""
    if dist.is_initialized():
        return
    backend = "gloo"
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
        # Offloaded gradients are on the CPU.
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, f"file://{folder / 'store'}", rank=0, world_size=1)


def nccl(device: torch.device, folder: Path) -> None:
    _join_group(device, folder)
    ones = torch.ones(2, device=device)
    dist.all_reduce(ones)
    require(ones.tolist() == [1, 1], f"the sum of ones over one rank is {ones.tolist()}")
    resume_and_compare(device, folder, accumulate=2, wrap=nn.parallel.DistributedDataParallel)


def side_groups(device: torch.device, folder: Path) -> None:
    """A run on one rank does without all this, so the parts are called directly."""
    _join_group(device, folder)
    group = dist.new_group(backend=dist.get_default_backend_for_device(device))
    ranks = Ranks(group)
    require(ranks.gather("a") == ["a"], "a message beside the GPU's group got lost")
    require(ranks.for_thread().sum([2]) == [2], "a message of the saving thread's got lost")
    require(ranks.all_arrive("check", 10), "the group's store does not count the ranks")
    three = torch.full((), 3.0, device=device)
    _, shares, total = accumulation.shares([three, 1.0], group, device)
    sums = accumulation.sum_over_ranks({"a": three, "b": 0.5}, ["tokens"], group, device)
    found = [float(each) for each in (*shares, total, *sums.values())]
    require(found == [0.75, 0.25, 4, 3, 0.5], f"the shares and sums over one rank are {found}")
    # As replicas are compared before a save: with every word in a row, and some left over.
    replica = torch.arange(10_000.0, device=device)
    marks = [replica_digest(each) for each in (replica, replica.clone(), replica.flip(0))]
    require(marks[0] == marks[1] != marks[2], f"replicas are not told apart: {marks}")


def fsdp(device: torch.device, folder: Path, *, offload: bool) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    _join_group(device, folder)
    mesh = init_device_mesh(device.type, (1,))
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()

    def shard(model: Any) -> Any:
        for module in (model[4], model):
            fully_shard(module, mesh=mesh, offload_policy=policy)
        return model

    resume_and_compare(device, folder, accumulate=2, wrap=shard)
    resume(device, folder / "bf16", precision="bf16", wrap=shard)


_on_gpu = partial(Check, needs_gpu=True)
_as_usual = partial(_on_gpu, deterministic=False)
_compiling = partial(_on_gpu, seconds=_COMPILING_SECONDS)

CHECKS = [
    Check("the device", machine),
    Check(
        "exact resume, fp32, and plain torch's result", partial(resume_and_compare, accumulate=2)
    ),
    Check("exact resume, bf16", partial(resume, precision="bf16")),
    Check("exact resume, fp16", partial(resume, precision="fp16", accumulate=2)),
    Check("exact resume, fused AdamW", partial(resume, optimizer="fused", precision="fp16")),
    Check("exact resume, Muon with AdamW", partial(resume, optimizer="pair")),
    Check("rollback", rollback),
    Check("background saves", background),
    Check("exact resume after SIGKILL, with loader workers", killed, seconds=120.0),
    Check("LSTM with dropout: resume, trackers", recurrent),
    Check("an object's own state: resume, rollback, find_lr", own_state),
    Check("pure step", partial(resume_and_compare, pure={}, accumulate=2)),
    Check("pure step, bf16", partial(resume, pure={}, precision="bf16")),
    Check("pure step, stacked", partial(resume, pure={"stacked": True})),
    _as_usual("no waiting inside a sync window", steps_do_not_wait),
    _as_usual("no waiting inside a sync window, pure steps", pure_steps_do_not_wait),
    _as_usual("time of a step", timing.time_a_step),
    _as_usual("pause of a save", timing.time_a_save, seconds=90.0),
    _on_gpu("CUDA graph of the whole step: resume, rollback", captured_step),
    _compiling("compiled model: resume, no waiting", compiled),
    _compiling("CUDA graphs with accumulation: resume, rollback", cuda_graphs),
    _compiling("compiled pure step: resume, no waiting", compiled_pure),
    _on_gpu("NCCL with one rank, DDP", nccl),
    _on_gpu("NCCL with one rank, side groups and sums", side_groups),
    _on_gpu("FSDP2 with one rank", partial(fsdp, offload=False)),
    _on_gpu("FSDP2 with CPU offload", partial(fsdp, offload=True)),
]
