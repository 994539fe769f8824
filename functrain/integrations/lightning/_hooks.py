"""A Trainer's other hooks: which there are, and what they change."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from functrain.core.checks import unused
from functrain.serialization.tree import tensors_in
from functrain.tensors.param_groups import Optimizers
from functrain.trackers.lightning_packages import classes

PACKAGES = ("lightning", "pytorch_lightning")
EPOCH_END = "on_train_epoch_end"
_ACCUMULATION = "accumulate_grad_batches"


def callbacks(trainer: Any) -> list[Any]:
    return list(trainer.callbacks)


def finetuners(trainer: Any) -> list[Any]:
    kinds = classes("pytorch.callbacks.BaseFinetuning")
    return [each for each in trainer.callbacks if isinstance(each, kinds)]


def has_plateau(trainer: Any, interval: str) -> bool:
    """Whether Lightning itself steps such a scheduler."""
    configs = (
        trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else ()
    )
    return any(each.reduce_on_plateau and each.interval == interval for each in configs)


def at_epoch_end(trainer: Any) -> dict[str, Any]:
    """Those that do something then, in Lightning's order, under names that a resume has too."""
    monitoring = (
        *classes("pytorch.callbacks.EarlyStopping"),
        *classes("pytorch.callbacks.Checkpoint"),
    )
    owners = sorted(
        [*trainer.callbacks, trainer.lightning_module],
        key=lambda each: isinstance(each, monitoring),
    )
    bases = (*classes("pytorch.Callback"), *classes("pytorch.LightningModule"))
    idle = [getattr(each, EPOCH_END) for each in bases]
    found: dict[str, Any] = {}
    for owner in owners:
        is_idle = getattr(getattr(owner, EPOCH_END), "__func__", None) in idle
        if not (is_idle or isinstance(owner, classes("pytorch.callbacks.ProgressBar"))):
            name = "module" if owner is trainer.lightning_module else type(owner).__name__
            found[unused(name, found)] = owner
    return found


def switches(trainer: Any) -> dict[str, Any]:
    """What a hook may set as an epoch starts, and no checkpoint has."""
    found = {_ACCUMULATION: trainer.accumulate_grad_batches}
    for path, layer in trainer.lightning_module.named_modules():
        names = (each for each in ("training", "track_running_stats") if each in vars(layer))
        found |= {f"{path}:{name}": getattr(layer, name) for name in names}
    return found


def set_switches(trainer: Any, values: Mapping[str, Any]) -> None:
    layers = dict(trainer.lightning_module.named_modules())
    for key, value in values.items():
        path, _, name = key.rpartition(":")
        if (owner := trainer if key == _ACCUMULATION else layers.get(path)) is not None:
            setattr(owner, name, value)


def roll_back_averages(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """A callback that keeps weights would still have those that a rollback undoes."""
    savers = classes("pytorch.callbacks.Checkpoint")
    for callback in (each for each in trainer.callbacks if not isinstance(each, savers)):
        saved = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        if any(each.ndim and each.is_floating_point() for _, each in tensors_in(saved)):
            callback.load_state_dict(saved)
        if any(each.__name__ == "WeightAveraging" for each in type(callback).__mro__):  # from 2.6
            callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)


class Snapshot:
    """The schedulers and the callbacks, before Lightning ends an epoch that a stop has cut short.

    If the run goes on, that epoch will have its real end.
    """

    def __init__(self, trainer: Any, own: object) -> None:
        savers = classes("pytorch.callbacks.Checkpoint")
        others = (e for e in trainer.callbacks if e is not own and not isinstance(e, savers))
        self._callbacks = deepcopy({each.state_key: each.state_dict() for each in others})
        self._schedulers = deepcopy(
            [e.scheduler.state_dict() for e in trainer.lr_scheduler_configs]
        )
        self._optimizers = Optimizers({str(n): each for n, each in enumerate(trainer.optimizers)})
        self._settings = self._optimizers.settings()

    @contextmanager
    def rates_put_back(self) -> Iterator[None]:
        now = self._optimizers.settings()
        self._optimizers.put_back(self._settings)
        try:
            yield
        finally:
            self._optimizers.put_back(now)

    def put_into(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["callbacks"] |= {key: each for key, each in self._callbacks.items() if each}
        checkpoint["lr_schedulers"] = self._schedulers
