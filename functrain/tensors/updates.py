"""Tells the open runs of each update that is made in this process, whoever makes it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

#: It is given an optimizer that is about to step, or a holder's stand-in for one.
Listener = Callable[[Any], None]

_listeners: list[Listener] = []
_hooks: list[Any] = []


def note_update(optimizer: Any, *arguments: object) -> None:
    if not torch.compiler.is_compiling():
        for listener in _listeners:
            listener(optimizer)


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(note_update))


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if _hooks and not _listeners:
        _hooks.pop().remove()
