"""Wall time and extra memory of saving and loading a model of 512 MiB.

python benchmarks/saving.py [--rounds 15] [--folder DIR]
"""

import argparse
import ctypes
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

MIB, TENSORS = 512, 32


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--folder", help="a folder on the disk to measure")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    size = MIB * 2**20 // 4 // TENSORS
    model = nn.ParameterList(torch.rand(size) for _ in range(TENSORS))
    durable, pauses = contenders(model)
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        report_memory("A save", timed(root, durable["functrain, with checksums"]))
        for title, saves in (("A durable save", durable), ("The loop's pause", pauses)):
            measures = {name: timed(root, save) for name, save in saves.items()}
            compare(title, measures, args.rounds, "ms", 1e3)
        loads = loaders(model, Path(root))
        measures = {name: partial(timeit.timeit, load, number=1) for name, load in loads.items()}
        compare("A load", measures, args.rounds, "ms", 1e3)
        for name, load in loads.items():
            report_memory(name, load)


if __name__ == "__main__":
    main()
