"""The ordinary loop."""

from collections.abc import Callable, Mapping
from typing import Any

from functrain.core import checks
from functrain.core.state import TrainState
from functrain.runtime.runner import Runner


def fit(runner: Runner, feed: Any, step: Callable[[Any], Mapping[str, Any] | None]) -> TrainState:
    """Start or resume, step until a policy stops the run, and finish. Call it inside the `with`.

    Args:
        runner: The runner whose `with` block this is.
        feed: A `Feed` or a loader, as for `runner.batches`.
        step: Takes a batch, makes one update, and returns its metrics, as `train_step`'s does.
    """
    checks.function("step", step, "a function from a batch to its metrics")
    for state, batch in runner._batches(feed, is_own_loop=False):
        runner.step(state, step(batch))
    return runner.state
