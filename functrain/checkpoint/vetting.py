"""What must be true of the objects for a save to be worth making, checked as early as can be."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from functrain.checkpoint import objects as stateful
from functrain.checkpoint import tree
from functrain.core.disk import Kind
from functrain.distributed.sharding import local
from functrain.errors import CheckpointError


class Vetting:
    """`own` are the objects that functrain saves, and `hosted` those that a host saves.

    The run calls each method on every rank, and raises on all if one does. None may make a
    collective.
    """

    def __init__(self, own: Mapping[str, Any], hosted: Mapping[str, Any]) -> None:
        self._own, self._all = own, {**hosted, **own}

    def check_savable(self) -> None:
        """Before anything is loaded, and after the first step, which may create state."""
        for name, value in self._own.items():
            if not stateful.is_lazy(value):
                tree.split(stateful.read(value), repr(name))

    def note_start(self) -> None:
        """The objects are as training will find them, after any resume."""

    def check_save(self, kind: Kind, step: int) -> None:
        """A loss is from before its update, so a NaN gradient can pass every guard unseen."""
        for owner, value in self._all.items():
            for name, parameter in value.named_parameters() if isinstance(value, nn.Module) else ():
                if _is_ruined(parameter):
                    raise CheckpointError(
                        f"{name!r} of {owner!r} holds NaN or infinity at step {step}, so the run "
                        "has diverged and was not saved. Earlier checkpoints are intact. A guard "
                        "can act on this sooner if the step reports grad_norm."
                    )


def _is_ruined(parameter: torch.Tensor) -> bool:
    """Whether a trained parameter has NaN or infinity. Minus infinity alone may be a mask."""
    if not parameter.requires_grad or nn.parameter.is_lazy(parameter):
        return False
    tensor = local(parameter.detach())
    has_maximum = tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_sparse
    return bool(has_maximum and tensor.numel() and not tensor.max() < math.inf)
