"""Runs checks in a process that can be replaced, so that a crash or a hang costs only one."""

import faulthandler
import multiprocessing.connection
import os
import platform
import signal
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from functrain.version import __version__

PASSED, FAILED, NOT_RUN, CUT_OFF = "passed", "FAILED", "not run", "CUT OFF"

_TOTAL_SECONDS = 450.0
_START_SECONDS = 90.0  # to import torch from a slow file system
_ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # without which deterministic mode refuses a matmul
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if platform.system() == "Darwin" else "lo",
}


class Check(NamedTuple):
    """`function(device, folder)` raises if something is wrong, and may return a note.

    Args:
        needs_gpu: On the CPU it still runs, but shows nothing, and so counts as not run.
        deterministic: Whether to ask torch for deterministic kernels.
    """

    name: str
    function: Callable[[torch.device, Path], str | None]
    needs_gpu: bool = False
    deterministic: bool = True
    seconds: float = 60.0


class Result(NamedTuple):
    name: str
    status: str
    note: str = ""
    seconds: float = 0.0


def run_all(checks: Sequence[Check], device: str, log: Path) -> Iterator[Result]:
    """A result for each check. All that the checks print goes to `log`."""
    deadline, worker = time.monotonic() + _TOTAL_SECONDS, None
    with tempfile.TemporaryDirectory(
        prefix="functrain-gpu-check-", ignore_cleanup_errors=True
    ) as root:
        try:
            for number, check in enumerate(checks):
                if time.monotonic() >= deadline:
                    yield Result(check.name, CUT_OFF, "no time was left for it")
                    continue
                worker = worker or _Worker(device, log)
                try:
                    result = worker.run(check, Path(root, str(number)), deadline)
                except KeyboardInterrupt:
                    result, deadline = Result(check.name, CUT_OFF, "interrupted"), 0.0
                if not is_sound([result]):  # A CUDA error spoils the process that had it.
                    worker.end()
                    worker = None
                yield result
        finally:
            if worker is not None:
                worker.end()


def is_sound(results: Sequence[Result]) -> bool:
    return all(result.status in (PASSED, NOT_RUN) for result in results)


def report(results: Sequence[Result], device: str) -> str:
    """Fenced, so that it can be pasted into Markdown."""
    lines = [
        f"functrain {__version__}, torch {torch.__version__}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}"
    ]
    for name, status, note, seconds in results:
        lines.append(f"{status:8}{seconds:4.0f} s  {name}")
        lines += [f"{'':18}{line}" for line in note.splitlines()]
    counts = Counter(result.status for result in results)
    where = "On the CPU, which shows nothing about a GPU" if device == "cpu" else "On the GPU"
    lines.append(f"{where}: {', '.join(f'{count} {status}' for status, count in counts.items())}.")
    return "\n".join(["```text", *lines, "```"])


class _Worker:
    def __init__(self, device: str, log: Path) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, device, log))
        self._process.start()
        theirs.close()
        self._is_ready = self._is_idle = False

    def run(self, check: Check, folder: Path, deadline: float) -> Result:
        started, self._is_idle = time.monotonic(), False
        try:
            if not self._is_ready:
                self._is_ready = self._receive(min(_START_SECONDS, deadline - started))
                started = time.monotonic()
            self._pipe.send((check, folder))
            status, note = self._receive(min(check.seconds, deadline - started))
            self._is_idle = True
        except TimeoutError:
            if self._is_ready and self._process.pid is not None:
                os.kill(self._process.pid, signal.SIGQUIT)  # for its stacks
                time.sleep(0.5)
            status, note = FAILED, "it did not end in time. The log has its stacks."
            if time.monotonic() >= deadline:
                status, note = CUT_OFF, "the time for all checks ran out"
        except (EOFError, OSError):
            self._process.join(5)
            status, note = FAILED, f"its process died with the status {self._process.exitcode}"
        return Result(check.name, status, note, time.monotonic() - started)

    def _receive(self, seconds: float) -> Any:
        if not self._pipe.poll(max(seconds, 0)):
            raise TimeoutError
        return self._pipe.recv()

    def end(self) -> None:
        """With its loaders' and compilers' processes, which are in its group."""
        self._pipe.close()
        if self._is_idle:  # It then leaves by itself, and tidies up.
            multiprocessing.connection.wait([self._process.sentinel], 5)
        if self._process.pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(5)


def _serve(pipe: Any, kind: str, log: Path) -> None:
    os.setsid()
    os.environ.update(_ENVIRONMENT)  # before CUDA starts
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT)
    pipe.send(True)
    device = torch.device("cpu") if kind == "cpu" else torch.device(kind, 0)
    with suppress(EOFError):
        while True:
            check, folder = pipe.recv()
            print(f"\n== {check.name}", flush=True)
            pipe.send(_attempt(check, device, folder))


def _attempt(check: Check, device: torch.device, folder: Path) -> tuple[str, str]:
    try:
        folder.mkdir()
        torch.use_deterministic_algorithms(check.deterministic)
        note = check.function(device, folder)
        if device.type == "cuda":
            torch.cuda.synchronize()  # A kernel's error must not be laid on the next check.
    except Exception as error:
        traceback.print_exc()
        return FAILED, _brief(error)
    if check.needs_gpu and device.type == "cpu":
        return NOT_RUN, "needs a GPU. Only its logic was rehearsed."
    return PASSED, note or ""


def _brief(error: Exception) -> str:
    """The message, and where it came from: the last frames of ours, and the very last."""
    *outer, last = traceback.extract_tb(error.__traceback__)
    package = Path(__file__).parent.parent
    ours = [frame for frame in outer[1:] if Path(frame.filename).is_relative_to(package)]
    places = [f"{'/'.join(Path(f.filename).parts[-2:])}:{f.lineno}" for f in [*ours[-3:], last]]
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message:.300}\nat {' > '.join(places)}"
