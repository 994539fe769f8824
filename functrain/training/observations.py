"""Short digests of what a step read and what it left, for telling where two runs part."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from functrain.core.counts import split_counts
from functrain.core.state import TrainState
from functrain.core.values import as_float
from functrain.errors import CheckpointError
from functrain.serialization import objects as stateful
from functrain.serialization import tree
from functrain.serialization.handlers import handler_for
from functrain.tensors import rng
from functrain.tensors.digests import digest

# By kind, with causes before their effects, a value for each name. Strings are digests.
Observation = Mapping[str, Mapping[str, Any]]


def of_step(batches: Sequence[str], rate: Any, metrics: Mapping[str, Any]) -> Observation:
    # Other metrics may be timings.
    means, _ = split_counts(metrics)
    losses = {name: each for name, each in means.items() if "loss" in name.lower()}
    is_several = isinstance(rate, Mapping)
    rates = {f"the rate of {k!r}": v for k, v in rate.items()} if is_several else {"the rate": rate}
    return {
        "batch": {"the batch": "".join(batches)},
        "rate": {name: None if each is None else float(each) for name, each in rates.items()},
        "loss": {f"the metric {name!r}": as_float(name, each) for name, each in losses.items()},
    }


def of_run(state: TrainState, objects: Mapping[str, Any]) -> Observation:
    streams = rng.capture()
    progress: dict[str, Any] = {"state.epoch": state.epoch, "state.evaluations": state.evaluations}
    progress["state.counts"] = dict(state.counts)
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
    if isinstance(value, stateful.Cursor):
        return  # its batches speak for it
    with suppress(CheckpointError):  # a host can save what functrain cannot
        for key, tensor in tree.split(handler_for(name, value).read(), name)[1].items():
            yield f"the tensor {key!r} of {name!r}", digest(tensor)


def differences(unbroken: Observation | None, resumed: Observation | None) -> dict[str, str]:
    """The first difference of each kind."""
    if unbroken is None or resumed is None:
        return {"state": f"the {'resumed' if unbroken else 'unbroken'} job never gets here"}
    found: dict[str, str] = {}
    for kind, ours in unbroken.items():
        for name in {**ours, **resumed[kind]}:
            was, now = ours.get(name), resumed[kind].get(name)
            if kind not in found and repr(was) != repr(now):
                is_digest = str in (type(was), type(now))
                found[kind] = f"{name} differs" if is_digest else f"{name} is {now}, and not {was}"
    return found
