"""Events: facts about a run. Any object can be one; a policy ignores those it does not know."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from attrs import field, frozen

from functrain.core.values import EMPTY, as_metrics, frozen_map, repr_omitting

Event: TypeAlias = object

# A step sets this metric to 1 when it left the weights alone, as the fp16 scaler often does.
SKIPPED = "skipped"
# A stack of models counts here the members that have diverged, and that its means leave out.
DIVERGED = "diverged_members"


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(names)


@frozen
class RunStarted:
    """The run starts or resumes. Policies derive the stop and the rate again."""


@frozen(slots=False, init=False, repr=False)  # made every step, and quicker to build this way
class StepEnded:
    """An optimizer update was made, `seconds` after the previous reading of the clock.

    `counts` has what this update adds to `state.counts`, for all ranks together.
    """

    seconds: float = 0.0
    counts: Mapping[str, int] = field(default=EMPTY, converter=frozen_map, kw_only=True)

    def __init__(self, seconds: float = 0.0, *, counts: Mapping[str, int] = EMPTY) -> None:
        # By hand, so that a step with no counts does not pay for the converter.
        fields = self.__dict__
        fields["seconds"] = seconds
        fields["counts"] = counts if counts is EMPTY else frozen_map(counts)

    def __repr__(self) -> str:
        return repr_omitting(self, "counts")


@frozen(slots=False)  # made every step, and quicker to build this way
class Measured:
    """The training metrics of update number `step`, and the rate it was made with.

    It follows that update's `StepEnded`, possibly by several steps.
    """

    step: int
    metrics: Mapping[str, float] = field(converter=as_metrics)
    lr: float | None = None


@frozen
class Evaluated:
    """The current weights were evaluated.

    >>> Evaluated({"val": {"loss": 1, "solved": True}})
    Evaluated(metrics={'val/loss': 1.0, 'val/solved': 1.0})
    """

    metrics: Mapping[str, float] = field(converter=as_metrics)


@frozen
class TrialEvaluated:
    """An evaluation ran only to check names. Nothing is ranked, counted or logged."""

    metrics: Mapping[str, float] = field(converter=as_metrics)


@frozen
class EpochEnded:
    """The data ran out."""


@frozen
class Interrupted:
    """The run was asked to stop, by the signal of this name or another cause."""

    cause: str = "request"


@frozen
class Failed:
    """An exception ended the run. `kinds` are the full names of its class and its bases."""

    message: str = ""
    kinds: tuple[str, ...] = field(default=(), converter=_names)

    @classmethod
    def from_exception(cls, error: BaseException) -> "Failed":
        return cls(f"{type(error).__name__}: {error}", map(class_name, type(error).__mro__[:-1]))


@frozen
class RunEnded:
    """The loop is over, for whatever reason `state.stopped` gives."""


@frozen
class CheckpointsRemoved:
    """These checkpoints are gone, so the state must stop naming them.

    `lost` says that one was found to be damaged or missing as it was about to be restored.
    """

    names: tuple[str, ...] = field(converter=_names)
    lost: bool = field(default=False, kw_only=True, repr=False)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
