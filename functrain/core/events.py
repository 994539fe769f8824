"""Events: facts about a run. Any object can be one; a policy ignores those it does not know."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from attrs import field, frozen

from functrain.core import checks
from functrain.core.redaction import redact_text
from functrain.core.values import EMPTY, FrozenMap, as_metrics, frozen_map
from functrain.errors import ConfigError

Event: TypeAlias = object

# A step sets this metric to 1 when it left the weights alone, as the fp16 scaler often does.
SKIPPED = "skipped"
# A stack of models counts here the members that have diverged, and that its means leave out.
DIVERGED = "diverged_members"
COMMANDS = ("save", "evaluate", "pause", "finish", "scale-rate")


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(names)


@frozen
class RunStarted:
    """The run starts or resumes. Policies derive the stop and the rate again."""


@frozen(slots=False, init=False)  # made every step, and quicker to build this way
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


@frozen(slots=False, init=False)
class Measured:
    """The training `metrics` of update number `step`, and the rate `lr` that it was made with.

    It follows that update's `StepEnded`, possibly by several steps. With several optimizers `lr` is
    the first one's, and `rates` has each one's under its name.
    """

    step: int
    metrics: Mapping[str, float] = field(converter=as_metrics)
    lr: float | None = None
    rates: Mapping[str, float] = field(default=EMPTY, converter=as_metrics, kw_only=True)

    def __init__(
        self,
        step: int,
        metrics: Mapping[str, float],
        lr: float | None = None,
        *,
        rates: Mapping[str, float] = EMPTY,
    ) -> None:
        fields = self.__dict__
        fields["step"], fields["metrics"], fields["lr"] = step, as_metrics(metrics), lr
        fields["rates"] = rates if rates is EMPTY else as_metrics(rates)


@frozen
class _Scores:
    metrics: Mapping[str, float] = field(converter=as_metrics)
    name: str | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.name is not None:
            prefix = checks.text("an evaluation's name", self.name) + "/"
            if not all(key.startswith(prefix) for key in self.metrics):
                nested = FrozenMap({prefix + key: each for key, each in self.metrics.items()})
                object.__setattr__(self, "metrics", nested)


@frozen
class Evaluated(_Scores):
    """The current weights were evaluated, with these `metrics`.

    An evaluation with a `name` has its metrics under that name, and only their monitors hear it.

    >>> Evaluated({"val": {"loss": 1, "solved": True}})
    Evaluated(metrics={'val/loss': 1.0, 'val/solved': 1.0}, name=None)
    >>> Evaluated({"score": 7}, name="bench").metrics
    {'bench/score': 7.0}
    """


@frozen
class TrialEvaluated(_Scores):
    """An evaluation ran only to check names. Nothing is ranked, counted or logged.

    `metrics` and `name` are as in `Evaluated`.
    """


@frozen
class EpochEnded:
    """The data ran out."""


@frozen
class Interrupted:
    """The run was asked to stop, and `cause` is the signal's name or another reason."""

    cause: str = "request"


@frozen
class BatchesSkipped:
    """The feed has passed over the data of so many `steps` in this epoch, as the state asked."""

    steps: int


@frozen
class Diverged:
    """The runner has found the weights ruined, or every update skipped, as `message` says."""

    message: str


@frozen
class Failed:
    """An exception ended the run.

    `message` has its class and text, and `kinds` the full names of its class and its bases.
    """

    message: str = ""
    kinds: tuple[str, ...] = field(default=(), converter=_names)

    @classmethod
    def from_exception(cls, error: BaseException) -> "Failed":
        """The event for the exception `error`, with any secret in its text hidden."""
        message = redact_text(f"{type(error).__name__}: {error}")
        return cls(message, map(class_name, type(error).__mro__[:-1]))


@frozen
class RunEnded:
    """The loop is over, for whatever reason `state.stopped` gives."""


@frozen
class CheckpointsRemoved:
    """The checkpoints in `names` are gone, so the state must stop naming them.

    `lost` says that one was found to be damaged or missing as it was about to be restored.
    """

    names: tuple[str, ...] = field(converter=_names)
    lost: bool = field(default=False, kw_only=True)


@frozen
class StageEnded:
    """The current stage is over. Its own policy gets this as `RunEnded`.

    If it `restores` the best weights, its last ones are lost unless they get a score now.
    """

    restores: bool = False


@frozen
class StageStarted:
    """The next stage begins. Its own policy gets this as `RunStarted`."""


@frozen
class Told:
    """Someone gave the run this `command`, as with `tell`. "scale-rate" has a `value`."""

    command: str
    value: float | None = None

    def __attrs_post_init__(self) -> None:
        checks.one_of("a command", self.command, COMMANDS)
        if self.command == "scale-rate":
            factor = checks.number("the factor of scale-rate", self.value, above=0)
            object.__setattr__(self, "value", factor)
        elif self.value is not None:
            raise ConfigError(f"{self.command} takes no value, got {self.value!r:.80}")


@frozen
class Forked:
    """The run is a fork that starts from its parent's checkpoint. `RunStarted` comes next.

    It `lacks` those that the parent had deleted by then, so their scores are not the fork's best.
    """

    lacks: tuple[str, ...] = field(default=(), converter=_names)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def loaded_classes(base: type, name: str) -> Iterator[type]:
    """The subclasses with this `class_name`, the latest first, as after a notebook's cell is rerun.

    So a name in a file finds only what the program has, and nothing is imported.
    """
    subclasses: list[type] = type.__subclasses__(base)
    for kind in reversed(subclasses):
        if kind.__qualname__ in name and class_name(kind) == name:
            yield kind
        yield from loaded_classes(kind, name)
