"""Tells whether two runs had the same policy. Formats 1 and 2 recorded each one's repr."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from functrain.core.description import Description, as_text
from functrain.core.redaction import redact

# What a repr had and a description's text has not, or the other way round.
_WRAPPING = re.compile(
    r"<function |<bound method (\S+) of (?:[^<>]|<[^<>]*>)*>|\bfunctools\."
    r"|\b(?:Chain\(policies=|chain\(|declare\(|frozenset\(|set\()"
)
# A repr had these defaults of functrain's own records.
_DEFAULTS = re.compile(
    r"\b(?:(?:histograms|keep_best|relative|restores|trial|weights_only)=False|min_delta=0\.0"
    r"|grace_evaluations=0|(?:group|optimizer|value)=None|name='model'|setting='lr')(?=[,)])"
)
_PUNCTUATION = re.compile(r"[\s,:='\"()<>\[\]{}]+")


def recorded_policies(start: Mapping[str, Any]) -> list[Description]:
    """Those in a journal's start note, or in a manifest's bookmarks."""
    found = start.get("policy")
    return list(redact(found)) if isinstance(found, list | tuple) else []


def is_among(policy: Description, others: Sequence[Description]) -> bool:
    return policy in others or any(_reads_the_same(policy, other) for other in others)


def _reads_the_same(one: Description, other: Description) -> bool:
    if isinstance(one, str) and isinstance(other, str):
        return as_text(one) == as_text(other)
    return (isinstance(one, str) or isinstance(other, str)) and _words(one) == _words(other)


def _words(description: Description) -> list[str]:
    text = _DEFAULTS.sub("", _WRAPPING.sub(r" \1 ", as_text(description)))
    return _PUNCTUATION.sub(" ", text).split()
