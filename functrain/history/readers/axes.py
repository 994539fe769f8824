"""What other tools call the column that numbers their rows. All names here are plain names."""

from collections.abc import Iterable

#: What a first column is called that has no name.
INDEX = "nameless_index"
EPOCH_NAMES = ("epoch", "epochs")

# In order of preference. Each may also follow a group, as in stable-baselines3's "time/".
_USUAL = ("step", "steps", "global_step", "trainer/global_step", "iteration", "iter", "update")
_STEP_NAMES = (
    *_USUAL,
    *("global_steps", "current_steps", "current_step", "train_step", "training_step"),
    *("total_timesteps", "timesteps_total", "timesteps", "timestep", "env_steps", "env_step"),
    *("num_updates", "updates", "training_iteration", "iterations", "iters", "iter_num", "itr"),
)


def is_epoch(name: str) -> bool:
    return name.rpartition("/")[2] in EPOCH_NAMES


def is_step(name: str) -> bool:
    return name.rpartition("/")[2] in _STEP_NAMES


def ranked(names: Iterable[str]) -> list[str]:
    """Those of `names` that may number a log, the likeliest first. Steps come before epochs."""
    order = (*_STEP_NAMES, *EPOCH_NAMES)

    def rank(name: str) -> tuple[bool, bool, int]:
        known = name if name in order else name.rpartition("/")[2]
        return is_epoch(name), name not in _USUAL, 2 * order.index(known) + (known != name)

    return sorted((name for name in names if is_step(name) or is_epoch(name)), key=rank)


def table_axis(names: Iterable[str]) -> str | None:
    """A table is chosen by its header alone, so a plain epoch is safer than a rarer step."""
    found = ranked(names)
    return min(found, key=lambda name: name not in (*_USUAL, *EPOCH_NAMES), default=None)
