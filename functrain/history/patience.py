"""`compare_patience`: several early-stopping settings in one pass over a curve."""

from collections.abc import Iterable, Sequence

from functrain.core.events import Evaluated, RunStarted
from functrain.core.monitor import Monitor, check_monitor
from functrain.core.reducer import chain
from functrain.core.settle import settle
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.history.playback import Playback
from functrain.history.player import Replay, Source, as_recording, conclude, skip
from functrain.history.recording import StepsSkipped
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
    policies = {
        each: chain(keep, early_stop(monitor, patience=each, min_delta=min_delta))
        if each is not None
        else chain(keep)
        for each in patiences
    }
    recording = as_recording(source)
    points = zip(*recording.curve(monitor.metric), strict=True)
    state = TrainState()
    world = Playback((), state)
    results = {}
    for patience in _lowest_first(list(policies)):
        # A run that stopped goes on when it is started again with more patience.
        policy = policies[patience]
        state = settle(policy, state, RunStarted(), world)
        while not state.stopped and (point := next(points, None)):
            state = skip(state, StepsSkipped(point[0] - state.step))
            state = settle(policy, state, Evaluated({monitor.metric: point[1]}), world)
        results[patience] = conclude(recording, state, world)
    return results


def _lowest_first(patiences: Sequence[int | None]) -> list[int | None]:
    return sorted(patiences, key=lambda patience: (patience is None, patience or 0))
