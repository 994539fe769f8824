"""Saving and loading: a model of 512 MiB, one of many small tensors, and saves in the background.

python benchmarks/saving.py [large] [small] [background] [--rounds 15] [--folder DIR]
"""

import argparse
import ctypes
import gc
import os
import re
import shutil
import tempfile
import time
import timeit
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from ratios import compare
from torch import nn

import functrain as ft
from functrain import policies

MIB = 512


def large_model(tensors):
    """In blocks of 32, as loading one long list takes torch a time that grows with its square."""
    size = MIB * 2**20 // 4 // tensors
    blocks = (nn.ParameterList(torch.rand(size) for _ in range(32)) for _ in range(tensors // 32))
    return nn.ModuleList(blocks)


def timed(root, save):
    def measure():
        folder = Path(tempfile.mkdtemp(dir=root))
        os.sync()  # so that nobody pays for an earlier contender's dirty pages
        with ExitStack() as afterwards:
            work = save(folder, afterwards)
            start = time.perf_counter()
            work()
            seconds = time.perf_counter() - start
        shutil.rmtree(folder)
        return seconds

    return measure


def contenders(model):
    def to_a_file(write, *, durable):
        def work(path):
            with path.open("wb") as file:
                write(file)
                file.flush()
                if durable:
                    os.fsync(file.fileno())

        return lambda folder, afterwards: lambda: work(folder / "file")

    def raw(file):
        for tensor in model.state_dict().values():
            file.write(tensor.numpy().data)

    def torch_save(file):
        torch.save(model.state_dict(), file)

    def ours(background):
        def prepare(folder, afterwards):
            policy = policies.keep_latest(ft.every(steps=1))
            runner = ft.Runner(
                policy, folder, objects={"model": model}, trackers=[], background=background
            )
            state = afterwards.enter_context(runner).start()
            if background:  # the buffers are allocated once, by the first save
                state = runner.step(state)
                while not list(folder.glob("checkpoints/step-*")):
                    time.sleep(0.05)
                time.sleep(0.05)
            return lambda: runner.step(state)

        return prepare

    def dcp_save(folder, afterwards):
        return lambda: dcp.save(model.state_dict(), checkpoint_id=folder, no_dist=True)

    def dcp_async_save(folder, afterwards):
        return lambda: afterwards.callback(
            dcp.async_save(model.state_dict(), checkpoint_id=folder, no_dist=True).result
        )

    durable = {
        "raw write and fsync": to_a_file(raw, durable=True),
        "functrain, with checksums": ours(background=False),
        "torch.save and fsync": to_a_file(torch_save, durable=True),
        "torch.distributed.checkpoint": dcp_save,
    }
    pauses = {
        "torch.save, without fsync": to_a_file(torch_save, durable=False),
        "functrain, background=True": ours(background=True),
        "async_save": dcp_async_save,
    }
    return durable, pauses


def loaders(model, folder):
    """Each reads from the page cache, into a model that is already in memory."""
    torch.save(model.state_dict(), folder / "model.pt")
    policy = policies.keep_latest(ft.every(steps=1))
    with ft.Runner(policy, folder, objects={"model": model}, trackers=[]) as runner:
        runner.step(runner.start())

    def torch_load(**options):
        return lambda: model.load_state_dict(torch.load(folder / "model.pt", **options))

    return {
        "torch.load and load_state_dict": torch_load(),
        "ft.load_weights, with checksums": lambda: ft.load_weights(folder, model, "latest"),
        "torch.load(mmap=True) and load_state_dict": torch_load(mmap=True),
    }


def report_memory(name, work):
    """How far `work` takes the resident memory above what it is now. It needs Linux and glibc."""

    def peak_mib():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier is used unseen
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = peak_mib()
    work()
    extra = peak_mib() - before
    print(f"{name}: {extra:.1f} MiB more at the peak, or {extra / MIB:.1%} of the model")


def large(root, rounds):
    model = large_model(32)
    durable, pauses = contenders(model)
    report_memory("A save", timed(root, durable["functrain, with checksums"]))
    for title, saves in (("A durable save", durable), ("The loop's pause", pauses)):
        measures = {name: timed(root, save) for name, save in saves.items()}
        compare(title, measures, rounds, "ms", 1e3)
    loads = loaders(model, root)
    measures = {name: partial(timeit.timeit, load, number=1) for name, load in loads.items()}
    compare("A load", measures, rounds, "ms", 1e3)
    for name, load in loads.items():
        report_memory(name, load)


def small_objects():
    """1,000 parameters in 50 blocks. Once AdamW has stepped, that is 4,000 tensors."""
    blocks = (nn.Sequential(*(nn.Linear(16, 16) for _ in range(10))) for _ in range(50))
    model = nn.Sequential(*blocks)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def cpu_seconds(work):
    gc.collect()  # so that nobody pays for an earlier contender's garbage
    start = time.process_time()
    work()
    return time.process_time() - start


def small(root, rounds):
    objects, file = small_objects(), root / "small.pt"
    objects["model"](torch.rand(16)).sum().backward()
    objects["optimizer"].step()

    def runner_for(folder, objects, period):
        policy = policies.keep_latest(ft.every(steps=period))
        return ft.Runner(policy, folder, objects=objects, trackers=[])

    def torch_save():
        torch.save({name: each.state_dict() for name, each in objects.items()}, file)

    def save(earlier_saves):
        shutil.rmtree(root / "run", ignore_errors=True)
        with runner_for(root / "run", objects, 1) as runner:
            state = runner.start()
            for _ in range(earlier_saves):
                state = runner.step(state)
            return cpu_seconds(lambda: runner.step(state))

    saves = {
        "torch.save": partial(cpu_seconds, torch_save),
        "functrain, deleting the last checkpoint": partial(save, 1),
        "functrain, with the first step's checks": partial(save, 0),
    }
    compare("A save of 1,000 parameters with AdamW, in CPU time", saves, rounds, "ms", 1e3)

    def torch_load(weights_only):
        def load(fresh):
            saved = torch.load(file, weights_only=weights_only)
            for name, each in fresh.items():
                each.load_state_dict(saved[name])

        return cpu_seconds(partial(load, small_objects()))

    def resume(steps):
        fresh, folder = small_objects(), shutil.copytree(root / "run", root / "copy")
        with ExitStack() as afterwards:
            afterwards.callback(shutil.rmtree, folder)

            def start():
                runner = afterwards.enter_context(runner_for(folder, fresh, 1000))
                state = runner.start()
                for _ in range(steps):
                    state = runner.step(state)

            return cpu_seconds(start)

    loads = {
        "torch.load(weights_only=False)": partial(torch_load, False),
        "functrain": partial(resume, 0),
        "functrain, with the first step's checks": partial(resume, 1),
        "torch.load": partial(torch_load, True),
    }
    compare("A resume of the same, in CPU time", loads, rounds, "ms", 1e3)


def lost_to(save):
    """How much longer a loop takes with `save` in it, which returns a test of whether it is done.

    The loop's step is many short operations, so it needs the GIL all the time, as on a GPU.
    """
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.rand(32, 64)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    step()
    os.sync()
    start, steps = time.perf_counter(), 0
    is_done = save()
    while not is_done():
        step()
        steps += 1
    middle = time.perf_counter()
    for _ in range(steps):
        is_done()
        step()
    return (middle - start) - (time.perf_counter() - middle)


def background(root, rounds):
    def torch_save(model):
        def save():
            torch.save(model.state_dict(), root / "model.pt")
            return lambda: True

        (root / "model.pt").unlink(missing_ok=True)
        return lost_to(save)

    def ours(model):
        shutil.rmtree(folder := root / "run", ignore_errors=True)
        policy, objects = policies.keep_latest(ft.every(steps=1)), {"model": model}
        first = folder / "checkpoints/step-00000001"
        # The loop that measures the loss trains a model of its own, which is left out on purpose.
        options = {"trackers": [], "background": True, "accept": ["unsaved"]}
        with ft.Runner(policy, folder, objects=objects, **options) as runner:
            state = runner.step(runner.start())  # which allocates the buffers
            while not first.exists():
                time.sleep(0.05)
            time.sleep(0.05)

            def save():
                runner.step(state)
                return lambda: not first.exists()  # deleting that is the last thing that it does

            return lost_to(save)

    def async_save(model):
        shutil.rmtree(folder := root / "dcp", ignore_errors=True)
        return lost_to(
            lambda: dcp.async_save(model.state_dict(), checkpoint_id=folder, no_dist=True).done
        )

    torch.set_num_threads(1)  # which leaves a core for the save
    saves = {"torch.save, without fsync": torch_save, "functrain": ours, "async_save": async_save}
    for tensors in (32, 4096):
        model = large_model(tensors)
        measures = {name: partial(save, model) for name, save in saves.items()}
        compare(f"All that a loop loses, with {tensors:,} tensors", measures, rounds, "ms", 1e3)


def main():
    parts = {each.__name__: each for each in (large, small, background)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}. By default, all")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--folder", help="a folder on the disk to measure")
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part called {min(unknown)!r}")
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    for name in args.parts or parts:
        with tempfile.TemporaryDirectory(dir=args.folder) as root:
            parts[name](Path(root), args.rounds)


if __name__ == "__main__":
    main()
