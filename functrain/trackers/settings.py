"""Configs and policies in a form that can be compared between processes."""

import re
from collections.abc import Mapping
from typing import Any

from functrain.trackers.values import flat_config

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SET = re.compile(r"\{([^{}]*)\}")


def stable(text: str) -> str:
    """`text` without what differs from one process to the next: addresses, and a set's order."""
    in_order = _SET.sub(lambda set_: "{" + ", ".join(sorted(set_[1].split(", "))) + "}", text)
    return _ADDRESS.sub("", in_order)


def stable_config(config: Mapping[str, Any]) -> dict[str, bool | int | float | str]:
    flat = flat_config(config)
    return {key: stable(each) if isinstance(each, str) else each for key, each in flat.items()}
