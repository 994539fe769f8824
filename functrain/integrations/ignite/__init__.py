"""Policies on an Ignite `Engine`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from inspect import signature
from pathlib import Path
from typing import Any

import optree
import torch

from functrain.core import checks
from functrain.core.reducer import Policy
from functrain.core.state import TrainState
from functrain.distributed.dtensor import is_sharded
from functrain.errors import ConfigError, EffectError, MetricError
from functrain.integrations._adapter import Adapter
from functrain.integrations._hosts import instead_once, numbers_in, requires
from functrain.integrations._loaders import Resumable
from functrain.integrations._notes import Notes
from functrain.integrations.ignite import _private as private
from functrain.integrations.ignite._loading import load_on_host
from functrain.runtime.evaluation import Evaluator
from functrain.serialization import tree
from functrain.serialization.companions import is_companion
from functrain.serialization.objects import check_objects, holds_weights, is_optimizer
from functrain.tensors import rng
from functrain.tensors.param_groups import Optimizers

with requires("ignite", "ignite"):
    from ignite import distributed
    from ignite.engine import DeterministicEngine, Engine, Events
    from ignite.handlers import Checkpoint

__all__ = ["PolicyHandler"]


class PolicyHandler(Adapter):
    """Runs `policy` on the engine given to `attach`, with its checkpoints and logs in `folder`.

    Args:
        policy: What decides on rates, evaluations, checkpoints and stopping.
        folder: Where the checkpoints and logs go. All ranks must see the same one.
        objects: What Ignite's `Checkpoint` saves, by name. A step is an iteration in which one
            of these optimizers stepped.
        evaluate: Returns metrics when a policy asks, as `lambda: evaluator.run(data).metrics`.
            It may also be a dict of such functions, for named evaluations.
        output_transform: Turns the engine's output into the loss, or into a dict of metrics.

    The other `options` are those of `Embedding`. To resume, load `latest_checkpoint()` into
    `to_save` with `Checkpoint.load_objects`.

    >>> from functrain import policies
    >>> model = torch.nn.Linear(1, 1)
    >>> objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    >>> handler = PolicyHandler(policies.stop_after(steps=100), "runs/none-yet", objects=objects)
    >>> handler.attach(Engine(lambda engine, batch: 0.0))
    >>> list(handler.to_save)
    ['functrain', 'model', 'optimizer', 'trainer']
    """

    checkpoint_file = "ignite.pt"
    reader = "Ignite"
    how_to_resume = (
        "To resume, call Checkpoint.load_objects(handler.to_save, handler.latest_checkpoint())."
    )
    how_to_prepare = "Load handler.to_save as it is, since its order matters."

    def __init__(
        self,
        policy: Policy,
        folder: str | os.PathLike[str],
        *,
        objects: Mapping[str, Any],
        evaluate: Evaluator | Mapping[str, Evaluator] | None = None,
        output_transform: Callable[[Any], Any] = lambda output: output,
        **options: Any,
    ) -> None:
        super().__init__(policy, folder, evaluate=evaluate, **options)
        self._objects = check_objects(objects)
        if not any(map(is_optimizer, self._objects.values())):
            raise ConfigError(
                "objects needs the optimizer, since its updates are the policy's steps. "
                f"It has: {sorted(self._objects)}."
            )
        if taken := self._objects.keys() & {"trainer", "functrain"}:
            raise ConfigError(f"attach() adds {min(taken)!r} to what is saved. Leave it out.")
        checks.function("output_transform", output_transform, "a function of the engine's output")
        self._evaluator: Any = evaluate if callable(evaluate) else None
        self._output_transform = output_transform
        self._engine: Engine | None = None
        self._loaded_iteration = 0
        self._changes = ExitStack()
        self._loader: Resumable | None = None

    def attach(self, engine: Engine) -> None:
        """Drive `engine`, the one that trains, whenever it runs."""
        if not isinstance(engine, Engine):
            raise ConfigError(f"attach() takes the Engine that trains, got {engine!r:.80}")
        if self._engine is not None:
            raise ConfigError("this PolicyHandler is attached already. Make another one.")
        self._engine, run = engine, engine.run
        engine.add_event_handler(Events.STARTED, self._on_started)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._on_iteration)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._on_epoch)
        engine.add_event_handler(Events.TERMINATE | Events.COMPLETED, self._on_end)

        # A handler of EXCEPTION_RAISED would take the decision to raise away from the user's own.
        def guarded_run(*args: Any, **kwargs: Any) -> Any:
            self._loaded_iteration = engine.state.iteration
            self._loaded_length = engine.state.epoch_length
            given = signature(run).bind(*args, **kwargs).arguments
            self._is_length_given = given.get("epoch_length") is not None
            with (
                self.closing_on_error(),
                private.firing(engine, self._fire),
                private.reading(engine, self._stand_in),
            ):
                return run(*args, **kwargs)

        engine.run = guarded_run  # type: ignore[method-assign]

    @property
    def _trainer(self) -> Engine:
        if self._engine is None:
            raise ConfigError("call attach(engine) first, since the engine is saved too")
        return self._engine

    @property
    def to_save(self) -> dict[str, Any]:
        """All that a checkpoint has, as `Checkpoint` and `Checkpoint.load_objects` take it."""
        # Ignite loads in this order, and functrain must see the objects before they are loaded.
        everything = {"functrain": self, **self._objects, "trainer": self._trainer}
        return _ToSave(everything, lambda: self.begins_anew)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Enter the stages that `state_dict` has reached, and make the next run go on from it."""
        self.before_loading(state_dict, self._objects)
        super().load_state_dict(state_dict)
        if not self.is_running:
            self._changes.close()
            self._changes.enter_context(
                instead_once(self._trainer, "load_state_dict", self._load_engine)
            )

    def _load_engine(self, load: Callable[[Any], None], saved: Mapping[str, Any]) -> None:
        """Ignite cannot load an engine that has yet to learn how long its first epoch is."""
        is_unknown = saved.get("epoch_length") is None and saved.get("iteration")
        load({**saved, "epoch_length": saved["iteration"] + 1} if is_unknown else saved)
        if is_unknown:
            self._trainer.state.epoch_length = None

    def _on_started(self, engine: Engine) -> None:
        state = engine.state
        self._changes.close()
        if self.will_resume and self._loaded_iteration > state.iteration:
            # An engine that was loaded at its limit begins again from iteration 0.
            state.iteration = self._loaded_iteration
            state.epoch = state.iteration // (state.epoch_length or 1)
        for name, each in self._objects.items():
            _refuse_shards(name, each)
        length = self._loaded_length or state.epoch_length
        self._done = state.iteration % length if length else state.iteration
        self._is_in_last_hooks, self._loader = False, None
        # create_supervised_trainer(scaler=True) keeps its own in the engine's state.
        known = (*self._objects.values(), getattr(state, "scaler", None))
        scaler = next((each for each in known if isinstance(each, torch.amp.GradScaler)), None)
        self.start(self._objects, resumed=state.iteration > 0, scaler=scaler)

    def _stand_in(self, data: Any, saved: Any = None) -> Any:
        if data is None or isinstance(self._trainer, DeterministicEngine):  # which finds its place
            return data
        if self._loader is None or self._loader.loader is not data:
            self._loader = Resumable(data, list(self._objects.values()), saved)
        return self._loader

    def notes(self) -> Notes:
        place = self.saved_notes.get("loader") if self._loader is None else self._loader.place()
        metrics = optree.tree_map(float, numbers_in(self._trainer.state.metrics))
        return {"done": self._done, "loader": place, "metrics": metrics}

    def seek(self, state: TrainState, is_own: bool) -> list[str]:
        engine, done = self._trainer, self.saved_notes.get("done", self._done)
        self._stand_in(engine.state.dataloader, self.saved_notes.get("loader"))
        problems, then = [], self._loaded_length
        if (loader := self._loader) is not None:
            if not self._is_length_given:  # Ignite would keep that of the checkpoint
                engine.state.epoch_length = loader.length_in_place_of(engine.state.epoch_length)
            problems = loader.go_on(done, is_own=is_own, knows_epoch=False)
        now = engine.state.epoch_length
        return problems or [f"epoch_length: {then} -> {now}"] * bool(done and now and now <= done)

    def is_repeatable(self, state: TrainState) -> bool:
        return self._loader is None or self._loader.is_repeatable

    def make_up(self) -> None:
        """The engine's counters now, and the handlers once those of `STARTED` have been called."""
        engine, state = self._trainer, self._trainer.state
        if not state.iteration:
            return
        self._done = 0 if self._begins_anew else self.saved_notes.get("done", self._done)
        state.metrics = {**self.saved_notes.get("metrics", {}), **state.metrics}
        state.epoch = self.state.epoch + self.epoch_is_over
        if state.epoch_length and (self._begins_anew or state.epoch_length != self._loaded_length):
            state.iteration = state.epoch * state.epoch_length + self._done
        if self._begins_anew and self._loader is not None:
            self._loader.begin_anew()
        private.go_on_from(engine, self._done)

    @property
    def _begins_anew(self) -> bool:
        return self.has_accepted("data")

    # The engine's events.

    def _fire(self, fire: Callable[..., None], event: Any, *args: Any, **kwargs: Any) -> None:
        engine = self._trainer
        if event == Events.STARTED:
            self._start_engine()
        elif not self.is_running:
            fire(event, *args, **kwargs)
        elif event == Events.ITERATION_COMPLETED:
            self._rest: list[Any] = [call for _, call in private.handlers(engine, event)]
            while self._rest:
                self._rest.pop(0)()
            self.early = []
        elif event == Events.EPOCH_COMPLETED:
            self._complete_epoch(self._epoch_handlers())
        elif event == Events.EPOCH_STARTED and self._done:
            # Its handlers have had this epoch. What they set and no checkpoint has is still needed.
            with (
                self.repeating(),
                _unchanged(self._objects if private.handlers(engine, event) else {}),
            ):
                fire(event, *args, **kwargs)
        else:
            fire(event, *args, **kwargs)

    def _start_engine(self) -> None:
        streams = None
        for _, call in private.handlers(self._trainer, Events.STARTED):
            call()
            if streams is None and self.is_running and self._trainer.state.iteration:
                streams = rng.capture()
        if streams is None:
            return
        rng.restore(streams, same_process=True)
        if self.state.healthy and (self.owed or self.epoch_is_over):
            self._complete_epoch(self.owed)

    def _on_iteration(self, engine: Engine) -> None:
        self._done += 1
        if is_last := self._done == engine.state.epoch_length:
            self._done, self.owed = 0, self._epoch_handlers()
            self._is_in_last_hooks = True
            if self.owed:
                self.expect_hooks_with_memory()
        self.early = self._rest  # the same list, so that each is called once
        output = self._output_transform(engine.state.output)
        self.step(_as_metrics(output), updated=None, last=is_last)

    def _epoch_handlers(self) -> list[str]:
        """The names of the user's. A progress bar's have nothing that a resume needs."""
        found = private.named_handlers(self._trainer, Events.EPOCH_COMPLETED)
        return [
            name
            for name, (handler, _) in found.items()
            if handler != self._on_epoch and not name.startswith("ProgressBar.")
        ]

    def _complete_epoch(self, owed: list[str]) -> None:
        """A policy's evaluation comes at the handler's place, and the epoch's checkpoint last."""
        is_resumed = not self._is_in_last_hooks and owed is self.owed
        self._done, self.owed, self._is_in_last_hooks = 0, owed, True
        self._has_ended = is_resumed and not self.epoch_is_over
        if owed:
            self.expect_hooks_with_memory()
        found = private.named_handlers(self._trainer, Events.EPOCH_COMPLETED)
        for name, (handler, call) in found.items():
            if name in owed:
                with self.paying(name):
                    call()
            elif handler == self._on_epoch or not is_resumed:
                call()
        self.owed, self._is_in_last_hooks = [], False
        self.after_hooks(ends_epoch=not self._has_ended)
        if self.state.stopped:
            self.halt()

    def _on_epoch(self, engine: Engine) -> None:
        if self.is_running and self.policy_evaluates and not self._has_ended:
            self._has_ended = True
            self.end_epoch()

    def _on_end(self, engine: Engine) -> None:
        if self.is_running:
            self.finish()

    def after_close(self) -> None:
        if self._loader is not None:
            self._loader.end_pass()

    def halt(self) -> None:
        # Ignite would leave out the handlers of an epoch whose last step is the run's.
        if not (self._is_in_last_hooks and self.state.healthy):
            self._trainer.terminate()

    # The effects.

    def evaluate(self) -> Mapping[str, Any]:
        if self._evaluator is None:
            raise EffectError(
                "a policy asks for an evaluation, and the PolicyHandler has no evaluator. "
                "Pass evaluate=lambda: evaluator.run(loader).metrics."
            )
        metrics: Mapping[str, Any] = self._evaluator()
        return metrics

    def save(self, folder: Path, weights_only: bool) -> None:
        def write(checkpoint: Mapping[str, Any], *name_and_metadata: object) -> None:
            if distributed.get_rank() == 0:
                torch.save(checkpoint, folder / self.checkpoint_file)

        to_save = self.to_save
        if weights_only:
            to_save = {**self._weights(), **self._companions(), "functrain": self}
        Checkpoint(to_save, write)(self._trainer)

    def restore(self, folder: Path, weights_only: bool) -> None:
        saved, with_devices = load_on_host(folder / self.checkpoint_file)
        optimizers = {name: each for name, each in self._objects.items() if is_optimizer(each)}
        companions = {name: each for name, each in self._companions().items() if name in saved}
        others = companions if weights_only else optimizers
        for name in companions if weights_only else ():
            saved[name] = with_devices(saved[name], distributed.device())
        Checkpoint.load_objects(self._weights() | others, saved)

    def _weights(self) -> dict[str, Any]:
        return {name: each for name, each in self._objects.items() if holds_weights(name, each)}

    def _companions(self) -> dict[str, Any]:
        return {name: each for name, each in self._objects.items() if is_companion(name, each)}


