"""A module's weights under their plain names, whatever wraps it or its children."""

import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from functrain.tensors.torch_private import (
    CHECKPOINTED_CHILD,
    COMPILED_CHILD,
    LAYER_VERSIONS,
    children_of,
)


def _wrapped_child(module: nn.Module) -> str | None:
    # By type, since a model may have a real child called "module".
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    wrappers = (COMPILED_CHILD, CHECKPOINTED_CHILD)
    return next((name for name in wrappers if name in children_of(module)), None)


def plain_name(root: nn.Module, name: str) -> str:
    """A parameter's or buffer's name without the parts that DDP and torch.compile add."""
    module: nn.Module | None = root
    parts = []
    for part in name.split("."):
        # Some wrappers take themselves out of the names already.
        while module is not None and (inner := _wrapped_child(module)) not in (None, part):
            module = children_of(module)[str(inner)]
        if module is None or _wrapped_child(module) != part:
            parts.append(part)
        module = None if module is None else children_of(module).get(part)
    return ".".join(parts)


def plain_state_dict(module: nn.Module) -> dict[str, Any]:
    return {plain_name(module, key): value for key, value in module.state_dict().items()}


def load_plain_state_dict(module: nn.Module, weights: Mapping[str, Any]) -> None:
    current = module.state_dict()
    wrapped = OrderedDict((key, weights[plain_name(module, key)]) for key in current)
    # Without their versions, layers would convert the weights as if from an old torch.
    setattr(wrapped, LAYER_VERSIONS, getattr(current, LAYER_VERSIONS, None))
    module.load_state_dict(wrapped)


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """Afterwards, put each submodule back in its own mode, so a frozen BatchNorm stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        # Through train(), which layers may override. Parents come first, so children prevail.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def reshard(model: nn.Module) -> None:
    """FSDP keeps gathered copies of some weights after an evaluation, which would go stale."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
