"""`Optimizer.load_state_dict`, without its changes to the dtype and the identity of tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from functrain.errors import ConfigError
from functrain.tensors.optimizer_wrappers import bare
from functrain.tensors.subclasses import is_wrapper

_ADAM = {"step": 0, "exp_avg": 0, "exp_avg_sq": 0}
# The state with which an optimizer makes just the step that it makes with none. AdamW is an Adam.
_BEFORE_THE_FIRST_STEP: dict[type, dict[str, int]] = {
    torch.optim.Adam: _ADAM | {"max_exp_avg_sq": 0},
    torch.optim.RAdam: _ADAM,
    torch.optim.NAdam: _ADAM | {"mu_product": 1},
    torch.optim.Adamax: {"step": 0, "exp_avg": 0, "exp_inf": 0},
    torch.optim.Adadelta: {"step": 0, "square_avg": 0, "acc_delta": 0},
    torch.optim.RMSprop: {"step": 0, "square_avg": 0, "momentum_buffer": 0, "grad_avg": 0},
    torch.optim.SGD: {"momentum_buffer": 0},
    torch.optim.Muon: {"momentum_buffer": 0},
}


def parameters_of(optimizer: Any) -> list[list[Tensor]]:
    return [list(group.get("params", ())) for group in optimizer.param_groups]


def load_exactly(optimizer: Any, saved: Any, retyped: Collection[int] = ()) -> None:
    """`retyped` has the ids of parameters whose state is to be cast to their dtype after all.

    A compiled or captured step holds the rate and the state tensors themselves, so they stay.
    """
    groups = [dict(group) for group in optimizer.param_groups]
    before = {key: dict(each) for key, each in _state(optimizer).items() if isinstance(each, dict)}
    given = _by_parameter(optimizer, saved)
    held = held_by_graphs(optimizer, [key for key, each in given.items() if not each])
    optimizer.load_state_dict(saved)
    for group, old in zip(optimizer.param_groups, groups, strict=False):
        for key in old.keys() - {"params"}:
            if key in group or isinstance(old[key], Tensor):
                group[key] = setting_in_place(group.get(key, old[key]), old[key])
    states = _state(optimizer)
    for parameter, state in states.items():
        if id(parameter) not in retyped:
            _merge(state, given.get(id(parameter)), _uncast)
    loaded: Any = list(states.values())
    keeper = _Keeper(optree.tree_leaves(loaded))
    for parameter, state in states.items():
        _merge(state, before.get(parameter), keeper)
    for parameter in held:
        optimizer.state[parameter] = before[parameter]
        for key, tensor in before[parameter].items():
            tensor.fill_(_first_state(optimizer)[key])
    if isinstance(optimizer, torch.optim.Optimizer):
        # torch drops keys that it does not know, such as a loss scaler's that is not yet built.
        extras = {key: item for key, item in saved.items() if key not in ("state", "param_groups")}
        vars(optimizer)["_functrain_extras"] = extras


def setting_in_place(new: Any, old: Any) -> Any:
    """A group's new setting, in the old one's tensors where it had any, as in a pair of betas."""

    def keep(new: Any, old: Any) -> Any:
        if not isinstance(old, Tensor) or not isinstance(new, Tensor | int | float):
            return new
        value = torch.as_tensor(new, dtype=old.dtype)
        if value.ndim and value.shape != old.shape:
            return new
        old.detach().copy_(value)
        return old

    return _merge(new, old, keep)


def held_by_graphs(optimizer: Any, dropped: Collection[int]) -> list[Tensor]:
    """Of the parameters with these ids, those whose state must be reset in place, and not dropped.

    A CUDA graph would go on with the old tensors. Nothing tells whether there is one, so this
    raises if the optimizer was built for one and its first state is not known.
    """
    known, states, held, dropped = _first_state(optimizer), _state(optimizer), [], set(dropped)
    is_always_capturable = type(bare(optimizer)) in (torch.optim.SGD, torch.optim.Muon)
    for group in optimizer.param_groups:
        for parameter in (each for each in group.get("params", ()) if id(each) in dropped):
            if not (group.get("capturable") or (is_always_capturable and not parameter.is_cpu)):
                continue
            state = states.get(parameter) or {}
            is_known = all(key in known and torch.is_tensor(each) for key, each in state.items())
            if state and is_known and not group.get("dampening"):
                held.append(parameter)
            elif state and group.get("capturable"):
                raise _cannot_start_anew(optimizer)
    return held


def check_can_start_anew(optimizer: Any) -> None:
    """Before steps that are to be taken back."""
    is_capturable = any(group.get("capturable") for group in optimizer.param_groups)
    if is_capturable and not (_first_state(optimizer) or any(_state(optimizer).values())):
        raise _cannot_start_anew(optimizer)


def _first_state(optimizer: Any) -> dict[str, int]:
    found = (
        each for kind, each in _BEFORE_THE_FIRST_STEP.items() if isinstance(bare(optimizer), kind)
    )
    return next(found, {})


def _cannot_start_anew(optimizer: Any) -> ConfigError:
    return ConfigError(
        f"{type(bare(optimizer)).__name__} has capturable=True, and cannot be taken back to before "
        "its first step: a CUDA graph would go on with the later state. Resume before you warm up "
        "and capture, make a step before you save or call find_lr, or leave out capturable=True"
    )


def _state(optimizer: Any) -> Mapping[Any, Any]:
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, Mapping) else {}


def _by_parameter(optimizer: Any, saved: Any) -> dict[int, Any]:
    try:
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        parameters = (each for group in parameters_of(optimizer) for each in group)
        return {id(p): saved["state"].get(n) for p, n in zip(parameters, numbers, strict=False)}
    except (KeyError, TypeError, IndexError, AttributeError):  # a form of its own
        return {}


def _merge(ours: Any, other: Any, choose: Callable[[Any, Any], Any]) -> Any:
    """`ours`, with the chosen one wherever both have a value. Dicts are changed in place."""
    if isinstance(ours, dict) and isinstance(other, Mapping):
        ours.update({key: _merge(each, other.get(key), choose) for key, each in ours.items()})
        return ours
    if type(ours) in (list, tuple) and type(other) is type(ours) and len(ours) == len(other):
        return type(ours)(_merge(a, b, choose) for a, b in zip(ours, other, strict=True))
    return ours if ours is other else choose(ours, other)


def _are_alike(one: Any, other: Any) -> bool:
    return isinstance(one, Tensor) and isinstance(other, Tensor) and one.shape == other.shape


def _uncast(loaded: Any, given: Any) -> Any:
    if isinstance(given, str):  # torch takes it for a sequence to cast, and leaves nonsense
        return given
    is_cast = _are_alike(loaded, given) and loaded.dtype != given.dtype
    return given.to(loaded.device) if is_cast else loaded


class _Keeper:
    """Moves a loaded value into the tensor that was there, unless that has another value now."""

    def __init__(self, in_use: Iterable[Any]) -> None:
        self._used = set(map(id, in_use))

    def __call__(self, loaded: Any, old: Any) -> Any:
        if not _are_alike(loaded, old):
            return loaded
        kinds = [(type(each), each.dtype, each.layout, each.device) for each in (loaded, old)]
        if kinds[0] != kinds[1] or is_wrapper(old) or id(old) in self._used:
            return loaded
        self._used.add(id(old))
        old.detach().copy_(loaded)
        return old
