"""A runner for an `Accelerator`, and trackers in both directions."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from functrain.core.checks import unused
from functrain.core.effects import SetRate
from functrain.core.events import Event
from functrain.core.reducer import Policy
from functrain.core.state import TrainState
from functrain.data.feed import Feed
from functrain.distributed.ranks import Ranks
from functrain.errors import ConfigError, EffectError
from functrain.integrations._adapter import Adapter
from functrain.integrations._hosts import requires
from functrain.integrations.accelerate import _private as private
from functrain.runtime import runner
from functrain.serialization.objects import check_objects, module_of
from functrain.tensors.param_groups import bare
from functrain.trackers import ProgressBar, TensorBoard, Tracker

with requires("accelerate", "accelerate"):
    from accelerate import Accelerator, DistributedType
    from accelerate.scheduler import AcceleratedScheduler

from functrain.integrations.accelerate._fsdp import check_fsdp
from functrain.integrations.accelerate._place import objections
from functrain.trackers.accelerate_trackers import TensorBoardTracker, as_tracker

__all__ = ["Runner", "TensorBoardTracker", "as_tracker"]

# A file of its own, since register_for_checkpointing knows its objects by position alone.
_FILE = "functrain.json"
_NOT_HERE = ("background", "storage", "storage_options", "group", "io_ranks")


class Runner(runner.Runner):
    """A `functrain.Runner` whose checkpoints are those of `accelerator.save_state`.

    Call `step` after every batch: it counts those in which `accelerator.sync_gradients` was true.
    `start` resumes from the newest checkpoint, unless `accelerator.load_state` has loaded another
    inside the `with` block.

    Args:
        accelerator: The one that prepared the model and the optimizer.
        policy: What decides on rates, evaluations, checkpoints and stopping.
        folder: Where the checkpoints and logs go. All ranks must see the same one.
        objects: What to checkpoint, by name, as `accelerator.prepare` returned it.

    The other `options` are those of `Embedding`, but the default `trackers` have a bar.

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
        named = check_objects({} if objects is None else objects)
        self._hosted = {n: each for n, each in named.items() if private.saves(accelerator, each)}
        extras = {name: each for name, each in named.items() if name not in self._hosted}
        self._accelerator, self._hooks = accelerator, list[Any]()
        self._hidden = ExitStack()
        self._feed: Any = None
        self._host = _Host(accelerator, policy, folder, objects=extras, **options)
        self.folder = self._host.folder

    @property
    def is_main(self) -> bool:
        return bool(self._accelerator.is_main_process)

    @property
    def state(self) -> TrainState:
        return self._host.state

    def __enter__(self) -> Self:
        self._host.open_run(self._hosted)
        self.folder = self._host.folder
        # Under FSDP, load_state has loaded the optimizer before it calls a hook.
        self._host.before_loading(None, self._hosted)
        self._hooks += [
            self._accelerator.register_save_state_pre_hook(self._write_record),
            self._accelerator.register_load_state_pre_hook(self._read_record),
        ]
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._hidden.close()
        self._host.close_run(error)

    def _is_running(self) -> bool:
        return self._host.is_running

    def _carry(self, feed: Feed, is_own_loop: bool) -> None:
        self._feed = feed

    def start(self, *, at: TrainState | None = None) -> TrainState:
        host = self._host
        if not self._hooks or host.is_running:
            raise ConfigError("call start() once, inside `with Runner(...) as runner:`")
        if not host.will_resume and (path := Ranks.of().on_main(host.latest_checkpoint)):
            self._before_loading(path)
            self._accelerator.load_state(path)
        self._hidden.close()
        host.has_feed = self._feed is not None
        host.start(self._hosted, feed=self._feed, scaler=self._accelerator.scaler, at=at)
        return host.state

    def step(self, state: TrainState, metrics: Mapping[str, Any] | None = None) -> TrainState:
        """Report a batch with its `metrics`, going on from `state`. An update has their means."""
        accelerator, self._host.state = self._accelerator, state
        self._host.check_place()
        self._host.step(metrics, updated=accelerator.sync_gradients)
        return self._host.state

    def dispatch(self, state: TrainState, event: Event) -> TrainState:
        self._host.state = state
        self._host.dispatch(event)
        return self._host.state

    def log(self, values: Mapping[str, Any]) -> None:
        self._host.log(values)

    def finish(self, state: TrainState) -> TrainState:
        self._host.state = state
        self._host.finish(close=False)
        return self._host.state

    def _write_record(self, models: object, weights: object, folder: str) -> None:
        if self.is_main and self._host.is_running:
            text = json.dumps(self._host.state_dict(), indent=2)
            Path(folder, _FILE).write_text(text, encoding="utf-8")

    def _read_record(self, models: object, folder: str) -> None:
        if (path := Path(folder, _FILE)).exists() and not self._host.is_running:
            saved = json.loads(path.read_bytes())
            self._before_loading(saved)
            self._host.load_state_dict(saved)

    def _before_loading(self, saved: Mapping[str, Any] | str) -> None:
        host = self._host
        self._hidden.close()
        host.before_loading(saved, self._hosted)
        left_out = [
            each for name, each in host.compared(self._hosted).items() if name in host.begins_anew
        ]
        self._hidden.enter_context(private.without(self._accelerator, left_out))


