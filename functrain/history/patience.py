"""`compare_patience`: several early-stopping settings in one pass over a curve."""

import heapq
import math
from collections.abc import Iterable, Sequence

from functrain.core.driver import Driver
from functrain.core.events import Evaluated
from functrain.core.monitor import Monitor, check_monitor
from functrain.core.reducer import chain
from functrain.core.state import TrainState, replace
from functrain.errors import ConfigError
from functrain.history.playback import Playback
from functrain.history.player import Replay, Source, as_recording, conclude, unlike_the_run
from functrain.policies import early_stop, keep_top_k


def compare_patience(
    source: Source,
    monitor: Monitor,
    patiences: Iterable[int | None],
    *,
    min_delta: float = 0.0,
    top_k: int = 1,
) -> dict[int | None, Replay]:
    """Replay `early_stop` and `keep_top_k` for each patience, lowest first. None never stops.

    Only the monitored curve is read, so the states have no epochs and no other metrics.

    Args:
        source: A recording, or a path for `read`.
        monitor: The score to stop by.
        patiences: The patiences to try.
        min_delta: The least gain that counts as an improvement, as in `early_stop`.
        top_k: How many of the best checkpoints would be kept.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "log.csv").write_text("step,loss\\n5,.5\\n10,.6\\n15,.1\\n")
    ...     results = compare_patience(folder, Monitor("loss", mode="min"), [1, 2])
    >>> {patience: result.stopped_step for patience, result in results.items()}
    {1: 10, 2: None}
    """
    check_monitor(monitor)
    if not isinstance(monitor.metric, str):
        raise ConfigError(f"compare_patience needs a metric's name. Use replay for {monitor.name}")
    if not isinstance(patiences, Iterable):
        raise ConfigError(f"patiences must be a list such as [3, 5], got {patiences!r}")
    keep = keep_top_k(monitor, k=top_k)
    stoppers = {
        each: chain() if each is None else early_stop(monitor, patience=each, min_delta=min_delta)
        for each in patiences
    }
    recording = as_recording(source)
    steps, values = recording._scores(monitor.name)

    def evaluate(driver: Driver, index: int) -> None:
        state = driver.state
        saves = state.saves if steps[index] == state.step else 0
        driver.state = replace(state, step=steps[index], evaluations=index, saves=saves)
        driver.settle(Evaluated({monitor.name: values[index]}))

    state = TrainState()
    results = {}
    for patience in sorted(stoppers, key=lambda each: math.inf if each is None else each):
        # A run that stopped goes on when it is started again with more patience.
        stopper = Driver(stoppers[patience], state, Playback((), state))
        state = stopper.start()
        while not state.stopped and state.evaluations < len(steps):
            evaluate(stopper, state.evaluations)
            state = stopper.state
        # Scores that would be pushed out again leave no trace, and saving them is most of the work.
        world = Playback((), TrainState())
        ranker = Driver(keep, TrainState(), world)
        for index in leaders(monitor, values, state.evaluations, top_k):
            evaluate(ranker, index)
        final = replace(state, best=ranker.state.best, top_k=ranker.state.top_k)
        results[patience] = conclude(recording, final, world, (), unlike_the_run(recording, final))
    return results


def leaders(monitor: Monitor, values: Sequence[float], count: int, k: int) -> list[int]:
    """Where the `k` best of the first `count` values are. A tie goes to the earlier."""
    finite = (index for index in range(count) if math.isfinite(values[index]))
    choose = heapq.nsmallest if monitor.mode == "min" else heapq.nlargest
    return sorted(choose(k, finite, key=values.__getitem__))