class _ToSave(dict[str, Any]):
    """Ignite fails on an object that is not in the checkpoint, so a load passes over new ones."""

    def __new__(cls, objects: Mapping[str, Any], left_out: Any = None) -> Any:
        # Ignite makes the checkpoint of the same class, and that must be a plain dict.
        return super().__new__(cls) if left_out else dict(objects)

    def __init__(self, objects: Mapping[str, Any], left_out: Callable[[], set[str]]) -> None:
        super().__init__(objects)
        self._left_out = left_out

    def items(self) -> Any:
        return (each for each in super().items() if each[0] not in self._left_out())


@contextmanager
def _unchanged(objects: Mapping[str, Any]) -> Iterator[None]:
    """Whatever the block does to these objects' saved state is undone."""

    def copy(value: Any) -> Any:
        return value.to("cpu", copy=True) if torch.is_tensor(value) else deepcopy(value)

    optimizers = Optimizers(objects)
    settings = optimizers.settings()
    others = {name: each for name, each in objects.items() if not is_optimizer(each)}
    states = {name: optree.tree_map(copy, each.state_dict()) for name, each in others.items()}
    yield
    for name, each in others.items():
        if not tree.is_same(each.state_dict(), states[name]):
            each.load_state_dict(states[name])
    optimizers.put_back(settings)


def _refuse_shards(name: str, value: Any) -> None:
    parameters = value.parameters() if isinstance(value, torch.nn.Module) else ()
    if any(map(is_sharded, parameters)):
        raise ConfigError(
            f"{name!r} is sharded, as by FSDP2 or tensor parallelism, and Ignite's Checkpoint "
            "would keep only the first rank's part of it. Train it with functrain.Runner."
        )


def _as_metrics(output: Any) -> Mapping[str, Any] | None:
    if output is None or isinstance(output, Mapping):
        return output
    if isinstance(output, int | float) or getattr(output, "shape", None) == ():
        return {"loss": output}
    raise MetricError(
        f"the engine's output is a {type(output).__name__}, not a loss or a dict of metrics. "
        "Pass output_transform=, a function that picks them out of it."
    )
