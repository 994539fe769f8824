"""Carries out `EnterStage`, once for each stage in each process."""

from typing import TYPE_CHECKING

from functrain.core.effects import EnterStage
from functrain.core.events import RunStarted
from functrain.core.reducer import Policy, reduce
from functrain.core.state import TrainState, replace
from functrain.errors import ConfigError
from functrain.runtime.handlers import Handler, hand_over
from functrain.serialization.objects import module_of
from functrain.tensors.parallelism import refuse_unaveraged

if TYPE_CHECKING:
    from functrain.runtime.run import Run


class Entrances:
    def __init__(self, run: "Run", policy: Policy) -> None:
        self._run, self._policy = run, policy
        self._entered: set[str] = set()
        # The state that a handler is given, while a resume calls it again.
        self.repeating: TrainState | None = None

    def enter(self, effect: EnterStage, state: TrainState) -> None:
        if effect.name in self._entered:
            return
        run = self._run
        self._entered.add(effect.name)
        hand_over(run.handlers, effect, state, run.ranks, alone=False)
        run.optimizers.after_new_stage()
        for module in map(module_of, run.objects.values()):
            if module is not None:
                refuse_unaveraged(module)

    def repeat(self, state: TrainState) -> None:
        """Bring the objects into the shape that they had in `state`, before its tensors load."""
        try:
            enter_again(self._policy, state, self._enter_again)
        finally:
            self.repeating = None

    def _enter_again(self, effect: EnterStage, state: TrainState) -> None:
        self.repeating = state
        self.enter(effect, state)


def enter_again(policy: Policy, state: TrainState, enter: Handler) -> None:
    """Call `enter` for each stage that `state` has reached, in order."""
    if not state.stages:
        return
    # This is also where stages that were renamed or reordered are refused.
    effects = reduce(policy, state, RunStarted())[1]
    if EnterStage(state.stages[0]) not in effects:
        raise ConfigError(
            f"this run has been through the stages {list(state.stages)}, and the policy has "
            "none. Keep them in policies.stages, and add new ones after them."
        )
    for count, name in enumerate(state.stages, 1):
        enter(EnterStage(name), replace(state, stages=state.stages[:count]))
