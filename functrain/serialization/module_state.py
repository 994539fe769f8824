"""Whether saved weights fit a module, and reading them straight into it."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from functrain.serialization import tree
from functrain.serialization.stored import Stored, StoredWrapper, is_tensor, resolve
from functrain.tensors import modules


def differences(current: Any, saved: Any) -> dict[str, str]:
    """What is amiss with each key that the two state dicts do not have alike."""
    if not isinstance(saved, Mapping) or not isinstance(current, Mapping):
        return {}
    found = {}
    for key, ours in current.items():
        if key not in saved:
            found[key] = f"{key!r} is missing from the checkpoint"
        elif nn.parameter.is_lazy(ours):
            found[key] = f"{key!r} has no shape yet"
        elif isinstance(ours, torch.Tensor):
            theirs = tuple(saved[key].shape) if hasattr(saved[key], "shape") else saved[key]
            if theirs != tuple(ours.shape):
                found[key] = f"{key!r}: expected shape {tuple(ours.shape)}, found {theirs}"
    extra = (key for key in saved if key not in current and is_tensor(saved[key]))
    return found | {key: f"{key!r} is in the checkpoint only" for key in extra}


def problems(module: nn.Module, saved: Any, undo: ExitStack) -> list[str]:
    """Why `saved` cannot be loaded. Only a module with loading code of its own can tell whether
    it takes another shape or key, so it is given those to try, and `undo` takes them back.
    """
    if not isinstance(saved, Mapping):
        return ["it was not saved from a module"]
    current, is_custom = modules.plain_state_dict(module), modules.custom_loading(module)
    found = differences(current, saved)
    if not all(map(is_custom, found)):
        return list(found.values())
    parameters = modules.plain_parameters(module)
    registered = parameters.keys() | modules.plain_buffers(module).keys()
    for key, ours in current.items():
        theirs = saved.get(key)
        if key in found or not isinstance(theirs, Stored):
            continue
        if isinstance(theirs, StoredWrapper) and not theirs.fits(ours):
            found[key] = f"{key!r} was saved as another kind of tensor"
        elif key not in registered and not is_custom(key) and not tree.is_same(ours, theirs.new()):
            return [f"{key!r} differs from the checkpoint's, and the module has no way to load it"]
    if not found:
        return []
    # Parameters that fit stand in for themselves, so the trial copies little and risks little.
    same = {key: current[key] for key in parameters if key in current and key not in found}
    before = {key: same[key] if key in same else _copy(each) for key, each in current.items()}
    undo.callback(_put_back, module, before)
    try:
        trial = resolve({key: same.get(key, each) for key, each in saved.items()}, current)
        modules.load_plain_state_dict(module, trial)
    except Exception as error:
        return [*found.values(), f"the module said: {' '.join(str(error).split()):.300}"]
    return []


def _copy(value: Any) -> Any:
    is_copied = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
    return value.clone() if is_copied else value


def _put_back(module: nn.Module, before: Mapping[str, Any]) -> None:
    with suppress(Exception):  # a lazy module cannot become lazy again
        modules.load_plain_state_dict(module, before)


def load(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """Fill the live tensors, then hand them to `load_state_dict`, so that its hooks run too."""
    current, is_custom = modules.plain_state_dict(module), modules.custom_loading(module)
    # A buffer's own loading code may reset it first, so that gets a copy.
    in_place = modules.plain_parameters(module).keys() | {
        key for key in modules.plain_buffers(module) if not is_custom(key)
    }
    state = {}
    for key, value in saved.items():
        live = current.get(key)
        if isinstance(value, Stored) and key in in_place and value.fits(live):
            state[key] = value.into(current[key])
        else:
            state[key] = resolve(value, live)
    modules.load_plain_state_dict(module, state)
