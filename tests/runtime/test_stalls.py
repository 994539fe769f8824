"""Real processes that hang, or only seem to. They mostly sleep, so they all run at once."""

import asyncio
import ctypes
import faulthandler
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import functrain as ft
from functrain import policies
from functrain.errors import ConfigError, RunFolderError
from functrain.runtime import watchdog
from functrain.serialization import safetensors
from tests import job
from tests.ranks import Processes, run_ranks
from tests.toy import Toy, steps_on_disk

STALL = 3.0
LONG = STALL + 1.5
EACH = ft.every(steps=1)


def slowly(items, seconds=LONG):
    for item in (items := list(items)):
        time.sleep(seconds / len(items))
        yield item


def write_slowly(seconds):
    blocks = safetensors.blocks

    def slow_blocks(tensors):
        if "weight" not in tensors:
            return blocks(tensors)
        return slowly([*map(bytes, blocks(tensors)), *[b""] * int(4 * seconds)], seconds)

    safetensors.blocks = slow_blocks


def hold_the_gil(root):
    lock, mutex = ctypes.PyDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
    lock(mutex)  # a second try then waits for good, where a signal would end a sleep
    Toy(root, stall_seconds=STALL).run(1, after_step=lambda state: lock(mutex))


def hang_beside_a_background_save(root):
    write_slowly(600)
    toy = Toy(root, policies.keep_latest(EACH), stall_seconds=STALL, background=True)
    toy.run(1, after_step=lambda state: time.sleep(600))


def stop_rank_one(root):
    def after_step(runner, state):
        if state.step == 7:
            (root / "stopped").write_text(str(time.time()))
            if dist.get_rank() == 1:
                signal.raise_signal(signal.SIGSTOP)

    job.run(root.parent / "unbroken")  # first, as imports on a busy machine could be a stall
    job.run(root, after_step=after_step, stall_seconds=STALL)


def get_sigterm_twice_in_a_collective(root):
    def send():
        for _ in range(2):
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGTERM)

    def after_step(state):
        threading.Thread(target=send).start()
        dist.barrier() if dist.get_rank() else threading.Event().wait()

    watchdog._ECHO_SECONDS, watchdog._GRACE_SECONDS = 0.1, 1.0
    Toy(root).run(1, after_step=after_step)


def get_sigterm_twice_at_once(root):
    def after_step(state):
        if state.step == 1 and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            time.sleep(1)

    # The save takes longer than the grace, and rank 1 only waits for it.
    watchdog._ECHO_GRACE_SECONDS, watchdog._GRACE_SECONDS = 4.0, 0.1
    write_slowly(8)
    toy = Toy(root, policies.keep_latest(ft.every(steps=99)), sync_every=1, on_signal="continue")
    return toy.run(9, after_step=after_step).step


def wait_for_rank_zero(root):
    def evaluate():
        for _ in slowly(range(20)) if dist.get_rank() == 0 else ():
            ft.interruption_point(alone=True)
        return {"score": 1}

    def export(folder, state):
        for size in slowly(range(20)):
            (folder / "file").write_bytes(bytes(size))

    write_slowly(LONG)
    chain = policies.evaluate(EACH), policies.keep_latest(EACH)
    options = {"evaluate": evaluate, "export": export, "background": True, "io_ranks": 1}
    toy = Toy(root, *chain, stall_seconds=STALL, **options)
    with toy.runner as runner:
        return runner.step(runner.start()).evaluations


class SlowStream:
    def __init__(self, seconds):
        self.seconds = seconds

    def __iter__(self):
        return slowly(torch.arange(21.0).split(1), self.seconds)


def skip_evaluate_and_linger(root):
    def evaluate():
        return ft.mean_metrics(nn.Identity(), SlowStream(LONG), lambda model, x: {"score": x})

    for steps, seconds, chain in ((20, 0, ()), (21, LONG, [policies.evaluate(EACH)])):
        chain = policies.stop_after(steps=steps), policies.keep_latest(ft.every(steps=20)), *chain
        with Toy(root, *chain, evaluate=evaluate, stall_seconds=STALL).runner as runner:
            state = ft.fit(runner, ft.Feed(SlowStream(seconds)), lambda batch: {"loss": 1.0})
    with Toy(root).runner, pytest.raises(RunFolderError):
        Toy(root, stall_seconds=STALL).run(1)
    time.sleep(STALL + watchdog._BACKSTOP_MARGIN_SECONDS + 2)
    return state.step, state.evaluations


def be_suspended(root):
    def after_step(state):
        if (helper := os.fork()) == 0:
            os.kill(os.getppid(), signal.SIGSTOP)
            time.sleep(STALL + watchdog._BACKSTOP_MARGIN_SECONDS + 2)
            os.kill(os.getppid(), signal.SIGCONT)
            os._exit(0)
        os.waitpid(helper, 0)
        time.sleep(1)

    return Toy(root, stall_seconds=STALL).run(1, after_step=after_step).step


