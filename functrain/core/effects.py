"""Effects: what a policy asks for. Any object can be one, given a handler in the runner."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from attrs import field, frozen

from functrain.core.state import TrainState
from functrain.core.values import FrozenMap, share_nan

Effect: TypeAlias = object
#: What a policy returns.
Transition: TypeAlias = tuple[TrainState, Sequence[Effect]]


def _frozen_values(values: Mapping[str, Any]) -> Mapping[str, Any]:
    return FrozenMap({name: share_nan(value) for name, value in dict(values).items()})


def _nan_as_text(value: float | None) -> object:
    return value if value == value else "nan"  # which, unlike NaN, equals itself


@frozen(slots=False)  # made every step, and quicker to build this way
class SetRate:
    """Set the learning rate, or another `setting`, to `value` for the next update.

    With no `group`, the first parameter group takes the value and the others keep their ratio to
    it. With no `optimizer` name, the groups of all optimizers count.
    """

    value: float
    setting: str = "lr"
    group: int | None = None
    optimizer: str | None = None


@frozen
class Evaluate:
    """Evaluate the current weights. The answer is `Evaluated`, or `TrialEvaluated` for a `trial`.

    `name` chooses one of the runner's evaluations. Without one, all of them run as one.
    """

    trial: bool = False
    name: str | None = field(default=None, kw_only=True)


@frozen
class Save:
    """Write the checkpoint `state.next_checkpoint`, once the event has settled.

    With `weights_only` it leaves out the optimizer and the like, and so cannot be resumed from.
    """

    weights_only: bool = False


@frozen
class Restore:
    """Load a checkpoint's tensors. Counters, data position and tables go on as they are.

    Args:
        checkpoint: The name of a checkpoint that the state holds.
        weights_only: Load the weights, and leave the optimizer and the other objects as they are.
    """

    checkpoint: str
    weights_only: bool = False


@frozen
class RestoreBest:
    """Load the best saved weights under the name `monitor`, after any evaluation and save."""

    monitor: str


@frozen
class RemoveCheckpoints:
    """Delete the run's checkpoints, after any save and restore.

    With `keep_best`, each monitor's best one stays.
    """

    keep_best: bool = False


@frozen
class Log:
    """Hand `values`, a dict of numbers, text or pictures, to the trackers, at `step`."""

    step: int
    values: Mapping[str, Any] = field(converter=_frozen_values)


@frozen
class LogStatistics:
    """Log statistics of the parameters and gradients of the object called `name`.

    With `histograms`, log those too.
    """

    name: str = "model"
    histograms: bool = False


@frozen
class StepObject:
    """Call `.step()`, or `.step(value)`, on the object called `name`.

    It is called with no argument if `value` is None.
    """

    name: str
    value: float | None = field(default=None, eq=_nan_as_text)


@frozen
class Trace:
    """Print `line` for debugging, on every rank."""

    line: str


@frozen
class EnterStage:
    """The stage called `name` begins. Give the runner a handler for this, to change the model.

    A resume has it again for each stage reached so far, before any tensor is loaded.
    """

    name: str


@frozen
class EndStage:
    """Once this event has settled, dispatch `StageEnded` and then `StageStarted`."""

    restores: bool = False


# These cannot have a handler.
BUILT_IN = frozenset(
    [
        SetRate,
        Evaluate,
        Save,
        Restore,
        RestoreBest,
        RemoveCheckpoints,
        Log,
        LogStatistics,
        StepObject,
        Trace,
        EndStage,
    ]
)
