"""Short digests of what a step read and what it left, for telling where two runs part."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from functrain.checkpoint import objects as stateful
from functrain.checkpoint import tensor_file, tree
from functrain.core.state import TrainState
from functrain.core.values import as_float, flatten
from functrain.distributed.sharding import local
from functrain.errors import CheckpointError
from functrain.tensors import random_streams

# By kind, with causes before their effects, a value for each name. Bytes are digests.
Observation = Mapping[str, Mapping[str, Any]]


def of_step(batches: Sequence[bytes], rate: Any, metrics: Mapping[str, Any]) -> Observation:
    # Other metrics may be timings.
    losses = {name: each for name, each in flatten(metrics).items() if "loss" in name.lower()}
    return {
        "batch": {"the batch": b"".join(batches)},
        "rate": {"the rate": None if rate is None else float(rate)},
        "loss": {f"the metric {name!r}": as_float(name, each) for name, each in losses.items()},
    }


def of_run(state: TrainState, objects: Mapping[str, Any]) -> Observation:
    streams = random_streams.capture()
    progress: dict[str, Any] = {"state.epoch": state.epoch, "state.evaluations": state.evaluations}
    for name in state.best:
        scores = state.best[name], *state.top_k.get(name, ())
        progress[f"the best {name}"] = [(each.value, each.step) for each in scores]
    return {
        "stream": {f"the random stream of {name}": digest(each) for name, each in streams.items()},
        "object": dict(part for name in objects for part in _parts(name, objects[name])),
        "state": progress,
    }


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Plain values are not compared: they may be timings, and matter only through tensors."""
    with suppress(CheckpointError):  # a host can save what functrain cannot
        for key, tensor in tree.split(stateful.read(value), name)[1].items():
            yield f"the tensor {key!r} of {name!r}", digest(tensor)


def digest(value: Any) -> bytes:
    """Of the tensors, arrays, numbers and strings in `value`."""
    hasher = xxhash.xxh3_64()
    for part in _contents(value):
        hasher.update(part)
    return hasher.digest()


def _contents(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, torch.Tensor):
        with suppress(CheckpointError):
            tensors = tree.split(value, "")[1]
            yield from tensor_file.blocks({key: local(each) for key, each in tensors.items()})
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | np.generic):
        yield repr(value).encode()
    elif is_dataclass(value):
        yield from _contents([getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(item)


def differences(unbroken: Observation | None, resumed: Observation | None) -> dict[str, str]:
    """The first difference of each kind."""
    if unbroken is None or resumed is None:
        return {"state": f"the {'resumed' if unbroken else 'unbroken'} job never gets here"}
    found: dict[str, str] = {}
    for kind, ours in unbroken.items():
        for name in {**ours, **resumed[kind]}:
            was, now = ours.get(name), resumed[kind].get(name)
            if kind not in found and repr(was) != repr(now):
                is_digest = bytes in (type(was), type(now))
                found[kind] = f"{name} differs" if is_digest else f"{name} is {now}, and not {was}"
    return found
