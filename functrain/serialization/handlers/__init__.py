"""A handler for each kind of object. `handler_for` is the one place that tells the kinds apart."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from functrain.serialization.handlers.base import CursorHandler, ObjectHandler, SchedulerHandler
from functrain.serialization.handlers.module import ModuleHandler, TrainableHandler
from functrain.serialization.handlers.optimizer import OptimizerHandler
from functrain.serialization.handlers.weights import OverlayHandler, StackHandler, WeightsHandler
from functrain.serialization.objects import Cursor, Overlay, Stack, holds_weights, is_optimizer
from functrain.serialization.trainable import Trainable


def handler_for(name: str, value: Any) -> ObjectHandler:
    """A new handler. It keeps nothing of the object's state, except from `check` to `load`."""
    kind: type[ObjectHandler]
    match value:
        case Trainable():
            kind = TrainableHandler
        case nn.Module():
            kind = ModuleHandler
        case _ if is_optimizer(value):
            kind = OptimizerHandler
        case Overlay():
            kind = OverlayHandler
        case Stack():
            kind = StackHandler
        case _ if holds_weights(name, value):
            kind = WeightsHandler
        case Cursor():
            kind = CursorHandler
        case LRScheduler():
            kind = SchedulerHandler
        case _:
            kind = ObjectHandler
    return kind(name, value)


def handlers_for(objects: Mapping[str, Any]) -> dict[str, ObjectHandler]:
    return {name: handler_for(name, value) for name, value in objects.items()}
