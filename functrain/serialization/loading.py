"""Putting a verified checkpoint into objects: first whether it fits all, then each in turn."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from functrain.distributed.ranks import Ranks
from functrain.errors import CheckpointError
from functrain.serialization.companions import may_be_companion
from functrain.serialization.handlers import handler_for, handlers_for
from functrain.serialization.handlers.base import Source
from functrain.serialization.layout import (
    ObjectLayout,
    differs_only_in,
    has_numbers,
    is_divided,
    variants,
)
from functrain.serialization.objects import (
    Hinted,
    is_model,
    is_optimizer,
    named_parameters,
)
from functrain.serialization.reshard import Seat
from functrain.serialization.stored import CheckpointFiles, resolve
from functrain.tensors.digests import digest
from functrain.tensors.modules import reshard

_MOST_SHOWN = 5


def load_objects(
    files: CheckpointFiles,
    layouts: Mapping[str, ObjectLayout],
    objects: Mapping[str, Any],
    seat: Seat,
) -> None:
    """Load these objects. None is changed unless all are known to fit."""
    # Models are checked first, for the clearest message, and loaded last, in case another fails.
    handlers = sorted(handlers_for(objects).values(), key=lambda h: not is_model(h.name, h.value))
    for handler in handlers:
        if handler.module is not None:
            reshard(handler.module)
    named = named_parameters(objects)
    with files:
        with ExitStack() as undo:
            undo.callback(_follow_replacements, objects, named)
            source = Source(files, seat, named, undo)
            for handler in handlers:
                if is_optimizer(handler.value):
                    _follow_replacements(objects, named)
                _refuse(handler.check(layouts[handler.name], source), handler.name, files.where)
            undo.pop_all()
        for handler in reversed(handlers):
            with handler.blamed(files.where):
                handler.load()
        _follow_replacements(objects, named)
        for handler in handlers:
            with handler.blamed(files.where):
                handler.finish()


def _refuse(problems: list[str], name: str, where: str) -> None:
    if len(problems) > _MOST_SHOWN:
        problems = [*problems[:_MOST_SHOWN], f"and {len(problems) - _MOST_SHOWN} more"]
    if problems:
        raise CheckpointError(
            f"{where} does not fit {name!r}: {'; '.join(problems)}. Nothing was loaded. Build it "
            "as it was when saved, or start a new run with Runner(..., fresh=True)."
        )


def _follow_replacements(objects: Mapping[str, Any], named: dict[str, torch.Tensor]) -> None:
    """A module may resize itself with a new parameter. Optimizers must not train the old one."""
    now = named_parameters(objects)
    new = {id(old): now[key] for key, old in named.items() if now.get(key, old) is not old}
    for optimizer in filter(is_optimizer, objects.values()) if new else ():
        for parameters in (group.get("params", []) for group in optimizer.param_groups):
            for index, old in enumerate(parameters):
                if id(old) in new:
                    parameters[index] = new[id(old)]
                    if old in getattr(optimizer, "state", ()):
                        optimizer.state[new[id(old)]] = optimizer.state.pop(old)
    named.update(now)


def read_state_dict(files: CheckpointFiles, layout: ObjectLayout) -> Any:
    """One object's state dict, with its tensors where `files` make them."""
    with files:
        return resolve(files.outline(layout))


def restored(
    objects: Mapping[str, Any], layouts: Mapping[str, ObjectLayout], *, weights_only: bool
) -> dict[str, Any]:
    """The objects that a rollback loads, or with `weights_only` a return to the best."""

    def is_restored(name: str, value: Any, layout: ObjectLayout) -> bool:
        if layout["weights"]:
            return True
        if not weights_only:
            return handler_for(name, value).is_rolled_back(layout)
        # Not by the layout's "companion", which older checkpoints lack.
        is_wanted = may_be_companion(name, value) or handler_for(name, value).holds_weights
        return is_wanted and any(has_numbers(form["values"]) for form in variants(layout).values())

    return {n: v for n, v in objects.items() if n in layouts and is_restored(n, v, layouts[n])}


def lost_differences(
    layouts: Mapping[str, ObjectLayout], then: int, objects: Mapping[str, Any], ranks: Ranks
) -> dict[str, str]:
    """The objects that are each rank's own, if there were `then` ranks and are now more or fewer.

    Weights, feeds and the stages' optimizers are seen to. Of any other, all would get rank 0's.
    """
    found = {}
    for name, handler in handlers_for(objects).items() if then != ranks.size else ():
        if name not in layouts or handler.is_resharded or is_divided(layouts[name]):
            continue
        hints = handler.value.HINTS if isinstance(handler.value, Hinted) else ()
        if hints and differs_only_in(layouts[name], hints):
            continue
        if "ranks" in layouts[name]:
            found[name] = f"differed between {then} ranks, and all {ranks.size} would get rank 0's"
        elif then == 1 and not (is_optimizer(handler.value) or ranks.same(digest(handler.read()))):
            found[name] = f"is built differently on {ranks.size} ranks, and all would get one state"
    return found
