"""A runner for an `Accelerator`, and trackers in both directions."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from torch import nn

from functrain.checkpoint.objects import check_objects, holds_weights
from functrain.core.events import SKIPPED
from functrain.core.reducer import Policy
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.integrations._checkpoints import Host
from functrain.integrations._extras import requires
from functrain.integrations._runner import HostRunner

with requires("accelerate", "accelerate"):
    from accelerate import Accelerator

from functrain.trackers.accelerate_trackers import TensorBoardTracker, as_tracker

__all__ = ["Runner", "TensorBoardTracker", "as_tracker"]

# A file of its own, since register_for_checkpointing knows its objects by position alone.
_FILE = "functrain.json"
_NOT_HERE = ("background", "storage", "storage_options", "group", "io_ranks")


class Runner(HostRunner):
    """A `functrain.Runner` whose checkpoints are those of `accelerator.save_state`.

    Pass `objects` as `accelerator.prepare` returned them, and call `step` after every batch: it
    counts those in which `accelerator.sync_gradients` was true. `start` resumes from the newest
    checkpoint, unless `accelerator.load_state` has loaded another inside the `with` block.

    >>> import tempfile
    >>> from functrain import policies
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with Runner(Accelerator(), policies.stop_after(steps=1), folder, trackers=[]) as runner:
    ...         state = runner.finish(runner.step(runner.start(), {"loss": 0.5}))
    >>> state.stopped.message
    'reached 1 step'
    """

    def __init__(
        self,
        accelerator: Accelerator,
        policy: Policy,
        folder: str | os.PathLike[str],
        *,
        objects: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        _check(accelerator, options)
        self._accelerator, self._hooks = accelerator, list[Any]()
        named = check_objects({} if objects is None else objects)
        hosted = {name: each for name, each in named.items() if _is_saved_by(accelerator, each)}
        advice = "To resume, leave the loading to start()."
        host = Host(hosted, self._save, self._restore, advice)
        extras = {name: each for name, each in named.items() if name not in hosted}
        super().__init__(policy, folder, host, objects=extras, **options)

    def __enter__(self) -> Self:
        super().__enter__()
        self._hooks += [
            self._accelerator.register_save_state_pre_hook(self._write_record),
            self._accelerator.register_load_state_pre_hook(self._read_record),
        ]
        return self

    def __exit__(self, *exception: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        super().__exit__(*exception)

    def start(self) -> TrainState:
        """Load the newest sound checkpoint, if any, dispatch `RunStarted`, and return the state."""
        if self._phase == "entered" and self._checkpointer.loaded is None:
            catalog = self._checkpointer.catalog
            if name := self._on_main(catalog.newest_sound):
                self._accelerator.load_state(str(catalog.path(name)))
        return super().start()

    def step(self, state: TrainState, metrics: Mapping[str, Any] | None = None) -> TrainState:
        """Report a batch. An update's metrics are the means over its batches."""
        accelerator = self._accelerator
        if not accelerator.sync_gradients:
            self._running(state)
            self._add_batch(metrics)
            return state
        if accelerator.scaler is not None:
            metrics = {SKIPPED: float(accelerator.optimizer_step_was_skipped), **(metrics or {})}
        return super().step(state, metrics)

    def _write_record(self, models: object, weights: object, folder: str) -> None:
        if self.is_main and self._latest_state is not None:
            Path(folder, _FILE).write_text(json.dumps(self._record(), indent=2), encoding="utf-8")

    def _read_record(self, models: object, folder: str) -> None:
        if self._phase == "entered" and (path := Path(folder, _FILE)).exists():
            self._resume_from(json.loads(path.read_bytes()))

    def _save(self, folder: Path, weights_only: bool) -> None:
        left_out = ("_optimizers", "_schedulers", "_dataloaders") if weights_only else ()
        with _swapped(self._accelerator, {name: [] for name in left_out}):
            self._accelerator.save_state(str(folder))

    def _restore(self, folder: Path, weights_only: bool) -> None:
        """`load_state` takes everything back, so what must go forward is hidden from it."""
        accelerator = self._accelerator
        unmoved = SimpleNamespace(load_state_dict=lambda state: None)
        changes: dict[str, Any] = {
            "step": accelerator.step,
            "scaler": None,
            "_schedulers": [],
            "_dataloaders": [],
            "_optimizers": [] if weights_only else accelerator._optimizers,
            "_custom_objects": [
                each if holds_weights("", each) else unmoved for each in accelerator._custom_objects
            ],
        }
        with _swapped(accelerator, changes):
            accelerator.load_state(str(folder))


def _is_saved_by(accelerator: Accelerator, value: object) -> bool:
    """Whether `save_state` covers `value`, which may be inside a wrapper or around one."""
    optimizers = accelerator._optimizers
    inner = (getattr(each, "optimizer", None) for each in optimizers)
    known = (*optimizers, *inner, *accelerator._schedulers, *accelerator._custom_objects)
    if any(value is each for each in (*known, *accelerator._models)):
        return True
    prepared = {id(each) for model in accelerator._models for each in model.parameters()}
    own = {id(each) for each in value.parameters()} if isinstance(value, nn.Module) else set()
    return bool(own) and own <= prepared


@contextmanager
def _swapped(owner: object, changes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in changes}
    vars(owner).update(changes)
    try:
        yield
    finally:
        vars(owner).update(before)


def _check(accelerator: Accelerator, options: Mapping[str, Any]) -> None:
    if not isinstance(accelerator, Accelerator):
        raise ConfigError(f"the first argument must be an Accelerator, got {accelerator!r:.80}")
    if accelerator.project_configuration.automatic_checkpoint_naming:
        raise ConfigError(
            "with automatic_checkpoint_naming, Accelerate names and deletes checkpoints, which is "
            "the policy's work. Turn it off."
        )
    for name in _NOT_HERE:
        if name in options:
            raise ConfigError(f"Accelerate writes these checkpoints, so {name}= cannot apply")