class _Host(Adapter):
    how_to_resume = how_to_prepare = "To resume, leave the loading to start()."
    has_feed = _is_in_mid_epoch = False

    _may_load_streams = True

    def __init__(
        self,
        accelerator: Accelerator,
        *arguments: Any,
        trackers: Iterable[Tracker] | None = None,
        **options: Any,
    ) -> None:
        trackers = [TensorBoard(), ProgressBar()] if trackers is None else trackers
        super().__init__(*arguments, trackers=trackers, **options)
        self._accelerator, self._extras = accelerator, list(options["objects"])
        check_fsdp(accelerator, handles_stages=self.handles_stages)

    def compared(self, objects: Mapping[str, Any]) -> Mapping[str, Any]:
        """All that was prepared is saved, whether or not a policy knows it by a name."""
        found = {
            name: each.scheduler if isinstance(each, AcceleratedScheduler) else each
            for name, each in objects.items()
        }
        known = {id(bare(each)) for each in found.values()}
        has_model = any(module_of(each) is not None for each in found.values())
        for kind, values in private.prepared(self._accelerator).items():
            for each in () if kind == "model" and has_model else values:
                if id(bare(each)) not in known:
                    found[unused(kind, [*found, *self._extras])] = each
        return found

    def also_saved(self) -> Sequence[Any] | None:
        if self._accelerator.distributed_type in (
            DistributedType.DEEPSPEED,
            DistributedType.MEGATRON_LM,
        ):
            return None
        kinds = private.prepared(self._accelerator).values()
        return [*(e for values in kinds for e in values), *private.registered(self._accelerator)]

    def is_repeatable(self, state: TrainState) -> bool:
        """A prepared loader reads ahead, and draws a seed when it skips to its place."""
        return self.has_feed or not (state.batch and private.loaders(self._accelerator))

    def finds_its_place(self) -> bool:
        return bool(private.loaders(self._accelerator) or private.registered(self._accelerator))

    def seek(self, state: TrainState, is_own: bool) -> list[str]:
        self._is_in_mid_epoch = bool(state.batch) and not self.has_feed
        return []

    def check_place(self) -> None:
        """At each batch. Only the first shows which loader the loop reads, and how."""
        if self._is_in_mid_epoch and self.state.batch:
            loader = self._accelerator.gradient_state.active_dataloader
            self.refuse_data(objections(loader, self.state))
        self._is_in_mid_epoch = False

    def set_rate(self, effect: SetRate) -> None:
        """With no optimizer at all, the loop reads `state.lr`."""
        if private.prepared(self._accelerator)["optimizer"] or effect != SetRate(effect.value):
            raise EffectError(
                f"a policy sets {effect.setting!r}, and objects has no optimizer to set it on. "
                "Pass objects={..., 'optimizer': optimizer}."
            )

    def evaluate(self) -> Mapping[str, Any]:
        raise EffectError("a policy asks for an evaluation, but the runner has no evaluator")

    def save(self, folder: Path, weights_only: bool) -> None:
        private.save_state(self._accelerator, str(folder), weights_only)

    def restore(self, folder: Path, weights_only: bool) -> None:
        private.load_tensors(self._accelerator, str(folder), weights_only)

    def halt(self) -> None:
        """The loop is the user's, and reads `state.stopped`."""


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
