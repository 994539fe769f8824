"""A run's options, checked once for a runner and for every host. `Runner` says what they mean."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from attrs import field, fields_dict, frozen

from functrain.checkpoint.checkpointer import Export
from functrain.checkpoint.program import Consent
from functrain.core import checks
from functrain.core.config import leaves
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.runtime.evaluation import Evaluator
from functrain.runtime.handlers import Handler, check_handlers
from functrain.serialization.objects import check_objects
from functrain.trackers.protocol import Tracker


def _patterns(accept: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(accept, Iterable) or isinstance(accept, Mapping):
        raise ConfigError(f"accept must be a list of names, such as ['config.lr'], got {accept!r}")
    names = [accept] if isinstance(accept, str) else accept
    return tuple(checks.text("each name in accept", each) for each in names)


def _objects(objects: Mapping[str, Any] | None) -> dict[str, Any]:
    return check_objects({} if objects is None else objects)


@frozen(kw_only=True)
class Options:
    objects: Mapping[str, Any] = field(default=None, converter=_objects)
    evaluate: Evaluator | Mapping[str, Evaluator] | None = None
    handlers: Mapping[type, Handler] = field(default=None, converter=check_handlers)
    trackers: Iterable[Tracker] | None = None
    config: Any = None
    fresh: bool = False
    sync_every: int | None = None
    export: Export | None = None
    background: bool = False
    storage: str | os.PathLike[str] | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    group: Any = None
    io_ranks: int | None = None
    signals: Iterable[int] = (signal.SIGTERM, signal.SIGINT)
    on_signal: str | Callable[[TrainState], object] = "exit"
    on_change: str = "error"
    accept: Iterable[str] = field(default=(), converter=_patterns)
    stall_seconds: float | None = None
    deadline: float | datetime | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """From the arguments of a constructor that spells some of them out for its users."""
        return cls(**{name: arguments[name] for name in fields_dict(cls) if name in arguments})

    def consent(self, folder: Path, config: Mapping[str, Any]) -> Consent:
        """A job that is queued already can be given more through its environment.

        A config that gives the runner its folder, `fresh` or `accept` must be free to change those.
        """
        more = map(str.strip, os.environ.get("FUNCTRAIN_ACCEPT", "").split(","))
        given = {"fresh": self.fresh, "accept": list(self.accept)}
        own = [
            f"config.{key}"
            for key, value in leaves(config, ".").items()
            if given.get(key.rpartition(".")[2], ...) == value
            or (isinstance(value, str) and value and Path(value).absolute() == folder.absolute())
        ]
        return Consent((*self.accept, *filter(None, more), *own))

    def __attrs_post_init__(self) -> None:
        checks.flag("fresh", self.fresh)
        checks.flag("background", self.background)
        checks.one_of("on_change", self.on_change, ("warn", "error"))
        if not callable(self.on_signal):
            checks.one_of("on_signal", self.on_signal, ("exit", "continue"))
        if self.export is not None:
            checks.function("export", self.export, "a function (folder, state)")
        if self.sync_every is not None:
            checks.whole("sync_every", self.sync_every)
        if self.io_ranks is not None:
            checks.whole("io_ranks", self.io_ranks)
        if self.stall_seconds is not None:
            checks.number("stall_seconds", self.stall_seconds, above=0)
