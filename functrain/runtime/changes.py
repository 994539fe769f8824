"""How a resumed program differs from the one that saved, and what the live check may expect."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from functrain.checkpoint.store import Resumed
from functrain.core.config import config_changes
from functrain.core.description import as_text, describe, shown
from functrain.core.effects import SetRate
from functrain.core.events import RunStarted
from functrain.core.reducer import Policy, members, reduce
from functrain.errors import ConfigError, ResumeWarning
from functrain.journal.reader import events_after, notes_backwards
from functrain.journal.repetition import Repetition

_MOST_SHOWN = 8
# Relative. A GPU sums in no fixed order, and half precision magnifies that within a few steps.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-4, 5e-3


def compare(
    resumed: Resumed,
    folder: Path,
    config: Mapping[str, Any],
    policy: Policy,
    on_change: str,
    *,
    is_moved: bool,
) -> Repetition | None:
    """Report a changed config, and return the check of the steps that are about to be repeated.

    `is_moved` says that the ranks or the batches have changed.
    """
    position, then = resumed.bookmarks.get("journal"), resumed.bookmarks
    if position and "config" not in then:  # format 1 has it in the journal only
        starts = notes_backwards(folder, "start")
        then = next((each for each in starts if each["segment"] == position["segment"]), {})
    if changes := _config_changes(then.get("config"), config):
        more = f", and {len(changes) - _MOST_SHOWN} more" if len(changes) > _MOST_SHOWN else ""
        message = (
            f"the run in {folder} was saved with another config: {'; '.join(changes[:_MOST_SHOWN])}"
            f"{more}. It resumes from step {resumed.state.step}, so what it has done so far was "
            "done with the old one. For a new run, pass fresh=True or choose another folder."
        )
        if on_change == "error":
            raise ConfigError(f"{message} To go on all the same, pass on_change='warn'.")
        warnings.warn(message, ResumeWarning, stacklevel=2)
    if not position:
        return None
    old = [as_text(each) for each in then.get("policy", ())]  # which older runs have as text
    is_excused = changes or is_moved or _has_new_schedule(policy, old, resumed)
    tolerance = _GPU_TOLERANCE if torch.accelerator.is_available() else _CPU_TOLERANCE
    # A plateau's factor moves the rate too, and dropping a schedule does.
    same_rates = resumed.state.schedule.value is None or {*old} == {*map(as_text, describe(policy))}
    events = events_after(folder, position)
    step = resumed.state.step
    return Repetition(step, events, None if is_excused else tolerance, same_rates=same_rates)


def _config_changes(then: Any, now: Mapping[str, Any]) -> list[str]:
    if not then or not now or not isinstance(then, Mapping):
        return []  # a script that gives no config makes no claim
    changes = config_changes(then, now)
    return [f"{key!r} was {old!r:.80} and is {new!r:.80}" for key, (old, new) in changes.items()]


def _has_new_schedule(policy: Policy, old: Sequence[str], resumed: Resumed) -> bool:
    new = (each for each in members(policy) if shown(each) not in old)
    effects = (effect for each in new for effect in reduce(each, resumed.state, RunStarted())[1])
    return any(isinstance(effect, SetRate) for effect in effects)
