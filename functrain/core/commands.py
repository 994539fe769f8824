"""What a run does when it is told something, whatever is in its chain.

`advance` has already stopped a run that was told to pause or to finish.
"""

import math

from functrain.core.effects import Evaluate, Save, Transition
from functrain.core.events import Event, Told
from functrain.core.state import TrainState
from functrain.core.toolkit import hold_next, scale_rate

#: The owner of the checkpoints that were saved on a command.
TOLD = "told"


def refusal(state: TrainState, event: Told) -> str | None:
    """Why a run in this state cannot do that."""
    if state.stopped:
        return f"the run has stopped: {state.stopped.message}"
    if event.value is not None:
        if state.schedule.value is None and not state.schedule.targeted:
            return "no schedule sets this run's rate, so there is none to scale"
        if not 0 < state.schedule.scale * event.value < math.inf:
            return f"the rate's scale is {state.schedule.scale:g}, and cannot take that factor"
    return None


def obey(state: TrainState, event: Event) -> Transition:
    """Every command ends in a resumable checkpoint, so that a crash cannot undo it."""
    match event:
        case Told("save"):
            return hold_next(state, TOLD)
        case Told("evaluate"):
            return state, (Evaluate(), Save())
        case Told("scale-rate", float(factor)):
            state, rates = scale_rate(state, factor)
            return state, (*rates, Save())
    return state, (Save(),)
