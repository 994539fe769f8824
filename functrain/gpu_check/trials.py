"""What is asked of a job: an exact resume, plain torch's result, a rollback, and no waiting."""

import math
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from attrs import evolve

import functrain as ft
from functrain import policies
from functrain.errors import FunctrainError
from functrain.gpu_check.jobs import STEPS, Job, Outcome, Parts, on_host, require, require_same

_CUT = 5
_TOLERANCE = 1e-3
_WINDOW = 10
_WRAPPER = re.compile(r"^(module|_orig_mod)\.")


def _saves() -> Any:
    return policies.keep_latest(ft.every(steps=_CUT))


def resumes_exactly(job: Job, folder: Path, cut: Callable[[Job, Path], None] | None = None) -> None:
    (cut or _interrupt)(job, folder / "cut")
    whole = job.train(folder / "whole", _saves())
    resumed = job.train(folder / "cut", _saves(), seed=1)  # Nothing may come from the seed.
    require(list(resumed.losses) == [*range(_CUT, STEPS)], f"it resumed with {[*resumed.losses]}")
    before, after = on_host(job.model(0).state_dict()), _plain_names(whole.objects["model"])
    require((before["0.weight"] != after["0.weight"]).any(), "no step changed the weights")
    for name, expected in whole.objects.items():
        require_same(resumed.objects[name], expected, f"the resumed {name}")
    _require_same_losses(resumed, whole, range(_CUT, STEPS), "after the resume", 0.0)


def _interrupt(job: Job, folder: Path) -> None:
    def after_step(runner: ft.Runner, parts: Parts) -> None:
        if runner.state.step == _CUT:
            runner.dispatch(runner.state, ft.Interrupted())

    # cuDNN seeds an RNN's dropout anew after each save, so both runs must have the same saves.
    saves = _saves() if job.recurrent else policies.keep_latest(ft.every(steps=3))
    job.train(folder, saves, after_step=after_step)


def kill(job: Job, folder: Path) -> None:
    """Begin the job in another process, which dies a step after a background save."""
    options = job.device, job.workers, folder
    process = multiprocessing.get_context("spawn").Process(target=_train_and_die, args=options)
    process.start()
    process.join()
    require(process.exitcode == -signal.SIGKILL, f"the job ended with {process.exitcode}")


def _train_and_die(device: torch.device, workers: int, folder: Path) -> None:
    def after_step(runner: ft.Runner, parts: Parts) -> None:
        if runner.state.step == _CUT + 1:
            wait_for_commit(folder, _CUT)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.use_deterministic_algorithms(True)
    Job(device, workers=workers).train(folder, _saves(), after_step=after_step, background=True)


def wait_for_commit(folder: Path, step: int) -> None:
    while True:
        with suppress(FunctrainError, OSError):  # there is none yet, or one is being deleted
            if ft.read_state(folder).step == step:
                return
        time.sleep(0.02)


class _Silent:
    """A tracker of which the runner cannot know that it draws nothing."""

    def log(self, values: Any, step: int) -> None:
        pass


def ignores_trackers(job: Job, folder: Path) -> None:
    logs = policies.log_metrics(ft.every(steps=1))
    alone = job.train(folder / "alone", logs, sync_every=1)
    tracked = job.train(folder / "tracked", logs, sync_every=1, trackers=[_Silent()])
    _require_same_losses(tracked, alone, range(STEPS), "with a tracker", 0.0)


def survives_find_lr(job: Job, folder: Path) -> None:
    def sweep(runner: ft.Runner, parts: Parts) -> None:
        if runner.state.step == _CUT:
            ft.find_lr(job.feed(), parts.step, parts.objects, steps=3)

    whole, swept = job.train(folder / "unswept"), job.train(folder / "swept", after_step=sweep)
    _require_same_losses(swept, whole, range(STEPS), "after find_lr", 0.0)


def matches_plain_torch(job: Job, folder: Path) -> None:
    job = evolve(job, dropout=0.0)  # A compiled model draws other masks.
    _require_like_plain_torch(job, job.train(folder / "compared"), range(STEPS))


def rolls_back(job: Job, folder: Path, warm_up: Sequence[int] = ()) -> None:
    """The sixth step is NaN, so the job must go back to the fourth, and on with the seventh."""
    job = evolve(job, dropout=0.0, spoiled=5)
    outcome = job.train(folder / "rollback", policies.recover(ft.every(steps=2)), sync_every=1)
    require(math.isnan(outcome.losses[5]), "the NaN batch did not give a NaN loss")
    _require_like_plain_torch(job, outcome, [*range(4), *range(6, STEPS)], warm_up)


def _require_like_plain_torch(
    job: Job, ours: Outcome, steps: Sequence[int], warm_up: Sequence[int] = ()
) -> None:
    theirs = job.train_in_plain_torch([*warm_up, *steps])
    weights = _plain_names(ours.objects["model"])
    require_same(weights, theirs.objects["model"], "against plain torch", _TOLERANCE)
    _require_same_losses(ours, theirs, steps, "against plain torch", _TOLERANCE)


def _plain_names(weights: dict[str, Any]) -> dict[str, Any]:
    return {_WRAPPER.sub("", key): each for key, each in weights.items()}


def _require_same_losses(
    ours: Outcome, theirs: Outcome, steps: Sequence[int], what: str, tolerance: float
) -> None:
    found, expected = ({f"loss {n + 1}": x.losses[n] for n in steps} for x in (ours, theirs))
    require_same(found, expected, what, tolerance)


def saves_each_step_in_the_background(job: Job, folder: Path) -> None:
    """Each checkpoint must have its own step's weights, though training went on over them."""
    seen = {}

    def after_step(runner: ft.Runner, parts: Parts) -> None:
        weights = parts.objects["model"].state_dict()
        seen[runner.state.step] = {key: each.clone() for key, each in weights.items()}

    saves = policies.keep_latest(ft.every(steps=2), n=STEPS)
    job.train(folder, saves, after_step=after_step, background=True)
    model = job.model(seed=1)
    for step in range(2, STEPS, 2):
        ft.load_weights(folder, model, f"step-{step:08}")
        require_same(on_host(model.state_dict()), on_host(seen[step]), f"the save of step {step}")


def never_waits(job: Job, folder: Path) -> None:
    """In the second window, since the first also builds the state. The trackers are the usual."""
    parts, feed = job.build(), job.feed()
    watchers = policies.stop_on_nonfinite(), policies.log_metrics(ft.every(steps=_WINDOW))
    policy = job.policy(*watchers, steps=2 * _WINDOW)
    with ft.Runner(policy, folder, objects=parts.objects | {"feed": feed}) as runner:
        state = runner.start()
        while not state.stopped:
            with _waiting_forbidden(job.device, _WINDOW <= state.step < 2 * _WINDOW - 1):
                state = runner.step(state, parts.step(feed.at(state)))
        require(runner.finish(state).step == 2 * _WINDOW, f"it stopped early: {state.stopped}")
    if job.device.type != "cpu":
        one = torch.ones((), device=job.device)
        with suppress(RuntimeError), _waiting_forbidden(job.device, True):
            require(not one.item(), "this torch does not report waits, so none could be found")


@contextmanager
def _waiting_forbidden(device: torch.device, is_forbidden: bool) -> Iterator[None]:
    if device.type == "cpu" or not is_forbidden:
        yield
        return
    backend = torch.get_device_module(device)
    backend.set_sync_debug_mode("error")
    try:
        yield
    finally:
        backend.set_sync_debug_mode("default")
