"""Policies on an Ignite `Engine`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from functrain.core import checks
from functrain.core.reducer import Policy
from functrain.distributed.dtensor import is_sharded
from functrain.errors import ConfigError, EffectError, MetricError
from functrain.integrations import Embedding
from functrain.integrations._hosts import requires
from functrain.runtime.evaluation import Evaluator
from functrain.serialization.companions import is_companion
from functrain.serialization.objects import check_objects, holds_weights, is_optimizer

with requires("ignite", "ignite"):
    from ignite import distributed
    from ignite.engine import Engine, Events
    from ignite.handlers import Checkpoint

__all__ = ["PolicyHandler"]


class PolicyHandler(Embedding):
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
    how_to_resume = (
        "To resume, call Checkpoint.load_objects(handler.to_save, handler.latest_checkpoint())."
    )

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

    def attach(self, engine: Engine) -> None:
        """Drive `engine`, the one that trains, whenever it runs."""
        if not isinstance(engine, Engine):
            raise ConfigError(f"attach() takes the Engine that trains, got {engine!r:.80}")
        if self._engine is not None:
            raise ConfigError("this PolicyHandler is attached already. Make another one.")
        self._engine, run = engine, engine.run
        engine.add_event_handler(Events.STARTED, self._on_started)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._on_iteration)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.end_epoch)
        engine.add_event_handler(Events.TERMINATE | Events.COMPLETED, self._on_end)

        # A handler of EXCEPTION_RAISED would take the decision to raise away from the user's own.
        def guarded_run(*args: Any, **kwargs: Any) -> Any:
            self._loaded_iteration = engine.state.iteration
            with self.closing_on_error():
                return run(*args, **kwargs)

        engine.run = guarded_run  # type: ignore[method-assign]

    @property
    def to_save(self) -> dict[str, Any]:
        """All that a checkpoint has, as `Checkpoint` and `Checkpoint.load_objects` take it."""
        if self._engine is None:
            raise ConfigError("call attach(engine) first, since the engine is saved too")
        # Ignite loads in this order, and the stages must be entered before the optimizer loads.
        return {"functrain": self, **self._objects, "trainer": self._engine}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Enter the stages that `state_dict` has reached, and make the next run go on from it."""
        self.enter_stages(state_dict, self._objects)
        super().load_state_dict(state_dict)

    def _on_started(self, engine: Engine) -> None:
        state = engine.state
        if self.will_resume and self._loaded_iteration > state.iteration:
            # An engine that was loaded at its limit begins again from iteration 0.
            state.iteration = self._loaded_iteration
            state.epoch = state.iteration // (state.epoch_length or 1)
        if not self.policy_evaluates:
            # Last, so that an epoch's checkpoint has what the user's handlers pass to evaluated().
            engine.remove_event_handler(self.end_epoch, Events.EPOCH_COMPLETED)
            engine.add_event_handler(Events.EPOCH_COMPLETED, self.end_epoch)
        for name, each in self._objects.items():
            _refuse_shards(name, each)
        # create_supervised_trainer(scaler=True) keeps its own in the engine's state.
        known = (*self._objects.values(), getattr(state, "scaler", None))
        scaler = next((each for each in known if isinstance(each, torch.amp.GradScaler)), None)
        self.start(self._objects, resumed=state.iteration > 0, scaler=scaler)

    def _on_iteration(self, engine: Engine) -> None:
        length = engine.state.epoch_length
        self.step(
            _as_metrics(self._output_transform(engine.state.output)),
            updated=None,
            last=bool(length and engine.state.iteration % length == 0),
        )

    def _on_end(self, engine: Engine) -> None:
        if self.is_running:
            self.finish()

    def halt(self) -> None:
        self.to_save["trainer"].terminate()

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
        Checkpoint(to_save, write)(self.to_save["trainer"])

    def restore(self, folder: Path, weights_only: bool) -> None:
        # Verified against its manifest just now, and the user's objects may have saved anything.
        saved = torch.load(folder / self.checkpoint_file, map_location="cpu", weights_only=False)
        optimizers = {name: each for name, each in self._objects.items() if is_optimizer(each)}
        companions = {name: each for name, each in self._companions().items() if name in saved}
        others = companions if weights_only else optimizers
        Checkpoint.load_objects(self._weights() | others, saved)

    def _weights(self) -> dict[str, Any]:
        return {name: each for name, each in self._objects.items() if holds_weights(name, each)}

    def _companions(self) -> dict[str, Any]:
        return {name: each for name, each in self._objects.items() if is_companion(name, each)}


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
