"""Wall time and extra memory of saving a model of 512 MiB.

python benchmarks/saving.py [--rounds 15] [--folder DIR]
"""

import argparse
import os
import resource
import shutil
import tempfile
import time
import warnings
from contextlib import ExitStack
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


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--folder", help="a folder on the disk to measure")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    size = MIB * 2**20 // 4 // TENSORS
    durable, pauses = contenders(nn.ParameterList(torch.rand(size) for _ in range(TENSORS)))
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        before = peak_mib()
        timed(root, durable["functrain, with checksums"])()
        extra = peak_mib() - before
        print(f"\nA save raises peak memory by {extra:.1f} MiB, or {extra / MIB:.1%} of the model")
        for title, saves in (("A durable save", durable), ("The loop's pause", pauses)):
            measures = {name: timed(root, save) for name, save in saves.items()}
            compare(title, measures, args.rounds, "ms", 1e3)


if __name__ == "__main__":
    main()
