"""Putting a verified checkpoint into objects: first whether it fits all, then each in turn."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from functrain.errors import CheckpointError
from functrain.serialization import module_state
from functrain.serialization import objects as stateful
from functrain.serialization.layout import layout_for
from functrain.serialization.objects import Overlay
from functrain.serialization.optimizer_reshard import is_divided, state_for
from functrain.serialization.optimizer_state import Match
from functrain.serialization.reshard import Seat, joined
from functrain.serialization.stored import Files, Stored, is_tensor, resolve
from functrain.serialization.trainable import BASE, Trainable
from functrain.tensors.modules import reshard

_MOST_SHOWN = 5


def load_objects(
    files: Files, layouts: Mapping[str, Any], objects: Mapping[str, Any], seat: Seat
) -> None:
    """Load these objects. None is changed unless all are known to fit."""
    where = files.where
    # Models are checked first, for the clearest message, and loaded last, in case another fails.
    names = sorted(objects, key=lambda name: not stateful.is_model(name, objects[name]))
    for value in objects.values():
        if (module := stateful.module_of(value)) is not None:
            reshard(module)
    named = stateful.named_parameters(objects)
    with files:
        saved, matches = {}, {}
        with ExitStack() as undo:
            undo.callback(_follow_replacements, objects, named)
            for name in names:
                value, layout = objects[name], layouts[name]
                if stateful.is_optimizer(value) and stateful.module_of(value) is None:
                    _follow_replacements(objects, named)
                    with _blamed(name, where):
                        layout, saved[name] = state_for(value, layout, seat, named, files)
                    matches[name] = Match(value, layout, saved[name], named)
                    _refuse(matches[name].problems, name, where)
                elif stateful.holds_weights(name, value):
                    layout = joined(layout, value, seat.rank, seat.elsewhere.get(name, ()), where)
                    saved[name] = files.outline(layout)
                    _refuse(_problems(value, saved[name], undo), name, where)
                else:
                    saved[name] = files.outline(layout_for(layout, seat.rank or 0))
            undo.pop_all()
        for name in reversed(names):
            with _blamed(name, where):
                matches[name].load(name) if name in matches else _load(objects[name], saved[name])
        _follow_replacements(objects, named)
        for name, match in matches.items():
            with _blamed(name, where):
                match.after_weights()


def check_names(layouts: Mapping[str, Any], objects: Mapping[str, Any], where: str) -> None:
    """Before a resume: the checkpoint must have every model and optimizer."""
    for name in (layouts.keys() | objects.keys()) - {stateful.Cursor.KEY}:
        value = objects.get(name)
        if value is None:
            warnings.warn(f"{where} has {name!r}, which is not in objects", stacklevel=2)
        elif name not in layouts:
            if stateful.is_model(name, value) or stateful.is_optimizer(value):
                raise CheckpointError(
                    f"{where} has no {name!r}, only {sorted(layouts)}. Nothing was "
                    "loaded. Use the same names in objects, or pass fresh=True for a new run. "
                    "If a start left it out by mistake, the last checkpoint with it was spared."
                )
            warnings.warn(f"{where} has no {name!r}, which starts anew", stacklevel=2)


def warn_of_lost_differences(
    layouts: Mapping[str, Any], ranks: int, objects: Mapping[str, Any]
) -> None:
    """For another number of ranks. Weights, feeds and the stages' optimizers are seen to."""
    for name, value in objects.items():
        layout = layouts[name]
        is_seen_to = stateful.holds_weights(name, value) or isinstance(value, stateful.Cursor)
        if "ranks" in layout and not (is_seen_to or is_divided(layout)):
            message = f"{name!r} differed between {ranks} ranks. All now get rank 0's."
            warnings.warn(message, stacklevel=2)


def _problems(value: Any, saved: Any, undo: ExitStack) -> list[str]:
    is_mapping = isinstance(saved, Mapping)
    if isinstance(value, Trainable) and is_mapping:
        if problems := value.problems(saved):
            return problems
        saved = value.completed(saved)
    if (module := stateful.module_of(value)) is not None:
        if is_mapping and BASE in saved:
            return ["it has only what trains, so pass ft.trainable(model) in objects"]
        return module_state.problems(module, saved, undo)
    is_stack = isinstance(value, stateful.Stack)
    states = [value._sized_as(saved) if is_stack else stateful.read(value), saved]
    if isinstance(value, Overlay) and is_mapping:
        frozen = [Overlay.FROZEN, *saved.get(Overlay.FROZEN, ())]
        states = [stateful.without_frozen(state, frozen) for state in states]
    return list(module_state.differences(*states).values())


def _refuse(problems: list[str], name: str, where: str) -> None:
    if len(problems) > _MOST_SHOWN:
        problems = [*problems[:_MOST_SHOWN], f"and {len(problems) - _MOST_SHOWN} more"]
    if problems:
        raise CheckpointError(
            f"{where} does not fit {name!r}: {'; '.join(problems)}. Nothing was loaded. Build it "
            "as it was when saved, or start a new run with Runner(..., fresh=True)."
        )


def _load(value: Any, saved: Any) -> None:
    if isinstance(value, Trainable):
        value.rebase(saved)
        saved = value.completed(saved)
    if (module := stateful.module_of(value)) is not None:
        module_state.load(module, saved)
    elif isinstance(value, Overlay):
        room = value._make_room(saved)
        needed = {key: each for key, each in saved.items() if key in room or not is_tensor(each)}
        value.load_state_dict(resolve(needed, room, _in_place))
    else:
        value.load_state_dict(resolve(saved, stateful.read(value)))


def _in_place(stored: Stored, live: Any) -> torch.Tensor:
    return stored.into(live) if stored.fits(live) else stored.new()


def _follow_replacements(objects: Mapping[str, Any], named: dict[str, torch.Tensor]) -> None:
    """A module may resize itself with a new parameter. Optimizers must not train the old one."""
    now = stateful.named_parameters(objects)
    new = {id(old): now[key] for key, old in named.items() if now.get(key, old) is not old}
    for optimizer in filter(stateful.is_optimizer, objects.values()) if new else ():
        for parameters in (group.get("params", []) for group in optimizer.param_groups):
            for index, old in enumerate(parameters):
                if id(old) in new:
                    parameters[index] = new[id(old)]
                    if old in getattr(optimizer, "state", ()):
                        optimizer.state[new[id(old)]] = optimizer.state.pop(old)
    named.update(now)


@contextmanager
def _blamed(name: str, where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{name!r} refused its state from {where}: {error}") from error


def read_state_dict(files: Files, layout: Mapping[str, Any]) -> Any:
    """One object's state dict, on the CPU."""
    with files:
        return resolve(files.outline(layout))


def restored(
    objects: Mapping[str, Any], layouts: Mapping[str, Any], *, weights_only: bool
) -> dict[str, Any]:
    """The objects that a rollback loads, or with `weights_only` a return to the best."""
    return {
        name: value
        for name, value in objects.items()
        if name in layouts and _is_restored(weights_only, value, layouts[name])
    }


def _is_restored(weights_only: bool, value: Any, layout: Mapping[str, Any]) -> bool:
    if weights_only or layout["weights"]:
        return bool(layout["weights"])
    # A rollback moves tensors only. Schedulers, feeds and other counters go forward.
    has_tensors = bool(layout["tensors"]) and not isinstance(value, LRScheduler | stateful.Cursor)
    return has_tensors or stateful.is_optimizer(value)
