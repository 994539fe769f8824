"""`EnterStage` in a host, which loads its checkpoint before the run starts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functrain.core.effects import EnterStage
from functrain.core.state import TrainState
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError
from functrain.runtime.effects import Handler, hand_over
from functrain.tensors.param_groups import bare, is_optimizer


class StageHandler:
    """The user's handler, called once for each stage for as long as the optimizers are the same.

    They outlive a run where a host trains again in one process, and a group is added only once.
    """

    def __init__(self, handler: Handler, then: Callable[[], None]) -> None:
        self._handlers: dict[type, Handler] = {EnterStage: handler}
        self._then = then
        self._entered: list[str] = []
        self._optimizers: list[Any] = []

    def __call__(self, effect: EnterStage, state: TrainState) -> None:
        if effect.name not in self._entered:
            hand_over(self._handlers, effect, state, Ranks.of(), alone=False)
            self._entered.append(effect.name)
            self._then()

    def head_for(self, stages: Sequence[str], objects: Mapping[str, Any]) -> None:
        """Forget what was entered, unless that was on the way to `stages` with these optimizers."""
        known, self._optimizers = (
            self._optimizers,
            [bare(e) for e in objects.values() if is_optimizer(e)],
        )
        is_same = list(map(id, known)) == list(map(id, self._optimizers))
        if not is_same or self._entered != list(stages[: len(self._entered)]):
            self._entered = []

    def check_entered(self, stages: Sequence[str]) -> None:
        if self._entered != list(stages):
            raise ConfigError(
                f"the host has loaded a checkpoint of the stage {stages[-1]!r} before the handler "
                "of EnterStage prepared the model and the optimizer for it. Call enter_stages "
                "before the host loads them."
            )


def handler_under_sharding(host: str) -> ConfigError:
    return ConfigError(
        f"a handler of EnterStage cannot work under {host}, which cannot load a checkpoint made "
        "just after more parameters began to train. Use stages with no handler, or train with "
        "functrain.Runner and FSDP2."
    )
