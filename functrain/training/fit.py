"""The ordinary loop."""

from collections.abc import Callable, Mapping
from typing import Any

from functrain.core import checks
from functrain.core.events import EpochEnded
from functrain.core.state import TrainState
from functrain.data.feed import Feed
from functrain.errors import ConfigError
from functrain.runtime.runner import Runner


def fit(runner: Runner, feed: Feed, step: Callable[[Any], Mapping[str, Any] | None]) -> TrainState:
    """Start or resume, step until a policy stops the run, and finish. Call it inside the `with`.

    Args:
        runner: The runner whose `with` block this is.
        feed: Gives the batches. It is checkpointed with the runner's objects.
        step: Takes a batch, makes one update, and returns its metrics, as `train_step`'s does.
    """
    if not hasattr(feed, "at"):
        raise ConfigError(f"feed must be a Feed, got a {type(feed).__name__}. Use Feed(loader).")
    checks.function("step", step, "a function from a batch to its metrics")
    if isinstance(feed, Feed) and isinstance(runner, Runner):
        runner._carry(feed)
    state = runner.start()
    while not state.stopped:
        batch = feed.at(state)
        if batch is None:
            state = runner.dispatch(state, EpochEnded())
        else:
            state = runner.step(state, step(batch))
    return runner.finish(state)
