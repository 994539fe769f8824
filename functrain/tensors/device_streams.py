"""The random streams of a process's accelerators, which a resumed job may number differently."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from functrain.tensors.devices import LIKE_CUDA
from functrain.tensors.torch_private import is_lost_in_fork, mps_generator_of

Loan = tuple[Callable[[Any], object], Any]  # how to put a stream back, and with what


def capture() -> dict[str, Any]:
    """Those of all visible devices, the ones in use first. Reading them touches no device."""
    module = _backend()
    if module is None or not _has_begun(module):
        return {}
    use = _use(module)
    states = torch.stack([module.get_rng_state(index) for index in use["order"]])
    return {"devices": states, "device_use": use}


def restore(streams: Mapping[str, Any], *, same_process: bool) -> None:
    module = _backend() if "devices" in streams else None
    if module is None or not (_has_begun(module) or module.is_available()):
        return
    # This also starts the backend. Until then it puts off seeds, and would apply them last.
    if module.get_rng_state(0).shape != streams["devices"][0].shape:
        return  # they are another kind of device's
    then, now = streams.get("device_use"), _use(module)
    if then is None:  # an older checkpoint has the current device and those in use, by index
        order = sorted({now["current"], *now["used"]})
        order += [index for index in now["order"] if index not in order]
    else:
        order = then["order"] if same_process or _is_same_place(then, now) else now["order"]
    for index, state in zip(order, streams["devices"], strict=False):
        if index in now["order"]:
            module.set_rng_state(state.clone(), index)


def lend(seed: int) -> list[Loan]:
    """Give each device a stream from this seed, until `take_back`.

    Setting CUDA's state would make cuDNN's RNNs seed their dropout anew, and wait. A swap does not.
    """
    module = _backend()
    if module is None or not _has_begun(module):
        return []
    kind = module.__name__.removeprefix("torch.")
    own = [mps_generator_of(module)] if kind == "mps" else getattr(module, "default_generators", ())
    loans: list[Loan] = []
    for generator in own:
        if kind in LIKE_CUDA:
            loans.append((generator.graphsafe_set_state, generator.graphsafe_get_state()))
            generator.graphsafe_set_state(generator.clone_state().manual_seed(seed))
        else:
            loans.append((generator.set_state, generator.get_state()))
            generator.manual_seed(seed)
    return loans


def take_back(loans: list[Loan]) -> None:
    for put_back, state in loans:
        put_back(state)


def seed_in_worker(seed: int) -> None:
    """It starts no backend: one that has not begun keeps the seed for later."""
    module = _backend()
    if hasattr(module, "manual_seed_all") and not is_lost_in_fork(module):
        module.manual_seed_all(seed)


def _is_same_place(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """A job that has not come to use all its devices yet has not moved."""
    old, new = set(then["used"]), set(now["used"])
    is_visible = old <= set(now["order"])
    return then["current"] == now["current"] and is_visible and (new <= old or old <= new)


def _backend() -> Any:
    if torch.cuda.is_initialized():
        return torch.cuda
    device = torch.accelerator.current_accelerator()
    return None if device is None else torch.get_device_module(device)


def _has_begun(module: Any) -> bool:
    """Starting a backend only to read its streams would break workers that are forked later."""
    return bool(getattr(module, "is_initialized", module.is_available)())


def _use(module: Any) -> dict[str, Any]:
    indices = range(module.device_count())
    if len(indices) == 1:  # MPS has no more, and none of the functions below
        return {"current": 0, "used": [0], "order": [0]}
    # A model may live on another GPU than the current one, or on several.
    current, used = module.current_device(), []
    with suppress(AttributeError, RuntimeError):  # A pluggable allocator keeps no statistics.
        used = [index for index in indices if module.memory_reserved(index)]
    order = sorted(indices, key=lambda index: (index not in used, index != current))
    return {"current": current, "used": used, "order": order}
