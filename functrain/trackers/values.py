"""Turning what users log into the few kinds of value that trackers receive."""

import io
import re
from collections.abc import Mapping
from typing import Any

import xxhash
from attrs import evolve

from functrain.core.config import leaves
from functrain.core.state import TrainState
from functrain.core.values import as_float, flatten
from functrain.errors import MetricError
from functrain.trackers.image import Image
from functrain.trackers.protocol import Histogram, RunInfo

BINS = 64


def loggable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten groups, and make a float of each number and a histogram of each tensor or array."""
    return {valid_text(name): _convert(name, each) for name, each in flatten(values).items()}


def _convert(name: str, value: Any) -> Any:
    if type(value) is float or isinstance(value, Histogram) or is_picture(value):
        return value
    if isinstance(value, str):
        return valid_text(value)
    if len(getattr(value, "shape", ())):
        return _histogram(name, value)
    return as_float(name, value)


def _histogram(name: str, array: Any) -> Histogram:
    import torch

    values = torch.as_tensor(array).detach().cpu().double().flatten()
    values = values[values.isfinite()]
    if not values.numel():
        raise MetricError(f"cannot log a histogram of {name!r}, which has no finite value")
    low, high = values.min().item(), values.max().item()
    counts = torch.histc(values, BINS, low, high).tolist()
    return Histogram(
        low, high, tuple(counts), values.mean().item(), values.std(correction=0).item()
    )


def as_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """The numbers, and four for each histogram, for a target that has no histograms."""
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
    for name, value in values.items():
        if isinstance(value, Histogram):
            parts = {"mean": value.mean, "std": value.std, "min": value.low, "max": value.high}
            numbers |= {f"{name}/{part}": number for part, number in parts.items()}
    return numbers


def is_picture(value: Any) -> bool:
    return isinstance(value, Image) or hasattr(value, "savefig")


def png(picture: Any) -> bytes:
    """An `Image` or a figure as a file, unless it is one already."""
    if isinstance(picture, bytes):
        return picture
    if isinstance(picture, Image):
        return picture.png
    buffer = io.BytesIO()
    picture.savefig(buffer, format="png")
    return buffer.getvalue()


def valid_text(text: str) -> str:
    """As UTF-8 can hold it. Python gives a file name's stray bytes as lone surrogates."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _valid(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {valid_text(key): _valid(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_valid, value))
    return valid_text(value) if isinstance(value, str) else value


def valid_run(run: RunInfo) -> RunInfo:
    return evolve(run, config=_valid(run.config), policies=tuple(map(valid_text, run.policies)))


def valid_state(state: TrainState) -> TrainState:
    if (stop := state.stopped) is None or valid_text(stop.message) == stop.message:
        return state
    return evolve(state, stopped=evolve(stop, message=valid_text(stop.message)))


def file_name(name: str, step: int, suffix: str) -> str:
    """One file for each name and step, directly in its folder, whatever the name holds."""
    plain = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:80]
    if plain != name:
        plain += "-" + xxhash.xxh32_hexdigest(name.encode(errors="replace"))
    return f"{plain}-{step:08d}.{suffix}"


def flat_config(config: Mapping[str, Any]) -> dict[str, bool | int | float | str]:
    """A plain config as hyperparameters: slashes for nesting, and text for lists and None."""
    flat = leaves(config, "/")
    return {key: each if isinstance(each, int | float) else str(each) for key, each in flat.items()}
