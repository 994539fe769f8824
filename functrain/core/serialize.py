"""`TrainState` as strict, versioned JSON.

Each format has fields that must be there. Any other field of `TrainState` is written only when it
differs from its default, and has that default when absent. So a new field needs no new format:
older states load, and a run that does not use the field still opens in a release that lacks it.
"""

import json
import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

import attrs

from functrain.core import checks
from functrain.core.state import ScheduleState, Score, Stop, TrainState
from functrain.core.values import FLOAT_TAG
from functrain.errors import StateError

FORMAT = 2
_WHOLE = ("step", "epoch", "batch", "evaluations", "saves")
_FIRST = {*_WHOLE, "elapsed", "best", "top_k", "held", "schedule", "stopped", "slots"}
_REQUIRED = {1: _FIRST, 2: _FIRST | {"counts"}}
# How deep the JSON of a manifest or a journal line may nest. Python gives up near 1,000 frames.
DEEPEST = 200
_NEW = TrainState()


def to_json(state: TrainState) -> str:
    """`state` as JSON text. Equal states give the same text.

    >>> state = TrainState(step=3).with_slot("worst", float("nan"))
    >>> from_json(to_json(state)) == state
    True
    """
    return json.dumps(to_plain(state), sort_keys=True, allow_nan=False)


def from_json(text: str | bytes) -> TrainState:
    """The state in a `text` that `to_json` wrote, in this release or an earlier one."""
    try:
        plain = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise StateError(f"a state must be JSON text, as from to_json: {error}") from None
    return from_plain(plain)


def to_plain(state: TrainState) -> dict[str, Any]:
    if not isinstance(state, TrainState):
        raise StateError(f"expected a TrainState, got {state!r:.80}")
    fields = {
        name: value
        for name, value in attrs.asdict(state, recurse=False).items()
        if name in _REQUIRED[FORMAT] or value != getattr(_NEW, name)
    }
    return {"format": FORMAT, **encode(fields)}


def from_plain(plain: Any) -> TrainState:
    if not isinstance(plain, dict) or type(plain.get("format")) is not int:
        raise StateError(f"this is not a functrain state, as it has no format: {plain!r:.80}")
    checks.readable_format("this state", plain["format"], FORMAT)
    try:
        fields = decode(plain)
        return _build(fields, _REQUIRED[fields.pop("format")])
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(f"this state is incomplete or altered: {error!r}") from None


def _build(fields: dict[str, Any], required: set[str]) -> TrainState:
    # A missing field must not fall back to its default: step 0 would be a silent restart.
    if missing := required - fields.keys():
        raise KeyError(min(missing))
    if unknown := fields.keys() - attrs.fields_dict(TrainState).keys():
        raise ValueError(f"{min(unknown)} is unknown. If a newer functrain wrote it, upgrade")
    for counter in _WHOLE:
        checks.whole(counter, fields[counter], minimum=0)
    for name, total in fields.get("counts", {}).items():
        checks.whole(f"the count {name!r}", total, minimum=0)
    for name in fields.get("stages", ()):
        checks.text("a stage's name", name)
    checks.whole("skipping", fields.get("skipping", 0), minimum=0)
    checks.number("elapsed", fields["elapsed"])
    records: dict[str, Any] = {
        "best": {name: Score(**score) for name, score in fields["best"].items()},
        "top_k": {name: [Score(**row) for row in rows] for name, rows in fields["top_k"].items()},
        "schedule": ScheduleState(**fields["schedule"]),
        "stopped": None if fields["stopped"] is None else Stop(**fields["stopped"]),
    }
    return TrainState(**(fields | records))


def encode(value: Any) -> Any:
    """Records and frozen values as JSON types. Strict JSON has no NaN, so that is tagged."""
    if isinstance(value, float) and not math.isfinite(value):
        return {FLOAT_TAG: repr(float(value))}
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if attrs.has(type(value)):
        return encode(attrs.asdict(value, recurse=False, filter=lambda each, _: bool(each.eq)))
    return value


def decode(value: Any) -> Any:
    """Undo the tagging of `encode`."""
    if isinstance(value, dict):
        if FLOAT_TAG in value:
            return float(value[FLOAT_TAG])
        return {key: decode(item) for key, item in value.items()}
    if isinstance(value, list):
        return [decode(item) for item in value]
    return value


def nests_too_deeply(plain: Any) -> bool:
    level = [plain]
    for _ in range(DEEPEST):
        inner = [each.values() if isinstance(each, dict) else each for each in level]
        items = list(chain.from_iterable(inner))
        # By type, since a manifest may have a million items.
        nested = {kind for kind in set(map(type, items)) if issubclass(kind, dict | list | tuple)}
        level = [item for item in items if type(item) in nested]
        if not level:
            return False
    return True
