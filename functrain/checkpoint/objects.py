"""The user's objects: what each one is, and whether a saved state fits it."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from functrain.errors import CheckpointError, ConfigError
from functrain.tensors.modules import load_plain_state_dict, plain_state_dict
from functrain.tensors.optimizers import is_optimizer as is_optimizer

_MOST_SHOWN = 5


def check_objects(objects: object) -> dict[str, Any]:
    if not isinstance(objects, Mapping):
        raise ConfigError(f"objects must be a dict such as {{'model': model}}, got {objects!r:.80}")
    for name, value in objects.items():
        # The name becomes a file's name, also where file names ignore case.
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII):
            raise ConfigError(f"an object's name must be letters, digits, _ and -, got {name!r}")
        if sum(str(other).lower() == name.lower() for other in objects) > 1:
            raise ConfigError(f"two objects are called {name!r}, apart from case. Rename one.")
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise ConfigError(
                f"objects[{name!r}] is a {type(value).__name__}, which cannot be checkpointed. "
                "It needs state_dict() and load_state_dict()."
            )
    return dict(objects)


def is_model(name: str, value: object) -> bool:
    return name == "model" or isinstance(value, nn.Module)


def is_lazy(value: object) -> bool:
    """Whether this is a module that creates parameters when it sees its first batch."""
    return isinstance(value, nn.Module) and any(map(nn.parameter.is_lazy, value.parameters()))


def holds_weights(name: str, value: object) -> bool:
    """Whether weights-only checkpoints, and restoring the best, include this object."""
    return is_model(name, value) or getattr(value, "holds_weights", False) is True


def read(value: Any) -> Any:
    return plain_state_dict(value) if isinstance(value, nn.Module) else value.state_dict()


def write(value: Any, saved: Any) -> None:
    if isinstance(value, nn.Module):
        load_plain_state_dict(value, saved)
        return
    groups = getattr(value, "param_groups", ())
    live = [{key: each for key, each in group.items() if torch.is_tensor(each)} for group in groups]
    value.load_state_dict(saved)
    # A compiled or captured step holds a tensor rate itself, so it must stay the same tensor.
    for group, tensors in zip(getattr(value, "param_groups", ()), live, strict=True):
        for key, tensor in tensors.items():
            group[key] = tensor.copy_(torch.as_tensor(group.get(key, tensor)))
    if isinstance(value, torch.optim.Optimizer):
        # torch drops keys that it does not know, such as a loss scaler's that is not yet built.
        extras = {key: item for key, item in saved.items() if key not in ("state", "param_groups")}
        vars(value)["_functrain_extras"] = extras


def parameters_of(optimizer: Any) -> list[list[torch.Tensor]]:
    return [list(group.get("params", ())) for group in optimizer.param_groups]


def describe(name: str, value: Any) -> dict[str, Any]:
    """What the manifest needs, besides the state dict, to tell later whether it fits."""
    details: dict[str, Any] = {"weights": holds_weights(name, value)}
    if is_optimizer(value):
        details["shapes"] = [[list(each.shape) for each in group] for group in parameters_of(value)]
        if type(value).__module__.startswith("torch.optim"):
            details["optimizer"] = type(value).__name__
    return details


def check_fit(name: str, value: Any, layout: Mapping[str, Any], saved: Any, where: str) -> None:
    """Raise unless `saved`, whose tensors may be placeholders, can be loaded into `value`."""
    if is_optimizer(value):
        problems = _optimizer_problems(describe(name, value), layout)
    elif holds_weights(name, value):
        problems = _weight_problems(read(value), saved)
    else:
        return
    if problems:
        if len(problems) > _MOST_SHOWN:
            problems[_MOST_SHOWN:] = [f"and {len(problems) - _MOST_SHOWN} more"]
        raise CheckpointError(
            f"{where} does not fit {name!r}: {'; '.join(problems)}. Nothing was loaded. Build it "
            "as it was when saved, or start a new run with Runner(..., fresh=True)."
        )


def _weight_problems(current: Any, saved: Any) -> list[str]:
    if not isinstance(saved, Mapping) or not isinstance(current, Mapping):
        return []
    problems = []
    for key, ours in current.items():
        if key not in saved:
            problems.append(f"{key!r} is missing from the checkpoint")
        elif isinstance(ours, torch.Tensor) and not nn.parameter.is_lazy(ours):
            found = tuple(saved[key].shape) if hasattr(saved[key], "shape") else saved[key]
            if found != tuple(ours.shape):
                problems.append(f"{key!r}: expected shape {tuple(ours.shape)}, found {found}")
    extra = (key for key in saved if key not in current and torch.is_tensor(saved[key]))
    return problems + [f"{key!r} is in the checkpoint only" for key in extra]


def _optimizer_problems(ours: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    if "shapes" not in saved:
        return ["it was not saved from an optimizer"]
    if "optimizer" in ours and saved.get("optimizer", ours["optimizer"]) != ours["optimizer"]:
        return [f"expected the state of {ours['optimizer']}, found that of {saved['optimizer']}"]
    expected, found = ([len(group) for group in each["shapes"]] for each in (ours, saved))
    if expected != found:
        return [f"expected groups of {expected} parameters, found groups of {found}"]
    return [
        f"parameter {index} of group {number}: expected shape {tuple(want)}, found {tuple(got)}"
        for number, groups in enumerate(zip(ours["shapes"], saved["shapes"], strict=True))
        for index, (want, got) in enumerate(zip(*groups, strict=True))
        if want != got
    ]
