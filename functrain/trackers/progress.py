"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Mapping
from time import monotonic
from typing import Any, TextIO

from functrain.core import checks
from functrain.core.printing import printable
from functrain.core.state import TrainState
from functrain.trackers.protocol import RunInfo, Tracker


def is_in_a_notebook() -> bool:
    """Libraries import ipykernel in plain scripts too, so its kernel has to be running."""
    kernels = sys.modules.get("ipykernel.kernelapp")
    return kernels is not None and bool(kernels.IPKernelApp.initialized())


class ProgressBar(Tracker):
    """Shows step, counts, rate, loss, best score and time left, and at the end why it stopped.

    Args:
        stream: The open text file to write to. The default is stderr.
        line_seconds: If that is not a terminal, it prints a plain line this often.
    """

    def __init__(self, *, stream: TextIO | None = None, line_seconds: float = 10.0) -> None:
        self._stream = stream
        self._line_seconds = checks.number("line_seconds", line_seconds, minimum=0)
        self._bar: Any = None
        self._rooms: dict[int, int] = {}
        self._metrics: Mapping[str, float] = {}

    def start(self, run: RunInfo) -> None:
        self._out = self._stream or sys.stderr
        self._limits, self._first = run.limits, run.state
        self._started = monotonic()
        self._next_line = self._started
        verb = f"Resuming from {run.resumed_from} in" if run.resumed_from else "Starting a run in"
        self._print(f"{verb} {run.folder}")
        if self._out.isatty() or (self._stream is None and is_in_a_notebook()):
            from tqdm import tqdm

            self._bar = tqdm(file=self._out, total=1.0, bar_format="{desc}", dynamic_ncols=True)

    def log(self, values: Mapping[str, Any], step: int) -> None:
        if "recover" in values:  # a rollback should not pass unseen
            self._print(str(values["recover"]))

    def progress(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        self._metrics = metrics
        if self._bar is not None:
            self._draw(state)
        elif (now := monotonic()) >= self._next_line:
            self._next_line = now + self._line_seconds
            self._print("  ".join(self._parts(state)))

    def close(self, state: TrainState, summary: str) -> None:
        if self._bar is not None:
            self._draw(state)
            self._bar.close()
            self._bar = None
        self._print(summary)

    def _draw(self, state: TrainState) -> None:
        position, *details = map(printable, self._parts(state))
        done = self._fraction_done(state)
        width = self._bar.format_dict["ncols"] or 80
        # The numbers matter more than the picture, which shrinks and then goes to make room.
        # It does not grow back, or it would jitter. Two columns stay free for a typed ^C.
        spare = width - len("  ".join([position, *details])) - 5
        room = self._rooms[width] = min(self._rooms.get(width, 30), spare)
        picture = "" if done is None or room < 5 else f" |{{bar:{room}}}|"
        self._bar.n = done or 0.0
        self._bar.bar_format = f"{position}{picture}  {{desc}}"
        self._bar.set_description_str("  ".join(details))

    def _parts(self, state: TrainState) -> list[str]:
        total = f"/{self._limits['steps']}" if "steps" in self._limits else ""
        parts = [f"step {state.step}{total}", *(f"stage {name}" for name in state.stages[-1:])]
        if "epochs" in self._limits:
            parts.append(f"epoch {state.epoch}/{self._limits['epochs']}")
        spent = monotonic() - self._started
        parts += self._counts(state, spent)
        if "lr" in self._metrics:
            parts.append(f"lr {self._metrics['lr']:.1e}")
        if names := [name for name in ("loss", *self._metrics) if name in self._metrics]:
            parts += [f"{names[0]} {self._metrics[names[0]]:.3g}"] if names[0] != "lr" else []
        parts += [f"best {name} {score.value:.4g}" for name, score in sorted(state.best.items())]
        return [*parts, self._time(state, spent)]

    def _counts(self, state: TrainState, spent: float) -> list[str]:
        """Those that have a limit, or else the first, each with its pace since the start."""
        parts = []
        for name in [unit for unit in state.counts if unit in self._limits] or [*state.counts][:1]:
            total = f"/{_short(self._limits[name])}" if name in self._limits else ""
            done = state.counts[name] - self._first.counts.get(name, 0)
            pace = f" ({_short(done / spent)}/s)" if done > 0 and spent > 0 else ""
            parts.append(f"{name} {_short(state.counts[name])}{total}{pace}")
        return parts

    def _time(self, state: TrainState, spent: float) -> str:
        done, before = self._fraction_done(state), self._fraction_done(self._first, state)
        # The first step pays for warming up, and would give a wild estimate.
        if state.stopped or not done or done <= (before or 0) or state.step <= self._first.step + 1:
            return _clock(spent)
        return f"{_clock(spent * (1 - done) / (done - (before or 0)))} left"

    def _fraction_done(self, state: TrainState, now: TrainState | None = None) -> float | None:
        """How near `state` is to the nearest limit, judged by what is known `now`."""
        now = now or state
        limits = self._limits.items()
        fractions = [state.progress(unit) / limit for unit, limit in limits if unit != "epochs"]
        if "epochs" in self._limits and now.epoch and now.step > now.batch:
            steps_per_epoch = (now.step - now.batch) / now.epoch
            fractions.append(state.step / (steps_per_epoch * self._limits["epochs"]))
        return min(1.0, max(fractions)) if fractions else None

    def _print(self, text: str) -> None:
        if self._bar is None:
            print(printable(text), file=self._out, flush=True)
        else:
            self._bar.write(printable(text), file=self._out)


def _short(number: float) -> str:
    """Three digits, as in 12.3M."""
    number, suffixes = float(f"{number:.3g}"), ["", "k", "M", "B", "T"]
    while number >= 1000 and len(suffixes) > 1:
        number, suffixes = number / 1000, suffixes[1:]
    return f"{number:g}{suffixes[0]}"


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02d}:{second:02d}" if hours else f"{minute}:{second:02d}"
