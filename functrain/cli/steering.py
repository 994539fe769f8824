"""`functrain fork` and `functrain tell`."""

import argparse
from pathlib import Path

from functrain.checkpoint.catalog import Catalog
from functrain.cli.arguments import NewCommand, step_or_name
from functrain.cli.terminal import say
from functrain.core.events import COMMANDS
from functrain.history.forking import fork
from functrain.history.status import read_status
from functrain.journal.commands import tell
from functrain.storage.log_mirror import read_parent


def add_commands(new_command: NewCommand) -> None:
    summary = "make a new run that goes on from another's checkpoint"
    option = new_command("fork", _fork, summary).add_argument
    option("parent", metavar="PARENT", help="a run folder, or its storage's URL")
    option("folder", metavar="FOLDER", help="the new run's folder")
    option(
        "--at", default="latest", type=step_or_name, help="a step, latest (default), best or a name"
    )
    option("--monitor", metavar="NAME", help="whose best, if the run has several")
    option("--storage", metavar="URL", help="the storage= that the new run will have")
    summary = "give a live run a command, and exit with 1 if it has not answered"
    option = new_command("tell", _tell, summary).add_argument
    option("run", metavar="RUN", help="a run folder")
    option("order", metavar="COMMAND", choices=COMMANDS, help=", ".join(COMMANDS))
    option("value", metavar="FACTOR", nargs="?", type=float, help="for scale-rate")
    option(
        "--wait", metavar="SECONDS", type=float, default=10.0, help="for the answer (default 10)"
    )


def _fork(options: argparse.Namespace) -> int:
    folder = fork(
        options.parent, options.folder, options.at, monitor=options.monitor, storage=options.storage
    )
    if parent := read_parent(Catalog(folder).storage):
        say(f"{folder} is a fork of {options.parent} at step {parent.step}. Give it to a Runner.")
    return 0


def _tell(options: argparse.Namespace) -> int:
    step = tell(options.run, options.order, options.value, wait=options.wait)
    if step is not None:
        say(f"The run carried out {options.order} at step {step}.")
        return 0
    is_alive = read_status(Catalog(options.run)).status in ("running", "silent")
    when = "after its next step" if is_alive else "when it is resumed, as it is not running"
    say(f"The run has not answered. It will carry out {options.order} {when}.")
    say(f"To withdraw the command, delete its file in {Path(options.run, 'commands')}.")
    return 1
