"""Warnings for set-ups that run without an error and do not do what was meant."""

import warnings
from collections.abc import Mapping

from functrain.core.checks import counted
from functrain.core.reducer import Policy, members
from functrain.core.state import TrainState
from functrain.policies.checkpoints import RemoveAtEnd, RestoreBestAtEnd
from functrain.policies.combinators import Request, When
from functrain.policies.evaluation import EvaluateOn
from functrain.testing.anatomy import monitored_names


def warn_if_nothing_evaluates(policy: Policy) -> None:
    """For a runner that has an evaluator. A user's own policy may ask in ways we cannot see."""
    parts = list(members(policy))
    is_known = all(type(each).__module__.startswith("functrain.policies.") for each in parts)
    may_ask = any(isinstance(each, EvaluateOn | When | Request) for each in parts)
    if is_known and not may_ask and monitored_names(policy):
        warnings.warn(
            "no policy asks for an evaluation, so the monitors will get no score. "
            "Add policies.evaluate(trigger) to the chain.",
            stacklevel=3,
        )


def warn_if_ranks_changed(state: TrainState, saved_on: int, ranks: int) -> None:
    """For a resumed run. The runner cannot see the batch size, which may make up for the change."""
    if saved_on != ranks and state.batch and not state.stopped:
        warnings.warn(
            f"the run was saved on {counted(saved_on, 'rank')}, {counted(state.batch, 'step')} "
            f"into an epoch, and goes on with {ranks}. Keep batch size x accumulate x ranks as it "
            "was, or the rest of this epoch skips or repeats samples.",
            stacklevel=3,
        )


def warn_of_idle_averages(objects: Mapping[str, object], state: TrainState) -> None:
    for name, value in objects.items() if state.healthy and state.step else ():
        if getattr(value, "holds_weights", False) and getattr(value, "updates", None) == 0:
            message = f"{name!r} was never updated, so it has the live weights"
            warnings.warn(f"{message}. policies.average_weights updates it.", stacklevel=3)


def warn_if_best_is_unsaved(policy: Policy, state: TrainState) -> None:
    for each in members(policy) if state.healthy else ():
        if isinstance(each, RestoreBestAtEnd):
            best, saved = state.best.get(each.monitor.name), state.best_saved(each.monitor.name)
            if (best is None or best != saved) and not _removes(policy):
                used = f"those of step {saved.step}" if saved else "its last weights"
                message = f"no checkpoint has the best {each.monitor.name}, so the model has {used}"
                warnings.warn(message, stacklevel=3)


def _removes(policy: Policy) -> bool:
    return any(isinstance(each, RemoveAtEnd) and not each.keep_best for each in members(policy))
