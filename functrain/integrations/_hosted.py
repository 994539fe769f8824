"""What a user sees of a policy inside a host: its options, its state and its checkpoints."""

import os
import re
import signal
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.lookup import find
from functrain.checkpoint.resume import newest_sound
from functrain.checkpoint.store import Export
from functrain.checkpoint.survey import Survey
from functrain.core.effects import EnterStage
from functrain.core.events import Event
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, check_policy
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.integrations._stages import StageHandler
from functrain.runtime.evaluators import Evaluator, check_evaluators
from functrain.runtime.handlers import Handler, check_handlers
from functrain.runtime.run import Run
from functrain.runtime.watchdog import check_stall_seconds
from functrain.serialization.objects import check_objects
from functrain.storage import lock as folders
from functrain.trackers import TensorBoard, Tracker
from functrain.trackers.report import Summary

# Hosts call their weights files model.safetensors, model_1.safetensors and so on.
_HOSTS_FILE = re.compile(r"(adapter_)?model(_\d+)?", re.IGNORECASE)


class Hosted(ABC):
    """The half of `Embedding` that faces the user. The other half faces the host."""

    #: The file inside a checkpoint's folder that the host loads, if it does not load the folder.
    checkpoint_file = ""

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        *,
        objects: Mapping[str, Any] | None = None,
        evaluate: Evaluator | Mapping[str, Evaluator] | None = None,
        handlers: Mapping[type, Handler] | None = None,
        trackers: Iterable[Tracker] | None = None,
        config: Any = None,
        fresh: bool = False,
        sync_every: int | None = None,
        export: Export | None = None,
        signals: Iterable[int] = (signal.SIGTERM, signal.SIGINT),
        on_signal: Literal["exit", "continue"] | Callable[[TrainState], object] = "exit",
        on_change: Literal["warn", "error"] = "warn",
        stall_seconds: float | None = None,
    ) -> None:
        check_policy("policy", policy)
        self.folder = self._given_folder = folders.local(folder)
        self._policy, self._extras = policy, check_objects({} if objects is None else objects)
        check_names(self._extras, {})
        check_evaluators(evaluate, policy)
        self._evaluators, handlers = evaluate, check_handlers(handlers)
        self._stage_handler: StageHandler | None = None
        if EnterStage in handlers:
            self._stage_handler = StageHandler(handlers[EnterStage], self.after_entering)
            handlers[EnterStage] = self._stage_handler
        self._options: dict[str, Any] = {
            "handlers": handlers,
            "trackers": [TensorBoard(), Summary()] if trackers is None else trackers,
            "config": config,
            "fresh": fresh,
            "sync_every": sync_every,
            "export": export,
            "signals": signals,
            "on_signal": on_signal,
            "on_change": on_change,
            "stall_seconds": check_stall_seconds(stall_seconds),
        }
        self._hosted_run: Run | None = None
        self._state = TrainState()
        self._loaded: Mapping[str, Any] | None = None
        self._last_record: dict[str, Any] = {}

    @abstractmethod
    def halt(self) -> None:
        """Make the host leave its loop before the next update. It may be called again."""

    def after_entering(self) -> None:
        """The handler of `EnterStage` has run, and may have unfrozen weights or added a group."""
        return

    @property
    def state(self) -> TrainState:
        """The policy's state, as of now. While the host trains, it may be set to an edited one."""
        run = self._hosted_run
        return run.driver.state if run and run.driver else self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._running().driver_at(state)

    def latest_checkpoint(self) -> str | None:
        """What the host should load to resume: the newest sound checkpoint, or None."""
        if self._options["fresh"] and self.folder == self._given_folder:
            return None
        catalog = Catalog(self.folder)
        chosen, damaged = newest_sound(Survey(catalog), self._extras)
        for problem in damaged.values():
            warnings.warn(f"ignoring a damaged checkpoint: {problem}", stacklevel=2)
        return str(catalog.path(chosen.name) / self.checkpoint_file) if chosen else None

    def best_checkpoint(self, monitor: Monitor | str | None = None) -> str:
        """What the host should load for the best weights, by `monitor` if there are several."""
        catalog = Catalog(self.folder)
        return str(catalog.path(find(catalog, "best", monitor).name) / self.checkpoint_file)

    def log(self, values: Mapping[str, Any]) -> None:
        """Log `values` at this step: numbers, groups, text, figures, `Image`s, or tensors."""
        self._running().log(values)

    def dispatch(self, event: Event) -> None:
        """Reduce an `event` of your own, on every rank."""
        self._heed(self._running().dispatch(self.state, event))

    def _heed(self, state: TrainState) -> None:
        if state.stopped:
            self.halt()

    def _running(self) -> Run:
        if self._hosted_run is None:
            raise ConfigError(f"this works only while the host trains with {type(self).__name__}")
        return self._hosted_run


def check_names(extras: Mapping[str, Any], hosted: Mapping[str, Any]) -> None:
    for name in extras:
        if name in hosted or _HOSTS_FILE.fullmatch(name):
            raise ConfigError(
                f"the name {name!r} is for what the host saves, and objects[{name!r}] is "
                "something else. Hand it to the host, or give it another name."
            )
