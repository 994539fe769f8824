"""What a run tells people and trackers about itself."""

from collections.abc import Callable
from time import perf_counter

from functrain.core.reducer import Policy, members
from functrain.core.state import TrainState
from functrain.policies.stopping import StopAfter


def describe_policies(policy: Policy) -> tuple[str, ...]:
    # A function's repr has its address, which would differ from one start to the next.
    return tuple(getattr(each, "__qualname__", None) or repr(each) for each in members(policy))


def limits_of(policy: Policy) -> dict[str, float]:
    limits: dict[str, float] = {}
    for each in members(policy):
        for unit in ("steps", "epochs", "seconds") if isinstance(each, StopAfter) else ():
            if (limit := getattr(each, unit)) is not None:
                limits[unit] = min(limit, limits.get(unit, limit))
    return limits


def summary(state: TrainState, locate: Callable[[str], str], resumable: str | None) -> str:
    """Why the run stopped, and where its best checkpoints are."""
    why = state.stopped.message if state.stopped else "the loop ended"
    lines = [f"Stopped at step {state.step}: {why}"]
    for name, best in sorted(state.best.items()):
        line = f"Best {name}: {best.value:.6g} at step {best.step}"
        lines.append(
            f"{line}, in {locate(best.checkpoint)}" if best.checkpoint else f"{line}, not saved"
        )
    if not state.healthy:
        lines.append(f"Resumes from {locate(resumable)}" if resumable else "Nothing to resume from")
    return "\n".join(lines)


class Throughput:
    """Steps a second since the last reading, without the time spent evaluating and saving."""

    def __init__(self, step: int) -> None:
        self._step, self._since = step, perf_counter()

    def exclude(self, seconds: float) -> None:
        self._since += seconds

    def read(self, step: int) -> dict[str, float]:
        now = perf_counter()
        if step <= self._step or now <= self._since:
            return {}
        rate = (step - self._step) / (now - self._since)
        self._step, self._since = step, now
        return {"throughput/steps_per_second": rate}
