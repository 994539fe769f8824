"""The analysis of a rate sweep. It is pure, and needs no torch."""

import math
from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING

from attrs import field, frozen

from functrain.core import checks
from functrain.errors import ConfigError
from functrain.training.plots import new_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEWEST_POINTS = 5
_BLOW_UP = 3.0


def _floats(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(float, values))


@frozen
class RateSweep:
    """The loss at each of a rising series of rates, and what follows from it.

    Args:
        rates: The rates that were tried, in rising order.
        losses: The loss at each of them.
        smoothing: The decay of the losses' running average, from 0 for none to below 1.

    >>> rates = [10.0**power for power in range(-6, 1)]
    >>> sweep = RateSweep(rates, [2.0, 2.0, 1.9, 1.2, 0.5, 0.4, 90.0], smoothing=0.0)
    >>> sweep.suggestion, sweep.diverged
    (0.001, True)
    """

    rates: tuple[float, ...] = field(converter=_floats)
    losses: tuple[float, ...] = field(converter=_floats)
    smoothing: float = field(default=0.8, kw_only=True)

    def __attrs_post_init__(self) -> None:
        checks.number("smoothing", self.smoothing, minimum=0, below=1)
        if len(self.rates) != len(self.losses):
            raise ConfigError(f"got {len(self.rates)} rates and {len(self.losses)} losses")

    @property
    def smoothed(self) -> tuple[float, ...]:
        """The losses' exponential average, corrected for its start from zero."""
        average, values = 0.0, []
        for seen, loss in enumerate(self.losses, start=1):
            average = self.smoothing * average + (1 - self.smoothing) * loss
            values.append(average / (1 - self.smoothing**seen))
        return tuple(values)

    @property
    def diverged(self) -> bool:
        """Whether the smoothed loss ends non-finite, or far above where it began."""
        if not (smoothed := self.smoothed):
            return False
        first, last = smoothed[0], smoothed[-1]
        # By distance and not by ratio, since a loss may be negative.
        scale = max(abs(first), first - min(smoothed))
        return not math.isfinite(last) or (scale > 0 and last > first + _BLOW_UP * scale)

    @property
    def suggestion(self) -> float | None:
        """The rate at which the smoothed loss fell fastest, or None if it never fell."""
        losses = [loss for loss in self.smoothed if math.isfinite(loss)]
        if len(losses) < _FEWEST_POINTS:
            return None
        # Slopes span several points and leave out the first few, which are barely smoothed.
        reach, skipped = max(1, len(losses) // 20), len(losses) // 10
        lowest = min(range(skipped, len(losses)), key=losses.__getitem__)
        middles = range(skipped + reach, lowest - reach + 1)
        falls = {middle: losses[middle - reach] - losses[middle + reach] for middle in middles}
        steepest = max(falls, key=falls.__getitem__, default=None)
        return None if steepest is None or falls[steepest] <= 0 else self.rates[steepest]

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Draw the loss against the rate, with the suggestion marked, and save it to any `path`."""
        figure = new_figure()
        axes = figure.add_subplot()
        axes.plot(self.rates, self.losses, color="0.8", label="loss")
        axes.plot(self.rates, self.smoothed, label="smoothed")
        if (suggestion := self.suggestion) is not None:
            axes.axvline(
                suggestion, color="C1", linestyle="--", label=f"suggested {suggestion:.2g}"
            )
            # The blow-up at the end would flatten everything that matters.
            first, low = self.smoothed[0], min(filter(math.isfinite, self.smoothed))
            if first > low:
                axes.set_ylim(low - 0.3 * (first - low), first + 0.5 * (first - low))
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss")
        axes.legend()
        return save_figure(figure, path)
