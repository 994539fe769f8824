"""Warnings for set-ups that run without an error and do not do what was meant."""

import warnings
from collections.abc import Mapping

from functrain.core.checks import counted
from functrain.core.declaration import declaration_of
from functrain.core.reducer import Policy
from functrain.core.state import TrainState


def warn_if_nothing_evaluates(policy: Policy) -> None:
    """For a runner that has an evaluator."""
    declared = declaration_of(policy)
    if declared.evaluates is False and declared.monitors:
        warnings.warn(
            "no policy asks for an evaluation, so the monitors will get no score. "
            "Add policies.evaluate(trigger) to the chain.",
            stacklevel=4,
        )


def warn_if_ranks_changed(state: TrainState, saved_on: int, ranks: int) -> None:
    """For a resumed run. The runner cannot see the batch size, which may make up for the change."""
    if saved_on != ranks and state.batch and not state.stopped:
        warnings.warn(
            f"the run was saved on {counted(saved_on, 'rank')}, {counted(state.batch, 'step')} "
            f"into an epoch, and goes on with {ranks}. Keep batch size x accumulate x ranks as it "
            "was, or the rest of this epoch skips or repeats samples.",
            stacklevel=4,
        )


def warn_of_idle_averages(objects: Mapping[str, object], state: TrainState) -> None:
    for name, value in objects.items() if state.healthy and state.step else ():
        if getattr(value, "holds_weights", False) and getattr(value, "updates", None) == 0:
            message = f"{name!r} was never updated, so it has the live weights"
            warnings.warn(f"{message}. policies.average_weights updates it.", stacklevel=4)
