"""Configs and policies in a form that can be compared between processes."""

import re

from functrain.core.redaction import redact_text

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SET = re.compile(r"\{([^{}]*)\}")


def stable(text: str) -> str:
    """`text` without what differs from one process to the next: addresses, and a set's order."""
    in_order = _SET.sub(lambda set_: "{" + ", ".join(sorted(set_[1].split(", "))) + "}", text)
    return redact_text(_ADDRESS.sub("", in_order))
