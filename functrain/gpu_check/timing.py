"""A step's time and a save's pause, each against plain torch in the same process."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import functrain as ft
from functrain import policies
from functrain.gpu_check.jobs import CLIP, RATE, Job, loss_of
from functrain.gpu_check.trials import wait_for_commit

_ROUNDS = 7


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    """With all that it has queued on the device."""
    backend = torch.get_device_module(device)
    backend.synchronize()
    started = time.perf_counter()
    work()
    backend.synchronize()
    return time.perf_counter() - started


def time_a_step(device: torch.device, folder: Path) -> str:
    """The model is small, so this is the overhead at its worst."""
    job, steps = Job(device), 100 if device.type == "cuda" else 5
    ours, theirs, batch = job.model(0), job.model(0), job.batch(0)
    optimizer, by_hand = (torch.optim.AdamW(each.parameters()) for each in (ours, theirs))
    step = ft.train_step(ours, loss_of, optimizer, clip_norm=CLIP)

    def in_plain_torch() -> None:
        for number in range(steps):
            by_hand.param_groups[0]["lr"] = RATE(number)
            by_hand.zero_grad()
            loss_of(theirs, batch).backward()
            nn.utils.clip_grad_norm_(theirs.parameters(), CLIP)
            by_hand.step()

    def in_functrain() -> None:
        for _ in range(steps):
            runner.step(runner.state, step(batch))

    policy = ft.chain(policies.follow_schedule(RATE), policies.stop_on_nonfinite())
    objects = {"model": ours, "optimizer": optimizer}
    with ft.Runner(policy, folder, objects=objects, trackers=[]) as runner:
        runner.start()
        rounds = [
            (_seconds(device, in_functrain), _seconds(device, in_plain_torch))
            for _ in range(_ROUNDS + 1)
        ]
    own, plain = (statistics.median(each) / steps for each in zip(*rounds[1:], strict=True))
    return f"{own * 1e6:.0f} us, {own / plain:.2f} times plain torch's {plain * 1e6:.0f} us"


def time_a_save(device: torch.device, folder: Path) -> str:
    size = 2048 if device.type == "cuda" else 128
    model = nn.Sequential(*(nn.Linear(size, size, bias=False, device=device) for _ in range(16)))

    def in_plain_torch() -> None:
        with (folder / "plain.pt").open("wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    def pauses(run: Path, *, background: bool) -> list[float]:
        policy, found = policies.keep_latest(ft.every(steps=1)), []
        with ft.Runner(
            policy, run, objects={"model": model}, trackers=[], background=background
        ) as runner:
            runner.start()
            for step in (1, 2, 3):
                found.append(_seconds(device, lambda: runner.step(runner.state)))
                wait_for_commit(run, step)
                time.sleep(0.5 if device.type == "cuda" else 0)  # for the old one to be deleted
        return found

    plain = min(_seconds(device, in_plain_torch) for _ in range(3))
    waited = min(pauses(folder / "waited", background=False))
    first, *later = pauses(folder / "background", background=True)
    return (
        f"{16 * size * size * 4 >> 20} MiB: torch.save with fsync {plain * 1e3:.0f} ms. "
        f"Ours is {waited / plain:.2f} times that,\nand in the background "
        f"{min(later) / plain:.2f}, or {first / plain:.2f} the first time."
    )
