"""`functrain compare` on many long runs, beside reading their journals. Half were killed.

    python benchmarks/compare.py [--runs 200] [--steps 100000]

It also times a runner's look for commands, which it makes five times a second at most.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import functrain as ft
from functrain import policies
from functrain.journal.commands import Mailbox

LOSS = ft.Monitor("val/loss", mode="min")


def train(folder, steps):
    """Leaves a run that has finished, and one as a kill at its last step would."""
    policy = ft.chain(
        policies.evaluate(ft.every(steps=1000)), policies.early_stop(LOSS, patience=10**6)
    )

    def evaluate():
        return {"val/loss": 1 / runner.state.step}

    options = {"evaluate": evaluate, "trackers": [], "config": {"lr": 0.1, "width": 64}}
    with ft.Runner(policy, folder / "finished", **options) as runner:
        state = runner.start()
        for step in range(steps):
            state = runner.step(state, {"loss": 2 + math.sin(step)})
        shutil.copytree(folder / "finished", folder / "killed")
        runner.finish(state)


def seconds_of(*arguments):
    started = time.perf_counter()
    command = [sys.executable, "-m", "functrain", *map(str, arguments)]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        train(root, options.steps)
        for number in range(options.runs):
            folder = root / "runs" / str(number)
            shutil.copytree(root / ("finished", "killed")[number % 2], folder)
            outline = json.loads((folder / ".outline.json").read_text())
            outline["config"]["lr"] = number / 1000
            (folder / ".outline.json").write_text(json.dumps(outline))
        table = min(seconds_of("compare", root / "runs") for _ in range(3))
        pair = seconds_of("compare", root / "runs/0", root / "runs/1")
        started = time.perf_counter()
        ft.history.read(root / "finished").curve("loss")
        whole = (time.perf_counter() - started) * options.runs
        look = timeit.timeit(Mailbox(root, {}).take, number=1000) / 1000
    print(f"A table of {options.runs} runs: {table:.2f} s, {table / whole:.4f} of reading them")
    print(f"Two runs that never part: {pair:.1f} s")
    print(f"A look for commands: {look * 1e6:.0f} us, {look * 5:.4%} of a run's time")


if __name__ == "__main__":
    main()
