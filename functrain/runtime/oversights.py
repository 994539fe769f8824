"""Warnings for set-ups that run without an error and do not do what was meant."""

import warnings
from collections.abc import Mapping
from contextlib import suppress

from functrain.core.anatomy import monitored_names
from functrain.core.checks import counted
from functrain.core.declaration import declaration_of
from functrain.core.effects import Save
from functrain.core.events import EpochEnded, Evaluated, Interrupted, StepEnded
from functrain.core.hearing import unheard_monitors
from functrain.core.reducer import Policy, members
from functrain.core.state import TrainState, replace
from functrain.core.values import EMPTY


def warn_if_nothing_evaluates(policy: Policy) -> None:
    """For a runner that has an evaluator."""
    declared = declaration_of(policy)
    if declared.evaluates is False and declared.monitors:
        warnings.warn(
            "no policy asks for an evaluation, so the monitors will get no score. "
            "Add policies.evaluate(trigger) to the chain.",
            stacklevel=4,
        )
    elif unheard := unheard_monitors(policy):
        name, stage = unheard[0]
        where = "" if stage is None else f" in the stage {stage!r}"
        warnings.warn(
            f"no policy asks for an evaluation that has {name!r}{where}, so that monitor will get "
            "no score. Add a policies.evaluate(trigger, name=...) for it.",
            stacklevel=4,
        )


def warn_if_ranks_changed(state: TrainState, saved_on: int, ranks: int) -> None:
    """For a resumed run. The runner cannot see the batch size, which may make up for the change."""
    if saved_on != ranks and state.batch and not state.stopped:
        warnings.warn(
            f"the run was saved on {counted(saved_on, 'rank')}, {counted(state.batch, 'step')} "
            f"into an epoch, and goes on with {ranks}. Keep batch size x accumulate x ranks as it "
            "was, or the rest of this epoch skips or repeats samples. A Feed that is checkpointed, "
            "as by fit, needs no such care.",
            stacklevel=4,
        )


def warn_of_idle_averages(objects: Mapping[str, object], state: TrainState) -> None:
    for name, value in objects.items() if state.healthy and state.step else ():
        if getattr(value, "holds_weights", False) and getattr(value, "updates", None) == 0:
            message = f"{name!r} was never updated, so it has the live weights"
            warnings.warn(f"{message}. policies.average_weights updates it.", stacklevel=4)


def is_known_to_save(policy: Policy, state: TrainState) -> bool:
    """Only policies that declare themselves are tried, as others may not be pure."""
    for member in members(policy):
        declared = declaration_of(member)
        scores = Evaluated(dict.fromkeys(monitored_names(member), 0.0))
        # Every period divides 0.
        blank = replace(state, step=0, epoch=0, evaluations=0, best=EMPTY, top_k=EMPTY)
        for event in (Interrupted(), StepEnded(1e9), EpochEnded(), scores):
            with suppress(Exception):
                effects = () if declared.events is None else member(blank, event)[1]
                if any(isinstance(effect, Save) for effect in effects):
                    return True
    return bool(state.checkpoints)
