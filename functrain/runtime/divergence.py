"""Tells when a run with no guard in its chain may have diverged."""

from functrain.core.checks import counted
from functrain.core.declaration import GUARD, allows_late_metrics, declaration_of
from functrain.core.events import SKIPPED, Measured
from functrain.core.reducer import Policy

_PATIENCE = 100


def is_guarded(policy: Policy) -> bool:
    return GUARD in declaration_of(policy).manages


class Divergence:
    """A metric that is not finite is only a sign, since a loop may have passed over that batch.

    `is_suspected` asks for a look at the weights, and `verdict` needs none.
    """

    def __init__(self, policy: Policy) -> None:
        # A policy that reacts to metrics may be a guard of the user's, which needs its time.
        self._grace = 0 if allows_late_metrics(declaration_of(policy)) else _PATIENCE
        self._streak = self._skipped = 0
        self._cleared: set[str] = set()
        self.is_suspected = False
        self.verdict: str | None = None

    def see(self, event: Measured) -> None:
        metrics = event.metrics
        for value in metrics.values():
            if value - value:  # NaN, unless it is finite
                break
        else:
            if not (self._streak or self._skipped or SKIPPED in metrics):
                return
        self._skipped = self._skipped + 1 if metrics.get(SKIPPED) else 0
        if self._skipped >= _PATIENCE:
            self.verdict = (
                f"{counted(self._skipped, 'update')} in a row skipped, up to step {event.step}"
            )
            self.is_suspected = True
        names = {name for name, value in metrics.items() if value - value}
        self._streak = self._streak + 1 if names else 0
        if self._streak > self._grace and not self._skipped:
            # A metric that is always NaN must not cost a pass over the weights at each step.
            self.is_suspected |= not names <= self._cleared or not self._streak % _PATIENCE
            self._cleared = names
        elif not names:
            self._cleared = set()
