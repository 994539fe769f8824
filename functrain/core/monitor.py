"""Monitors: which number of an evaluation counts, and which way is better."""

from collections.abc import Callable, Mapping
from typing import Literal

from attrs import field, frozen

from functrain.core import checks
from functrain.core.values import as_float
from functrain.errors import ConfigError, MonitorError

Mode = Literal["min", "max"]


@frozen
class Monitor:
    """A metric's exact name, or a named function of the metrics, with an explicit mode.

    `metric` is the name or the function, and `mode` says whether "min" or "max" is better. A
    function may return None to skip an evaluation, and its `__name__` is the monitor's name. Of
    evaluations with names, a monitor hears only the one that its metrics are under.

    >>> def gap(metrics):
    ...     return metrics["val/loss"] - metrics["fit/loss"]
    >>> Monitor(gap, mode="min").read({"val/loss": 3.0, "fit/loss": 1.0})
    2.0
    """

    metric: str | Callable[[Mapping[str, float]], float | None]
    mode: Mode = field(kw_only=True)

    def __attrs_post_init__(self) -> None:
        checks.one_of("mode", self.mode, ("min", "max"))
        if isinstance(self.metric, str):
            checks.text("a monitor's name", self.metric)
        elif not callable(self.metric) or not getattr(self.metric, "__name__", "").isidentifier():
            raise ConfigError(
                "a monitor needs a metric's name or a function made with def, because the state "
                f"knows it by name. Got {self.metric!r}"
            )

    @property
    def name(self) -> str:
        """The key of this monitor in `state.best` and `state.top_k`."""
        return self.metric if isinstance(self.metric, str) else self.metric.__name__

    def _hears(self, evaluation: str) -> bool:
        """Whether the evaluation called `evaluation` may have this monitor's metric."""
        return not isinstance(self.metric, str) or self.metric.startswith(evaluation + "/")

    def read(self, metrics: Mapping[str, float]) -> float | None:
        """This monitor's value among the `metrics` of an evaluation."""
        try:
            value = metrics[self.metric] if isinstance(self.metric, str) else self.metric(metrics)
        except KeyError as error:
            wanted = error.args[0] if error.args else None
            if not isinstance(wanted, str) or wanted in metrics:
                raise
            raise MonitorError(
                f"no metric {wanted!r} in this evaluation. {checks.alternatives(wanted, metrics)}"
            ) from None
        return None if value is None else as_float(self.name, value)

    def beats(self, value: float, other: float, margin: float = 0.0) -> bool:
        """Whether `value` is better than `other` by more than `margin`."""
        return value > other + margin if self.mode == "max" else value < other - margin


class _Watched(dict[str, float]):
    was_read = False

    def __getitem__(self, name: str) -> float:
        value, self.was_read = super().__getitem__(name), True
        return value


def read_named(monitor: Monitor, metrics: Mapping[str, float], name: str | None) -> float | None:
    """The monitor's value in the evaluation with this name, or None if it wants another's."""
    if name is not None and not monitor._hears(name):
        return None
    if name is not None and not isinstance(monitor.metric, str):
        watched = _Watched(metrics)
        try:
            monitor.metric(watched)
        except KeyError as error:
            # One that needs two evaluations would never be heard, and so gets its error.
            group, slash, _ = str(error.args[0] if error.args else "").partition("/")
            if slash and group != name and not watched.was_read:
                return None
    return monitor.read(metrics)


def check_monitor(monitor: object) -> None:
    if not isinstance(monitor, Monitor):
        raise ConfigError(
            f"monitor must be a Monitor, such as Monitor('val/loss', mode='min'), got {monitor!r}"
        )
