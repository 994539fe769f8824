"""A program before anything is loaded: its seed, its settings, and the shape of its stages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from functrain.core.effects import EnterStage
from functrain.core.events import RunStarted
from functrain.core.reducer import Policy, reduce
from functrain.core.state import TrainState, replace
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError
from functrain.runtime.handlers import Handler, hand_over
from functrain.runtime.settings import BuiltSettings
from functrain.serialization.objects import module_of
from functrain.tensors import rng
from functrain.tensors.parallelism import refuse_unaveraged
from functrain.tensors.param_groups import Optimizers

# A process that nothing has seeded has a larger one.
_SEEDS = 1 << 32


class Built:
    """A runner makes one as it starts, and a host before it loads.

    `objects` are all that a checkpoint has, and `then` follows each stage's handler. `repeating`
    is the state that a handler is given, while a resume calls it again.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        handlers: Mapping[type, Handler],
        ranks: Ranks,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        self.objects, self._handlers, self._ranks, self._then = objects, handlers, ranks, then
        self.settings = BuiltSettings(objects)
        self.entered: list[str] = []
        self.repeating: TrainState | None = None
        #: Why a host's data cannot go on, and whether its batches will be those of before.
        self.data: Sequence[str] = ()
        self.is_repeatable = True
        self.note_seed()

    def note_seed(self, *, keeps_streams: bool = False) -> None:
        """A host's load may replace the streams, and an accepted seed must win over that."""
        self.seed = seed if (seed := torch.initial_seed()) < _SEEDS else None
        self.streams = rng.capture() if keeps_streams else None

    def enter(self, effect: EnterStage, state: TrainState) -> None:
        """Once for each stage."""
        if effect.name in self.entered:
            return
        with self.settings.rebuilding(), Optimizers(self.objects).showing_bases():
            hand_over(self._handlers, effect, state, self._ranks, alone=False)
        self.entered.append(effect.name)
        for module in map(module_of, self.objects.values()):
            if module is not None:
                refuse_unaveraged(module)
        if EnterStage in self._handlers:
            self._then()

    def enter_again(self, policy: Policy, state: TrainState) -> None:
        """Bring the objects into the shape that they had in `state`, before its tensors load."""
        try:
            for effect, then in _stages_reached(policy, state):
                self.repeating = then
                self.enter(effect, then)
        finally:
            self.repeating = None


def _stages_reached(policy: Policy, state: TrainState) -> list[tuple[EnterStage, TrainState]]:
    """What the handler of each stage so far is given on a resume, in order."""
    if not state.stages:
        return []
    # This is also where stages that were renamed or reordered are refused.
    if EnterStage(state.stages[0]) not in reduce(policy, state, RunStarted())[1]:
        raise ConfigError(
            f"this run has been through the stages {list(state.stages)}, and the policy has "
            "none. Keep them in policies.stages, and add new ones after them."
        )
    reached = enumerate(state.stages, 1)
    return [(EnterStage(name), replace(state, stages=state.stages[:n])) for n, name in reached]
