"""What the commands share in reading a command line."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

Command = Callable[[Namespace], int]  # gives the exit status
NewCommand = Callable[[str, Command, str], ArgumentParser]


def new_command(commands: Any, name: str, command: Command, summary: str) -> ArgumentParser:
    description = summary.capitalize() + "."
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=description)
    parser.set_defaults(command=command)
    return parser


def step_or_name(text: str) -> int | str:
    return int(text) if text.isascii() and text.isdecimal() else text
