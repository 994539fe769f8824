"""Import time, and what must stay flat as a run grows.

python benchmarks/scaling.py [--steps 1000000]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from ratios import compare
from torch.utils.data import DataLoader, Dataset

import functrain as ft
from functrain import history, policies, schedules
from functrain.testing import simulate
from functrain.trackers import TensorBoard

IMPORTS = {
    "torch": "torch",
    "functrain, schedules and policies": "functrain, functrain.schedules, functrain.policies",
    "Ignite": "ignite.engine",
    "Lightning": "lightning.pytorch",
}


def import_time(modules):
    code = f"import time; t = time.perf_counter(); import {modules}; print(time.perf_counter() - t)"
    return lambda: float(subprocess.check_output([sys.executable, "-c", code]))


def runner_in(folder):
    """A whole chain and no model, so that any growth of ours has nothing to hide behind."""
    loss, model = ft.Monitor("loss", mode="min"), torch.nn.Linear(1, 1)
    policy = ft.chain(
        policies.follow_schedule(schedules.cosine(start=1, end=0, steps=10**7)),
        policies.evaluate(ft.every(steps=10_000)),
        policies.keep_top_k(loss, k=3),
        policies.keep_latest(ft.every(steps=10_000), n=2),
        policies.early_stop(loss, patience=10**6),
        policies.stop_on_nonfinite(),
        policies.stop_after(steps=10**7),
        policies.restore_best(loss),
        policies.log_metrics(ft.every(steps=50)),
    )
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    return ft.Runner(
        policy, folder, objects=objects, evaluate=lambda: {"loss": 1}, trackers=[TensorBoard()]
    )


def grow(root, steps):
    print(
        f"\n{'step':>9}{'µs a step':>12}{'process MiB':>14}{'state bytes':>14}{'journal MiB':>14}"
    )
    with runner_in(root / "long") as runner:
        state = runner.start()
        for tenth in range(1, 11):
            start = time.process_time()
            for _ in range(steps // 10):
                state = runner.step(state, {"loss": 1 / (1 + state.step)})
            micros = (time.process_time() - start) / (steps // 10) * 1e6
            memory = psutil.Process().memory_info().rss / 2**20
            journal = (root / "long/journal.jsonl").stat().st_size / 2**20
            size = len(ft.to_json(state))
            print(f"{state.step:>9}{micros:>12.1f}{memory:>14.1f}{size:>14}{journal:>14.1f}")
            if tenth == 1:
                shutil.copytree(root / "long", root / "short")
        # The table drifts with the machine. Taking turns with a young run does not.
        with runner_in(shutil.copytree(root / "short", root / "young")) as young:
            ages = {steps // 10: step_time(young, young.start()), steps: step_time(runner, state)}
            compare("CPU time a step", {f"after {age:,} steps": ages[age] for age in ages}, 99)


def step_time(runner, state):
    def measure():
        nonlocal state
        start = time.process_time()
        for _ in range(500):
            state = runner.step(state, {"loss": 1 / (1 + state.step)})
        return (time.process_time() - start) / 500

    return measure


def resume_time(folder):
    def measure():
        start = time.perf_counter()
        with runner_in(folder) as runner:
            runner.start()
            return time.perf_counter() - start

    return measure


def resume_with_kept(folder, kept):
    def runner():
        policy, objects = policies.keep_milestones(ft.every(steps=1)), {"model": model}
        return ft.Runner(policy, folder, objects=objects, trackers=[])

    def measure():
        start = time.perf_counter()
        with runner() as resumed:
            resumed.start()
            return time.perf_counter() - start

    model = torch.nn.Linear(1, 1)
    with runner() as first:
        state = first.start()
        for _ in range(kept):
            state = first.step(state)
    return measure


class Counting(Dataset):
    loaded = 0

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        self.loaded += 1
        return index


def resume_late():
    feed = ft.Feed(DataLoader(dataset := Counting(), 32, shuffle=True))
    start = time.perf_counter()
    feed.at(ft.TrainState(batch=feed.steps_per_epoch - 1))
    seconds = time.perf_counter() - start
    print(
        f"\nThe last batch of 32 in a million: {dataset.loaded} samples loaded, in {seconds:.2f} s"
    )


def staged(count):
    """Stages of five steps, no two alike, each of which ranks by the loss."""
    loss = ft.Monitor("loss", mode="min")
    parts = {
        f"stage {number}": ft.chain(
            policies.follow_schedule(schedules.constant(value=1 / number)),
            policies.early_stop(loss, patience=number + 1),
            policies.stop_after(steps=5),
        )
        for number in range(1, count + 1)
    }
    return ft.chain(policies.stages(parts), policies.evaluate(ft.every(steps=5)))


def cpu_time(work, *arguments):
    def measure():
        start = time.process_time()
        work(*arguments)
        return time.process_time() - start

    return measure


def many_stages(root):
    def simulate_them(count):
        simulate(staged(count), range(0, -count, -1), steps_per_epoch=10**6)

    def run_them(count):
        scores = iter(range(0, -count, -1))
        options = {"evaluate": lambda: {"loss": next(scores)}, "trackers": []}
        shutil.rmtree(root / f"stages-{count}", ignore_errors=True)
        with ft.Runner(staged(count), root / f"stages-{count}", **options) as runner:
            state = runner.start()
            while not state.stopped:
                state = runner.step(state, {"loss": 1.0})
            runner.finish(state)

    def replay_them(count):
        history.replay(staged(count), root / f"stages-{count}")

    works = {"Simulating": simulate_them, "Running": run_them, "Replaying": replay_them}
    for title, work in works.items():
        compare(title, {f"{n} stages": cpu_time(work, n) for n in (30, 300)}, 5, "ms", 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    compare("Importing", {name: import_time(each) for name, each in IMPORTS.items()}, 7, "ms", 1e3)
    resume_late()
    with tempfile.TemporaryDirectory() as folder:
        grow(root := Path(folder), steps)
        resumes = {f"after {steps // 10:,} steps": "short", f"after {steps:,} steps": "long"}
        measures = {title: resume_time(root / name) for title, name in resumes.items()}
        compare("Resuming", measures, 21, "ms", 1e3)
        kept = {f"with {n:,} checkpoints": resume_with_kept(root / str(n), n) for n in (200, 2000)}
        compare("Resuming", kept, 21, "ms", 1e3)
        many_stages(root)


if __name__ == "__main__":
    main()
