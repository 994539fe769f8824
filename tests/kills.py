"""Kills a save-heavy run at random instants, and checks that it ends as an unbroken one does.

    python -m tests.kills    # 200 kills of one process and 30 of two ranks

Half the runs save in the background. Every step saves, and only one latest checkpoint is kept.
"""

import argparse
import os
import random
import signal
import tempfile
import time
import warnings
from pathlib import Path

import functrain as ft
from tests import job
from tests.ranks import CONTEXT, Processes

JOB = {"steps": 60, "save_every": 1}


def _train(folder, background, starting, scratch):
    warnings.filterwarnings("ignore", ".*starts at step 0")
    warnings.filterwarnings("error", ".*(set-aside|no longer has|could not)")
    job.run(scratch, steps=2)  # first-use imports take a while, and kills there test nothing
    starting.set()
    return job.run(folder, background=background, **JOB)


def _saved_step(folder):
    published = list(folder.glob("checkpoints/step-*/manifest.json"))
    return ft.read_state(folder).step if published else 0


def kill_and_resume(root, *, kills, ranks, background, seed=0):
    """Returns the number of runs that it took. Raises if one was lost or differs."""
    chance, killed, runs = random.Random(seed), 0, 0

    def launch(folder):
        starting = CONTEXT.Event()
        processes = Processes(
            _train, ranks, folder, background, starting, tempfile.mkdtemp(dir=root)
        )
        assert starting.wait(120), processes.results(timeout=0)
        return processes

    processes, started = launch(root / "unbroken"), time.monotonic()
    unbroken = processes.results()
    duration = time.monotonic() - started
    while killed < kills:
        runs += 1
        folder, reached = root / f"run-{runs}", 0
        while True:
            processes = launch(folder)
            victim = chance.choice(processes.members)
            victim.join(chance.uniform(0, duration / 4) if killed < kills else 120)
            if not victim.is_alive():
                assert processes.results() == unbroken, f"{folder} differs from the unbroken run"
                break
            os.kill(victim.pid, signal.SIGKILL)
            time.sleep(
                chance.uniform(0, 0.05) * (ranks - 1)
            )  # the other rank lives a little longer
            processes.kill()
            killed += victim.exitcode == -signal.SIGKILL
            assert _saved_step(folder) >= reached, f"{folder} lost step {reached}"
            reached = _saved_step(folder)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--single", type=int, default=200, help="kills of one process")
    parser.add_argument("--double", type=int, default=30, help="kills of two ranks")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for ranks, kills in ((1, args.single), (2, args.double)):
        for background in (False, True):
            options = {"kills": kills // 2, "ranks": ranks, "background": background}
            with tempfile.TemporaryDirectory() as root:
                runs = kill_and_resume(Path(root), seed=args.seed, **options)
            print(f"{options}: {runs} runs, none lost or different", flush=True)


if __name__ == "__main__":
    main()