def signal_forked_workers(root):
    def after_step(state):
        def signal_itself(batch):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.raise_signal(signal.SIGTERM)

        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        list(DataLoader(range(3), collate_fn=signal_itself, **options))
        time.sleep(2)

    watchdog._ECHO_GRACE_SECONDS = watchdog._GRACE_SECONDS = watchdog._ECHO_SECONDS = 0
    return Toy(root).run(1, after_step=after_step).step


def logged(case, root):
    rank = dist.get_rank() if dist.is_initialized() else 0
    root.mkdir(exist_ok=True)
    os.dup2(os.open(root / f"log-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    Toy(root / "warm-up", policies.keep_latest(EACH)).run(1)
    return case(root)


ALONE = hold_the_gil, hang_beside_a_background_save, skip_evaluate_and_linger, be_suspended
IN_PAIRS = stop_rank_one, wait_for_rank_zero, get_sigterm_twice_at_once
SIZES = dict.fromkeys([*ALONE, signal_forked_workers], 1)
SIZES |= dict.fromkeys([*IN_PAIRS, get_sigterm_twice_in_a_collective], 2)


class Cases:
    def __init__(self, root):
        self.root = root
        self.all = {c: Processes(logged, n, c, root / c.__name__) for c, n in SIZES.items()}

    def results(self, case):
        return self.all[case].results()

    def ending(self, case, rank=0):
        """The rank's exit status, and its log."""
        (member := self.all[case].members[rank]).join(50)  # the group's timeout is 60
        return member.exitcode, Path(self.root, case.__name__, f"log-{rank}").read_text()


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    yield (cases := Cases(tmp_path_factory.mktemp("stalls")))
    for processes in cases.all.values():
        processes.kill()


def restart_and_compare(root):
    return job.run(root / "stop_rank_one", stall_seconds=60), job.run(root / "unbroken-too")


def test_a_rank_whose_peer_is_stopped_exits_with_its_stacks_and_a_restart_is_exact(cases):
    status, log = cases.ending(stop_rank_one)
    folder = cases.root / "stop_rank_one"
    assert (status, "rank 0 has made no progress for stall_seconds=3" in log) == (124, True)
    assert "in stop_rank_one" in log
    assert STALL < (folder / "log-0").stat().st_mtime - float((folder / "stopped").read_text()) < 20
    cases.all[stop_rank_one].kill()
    assert ft.read_state(folder).step < 7
    for restarted, unbroken in run_ranks(restart_and_compare, 2, cases.root):
        assert restarted == unbroken


def test_a_call_that_holds_the_gil_is_a_stall_too(cases):
    status, log = cases.ending(hold_the_gil)
    assert (status, "the run has made no progress" in log) == (-signal.SIGKILL, True)
    assert "in hold_the_gil" in log


def test_a_background_save_does_not_hide_a_stuck_loop(cases):
    status, log = cases.ending(hang_beside_a_background_save)
    assert (status, "in hang_beside_a_background_save" in log, "in slowly" in log) == (124, 1, 1)


def test_waiting_for_another_ranks_evaluation_export_or_save_is_no_stall(cases):
    assert cases.results(wait_for_rank_zero) == [1, 1]
    assert steps_on_disk(cases.root / "wait_for_rank_zero") == [1]


def test_skipping_on_resume_and_evaluating_are_progress_and_nothing_watches_after_a_run(cases):
    assert cases.results(skip_evaluate_and_linger) == [(21, 1)]


def test_time_spent_suspended_is_no_stall(cases):
    assert cases.results(be_suspended) == [1]


def test_a_hung_job_does_not_outlive_a_second_sigterm(cases):
    for rank in range(2):
        status, log = cases.ending(get_sigterm_twice_in_a_collective, rank)
        assert (status, f"rank {rank} had a second SIGTERM" in log) == (143, True)
    assert "in barrier" in log


def test_a_healthy_job_saves_after_two_sigterms_at_once(cases):
    assert cases.results(get_sigterm_twice_at_once) == [2, 2]
    assert job.kept(cases.root / "get_sigterm_twice_at_once") == ["step-00000002-interrupted"]


def test_signals_to_forked_workers_are_not_the_runs(cases):
    assert cases.results(signal_forked_workers) == [1]


def test_asyncio_still_hears_signals_and_faulthandlers_timer_still_runs(tmp_path):
    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, heard.set)
        with Toy(tmp_path, stall_seconds=600).runner:
            signal.raise_signal(signal.SIGUSR2)
            await asyncio.wait_for(heard.wait(), 30)
            await asyncio.sleep(0.5)
        heard.clear()
        signal.raise_signal(signal.SIGUSR2)
        await asyncio.wait_for(heard.wait(), 30)

    with (tmp_path / "timer").open("w") as file:
        faulthandler.dump_traceback_later(0.3, file=file)
        asyncio.run(main())
        faulthandler.cancel_dump_traceback_later()
    assert "Timeout" in (tmp_path / "timer").read_text()


@pytest.mark.parametrize("seconds", [0, -1, "10m", float("nan"), True])
def test_stall_seconds_must_be_a_positive_number(tmp_path, seconds):
    with pytest.raises(ConfigError, match="stall_seconds"):
        Toy(tmp_path, stall_seconds=seconds)
