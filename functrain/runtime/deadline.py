"""Tells when a run must be interrupted, to have saved by the time that its job ends."""

import math
import os
import time
from datetime import datetime, timedelta

from functrain.core import checks
from functrain.errors import ConfigError

# For the process to close its logs and exit, and for clocks that disagree.
_SLACK_SECONDS = 5.0
_SAVE_MARGIN = 1.5
# A run that has not saved by this share of its time does so, to learn how long that takes.
_TRIAL_SHARE = 0.1


def unix_time(deadline: float | datetime | None) -> float:
    """Infinity if there is none."""
    if deadline is None:
        # A job whose limit was raised keeps the old time in its environment.
        given = os.environ.get("SLURM_JOB_END_TIME", "")
        return float(given) if given.isdecimal() and float(given) > time.time() else math.inf
    if isinstance(deadline, datetime):
        deadline = deadline.timestamp()
    is_span = isinstance(deadline, timedelta)
    if is_span or (deadline != math.inf and checks.number("deadline", deadline) <= time.time()):
        raise ConfigError(
            f"deadline={deadline!r} {'is no instant' if is_span else 'has passed'}. It is "
            "a Unix time or a datetime, such as "
            "time.time() + 3600. For a limit on the run's whole length, use stop_after(seconds=)."
        )
    return float(deadline)


class Deadline:
    """It learns from the saves, and from the gaps between the looks that the loop gives it."""

    def __init__(self, end: float, *, saves_in_background: bool) -> None:
        self._end, now = end, time.time()
        self._trial = now + (end - now) * _TRIAL_SHARE
        # One may be under way when the last is asked for.
        self._saves_ahead = _SAVE_MARGIN + saves_in_background
        self._save_began = self._longest_save = self._longest_gap = self._evaluation = 0.0
        self._looked: float | None = None

    def begin_save(self) -> None:
        self._save_began, self._trial = time.time(), math.inf

    def end_save(self) -> None:
        """It may be called on the thread that saves."""
        if self._save_began:
            self._longest_save = max(self._longest_save, time.time() - self._save_began)
        self._save_began = 0.0

    def note_aside(self, name: str, seconds: float) -> None:
        self._evaluation = max(self._evaluation, seconds * (name == "evaluation"))
        self._looked = self._looked and self._looked + seconds

    def look(self) -> bool:
        """Whether the next look would come too late. A first step, which may compile, is no gap."""
        now = time.time()
        self._longest_gap, self._looked = max(self._longest_gap, now - (self._looked or now)), now
        return self.is_near(2 * self._longest_gap)

    def is_near(self, work_ahead: float = 0.0) -> bool:
        reserve = self._saves_ahead * self._longest_save + _SLACK_SECONDS
        return time.time() + work_ahead + reserve >= self._end

    def rules_out_an_evaluation(self) -> bool:
        return self.is_near(self._evaluation)

    def takes_a_trial(self) -> bool:
        """True once at most."""
        if is_due := time.time() >= self._trial:
            self._trial = math.inf
        return is_due
