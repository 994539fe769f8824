"""`Runner`: a run for a loop of your own."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

from functrain.checkpoint.checkpointer import Export
from functrain.core.events import EpochEnded, Event
from functrain.core.reducer import Policy
from functrain.core.state import TrainState
from functrain.data.feed import Feed
from functrain.errors import ConfigError
from functrain.runtime.evaluation import Evaluator
from functrain.runtime.handlers import Handler
from functrain.runtime.options import Options
from functrain.runtime.run import Run
from functrain.trackers.protocol import Tracker


class Runner:
    """Runs `policy` for real, in `folder`. Entering it again with that folder resumes the run.

    Args:
        policy: What decides, usually a `chain`.
        folder: Where the run keeps its checkpoints and logs. It is made if there is none.
        objects: What to checkpoint, by name: anything with `state_dict` and `load_state_dict`, a
            tensor, a random generator, or a `Box` with anything else.
        evaluate: Returns a dict of metrics, which may be nested, when a policy asks. It may also
            be a dict of such functions, whose metrics go under their names.
        handlers: For `EnterStage` and each effect class of your own, a function `(effect, state)`.
        trackers: Where logs go. The default is TensorBoard and a progress bar.
        config: Hyperparameters to record, as a dict, a record or an argparse namespace.
        accept: The changes of the program, and the set-ups, that are not to be refused: names as
            a refusal gives them, or patterns such as "config.slurm_*".
        on_change: "warn" accepts every change of the program, with a warning.
        fresh: Start in a new folder beside `folder`, named with the time. See `runner.folder`.
        sync_every: Steps between fetching metrics. By default 1, or 10 on an accelerator or several
            ranks if that changes what no policy does.
        export: A function `(folder, state)` whose files join each checkpoint, under `export/`.
            It runs on the main rank alone, so it must make no collective.
        background: Copy the tensors and write them on a thread, while training goes on.
        storage: An fsspec URL or a path that holds the checkpoints in place of `folder`.
        storage_options: Passed to fsspec, for example credentials. They are never recorded.
        group: The process group, if not all ranks.
        io_ranks: How many ranks may read or write a checkpoint at once. By default all.
        signals: The signals on which to finish the step in hand and dispatch `Interrupted`.
        on_signal: What leaving the `with` block then does: "exit" with a non-zero status,
            "continue", or call this function with the final state.
        stall_seconds: With no progress for this long, print every thread's stack and exit with a
            non-zero status. Steps are progress, and so are batches evaluated and bytes saved.
        deadline: A Unix time or a datetime, by default the end of a SLURM job. The run is
            interrupted early enough to have saved, as by SIGTERM. `math.inf` is none.
    """

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        *,
        objects: Mapping[str, Any] | None = None,
        evaluate: Evaluator | Mapping[str, Evaluator] | None = None,
        handlers: Mapping[type, Handler] | None = None,
        trackers: Iterable[Tracker] | None = None,
        config: Any = None,
        fresh: bool = False,
        sync_every: int | None = None,
        export: Export | None = None,
        background: bool = False,
        storage: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        group: Any = None,
        io_ranks: int | None = None,
        signals: Iterable[int] = (signal.SIGTERM, signal.SIGINT),
        on_signal: Literal["exit", "continue"] | Callable[[TrainState], object] = "exit",
        on_change: Literal["warn", "error"] = "error",
        accept: Iterable[str] = (),
        stall_seconds: float | None = None,
        deadline: float | datetime | None = None,
    ) -> None:
        self._run = Run(policy, folder, Options.among(locals()))
        self.folder: Path = self._run.folder

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that logs."""
        return self._run.ranks.is_main

    @property
    def state(self) -> TrainState:
        """The current state, from `start` on, as for a loss that follows a schedule."""
        if (state := self._run.state) is None:
            raise ConfigError("a runner has a state only once start(), batches() or fit() has run")
        return state

    def __enter__(self) -> Self:
        self._run.open()
        self.folder = self._run.folder
        return self

    def batches(self, data: Any) -> Iterator[tuple[TrainState, Any]]:
        """The whole run as a loop over `(state, batch)`, whose body reports one `step` for each.

        It starts or resumes, ends each epoch, and finishes once a policy has stopped the run.
        `data` is a `Feed`, or a loader to make one of. The final state is `runner.state`.
        """
        return self._batches(data, is_own_loop=True)

    def _batches(self, data: Any, *, is_own_loop: bool) -> Iterator[tuple[TrainState, Any]]:
        feed = data if isinstance(data, Feed) else Feed(data)
        if not self._is_running():
            self._carry(feed, is_own_loop)
            self.start()
        state = self.state
        while not state.stopped:
            if (batch := feed.at(state)) is None:
                state = self.dispatch(state, EpochEnded())
                continue
            yield state, batch
            if not self._is_running():
                return
            before, state = state.step, self.state
            if state.step != before + 1 and not state.stopped:
                raise ConfigError(
                    f"the loop reported {state.step - before} steps for one batch, so batches "
                    "would be repeated or skipped. Call runner.step(state, metrics) once for each, "
                    "also where it makes no update. Feed(accumulate=) makes one update of several."
                )
        self.finish(state)

    def _is_running(self) -> bool:
        return self._run.phase == "running"

    def _carry(self, feed: Feed, is_own_loop: bool) -> None:
        self._run.carry(feed)
        self._run.is_own_loop = is_own_loop

    def start(self, *, at: TrainState | None = None) -> TrainState:
        """Load the newest sound checkpoint, if any, dispatch `RunStarted`, and return the state.

        To take over a job whose objects you have loaded by hand, give its counters as the state to
        begin `at`. That is ignored once the folder has a checkpoint.
        """
        return self._run.start(at=at)

    def step(self, state: TrainState, metrics: Mapping[str, Any] | None = None) -> TrainState:
        """Report one optimizer update and its `metrics`, which may be tensors on any device.

        `state` is what the last call returned, and the next state is returned.
        """
        return self._run.step(state, metrics)

    def dispatch(self, state: TrainState, event: Event) -> TrainState:
        """Reduce any other `event`, such as `EpochEnded()` or one of your own, on every rank.

        `state` is what the last call returned, and the next state is returned.
        """
        return self._run.dispatch(state, event)

    def log(self, values: Mapping[str, Any]) -> None:
        """Log `values` at this step: numbers, groups, text, figures, `Image`s, or tensors."""
        self._run.log(values)

    def finish(self, state: TrainState) -> TrainState:
        """Dispatch `RunEnded` at `state`, wait for the last save, and return the final state."""
        return self._run.finish(state)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._run.close(error)
