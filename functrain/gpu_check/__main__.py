"""Runs the checks and prints their report."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch

from functrain.gpu_check.checks import CHECKS
from functrain.gpu_check.harness import Result, is_sound, report, run_all


def main(arguments: list[str] | None = None) -> int:
    """The exit status: 0 if nothing failed, 1 if something did, and 2 if there is no GPU."""
    parser = argparse.ArgumentParser(
        prog="python -m functrain.gpu_check",
        description="Try functrain on the first visible CUDA GPU, in under 8 minutes.",
    )
    parser.add_argument("words", nargs="*", help="run only the checks whose name has one of these")
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU instead")
    options = parser.parse_args(arguments)
    words = [word.lower() for word in options.words] or [""]
    machine, *others = CHECKS
    chosen = [check for check in others if any(word in check.name.lower() for word in words)]
    if not chosen:
        parser.error(f"no such check. They are: {'; '.join(check.name for check in others)}")
    if not options.cpu and not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} in {sys.executable} sees no CUDA GPU, so nothing was "
            "checked. Use a Python whose torch does, or pass --cpu for a rehearsal."
        )
    descriptor, name = tempfile.mkstemp(prefix="functrain-gpu-check-", suffix=".log")
    os.close(descriptor)
    log, device = Path(name), "cpu" if options.cpu else "cuda"
    results: list[Result] = []
    for result in run_all([machine, *chosen], device, log):
        print(f"{result.status:8} {result.name}", file=sys.stderr, flush=True)
        results.append(result)
    print(f"\n{report(results, device)}")
    if is_sound(results):
        log.unlink()
        return 0
    print(f"The whole tracebacks are in {log}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that there is still a report
    sys.exit(main())
