"""`Optimizer.load_state_dict`, without its changes to the dtype and the identity of tensors."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from functrain.tensors.subclasses import is_wrapper

# Their state before the first step is all zeros. AdamW is an Adam.
_START_FROM_ZEROS = tuple(
    getattr(torch.optim, name) for name in ("Adam", "Adamax", "RAdam", "Adadelta", "RMSprop")
)


def parameters_of(optimizer: Any) -> list[list[Tensor]]:
    return [list(group.get("params", ())) for group in optimizer.param_groups]


def load_exactly(optimizer: Any, saved: Any, retyped: Collection[int] = ()) -> None:
    """`retyped` has the ids of parameters whose state is to be cast to their dtype after all.

    A compiled or captured step holds the rate and the state tensors themselves, so they stay.
    """
    groups = [dict(group) for group in optimizer.param_groups]
    before = {key: dict(each) for key, each in _state(optimizer).items() if isinstance(each, dict)}
    given = _by_parameter(optimizer, saved)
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
    captured = [each for group in groups if group.get("capturable") for each in group["params"]]
    _start_anew(optimizer, {p: before[p] for p in captured if before.get(p) and not states.get(p)})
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


def _start_anew(optimizer: Any, dropped: Mapping[Any, dict[str, Any]]) -> None:
    """The checkpoint is from before these parameters' first step, but a graph has their state."""
    if not dropped:
        return
    if not isinstance(optimizer, _START_FROM_ZEROS):
        warnings.warn(
            f"this checkpoint is from before {type(optimizer).__name__} had made its state, so the "
            "state has been dropped. If a CUDA graph has captured the optimizer, capture it again.",
            stacklevel=2,
        )
        return
    for parameter, state in dropped.items():
        optimizer.state[parameter] = state
        for tensor in filter(torch.is_tensor, state.values()):
            tensor.zero_()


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
