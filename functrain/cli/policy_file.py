"""Loads the policy that `--policy file.py:name` points to."""

import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from functrain.core import checks
from functrain.core.reducer import Policy, check_policy
from functrain.core.values import record_fields
from functrain.errors import ConfigError, FunctrainError

_MODULE = "__policy__"


def split_reference(reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise ConfigError(
            f"--policy takes file.py:name, such as train.py:policy, got {reference!r}"
        )
    if not Path(file).is_file():
        raise ConfigError(f"--policy names the file {file!r}, which does not exist")
    return Path(file), name


@contextmanager
def policy_from(reference: str) -> Iterator[tuple[Policy, list[type]]]:
    """Run the file, and give its policy and the event classes that it defines.

    An error in that code, now or during the block, is reported with its line in the file.
    """
    file, name = split_reference(reference)
    folder = str(file.resolve().parent)
    sys.path.insert(0, folder)  # as when the file is run as a script
    try:
        names = runpy.run_path(str(file), run_name=_MODULE)
        if name not in names:
            choices = [key for key, value in names.items() if _could_be_a_policy(value)]
            raise ConfigError(f"{file} has no {name!r}. {checks.alternatives(name, choices)}")
        check_policy(f"{name} in {file}", names[name])
        yield names[name], list(set(filter(_is_record, names.values())))
    except (FunctrainError, OSError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        where = f"{file}, line {lines[-1]}" if lines else f"{name} in {file}"
        raise ConfigError(f"{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def _could_be_a_policy(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_record(value: object) -> bool:
    """The journal stores the fields of attrs classes, dataclasses and named tuples alone."""
    return (
        isinstance(value, type) and value.__module__ == _MODULE and record_fields(value) is not None
    )
