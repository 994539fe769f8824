"""The `functrain` command. Only `export`, or a policy's own file, imports torch."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial

from functrain.cli import compare, replay, runs, steering
from functrain.cli.arguments import new_command
from functrain.cli.terminal import complain
from functrain.errors import FunctrainError
from functrain.version import __version__

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its status: 0, 1 for damage or no answer, or 2 for an error."""
    parser = argparse.ArgumentParser(
        prog="functrain", description="Look into training runs, steer them, and replay policies."
    )
    parser.add_argument("--version", action="version", version=f"functrain {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (replay, runs, compare, steering):
        module.add_commands(partial(new_command, commands))
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            status: int = options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (FunctrainError, OSError) as error:
        complain(f"functrain: error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    return status
